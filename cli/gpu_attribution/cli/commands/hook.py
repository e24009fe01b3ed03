"""`hook-script` and `hook`: the requeue hook that a site may install, and the command that it runs."""

import os
import re
import shlex
import shutil
import sys
import threading
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from typer import Option

from gpu_attribution.blueprint.runtime.requeue.hook import RequeueHook
from gpu_attribution.cli import options
from gpu_attribution.cli.settings import config_file, duration_option, read_settings, start_logging
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.wording import printable

_DEFAULT_FOLDER = Path("/var/lib/attribution-hook")
_DEFAULT_DEADLINE = "90s"

_Folder = Annotated[Path, Option(metavar="DIR", help="Where the hook counts failures. SlurmUser must own it.")]
_Deadline = Annotated[str, Option(metavar="90s", help="After this long, leave the job as Slurm has it.")]
_DryRun = Annotated[bool, Option("--dry-run", help="Diagnose and say what would be done, but change no job.")]


def hook_script(
    folder: _Folder = _DEFAULT_FOLDER,
    deadline: _Deadline = _DEFAULT_DEADLINE,
    parallel: Annotated[int, Option(min=1, max=256, metavar="N", help="Jobs to diagnose at one time.")] = 8,
    log: Annotated[Path | None, Option(metavar="FILE", help="Report here, instead of to syslog.")] = None,
    dry_run: _DryRun = False,
    config: options.ConfigFile = None,
) -> None:
    """Print a script for Slurm's EpilogSlurmctld that requeues the jobs which a node's fault ended.

    Slurm gives it no environment, so this host's paths are written into it.
    """
    config_path = config_file(config)
    squeue = shutil.which("squeue", path=read_settings(config).slurm.bin_folder)
    folders = ["/usr/local/bin", "/usr/bin", "/bin"]
    if squeue:
        folders.insert(0, str(Path(squeue).absolute().parent))
    values = {
        "ATTRIBUTION": Path(sys.argv[0]).absolute(),
        "ATTRIBUTION_CONFIG": config_path.absolute() if config_path else "",
        "SLURM_CONF": os.environ.get("SLURM_CONF", ""),
        "PATH": ":".join(dict.fromkeys(folders)),
        "FOLDER": folder.absolute(),
        "LOG": log.absolute() if log else "",
        "DEADLINE": _parse_deadline(deadline),
        "PARALLEL": parallel,
        "DRY_RUN": "yes" if dry_run else "",
    }
    script = files("gpu_attribution.cli").joinpath("hook.sh").read_text(encoding="utf-8")
    setting = re.compile(rf"^({'|'.join(values)})=.*", re.MULTILINE)
    sys.stdout.write(setting.sub(lambda line: f"{line[1]}={shlex.quote(str(values[line[1]]))}", script))


def hook(
    job: Annotated[str, Option(metavar="ID", help="A Slurm job that has just ended: 4711 or 4711_2.")],
    folder: _Folder = _DEFAULT_FOLDER,
    deadline: _Deadline = _DEFAULT_DEADLINE,
    dry_run: _DryRun = False,
    config: options.ConfigFile = None,
) -> None:
    """Diagnose a job that has ended, and requeue it if that is the advice. This command changes jobs.

    The script from `hook-script` runs it. Exits 1 if it failed, or missed its deadline.
    """
    start_logging(quiet=True)
    seconds = _parse_deadline(deadline)
    requeue = RequeueHook(read_settings(config), folder, seconds)
    # Either the deadline or the decision takes this lock, so a job is never changed after the hook gave up.
    decided = threading.Lock()

    def give_up() -> None:
        if decided.acquire(blocking=False):
            print(printable(f"left alone: the deadline passed while waiting for {requeue.waiting_for}"), flush=True)
            os._exit(1)  # an orderly exit would wait for whatever hangs

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        plan = requeue.plan(job)
    finally:
        decided.acquire()
        timer.cancel()
    if isinstance(plan, str):  # the reason why the job is left alone
        message = plan
    else:
        message = plan.note
        if not dry_run:
            requeue.apply(plan)
    print(printable(f"dry run: {message}" if dry_run else message), flush=True)


def _parse_deadline(deadline: str) -> int:
    length = duration_option("--deadline", deadline)
    if length.total_seconds() < 1:
        raise WrongCall("--deadline: should be a second or more")
    return int(length.total_seconds())
