"""Times `attribution diagnose` beside grep on large jobs, and alone on a small one.

See docs/internals/performance.md.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from memory import watched

HERE = Path(__file__).parent
ATTRIBUTION = str(Path(sys.executable).with_name("attribution"))
GREP = ["grep", "-cE", "Xid|NCCL WARN|Traceback|Error|CANCELLED|timeout"]
SMALL_JOB = HERE.parent / "examples" / "nvlink-signal-integrity"

MAX_TIMES_GREP = {"quiet": 3, "storm": 8}
MAX_MEGABYTES, MAX_MEGABYTES_WIDE = 400, 1000
# How many chunks the threads hold at once differs from run to run.
MEMORY_NOISE = 1.15
MAX_SECONDS_SMALL = 0.5
WATCHED_RUNS = 3
NODES, WIDE_NODES = 1024, 12_500


class Job(NamedTuple):
    command: list[str]
    log: str
    culprit: str
    cache: Path


class Run(NamedTuple):
    seconds: float
    megabytes: float
    output: bytes


def seconds(command: list[str], cache: Path) -> float:
    """Nothing watches its memory meanwhile."""
    began = time.perf_counter()
    subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | {"ATTRIBUTION_CACHE_DIR": str(cache)}, check=True)
    return time.perf_counter() - began


def run(command: list[str], cache: Path) -> Run:
    began = time.perf_counter()
    environment = os.environ | {"ATTRIBUTION_CACHE_DIR": str(cache)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process, watched(process.pid) as peak:
        output = process.stdout.read() if process.stdout else b""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return Run(time.perf_counter() - began, peak(usage.ru_maxrss), output)


@contextmanager
def written_job(scratch: Path, shape: str, megabytes: int, nodes: int = NODES) -> Iterator[Job]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        options = [f"--shape={shape}", f"--megabytes={megabytes}", f"--nodes={nodes}"]
        make = [sys.executable, str(HERE / "make_big_job.py"), folder, *options]
        culprit = subprocess.run(make, check=True, capture_output=True, text=True).stdout.strip()
        os.sync()
        job = Job([ATTRIBUTION, "diagnose", folder, "--json"], f"{folder}/slurm-4711.out", culprit, scratch / "cache")
        run(job.command, job.cache)  # fills the cache
        yield job


def is_right(job: Job, diagnosed: Run) -> bool:
    timeouts = int(run(["grep", "-c", "Watchdog caught", job.log], job.cache).output)
    diagnosis = json.loads(diagnosed.output)
    counted = sum(symptom["count"] for symptom in diagnosis["symptoms"] if symptom["name"] == "collective-timeout")
    right = (diagnosis["cause"], diagnosis["responsible_nodes"], counted) == ("gpu.off_bus", [job.culprit], timeouts)
    print(f"  verdict and counts {'right' if right else 'WRONG'}")
    return right


def big_job(shape: str, scratch: Path, megabytes: int, repeats: int) -> bool:
    with written_job(scratch, shape, megabytes // 10) as job:
        tenth = max(run(job.command, job.cache).megabytes for _ in range(WATCHED_RUNS))
    with written_job(scratch, shape, megabytes) as job:
        pairs = [(seconds([*GREP, job.log], job.cache), seconds(job.command, job.cache)) for _ in range(repeats)]
        grep, ours = map(median, zip(*pairs, strict=True))
        runs = [run(job.command, job.cache) for _ in range(WATCHED_RUNS)]
        memory = max(diagnosed.megabytes for diagnosed in runs)
        print(f"{shape}: {ours:.2f} s, grep {grep:.2f} s, {ours / grep:.2f}x (at most {MAX_TIMES_GREP[shape]}x)")
        print(f"  {memory:.0f} MB (under {MAX_MEGABYTES}); {tenth:.0f} MB for a tenth of the log")
        fits = memory < min(MAX_MEGABYTES, tenth * MEMORY_NOISE)
        return is_right(job, runs[0]) and fits and ours <= MAX_TIMES_GREP[shape] * grep


def wide_job(shape: str, scratch: Path, megabytes: int) -> bool:
    with written_job(scratch, shape, megabytes, WIDE_NODES) as job:
        diagnosed = run(job.command, job.cache)
        figures = f"{diagnosed.seconds:.1f} s, {diagnosed.megabytes:.0f} MB (under {MAX_MEGABYTES_WIDE})"
        print(f"{shape} on {WIDE_NODES} nodes: {figures}")
        return is_right(job, diagnosed) and diagnosed.megabytes < MAX_MEGABYTES_WIDE


def small_job(scratch: Path, repeats: int) -> bool:
    command = [ATTRIBUTION, "diagnose", str(SMALL_JOB)]
    run(command, scratch / "cache")
    warm = median(seconds(command, scratch / "cache") for _ in range(repeats))
    # Not even root can make a folder under a file.
    (scratch / "file").touch()
    uncached = median(seconds(command, scratch / "file" / "cache") for _ in range(repeats))
    print(f"small: {warm:.2f} s with a warm cache (under {MAX_SECONDS_SMALL}), {uncached:.2f} s with none writable")
    return warm < MAX_SECONDS_SMALL


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="the limits are set for 1000")
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        met = [small_job(scratch, args.repeats)]
        met += [big_job(shape, scratch, args.megabytes, args.repeats) for shape in MAX_TIMES_GREP]
        met += [wide_job(shape, scratch, args.megabytes) for shape in MAX_TIMES_GREP]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
