"""Scope: evidence outside the attempt's nodes or window is not its cause."""

import re
from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, derived, doubtful, noted, rule, unrelated, upheld
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.engine.correlate.tolerances import REPORTING_DELAY
from gpu_attribution.engine.model.definitions import Weight
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.correlation.conditions import is_still_lost
from gpu_attribution.rules.correlation.signs import set_aside, signal_of

OUT_OF_SCOPE = "fault.out_of_scope"

_CAUSE_OF_STATE = {
    "TIMEOUT": "scheduler.time_limit",
    "DEADLINE": "scheduler.time_limit",
    "DEADLINEEXCEEDED": "scheduler.time_limit",
    "PREEMPTED": "scheduler.preempted",
    "CANCELLED": "scheduler.cancelled",
    "CANCELED": "scheduler.cancelled",
    "REQUEUED": "scheduler.cancelled",
    "EVICTED": "scheduler.evicted",
    "OUT_OF_MEMORY": "app.host_oom",
    "OUT_OF_ME": "app.host_oom",
    "OOMKILLED": "app.host_oom",
    "NODE_FAIL": "host.down",
    "BOOT_FAIL": "host.down",
}
# How long after the fault a scheduler may close the job.
_LAGS = {"host.down": 600, "app.host_oom": 3600}
_WIDEST_ZONE_GAP = 26 * 3600
_COMMAND_NOT_FOUND = 127
_OUTPUT_UNWRITABLE = 53
_SWITCH_NAME = re.compile(r"switch|nvsw|(?:^|[-_])sw[-_\d]", re.IGNORECASE)


@rule(Phase.SCOPE)
def scheduler_record(job: Timeline) -> Iterator[Ruling]:
    """The state in which the scheduler closed the job is evidence, whether or not a log repeats it."""
    for record in (fact for fact in job.facts if "record" in fact.tags):
        state = record.fields["state"]
        word = state.upper().split()[0].rstrip("+") if state.strip() else ""
        # Requeueing a job that has failed overwrites its state. One that was still running has no exit code.
        had_failed = word == "REQUEUED" and (record.number("exit_code") or signal_of(record))
        if not had_failed and (cause := _CAUSE_OF_STATE.get(word)):
            node = record.node or (job.placement.node_of(None)[0] if cause == "host.down" else None)
            yield derived(
                record,
                "the scheduler's own record",
                name="scheduler-state",
                cause=cause,
                summary=f"the scheduler closed the job as {state}",
                weight="vague" if word == "REQUEUED" or (cause == "host.down" and node is None) else "firm",
                node=node,
                tags=("kill", "record") if cause.startswith("scheduler.") else ("record",),
                lag=_LAGS.get(cause, 0),
            )
        elif guess := _meaning_of_exit(record):
            cause, summary = guess
            weight: Weight = "firm" if signal_of(record) == _OUTPUT_UNWRITABLE and not job.has_job_log else "weak"
            yield derived(record, "the job's exit code", name="exit-code", cause=cause, summary=summary, weight=weight)


def _meaning_of_exit(record: Event) -> tuple[str, str] | None:
    if record.number("exit_code") == _COMMAND_NOT_FOUND:
        return "app.environment", "exit code 127: a command was not found"
    if signal_of(record) == _OUTPUT_UNWRITABLE:
        return "app.launch", "Slurm could not open the job's output file (0:53)"
    if signal_of(record) in (4, 8, 11):
        return "app.crash", f"the job died of signal {signal_of(record)}"
    return None


@rule(Phase.SCOPE)
def outside_the_window(job: Timeline) -> Iterator[Ruling]:
    """The window runs from the start to a minute after the end, short of any later attempt."""
    opens, closes = job.scope.window
    for event in job.events:
        if in_window(event.first, job.scope) or in_window(event.last, job.scope):
            continue
        if event.last.latest is not None and event.last.latest < opens:
            reason = f"logged {duration(opens - event.last.latest)} before the job started"
        else:
            reason = f"logged {duration((event.first.earliest or closes) - closes)} after the job's window closed"
        # Whether a GPU that is still lost is the cause or a finding is decided once the job's own error is known.
        yield unrelated(event, reason) if is_still_lost(job, event) else set_aside(job, event, reason, OUT_OF_SCOPE)
        first, last = event.source.first_time, event.source.last_time
        if event.from_job and first and last and (last < opens or first > closes):
            hint = f"All of {event.source.name} is dated outside the job's window: check --timezone and the attempt."
            yield noted(event, hint, finding="scope.log_outside_window")


