"""How did each rank end? Every rule that needs to know asks `endings`."""

from collections.abc import Iterable
from functools import cached_property
from signal import SIGABRT, SIGFPE, SIGILL, SIGKILL, SIGSEGV
from typing import Literal, NamedTuple

from gpu_attribution.engine import Event, Timeline
from gpu_attribution.engine.correlate.timeline import cached_between_rulings
from gpu_attribution.engine.correlate.tolerances import REPORTING_DELAY
from gpu_attribution.engine.model.events import Source
from gpu_attribution.rules.correlation.common import follows_kill, is_uncaught, ranks_of
from gpu_attribution.rules.correlation.failure_window import failure_window

# finished:  it reported success.
# raised:    an error of its own ended it: an uncaught exception, or an exit with a code that is not 0.
# signalled: it died of a signal that neither its watchdog nor its launcher sent.
# aborted:   it gave up waiting for another rank, or lost one. Its watchdog, or the failed call, then ends it.
# stopped:   its launcher or the scheduler ended it.
# silent:    nothing shows how it ended.
EndingKind = Literal["finished", "raised", "signalled", "aborted", "stopped", "silent"]

# 7 is SIGBUS on Linux, where the job ran. Other systems number it differently.
CRASH_SIGNALS = (7, SIGILL, SIGFPE, SIGSEGV, SIGABRT)
# A launcher stops its workers with any other signal.
FATAL_SIGNALS = (*CRASH_SIGNALS, SIGKILL)
_ABOUT_OTHER_RANKS = frozenset({"peer", "names-absent"})
# torchrun sends SIGKILL to a worker that has ignored SIGTERM for 30 seconds.
_MIN_STOP_TO_SIGKILL_SECONDS = 20


class Ending(NamedTuple):
    kind: EndingKind
    # None for a worker that a launcher reports without its rank.
    rank: int | None
    # The line that shows the ending. A silent rank has none.
    event: Event | None = None


