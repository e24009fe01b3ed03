"""What the watchdogs' counts of enqueued and completed work say, where there are no dumps."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gpu_attribution.engine import Event, Timeline

_DEFAULT_GROUP = "0"


class Count(NamedTuple):
    event: Event
    enqueued: int
    completed: int

    @property
    def is_waiting(self) -> bool:
        return self.enqueued > self.completed


Groups = dict[str, dict[int, Count]]


def counts_by_group(job: Timeline) -> Groups:
    """Each rank's latest report. Counts compare only within one group."""
    groups: defaultdict[str, dict[int, Count]] = defaultdict(dict)
    for event in job.in_order(job.tagged("work-counts")):
        group = event.fields.get("group", _DEFAULT_GROUP)
        rank = event.number("group_rank") if event.rank is None and group == _DEFAULT_GROUP else event.rank
        enqueued, completed = event.number("enqueued"), event.number("completed")
        if rank is not None and enqueued is not None and completed is not None:
            groups[group][rank] = Count(event, enqueued, completed)
    return groups


def never_entered(groups: Groups, waiting_elsewhere: set[int]) -> dict[int, Count]:
    """Ranks that are short of the collective that their peers wait in, and that wait in no other group."""
    busy = {rank for counts in groups.values() for rank, count in counts.items() if count.is_waiting}
    idle: dict[int, Count] = {}
    for counts in groups.values():
        awaited = min((count.completed for count in counts.values() if count.is_waiting), default=None)
        idle |= {rank: count for rank, count in counts.items() if awaited is not None and count.enqueued <= awaited}
    idle = {rank: count for rank, count in idle.items() if rank not in busy and rank not in waiting_elsewhere}
    return idle if len(idle) <= len(busy) else {}


def fell_behind(groups: Groups) -> Iterator[tuple[int, Count]]:
    """Ranks that have not seen collectives finish which their peers finished, and could only finish with them."""
    for counts in groups.values():
        furthest = max(count.completed for count in counts.values())
        behind = {
            rank: count
            for rank, count in counts.items()
            if count.is_waiting and count.completed + 1 < furthest <= count.enqueued
        }
        if 2 * len(behind) <= len(counts):
            yield from behind.items()
