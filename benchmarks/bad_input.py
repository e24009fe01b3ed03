"""Runs the command on bad input, and on large jobs, under a cap on memory and time. See docs/reference/limits.md."""

import argparse
import json
import multiprocessing
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from bad_inputs import BAD, LARGE, TOLD
from memory import watched

ATTRIBUTION = str(Path(sys.executable).with_name("attribution"))


class Run(NamedTuple):
    code: int
    output: str
    errors: str
    seconds: float
    cpu_seconds: float
    megabytes: float


def make(name: str, folder: Path) -> list[str]:
    return (BAD.get(name) or LARGE[name][0])(folder) or ["diagnose", "."]


def run(arguments: list[str], folder: Path, megabytes: int, seconds: int) -> Run:
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (megabytes * 10**6,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.alarm(10 * seconds)

    command = [ATTRIBUTION, *arguments, *(["--json"] if arguments[0] == "diagnose" else [])]
    feed = ["cat", "train.log"] if "-" in arguments else ["true"]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        with (
            subprocess.Popen(feed, cwd=folder, stdout=subprocess.PIPE) as pipe,
            subprocess.Popen(
                command, cwd=folder, stdin=pipe.stdout, stdout=output, stderr=errors, preexec_fn=cap
            ) as process,
            watched(process.pid) as peak,
        ):
            _, status, usage = os.wait4(process.pid, 0)
        times = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
        output.seek(0)
        errors.seek(0)
        return Run(os.waitstatus_to_exitcode(status), output.read(), errors.read(), *times, peak(usage.ru_maxrss))


def outcome(name: str, done: Run) -> tuple[bool, str]:
    if -done.code in (signal.SIGXCPU, signal.SIGALRM):
        return False, "out of time"
    if done.code < 0 or "Traceback" in done.errors or "out of memory" in done.errors:
        return False, f"crashed ({done.code}): {done.errors.strip().rpartition(chr(10))[2]}"
    if done.code or not done.output.startswith("{"):
        said = [f"exit {done.code}", *(done.errors or done.output).strip().splitlines()[:1]]
    else:
        diagnosis = json.loads(done.output)
        said = [diagnosis["cause"], *(entry["error"] for entry in diagnosis["coverage"] if entry["error"])]
    if name in LARGE:
        return said == [LARGE[name][1]], "; ".join(said[:2])
    told = next(text for start, text in TOLD.items() if name.startswith(start))
    return any(told in each for each in said), "; ".join(said[:2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression for the names of the inputs")
    parser.add_argument("--megabytes", type=int, default=2000, help="the cap on memory")
    parser.add_argument("--seconds", type=int, default=120, help="the cap on CPU time; ten times it is waited")
    args = parser.parse_args()
    failures = 0
    subprocess.run([ATTRIBUTION, "diagnose", "-"], input=b"warms the cache\n", capture_output=True, check=True)
    for name in filter(re.compile(args.only).search, (*BAD, *LARGE)):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "input")
            folder.mkdir()
            os.environ["XDG_DATA_HOME"] = scratch
            # A child's peak memory starts at its parent's, so the input is made in another process.
            with multiprocessing.Pool(1) as pool:
                arguments = pool.apply(make, (name, folder))
            done = run(arguments, folder, args.megabytes, args.seconds)
        right, said = outcome(name, done)
        failures += not right
        figures = f"{done.seconds:6.1f} s {done.cpu_seconds:6.1f} s CPU {done.megabytes:5.0f} MB"
        print(f"{'ok    ' if right else 'FAILED'} {name:33} {figures}  {said[:200]}", flush=True)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
