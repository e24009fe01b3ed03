"""Times `attribution diagnose` on synthetic slow jobs: a flood of NCCL's channel lines, and one log for each rank."""

import json
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from speed import ATTRIBUTION, MAX_MEGABYTES, run

NODES, GPUS_PER_NODE, SLOW_NODE = 512, 8, 77
CHANNEL_LINES, STEPS = 4_000_000, 200


def flood(folder: Path) -> None:
    """One node receives without GPUDirect RDMA."""
    with (folder / "slurm-4711.out").open("w") as log:
        for index in range(CHANNEL_LINES):
            rank = index % (NODES * GPUS_PER_NODE)
            node, gpu = divmod(rank, GPUS_PER_NODE)
            direct = "" if node == SLOW_NODE else "/GDRDMA"
            log.write(
                f"node-{node:03}:{400 + gpu}:{490 + gpu} [{gpu}] NCCL INFO Channel {index % 31:02}/0 : "
                f"{rank + 8}[{gpu}] -> {rank}[{gpu}] [receive] via NET/IB/{gpu}{direct}\n"
            )


def rank_logs(folder: Path) -> None:
    """One GPU computes 30% longer."""
    rng = random.Random(0)
    for rank in range(NODES * GPUS_PER_NODE):
        seconds = 1.3 if rank == SLOW_NODE * GPUS_PER_NODE else 1
        lines = (
            f"[rank {rank}] step {step} loss 2.1 step_time=1.5 compute_time={seconds * rng.gauss(1, 0.03):.3f}\n"
            for step in range(STEPS)
        )
        (folder / f"train-{rank}.log").write_text("".join(lines))


def measure(make: Callable[[Path], None], finding: str, scratch: Path) -> bool:
    folder = scratch / make.__name__
    folder.mkdir()
    make(folder)
    (folder / "job.toml").write_text(
        f'state = "COMPLETED"\nnodes = "node-[000-{NODES - 1}]"\ngpus_per_node = {GPUS_PER_NODE}\n'
    )
    result = run([ATTRIBUTION, "diagnose", str(folder), "--json"], scratch / "cache")
    found = [(each["id"], each["nodes"]) for each in json.loads(result.output)["findings"]]
    right = found == [(finding, [f"node-{SLOW_NODE:03}"])]
    print(
        f"{make.__name__}: {result.seconds:.1f} s, {result.megabytes:.0f} MB; finding {'right' if right else 'WRONG'}"
    )
    return right and result.megabytes < MAX_MEGABYTES


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        met = [measure(flood, "perf.nccl_transport", Path(folder)), measure(rank_logs, "perf.straggler", Path(folder))]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
