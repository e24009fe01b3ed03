"""Reads a job from Slurm's controller, and changes it there."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.errors import UnknownJob
from gpu_attribution.blueprint.evidence.sacct import read_time
from gpu_attribution.blueprint.runtime.requeue.decision import Component, ControllerJob, Decision
from gpu_attribution.blueprint.schedulers.slurm.commands import Commands
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.hostlist import expand, fold
from gpu_attribution.engine.text.wording import shorten

_JOB_ID = re.compile(r"[1-9][0-9]{0,8}(?:_[0-9]{1,9})?")
# scontrol would list the job's name and comment too, which can imitate any field. A constraint may hold "|".
_PLACEMENT = "%i|%T|%V|%N|%P|%D|%n|%x|%v|%f"
_FLAGS = "JobArrayID:0|,BatchFlag:0|,Requeue:0|,RestartCnt:0|,admin_comment:0\x1f"
_UNSET = ("", "(null)")


@dataclass(frozen=True)
class JobListing:
    job: ControllerJob
    # A requeue renews it, but not before the job leaves COMPLETING. Its start is overwritten at once.
    submitted: datetime | None
    # Whether any of its nodes is still ending its processes.
    is_ending: bool
    admin_comment: str
    # Each component's reservation and constraint.
    wishes: tuple[tuple[str, str], ...]


class JobControl:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands

    def read(self, job_id: str) -> JobListing:
        if not _JOB_ID.fullmatch(job_id):
            raise UnknownJob(f"{shorten(job_id, 80)!r} is not a Slurm job id, such as 4711 or 4711_2")
        rows = [line.split("|", 9) for line in self._squeue(job_id, f"--format={_PLACEMENT}").splitlines()]
        rows = sorted((row for row in rows if len(row) == 10), key=lambda row: (len(row[0]), row[0]))
        if not rows:
            raise UnknownJob(f"Slurm's controller knows no job {job_id}; it forgets one MinJobAge after its end")
        # To scontrol, an array's own id means every task.
        if any(row[0].partition("+")[0] != job_id for row in rows):
            raise WrongCall(f"name an array's task, such as 4711_2, or a heterogeneous job's leader, not {job_id}")
        _, state, submitted, *_ = rows[0]
        flags = [row.split("|", 4) for row in self._squeue(job_id, f"--Format={_FLAGS}").split("\x1f\n")]
        if not (leader := next((row for row in flags if row[0] == rows[0][0]), None)):
            raise BackendError(f"squeue lists job {job_id} no longer")
        _, batch, requeue, restarts, comment = leader
        job = ControllerJob(
            id=job_id,
            state=state,
            components=tuple(map(_component, rows)),
            restarts=int(restarts),
            is_batch=batch != "0",
            may_requeue=requeue != "0",
        )
        return JobListing(
            job,
            submitted=read_time(submitted, UTC),
            is_ending=any(row[1] == "COMPLETING" and row[3] for row in rows),
            admin_comment="" if comment in _UNSET else comment,
            wishes=tuple((row[8], row[9]) for row in rows),
        )

    def with_eligible_nodes(self, listing: JobListing, used: Sequence[str]) -> ControllerJob:
        """Those of its partition and reservation that have the features which it asked for and got."""
        output = self._commands.run("sinfo", "--all", "--Node", "--noheader", "--format=%N|%R|%f")
        rows = [row for line in output.splitlines() if len(row := line.split("|", 2)) == 3]
        features = {node: set(listed.split(",")) for node, _, listed in rows}
        parts = []
        for part, (reservation, constraint) in zip(listing.job.components, listing.wishes, strict=True):
            nodes = {node for node, partition, _ in rows if partition in part.partition.split(",")}
            if reservation not in _UNSET:
                nodes &= self._reserved(reservation)
            asked = set(re.findall(r"[\w.=-]+", constraint))
            got = {frozenset(asked & features[node]) for node in nodes.intersection(used)}
            eligible = (node for node in nodes if any(each <= features[node] for each in got))
            parts.append(replace(part, eligible=frozenset(eligible)))
        return replace(listing.job, components=tuple(parts))

    def carry_out(self, job: ControllerJob, decision: Decision) -> None:
        """No hold is needed: a job stays COMPLETING until the hook returns, and a requeued one then waits on."""
        if decision.step == "stop":
            self._commands.run("scancel", job.id)
        if decision.step == "requeue":
            self._commands.run_once("scontrol", "requeue", job.id)
        # Slurm takes exclusions only for a pending job.
        for part in job.components if decision.exclude else ():
            nodes = fold(list(part.excluded.union(decision.exclude)))
            self._commands.run("scontrol", "update", f"JobId={part.id}", f"ExcNodeList={nodes}")

    def _squeue(self, job_id: str, layout: str) -> str:
        """Empty for a job that the controller has forgotten."""
        try:
            return self._commands.run("squeue", "--all", "--noheader", "--states=all", f"--jobs={job_id}", layout)
        except BackendError as error:
            if "Invalid job id" not in str(error):
                raise
            return ""

    def _reserved(self, names: str) -> frozenset[str]:
        shown = "".join(self._commands.run("scontrol", "show", "reservation", name) for name in names.split(","))
        return frozenset().union(*map(_nodes, re.findall(r"^ +Nodes=(\S*)", shown, re.MULTILINE)))


def _component(row: Sequence[str]) -> Component:
    name, _, _, _, partition, size, required, excluded, *_ = row
    least = int(size.partition("-")[0])
    return Component(id=name, partition=partition, size=least, required=_nodes(required), excluded=_nodes(excluded))


def _nodes(hostlist: str) -> frozenset[str]:
    return frozenset(() if hostlist in _UNSET else expand(hostlist))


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
