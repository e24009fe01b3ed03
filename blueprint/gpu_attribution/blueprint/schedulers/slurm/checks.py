"""What `attribution check` asks of Slurm."""

import contextlib
import os
import pwd
import re
from collections.abc import Iterator, Mapping

from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.schedulers.slurm.scheduler import Slurm
from gpu_attribution.engine.text.wording import listed

_OLDEST_TESTED = (22, 5)


def check_slurm(slurm: Slurm) -> Iterator[Check]:
    try:
        version = slurm.commands.run_once("sacct", "--version").strip()
        known = slurm.accounting.clusters
    except BackendError as error:
        yield Check("slurm", "failed", str(error), "Run this where `sacct` works, or set slurm.bin_folder.")
        return
    if (number := re.search(r"(\d+)\.(\d+)", version)) and (int(number[1]), int(number[2])) < _OLDEST_TESTED:
        yield Check("slurm", "warning", f"{version} is older than 22.05, the oldest that is tested")
    elif unknown := sorted(set(slurm.clusters).difference(known)):
        fix = f"Correct slurm.clusters; accounting knows {listed(known, 20)}."
        yield Check("slurm", "failed", f"there is no cluster {listed(unknown)}", fix)
    else:
        yield Check("slurm", "ok", f"{version}, accounting for {listed(slurm.clusters or known, 8)}")
    yield _check_visibility(slurm)
    for cluster in slurm.clusters or (None,):
        subject = f"slurm {cluster}" if cluster else "slurm"
        try:
            settings = slurm.controller.settings(cluster)
            yield from _check_log_settings(subject, settings, "StdOut" in slurm.accounting.optional_fields)
        except BackendError as error:
            yield Check(subject, "warning", str(error), "Without the controller, some jobs' log paths stay unknown.")


def _check_visibility(slurm: Slurm) -> Check:
    """Checks that Slurm's PrivateData does not hide other users' jobs, or node events, from this user."""
    user, private = _user_name(), set()
    with contextlib.suppress(BackendError):
        private |= _words(slurm.controller.settings(None).get("PrivateData", ""))
    try:
        settings = slurm.commands.run_once("sacctmgr", "show", "config")
        level = slurm.commands.run_once("sacctmgr", "-nP", "show", "user", f"name={user}", "format=AdminLevel")
    except BackendError as error:
        return Check("slurm visibility", "warning", str(error), "PrivateData could not be read; ask Slurm's admin.")
    private |= _words(",".join(re.findall(r"^PrivateData *= *(.*)", settings, re.MULTILINE)))
    hidden = sorted(private & {"jobs", "events"})
    owners = re.findall(r"^SlurmUser(?:Id)? *= *([^\s(]+)", settings, re.MULTILINE)
    if not hidden or os.geteuid() == 0 or user in owners or {"Operator", "Administrator"} & set(level.split()):
        return Check("slurm visibility", "ok", f"{user} sees every user's jobs")
    what = " and ".join({"jobs": "other users' jobs", "events": "node events"}[name] for name in hidden)
    summary = f"PrivateData={','.join(hidden)} hides {what} from {user}"
    fix = f"Make this user an operator: sacctmgr modify user {user} set AdminLevel=Operator"
    return Check("slurm visibility", "failed" if "jobs" in hidden else "warning", summary, fix)


def _check_log_settings(subject: str, settings: Mapping[str, str], has_stdout: bool) -> Iterator[Check]:
    flags = _words(settings.get("AccountingStoreFlags", ""))
    if (not has_stdout or "no_stdio" in flags) and "job_script" not in flags:
        summary = f"a log's path is certain only for {settings.get('MinJobAge', 'MinJobAge')} after the job's end"
        fix = "Add job_script to AccountingStoreFlags, or run `attribution sweep --watch`, or set files.job_logs."
        yield Check(subject, "warning", summary, fix)
    if settings.get("JobFileAppend") not in ("1", "yes"):
        summary = "a requeue empties the job's log, and with it the evidence of the attempt before"
        fix = "Set JobFileAppend=1 in slurm.conf, or run `attribution sweep --watch`, which keeps the evidence."
        yield Check(subject, "warning", summary, fix)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())
