"""Measures how well suspects are found on simulated fleets of 2,000 nodes. See docs/how-to/suspects.md."""

import argparse
import gc
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from fleet_simulation.trial import KINDS, Result, in_memory, planted, through_the_store
from fleet_simulation.world import Plan, World

from gpu_attribution.blueprint.store.database import Database

PLANTED = Plan(bad_nodes=10, bad_ports=1, weak_links=1)
PLANS = {
    "planted": PLANTED,
    "equal": Plan(),
    "crasher": Plan(crasher=True),
    "switch": Plan(bad_switches=1),
    "unknown-only": replace(PLANTED, named=0),
    **{
        f"weaker-{rate}": replace(
            PLANTED, bad_node_rate=rate, bad_port_rate=rate, weak_link_errors=errors, bad_ports=3, weak_links=3
        )
        for rate, errors in ((0.5, 1500), (0.3, 500), (0.15, 150))
    },
}


def trial(world: World, stored: bool) -> Result:
    if not stored:
        return in_memory(world)
    with tempfile.TemporaryDirectory() as folder:
        return through_the_store(world, Database(f"sqlite:///{folder}/store.db"), Path(folder))


def measure(name: str, seeds: range, stored: bool) -> bool:
    right, listed, wanted, incidents = Counter[str](), Counter[str](), Counter[str](), Counter[str]()
    clean = jobs = 0
    for seed in seeds:
        world = World(PLANS[name], seed)
        truth, result = planted(world), trial(world, stored)
        for kind in KINDS:
            right[kind] += len(truth[kind] & result.found[kind])
            listed[kind] += len(result.found[kind])
            wanted[kind] += len(truth[kind])
        if wrong := [f"{kind} {each}" for kind in KINDS for each in result.found[kind] - truth[kind]]:
            print(f"  seed {seed} accuses {', '.join(wrong)}", flush=True)
        clean, jobs = clean + (not wrong), jobs + len(world.jobs)
        incidents.update(result.incidents)
    print(f"{name}: {jobs // len(seeds):,} jobs a fleet; nothing healthy is accused in {clean} of {len(seeds)} seeds")
    print(f"  incidents: {dict(sorted(incidents.items()))}")
    for kind in filter(wanted.__getitem__, KINDS):
        print(f"  {kind}: {right[kind]} of {wanted[kind]} found, among {listed[kind]} listed", flush=True)
    if name == "planted":
        return all(right[kind] >= 0.9 * max(listed[kind], wanted[kind]) for kind in KINDS if wanted[kind])
    return bool(wanted.total()) or clean >= 0.95 * len(seeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plans", nargs="*", metavar="PLAN", help=f"by default all: {', '.join(PLANS)}")
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=1000, help="the method was tuned on seeds below 100")
    parser.add_argument("--stored", action="store_true", help="go through a SQLite store")
    arguments = parser.parse_args()
    if unknown := set(arguments.plans) - set(PLANS):
        parser.error(f"no plan is named {min(unknown)}")
    gc.set_threshold(100_000)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    met = [measure(name, seeds, arguments.stored) for name in arguments.plans or PLANS]
    sys.exit(0 if all(met) else "precision or recall is below 90%, or more than 5% of healthy fleets have a suspect")


if __name__ == "__main__":
    main()
