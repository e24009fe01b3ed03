"""Order: among unrelated candidates the earlier wins, and a kill that ends a stalled job is not the cause."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, downstream, noted, rule, upheld
from gpu_attribution.engine.model.definitions import WEIGHT_ORDER
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.correlation.signs import follows_kill, is_uncaught, set_aside, standing_kills

NOT_THE_CAUSE = "fault.not_the_cause"
SIGNAL_BEFORE_NOTICE = 30

_SHORTEST_STALL = 60
_MISSED_REPORTS = 3
_MOST_COMPARED = 200
_PROGRAM_BUGS = (
    "KeyError",
    "AttributeError",
    "TypeError",
    "NameError",
    "IndexError",
    "ZeroDivisionError",
    "SyntaxError",
)


@rule(Phase.ORDER)
def stalled_before_the_kill(job: Timeline) -> Iterator[Ruling]:
    """A time limit or a cancellation that ends a job already stalled by a fault is not the cause: the fault is."""
    kills = standing_kills(job)
    if not kills:
        return
    kill = kills[0]
    stall = stall_before(job, kill)
    signs = [event for event in job.tagged("timeout", "exit") if failed_before(job, event, kill)]
    others = job.in_order(event for event in job.candidates if "kill" not in event.tags)
    faults = [event for event in others if _stalled_it(job, event, kill, stall, bool(signs))]
    if first := next(iter(faults + signs), None):
        yield from (downstream(each, f"the job had already failed: {first.summary}", of=first) for each in kills)
        return
    running = "training was under way until the kill" if stall == 0 else "nothing had stopped the job before it"
    yield from (upheld(each, running, ranks=()) for each in kills)
    yield from (set_aside(job, event, running, NOT_THE_CAUSE, alternative=stall != 0) for event in others)
    if stall:
        sentence = f"The job logged no progress in the {duration(stall)} before it was killed, so it may have hung."
        yield noted(kill, sentence, finding="job.stalled")


def stall_before(job: Timeline, kill: Event) -> float | None:
    """For how long progress had stopped: 0 if it went on until the kill, None if the logs cannot tell."""
    marks = [mark for mark in job.progress if mark.at.time is not None]
    if marks and kill.first.time is not None:
        times = sorted(mark.at.time or 0 for mark in marks)
        pauses = [later - earlier for earlier, later in pairwise(times) if later > earlier]
        silence = kill.first.time - times[-1]
        if silence <= max(_SHORTEST_STALL, _MISSED_REPORTS * median(pauses or [0])):
            return 0
        return silence if pauses else None
    return None


def failed_before(job: Timeline, event: Event, kill: Event) -> bool:
    if follows_kill(job, event) or not job.precedes(event, kill):
        return False
    # The signal can reach the workers before the scheduler's notice reaches the log.
    long_before = (job.gap(event, kill) or 0) > SIGNAL_BEFORE_NOTICE and kill.cause != "scheduler.preempted"
    return "timeout" in event.tags or long_before


def _stalled_it(job: Timeline, event: Event, kill: Event, stall: float | None, failed: bool) -> bool:
    weight = job.weight(event)
    if weight == "weak":
        return bool(stall or failed) and not job.precedes(kill, event)
    if failed or stall or "step" in kill.tags or "record" in event.tags:
        return True
    if job.precedes(event, kill):
        return weight == "firm" or is_uncaught(event) or stall is None
    # Nothing orders the two, so the fault counts only against a job that never showed progress.
    return weight == "firm" and not job.progress


@rule(Phase.ORDER)
def earliest_fault(job: Timeline) -> Iterator[Ruling]:
    """Among unrelated candidates the earlier wins. Where clocks cannot separate them, all stand: `ambiguous`."""
    candidates = job.in_order(job.candidates)
    strong = [event for event in candidates if job.weight(event) != "weak"] or candidates
    leaders: dict[tuple[object, ...], Event] = {}
    for event in strong:
        leaders.setdefault((*_incident(job, event), event.name, event.source.log), event)
    rivals = list(leaders.values())
    first = [event for event in rivals if not any(job.precedes(other, event) for other in rivals[:_MOST_COMPARED])]
    winners = _break_tie(job, first or rivals)
    incidents = {_incident(job, event) for event in winners}
    tied = len({event.cause for event in winners}) > 1
    for event in candidates:
        if _incident(job, event) in incidents or any(_same_cause_seen_twice(event, each) for each in winners[:8]):
            if tied:
                yield upheld(event, "no clock separates it from another fault")
            elif job.status(event).decided_by is None:
                yield upheld(event, "nothing earlier or deeper explains it")
        else:
            yield _lost(job, event, winners[0])


def _incident(job: Timeline, event: Event) -> tuple[object, ...]:
    """Events of one incident stand or fall together: one fault of one node, or one error on many ranks."""
    if job.is_node_fault(event) and not event.from_job:
        return event.cause, event.node
    return event.cause, event.fields.get("exception") if event.cause == "app.exception" else None


def _same_cause_seen_twice(event: Event, winner: Event) -> bool:
    same_place = event.node is None or winner.node is None or event.node == winner.node
    return event.cause == winner.cause != "app.exception" and same_place


def _break_tie(job: Timeline, tied: list[Event]) -> list[Event]:
    def strength(event: Event) -> tuple[bool, int, bool]:
        undated = not event.from_job and "record" not in event.tags and event.last.estimate is None
        return (
            undated and job.has_job_log,
            0 if is_a_bug(job, event) else WEIGHT_ORDER[job.weight(event)],
            event.cause == "unknown",
        )

    best = min(map(strength, tied), default=None)
    tied = [event for event in tied if strength(event) == best]
    if len({event.cause for event in tied}) < 2:
        return tied
    # One node's system log knows more about it than a program does, and any diagnosis says more than "it raised".
    nodes = {event.node for event in tied} - {None}
    if len(nodes) <= 1 and all(map(job.is_node_fault, tied)):
        return [min(tied, key=lambda event: event.from_job)]
    if all(event.from_job for event in tied):
        tied = [event for event in tied if not is_a_bug(job, event)] or tied
    if all(event.from_job for event in tied) and len({event.source.log for event in tied}) == 1:
        return [min(tied, key=lambda event: job.onset(event).line)]
    return [event for event in tied if event.cause != "app.exception" or is_a_bug(job, event)] or tied


def is_a_bug(job: Timeline, event: Event) -> bool:
    """No fault of a node raises these, so they are as firm as any other cause."""
    return job.weight(event) == "vague" and event.fields.get("exception", "").rstrip(": ") in _PROGRAM_BUGS


def _lost(job: Timeline, event: Event, winner: Event) -> Ruling:
    title = job.causes[winner.cause or ""].title
    if job.weight(event) == "weak" and job.weight(winner) != "weak":
        return set_aside(job, event, f"jobs often survive it, and there is a firmer cause: {title}", NOT_THE_CAUSE)
    later = job.precedes(winner, event)
    reason = f"it came after the first failure: {title}" if later else f"there is firmer evidence for: {title}"
    if later and (event.from_job or event.node == winner.node):
        return downstream(event, reason, of=winner, alternative=job.weight(event) == "firm")
    return set_aside(job, event, reason, NOT_THE_CAUSE, alternative=True)
