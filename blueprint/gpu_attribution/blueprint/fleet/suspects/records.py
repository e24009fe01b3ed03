"""All that is weighed of one cluster."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import sub

from sqlalchemy import Connection

from gpu_attribution.blueprint.core.durations import DAY
from gpu_attribution.blueprint.fleet.suspects.identity import GpuSlots, RepairTimes
from gpu_attribution.blueprint.store.history import reading, repairs
from gpu_attribution.blueprint.store.history.reading import StoredDeviceEvent, StoredFailure, Usage
from gpu_attribution.blueprint.store.history.rows import NODE

# Of failures, and of events. More would take a page longer than a second, and add little.
MAX_ROWS = 12_000


@dataclass(frozen=True)
class ClusterRecords:
    cluster: str
    # By kind and name.
    uses: Mapping[str, Mapping[str, Usage]]
    # By onset, and by time.
    failures: list[StoredFailure]
    events: list[StoredDeviceEvent]
    slots: GpuSlots
    repairs: RepairTimes
    # The work that nodes did before the day of their last repair.
    before_repairs: Mapping[str, Usage] = field(default_factory=dict)

    @property
    def nodes(self) -> Mapping[str, Usage]:
        return self.uses.get(NODE, {})

    def without(self, attempts: Collection[int]) -> "ClusterRecords":
        """Without failures that are explained."""
        if not attempts:
            return self
        failures = [each for each in self.failures if each.attempt_id not in attempts]
        return replace(self, failures=failures, events=[e for e in self.events if e.attempt_id not in attempts])


def load_records(connection: Connection, since: int, until: int, cluster: str | None) -> Iterator[ClusterRecords]:
    """`since` is the start of a day."""
    uses = reading.usage_in(connection, since, until, cluster)
    failures = reading.failures_in(connection, since, until, cluster)
    events = reading.events_in(connection, since, until, cluster)
    slots = GpuSlots(reading.gpu_placements(connection, since, until))
    repaired = RepairTimes(repairs.list_repairs(connection, since, until))
    for name in sorted(uses):
        nodes = uses[name][NODE]
        after = dict(_since_repairs(connection, name, until, repaired.in_cluster(name), nodes))
        before = {node: Usage(*map(sub, nodes[node], use)) for node, use in after.items()}
        nodes.update({node: use for node, use in after.items() if repaired.last(name, node)})
        own = [each for each in failures if each.cluster == name], [each for each in events if each.cluster == name]
        yield ClusterRecords(name, uses[name], *own, slots, repaired, before)


def _since_repairs(
    connection: Connection, cluster: str, until: int, repaired: Mapping[str, int], nodes: Collection[str]
) -> Iterator[tuple[str, Usage]]:
    """The whole day of a repair counts, which errs on the node's side."""
    days = {node: time - time % DAY for node, time in repaired.items() if node in nodes}
    for day in set(days.values()):
        own = [node for node in days if days[node] == day]
        found = reading.usage_in(connection, day, until, cluster, own)[cluster][NODE]
        yield from ((node, found.get(node, Usage())) for node in own)
