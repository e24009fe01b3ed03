"""What is kept of one rank's dump: where it stands in each process group. It does not grow with the entries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# One rank may be done with these before another has begun them.
_ROOTED = ("broadcast", "reduce", "gather", "scatter")


class Group(NamedTuple):
    """Gloo and the GPUs' library count a group's calls apart."""

    is_gloo: bool
    name: str


class Operation(NamedTuple):
    name: str
    # Elements and type, for the operations to which every rank must pass the same.
    size: str | None = None

    def __str__(self) -> str:
        return f"{self.name} of {self.size}" if self.size else self.name

    @property
    def needs_everyone(self) -> bool:
        return self.name not in _ROOTED


@dataclass(frozen=True, slots=True)
class Call:
    group: Group
    sequence: int
    operation: Operation
    time: float | None
    timeout: float | None
    # Whether the GPU was seen to begin it, which only TORCH_NCCL_ENABLE_TIMING records.
    started: bool = False
    # For a send or a receive: the other end, by its place in the group.
    peer: int | None = None
    # The innermost frame outside PyTorch.
    code: str | None = None


@dataclass(frozen=True, slots=True)
class Position:
    """One rank's collectives in one group."""

    last: Call
    unfinished: Call | None
    # The highest sequence number that the GPU was seen to finish. Gloo retires failed calls too, so it has none.
    completed: int
    # The operations up to `last`, by sequence number; None where the dump has none.
    recent: Sequence[Operation | None]
    has_transfers: bool

    def operation_at(self, sequence: int) -> Operation | None:
        back = self.last.sequence - sequence
        return self.recent[-1 - back] if 0 <= back < len(self.recent) else None


@dataclass(frozen=True, slots=True)
class Dump:
    rank: int
    # By group name. Gloo lists only the group that was made last, and without its name.
    members: Mapping[str, Sequence[int]]
    descriptions: Mapping[str, str]
    positions: Mapping[Group, Position]
    # The first unfinished collective of each group, and transfer with each peer, oldest first.
    waits: Sequence[Call]
    last: Call | None
    # Enqueued and completed counts of the groups that have no entry, and whose names are therefore not known.
    nameless_counts: Sequence[tuple[int, int]]
