"""Finds the nodes whose clocks are minutes off, and moves their events to the job's clock. No rule has run yet.

A skew is the number of seconds by which a node's clock is fast. There are two signs of one:

- `find_skews`: the node's log has a GPU fault that must have been simultaneous with the job's failure, but is not.
- `find_skewed_ranks`: the node's ranks date their errors by the same clock. The fault and the error then agree with
  each other, but not with the job's end or with the other nodes' steps.
"""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from gpu_attribution.engine.correlate.timeline import Timeline, in_window
from gpu_attribution.engine.correlate.tolerances import REPORTING_SLACK, STALL_UNCERTAINTY, STEP_IN_FLIGHT
from gpu_attribution.engine.dating.correction import move_event, split_at_window
from gpu_attribution.engine.dating.years import BOOT
from gpu_attribution.engine.dating.zones import JOB_LAUNCHED
from gpu_attribution.engine.extract.lines import ENDS_ATTEMPT
from gpu_attribution.engine.model.events import Event, Occurrence, Source
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.model.inputs import Scope

MAX_SKEW_SECONDS = 900

# A job that has fewer of a node's GPUs may well share the node.
_MIN_GPUS_OF_WHOLE_NODE = 4
# An undated error is taken to be this much older than the next dated line.
_UNDATED_LEAD_SECONDS = 30
# A node that logs the job's launch this near to the job's start has the right time.
_ON_TIME_SECONDS = 15
# A fault on a fast clock is moved to this long before the first sign of it on other nodes.
_FAULT_LEAD_SECONDS = 2
_MAX_EVENTS_COMPARED = 64

Skews = dict[str | None, float]


class _FailureTime(NamedTuple):
    """When the job failed, on the job's clock."""

    earliest: float
    likeliest: float
    latest: float

    def includes(self, event: Event) -> bool:
        low, high = self.earliest - STEP_IN_FLIGHT, self.latest + event.signature.lag
        return any(at.time is not None and low <= at.time <= high for at in event.occurrences)


def is_gpu_error(event: Event) -> bool:
    """Whether the job says that a call to one of the rank's own GPUs failed."""
    return event.from_job and ("own-gpu" in event.tags or (event.cause is not None and "gpu" in event.tags))


def can_produce(job: Timeline, fault: Event, error: Event) -> bool:
    """A fault that ends only one process may be another job's, so for such a fault the error must name it too."""
    if fault.cause == error.cause:
        return True
    reaches_error = "own-gpu" in error.tags or "node" in job.reaches(fault.cause or "", error)
    return reaches_error and "per-process" not in fault.tags


def find_skews(job: Timeline) -> Skews:
    logged = job.of_kind(lambda event: event.source.log_class == "node" and event.cause and "gpu" in event.tags)
    dated = (event for event in logged if event.first.time is not None and job.node_of(event))
    by_node = group_by(dated, job.node_of)
    if not by_node:
        return {}
    errors, stall = _fatal_gpu_errors(job), _stall_time(job)
    skews = {node: _node_skew(job, events, errors, stall) for node, events in by_node.items()}
    # A fault that is on time explains the failure, so there is no reason to move the others.
    return {} if 0 in skews.values() else {node: skew for node, skew in skews.items() if skew}


def find_skewed_ranks(job: Timeline) -> Skews:
    gpu_events = job.of_kind(lambda event: event.source.log_class == "node" and "gpu" in event.tags)
    faults = [event for event in gpu_events if job.is_firm_node_fault(event) and event.last.time is not None]
    # After a requeue, a restart or a kill, lines outside the window may be another attempt's, or follow from the kill.
    if not faults or job.scope.next_attempt_start or job.ever_tagged(ENDS_ATTEMPT, "restart", "kill"):
        return {}
    errors = {_node_of_rank(job, each): each for each in reversed(job.of_kind(is_gpu_error)) if _last_dated(each).time}
    skews: Skews = {}
    for fault in faults[-_MAX_EVENTS_COMPARED:]:
        node = job.node_of(fault)
        error = errors.get(node) if node else None
        if error is None or abs((_last_dated(error).time or 0) - (fault.last.time or 0)) > REPORTING_SLACK:
            continue
        if can_produce(job, fault, error) and (skew := _rank_skew(job, fault, error)):
            skews.setdefault(node, skew)
    return {node: skew for node, skew in skews.items() if abs(skew) <= MAX_SKEW_SECONDS}