class Endings:
    """The ending of each rank, given the rulings so far. Each member is computed when it is first needed."""

    def __init__(self, job: Timeline) -> None:
        self._job = job

    def of(self, rank: int) -> Ending:
        """A rank's own lines say more than its launcher's, unless a signal from outside killed it."""
        reported = self._reported_by_rank.get(rank)
        if reported and reported.kind == "signalled":
            return reported
        error, wait = self._uncaught.get(rank), self.waits.get(rank)
        if error and not (wait and self._job.logged_before(wait, error)):
            return Ending("raised", rank, error)
        if wait:
            return Ending("aborted", rank, wait)
        if success := self._successes.get(rank):
            return Ending("finished", rank, success)
        return reported or Ending("silent", rank)

    @cached_property
    def reported(self) -> list[Ending]:
        """The endings that launchers report, earliest first. Every launcher's summary counts, and all its entries."""
        job = self._job
        reports = [each for each in job.tagged("exit", "summary") if "ended" in each.fields or "summary" in each.tags]
        # torchrun reports its first failed worker twice, and only the summary gives the rank.
        summarised = {(each.source, each.pid) for each in reports if each.pid and each.rank is not None}
        reports = [each for each in reports if each.rank is not None or (each.source, each.pid) not in summarised]
        ranked = ((self.rank_of(report), report) for report in job.in_order(reports))
        return [Ending(self._kind_reported(rank, report), rank, report) for rank, report in ranked]

    @cached_property
    def failed_first(self) -> list[Ending]:
        """The workers that a launcher saw fail by themselves. srun reports every task, so only its first counts."""
        reports = [(each, each.event.tags) for each in self.reported if each.event]
        summarised = [each for each, tags in reports if "summary" in tags]
        first_task = [each for each, tags in reports if "task" in tags][:1]
        return [each for each in summarised or first_task if each.kind in ("raised", "signalled")]

    @cached_property
    def waits(self) -> dict[int, Event]:
        """For each rank that waited for another in vain: the first line in which it timed out or lost a peer."""
        lines = self._job.tagged("timeout", "peer", "names-absent")
        if self._job.ever_tagged("kill"):
            lines = [event for event in lines if not follows_kill(self._job, event)]
        return self._first_by_rank(event for event in lines if not _is_from_a_side_thread(event))

    @cached_property
    def communication_errors(self) -> dict[int, Event]:
        """Each rank's first report that communication failed, for whatever reason and in whatever thread."""
        return self._first_by_rank(event for event in self._job.tagged("timeout", "peer", "own-gpu") if not event.cause)

    @cached_property
    def watchdog_lines(self) -> dict[int, Event]:
        """Each rank's first line from its watchdog, which shows that its process was alive, and not that it waited."""
        return self._first_by_rank(self._job.tagged("watchdog", "work-counts"))

    @cached_property
    def heard_from(self) -> set[int]:
        """The ranks that wrote a line of the logs, so that their silence is not just output that is missing."""
        lines = (each for each in (*self._job.events, *self._job.facts) if each.from_job)
        return ranks_of(each for each in lines if "summary" not in each.tags and "exit" not in each.tags)

    def rank_of(self, event: Event) -> int | None:
        """The global rank that a line is by or about. An srun task is a rank only if srun started the ranks."""
        if event.rank is not None:
            return event.rank
        if len(self._job.workload.nodes) == 1 and "local_rank" in event.fields:
            return event.number("local_rank")
        return event.task if self._job.placement.tasks_are_ranks else None

    def reason_to_abort(self, abort: Event) -> Event | None:
        """The error for which PyTorch aborted a process, if there is one. Otherwise the abort is a crash."""
        rank, stall = self.rank_of(abort), self._first_stall
        if rank is not None and (own := self.communication_errors.get(rank) or self.watchdog_lines.get(rank)):
            return own
        if stall and (self._job.gap(abort, stall) or 0) <= REPORTING_DELAY:
            return stall
        # If the other ranks only lost a peer, and this one reported nothing, then it is the peer that they lost.
        return None if rank is not None and self.communication_errors else self._first_loss

    def _kind_reported(self, rank: int | None, report: Event) -> EndingKind:
        signal = report.number("signal")
        if follows_kill(self._job, report):
            return "stopped"
        if signal and signal not in FATAL_SIGNALS and report is not self._only_one_told_to_stop:
            return "stopped"
        if not signal:
            return "aborted" if rank in self.waits or rank in self.communication_errors else "raised"
        if signal == SIGABRT and self.reason_to_abort(report):
            return "aborted"
        return "stopped" if self._came_in_teardown(report) else "signalled"

    def _came_in_teardown(self, death: Event) -> bool:
        """After a collective has timed out, or one worker has failed, the other workers crash or are killed."""
        job = self._job
        timeout = failure_window(job).first_timeout
        if timeout and job.precedes(timeout, death):
            return True
        if "task" in death.tags:
            return job.precedes(self._first_slurm_stop or death, death)
        first = self._first_entries.get((death.source, death.node))
        if "exit" in death.tags or first is None:
            return False
        # A later entry of a summary died by itself only if the first is a victim, whose exit the launcher saw sooner.
        is_late = (job.gap(first, death) or 0) >= _MIN_STOP_TO_SIGKILL_SECONDS
        return is_late or first.rank not in self.communication_errors or death.rank in self.communication_errors

    @cached_property
    def _first_entries(self) -> dict[tuple[Source, str | None], Event]:
        """The first failed worker of each launcher."""
        return {(each.source, each.node): each for each in self._job.tagged("exit") if "summary" in each.tags}

    @cached_property
    def _only_one_told_to_stop(self) -> Event | None:
        """The one worker that died of SIGTERM or the like while no launcher was stopping, and that its peers lost."""
        job = self._job
        if failure_window(job).kills or any("signal" in stop.fields for stop in job.tagged("stop")):
            return None
        told = [each for each in self._first_entries.values() if each.number("signal") not in (None, *FATAL_SIGNALS)]
        return told[0] if len(told) == 1 and self.waits and told[0].rank not in self.waits else None

    @cached_property
    def _first_slurm_stop(self) -> Event | None:
        stops = (event for event in self._job.tagged("exit", "stop") if "slurm" in event.tags)
        return next(iter(self._job.in_order(stops)), None)

    @cached_property
    def _first_stall(self) -> Event | None:
        """A watchdog also speaks up when a peer is lost, so its lines show a stall only where none was lost."""
        stalls = self._job.tagged("timeout", "own-gpu") or ([] if self._first_loss else self._job.tagged("watchdog"))
        return next(iter(self._job.in_order(stalls)), None)

    @cached_property
    def _first_loss(self) -> Event | None:
        return next(iter(self._job.in_order(self._job.tagged("peer"))), None)

    @cached_property
    def _reported_by_rank(self) -> dict[int | None, Ending]:
        return {ending.rank: ending for ending in reversed(self.reported)}

    @cached_property
    def _uncaught(self) -> dict[int, Event]:
        errors = self._job.related_of_kind(lambda event: event.cause and _ABOUT_OTHER_RANKS.isdisjoint(event.tags))
        return self._first_by_rank(each for each in errors if is_uncaught(each) and not follows_kill(self._job, each))

    @cached_property
    def _successes(self) -> dict[int, Event]:
        return self._first_by_rank(self._job.of_kind(lambda event: event.cause == "none"))

    def _first_by_rank(self, events: Iterable[Event]) -> dict[int, Event]:
        ranked = ((self.rank_of(event), event) for event in reversed(self._job.in_order(events)))
        return {rank: event for rank, event in ranked if rank is not None}


def _is_from_a_side_thread(event: Event) -> bool:
    """A background thread reports the loss of the TCPStore, also on a rank that is stuck."""
    return "peer" in event.tags and all(b"TCPStore" in at.raw for at in event.occurrences)


endings = cached_between_rulings(Endings)
