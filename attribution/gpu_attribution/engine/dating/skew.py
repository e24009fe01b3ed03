"""Finds the nodes whose clocks are minutes off, by a GPU fault that must be simultaneous with the job's failure."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from gpu_attribution.engine.correlate.timeline import Timeline, in_window
from gpu_attribution.engine.correlate.tolerances import REPORTING_SLACK, STALL_UNCERTAINTY, STEP_IN_FLIGHT
from gpu_attribution.engine.dating.correction import moved_event, split_at_the_window
from gpu_attribution.engine.dating.years import BOOT
from gpu_attribution.engine.dating.zones import JOB_LAUNCHED
from gpu_attribution.engine.model.events import Event, Occurrence, Source
from gpu_attribution.engine.model.inputs import Scope

MAX_SKEW_SECONDS = 900

# No job that uses the GPU outlives this.
FATAL = "gpu.off_bus"
# A job with fewer of a node's GPUs may well share the node.
_WHOLE_NODE = 4
# An undated error is taken to be this much older than the next thing that is dated.
_UNDATED_LEAD = 30
# A node that logs the job's launch this near to its start has the right time.
_ON_TIME = 15
_MOST_ERRORS = 64


class _Moment(NamedTuple):
    """When the job failed, on the job's clock."""

    earliest: float
    likeliest: float
    latest: float


def find_skews(job: Timeline) -> dict[str | None, float]:
    """The seconds by which each such node's clock is fast. No rule has run yet."""
    logged: defaultdict[str | None, list[Event]] = defaultdict(list)
    for event in job.of_kind(lambda event: event.source.log_class == "node" and event.cause and "gpu" in event.tags):
        if event.first.time is not None and (node := _node_of(job, event)):
            logged[node].append(event)
    if not logged:
        return {}
    errors, stall = _gpu_errors(job), _stall(job)
    skews = {node: _skew_of(job, node, events, errors, stall) for node, events in logged.items()}
    # A fault that is on time accounts for the failure, and the others then need no other time.
    if any(skew == 0 for skew in skews.values()):
        return {}
    return {node: skew for node, skew in skews.items() if skew}


def correct_node_logs(job: Timeline, events: Sequence[Event], skews: Mapping[str | None, float]) -> list[Event]:
    """The events, with those of the skewed nodes' logs on the job's clock."""
    corrected: list[Event] = []
    moved: dict[Source, float] = {}
    for event in events:
        source = event.source
        if source.log_class == "node" and not event.from_metrics and (skew := skews.get(node := _node_of(job, event))):
            event.node, moved[source] = node, skew
            corrected += earlier_by(event, skew, job.scope)
        else:
            corrected.append(event)
    for source, skew in moved.items():
        if len(source.hosts) <= 1 and source.first_time and source.last_time:
            source.first_time, source.last_time = source.first_time - skew, source.last_time - skew
    return corrected


def earlier_by(event: Event, seconds: float, scope: Scope) -> Iterator[Event]:
    return split_at_the_window(moved_event(event, partial(_earlier_by, seconds), event.source), scope)


def _earlier_by(seconds: float, at: Occurrence) -> Occurrence:
    time, earliest, latest = (each and each - seconds for each in (at.time, at.earliest, at.latest))
    return at._replace(time=time, earliest=earliest, latest=latest)


def _node_of(job: Timeline, event: Event) -> str | None:
    return event.node or job.placement.node_of(None)[0]


def _skew_of(
    job: Timeline, node: str | None, events: list[Event], errors: list[Event], stall: float | None
) -> float | None:
    """0 if a fault of the node is on time; None if its faults and the failure are not one incident."""
    faults = [event for event in events if job.is_node_fault(event) and job.weight(event) == "firm"]
    if job.workload.nodes and node not in job.workload.nodes:
        return None
    lost = [fault for fault in faults if fault.cause == FATAL]
    for error in [each for place in (node, None) for each in errors if each.node == place][:_MOST_ERRORS]:
        # An error of no known node is still tied to the loss of a GPU, and to the very fault that it names.
        near = faults if error.node else [fault for fault in faults if fault.cause in (FATAL, error.cause)]
        fitting = [fault for fault in near if can_produce(job, fault, error)]
        if fitting and (moment := _moment_of(job, error, stall)):
            return _aligned(job, node, fitting, events, moment, may_be_fast=error.node is not None)
    uses_every_gpu = (job.workload.gpus_per_node or _WHOLE_NODE) >= _WHOLE_NODE
    if faults and stall is not None and not errors:
        moment = _Moment(min(stall, _last_step(job, stall) or stall), stall, stall + STALL_UNCERTAINTY)
        if any(_is_at(fault, moment) for fault in faults):
            return 0
        return _aligned(job, node, lost, events, moment, may_be_fast=False) if uses_every_gpu else None
    return None


