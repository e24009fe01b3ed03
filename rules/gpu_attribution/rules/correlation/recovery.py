"""The recovery phase: an error that the job survived, or only printed, did not end it."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from math import inf
from operator import attrgetter
from signal import SIGABRT

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, derived, doubtful, noted, rule, unrelated, upheld
from gpu_attribution.engine.correlate.ruleset import rule_with_cases
from gpu_attribution.engine.correlate.timeline import cached_between_rulings, is_within_reach
from gpu_attribution.engine.correlate.tolerances import MAX_SHUTDOWN
from gpu_attribution.engine.extract.reports import UNCLEAR
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.correlation.common import SURVIVED, dismiss, is_uncaught, ranks_of, time_or_uptime
from gpu_attribution.rules.correlation.failure_window import failure_window
from gpu_attribution.rules.parsers.prefixes import find_low_level

UNCONFIRMED = "lead.unconfirmed_fault"

# RDMA retries ride out an outage of up to this length.
_MAX_SURVIVABLE_OUTAGE_SECONDS = 30
# Buffers and retries may hide a fault for this long before collectives stop, or before the job shows an error.
_MAX_FAULT_TO_STALL_SECONDS = 300
_MAX_FAULT_TO_ERROR_SECONDS = 900
# An adapter reports the first state of its ports within this time of its driver loading.
_MAX_PROBE_SECONDS = 300
# A rank that prints more exceptions than one chain holds is catching them.
_MAX_CHAINED_EXCEPTIONS = 4
_MAX_LATER_ERRORS_COMPARED = 32
# Programs often try something optional that fails with one of these causes.
_OFTEN_HARMLESS = ("app.environment", "app.exception", "app.launch", "app.checkpoint")
# A program that a fault ends may still print a summary of about this length.
_MAX_CLOSING_LINES = 50
# More faults than this are real, and comparing each of them with every other log would be slow.
_MAX_FAULTS_COMPARED_ACROSS_LOGS = 16

_line = attrgetter("last.line")
_position = attrgetter("source.part", "last.line")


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
        if event in final_kills or not job.progress_since(event, first_kill):
            continue
        progress = job.progress_after(event, first_kill)
        ended_its_rank = event.cause and is_uncaught(event) and exceptions[event.rank] <= _MAX_CHAINED_EXCEPTIONS
        if ended_its_rank and not (restarts and job.logged_before(event, restarts[-1])):
            # The steps below a dead rank's traceback are another rank's, flushed late, unless they go on for long.
            if progress and (progress.at.earliest or 0) > (event.last.latest or inf) + MAX_SHUTDOWN:
                yield doubtful(event, f"training went on until {progress.when}", weight="weak")
        elif progress:
            yield dismiss(job, event, f"training went on until {progress.when}", SURVIVED)
        elif event.cause == "app.exception":
            yield doubtful(event, "a step was logged after the error", weight="weak")


@rule(Phase.RECOVERY)
def restarted_since(job: Timeline) -> Iterator[Ruling]:
    """A failure after which the launcher restarted its workers did not end the job, if they then failed another way."""
    restart = max(job.ever_tagged("restart"), key=_line, default=None)
    if restart is None:
        return
    errors = [event for event in job.candidates if event.source is restart.source and job.weight(event) != "weak"]
    later = [event for event in errors if event.last.line > restart.last.line and "start-up" not in event.tags]
    later = later[:_MAX_LATER_ERRORS_COMPARED]
    for event in errors:
        if later and event.last.line < restart.last.line and not any(job.explains(event, other) for other in later):
            yield dismiss(job, event, "the launcher restarted the workers after it", SURVIVED)


@rule(Phase.RECOVERY)
def only_a_warning(job: Timeline) -> Iterator[Ruling]:
    """A program that logs an error as a warning has handled it."""
    for event in job.candidates:
        if not event.from_job or "counts-as-warning" in event.tags:
            continue
        level = find_low_level(event.last.text)
        if not (level == "warning" or (level == "info" and job.weight(event) == "weak")):
            continue
        if event.cause in _OFTEN_HARMLESS:
            yield unrelated(event, "the program logged it and carried on")
        else:
            yield doubtful(event, "the error was logged only as a warning", weight="weak")


@rule(Phase.RECOVERY)
def script_went_on(job: Timeline) -> Iterator[Ruling]:
    """A shell goes on after a command that it cannot run. If the program then started, that command did not matter."""
    commands = job.tagged("script-goes-on")
    if not commands:
        return
    program_errors = (event for event in job.related if {"exit", "stop", "script-goes-on"}.isdisjoint(event.tags))
    last_program_line = {each.source: each.last.line for each in sorted(program_errors, key=_line) if each.from_job}
    for event in commands:
        if event.last.line < last_program_line.get(event.source, 0):
            yield unrelated(event, "the script went on after it")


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
def job_succeeded(job: Timeline) -> Iterator[Ruling]:
    """A job that succeeded has no root cause. Without a scheduler's state, only the launcher can report success."""
    state = job.scope.terminal_state
    successes = [event for event in job.candidates if event.cause == "none"]
    if state != "pass" and not successes:
        return
    others = [event for event in job.related if event.cause != "none"]
    last_success = {event.source.log: _position(event) for event in sorted(successes, key=_position)}
    later = [event for event in others if event.from_job and _position(event) > last_success.get(event.source.log, ())]
    if state == "pass":
        # A batch script that ignores its last step's failure still ends as COMPLETED.
        succeeded = job.scope.steps_known or not any("exit" in event.tags for event in later)
    else:
        # Each worker and each node reports its own success, so no success makes up for a reported failure.
        failed = any("timeout" in each.tags or (each.cause and job.weight(each) != "weak") for each in later)
        succeeded = state == "unknown" and not failed and not job.tagged("exit", "kill")
    if succeeded:
        yield from (upheld(event, "nothing failed after it") for event in successes)
        yield from (dismiss(job, event, "the job succeeded", SURVIVED) for event in others)
    else:
        yield from (unrelated(event, "one part of the job finished, but not all of it") for event in successes)


