"""Finds, for each process group, the first call that did not finish on every rank, and each member's state in it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from gpu_attribution.rules.domains.dumps.roster import Roster
from gpu_attribution.rules.parsers.dumps.model import Call, Dump, Group, Operation, Position


@dataclass(eq=False)
class PendingCall:
    """A collective, or a transfer between two ranks, that has not finished on all of its ranks."""

    call: Call
    # Each member is in exactly one of the fields below. These ranks wait in the call.
    inside: dict[int, Call] = field(default_factory=dict)
    # These have not made the call.
    absent: list[int] = field(default_factory=list)
    # These have finished it. The value counts the group's collectives that each has finished, from this one on.
    passed: dict[int, int] = field(default_factory=dict)
    no_dump: list[int] = field(default_factory=list)


def find_pending_calls(roster: Roster) -> Iterator[PendingCall]:
    for group in roster.groups:
        if pending := _pending_collective(roster, group):
            yield pending
    yield from _pending_transfers(roster)


def positions_in(roster: Roster, group: Group) -> dict[int, Position]:
    dumps = (roster.dumps.get(rank) for rank in roster.members(group))
    return {dump.rank: dump.positions[group] for dump in dumps if dump and group in dump.positions}


def operations_at(positions: dict[int, Position], sequence: int) -> dict[Operation, list[int]]:
    """The operations that were called at one sequence number, each with the ranks that called it."""
    callers = defaultdict(list)
    for rank, position in positions.items():
        operation = position.operation_at(sequence)
        if not operation and position.unfinished and position.unfinished.sequence == sequence:
            operation = position.unfinished.operation
        if operation:
            callers[operation].append(rank)
    return callers


def _pending_collective(roster: Roster, group: Group) -> PendingCall | None:
    positions = positions_in(roster, group)
    calls = [position.unfinished for position in positions.values() if position.unfinished]
    calls += _failed_and_retired(roster, group, positions)
    calls = calls or _last_calls(roster, group, positions)
    if not calls:
        return None
    pending = PendingCall(min(calls, key=lambda call: (call.sequence, call.time or 0)))
    sequence, furthest = pending.call.sequence, max(position.last.sequence for position in positions.values())
    for rank in roster.members(group):
        position = positions.get(rank)
        if rank not in roster.dumps:
            pending.no_dump.append(rank)
        elif position is None:
            if finished := _finished_without_entries(roster.dumps[rank], sequence, furthest):
                pending.passed[rank] = finished
            else:
                pending.absent.append(rank)
        elif position.last.sequence < sequence:
            pending.absent.append(rank)
        elif position.unfinished and position.unfinished.sequence == sequence:
            pending.inside[rank] = position.unfinished
        else:
            next_up = position.unfinished.sequence if position.unfinished else position.last.sequence + 1
            pending.passed[rank] = next_up - sequence
    if (pending.absent and pending.call.operation.needs_everyone) or not pending.inside:
        # Nobody can have finished it: Gloo retires a call that failed, and an aborted NCCL call looks complete.
        for rank in [rank for rank in pending.passed if rank in positions]:
            pending.inside[rank] = replace(pending.call, time=positions[rank].last.time)
            del pending.passed[rank]
    return pending


def _failed_and_retired(roster: Roster, group: Group, positions: dict[int, Position]) -> list[Call]:
    """The first call that some member never made. It cannot have succeeded, although no entry shows it waiting."""
    if not positions or any(position.has_transfers for position in positions.values()):
        return []
    first_unmade = 1 + min(position.last.sequence for position in positions.values())
    has_member_without_calls = any(rank in roster.dumps and rank not in positions for rank in roster.members(group))
    if has_member_without_calls and all(position.operation_at(1) for position in positions.values()):
        first_unmade = 1
    return [
        replace(
            position.last,
            sequence=first_unmade,
            operation=position.operation_at(first_unmade) or position.last.operation,
        )
        for position in positions.values()
        if position.completed < first_unmade <= position.last.sequence
    ]


def _last_calls(roster: Roster, group: Group, positions: dict[int, Position]) -> list[Call]:
    """The group's last call, if no member made another after it. It may have failed for a member that left no dump."""
    if all(rank in roster.dumps for rank in roster.members(group)):
        return []
    stopped_there = (
        each.last == roster.dumps[rank].last and each.completed < each.last.sequence for rank, each in positions.items()
    )
    return [position.last for position in positions.values()] if all(stopped_there) else []


def _finished_without_entries(dump: Dump, sequence: int, furthest: int) -> int:
    """How many collectives, from `sequence` on, a rank with no entry for the group has finished; 0 if in doubt.

    A dump that holds only unfinished calls gives just counts for its other groups, and does not name them.
    """
    if any(enqueued == sequence - 1 for enqueued, _ in dump.nameless_counts) or sequence == 1:
        return 0
    return min((done + 1 - sequence for _, done in dump.nameless_counts if sequence <= done <= furthest), default=0)


def _pending_transfers(roster: Roster) -> Iterator[PendingCall]:
    # The key is the group, the caller, its peer, and whether the call is a send.
    waiting: dict[tuple[Group, int, int, bool], Call] = {}
    for dump in roster.dumps.values():
        for call in dump.waits:
            if call.peer is None:
                continue
            members = roster.members(call.group)
            if call.peer < len(members):
                waiting[call.group, dump.rank, members[call.peer], call.operation.name == "send"] = call
    # A send and its receive that both wait are one pending call.
    for (group, rank, peer, sends), call in waiting.items():
        if counterpart := waiting.get((group, peer, rank, not sends)):
            if sends:
                yield PendingCall(call, {rank: call, peer: counterpart})
        elif peer in roster.dumps:
            yield PendingCall(call, {rank: call}, absent=[peer])
        else:
            yield PendingCall(call, {rank: call}, no_dump=[peer])