def _aligned(
    job: Timeline, node: str | None, faults: list[Event], events: list[Event], moment: _Moment, *, may_be_fast: bool
) -> float | None:
    if any(_is_at(fault, moment) for fault in faults):
        return 0
    # A program's own bad access is logged by the kernel too, and then shows that the clock is right.
    if any(_is_at(event, moment) and not job.is_node_fault(event) for event in events) or _keeps_time(job, node):
        return None
    times = [at.time for fault in faults for at in fault.occurrences if at.time is not None]
    boots = [at.time for fact in job.facts if BOOT in fact.tags and fact.node == node for at in fact.occurrences]
    for time in sorted(time for time in times if abs(time - moment.likeliest) <= MAX_SKEW_SECONDS):
        if time > moment.likeliest:
            # The fault may be the next attempt's.
            return (
                time - moment.likeliest if may_be_fast and time < (job.scope.next_attempt_start or time + 1) else None
            )
        # A fault that precedes a job which never trained may really precede it.
        during_the_job = time >= job.scope.window[0] or job.progress
        if during_the_job and not any(boot and time < boot <= moment.earliest for boot in boots):
            return time - moment.likeliest
    return None


def _is_at(event: Event, moment: _Moment) -> bool:
    low, high = moment.earliest - STEP_IN_FLIGHT, moment.latest + event.signature.lag
    return any(at.time is not None and low <= at.time <= high for at in event.occurrences)


def _keeps_time(job: Timeline, node: str | None) -> bool:
    return any(
        JOB_LAUNCHED in fact.tags
        and fact.node == node
        and fact.fields.get("job") in job.scope.job_ids
        and abs((fact.last.time or 0) - job.scope.window[0]) <= _ON_TIME
        for fact in job.facts
    )


def is_gpu_error(event: Event) -> bool:
    """Whether the job says that a call to one of the rank's own GPUs failed."""
    return event.from_job and ("local" in event.tags or (event.cause is not None and "gpu" in event.tags))


def _gpu_errors(job: Timeline) -> list[Event]:
    """The job's errors about a GPU that it did not outlive, and that no kill brought about."""
    errors = job.of_kind(is_gpu_error)
    if any(b"assert" in event.last.raw.lower() for event in errors):
        # Only the program can trip a kernel's assertion.
        return []
    kills = [kill for kill in job.ever_tagged("kill") if in_window(kill.first, job.scope) and "step" not in kill.tags][
        :1
    ]
    speakers = {
        (error.node, error.name): error for error in reversed(job.in_order(errors)) if in_window(error.last, job.scope)
    }
    return [
        error
        for error in job.in_order(speakers.values())
        if not job.progress_after(error) and not any(job.precedes(kill, error) for kill in kills)
    ]


def can_produce(job: Timeline, fault: Event, error: Event) -> bool:
    """A fault that ends one process may be a neighbour's, so there the error must name the same fault."""
    if fault.cause == error.cause:
        return True
    return "per-process" not in fault.tags and (
        "local" in error.tags or "node" in job.reaches(fault.cause or "", error)
    )


def _stall(job: Timeline) -> float | None:
    """When the job stopped advancing, by its first watchdog."""
    timeouts = (event for event in job.in_order(job.ever_tagged("timeout")) if in_window(event.last, job.scope))
    for event in timeouts:
        waited, time = (event.number("timeout_ms") or 0) / 1000 or event.number("timeout_s"), job.onset(event).time
        if waited and time is not None and not job.progress_after(event):
            return time - waited
    return None


def _last_step(job: Timeline, until: float) -> float | None:
    return max((mark.at.time for mark in job.progress if mark.at.time and mark.at.time <= until), default=None)


def _moment_of(job: Timeline, error: Event, stall: float | None) -> _Moment | None:
    at, end = job.onset(error), job.workload.end
    if (latest := at.latest or (end.timestamp() if end else None)) is None:
        # With nothing dated below it, the error may be any time later, so only a fault above it can be misplaced.
        return None if at.earliest is None else _Moment(at.earliest, at.earliest, at.earliest + MAX_SKEW_SECONDS)
    if stall is not None and stall < latest:
        return _Moment(min(stall, _last_step(job, stall) or stall), stall, min(latest, stall + STALL_UNCERTAINTY))
    earliest = _last_step(job, latest) or (latest - MAX_SKEW_SECONDS if at.time else at.earliest) or job.scope.window[0]
    likeliest = max(earliest, latest - (1 if at.time else _UNDATED_LEAD))
    return _Moment(earliest, likeliest, latest + (REPORTING_SLACK if at.latest else 0))
