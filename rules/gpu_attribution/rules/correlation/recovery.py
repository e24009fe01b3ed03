"""The recovery phase: an error that the job survived did not end it."""

from collections import Counter
from collections.abc import Iterator
from math import inf

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, rule, unrelated
from gpu_attribution.engine.correlate.tolerances import MAX_SHUTDOWN
from gpu_attribution.engine.extract.reports import UNCLEAR
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.correlation.common import SURVIVED, dismiss, is_uncaught, time_or_uptime
from gpu_attribution.rules.correlation.failure_window import failure_window

# RDMA retries ride out an outage of up to this length.
_MAX_SURVIVABLE_OUTAGE_SECONDS = 30
# Buffers and retries may hide a fault for this long before collectives stop, or before the job shows an error.
_MAX_FAULT_TO_STALL_SECONDS = 300
_MAX_FAULT_TO_ERROR_SECONDS = 900
# An adapter reports the first state of its ports within this time of its driver loading.
_MAX_PROBE_SECONDS = 300
# A rank that prints more exceptions than one chain holds is catching them.
_MAX_CHAINED_EXCEPTIONS = 4


@rule(Phase.RECOVERY)
def survived_errors(job: Timeline) -> Iterator[Ruling]:
    """An error after which training went on did not end the job. Progress while a killed job stops does not count."""
    if not job.progress:
        return
    last_step = max(mark.at.earliest or 0 for mark in job.progress)
    kills = [kill for kill in failure_window(job).kills if last_step <= (kill.last.latest or last_step) + MAX_SHUTDOWN]
    first_kill, final_kills = next(iter(kills), None), set(kills)
    restarts = [event for event in job.ever_tagged("exit", "restart") if job.progress_after(event)]
    exceptions: Counter[int | None] = Counter()
    for event in job.tagged("exception"):
        exceptions[event.rank] += event.count
    for event in job.related:
        if event.cause == "none" or event in final_kills or not job.progress_since(event, first_kill):
            continue
        progress = job.progress_after(event, first_kill)
        ended_its_rank = event.cause and is_uncaught(event) and exceptions[event.rank] <= _MAX_CHAINED_EXCEPTIONS
        if ended_its_rank and not (restarts and job.logged_before(event, restarts[-1])):
            # The steps below a dead rank's traceback are another rank's, flushed late, unless they go on for long.
            if progress and (progress.at.earliest or 0) > (event.last.latest or inf) + MAX_SHUTDOWN:
                yield doubtful(event, f"training went on until {progress.when}", weight="weak")
            elif progress and event.rank is None and not job.tagged("exit"):
                yield doubtful(event, "steps follow it, which may be another run's and not only flushed late")
        elif progress:
            yield dismiss(job, event, f"training went on until {progress.when}", SURVIVED)
        elif event.cause == "app.exception":
            yield doubtful(event, "a step was logged after the error", weight="weak")


@rule(Phase.RECOVERY)
def cleared_faults(job: Timeline) -> Iterator[Ruling]:
    """If a link or a server was soon back, the job may not have noticed that it was gone."""
    recoveries: dict[tuple[str | None, ...], Event] = {}
    for event in job.in_order(job.of_kind(lambda event: event.signature.clears)):
        recoveries.update({(name, *_device_key(event)): event for name in event.signature.clears})
    if not recoveries:
        return
    for event in job.candidates:
        recovery = recoveries.get((event.name, *_device_key(event)))
        if recovery and recovery.source is event.source and recovery.last.line > event.last.line:
            outage = time_or_uptime(recovery.last) - time_or_uptime(event.last)
            if outage < _MAX_SURVIVABLE_OUTAGE_SECONDS + event.signature.lag:
                yield doubtful(event, f"the fault cleared: {recovery.summary}", weight="weak")


def _device_key(event: Event) -> tuple[str | None, ...]:
    return event.node, event.device or event.fields.get("port")


@rule(Phase.RECOVERY)
def port_was_never_up(job: Timeline) -> Iterator[Ruling]:
    """When its driver loads, an adapter reports each unused port as down or unplugged. That is not a fault."""
    probes = {(fact.source, fact.node, fact.device): fact for fact in job.facts if fact.name == "adapter-probed"}
    for event in job.tagged("link"):
        probe, time = probes.get((event.source, event.node, event.device)), time_or_uptime(event.last)
        if probe and time and any(0 <= time - time_or_uptime(at) <= _MAX_PROBE_SECONDS for at in probe.occurrences):
            yield unrelated(event, "the driver had only just loaded, and was reporting the port's first state")


@rule(Phase.RECOVERY)
def long_before_the_failure(job: Timeline) -> Iterator[Ruling]:
    """A watchdog fires one timeout after a stall begins, so the job was still running until then.

    A fault long before that, or long before the job's first error, was survived even if no progress was logged.
    """
    window = failure_window(job)
    for event in job.candidates:
        time = event.last.latest
        if time is None or "kill" in event.tags or (event.from_job and job.weight(event) != "weak"):
            continue
        stall, error = window.stall_and_error_times
        if stall is not None:
            survived_for = min(stall, inf if error is None else error) - time
            if survived_for > _MAX_FAULT_TO_STALL_SECONDS:
                yield dismiss(job, event, f"collectives were still completing {duration(survived_for)} later", SURVIVED)
        elif error is not None and error - time > _MAX_FAULT_TO_ERROR_SECONDS:
            yield doubtful(event, f"the job's first error came {duration(error - time)} later", weight="weak")


@rule(Phase.RECOVERY)
def an_earlier_program(job: Timeline) -> Iterator[Ruling]:
    """Without the job's start or its log, a process fault long before a node's last fault ended some earlier run."""
    if job.workload.start or job.has_job_log:
        return
    faults = job.in_order(event for event in job.candidates if job.weight(event) != "weak")
    if not faults:
        return
    last = max(faults, key=lambda event: (event.last.time or 0, event.last.line))
    for event in faults:
        if "per-process" in event.tags and event.cause != last.cause and not job.is_node_fault(event):
            age = time_or_uptime(last.last) - time_or_uptime(event.last)
            if age > _MAX_FAULT_TO_ERROR_SECONDS:
                yield unrelated(event, f"it ended a process {duration(age)} before the last fault")


@rule(Phase.RECOVERY)
def unclear_wording(job: Timeline) -> Iterator[Ruling]:
    """An error's words in a sentence that no emitter is known to print count only if the job reports nothing else."""
    unclear = [event for event in job.tagged(UNCLEAR) if event.cause and job.is_candidate(event)]
    if not unclear:
        return
    clear = (event for event in job.candidates if event.from_job and UNCLEAR not in event.tags)
    reported = {event.cause for event in clear if job.weight(event) != "weak" or is_uncaught(event)}
    for event in unclear:
        if not reported:
            yield doubtful(event, "the line is not worded like the real error, and may only mention it")
        elif event.cause not in reported or event.cause == "app.exception":
            yield unrelated(event, "the line may only mention it, and another line reports a failure", alternative=True)
