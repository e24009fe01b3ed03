"""Metrics, against the logs: they bear out what a log says, and speak alone only where no log does."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, downstream, rule, unrelated, upheld
from gpu_attribution.engine.correlate.tolerances import REPORTING_SLACK
from gpu_attribution.engine.model.definitions import Weight
from gpu_attribution.rules.correlation.failure import failure_signs
from gpu_attribution.rules.correlation.ranking import NOT_THE_CAUSE, is_a_bug
from gpu_attribution.rules.correlation.signs import is_open, set_aside

_MOST_COMPARED = 64
_AT_ONCE = 120


@rule(Phase.TEARDOWN)
def metric_repeats_a_log(job: Timeline) -> Iterator[Ruling]:
    """Where a node's log shows the same fault, its line decides: it has the exact time and the error words."""
    moved = [event for event in job.of_kind(lambda event: event.from_metrics) if is_open(job, event)]
    lines: defaultdict[str | None, list[Event]] = defaultdict(list)
    for event in job.events if moved else ():
        if event.signature.log == "node" and not event.from_metrics:
            lines[event.node].append(event)
    for event in moved:
        same = [line for line in lines[event.node] if _is_same_fault(job, event, line) and _coincide(event, line)]
        if standing := [line for line in same if job.status(line).standing != "unrelated"]:
            line = job.in_order(standing)[0]
            yield downstream(event, f"it bears out the node's log: {line.summary}", of=line)
        elif same and "reboot" not in event.tags:  # a log shows when a node came back, not when it went
            yield unrelated(event, f"the node's log shows the same, and it did not end the job: {same[0].summary}")


def _is_same_fault(job: Timeline, event: Event, line: Event) -> bool:
    if event.device is None or line.device in (None, event.device):
        if "label" in event.fields and event.fields["label"] == line.fields.get("label"):
            return True
        if event.cause and event.cause == line.cause:
            return True
    leads = job.status(line).standing == "candidate" and job.is_node_fault(line) and job.weight(line) == "firm"
    return leads and event.cause is not None


def _coincide(event: Event, line: Event) -> bool:
    low = (event.first.earliest or 0) - REPORTING_SLACK
    high = (event.last.latest or 0) + REPORTING_SLACK + line.signature.lag
    return any(at.estimate is None or low <= at.estimate <= high for at in line.occurrences)


@rule(Phase.DEPTH)
def logs_outrank_metrics(job: Timeline) -> Iterator[Ruling]:
    """A metric never ties with a log. A fault in it must precede or explain each plain error in the logs.

    What jobs often survive must explain all else that stands, and yields to any firm error.
    """
    moved = [event for event in job.candidates if event.from_metrics]
    if not moved:
        return
    rivals = job.in_order(event for event in job.candidates if not event.from_metrics or job.weight(event) == "firm")
    rivals = sorted(rivals, key=lambda event: (job.weight(event) != "firm", event.from_metrics))
    kinds: dict[tuple[str, str | None], Event] = {}
    for rival in rivals:
        kinds.setdefault((rival.name, rival.node), rival)
    rivals = list(kinds.values())[:_MOST_COMPARED]
    failed = bool(failure_signs(job))
    gpu_errors = [event for event in job.in_order(job.tagged("gpu")) if event.from_job and event.cause]
    hit = {event.node for event in gpu_errors}
    for event in moved:
        # A link's fault reaches other nodes' GPUs, but hardly without an error on its own node.
        elsewhere = gpu_errors if job.weight(event) == "weak" and hit.isdisjoint({event.node, None}) else []
        if winner := next(chain((rival for rival in rivals if _outranks(job, rival, event, failed)), elsewhere), None):
            both_nvlink = all((each.cause or "").startswith("nvlink.") for each in (winner, event))
            if both_nvlink or (winner.cause == event.cause and not job.is_node_fault(event)):
                yield downstream(event, f"it echoes what is shown more exactly: {winner.summary}", of=winner)
            else:
                reason = f"there is plainer evidence for: {job.causes[winner.cause or ''].title}"
                yield set_aside(job, event, reason, NOT_THE_CAUSE, alternative=job.weight(event) == "firm")


def _outranks(job: Timeline, rival: Event, event: Event, failed: bool) -> bool:
    if "kill" in rival.tags:
        return not failed and not job.precedes(event, rival)
    same_place = rival.node in (None, event.node)
    if rival.cause == event.cause and not job.is_node_fault(event):
        return not rival.from_metrics
    if rival.cause == event.cause and same_place:
        return False
    if job.weight(event) != "weak":
        plain = not rival.from_metrics and (job.weight(rival) == "firm" or is_a_bug(job, rival))
        # A lost node makes its peers raise almost anything, but not these.
        explained = job.explains(event, rival) and not is_a_bug(job, rival)
        return plain and not explained and not job.precedes(event, rival)
    if job.weight(rival) == "weak" and rival.from_job and rival.cause != "unknown":
        return False
    if rival.cause == "app.hang":
        return not same_place
    return job.weight(rival) == "firm" or not job.explains(event, rival)


@rule(Phase.DEPTH)
def moved_at_the_failure(job: Timeline) -> Iterator[Ruling]:
    """What jobs often survive is the cause if it began at the failure and nothing else fits.

    If it began on several nodes then, it points at what they share, and none is blamed.
    """
    moved = [event for event in job.candidates if event.from_metrics and event.signature.weight == "weak"]
    faults = [event for event in moved if job.is_node_fault(event)]
    if not faults:
        return
    low = min(event.first.earliest or 0 for event in faults) - _AT_ONCE
    high = max(event.first.latest or 0 for event in faults) + _AT_ONCE
    names = {event.name for event in faults}
    alike = (event for event in job.events if event.name in names and event.cause and event.first.earliest)
    nodes = {event.node for event in alike if low <= (event.first.latest or 0) <= high} | {each.node for each in faults}
    # A bare exit does not show that a node let the job down.
    shown = any({"exit", "stop"}.isdisjoint(sign.tags) for sign in failure_signs(job))
    for event in faults:
        weight: Weight | None = "vague" if shown else None
        if len(nodes) > 1:
            reason = f"metrics moved on {len(nodes)} nodes at once, which points at what they share"
            yield upheld(event, reason, weight=weight, blames_node=False, drain=False)
        else:
            yield upheld(event, "it began as the job failed, and on no other node", weight=weight)
