"""Scope rules for the attempt itself: how the scheduler ended it, its time window and its nodes."""

import re
from collections.abc import Iterator
from signal import SIGFPE, SIGILL, SIGSEGV

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, derived, doubtful, noted, rule, unrelated
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.engine.correlate.tolerances import MAX_ZONE_DIFFERENCE, REPORTING_DELAY
from gpu_attribution.engine.model.definitions import Weight
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.correlation.common import OUT_OF_SCOPE, dismiss, without_blame
from gpu_attribution.rules.correlation.failure_window import failure_window
from gpu_attribution.rules.correlation.gpu_state import is_still_lost
from gpu_attribution.rules.parsers.job_states import cause_of_state, state_word

# How many seconds after a fault the scheduler may close the job.
_CLOSING_DELAYS = {"host.down": 600, "app.host_oom": 3600}
_EXIT_COMMAND_NOT_FOUND = 127
# Slurm records this signal when it cannot open the job's output file.
_SIGNAL_OUTPUT_UNWRITABLE = 53
_CRASH_SIGNALS = (SIGILL, SIGFPE, SIGSEGV)
_SWITCH_NAME = re.compile(r"switch|nvsw|(?:^|[-_])sw[-_\d]", re.IGNORECASE)


@rule(Phase.SCOPE)
def scheduler_record(job: Timeline) -> Iterator[Ruling]:
    """The state in which the scheduler closed the job is evidence, whether or not a log repeats it."""
    for record in job.facts:
        if "record" in record.tags and (ruling := _from_state(job, record) or _from_exit_code(job, record)):
            yield ruling


def _from_state(job: Timeline, record: Event) -> Ruling | None:
    state = record.fields["state"]
    cause, is_requeued = cause_of_state(state), state_word(state) == "REQUEUED"
    # Requeueing a job that has failed overwrites its state. A job that was still running has no exit code.
    if cause is None or (is_requeued and (record.number("exit_code") or record.number("signal"))):
        return None
    node = job.node_of(record) if cause == "host.down" else record.node
    return derived(
        record,
        "the scheduler's own record",
        name="scheduler-state",
        cause=cause,
        summary=f"the scheduler closed the job as {state}",
        weight="vague" if is_requeued or (cause == "host.down" and node is None) else "firm",
        node=node,
        tags=("kill", "record") if cause.startswith("scheduler.") else ("record",),
        lag=_CLOSING_DELAYS.get(cause, 0),
    )


def _from_exit_code(job: Timeline, record: Event) -> Ruling | None:
    signal = record.number("signal")
    if record.number("exit_code") == _EXIT_COMMAND_NOT_FOUND:
        cause, summary = "app.environment", "exit code 127: a command was not found"
    elif signal == _SIGNAL_OUTPUT_UNWRITABLE:
        cause, summary = "app.launch", "Slurm could not open the job's output file (0:53)"
    elif signal in _CRASH_SIGNALS:
        cause, summary = "app.crash", f"the job died of signal {signal}"
    else:
        return None
    weight: Weight = "firm" if signal == _SIGNAL_OUTPUT_UNWRITABLE and not job.has_job_log else "weak"
    return derived(record, "the job's exit code", name="exit-code", cause=cause, summary=summary, weight=weight)


@rule(Phase.SCOPE)
def outside_the_window(job: Timeline) -> Iterator[Ruling]:
    """An event outside the window is not the cause. The window runs from the job's start to a minute after its end,
    and stops before any later attempt."""
    opens, closes = job.scope.window
    for event in job.events:
        if in_window(event.first, job.scope) or in_window(event.last, job.scope):
            continue
        if event.last.latest is not None and event.last.latest < opens:
            reason = f"logged {duration(opens - event.last.latest)} before the job started"
        else:
            reason = f"logged {duration((event.first.earliest or closes) - closes)} after the job's window closed"
        # If the GPU is still lost, `lost_before_the_job` decides later whether that is the cause or a finding.
        yield unrelated(event, reason) if is_still_lost(job, event) else dismiss(job, event, reason, OUT_OF_SCOPE)
        first, last = event.source.first_time, event.source.last_time
        if event.from_job and first and last and (last < opens or first > closes):
            hint = f"All of {event.source.name} is dated outside the job's window: check --timezone and the attempt."
            yield noted(event, hint, finding="scope.log_outside_window")


