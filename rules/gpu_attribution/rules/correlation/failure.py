"""When the job failed, as closely as its own log, or else its scheduler, can tell."""

from itertools import pairwise
from statistics import median

from gpu_attribution.engine import Event, Timeline
from gpu_attribution.rules.correlation.ranking import SIGNAL_BEFORE_NOTICE, stall_before
from gpu_attribution.rules.correlation.signs import follows_kill, standing_kills, timeout_of

Span = tuple[float, float]

# A default watchdog of ten minutes, and time to stop.
_FAILURE_TO_END = 900
_LONGEST_TIMEOUT = 1800
# A collective that was enqueued early starts its watchdog before the stall itself.
_STALL_UNCERTAINTY = 120


def failure_signs(job: Timeline) -> list[Event]:
    """The job's own reports of trouble, without those that a kill brought about."""
    kills = standing_kills(job)[:1]
    return [
        event
        for event in job.related
        if event.from_job
        and "kill" not in event.tags
        and not (event.cause and job.weight(event) == "weak")
        and not follows_kill(job, event)
        and all("timeout" in event.tags or (job.gap(event, kill) or 0) > SIGNAL_BEFORE_NOTICE for kill in kills)
    ]


def failure_span(job: Timeline) -> Span | None:
    """The earliest and latest time at which the failure can have begun; None if nothing shows that one did."""
    end = job.workload.end.timestamp() if job.workload.end else None
    steps = sorted({mark.at.time for mark in job.progress if mark.at.time is not None})
    if spans := [span for sign in failure_signs(job) if (span := _span_of(job, sign, end))]:
        low, high = min(low for low, _ in spans), min(high for _, high in spans)
    elif kills := standing_kills(job):
        if not stall_before(job, kills[0]):
            return None
        low, high = steps[-1], steps[-1] + median(later - earlier for earlier, later in pairwise(steps))
    elif end is not None:
        low, high = end - _FAILURE_TO_END, end
    else:
        return None
    return max([low, *(step for step in steps[-1:] if step <= high)]), high


def _span_of(job: Timeline, sign: Event, end: float | None) -> Span | None:
    at = job.onset(sign)
    if (latest := at.latest or end or at.earliest) is None:
        return None
    earliest = max(at.earliest or 0, latest - _FAILURE_TO_END)
    if timeout := timeout_of(sign):
        return earliest - timeout, latest - timeout + _STALL_UNCERTAINTY
    return earliest - (_LONGEST_TIMEOUT if "timeout" in sign.tags else sign.signature.lag), latest