@rule_with_cases(Phase.RECOVERY)
def fault_only_the_job_printed(job: Timeline) -> list[Event]:
    """A node's fault in the job's log may be only text, unless the node's log, metrics or scheduler show one too."""
    faults = [event for event in job.candidates if job.blames_or_drains(event)]
    confirmed = {event.node for event in faults if event.source.log_class != "job" and job.weight(event) != "weak"}
    printed = (event for event in faults if event.source.log_class == "job")
    # A fault that names no node is confirmed by a fault on any node.
    return [event for event in printed if event.node not in confirmed and (event.node or not confirmed)]


@fault_only_the_job_printed.case
def ended_another_run(job: Timeline, fault: Event) -> Iterator[Ruling]:
    """A node's fault in the job's log is another run's if the next exit there is on another node, or before the job."""
    endings = _endings(job)
    ending = next(endings.exits.below(fault), None)
    # If no failure of this job follows, the job's description may be wrong and the log right.
    if ending and _is_of_another_run(job, ending) and any(endings.own_failures.after(ending)):
        yield unrelated(fault, f"it belongs to another run, whose ending follows it: {ending.summary}")
        yield unrelated(ending, "it is the ending of another run")


@fault_only_the_job_printed.case
def raised_by_the_program(job: Timeline, fault: Event) -> Iterator[Ruling]:
    """A node's fault whose text is in the program's own `raise` statement, as in a drill, is only an exception."""
    if fault.name not in fault.source.raised_literals:
        return
    reason = "the text is in the program's own `raise`, so no library or driver reported it"
    yield from _demote_to_lead(fault, reason)
    exception = derived(
        fault,
        reason,
        name="fault-raised-by-the-program",
        cause="app.exception",
        summary=f"the program raised a fault's text: {fault.summary}",
        weight="vague",
        node=fault.node,
        ranks=job.status(fault).ranks,
    )
    yield exception
    yield doubtful(exception.event, "the program may have checked the node, and found a real fault")


