"""Picks one current dump for each rank, and works out which ranks are in each process group."""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpu_attribution.engine.correlate.tolerances import COLLECTIVE_TIMEOUT
from gpu_attribution.engine.model.artifacts import Artifact
from gpu_attribution.rules.parsers.dumps.model import Dump, Group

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
                self.dumps[dump.rank] = _merged(self.dumps[dump.rank], dump) if dump.rank in self.dumps else dump
        self.dumps = dict(sorted(self.dumps.items()))
        self._listed = {name: ranks for dump in self.dumps.values() for name, ranks in dump.members.items() if ranks}
        self._described = {name: text for dump in self.dumps.values() for name, text in dump.descriptions.items()}
        self._callers: defaultdict[Group, list[int]] = defaultdict(list)
        for dump in self.dumps.values():
            for group in dict.fromkeys((*dump.positions, *(call.group for call in dump.waits))):
                self._callers[group].append(dump.rank)
        # Ranks share their lists of members, so each list is searched only once.
        lists = {id(ranks): ranks for dump in self.dumps.values() for ranks in dump.members.values()}
        highest_members = [max(ranks, default=0) for ranks in lists.values()]
        self.world_size = 1 + max([*self.dumps, *highest_members], default=-1)
        self.missing = [rank for rank in range(self.world_size) if rank not in self.dumps]
        # A dump with no entry has no date, and is assumed to be as old as the others.
        if self.stale and not any(dump.last for dump in self.dumps.values()):
            self._drop(list(self.dumps))
        self._drop({rank for group in self.groups for rank in self._outdated_ranks(group)})

    @property
    def groups(self) -> list[Group]:
        return sorted(self._callers)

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

    def members(self, group: Group) -> Sequence[int]:
        """The group's ranks as the dumps list them, or else as far as they can be inferred from who called it."""
        if group.name in self._listed:
            return self._listed[group.name]
        if group.name == _DEFAULT_GROUP:
            return range(self.world_size)
        callers = self._callers[group]
        first = self.dumps.get(callers[0])
        # Gloo lists the members of only its last group, and without a name.
        unnamed = first.members.get("", ()) if first else ()
        only_subgroup = first is not None and {each.name for each in first.positions} <= {_DEFAULT_GROUP, group.name}
        if only_subgroup and set(callers) <= set(unnamed) and len(unnamed) < self.world_size:
            return unnamed
        # A rank that seems alone in a group shares it with one that left no dump.
        return callers if len(callers) > 1 else (*callers, *self.missing[:_MAX_GUESSED_MEMBERS])

    def describe_group(self, group: Group) -> str:
        description = self._described.get(group.name, "undefined")
        if group.name == _DEFAULT_GROUP:
            return "the default group"
        return f"group {group.name}" + (f" ({description})" if description not in ("", "undefined") else "")

    def _drop(self, ranks: Iterable[int]) -> None:
        for rank in sorted(ranks):
            self.stale.append(self.files.pop(rank))
            del self.dumps[rank]
            insort(self.missing, rank)

    def _outdated_ranks(self, group: Group) -> list[int]:
        """The ranks whose dumps are outdated. Their peers cannot have gone on for two timeouts without them."""
        present = [self.dumps[rank] for rank in self._callers[group] if rank in self.dumps]
        lasts = {dump.rank: dump.positions[group].last for dump in present if group in dump.positions}
        latest = max(lasts.values(), key=lambda call: call.time or 0, default=None)
        if latest is None or latest.time is None:
            return []
        too_old = latest.time - 2 * (latest.timeout or COLLECTIVE_TIMEOUT)
        return [
            rank
            for rank, last in lasts.items()
            if 0 < _recency(self.dumps[rank])[0] < too_old and not 0 <= latest.sequence - last.sequence <= 1
        ]


def _recency(dump: Dump) -> tuple[float, int]:
    """Orders dumps by the time of their last call, and those without one by how much work they count."""
    return (dump.last and dump.last.time) or 0, sum(enqueued for enqueued, _ in dump.nameless_counts)


def _merged(older: Dump, newer: Dump) -> Dump:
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
