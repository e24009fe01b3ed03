"""Rules for changes in metrics.

A change happened between two samples, and counts only if that puts it at the failure. A metric confirms what a log
says, and is a cause by itself only where no log shows one.
"""

from collections import Counter
from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, downstream, rule, unrelated, upheld
from gpu_attribution.engine.correlate.timeline import may_be_equal
from gpu_attribution.engine.correlate.tolerances import COLLECTIVE_TIMEOUT, REPORTING_SLACK, USUAL_SHUTDOWN
from gpu_attribution.engine.model.definitions import Weight
from gpu_attribution.engine.model.events import METRICS
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.correlation.common import AFTER_THE_FAILURE, NOT_THE_CAUSE, OUT_OF_SCOPE, SURVIVED, dismiss
from gpu_attribution.rules.correlation.failure_window import Span, failure_window
from gpu_attribution.rules.correlation.ranking import outranks_metric

# Samples further apart than this cannot date a change.
_MAX_SAMPLE_GAP_SECONDS = 600
# A cause may begin this long before the failure.
_MAX_LEAD_SECONDS = 120
_MAX_SCRAPER_SKEW_SECONDS = 15
# Changes on several nodes within this time of each other count as simultaneous.
_SIMULTANEOUS_SECONDS = 120
_MIN_CHRONIC_EPISODES = 2
# A node is named only if the chance that its change merely coincided with the failure is at most this.
_MAX_CHANCE = 0.05
_MAX_RIVALS_COMPARED = 64


@rule(Phase.SCOPE)
def moved_outside_the_job(job: Timeline) -> Iterator[Ruling]:
    """A metric is not a cause if it may have changed before the job started, or only after it ended.

    A node that booted after the end counts only if it fell silent before, or the scheduler reports a lost node.
    """
    start, end = job.scope.window[0], failure_window(job).job_end
    lost_nodes = {each.node for each in job.candidates if job.has_kind(each, "node_lost") and not each.from_metrics}
    for event in _undecided_changes(job):
        earliest, latest = event.first.earliest, event.first.latest or 0
        if earliest is None:
            yield _dismiss_change(job, event, "it was already so when first sampled")
        elif earliest < start:
            began = "began" if latest < start else "may have begun"
            yield _dismiss_change(job, event, f"it {began} before the job started")
        elif end and event.cause and earliest >= end:
            yield dismiss(job, event, "it began after the job had ended", AFTER_THE_FAILURE)
        elif end and event.cause and _was_seen_too_late(event, latest - end, lost_nodes):
            yield dismiss(job, event, "it may have begun after the job had ended", AFTER_THE_FAILURE)


def _undecided_changes(job: Timeline) -> list[Event]:
    """The changes that are candidates, or that no rule has decided on yet."""
    changes = job.of_kind(lambda event: event.from_metrics)
    return [event for event in changes if job.is_candidate(event) or job.status(event).decided_by is None]


def _dismiss_change(job: Timeline, event: Event, reason: str) -> Ruling:
    if event.cause is None:
        return unrelated(event, reason, finding=event.signature.finding)
    return dismiss(job, event, reason, OUT_OF_SCOPE)


def _was_seen_too_late(event: Event, seconds_after_end: float, lost_nodes: set[str | None]) -> bool:
    if "reboot" in event.tags:  # an epilog may reboot healthy nodes
        return seconds_after_end > 0 and lost_nodes.isdisjoint({event.node, None})
    return seconds_after_end > _MAX_SAMPLE_GAP_SECONDS