def correct_node_logs(job: Timeline, events: Sequence[Event], skews: Skews) -> list[Event]:
    """All the events, with those from the skewed nodes' own logs moved to the job's clock."""
    corrected: list[Event] = []
    moved: dict[Source, float] = {}
    for event in events:
        is_logged = event.source.log_class == "node" and not event.from_metrics
        if is_logged and (skew := skews.get(job.node_of(event))):
            event.node, moved[event.source] = job.node_of(event), skew
            corrected += _move_earlier(event, skew, job.scope)
        else:
            corrected.append(event)
    for source, skew in moved.items():
        if len(source.hosts) <= 1 and source.first_time and source.last_time:
            source.first_time, source.last_time = source.first_time - skew, source.last_time - skew
    return corrected


def correct_job_logs(job: Timeline, events: Sequence[Event], skews: Skews) -> list[Event]:
    """All the events, with the job's lines that a skewed clock dated moved to the job's clock."""
    corrected: list[Event] = []
    largest = max(skews.values())
    for event in events:
        skew = 0.0
        if event.source.log_class == "job" and not event.from_metrics:
            node = _node_of_rank(job, event)
            skew = skews.get(node, 0) if event.first.time is not None else 0
            # An undated line takes its time from a skewed line above it, whichever rank printed that.
            if not skew and 0 < (event.first.earliest or 0) - job.scope.window[1] <= largest:
                skew = largest
            if skew:
                event.node = node
        corrected += _move_earlier(event, skew, job.scope) if skew else [event]
    return corrected


def _move_earlier(event: Event, seconds: float, scope: Scope) -> list[Event]:
    def move(at: Occurrence) -> Occurrence:
        time, earliest, latest = (each and each - seconds for each in (at.time, at.earliest, at.latest))
        return at._replace(time=time, earliest=earliest, latest=latest)

    return split_at_window(move_event(event, move), scope)


def _node_skew(job: Timeline, events: list[Event], errors: list[Event], stall: float | None) -> float | None:
    """From one node's events. 0 if a fault is on time; None if its faults and the failure are not one incident."""
    node = job.node_of(events[0])
    if job.workload.nodes and node not in job.workload.nodes:
        return None
    faults = [event for event in events if job.is_firm_node_fault(event)]
    on_node = [error for error in errors if error.node == node] + [error for error in errors if error.node is None]
    for error in on_node[:_MAX_EVENTS_COMPARED]:
        # An error on an unknown node is tied only to the loss of a GPU, or to the very fault that it names.
        tied = [fault for fault in faults if error.node or _is_gpu_lost(job, fault) or fault.cause == error.cause]
        causes = [fault for fault in tied if can_produce(job, fault, error)]
        if causes and (failure := _time_of_error(job, error, stall)):
            return _skew_to_align(job, causes, events, failure, may_be_fast=error.node is not None)
    if errors or not faults or stall is None:
        return None
    failure = _time_of_stall(job, stall, inf)
    if any(map(failure.includes, faults)):
        return 0
    if (job.workload.gpus_per_node or _MIN_GPUS_OF_WHOLE_NODE) < _MIN_GPUS_OF_WHOLE_NODE:
        return None
    lost = [fault for fault in faults if _is_gpu_lost(job, fault)]
    return _skew_to_align(job, lost, events, failure, may_be_fast=False)


def _skew_to_align(
    job: Timeline, faults: list[Event], events: list[Event], failure: _FailureTime, *, may_be_fast: bool
) -> float | None:
    """The skew that puts one of the faults at the failure; None if the node's clock is shown to be right."""
    node = job.node_of(events[0])
    if any(map(failure.includes, faults)):
        return 0
    # The kernel also logs a program's own bad memory access. If that line is on time, the clock is right.
    if any(failure.includes(event) and not job.is_node_fault(event) for event in events) or _launch_on_time(job, node):
        return None
    times = [at.time for fault in faults for at in fault.occurrences if at.time is not None]
    boots = [at.time for fact in job.facts if BOOT in fact.tags and fact.node == node for at in fact.occurrences]
    for time in sorted(time for time in times if abs(time - failure.likeliest) <= MAX_SKEW_SECONDS):
        skew = time - failure.likeliest
        if skew > 0:
            may_be_in_next_attempt = time >= (job.scope.next_attempt_start or inf)
            return skew if may_be_fast and not may_be_in_next_attempt else None
        # A fault that seems to precede a job which never trained may really precede it.
        is_during_job = time >= job.scope.window[0] or job.progress
        if is_during_job and not any(boot and time < boot <= failure.earliest for boot in boots):
            return skew
    return None


