"""Reads a job from Slurm's controller, and changes it there."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.errors import UnknownJob
from gpu_attribution.blueprint.evidence.sacct import read_time
from gpu_attribution.blueprint.runtime.requeue.decision import Component, ControllerJob, Decision
from gpu_attribution.blueprint.schedulers.slurm.commands import Commands
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.hostlist import expand, fold
from gpu_attribution.engine.text.wording import shorten

_JOB_ID = re.compile(r"[1-9][0-9]{0,8}(?:_[0-9]{1,9})?")
# squeue is used because scontrol also prints the job's name and comment, which can imitate a field.
# The constraint (%f) comes last, since it may contain "|".
_PLACEMENT = "%i|%T|%V|%N|%P|%D|%n|%x|%v|%f"
_FLAGS = "JobArrayID:0|,BatchFlag:0|,Requeue:0|,RestartCnt:0|,admin_comment:0\x1f"
_UNSET = ("", "(null)")

_NOTE_PREFIX = "attribution: "
_EARLIER_NOTE = re.compile(rf"(?:^|; ){_NOTE_PREFIX}[^;]*")
# sacctmgr rewrites quotes. A comment with quotes is probably some program's JSON, so it is kept.
_FRAGILE = re.compile(r"""["'\\\n]""")


class JobControl:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands

    def read(self, job_id: str) -> ControllerJob:
        if not _JOB_ID.fullmatch(job_id):
            raise UnknownJob(f"{shorten(job_id, 80)!r} is not a Slurm job id, such as 4711 or 4711_2")
        rows = [line.split("|", 9) for line in self._squeue(job_id, f"--format={_PLACEMENT}").splitlines()]
        rows = sorted((row for row in rows if len(row) == 10), key=lambda row: (len(row[0]), row[0]))
        if not rows:
            raise UnknownJob(f"Slurm's controller knows no job {job_id}; it forgets one MinJobAge after its end")
        # An array's own id is refused, because scontrol would apply it to every task.
        if any(row[0].partition("+")[0] != job_id for row in rows):
            raise WrongCall(f"name an array's task, such as 4711_2, or a heterogeneous job's leader, not {job_id}")
        _, state, submitted, *_ = rows[0]
        flags = [row.split("|", 4) for row in self._squeue(job_id, f"--Format={_FLAGS}").split("\x1f\n")]
        leader = next((row for row in flags if row[0] == rows[0][0]), None)
        if not leader:
            raise BackendError(f"squeue no longer lists job {job_id}")
        _, batch, requeue, restarts, comment = leader
        return ControllerJob(
            id=job_id,
            state=state,
            components=tuple(map(_component, rows)),
            restarts=int(restarts),
            is_batch=batch != "0",
            may_requeue=requeue != "0",
            submitted=read_time(submitted, UTC),
            is_ending=any(row[1] == "COMPLETING" and row[3] for row in rows),
            admin_comment="" if comment in _UNSET else comment,
        )

    def with_eligible_nodes(self, job: ControllerJob, used: Sequence[str]) -> ControllerJob:
        """Adds the nodes of the job's partition and reservation that have the features it got."""
        output = self._commands.run("sinfo", "--all", "--Node", "--noheader", "--format=%N|%R|%f")
        rows = [line.split("|", 2) for line in output.splitlines() if line.count("|") >= 2]
        features = {node: set(listed.split(",")) for node, _, listed in rows}
        parts = []
        for part in job.components:
            nodes = {node for node, partition, _ in rows if partition in part.partition.split(",")}
            if part.reservation not in _UNSET:
                nodes &= self._reserved_nodes(part.reservation)
            asked = set(re.findall(r"[\w.=-]+", part.constraint))
            got = {frozenset(asked & features[node]) for node in nodes.intersection(used)}
            eligible = (node for node in nodes if any(each <= features[node] for each in got))
            parts.append(replace(part, eligible=frozenset(eligible)))
        return replace(job, components=tuple(parts))

    def apply(self, job: ControllerJob, decision: Decision) -> None:
        """No hold is needed, since the job stays COMPLETING until the hook returns."""
        if decision.step == "stop":
            self._commands.run("scancel", job.id)
        if decision.step == "requeue":
            self._commands.run_once("scontrol", "requeue", job.id)
        if not decision.exclude:
            return
        # This comes after the requeue, because Slurm takes exclusions only for a pending job.
        for part in job.components:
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

    def _reserved_nodes(self, names: str) -> frozenset[str]:
        shown = "".join(self._commands.run("scontrol", "show", "reservation", name) for name in names.split(","))
        return frozenset().union(*map(_nodes, re.findall(r"^ +Nodes=(\S*)", shown, re.MULTILINE)))


def _component(row: Sequence[str]) -> Component:
    name, _, _, _, partition, size, required, excluded, reservation, constraint = row
    return Component(
        id=name,
        partition=partition,
        size=int(size.partition("-")[0]),
        required=_nodes(required),
        excluded=_nodes(excluded),
        reservation=reservation,
        constraint=constraint,
    )


def _nodes(hostlist: str) -> frozenset[str]:
    return frozenset(() if hostlist in _UNSET else expand(hostlist))


def with_note(comment: str, note: str) -> str | None:
    """The AdminComment with this note in place of the last. None if it must stay unchanged."""
    if _FRAGILE.search(comment):
        return None
    plain = shorten(re.sub(r"[^\w .,:()\[\]=+-]", " ", note, flags=re.ASCII), 500)
    return "; ".join(filter(None, (_EARLIER_NOTE.sub("", comment).removeprefix("; "), _NOTE_PREFIX + plain)))


def write_comment(commands: Commands, job_id: str, cluster: str, comment: str) -> None:
    """The controller takes a queued job's comment; only accounting takes an ended job's."""
    try:
        commands.run_once("scontrol", "update", f"JobId={job_id}", f"AdminComment={comment}")
    except BackendError:
        where = ("where", f"JobID={job_id}", f"Cluster={cluster}")
        commands.run_once("sacctmgr", "--immediate", "modify", "job", *where, "set", f"AdminComment={comment}")