@rule(Phase.SCOPE)
def taken_out_after_the_job(job: Timeline) -> Iterator[Ruling]:
    """An epilog or an operator may take a node out of service once a job has ended for reasons of its own."""
    if job.workload.end is None:
        return
    # Slurm sets a lost node down and closes its jobs in one go.
    closed_for_a_node = (job.workload.state or "").upper().startswith(("NODE_FAIL", "BOOT_FAIL"))
    too_late = job.workload.end.timestamp() + (REPORTING_DELAY if closed_for_a_node else 0)
    for event in job.tagged("taken-out"):
        if event.first.time is not None and event.first.time >= too_late:
            yield set_aside(job, event, "the job had already ended", OUT_OF_SCOPE)


@rule(Phase.SCOPE)
def far_from_the_jobs_log(job: Timeline) -> Iterator[Ruling]:
    """With no window, the job's own log dates it, give or take the most that two time zones differ by."""
    logs = [source for source in job.sources if source.log_class == "job"]
    times = [time for source in logs for time in (source.first_time, source.last_time) if time]
    if job.workload.start or not times:
        return
    for event in job.related:
        if event.source.log_class == "node" and event.first.time and event.last.time:
            apart = max(min(times) - event.last.time, event.first.time - max(times))
            if apart > _WIDEST_ZONE_GAP:
                yield set_aside(job, event, f"it is {duration(apart)} away from the job's log", OUT_OF_SCOPE)


@rule(Phase.SCOPE)
def left_by_an_earlier_attempt(job: Timeline) -> Iterator[Ruling]:
    """An undated line between two attempts counts only if this attempt shows nothing else, and never against a node."""
    opens = job.scope.window[0]
    requeued = (job.workload.attempt or 1) > 1 or any(
        not in_window(event.first, job.scope) for event in job.ever_tagged("ends-attempt")
    )
    if not (requeued or any(source.uncertain for source in job.sources)):
        return
    between = [
        event
        for event in job.related
        if (event.source.uncertain if event.last.earliest is None else requeued and event.last.earliest < opens)
    ]
    # Where nothing marks this attempt's beginning, what the log ends with is the likeliest to be its own.
    unmarked = [event for event in between if event.last.earliest is None and event.cause]
    latest = max(unmarked, key=lambda event: event.last.line, default=None)
    certain = [event for event in set(job.candidates).difference(between) if job.weight(event) != "weak"]
    for event in (event for event in between if not event.from_metrics):
        last_word = event not in unmarked or (latest is not None and event.cause == latest.cause)
        if event.cause and last_word and not certain and not job.is_node_fault(event):
            yield doubtful(event, "the root line is undated, and may belong to the attempt before", kind="time")
        elif event in unmarked:
            yield unrelated(
                event, "nothing shows that it is this attempt's, and not an earlier run's", alternative=True
            )
        elif event.cause or event.last.latest is not None:
            yield unrelated(event, "it follows the lines of an earlier attempt, and none of this one")


@rule(Phase.SCOPE)
def outside_the_allocation(job: Timeline) -> Iterator[Ruling]:
    """A node that the job did not have cannot have ended it; a switch that it used can."""
    if not job.workload.nodes:
        return
    allocation = set(job.workload.nodes)
    for event in job.events:
        status = job.status(event)
        if event.node is None or event.node in allocation or (status.standing == "unrelated" and status.decided_by):
            continue
        if "switch" in event.tags and _SWITCH_NAME.search(event.node):
            if event.cause:
                yield upheld(event, f"{event.node} is a switch, not a compute node", blames_node=False, drain=False)
        else:
            yield set_aside(job, event, f"{event.node} is not one of the job's nodes", OUT_OF_SCOPE)


@rule(Phase.SCOPE)
def undated_evidence(job: Timeline) -> Iterator[Ruling]:
    """A node's line that cannot be placed in the job's time counts, with lower confidence."""
    has_window = job.workload.start is not None
    for event in job.candidates:
        if event.source.log_class == "job" or "record" in event.tags:
            if event.name == "node-booted":  # /proc/version holds the same line
                yield unrelated(event, "the job itself printed it, so its node was up")
        elif "needs-window" in event.tags and not (has_window and event.first.time):
            yield unrelated(event, "nothing shows that the job was running then")
        elif event.last.estimate is None:
            yield doubtful(event, "the root line has no date to tie it to the job", kind="time")
        elif not has_window and "job" not in event.fields:
            yield doubtful(event, "the job's window is not known", kind="time")
