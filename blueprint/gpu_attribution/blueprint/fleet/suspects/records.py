"""A cluster's stored history: its usage, failures and events, where each GPU was, and what was repaired when."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import sub
from typing import Self

from sqlalchemy import Connection

from gpu_attribution.blueprint.core.periods import DAY
from gpu_attribution.blueprint.store.history import reading, repairs
from gpu_attribution.blueprint.store.history.reading import GpuPlacement, StoredDeviceEvent, StoredFailure, Usage
from gpu_attribution.blueprint.store.history.repairs import StoredRepair
from gpu_attribution.blueprint.store.history.rows import NODE
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.rules.loading.causes import find_cause

# The limit for failures, and for events. With more, a page would take over a second, and would learn little from them.
MAX_ROWS = 12_000


def gpu_key(uuid: str | None, node: str, address: str | None) -> str:
    """Identifies a GPU by its UUID, or else by its slot."""
    return uuid or f"{node} {address}"


def uuid_in_key(key: str) -> str | None:
    return None if " " in key else key


def port_name(port: str) -> str:
    """One spelling for a port: `mlx5_0:1` is `mlx5_0`."""
    return port.removesuffix(":1")


class GpuSlots:
    """The driver names a GPU only before its first Xid, so a slot is assumed to hold the last GPU named there."""

    def __init__(self, placements: Sequence[GpuPlacement]) -> None:
        """The placements must come oldest first."""
        self._of_slot: dict[tuple[str, str | None], list[GpuPlacement]]
        self._of_slot = group_by(placements, lambda each: (each.node, each.address))
        self._latest = {each.uuid: each for each in placements}

    def uuid_in(self, cluster: str, node: str, address: str | None, time: float = math.inf) -> str | None:
        """The GPU that was in a slot at a time; by default, the one that is there now."""
        latest_first = reversed(self._of_slot.get((node, address), ()))
        return next((each.uuid for each in latest_first if each.time <= time and each.cluster in (cluster, "")), None)

    def key(self, event: StoredDeviceEvent) -> str:
        """The `gpu_key` of the GPU that reported an event."""
        uuid = event.uuid or self.uuid_in(event.cluster, event.node, event.address, event.time)
        return gpu_key(uuid, event.node, event.address)

    def has_left(self, cluster: str, node: str, address: str | None, uuid: str | None, time: int) -> bool:
        """Whether the GPU that was in a slot at `time` has since been replaced, or seen in another node."""
        uuid = uuid or self.uuid_in(cluster, node, address, time)
        if uuid is None:
            return False
        if latest := self._latest.get(uuid):
            return latest.node != node or self._is_replaced(cluster, node, latest.address, uuid, time)
        return self._is_replaced(cluster, node, address, uuid, time)

    def current_slot(self, key: str, last_event: StoredDeviceEvent) -> tuple[str, str | None] | None:
        """The node and the address of a GPU. None if another GPU has taken its slot."""
        latest = self._latest.get(key)
        place = latest if latest and latest.time >= last_event.time else last_event
        if uuid_in_key(key) and self._is_replaced(last_event.cluster, place.node, place.address, key, last_event.time):
            return None
        return place.node, place.address

    def _is_replaced(self, cluster: str, node: str, address: str | None, uuid: str, time: int) -> bool:
        current = self.uuid_in(cluster, node, address)
        return current is not None and current != uuid and self._latest[current].time > time


class RepairTimes:
    """When each node, switch and part was last repaired. A time of 0 means never."""

    def __init__(self, repairs: Iterable[StoredRepair]) -> None:
        """The repairs must come oldest first."""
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
        """The last repair of a node or a switch as a whole, or of one of these parts of it."""
        if (cluster, name) not in self._of_any_part and not self._of_gpu:
            return 0
        names = ["", *(port_name(part) for part in parts if part)]
        return max(max(self._of_part.get((cluster, name, part), 0), self._of_gpu.get(part, 0)) for part in names)

    def last_of_any_part(self, cluster: str, name: str) -> int:
        return self._of_any_part.get((cluster, name), 0)

    def in_cluster(self, cluster: str) -> dict[str, int]:
        """`last_of_any_part` for each repaired node and switch of a cluster."""
        return {name: time for (in_cluster, name), time in self._of_any_part.items() if in_cluster == cluster}

    def is_repaired_since(self, event: StoredDeviceEvent, key: str) -> bool:
        """Whether the event's node, slot or GPU was repaired after it."""
        return event.time < self.last(event.cluster, event.node, event.address, key)


@dataclass(frozen=True)
class ClusterRecords:
    cluster: str
    # By kind and name.
    usage: Mapping[str, Mapping[str, Usage]]
    # Both are sorted, oldest first.
    failures: list[StoredFailure]
    events: list[StoredDeviceEvent]
    slots: GpuSlots
    repairs: RepairTimes
    ruleset: Ruleset
    # What each repaired node ran before the day of its last repair.
    usage_before_repair: Mapping[str, Usage] = field(default_factory=dict)

    @property
    def nodes(self) -> Mapping[str, Usage]:
        return self.usage.get(NODE, {})

    def cause_of(self, failure: StoredFailure) -> Cause:
        return find_cause(self.ruleset.causes, failure.cause)

    def unrepaired(self, events: Iterable[StoredDeviceEvent]) -> list[StoredDeviceEvent]:
        return [each for each in events if not self.repairs.is_repaired_since(each, self.slots.key(each))]

    def without(self, attempts: Collection[int]) -> Self:
        """The same records without the failures and events of attempts that are already explained."""
        if not attempts:
            return self
        failures = [each for each in self.failures if each.attempt_id not in attempts]
        events = [each for each in self.events if each.attempt_id not in attempts]
        return replace(self, failures=failures, events=events)


def load_records(
    connection: Connection, ruleset: Ruleset, since: int, until: int, cluster: str | None
) -> Iterator[ClusterRecords]:
    """The records of the given cluster, or of each cluster. `since` must be the start of a day."""
    usage = reading.usage_in(connection, since, until, cluster)
    failures = reading.failures_in(connection, since, until, cluster)
    events = reading.events_in(connection, since, until, cluster)
    slots = GpuSlots(reading.gpu_placements(connection, since, until))
    repair_times = RepairTimes(repairs.list_repairs(connection, since, until))
    for name in sorted(usage):
        nodes = usage[name][NODE]
        after = dict(_usage_since_repair(connection, name, until, repair_times.in_cluster(name), nodes))
        before = {node: Usage(*map(sub, nodes[node], after[node])) for node in after}
        # A node's usage starts again only if the whole node was repaired, and not just one of its parts.
        nodes.update({node: after[node] for node in after if repair_times.last(name, node)})
        its_failures = [each for each in failures if each.cluster == name]
        its_events = [each for each in events if each.cluster == name]
        yield ClusterRecords(name, usage[name], its_failures, its_events, slots, repair_times, ruleset, before)


def _usage_since_repair(
    connection: Connection, cluster: str, until: int, repaired_at: Mapping[str, int], nodes: Collection[str]
) -> Iterator[tuple[str, Usage]]:
    """The whole day of a repair counts as after it, which errs in the node's favour."""
    days = {node: time - time % DAY for node, time in repaired_at.items() if node in nodes}
    for day in set(days.values()):
        repaired = [node for node in days if days[node] == day]
        usage = reading.usage_in(connection, day, until, cluster, repaired)[cluster][NODE]
        yield from ((node, usage.get(node, Usage())) for node in repaired)
