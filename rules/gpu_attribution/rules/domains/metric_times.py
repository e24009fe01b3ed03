"""Metrics, by when they moved: a move lies between two samples, and counts only if that puts it at the failure."""

from collections import Counter
from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, rule, unrelated
from gpu_attribution.engine.model.events import METRICS
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.correlation.failure import Span, failure_signs, failure_span
from gpu_attribution.rules.correlation.recovery import SURVIVED
from gpu_attribution.rules.correlation.scope import OUT_OF_SCOPE
from gpu_attribution.rules.correlation.signs import is_open, set_aside
from gpu_attribution.rules.correlation.teardown import AFTER_THE_FAILURE

# Samples further apart than this do not date a move.
_WIDEST_GAP = 600
# How long before a failure its cause may begin, and by how much a scraper's clock may be behind a node's.
_LEAD, _CLOCKS = 120, 15
# The longest usual watchdog, and time to stop.
_LONGEST_DYING = 2100
_EPISODES_THAT_ARE_CHRONIC = 2
# The highest chance of a coincidence at which a node is still named.
_CHANCE = 0.05


@rule(Phase.SCOPE)
def moved_outside_the_job(job: Timeline) -> Iterator[Ruling]:
    """A metric names no cause if it may have moved before the job started, or only after it ended.

    A node that booted after the end counts only if it fell silent before, or the scheduler reports a lost node.
    """
    opens, end = job.scope.window[0], job.workload.end
    moved = [event for event in job.of_kind(lambda event: event.from_metrics) if is_open(job, event)]
    lost = {event.node for event in job.candidates if event.cause == "host.down" and not event.from_metrics}
    for event in moved:
        earliest, latest = event.first.earliest, event.first.latest or 0
        if earliest is None:
            yield _outside(job, event, "it was already so when first sampled", OUT_OF_SCOPE)
        elif earliest < opens:
            surely = "began" if latest < opens else "may have begun"
            yield _outside(job, event, f"it {surely} before the job started", OUT_OF_SCOPE)
        elif end and event.cause and earliest >= end.timestamp():
            yield _outside(job, event, "it began after the job had ended", AFTER_THE_FAILURE)
        elif end and event.cause and _seen_too_late(event, latest - end.timestamp(), lost):
            yield _outside(job, event, "it may have begun after the job had ended", AFTER_THE_FAILURE)


def _seen_too_late(event: Event, after_the_end: float, lost: set[str | None]) -> bool:
    if "reboot" in event.tags:  # as an epilog does to healthy nodes
        return after_the_end > 0 and lost.isdisjoint({event.node, None})
    return after_the_end > _WIDEST_GAP


def _outside(job: Timeline, event: Event, reason: str, finding: str) -> Ruling:
    if event.cause is None:
        return unrelated(event, reason, finding=event.signature.finding)
    return set_aside(job, event, reason, finding)


@rule(Phase.BURSTS)
def moved_at_another_time(job: Timeline) -> Iterator[Ruling]:
    """What jobs often survive counts only if it began at the failure, and does not happen all the time anyway."""
    moved = [event for event in job.candidates if event.from_metrics]
    if not moved:
        return
    failure, dated_by_log = failure_span(job), bool(failure_signs(job))
    earlier = [
        event
        for event in job.events
        if failure and event.from_metrics and event.cause and (event.first.latest or 0) < failure[0] - _LEAD
    ]
    on_device = Counter((event.name, event.node, _unit(event)) for event in earlier)
    anywhere = Counter(event.name for event in earlier if event.first.earliest is not None)
    for event in moved:
        earliest, latest = event.first.earliest or 0, event.first.latest or 0
        width = 0 if "reboot" in event.tags else latest - earliest
        if job.weight(event) != "weak":
            lead = job.workload.end.timestamp() - (event.last.latest or 0) if job.workload.end else 0
            if width > _WIDEST_GAP:
                yield doubtful(event, f"the samples on either side of it are {duration(width)} apart", kind="time")
            elif lead > _LONGEST_DYING and not dated_by_log and not job.progress:
                yield doubtful(event, f"the job ended {duration(lead)} later", weight="weak")
        elif failure is None:
            yield set_aside(job, event, "nothing shows that the job stopped then", SURVIVED)
        elif latest < failure[0] - _LEAD:
            yield set_aside(job, event, f"it began {duration(failure[0] - latest)} before the failure", SURVIVED)
        elif earliest > failure[1] + _CLOCKS:
            yield set_aside(job, event, "it began after the failure", AFTER_THE_FAILURE)
        elif width > _WIDEST_GAP:
            yield set_aside(job, event, "its samples are too far apart to tie it to the failure", SURVIVED)
        elif on_device[event.name, event.node, _unit(event)] >= _EPISODES_THAT_ARE_CHRONIC:
            yield set_aside(job, event, "it is chronic there, and the job had outlived it before", SURVIVED)
        elif _may_be_chance(job, anywhere[event.name], failure, width):
            yield set_aside(job, event, "it happened so often in the job that its timing may be chance", SURVIVED)


def _unit(event: Event) -> str | None:
    return event.fields.get("gpu") or event.fields.get("port")


def _may_be_chance(job: Timeline, episodes: int, failure: Span, width: float) -> bool:
    """Among thousands of devices, something harmless begins in any minute."""
    if episodes < _EPISODES_THAT_ARE_CHRONIC:
        return False
    sampled_from = min(source.first_time or failure[0] for source in job.sources if source.format == METRICS)
    return episodes * (failure[1] - failure[0] + _LEAD + width) > _CHANCE * (failure[0] - sampled_from)
