"""Times `attribution sweep` into SQLite, over small jobs on a real Slurm. See docs/internals/performance.md."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
LAB = ROOT / "tests" / "live" / "slurm-lab"
PROGRAM = Path(sys.executable).with_name("attribution")
# What real torchrun jobs printed. Digits are changed for each job, and dates moved to the moment that it runs.
LOGS = sorted((ROOT / "tests" / "cases" / "injected").glob("*/input/slurm-*.out"))
SCRIPT = r"""#!/bin/bash
logs=("$@")
sed -E "s/20[0-9]{2}-[0-9]{2}-[0-9]{2}/$(date +%F)/; s/([IWE])[0-9]{4} /\1$(date +%m%d) /
  s/[0-9]{2}:[0-9]{2}:[0-9]{2}/$(date +%T)/; s/(JOB|STEP|job) 4[0-9]{3}/\1 $SLURM_JOB_ID/; s/pid=[0-9]+/pid=$$/" \
  "${logs[SLURM_ARRAY_TASK_ID % $#]}"
"""


# A success prints 2,000 steps, which is more than the sweep reads of it.
SUCCESS = r"""#!/bin/bash
seq -f "[$(date '+%F %T')] iteration %g | elapsed time per iteration (ms): 412.5 | lm loss: 2.5" 2000
"""


def run_jobs(folder: Path, jobs: int, exit_code: int = 1) -> None:
    (folder / "job.sh").write_text(f"{SCRIPT if exit_code else SUCCESS}exit {exit_code}\n")
    for first in range(0, jobs, 1000):
        array = f"--array=0-{min(1000, jobs - first) - 1}"
        subprocess.run(["sbatch", "--quiet", array, "--mem=10M", "job.sh", *LOGS], cwd=folder, check=True)
    while subprocess.check_output(["sacct", "-Xn", "--state=F,CD", "-S", "now-1day", "-E", "now"]).count(b"\n") < jobs:
        time.sleep(2)
    time.sleep(10)  # until the last records are whole


def configure(folder: Path) -> Path:
    """With a syslog for each node, and Slurm's commands behind wrappers that count their calls."""
    for name in ("sacct", "scontrol", "sacctmgr"):
        (folder / name).write_text(f'#!/bin/sh\necho {name} >>{folder}/calls\nexec {shutil.which(name)} "$@"\n')
        (folder / name).chmod(0o755)
    stamp = time.strftime("%b %e %T")
    for node in (f"node-0{number}" for number in range(1, 5)):
        (folder / f"{node}.syslog").write_text(f"{stamp} {node} systemd[1]: Started Session 7 of user root.\n" * 200)
    files = f'[files]\nnode_logs = ["{folder}/{{node}}.syslog"]\n'
    (folder / "attribution.toml").write_text(f'settle = "0s"\n[slurm]\nbin_folder = "{folder}"\n{files}')
    return folder / "attribution.toml"


def measure(folder: Path, jobs: int, rounds: int) -> None:
    config, seconds = configure(folder), []
    for number in range(rounds):
        (folder / "calls").write_text("")
        environment = os.environ | {"ATTRIBUTION_DATABASE_URL": f"sqlite:///{folder}/{number}.db"}
        began = time.perf_counter()
        done = subprocess.run([PROGRAM, "sweep", "--config", config], env=environment, capture_output=True, check=True)
        seconds.append(time.perf_counter() - began)
    size = statistics.mean(log.stat().st_size for log in folder.glob("slurm-*.out"))
    print(done.stderr.decode().strip())
    print(f"{jobs:,} jobs, logs of {size / 1000:.1f} kB, calls {dict(Counter((folder / 'calls').read_text().split()))}")
    print(f"jobs a second: median {jobs / statistics.median(seconds):.0f}, slowest {jobs / max(seconds):.0f}")
    print(f"store: {(folder / '0.db').stat().st_size / jobs / 1000:.1f} kB a job")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--succeed", action="store_true", help="run jobs that succeed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="sweep-", dir="/tmp") as name:
        folder = Path(name)
        os.environ["SLURM_CONF"] = f"{folder}/lab/etc/slurm.conf"
        try:
            subprocess.run([LAB, "up", folder / "lab"], check=True)
            run_jobs(folder, arguments.jobs, 0 if arguments.succeed else 1)
            measure(folder, arguments.jobs, arguments.rounds)
        finally:
            subprocess.run([LAB, "down", folder / "lab"], check=True)


if __name__ == "__main__":
    main()