@rule(Phase.TEARDOWN)
def metric_repeats_a_log(job: Timeline) -> Iterator[Ruling]:
    """If a node's log shows the same fault as a metric, the log decides: it has the exact time and the error words."""
    changes = _undecided_changes(job)
    if not changes:
        return
    lines = job.of_kind(lambda event: event.signature.log == "node" and not event.from_metrics)
    by_node = group_by(lines, lambda line: line.node)
    for event in changes:
        on_its_node = by_node.get(event.node, [])
        same = [line for line in on_its_node if _is_same_fault(job, event, line) and _coincide(event, line)]
        if related := [line for line in same if job.status(line).standing != "unrelated"]:
            line = job.in_order(related)[0]
            yield downstream(event, f"it confirms the node's log: {line.summary}", of=line)
        elif same and "reboot" not in event.tags:  # a log shows when a node came back, not when it went down
            yield unrelated(event, f"the node's log shows the same, and it did not end the job: {same[0].summary}")


def _is_same_fault(job: Timeline, change: Event, line: Event) -> bool:
    if may_be_equal(change.device, line.device):
        if "label" in change.fields and change.fields["label"] == line.fields.get("label"):
            return True
        if change.cause and change.cause == line.cause:
            return True
    # A firm fault in the node's log accounts for any fault that the node's metrics show at the same time.
    return change.cause is not None and job.is_candidate(line) and job.is_firm_node_fault(line)


def _coincide(change: Event, line: Event) -> bool:
    earliest = (change.first.earliest or 0) - REPORTING_SLACK
    latest = (change.last.latest or 0) + REPORTING_SLACK + line.signature.lag
    return any(at.estimate is None or earliest <= at.estimate <= latest for at in line.occurrences)


@rule(Phase.BURSTS)
def moved_at_another_time(job: Timeline) -> Iterator[Ruling]:
    """A change that jobs often survive counts only if it began at the failure, and does not happen all the time."""
    changes = [event for event in job.candidates if event.from_metrics]
    if not changes:
        return
    window = failure_window(job)
    failure = window.span
    faults = job.of_kind(lambda event: event.from_metrics and event.cause)
    earlier = [event for event in faults if failure and (event.first.latest or 0) < failure[0] - _MAX_LEAD_SECONDS]
    episodes_on_device = Counter(map(_device_key, earlier))
    episodes_anywhere = Counter(event.name for event in earlier if event.first.earliest is not None)
    for event in changes:
        earliest, latest = event.first.earliest or 0, event.first.latest or 0
        gap = 0 if "reboot" in event.tags else latest - earliest
        if job.weight(event) != "weak":
            until_end = window.job_end - (event.last.latest or 0) if window.job_end else 0
            if gap > _MAX_SAMPLE_GAP_SECONDS:
                yield doubtful(event, f"the samples on either side of it are {duration(gap)} apart", kind="time")
            elif until_end > COLLECTIVE_TIMEOUT + USUAL_SHUTDOWN and not window.signs and not job.progress:
                yield doubtful(event, f"the job ended {duration(until_end)} later", weight="weak")
        elif failure is None:
            yield dismiss(job, event, "nothing shows that the job stopped then", SURVIVED)
        elif latest < failure[0] - _MAX_LEAD_SECONDS:
            yield dismiss(job, event, f"it began {duration(failure[0] - latest)} before the failure", SURVIVED)
        elif earliest > failure[1] + _MAX_SCRAPER_SKEW_SECONDS:
            yield dismiss(job, event, "it began after the failure", AFTER_THE_FAILURE)
        elif gap > _MAX_SAMPLE_GAP_SECONDS:
            yield dismiss(job, event, "its samples are too far apart to tie it to the failure", SURVIVED)
        elif episodes_on_device[_device_key(event)] >= _MIN_CHRONIC_EPISODES:
            yield dismiss(job, event, "it is chronic there, and the job had survived it before", SURVIVED)
        elif _may_be_chance(job, episodes_anywhere[event.name], failure, gap):
            yield dismiss(job, event, "it happened so often in the job that its timing may be chance", SURVIVED)


def _device_key(event: Event) -> tuple[str | None, ...]:
    return event.name, event.node, event.fields.get("gpu") or event.fields.get("port")


