"""What the watchdogs' lines show together: the timeouts, and each rank's counts of work in each process group."""

from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

from gpu_attribution.engine import Event, Timeline
from gpu_attribution.engine.correlate.timeline import cached_between_rulings
from gpu_attribution.engine.extract.lines import MAX_FIELD_BYTES
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.rules.correlation.common import follows_kill, parse_ranks
from gpu_attribution.rules.correlation.endings import endings

DEFAULT_GROUP = "0"


class WorkCount(NamedTuple):
    """How many collectives of one group a rank's watchdog has seen enqueued and completed."""

    event: Event
    enqueued: int
    completed: int

    @property
    def is_waiting(self) -> bool:
        return self.enqueued > self.completed


CountsByRank = dict[int, WorkCount]


class Watchdogs:
    """A watchdog's `[Rank N]` is the rank within a group, and only the label `[rankN]:` before it is global."""

    def __init__(self, job: Timeline) -> None:
        self._job = job

    @cached_property
    def timeouts(self) -> list[Event]:
        """The timeouts that no kill brought about, earliest first."""
        job = self._job
        timeouts = job.in_order(job.tagged("timeout"))
        return [event for event in timeouts if not follows_kill(job, event)] if job.ever_tagged("kill") else timeouts

    @cached_property
    def counts(self) -> list[CountsByRank]:
        """For each group, each rank's first counts. A rank that arrives late does not undo that it was waited for."""
        groups: defaultdict[str, CountsByRank] = defaultdict(dict)
        rank_of = endings(self._job).rank_of
        for event in self._job.in_order(self._job.tagged("work-counts")):
            group, rank = event.fields.get("group", DEFAULT_GROUP), rank_of(event)
            rank = event.number("group_rank") if rank is None and group == DEFAULT_GROUP else rank
            enqueued, completed = event.number("enqueued"), event.number("completed")
            if rank is not None and enqueued is not None and completed is not None:
                groups[group].setdefault(rank, WorkCount(event, enqueued, completed))
        return list(groups.values())

    @cached_property
    def have_subgroups(self) -> bool:
        """Whether a rank waited in a group other than the default one, so that a line's ranks may not be global."""
        for event in self._job.tagged("timeout", "peer", "names-absent", "work-counts"):
            if event.fields.get("group", DEFAULT_GROUP) != DEFAULT_GROUP:
                return True
            if event.rank is not None and event.number("group_rank") not in (None, event.rank):
                return True
        return False

    def group_of(self, failure: Event) -> str | None:
        """The group of a collective that failed. Its line does not say, but the counts that follow it do."""
        for counts in self._counts_by_member.get(_member(failure), ()):
            if counts.first.line > failure.first.line:
                return counts.fields.get("group", DEFAULT_GROUP)
        return DEFAULT_GROUP if failure.rank in (None, failure.number("group_rank")) else None

    @cached_property
    def _counts_by_member(self) -> dict[Hashable, list[Event]]:
        return group_by(self._job.in_order(self._job.tagged("work-counts")), _member)


def _member(event: Event) -> Hashable:
    return event.source, event.rank, event.task, event.fields.get("group_rank")


watchdogs = cached_between_rulings(Watchdogs)


def listed_ranks(event: Event, field: str) -> list[int]:
    """The ranks that a field lists. A long field is cut short, perhaps within its last number, which is left out."""
    text = event.fields.get(field, "")
    return parse_ranks(text.rpartition(",")[0] if len(text) >= MAX_FIELD_BYTES - 1 else text)


def do_dumps_show_a_cause(job: Timeline) -> bool:
    """Dumps are better evidence than a watchdog's line."""
    return any(event.cause not in (None, "unknown") for event in job.tagged("from-dumps"))
