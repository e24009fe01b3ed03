"""Finds the nodes whose clocks are minutes off where their ranks date their errors by those clocks too.

A fault and the error then agree with each other, but not with the job's end or with the other nodes' steps.
"""

from collections.abc import Mapping, Sequence

from gpu_attribution.engine.correlate.timeline import Timeline, in_window
from gpu_attribution.engine.correlate.tolerances import REPORTING_SLACK, STEP_IN_FLIGHT
from gpu_attribution.engine.dating import skew
from gpu_attribution.engine.extract.lines import ENDS_ATTEMPT
from gpu_attribution.engine.model.events import Event, Occurrence

_MOST_COMPARED = 64
# Seconds by which the fault is put before the first sign of it on other nodes.
_BEFORE_THE_OTHERS = 2


def find_skewed_ranks(job: Timeline) -> dict[str | None, float]:
    """The seconds by which each such node's clock is fast. No rule has run yet."""
    faults = [
        event
        for event in job.of_kind(lambda event: event.source.log_class == "node" and "gpu" in event.tags)
        if job.is_node_fault(event) and job.weight(event) == "firm" and event.last.time is not None
    ]
    # Lines from outside the attempt may then be those of another, or follow from the kill.
    if not faults or job.scope.next_attempt_start or job.ever_tagged(ENDS_ATTEMPT, "restart", "kill"):
        return {}
    errors = {_node_of(job, error): error for error in reversed(job.of_kind(skew.is_gpu_error)) if _dated(error).time}
    found: dict[str | None, float] = {}
    for fault in faults[-_MOST_COMPARED:]:
        node = fault.node or job.placement.node_of(None)[0]
        error = errors.get(node) if node else None
        together = error and abs((_dated(error).time or 0) - (fault.last.time or 0)) <= REPORTING_SLACK
        if error and together and skew.can_produce(job, fault, error) and (seconds := _off_by(job, fault, error)):
            found.setdefault(node, seconds)
    return {node: seconds for node, seconds in found.items() if abs(seconds) <= skew.MAX_SKEW_SECONDS}


def correct_job_logs(job: Timeline, events: Sequence[Event], skews: Mapping[str | None, float]) -> list[Event]:
    """The events, with those of the job's logs that such a clock dates on the job's clock."""
    corrected: list[Event] = []
    fastest = max(skews.values())
    for event in events:
        seconds = 0.0
        if event.source.log_class == "job" and not event.from_metrics:
            node = _node_of(job, event)
            seconds = skews.get(node, 0) if event.first.time is not None else 0
            # An undated line below such a line takes its time, whichever rank printed it.
            if not seconds and 0 < (event.first.earliest or 0) - job.scope.window[1] <= fastest:
                seconds = fastest
            event.node = node if seconds else event.node
        corrected += skew.earlier_by(event, seconds, job.scope) if seconds else [event]
    return corrected


def _dated(error: Event) -> Occurrence:
    """A rank often repeats its error in a traceback, which has no date."""
    return next((at for at in reversed(error.occurrences) if at.time is not None), error.last)


def _node_of(job: Timeline, event: Event) -> str | None:
    return event.node or job.placement.node_of(event.rank, event.task)[0]


def _off_by(job: Timeline, fault: Event, error: Event) -> float:
    time = min(_dated(error).time or 0, fault.last.time or 0)
    last = max((mark for mark in job.progress if mark.at.time), key=lambda mark: mark.at.time or 0, default=None)
    stepped = (last.at.time or 0) if last else 0
    if job.workload.end and (fault.last.time or 0) > job.workload.end.timestamp():
        signs = [each for each in job.related if each.from_job and each.first.time and in_window(each.first, job.scope)]
        after = [sign.first.time or 0 for sign in signs if (sign.first.time or 0) >= stepped and sign is not error]
        return time - (min([job.workload.end.timestamp(), *after]) - _BEFORE_THE_OTHERS)
    # A step that was printed above the error came before it, whatever the clocks say.
    above = last and last.source is error.source and last.at.line < _dated(error).line
    return time - stepped if stepped > time + STEP_IN_FLIGHT and (above or fault.cause == skew.FATAL) else 0
