"""Loads the stored history of a cluster for one period."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import sub
from typing import Self

from sqlalchemy import Connection

from gpu_attribution.blueprint.core.durations import DAY
from gpu_attribution.blueprint.fleet.suspects.identity import GpuSlots, RepairTimes
from gpu_attribution.blueprint.store.history import reading, repairs
from gpu_attribution.blueprint.store.history.reading import StoredDeviceEvent, StoredFailure, Usage
from gpu_attribution.blueprint.store.history.rows import NODE
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.rules.loading.causes import find_cause

# The limit for failures, and for events. With more, a page would take over a second, and would learn little from them.
MAX_ROWS = 12_000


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
        yield ClusterRecords(
            cluster=name,
            usage=usage[name],
            failures=[each for each in failures if each.cluster == name],
            events=[each for each in events if each.cluster == name],
            slots=slots,
            repairs=repair_times,
            ruleset=ruleset,
            usage_before_repair=before,
        )


def _usage_since_repair(
    connection: Connection, cluster: str, until: int, repaired_at: Mapping[str, int], nodes: Collection[str]
) -> Iterator[tuple[str, Usage]]:
    """The whole day of a repair counts as after it, which errs in the node's favour."""
    days = {node: time - time % DAY for node, time in repaired_at.items() if node in nodes}
    for day in set(days.values()):
        repaired = [node for node in days if days[node] == day]
        usage = reading.usage_in(connection, day, until, cluster, repaired)[cluster][NODE]
        for node in repaired:
            yield node, usage.get(node, Usage())
