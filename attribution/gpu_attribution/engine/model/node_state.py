"""What a scheduler says of a node at present."""

from dataclasses import dataclass
from typing import Literal

# `reserved`: healthy, but held for something else. `unknown`: nothing says whether it is in use.
State = Literal["idle", "allocated", "reserved", "drained", "down", "unknown"]


@dataclass(frozen=True)
class NodeState:
    state: State
    reason: str | None = None
    # Empty where the scheduler has none.
    partitions: tuple[str, ...] = ()

    @property
    def out_of_service(self) -> bool:
        return self.state in ("drained", "down")

    def serves(self, partition: str | None) -> bool:
        return not (partition and self.partitions) or not set(partition.split(",")).isdisjoint(self.partitions)