@rule(Phase.SCOPE)
def taken_out_after_the_job(job: Timeline) -> Iterator[Ruling]:
    """A node that an epilog or an operator took out of service after the job ended did not end the job."""
    end = failure_window(job).job_end
    if end is None:
        return
    # Slurm sets a lost node down and closes its jobs in one go, so the two may be logged in either order.
    if cause_of_state(job.workload.state) == "host.down":
        end += REPORTING_DELAY
    for event in job.tagged("out-of-service"):
        if event.first.time is not None and event.first.time >= end:
            yield dismiss(job, event, "the job had already ended", OUT_OF_SCOPE)


@rule(Phase.SCOPE)
def far_from_the_jobs_log(job: Timeline) -> Iterator[Ruling]:
    """If the job's start is unknown, a node's line is out of scope when it is further from the job's own log than any
    difference between time zones."""
    times = [time for log in job.job_logs for time in (log.first_time, log.last_time) if time]
    if job.workload.start or not times:
        return
    for event in job.related:
        if event.source.log_class == "node" and event.first.time and event.last.time:
            apart = max(min(times) - event.last.time, event.first.time - max(times))
            if apart > MAX_ZONE_DIFFERENCE:
                yield dismiss(job, event, f"it is {duration(apart)} away from the job's log", OUT_OF_SCOPE)


@rule(Phase.SCOPE)
def left_by_an_earlier_attempt(job: Timeline) -> Iterator[Ruling]:
    """An undated line between two attempts counts only if this attempt shows nothing else, and never blames a node."""
    was_requeued = (job.workload.attempt or 1) > 1 or any(
        not in_window(event.first, job.scope) for event in job.ever_tagged("ends-attempt")
    )
    if not (was_requeued or any(source.uncertain for source in job.sources)):
        return

    def may_be_earlier(event: Event) -> bool:
        if event.last.earliest is None:
            return event.source.uncertain
        return was_requeued and event.last.earliest < job.scope.window[0]

    between = list(filter(may_be_earlier, job.related))
    # If nothing marks this attempt's beginning, the error at the end of the log is the likeliest to be its own.
    unmarked = [event for event in between if event.last.earliest is None and event.cause]
    last = max(unmarked, key=lambda event: event.last.line, default=None)
    has_own_cause = any(job.weight(event) != "weak" for event in set(job.candidates).difference(between))
    for event in between:
        if event.from_metrics:
            continue
        may_be_own = event not in unmarked or (last is not None and event.cause == last.cause)
        if event.cause and may_be_own and not has_own_cause and not job.is_node_fault(event):
            yield doubtful(event, "the error is undated, and may belong to the attempt before", kind="time")
        elif event in unmarked:
            reason = "nothing shows that it is this attempt's, and not an earlier run's"
            yield unrelated(event, reason, alternative=True)
        elif event.cause or event.last.latest is not None:
            yield unrelated(event, "it follows the lines of an earlier attempt, and none of this one")


@rule(Phase.SCOPE)
def outside_the_allocation(job: Timeline) -> Iterator[Ruling]:
    """A node that the job did not have cannot have ended it, but a switch that the job used can."""
    allocation = set(job.workload.nodes)
    if not allocation:
        return
    for event in job.events:
        if event.node is None or event.node in allocation or job.is_dismissed(event):
            continue
        if "switch" not in event.tags or not _SWITCH_NAME.search(event.node):
            yield dismiss(job, event, f"{event.node} is not one of the job's nodes", OUT_OF_SCOPE)
        elif event.cause:
            yield without_blame(event, f"{event.node} is a switch, not a compute node")


@rule(Phase.SCOPE)
def undated_evidence(job: Timeline) -> Iterator[Ruling]:
    """A node's line that cannot be placed in the job's time still counts, with lower confidence."""
    has_window = job.workload.start is not None
    for event in job.candidates:
        if event.source.log_class == "job" or "record" in event.tags:
            if event.name == "node-booted":  # /proc/version holds the same line
                yield unrelated(event, "the job itself printed it, so its node was up")
        elif "needs-window" in event.tags and not (has_window and event.first.time):
            yield unrelated(event, "nothing shows that the job was running then")
        elif event.last.estimate is None:
            yield doubtful(event, "the fault's line has no date to tie it to the job", kind="time")
        elif not has_window and "job" not in event.fields:
            yield doubtful(event, "the job's window is not known", kind="time")