def _rank_skew(job: Timeline, fault: Event, error: Event) -> float:
    """Positive if the fault and the error lie after the job's end, and negative if they lie before its last step."""
    time = min(_last_dated(error).time or 0, fault.last.time or 0)
    step = max((each for each in job.progress if each.at.time), key=lambda each: each.at.time or 0, default=None)
    step_time = (step.at.time or 0) if step else 0
    end = job.workload.end.timestamp() if job.workload.end else inf
    if (fault.last.time or 0) > end:
        others = [each.first for each in job.related if each.from_job and each is not error]
        signs = [at.time for at in others if at.time and at.time >= step_time and in_window(at, job.scope)]
        return time - (min([end, *signs]) - _FAULT_LEAD_SECONDS)
    # A step that was printed above the error came before it, whatever the clocks say.
    is_above = step and step.source is error.source and step.at.line < _last_dated(error).line
    return time - step_time if step_time > time + STEP_IN_FLIGHT and (is_above or _is_gpu_lost(job, fault)) else 0


def _launch_on_time(job: Timeline, node: str | None) -> bool:
    return any(
        JOB_LAUNCHED in fact.tags
        and fact.node == node
        and fact.fields.get("job") in job.scope.job_ids
        and abs((fact.last.time or 0) - job.scope.window[0]) <= _ON_TIME_SECONDS
        for fact in job.facts
    )


def _fatal_gpu_errors(job: Timeline) -> list[Event]:
    """The first GPU error of each kind on each node, unless the job went on after it or a kill came before it."""
    errors = job.of_kind(is_gpu_error)
    # Only the program can trip an assertion in a GPU kernel, so no fault is to be found then.
    if any(b"assert" in event.last.raw.lower() for event in errors):
        return []
    kills = [kill for kill in job.ever_tagged("kill") if in_window(kill.first, job.scope) and "step" not in kill.tags]
    latest_first = reversed(job.in_order(errors))
    firsts = {(each.node, each.name): each for each in latest_first if in_window(each.last, job.scope)}
    return [
        error
        for error in job.in_order(firsts.values())
        if not job.progress_after(error) and not (kills and job.precedes(kills[0], error))
    ]


def _stall_time(job: Timeline) -> float | None:
    """When the job stopped advancing: the time of its first timeout, less the time waited."""
    timeouts = (event for event in job.in_order(job.ever_tagged("timeout")) if in_window(event.last, job.scope))
    for event in timeouts:
        waited, time = (event.number("timeout_ms") or 0) / 1000 or event.number("timeout_s"), job.onset(event).time
        if waited and time is not None and not job.progress_after(event):
            return time - waited
    return None


def _time_of_stall(job: Timeline, stall: float, latest: float) -> _FailureTime:
    return _FailureTime(_last_step_time(job, stall) or stall, stall, min(latest, stall + STALL_UNCERTAINTY))


def _time_of_error(job: Timeline, error: Event, stall: float | None) -> _FailureTime | None:
    at, end = job.onset(error), job.workload.end
    latest = at.latest or (end.timestamp() if end else None)
    if latest is None:
        # With nothing dated below it, the error may be any time later, so only a fault before it can be misdated.
        return None if at.earliest is None else _FailureTime(at.earliest, at.earliest, at.earliest + MAX_SKEW_SECONDS)
    if stall is not None and stall < latest:
        return _time_of_stall(job, stall, latest)
    lower_bound = latest - MAX_SKEW_SECONDS if at.time else at.earliest
    earliest = _last_step_time(job, latest) or lower_bound or job.scope.window[0]
    likeliest = max(earliest, latest - (1 if at.time else _UNDATED_LEAD_SECONDS))
    return _FailureTime(earliest, likeliest, latest + (REPORTING_SLACK if at.latest else 0))


def _last_step_time(job: Timeline, until: float) -> float | None:
    return max((step.at.time for step in job.progress if step.at.time and step.at.time <= until), default=None)


def _last_dated(error: Event) -> Occurrence:
    """A rank often repeats its error in a traceback, which has no date."""
    return next((at for at in reversed(error.occurrences) if at.time is not None), error.last)


def _is_gpu_lost(job: Timeline, fault: Event) -> bool:
    """No job that uses a GPU outlives its loss."""
    return job.has_kind(fault, "gpu_lost")


def _node_of_rank(job: Timeline, event: Event) -> str | None:
    return event.node or job.placement.node_of(event.rank, event.task)[0]
