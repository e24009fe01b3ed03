"""Decides what to do with a job whose attempt has ended. The functions here are pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal, Self

from gpu_attribution.blueprint.core.corrections import Verdict
from gpu_attribution.blueprint.core.settings.service import HookSettings
from gpu_attribution.engine import Diagnosis, Workload
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.text.hostlist import fold
from gpu_attribution.engine.text.wording import plural
from gpu_attribution.rules.loading.causes import find_cause
from gpu_attribution.rules.parsers.job_states import state_word

# leave: change nothing. requeue: the hook requeues the job. steer: Slurm has requeued it, and the hook excludes nodes.
# stop: Slurm has requeued it, and the hook cancels it.
Step = Literal["leave", "requeue", "steer", "stop"]

_FAILED = ("FAILED", "OUT_OF_MEMORY", "TIMEOUT")
_LOST_A_NODE = "NODE_FAIL"
_REQUEUED_BY_OTHERS = (_LOST_A_NODE, "PREEMPTED", "REQUEUED")
_NO_RERUN_REASONS = {"fix_first": "it needs a fix first", "unknown": "it is not known whether a rerun would help"}


@dataclass(frozen=True, kw_only=True)
class AttemptFailure:
    """How an attempt failed, and how far it got. The journal stores these fields."""

    cause: str
    seconds: float = 0
    first_step: int | None = None
    last_step: int | None = None
    checkpoints: int = 0

    @classmethod
    def of(cls, diagnosis: Diagnosis) -> Self:
        start, end, pace = diagnosis.workload.start, diagnosis.workload.end, diagnosis.performance
        return cls(
            cause=diagnosis.cause,
            seconds=(end - start).total_seconds() if start and end else 0,
            first_step=pace.first_step if pace else None,
            last_step=pace.last_step if pace else None,
            checkpoints=diagnosis.training.checkpoints if diagnosis.training else 0,
        )


def count_identical(failures: Sequence[AttemptFailure], long_run: timedelta, causes: Mapping[str, Cause]) -> int:
    """How many failures since the job last made progress have the same cause as the latest.

    Nodes are ignored, because a requeue does not cure a fault that follows the job from node to node.
    """
    since = 0
    for index in range(1, len(failures)):
        if _made_progress(failures[index], failures[:index], long_run, causes):
            since = index
    return sum(each.cause == failures[-1].cause for each in failures[since:])


def _made_progress(
    failure: AttemptFailure, earlier: Sequence[AttemptFailure], long_run: timedelta, causes: Mapping[str, Cause]
) -> bool:
    with_steps = [each for each in earlier if each.last_step is not None]
    if failure.last_step is None:
        # Running until the time limit shows no progress, since a job that hangs does that too.
        timed_out = find_cause(causes, failure.cause).kind == "time_limit"
        ran_long = failure.seconds >= long_run.total_seconds() and not timed_out
        return failure.checkpoints > 0 or (ran_long and not with_steps)
    if all(failure.last_step > (each.last_step or 0) for each in with_steps):
        return True
    # Otherwise it made progress only if it saved, and had resumed from a later step.
    return failure.checkpoints > 0 and all((failure.first_step or 0) > (each.first_step or 0) for each in with_steps)


@dataclass(frozen=True, kw_only=True)
class Component:
    """A job, or one part of a heterogeneous job."""

    id: str
    partition: str
    size: int
    required: frozenset[str] = frozenset()
    excluded: frozenset[str] = frozenset()
    reservation: str = ""
    constraint: str = ""
    # The nodes that could ever run it, whatever their present state.
    eligible: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class ControllerJob:
    """A job as Slurm's controller has it now."""

    id: str
    state: str
    components: tuple[Component, ...]
    restarts: int = 0
    is_batch: bool = True
    may_requeue: bool = True
    # This time identifies the attempt. A requeue overwrites the start at once, but this only after COMPLETING.
    submitted: datetime | None = None
    # Whether any of its nodes is still ending its processes.
    is_ending: bool = False
    admin_comment: str = ""


@dataclass(frozen=True)
class Decision:
    step: Step
    reason: str
    exclude: tuple[str, ...] = ()
    # The failure to count toward the limits, if this attempt was one.
    failure: AttemptFailure | None = None


