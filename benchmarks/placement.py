"""Times `plan place` on synthetic, nearly full fleets of 128 racks: python benchmarks/placement.py"""

import sys
import time
from pathlib import Path

from gpu_attribution.blueprint.fleet.racks.placement import place_job
from gpu_attribution.rules.parsers.topology.model import Topology

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from helpers.builders import rack_fleets  # type: ignore[import-not-found]

SEEDS = 3


def measure(fleets: list[Topology]) -> None:
    print(f"{SEEDS} fleets with {min(len(each.jobs) for each in fleets)} jobs or more")
    for nodes, size in ((16, 16), (64, 16), (256, 8), (256, 16), (1024, 16)):
        seconds, proven = [], 0
        for fleet in fleets:
            began = time.process_time()
            plan = place_job(fleet, nodes, size)
            seconds.append(time.process_time() - began)
            proven += plan.fits and plan.optimal
        print(f"{nodes:5} nodes in slices of {size:2}: at most {max(seconds):.2f} CPU s, {proven} proven cheapest")


if __name__ == "__main__":
    for shapes in (rack_fleets.MIXED, rack_fleets.SCATTERED):
        measure([rack_fleets.busy_fleet(seed, shapes=shapes) for seed in range(SEEDS)])
