"""For each group, the first call that did not finish everywhere, and where each member stands towards it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from gpu_attribution.rules.domains.dumps.roster import Roster
from gpu_attribution.rules.parsers.dumps.model import Call, Dump, Group, Operation, Position


@dataclass(eq=False)
class Meeting:
    """One collective, or one transfer between two ranks."""

    call: Call
    # Each member is in one of these.
    inside: dict[int, Call] = field(default_factory=dict)
    absent: list[int] = field(default_factory=list)
    # With how many of the group's collectives each has finished, from this one on.
    passed: dict[int, int] = field(default_factory=dict)
    no_dump: list[int] = field(default_factory=list)


def meetings(roster: Roster) -> Iterator[Meeting]:
    for group in roster.groups:
        if meeting := _collective(roster, group):
            yield meeting
    yield from _transfers(roster)


def positions_in(roster: Roster, group: Group) -> dict[int, Position]:
    dumps = (roster.dumps.get(rank) for rank in roster.members(group))
    return {dump.rank: dump.positions[group] for dump in dumps if dump and group in dump.positions}


def operations_at(positions: dict[int, Position], sequence: int) -> dict[Operation, list[int]]:
    callers = defaultdict(list)
    for rank, position in positions.items():
        waiting = position.unfinished if position.unfinished and position.unfinished.sequence == sequence else None
        if operation := position.operation_at(sequence) or (waiting and waiting.operation):
            callers[operation].append(rank)
    return callers


def _collective(roster: Roster, group: Group) -> Meeting | None:
    positions = positions_in(roster, group)
    calls = [position.unfinished for position in positions.values() if position.unfinished]
    calls += _failed_and_retired(roster, group, positions)
    calls = calls or _last_words(roster, group, positions)
    if not calls:
        return None
    meeting = Meeting(min(calls, key=lambda call: (call.sequence, call.time or 0)))
    sequence, furthest = meeting.call.sequence, max(position.last.sequence for position in positions.values())
    for rank in roster.members(group):
        position = positions.get(rank)
        if rank not in roster.dumps:
            meeting.no_dump.append(rank)
        elif position is None:
            if finished := _finished_without_entries(roster.dumps[rank], sequence, furthest):
                meeting.passed[rank] = finished
            else:
                meeting.absent.append(rank)
        elif position.last.sequence < sequence:
            meeting.absent.append(rank)
        elif position.unfinished and position.unfinished.sequence == sequence:
            meeting.inside[rank] = position.unfinished
        else:
            next_up = position.unfinished.sequence if position.unfinished else position.last.sequence + 1
            meeting.passed[rank] = next_up - sequence
    if (meeting.absent and meeting.call.operation.needs_everyone) or not meeting.inside:
        # Nobody can have finished it: Gloo retires a call that failed, and an aborted NCCL call looks complete.
        for rank in [rank for rank in meeting.passed if rank in positions]:
            meeting.inside[rank] = replace(meeting.call, time=positions[rank].last.time)
            del meeting.passed[rank]
    return meeting


def _failed_and_retired(roster: Roster, group: Group, positions: dict[int, Position]) -> list[Call]:
    """The first call that a member never made, which cannot have succeeded although no entry shows it waiting."""
    if not positions or any(position.has_transfers for position in positions.values()):
        return []
    first_unmade = 1 + min(position.last.sequence for position in positions.values())
    if any(rank in roster.dumps and rank not in positions for rank in roster.members(group)):
        first_unmade = 1 if all(position.operation_at(1) for position in positions.values()) else first_unmade
    return [
        replace(
            position.last,
            sequence=first_unmade,
            operation=position.operation_at(first_unmade) or position.last.operation,
        )
        for position in positions.values()
        if position.completed < first_unmade <= position.last.sequence
    ]


def _last_words(roster: Roster, group: Group, positions: dict[int, Position]) -> list[Call]:
    """A call after which no member made another may have failed, for want of a member that left no dump."""
    if all(rank in roster.dumps for rank in roster.members(group)):
        return []
    silent = (
        each.last == roster.dumps[rank].last and each.completed < each.last.sequence for rank, each in positions.items()
    )
    return [position.last for position in positions.values()] if all(silent) else []


def _finished_without_entries(dump: Dump, sequence: int, furthest: int) -> int:
    """A dump of unfinished calls alone says of other groups only how far they count. If in doubt, it has not come."""
    if any(enqueued == sequence - 1 for enqueued, _ in dump.nameless_counts) or sequence == 1:
        return 0
    return min((done + 1 - sequence for _, done in dump.nameless_counts if sequence <= done <= furthest), default=0)


def _transfers(roster: Roster) -> Iterator[Meeting]:
    waiting: dict[tuple[Group, int, int, bool], Call] = {}
    for dump in roster.dumps.values():
        for call in dump.waits:
            if call.peer is not None and call.peer < len(members := roster.members(call.group)):
                waiting[call.group, dump.rank, members[call.peer], call.operation.name == "send"] = call
    for (group, rank, peer, sends), call in waiting.items():
        if counterpart := waiting.get((group, peer, rank, not sends)):
            if sends:
                yield Meeting(call, {rank: call, peer: counterpart})
        elif peer in roster.dumps:
            yield Meeting(call, {rank: call}, absent=[peer])
        else:
            yield Meeting(call, {rank: call}, no_dump=[peer])
