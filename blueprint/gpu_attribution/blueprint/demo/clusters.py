"""The fleet's machines, and when each is taken."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

TRAYS_PER_RACK = 18
# Large jobs take 16 trays of each rack, which leaves two to stand in for a broken one.
SEGMENT = 16
GPU_ADDRESSES = ("0008:01:00", "0009:01:00", "0018:01:00", "0019:01:00")
GPUS_PER_TRAY = len(GPU_ADDRESSES)

_SLOT = timedelta(minutes=5)


@dataclass(frozen=True, eq=False)
class Cluster:
    name: str
    racks: tuple[tuple[str, ...], ...]

    def rack_of(self, node: str) -> int:
        return next(index for index, rack in enumerate(self.racks) if node in rack)


_TRAYS = range(1, TRAYS_PER_RACK + 1)
LARGE = Cluster("basalt", tuple(tuple(f"r{rack:02}-t{tray:02}" for tray in _TRAYS) for rack in range(1, 73)))
SMALL = Cluster("pebble", tuple(tuple(f"node-{before + tray:02}" for tray in _TRAYS) for before in (0, TRAYS_PER_RACK)))


class Calendar:
    """Each node's time is an integer with a bit for every five minutes."""

    def __init__(self, opens: datetime) -> None:
        self._opens = opens
        self._taken: defaultdict[str, int] = defaultdict(int)

    def book(self, nodes: Iterable[str], start: datetime, end: datetime) -> None:
        slots = self._slots(start, end)
        for node in nodes:
            self._taken[node] |= slots

    def find(
        self, cluster: Cluster, size: int, start: datetime, end: datetime, *, near: int, including: str | None = None
    ) -> tuple[str, ...] | None:
        """Free nodes in whole segments, from the racks nearest to rack `near`."""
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
        first, last = (start - self._opens) // _SLOT, (end - self._opens) // _SLOT
        return ((1 << (last - first + 1)) - 1) << first