def decide(
    job: ControllerJob,
    diagnosis: Diagnosis,
    earlier: Sequence[AttemptFailure],
    settings: HookSettings,
    causes: Mapping[str, Cause],
) -> Decision:
    ending = state_word(diagnosis.workload.state)
    already_requeued = (
        job.state in ("COMPLETING", "PENDING")
        and ending in _REQUEUED_BY_OTHERS
        and job.restarts >= (diagnosis.workload.attempt or 1)
    )
    reason = why_ineligible(job, diagnosis.workload, settings)
    if not reason and not already_requeued:
        reason = _why_no_rerun(diagnosis, settings, causes)
    if reason:
        return Decision("leave", f"left alone: {reason}")

    # A preemption, or a requeue that someone asked for, is no failure.
    failure = AttemptFailure.of(diagnosis) if ending == _LOST_A_NODE or not already_requeued else None
    if failure and (limit := _limit_reached([*earlier, failure], settings, causes)):
        return Decision("stop" if already_requeued else "leave", f"stopped: {limit}", failure=failure)

    nodes = _nodes_to_avoid(diagnosis)
    obstacle = _why_unschedulable(job, frozenset(nodes))
    away = f" away from {fold(nodes)}" if nodes else ""
    if not already_requeued:
        if obstacle:
            return Decision("leave", f"left alone: {obstacle}")
        return Decision("requeue", f"requeued{away}", nodes, failure)
    if obstacle or not nodes:
        return Decision("leave", f"requeued by Slurm, unchanged: {obstacle or 'no node is at fault'}", failure=failure)
    return Decision("steer", f"requeued by Slurm, and kept{away}", nodes, failure)


def why_ineligible(job: ControllerJob, attempt: Workload, settings: HookSettings) -> str | None:
    """Why the hook must not touch the job at all, whatever its diagnosis."""
    ending = state_word(attempt.state)
    if ending == "COMPLETED":
        # Its program may have failed, but its script reported success, so the jobs that depend on it may have started.
        return "Slurm ended it as COMPLETED"
    if "CANCELLED" in (ending, job.state):
        return "it was cancelled"
    if job.state not in ("COMPLETING", "PENDING", ending):
        return f"it is {job.state} by now"
    if not job.is_batch:
        return "it is not a batch job"
    if not job.may_requeue:
        return "it may not be requeued (--no-requeue, or JobRequeue=0)"
    if settings.partitions and not set(settings.partitions).intersection(job.components[0].partition.split(",")):
        return "its partition is not in hook.partitions"
    return None


def _why_no_rerun(diagnosis: Diagnosis, settings: HookSettings, causes: Mapping[str, Cause]) -> str | None:
    ending = state_word(diagnosis.workload.state)
    if ending not in _FAILED:
        return f"Slurm ended it as {ending}"
    if diagnosis.restart not in ("other_nodes", "same_nodes"):
        return _NO_RERUN_REASONS.get(diagnosis.restart, "no rerun is needed")
    if find_cause(causes, diagnosis.cause).kind == "time_limit" and not settings.time_limit:
        return "hook.time_limit is off"
    return None


def _limit_reached(
    failures: Sequence[AttemptFailure], settings: HookSettings, causes: Mapping[str, Cause]
) -> str | None:
    count = count_identical(failures, settings.progress_after, causes)
    if count >= settings.max_identical:
        return f"{plural(count, 'identical failure')} with no progress (hook.max_identical)"
    if len(failures) >= settings.max_failures:
        return f"{plural(len(failures), 'failure')} in all (hook.max_failures)"
    return None


def _nodes_to_avoid(diagnosis: Diagnosis) -> tuple[str, ...]:
    """The blamed nodes among the job's own, which leaves out a switch."""
    if diagnosis.restart != "other_nodes":
        return ()
    blamed = Verdict.of(diagnosis).blamed_nodes
    return tuple(node for node in diagnosis.workload.nodes if node in blamed)


def _why_unschedulable(job: ControllerJob, nodes: frozenset[str]) -> str | None:
    """Why the job could never start without these nodes."""
    for part in job.components:
        if asked := part.required & nodes:
            return f"its --nodelist asks for {fold(list(asked))}"
        needed = sum(each.size for each in job.components if each.eligible <= part.eligible)
        left = part.eligible - part.excluded - nodes
        if nodes and len(left) < needed:
            return f"it needs {plural(needed, 'node')}, and without {fold(list(nodes))} only {len(left)} could run it"
    return None