def _may_be_chance(job: Timeline, episodes: int, failure: Span, sample_gap: float) -> bool:
    """Whether a change this frequent may well fall at the failure by chance, as it will among thousands of devices."""
    if episodes < _MIN_CHRONIC_EPISODES:
        return False
    first_sample = min(source.first_time or failure[0] for source in job.sources if source.format == METRICS)
    seconds_at_failure = failure[1] - failure[0] + _MAX_LEAD_SECONDS + sample_gap
    return episodes * seconds_at_failure > _MAX_CHANCE * (failure[0] - first_sample)


@rule(Phase.DEPTH)
def logs_outrank_metrics(job: Timeline) -> Iterator[Ruling]:
    """A metric never ties with a log. A fault in a metric must precede or explain each firm error in the logs.

    A change that jobs often survive must explain every other candidate, and loses to any firm error.
    """
    changes = [event for event in job.candidates if event.from_metrics]
    if not changes:
        return
    rivals = _rivals_of_metrics(job)
    job_failed = bool(failure_window(job).signs)
    gpu_errors = [event for event in job.in_order(job.tagged("gpu")) if event.from_job and event.cause]
    error_nodes = {event.node for event in gpu_errors}
    for event in changes:
        winner = next((rival for rival in rivals if outranks_metric(job, rival, event, job_failed=job_failed)), None)
        # A link's fault reaches other nodes' GPUs, but hardly without an error on its own node.
        if not winner and gpu_errors and job.weight(event) == "weak" and error_nodes.isdisjoint({event.node, None}):
            winner = gpu_errors[0]
        if not winner:
            continue
        both_nvlink = job.component_of(winner) == job.component_of(event) == "nvlink"
        if both_nvlink or (winner.cause == event.cause and not job.is_node_fault(event)):
            yield downstream(event, f"other evidence shows the same more exactly: {winner.summary}", of=winner)
        else:
            reason = f"there is plainer evidence for: {job.causes[winner.cause or ''].title}"
            yield dismiss(job, event, reason, NOT_THE_CAUSE, alternative=job.weight(event) == "firm")


def _rivals_of_metrics(job: Timeline) -> list[Event]:
    """The log lines and firm metrics among the candidates, strongest first, and one of each signature and node."""
    rivals = job.in_order(event for event in job.candidates if not event.from_metrics or job.weight(event) == "firm")
    rivals.sort(key=lambda event: (job.weight(event) != "firm", event.from_metrics))
    repeats = group_by(rivals, lambda event: (event.name, event.node))
    return [events[0] for events in repeats.values()][:_MAX_RIVALS_COMPARED]


@rule(Phase.DEPTH)
def moved_at_the_failure(job: Timeline) -> Iterator[Ruling]:
    """A change that jobs often survive is the cause if it began at the failure and nothing else fits.

    If it began on several nodes then, it points at what they share, and none of them is blamed.
    """
    weak_changes = (event for event in job.candidates if event.from_metrics and event.signature.weight == "weak")
    faults = list(filter(job.is_node_fault, weak_changes))
    if not faults:
        return
    earliest = min(event.first.earliest or 0 for event in faults) - _SIMULTANEOUS_SECONDS
    latest = max(event.first.latest or 0 for event in faults) + _SIMULTANEOUS_SECONDS
    names, nodes = {event.name for event in faults}, {event.node for event in faults}
    for event in job.of_kind(lambda event: event.name in names and event.cause):
        if event.first.earliest and earliest <= (event.first.latest or 0) <= latest:
            nodes.add(event.node)
    # A bare exit does not show that a node failed the job, so the change stays weak unless there is an error too.
    has_error = any({"exit", "stop"}.isdisjoint(sign.tags) for sign in failure_window(job).signs)
    weight: Weight | None = "vague" if has_error else None
    for event in faults:
        if len(nodes) > 1:
            reason = f"metrics moved on {len(nodes)} nodes at once, which points at what they share"
            yield upheld(event, reason, weight=weight, blames_node=False, drain=False)
        else:
            yield upheld(event, "it began as the job failed, and on no other node", weight=weight)
