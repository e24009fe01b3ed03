"""A job may print a node's fault without having had it: from an old log, a sample, a test or a drill."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, derived, doubtful, noted, rule, unrelated
from gpu_attribution.engine.model.events import Source
from gpu_attribution.rules.correlation.signs import SIGABRT, signal_of

UNCONFIRMED = "lead.unconfirmed_fault"

# A program that a fault ends may still print a summary of about this length.
_MOST_CLOSING_LINES = 50
# Faults in more logs than this are real, and comparing each with every other log would be slow.
_MOST_COMPARED_ACROSS_LOGS = 16


@rule(Phase.RECOVERY)
def ended_another_run(job: Timeline) -> Iterator[Ruling]:
    """A node's fault in the job's log is another run's if the next exit there is on another node, or before the job."""
    if not (faults := _unconfirmed_faults(job)):
        return
    exits = _ByLog(job.ever_tagged("exit", "kill"))
    own_failures = _ByLog(event for event in _failures(job) if not _is_of_another_run(job, event))
    for fault in faults:
        ending = next(exits.below(fault), None)
        # With no failure of the job's own below, the job's description may be wrong, and the log right.
        if ending and _is_of_another_run(job, ending) and any(own_failures.after(ending)):
            yield unrelated(fault, f"it belongs to another run, whose ending follows it: {ending.summary}")
            yield unrelated(ending, "it is the ending of another run")


@rule(Phase.RECOVERY)
def raised_by_the_program(job: Timeline) -> Iterator[Ruling]:
    """A node's fault whose text stands in the program's own `raise`, as in a drill, is the program's exception."""
    for fault in _unconfirmed_faults(job):
        if fault.name not in fault.source.raised_literals:
            continue
        reason = "the text is in the program's own `raise`, so no library or driver reported it"
        yield from _as_a_lead(fault, reason)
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


@rule(Phase.RECOVERY)
def job_ended_another_way(job: Timeline) -> Iterator[Ruling]:
    """A node's fault that only the job printed, amid its other output, counts only if it fits how the job ended."""
    if not (faults := [event for event in _unconfirmed_faults(job) if event.next_output]):
        return
    failures = job.in_order(_failures(job))
    by_log = _ByLog(failures)
    timed_out = {event.rank for event in job.tagged("timeout") if event.rank is not None}
    for fault in faults:
        resumes = fault.next_output or 0
        alongside = [each for each in by_log.below(fault) if each.last.line < resumes]
        # An exit that follows at once shows that the fault ended a process.
        if any("exit" in each.tags for each in alongside):
            continue
        later = list(by_log.after(fault))[len(alongside) :]
        # A job's standard output and standard error are often two files, of which only one shows its ending.
        if not any(each.source is fault.source for each in later) and len(faults) <= _MOST_COMPARED_ACROSS_LOGS:
            later = [each for each in failures if each.from_job and each.source is not fault.source] + later
        if later and not _accounts_for(job, fault, later, timed_out):
            reason = "the job's output went on after it, and the job ended another way"
            yield doubtful(later[0], "the log shows a node's fault before it, which nothing confirms")
        elif not later and fault.source.lines_read - resumes > _MOST_CLOSING_LINES:
            reason = "the job's output went on long after it, and shows no failure"
        else:
            continue
        yield from _as_a_lead(fault, reason)
        yield from (unrelated(each, reason) for each in alongside)


def _as_a_lead(fault: Event, reason: str) -> Iterator[Ruling]:
    yield unrelated(fault, reason, alternative=True)
    sentence = f"Only {fault.source.name} shows this fault; check the node's kernel log for it: {fault.summary}"
    yield noted(fault, sentence, finding=UNCONFIRMED, lead=fault.node)


def _unconfirmed_faults(job: Timeline) -> list[Event]:
    """The node faults in the job's log, unless that node's log, its metrics or the scheduler shows one too."""
    faults = [event for event in job.candidates if _accuses_a_node(job, event)]
    confirmed = {event.node for event in faults if event.source.log_class != "job" and job.weight(event) != "weak"}
    return [
        event
        for event in faults
        if event.source.log_class == "job" and not (event.node in confirmed if event.node else confirmed)
    ]


def _failures(job: Timeline) -> Iterator[Event]:
    """The errors, exits and kills that still count, other than nodes' faults."""
    for event in job.related:
        if event.cause is None:
            if "stop" not in event.tags:
                yield event
        elif job.weight(event) != "weak" and not _accuses_a_node(job, event):
            yield event


def _accuses_a_node(job: Timeline, event: Event) -> bool:
    return job.status(event).blames_node or job.status(event).drain


class _ByLog:
    """Events by their place in their log, so that thousands of ranks are not compared in pairs."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._of_source: defaultdict[Source, list[Event]] = defaultdict(list)
        self._records = []
        for event in sorted(events, key=_line):
            self._of_source[event.source].append(event)
            if "record" in event.tags:
                self._records.append(event)

    def below(self, event: Event) -> Iterator[Event]:
        events = self._of_source[event.source]
        for index in range(bisect_right(events, _line(event), key=_line), len(events)):
            yield events[index]

    def after(self, event: Event) -> Iterator[Event]:
        """Those below it, and then those in the scheduler's record of how the job ended."""
        yield from self.below(event)
        yield from self._records


def _line(event: Event) -> int:
    return event.last.line


def _is_of_another_run(job: Timeline, event: Event) -> bool:
    """Only Slurm's name for a node is compared, because a process may know its host by a container's name."""
    node = event.fields.get("node") if "slurm" in event.tags else None
    if node and job.workload.nodes and not job.hosts.allocated(node):
        return True
    return event.last.latest is not None and event.last.latest < job.scope.window[0]


def _accounts_for(job: Timeline, fault: Event, failures: list[Event], timed_out: set[int]) -> bool:
    """Whether the fault can have produced these later failures, of which the first is how a process ended."""
    # A crash or an unexplained kill has too many possible causes to confirm a fault.
    errors = (each for each in failures if each.cause not in (None, "unknown", "app.crash"))
    if any(job.reaches(fault.cause or "", each) for each in errors):
        return True
    ending = failures[0]
    if "timeout" in ending.tags:
        return not _reporter_timed_out(job, fault, timed_out)
    if not _may_be_one_process(fault, ending):
        exits = [each for each in failures if "exit" in each.tags]
        if ending.cause is None or not exits:
            return True
        # Another process's error can follow from the fault only if the process with the fault ended too.
        return any(_may_be_one_process(fault, each) for each in exits)
    # A process that has a fault exits with an error code, or aborts.
    return ending.cause is None and signal_of(ending) in (None, SIGABRT)


def _reporter_timed_out(job: Timeline, fault: Event, timed_out: set[int]) -> bool:
    """A rank whose GPU has failed gets that error from every later call, so its watchdog reports no timeout."""
    if "gpu" not in fault.tags:
        return False
    if fault.rank is not None:
        return fault.rank in timed_out
    return len(timed_out) == job.placement.world_size


def _may_be_one_process(one: Event, other: Event) -> bool:
    pairs = ((one.node, other.node), (one.rank, other.rank), (one.task, other.task))
    return all(first is None or second is None or first == second for first, second in pairs)
