"""What the dumps show together: each rank's current dump, each group's members, and the unfinished calls."""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from gpu_attribution.engine.correlate.tolerances import COLLECTIVE_TIMEOUT
from gpu_attribution.engine.model.artifacts import Artifact
from gpu_attribution.rules.parsers.dumps.model import Call, Dump, Operation, Position, ProcessGroup

_DEFAULT_GROUP = "0"
_MAX_GUESSED_MEMBERS = 1024


class Roster:
    """The dumps of one job by rank, the ranks that left none, and the members of its groups."""

    def __init__(self, artifacts: Iterable[Artifact[Dump]], window: tuple[float, float]) -> None:
        # The dumps that another run left, or that were written before the job reached the point where it stopped.
        self.stale: list[Artifact[Dump]] = []
        self.files: dict[int, Artifact[Dump]] = {}
        self.dumps: dict[int, Dump] = {}
        for each in sorted(artifacts, key=lambda each: _recency(each.content)):
            dump, time = each.content, _recency(each.content)[0]
            if time and not window[0] <= time <= window[1]:
                self.stale.append(each)
            else:
                self.files[dump.rank] = each
                self.dumps[dump.rank] = _merge_dumps(self.dumps[dump.rank], dump) if dump.rank in self.dumps else dump
        self.dumps = dict(sorted(self.dumps.items()))
        self._listed = {name: ranks for dump in self.dumps.values() for name, ranks in dump.members.items() if ranks}
        self._described = {name: text for dump in self.dumps.values() for name, text in dump.descriptions.items()}
        self._callers: defaultdict[ProcessGroup, list[int]] = defaultdict(list)
        for dump in self.dumps.values():
            for group in dict.fromkeys((*dump.positions, *(call.group for call in dump.waits))):
                self._callers[group].append(dump.rank)
        self.groups = sorted(self._callers)
        # Ranks share their lists of members, so each list is searched only once.
        lists = {id(ranks): ranks for dump in self.dumps.values() for ranks in dump.members.values()}
        highest_members = [max(ranks, default=0) for ranks in lists.values()]
        self.world_size = 1 + max([*self.dumps, *highest_members], default=-1)
        self.missing = [rank for rank in range(self.world_size) if rank not in self.dumps]
        # A dump with no entry has no date, and is assumed to be as old as the others.
        if self.stale and not any(dump.last for dump in self.dumps.values()):
            self._drop(list(self.dumps))
        self._drop({rank for group in self.groups for rank in self._outdated_ranks(group)})

    def is_consistent(self) -> bool:
        """False if a GPU finished collectives that a member's dump does not show yet: the job was still running."""
        for group, callers in self._callers.items():
            dumps = (self.dumps[rank] for rank in callers if rank in self.dumps)
            positions = [dump.positions[group] for dump in dumps if group in dump.positions]
            least = min((each.last.sequence for each in positions), default=0)
            ahead = (each.operation_at(least + 1) for each in positions if each.completed > least)
            if any(operation is None or operation.needs_everyone for operation in ahead):
                return False
        return True

    def members(self, group: ProcessGroup) -> Sequence[int]:
        """The group's ranks as the dumps list them, or else as far as they can be inferred from who called it."""
        if group.name in self._listed:
            return self._listed[group.name]
        if group.name == _DEFAULT_GROUP:
            return range(self.world_size)
        callers = self._callers.get(group)
        if not callers:  # no rank has a collective or an unfinished transfer in it
            return ()
        first = self.dumps.get(callers[0])
        # Gloo lists the members of only its last group, and without a name.
        unnamed = first.members.get("", ()) if first else ()
        only_subgroup = first is not None and {each.name for each in first.positions} <= {_DEFAULT_GROUP, group.name}
        if only_subgroup and set(callers) <= set(unnamed) and len(unnamed) < self.world_size:
            return unnamed
        # A rank that seems alone in a group shares it with one that left no dump.
        return callers if len(callers) > 1 else (*callers, *self.missing[:_MAX_GUESSED_MEMBERS])

    def positions_in(self, group: ProcessGroup) -> dict[int, Position]:
        dumps = (self.dumps.get(rank) for rank in self.members(group))
        return {dump.rank: dump.positions[group] for dump in dumps if dump and group in dump.positions}

    def describe_group(self, group: ProcessGroup) -> str:
        description = self._described.get(group.name, "undefined")
        if group.name == _DEFAULT_GROUP:
            return "the default group"
        return f"group {group.name}" + (f" ({description})" if description not in ("", "undefined") else "")

    def _drop(self, ranks: Iterable[int]) -> None:
        for rank in sorted(ranks):
            self.stale.append(self.files.pop(rank))
            del self.dumps[rank]
            insort(self.missing, rank)

    def _outdated_ranks(self, group: ProcessGroup) -> list[int]:
        """The ranks whose dumps are outdated. Their peers cannot have gone on for two timeouts without them."""
        present = [self.dumps[rank] for rank in self._callers[group] if rank in self.dumps]
        lasts = {dump.rank: dump.positions[group].last for dump in present if group in dump.positions}
        latest = max(lasts.values(), key=lambda call: call.time or 0, default=None)
        if latest is None or latest.time is None:
            return []
        too_old = latest.time - 2 * (latest.timeout or COLLECTIVE_TIMEOUT)
        out_of_step = (rank for rank, last in lasts.items() if not 0 <= latest.sequence - last.sequence <= 1)
        return [rank for rank in out_of_step if 0 < _recency(self.dumps[rank])[0] < too_old]


