"""The teardown phase: an event that follows a kill, or a failure already under way, is not the cause."""

from collections.abc import Iterator
from signal import SIGTERM

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, downstream, noted, rule
from gpu_attribution.engine.correlate.tolerances import REPORTING_SLACK, STALL_UNCERTAINTY
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.correlation.common import AFTER_THE_FAILURE, OUT_OF_SCOPE, dismiss, timeout_of
from gpu_attribution.rules.correlation.failure_window import failure_window
from gpu_attribution.rules.correlation.scope.neighbours import may_be_another_process

# Each event is compared with only the earliest kills and faults, because thousands of ranks may repeat them.
_MAX_KILLS_COMPARED = 4
_MAX_EARLIER_FAULTS_COMPARED = 32


@rule(Phase.TEARDOWN)
def another_process_before_a_kill(job: Timeline) -> Iterator[Ruling]:
    """A fault that ends one process, which nothing ties to the job, does not outweigh a scheduler's kill."""
    window = failure_window(job)
    kill = next((kill for kill in window.kills if "step" not in kill.tags), None)
    if kill is None or window.silence_before(kill) or window.signs_before(kill):
        return
    for fault in job.tagged("per-process"):
        if may_be_another_process(job, fault) and not job.precedes(kill, fault):
            yield dismiss(job, fault, "nothing ties its process to the job, which the scheduler stopped", OUT_OF_SCOPE)


@rule(Phase.TEARDOWN)
def step_cancelled_by_srun(job: Timeline) -> Iterator[Ruling]:
    """srun cancels a step when one of its tasks fails. That is not a person cancelling the job."""
    state = job.scope.terminal_state
    cancellations = [kill for kill in failure_window(job).kills if "step" in kill.tags]
    if not cancellations or state == "cancelled":
        return
    # A task that died of SIGTERM was itself being cancelled.
    exits = job.in_order(event for event in job.tagged("exit") if event.number("signal") != SIGTERM)
    for event in cancellations:
        if state != "unknown":
            yield downstream(event, "only the step was cancelled, not the job")
        elif exits and job.logged_before(exits[0], event):
            yield downstream(event, "a task had already failed")


@rule(Phase.TEARDOWN)
def after_the_kill(job: Timeline) -> Iterator[Ruling]:
    """What follows a kill by the scheduler is its consequence."""
    kills = failure_window(job).kills
    if not kills:
        return
    # A notice in a log says when the kill came. A scheduler's record says only when the job was over.
    kills = ([kill for kill in kills if "record" not in kill.tags] or kills)[:_MAX_KILLS_COMPARED]
    for event in job.related:
        if not _may_follow(job, kills[0], event):
            continue
        if kill := next((kill for kill in kills if _came_after_kill(job, kill, event)), None):
            yield from _rule_as_teardown(job, event, f"it came after the kill: {kill.summary}", kill)


def _came_after_kill(job: Timeline, kill: Event, event: Event) -> bool:
    if job.precedes(kill, event):
        return True
    gap = job.gap(kill, event)
    return gap is not None and gap >= 0 and "record" not in kill.tags and not job.logged_before(event, kill)


@rule(Phase.TEARDOWN)
def after_the_launcher_gave_up(job: Timeline) -> Iterator[Ruling]:
    """Once a launcher has seen a worker fail, it kills the rest. Their crashes, timeouts and restarts are teardown."""
    stop = failure_window(job).first_stop
    if stop is None:
        return
    earlier = [event for event in job.candidates if job.weight(event) != "weak" and job.precedes(event, stop)]
    earlier = earlier[:_MAX_EARLIER_FAULTS_COMPARED]
    for event in job.candidates:
        if not _may_follow(job, stop, event) or not job.precedes(stop, event):
            continue
        if event.traceback and event.traceback.fate == "wrapped":
            continue  # `spawn` stops the other workers before it prints the first one's error
        if event.from_job:
            # A worker's error may be flushed after the launcher's line, so it stays unless there is an earlier one.
            is_teardown = "start-up" in event.tags or (bool(earlier) and job.weight(event) != "firm")
        else:
            # A node with a fast clock logs its fault a little late, so the fault stays if it explains all before it.
            explains_all = job.weight(event) == "firm" and all(job.explains(event, other) for other in earlier)
            is_teardown = not explains_all or (job.gap(stop, event) or 0) > REPORTING_SLACK
        if is_teardown:
            yield from _rule_as_teardown(job, event, "the launcher had already begun to stop the job", stop)


def _may_follow(job: Timeline, stop: Event, event: Event) -> bool:
    """False for kills and records, and for a fault that is logged with a lag and so may be older than the stop."""
    if "kill" in event.tags or "record" in event.tags:
        return False
    return event.signature.lag <= 0 or (job.gap(stop, event) or 0) >= event.signature.lag


def _rule_as_teardown(job: Timeline, event: Event, reason: str, stop: Event) -> Iterator[Ruling]:
    yield downstream(event, reason, of=stop)
    if job.is_firm_node_fault(event):
        yield noted(event, f"{event.summary}: it came after the job had been stopped", finding=AFTER_THE_FAILURE)


@rule(Phase.TEARDOWN)
def after_the_stall_began(job: Timeline) -> Iterator[Ruling]:
    """A fault cannot have started a stall that was already under way, and errors after a timeout follow from it."""
    timeout = failure_window(job).first_timeout
    if timeout is None:
        return
    for event in job.candidates:
        if not {"kill", "record", "names-absent"}.isdisjoint(event.tags):
            continue
        if event.from_job:
            if job.weight(event) != "firm" and not event.signature.lag and job.precedes(timeout, event):
                yield downstream(event, "a collective had already timed out", of=timeout)
        elif (gap := job.gap(timeout, event)) is not None:
            stalled_for = gap + (timeout_of(timeout) or 0)
            if stalled_for > STALL_UNCERTAINTY + event.signature.lag and not _was_noticed_late(job, event):
                reason = f"the job had already been stalled for {duration(stalled_for)}"
                yield dismiss(job, event, reason, AFTER_THE_FAILURE, alternative=True)


def _was_noticed_late(job: Timeline, event: Event) -> bool:
    """A GPU that stops answering stalls its job at once, but the driver logs it only when the GPU is next called."""
    stopped_answering = event.cause in ("gpu.firmware", "gpu.off_bus") and job.weight(event) == "firm"
    return stopped_answering and job.precedes(event, job.tagged("timeout")[0])
