"""Teardown: what follows a kill is its consequence."""

from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, downstream, noted, rule
from gpu_attribution.engine.correlate.tolerances import REPORTING_SLACK
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.correlation.signs import set_aside, standing_kills, timeout_of

AFTER_THE_FAILURE = "fault.after_failure"

# A collective that was enqueued early starts its watchdog before the stall itself.
_STALL_UNCERTAINTY = 120


@rule(Phase.TEARDOWN)
def step_cancelled_by_srun(job: Timeline) -> Iterator[Ruling]:
    """srun cancels a step when one of its tasks fails; that is not a person cancelling the job."""
    exits = job.in_order(job.tagged("exit"))[:1]
    for event in standing_kills(job):
        if "step" not in event.tags or job.scope.terminal_state == "cancelled":
            continue
        if job.scope.terminal_state != "unknown":
            yield downstream(event, "only the step was cancelled, not the job")
        elif any(job.logged_before(failure, event) for failure in exits):
            yield downstream(event, "a task had already failed")


@rule(Phase.TEARDOWN)
def after_the_kill(job: Timeline) -> Iterator[Ruling]:
    """What follows a kill by the scheduler is its consequence."""
    # A notice in a log says when the kill came; a scheduler's record only says when all was over.
    kills = [kill for kill in standing_kills(job) if "record" not in kill.tags] or standing_kills(job)
    for event in job.related if kills else ():
        if "kill" in event.tags or "record" in event.tags or _reported_late(job, event, kills[0]):
            continue
        if kill := next((kill for kill in kills[:4] if _follows(job, kill, event)), None):
            yield downstream(event, f"it came after the kill: {kill.summary}", of=kill)
            yield from _note_fault(job, event)


def _reported_late(job: Timeline, event: Event, stop: Event) -> bool:
    gap = job.gap(stop, event)
    return event.signature.lag > 0 and (gap is None or gap < event.signature.lag)


def _follows(job: Timeline, stop: Event, event: Event) -> bool:
    if job.precedes(stop, event):
        return True
    gap = job.gap(stop, event)
    return gap is not None and gap >= 0 and "record" not in stop.tags and not job.logged_before(event, stop)


def _note_fault(job: Timeline, event: Event) -> Iterator[Ruling]:
    if job.is_node_fault(event) and job.weight(event) == "firm":
        yield noted(event, f"{event.summary}: it came after the job had been stopped", finding=AFTER_THE_FAILURE)


@rule(Phase.TEARDOWN)
def after_the_launcher_gave_up(job: Timeline) -> Iterator[Ruling]:
    """Once a launcher has seen a worker fail it kills the rest, which crash, time out or restart in vain."""
    stops = job.in_order(event for event in job.tagged("stop", "exit") if event.from_job and not event.cause)
    if not stops:
        return
    stop = stops[0]
    earlier = [event for event in job.candidates if job.weight(event) != "weak" and job.precedes(event, stop)][:32]
    for event in job.candidates:
        if {"kill", "record"} & set(event.tags) or _reported_late(job, event, stop) or not job.precedes(stop, event):
            continue
        gap = job.gap(stop, event)
        if event.from_job:
            # A worker's last words may be flushed after the launcher's, so they stand unless something else does.
            fallout = "start-up" in event.tags or (bool(earlier) and job.weight(event) != "firm")
        else:
            # So does a fault that a node with a fast clock logs a little late, if it accounts for all that came before.
            accounts = job.weight(event) == "firm" and all(job.explains(event, other) for other in earlier)
            fallout = not accounts or (gap or 0) > REPORTING_SLACK
        if fallout:
            yield downstream(event, "the launcher had already begun to stop the job", of=stop)
            yield from _note_fault(job, event)


@rule(Phase.TEARDOWN)
def after_the_stall_began(job: Timeline) -> Iterator[Ruling]:
    """A fault cannot have begun a stall that was already under way, and errors after a timeout are its fallout."""
    timeouts = job.in_order(job.tagged("timeout"))
    if not timeouts:
        return
    first = timeouts[0]
    for event in job.candidates:
        if {"kill", "record", "names-absent"} & set(event.tags):
            continue
        if event.from_job:
            if job.weight(event) != "firm" and not event.signature.lag and job.precedes(first, event):
                yield downstream(event, "a collective had already timed out", of=first)
        elif (gap := job.gap(first, event)) is not None:
            late = gap + (timeout_of(first) or 0)
            if late > _STALL_UNCERTAINTY + event.signature.lag and not _struck_before(job, event):
                reason = f"the job had already been stalled for {duration(late)}"
                yield set_aside(job, event, reason, AFTER_THE_FAILURE, alternative=True)


def _struck_before(job: Timeline, event: Event) -> bool:
    """A GPU that stops answering stalls its job at once, but the driver says so only when someone next calls it."""
    return (
        event.cause in ("gpu.firmware", "gpu.off_bus")
        and job.weight(event) == "firm"
        and any(job.precedes(event, timeout) for timeout in job.tagged("timeout")[:1])
    )
