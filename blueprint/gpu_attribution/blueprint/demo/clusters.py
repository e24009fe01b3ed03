"""The fictional fleet's clusters, a calendar of when each node is booked, and what a project that uses them is."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

# Large jobs take 16 trays of each rack, which leaves two spares.
SEGMENT = 16
GPU_ADDRESSES = ("0008:01:00", "0009:01:00", "0018:01:00", "0019:01:00")
GPUS_PER_TRAY = len(GPU_ADDRESSES)

_SLOT = timedelta(minutes=5)


@dataclass(frozen=True, eq=False)
class Cluster:
    name: str
    gpu_model: str
    racks: tuple[tuple[str, ...], ...]

    @property
    def nodes(self) -> list[str]:
        return [node for rack in self.racks for node in rack]

    def rack_of(self, node: str) -> int:
        return next(index for index, rack in enumerate(self.racks) if node in rack)


_TRAYS = range(1, 19)
LARGE = Cluster("basalt", "gb200", tuple(tuple(f"r{rack:02}-t{tray:02}" for tray in _TRAYS) for rack in range(1, 73)))
SMALL = Cluster("pebble", "gb300", tuple(tuple(f"node-{before + tray:02}" for tray in _TRAYS) for before in (0, 18)))
CLUSTERS = (LARGE, SMALL)


class Calendar:
    """Keeps each node's bookings as a bit mask, with one bit for every five minutes."""

    def __init__(self, origin: datetime) -> None:
        self._origin = origin
        self._taken: defaultdict[str, int] = defaultdict(int)

    def book(self, nodes: Iterable[str], start: datetime, end: datetime) -> None:
        slots = self._slots(start, end)
        for node in nodes:
            self._taken[node] |= slots

    def find(
        self, cluster: Cluster, size: int, start: datetime, end: datetime, *, near: int, including: str | None = None
    ) -> tuple[str, ...] | None:
        """Finds free nodes in whole segments, from the racks nearest to rack `near`."""
        slots, per_rack = self._slots(start, end), min(size, SEGMENT)
        found: list[str] = []
        for index in sorted(range(len(cluster.racks)), key=lambda index: abs(index - near)):
            free = [node for node in cluster.racks[index] if not self._taken[node] & slots]
            if len(free) >= per_rack:
                found += sorted(free, key=lambda node: node != including)[:per_rack]
            if len(found) == size:
                return tuple(sorted(found)) if including is None or including in found else None
        return None

    def _slots(self, start: datetime, end: datetime) -> int:
        first, last = (start - self._origin) // _SLOT, (end - self._origin) // _SLOT
        return ((1 << (last - first + 1)) - 1) << first


@dataclass(frozen=True, kw_only=True)
class Project:
    cluster: Cluster = LARGE
    account: str
    partition: str = "batch"
    names: tuple[str, ...]
    users: tuple[str, ...]
    sizes: tuple[int, ...]
    # The shortest and the longest time limit.
    hours: tuple[float, float]
    per_month: int = 0
    # The share of jobs that fail by their own fault.
    mistake_chance: float = 0