@fault_only_the_job_printed.case
def job_ended_another_way(job: Timeline, fault: Event) -> Iterator[Ruling]:
    """A node's fault that the job printed amid its other output counts only if it fits how the job ended."""
    if not fault.next_output:
        return
    endings = _endings(job)
    alongside = [each for each in endings.failures.below(fault) if each.last.line < fault.next_output]
    # An exit that follows at once shows that the fault ended a process.
    if any("exit" in each.tags for each in alongside):
        return
    later = list(endings.failures.after(fault))[len(alongside) :]
    # A job's standard output and standard error are often two files, of which only one shows its ending.
    if endings.has_few_faults and not any(each.source is fault.source for each in later):
        later = [each for each in endings.failures.all if each.from_job and each.source is not fault.source] + later
    if later and not _can_have_produced(job, fault, later):
        reason = "the job's output went on after it, and the job ended another way"
        yield doubtful(later[0], "the log shows a node's fault before it, which nothing confirms")
    elif not later and fault.source.lines_read - fault.next_output > _MAX_CLOSING_LINES:
        reason = "the job's output went on long after it, and shows no failure"
    else:
        return
    yield from _demote_to_lead(fault, reason)
    yield from (unrelated(each, reason) for each in alongside)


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
        elif event.cause not in reported:
            yield unrelated(event, "the line may only mention it, and another line reports a failure", alternative=True)


class _EventsByLog:
    """Events indexed by their line in their log, so that thousands of ranks are not compared in pairs."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.all = list(events)
        by_line = sorted(self.all, key=_line)
        self._by_source = group_by(by_line, lambda event: event.source)
        self._records = [event for event in by_line if "record" in event.tags]

    def below(self, event: Event) -> Iterator[Event]:
        events = self._by_source.get(event.source, [])
        for index in range(bisect_right(events, _line(event), key=_line), len(events)):
            yield events[index]

    def after(self, event: Event) -> Iterator[Event]:
        """The events below this one, and then those in the scheduler's record of how the job ended."""
        return chain(self.below(event), self._records)


class _Endings:
    """How the job's processes ended, apart from the node faults that are in question."""

    def __init__(self, job: Timeline) -> None:
        failures = job.in_order(event for event in job.related if _is_other_failure(job, event))
        self.failures = _EventsByLog(failures)
        self.own_failures = _EventsByLog(event for event in failures if not _is_of_another_run(job, event))
        self.exits = _EventsByLog(job.ever_tagged("exit", "kill"))
        self.timed_out_ranks = ranks_of(job.tagged("timeout"))
        faults = [fault for fault in fault_only_the_job_printed.select(job) if fault.next_output]
        self.has_few_faults = len(faults) <= _MAX_FAULTS_COMPARED_ACROSS_LOGS


_endings = cached_between_rulings(_Endings)


def _is_other_failure(job: Timeline, event: Event) -> bool:
    if event.cause is None:
        return "stop" not in event.tags
    return job.weight(event) != "weak" and not job.blames_or_drains(event)


def _demote_to_lead(fault: Event, reason: str) -> Iterator[Ruling]:
    yield unrelated(fault, reason, alternative=True)
    sentence = f"Only {fault.source.name} shows this fault; check the node's kernel log for it: {fault.summary}"
    yield noted(fault, sentence, finding=UNCONFIRMED, lead=fault.node)


def _is_of_another_run(job: Timeline, event: Event) -> bool:
    # Only Slurm's name for a node is compared, because a process may know its host by a container's name.
    node = event.fields.get("node") if "slurm" in event.tags else None
    if node and job.workload.nodes and not job.hosts.allocated(node):
        return True
    return event.last.latest is not None and event.last.latest < job.scope.window[0]


def _can_have_produced(job: Timeline, fault: Event, failures: list[Event]) -> bool:
    """Whether the fault can have produced these later failures, of which the first is how a process ended."""
    # A crash or an unexplained kill has too many possible causes to confirm a fault.
    errors = (each for each in failures if each.cause not in (None, "unknown", "app.crash"))
    if any(job.reaches(fault.cause or "", each) for each in errors):
        return True
    ending = failures[0]
    if "timeout" in ending.tags:
        # A rank whose GPU has failed gets that error from every later call, so its watchdog reports no timeout.
        ranks = _endings(job).timed_out_ranks
        timed_out = len(ranks) == job.placement.world_size if fault.rank is None else fault.rank in ranks
        return not (timed_out and "gpu" in fault.tags)
    if not is_within_reach("process", fault, ending):
        exits = [each for each in failures if "exit" in each.tags]
        if ending.cause is None or not exits:
            return True
        # Another process's error can follow from the fault only if the process with the fault ended too.
        return any(is_within_reach("process", fault, each) for each in exits)
    # A process that has a fault exits with an error code, or aborts.
    return ending.cause is None and ending.number("signal") in (None, SIGABRT)
