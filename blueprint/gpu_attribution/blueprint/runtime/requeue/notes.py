"""Tells a job's owner what the hook did, in the job's AdminComment."""

import re

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.schedulers.slurm.commands import Commands
from gpu_attribution.engine.text.wording import shorten

_MARK = "attribution: "
_OURS = re.compile(rf"(?:^|; ){_MARK}[^;]*")
# sacctmgr rewrites quotes. A comment that has them is likely JSON, which some program reads.
_FRAGILE = re.compile(r"""["'\\\n]""")


def with_note(comment: str, note: str) -> str | None:
    """The site's own text stays, and the hook's last note goes. None if the comment is better left as it is."""
    if _FRAGILE.search(comment):
        return None
    plain = shorten(re.sub(r"[^\w .,:()\[\]=+-]", " ", note, flags=re.ASCII), 500)
    return "; ".join(filter(None, (_OURS.sub("", comment).removeprefix("; "), _MARK + plain)))


def write_comment(commands: Commands, job_id: str, cluster: str, comment: str) -> None:
    """The controller takes it for a queued job; for one that has ended, only accounting does."""
    try:
        commands.run_once("scontrol", "update", f"JobId={job_id}", f"AdminComment={comment}")
    except BackendError:
        where = ("where", f"JobID={job_id}", f"Cluster={cluster}")
        commands.run_once("sacctmgr", "--immediate", "modify", "job", *where, "set", f"AdminComment={comment}")
