"""A job may print a node's fault as mere text: from an old log, a sample or a drill. That blames no node."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter
from signal import SIGABRT

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, derived, doubtful, noted, unrelated
from gpu_attribution.engine.correlate.ruleset import rule_with_cases
from gpu_attribution.engine.correlate.timeline import cached_between_rulings, is_within_reach
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.model.signature_search import search_line
from gpu_attribution.rules.correlation.common import (
    MAX_CLOSING_LINES,
    ranks_of,
)

UNCONFIRMED = "lead.unconfirmed_fault"

# More faults than this are real, and comparing each of them with every other log would be slow.
_MAX_FAULTS_COMPARED_ACROSS_LOGS = 16

_line = attrgetter("last.line")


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
    code = fault.traceback.frames[-1].code if fault.traceback else ""
    if not (code.startswith("raise ") and search_line(fault.signature, code.encode())):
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
    elif not later and fault.source.lines_read - fault.next_output > MAX_CLOSING_LINES:
        reason = "the job's output went on long after it, and shows no failure"
    else:
        return
    yield from _demote_to_lead(fault, reason)
    yield from (unrelated(each, reason) for each in alongside)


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
