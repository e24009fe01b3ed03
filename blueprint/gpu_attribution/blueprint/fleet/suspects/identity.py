"""Which GPU an event belongs to, where that GPU is now, and which events a repair has made void."""

from collections import defaultdict
from collections.abc import Iterable

from gpu_attribution.blueprint.store.history.reading import GpuPlacement, StoredDeviceEvent
from gpu_attribution.blueprint.store.history.repairs import StoredRepair


class GpuSlots:
    """The driver names a GPU only before its first Xid, so a slot is taken to hold the last one named there."""

    def __init__(self, sightings: Iterable[GpuPlacement]) -> None:
        """Oldest first."""
        self._of_slot: defaultdict[tuple[str, str | None], list[GpuPlacement]] = defaultdict(list)
        self._latest: dict[str, GpuPlacement] = {}
        for each in sightings:
            self._of_slot[each.node, each.address].append(each)
            self._latest[each.uuid] = each

    def uuid_in(self, cluster: str, node: str, address: str | None, time: float = float("inf")) -> str | None:
        seen = reversed(self._of_slot.get((node, address), ()))
        return next((each.uuid for each in seen if each.time <= time and each.cluster in (cluster, "")), None)

    def key(self, event: StoredDeviceEvent) -> str:
        """Its GPU's UUID, else its slot."""
        uuid = event.uuid or self.uuid_in(event.cluster, event.node, event.address, event.time)
        return uuid or f"{event.node} {event.address}"

    def has_left(self, cluster: str, node: str, address: str | None, uuid: str | None, time: int) -> bool:
        """Whether the GPU that was in a slot has been seen replaced, or in another node, since."""
        uuid = uuid or self.uuid_in(cluster, node, address, time)
        if uuid is None or (latest := self._latest.get(uuid)) is None:
            return uuid is not None and self._is_taken(cluster, node, address, uuid, time)
        return latest.node != node or self._is_taken(cluster, node, latest.address, uuid, time)

    def place_of(self, key: str, last: StoredDeviceEvent) -> tuple[str, str | None] | None:
        """The node and the address of a GPU; None if another has taken its slot."""
        seen = self._latest.get(key)
        node, address = (seen.node, seen.address) if seen and seen.time >= last.time else (last.node, last.address)
        is_uuid = " " not in key
        return None if is_uuid and self._is_taken(last.cluster, node, address, key, last.time) else (node, address)

    def _is_taken(self, cluster: str, node: str, address: str | None, uuid: str, time: int) -> bool:
        now = self.uuid_in(cluster, node, address)
        return now is not None and now != uuid and self._latest[now].time > time


class RepairTimes:
    def __init__(self, repairs: Iterable[StoredRepair]) -> None:
        """Oldest first."""
        self._of_part: dict[tuple[str, str, str], int] = {}
        self._of_any_part: dict[tuple[str, str], int] = {}
        self._of_gpu: dict[str, int] = {}
        for each in repairs:
            self._of_part[each.cluster, each.name, port_name(each.part)] = each.time
            self._of_any_part[each.cluster, each.name] = each.time
            if each.part.startswith("GPU-"):
                self._of_gpu[each.part] = each.time

    def __bool__(self) -> bool:
        return bool(self._of_part)

    def last(self, cluster: str, name: str, *parts: str | None) -> int:
        """When a node or a switch as a whole, or one of these parts of it, was last repaired; 0 if never."""
        if (cluster, name) not in self._of_any_part and not self._of_gpu:
            return 0
        named = ["", *(port_name(part) for part in parts if part)]
        return max(max(self._of_part.get((cluster, name, part), 0), self._of_gpu.get(part, 0)) for part in named)

    def last_of_any_part(self, cluster: str, name: str) -> int:
        return self._of_any_part.get((cluster, name), 0)

    def in_cluster(self, cluster: str) -> dict[str, int]:
        return {name: time for (where, name), time in self._of_any_part.items() if where == cluster}

    def voids(self, event: StoredDeviceEvent, key: str) -> bool:
        return event.time < self.last(event.cluster, event.node, event.address, key)


def port_name(port: str) -> str:
    """`mlx5_0:1` and `mlx5_0` are one port."""
    return port.removesuffix(":1")