def _recency(dump: Dump) -> tuple[float, int]:
    """Orders dumps by the time of their last call, and those without one by how much work they count."""
    return (dump.last and dump.last.time) or 0, sum(enqueued for enqueued, _ in dump.nameless_counts)


def _merge_dumps(older: Dump, newer: Dump) -> Dump:
    """Combine a rank's Gloo dump with its GPU dump. Of two dumps from the same recorder, only the newer counts."""
    if not (older.last and newer.last) or older.last.group.is_gloo in {group.is_gloo for group in newer.positions}:
        return newer
    return replace(
        newer,
        members={**older.members, **newer.members},
        descriptions={**older.descriptions, **newer.descriptions},
        positions={**older.positions, **newer.positions},
        waits=sorted((*older.waits, *newer.waits), key=lambda call: call.time or 0),
    )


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


def find_pending_calls(roster: Roster) -> list[PendingCall]:
    collectives = (_pending_collective(roster, group) for group in roster.groups)
    return [*filter(None, collectives), *_pending_transfers(roster)]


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


def _pending_collective(roster: Roster, group: ProcessGroup) -> PendingCall | None:
    positions = roster.positions_in(group)
    calls = [position.unfinished for position in positions.values() if position.unfinished]
    calls += _calls_that_a_member_missed(roster, group, positions)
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


def _calls_that_a_member_missed(roster: Roster, group: ProcessGroup, positions: dict[int, Position]) -> list[Call]:
    """The first call that some member never made. It cannot have succeeded, although no entry shows it waiting."""
    if not positions or any(position.has_transfers for position in positions.values()):
        return []
    first_unmade = 1 + min(position.last.sequence for position in positions.values())
    has_member_without_calls = any(rank in roster.dumps and rank not in positions for rank in roster.members(group))
    if has_member_without_calls and all(position.operation_at(1) for position in positions.values()):
        first_unmade = 1
    callers = (each for each in positions.values() if each.completed < first_unmade <= each.last.sequence)
    return [
        replace(each.last, sequence=first_unmade, operation=each.operation_at(first_unmade) or each.last.operation)
        for each in callers
    ]


def _last_calls(roster: Roster, group: ProcessGroup, positions: dict[int, Position]) -> list[Call]:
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
    waiting: dict[tuple[ProcessGroup, int, int, bool], Call] = {}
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
