"""Follows the waits across groups to their end: a stuck rank, a mismatch, a circle, a missing dump, or nobody."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpu_attribution.rules.domains.dumps.meetings import Meeting, meetings, operations_at, positions_in
from gpu_attribution.rules.domains.dumps.roster import Roster
from gpu_attribution.rules.parsers.dumps.model import Call, Group, Operation

Kind = Literal["absent", "frozen", "unfinished", "mismatch", "alone", "circle", "no_dump", "all_inside"]


@dataclass(frozen=True)
class End:
    """Where a chain of waits ends."""

    kind: Kind
    call: Call
    ranks: Sequence[int]
    # The ranks that are in the call, and wait directly.
    waiting: Sequence[int]
    # Of a mismatch or a circle: who is in what.
    sides: Sequence[tuple[Operation | Call, Sequence[int]]] = field(default_factory=tuple)


class Waits:
    def __init__(self, roster: Roster, timed_out: Collection[int]) -> None:
        """`timed_out` are the ranks whose logs show them waiting, which may be in a call that is not recorded."""
        self._roster, self._timed_out = roster, timed_out
        self._meetings = list(meetings(roster))
        # The oldest unfinished call of each waiting rank: what it made later queues behind that.
        self.heads = {rank: dump.waits[0] for rank, dump in roster.dumps.items() if dump.waits}
        self._meeting_of: dict[int, Meeting] = {}
        for meeting in sorted(self._meetings, key=lambda meeting: meeting.call.time or 0):
            for rank, call in meeting.inside.items():
                if self.heads.setdefault(rank, call) is call or self.heads[rank].group == call.group:
                    self._meeting_of.setdefault(rank, meeting)

    def ends(self) -> list[End]:
        """Of the most telling kind that there is."""
        for kind in (self._mismatch, self._stuck, self._no_dump, self._unfinished, self._all_inside, self._circle):
            if found := list(kind()):
                return found
        return []

    def _mismatch(self) -> Iterator[End]:
        stalled = {meeting.call.group: meeting.call.sequence for meeting in self._meetings if meeting.call.peer is None}
        found = [end for group in self._roster.groups if (end := self._parting(group, stalled.get(group)))]
        yield from sorted(found, key=lambda end: end.call.time or 0)[:1]

    def _parting(self, group: Group, stalled_at: int | None) -> End | None:
        """Calls that differ count only if the group then stopped: some that look different do fit together."""
        positions = positions_in(self._roster, group)
        if not positions:
            return None
        last = min(position.last.sequence for position in positions.values())
        if stalled_at is None and all(position.completed >= last for position in positions.values()):
            return None
        stop = last if stalled_at is None else stalled_at
        sequence = next((each for each in (stop - 1, stop) if len(operations_at(positions, each)) > 1), None)
        if sequence is None:
            return None
        while len(operations_at(positions, sequence - 1)) > 1:
            sequence -= 1
        sides = sorted(operations_at(positions, sequence).items(), key=lambda side: (-len(side[1]), side[1]))
        usual = positions[sides[0][1][0]]
        call = usual.unfinished or usual.last
        first = Call(group, sequence, sides[0][0], call.time, call.timeout)
        return End("mismatch", first, _minority([ranks for _, ranks in sides]), sides[0][1], sides)

    def _stuck(self) -> Iterator[End]:
        idle = {rank for meeting in self._meetings for rank in meeting.absent if rank not in self.heads}
        idle = idle.difference(self._timed_out) or idle
        frozen = {rank: meeting for meeting in reversed(self._in_order()) for rank in self._frozen_in(meeting)}
        if not frozen and len(idle) > len(self.heads):
            meeting = next(meeting for meeting in self._in_order() if idle.intersection(meeting.absent))
            yield End("alone", meeting.call, sorted(meeting.inside), sorted(idle))
            return
        for meeting in sorted(self._in_order(), key=lambda meeting: meeting.call.peer is not None):
            if ranks := [rank for rank in meeting.inside if frozen.get(rank) is meeting]:
                yield End("frozen", meeting.call, ranks, sorted(meeting.passed) or sorted({*meeting.inside} - {*ranks}))
            if ranks := [rank for rank in meeting.absent if rank in idle]:
                idle.difference_update(ranks)
                yield End("absent", meeting.call, ranks, sorted(meeting.inside))

    def _frozen_in(self, meeting: Meeting) -> list[int]:
        """Ranks whose GPU, or whose view of it, has stopped: peers began the call, or finished it and the next."""
        if meeting.absent:
            return []
        if max(meeting.passed.values(), default=0) > 1 and meeting.call.operation.needs_everyone:
            return list(meeting.inside) if len(meeting.inside) <= len(meeting.passed) else []
        unstarted = [rank for rank, call in meeting.inside.items() if not call.started and self.heads[rank] is call]
        started = sum(call.started for call in meeting.inside.values())
        return unstarted if len(unstarted) <= started and meeting.call.peer is None else []

    def _no_dump(self) -> Iterator[End]:
        for meeting in self._complete():
            if ranks := [rank for rank in meeting.no_dump if rank not in self._timed_out]:
                yield End("no_dump", meeting.call, ranks, sorted(meeting.inside))

    def _unfinished(self) -> Iterator[End]:
        for meeting in self._complete():
            if len(meeting.inside) <= len(meeting.passed) and meeting.call.operation.needs_everyone:
                yield End("unfinished", meeting.call, sorted(meeting.inside), sorted(meeting.passed))

    def _all_inside(self) -> Iterator[End]:
        yield from (End("all_inside", meeting.call, (), sorted(meeting.inside)) for meeting in self._complete()[:1])

    def _circle(self) -> Iterator[End]:
        path: dict[Meeting, None] = {}
        meeting = next(iter(self._meeting_of.values()), None)
        while meeting is not None and meeting not in path:
            path[meeting] = None
            late = (self._meeting_of.get(rank) for rank in (*meeting.absent, *meeting.inside))
            meeting = next((each for each in late if each is not None and each is not meeting), None)
        if meeting is None:
            return
        circle = list(path)[list(path).index(meeting) :]
        sides = [(each.call, [rank for rank in each.inside if self._meeting_of.get(rank) is each]) for each in circle]
        sides.sort(key=lambda side: (-len(side[1]), side[1]))
        yield End("circle", sides[0][0], _minority([ranks for _, ranks in sides]), sides[0][1], sides)

    def _in_order(self) -> list[Meeting]:
        return sorted(self._meetings, key=lambda meeting: meeting.call.time or 0)

    def _complete(self) -> list[Meeting]:
        """The calls that no member with a dump is late for."""
        return [
            meeting
            for meeting in self._in_order()
            if not meeting.absent and all(self._meeting_of.get(rank) is meeting for rank in meeting.inside)
        ]


def _minority(sides: Sequence[Sequence[int]]) -> list[int]:
    """Everyone outside the first side, if that is the largest; between equals, nothing says who is right."""
    return sorted(rank for side in sides[1:] for rank in side) if len(sides[0]) > len(sides[1]) else []
