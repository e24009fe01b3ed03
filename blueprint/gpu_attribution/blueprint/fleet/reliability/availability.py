"""Computes how much of their time nodes are out of service, how often they fail, and how long a repair takes."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import groupby, pairwise
from math import inf
from operator import attrgetter
from statistics import fmean, median
from typing import NamedTuple

from gpu_attribution.blueprint.core.periods import DAY, HOUR, Period, as_datetime
from gpu_attribution.blueprint.core.settings.fleet import FleetSettings
from gpu_attribution.blueprint.fleet.reliability import rates
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.reliability import node_events
from gpu_attribution.blueprint.store.reliability.ledger import split_by_day
from gpu_attribution.blueprint.store.reliability.node_events import NodeEventStore, NodeStateEvent, WatchedPeriod
from gpu_attribution.engine.model.grouping import group_by

_RECENT_SECONDS = 90 * DAY
# Slurm ends one event and begins another when a node's state or reason changes.
_MAX_GAP_IN_OUTAGE_SECONDS = 2
_PLANNED_STATE = re.compile(r"MAINT|BOOT|[$@^]", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Availability:
    # The part of the period for which node events are known.
    since: datetime
    until: datetime
    nodes: int
    # True if `nodes` counts only the nodes that had an event, which overstates every rate.
    nodes_guessed: bool
    node_days: float
    faults: int
    faults_per_1000_node_days: rates.Estimate | None
    # These are shares of all node time, and the first includes the second.
    unavailability: float
    planned_unavailability: float
    # The faults that ended in the period.
    repairs: int
    median_repair_hours: float | None
    mean_repair_hours: float | None
    still_out: int


class _Outage(NamedTuple):
    """An unbroken time that one node was out of service. `end` is infinite while it lasts."""

    cluster: str
    node: str
    start: int
    end: float
    events: list[NodeStateEvent]

    def faults(self, planned_reasons: re.Pattern[str]) -> list[tuple[int, float]]:
        """Returns the start and end of each unplanned fault.

        A scheduler's events, which have a state, are stages of one fault. Imported rows without one are a fault each.
        """
        unplanned = [each for each in self.events if not _is_planned(each.state, each.reason, planned_reasons)]
        if rows := [(each.started, _end_time(each)) for each in unplanned if each.imported and not each.state]:
            return rows
        return [(unplanned[0].started, self.end)] if unplanned else []


class OutageHistory:
    """The outages of some clusters, with the periods for which outages are known and the clusters' sizes then."""

    def __init__(
        self, events: Iterable[NodeStateEvent], watches: Sequence[WatchedPeriod], settings: FleetSettings
    ) -> None:
        self._outages: defaultdict[str, list[tuple[_Outage, list[tuple[int, float]]]]] = defaultdict(list)
        for outage in _merge_into_outages(events):
            self._outages[outage.cluster].append((outage, outage.faults(settings.planned_reasons)))
        self._watches = group_by(watches, lambda watch: watch.cluster)
        self.clusters = sorted(self._watches)
        for cluster in self.clusters:
            own = _remove_overlaps(self._watches[cluster])
            if cluster in settings.nodes:
                own = [watch._replace(nodes=settings.nodes[cluster], guessed=False) for watch in own]
            self._watches[cluster] = own

    @classmethod
    def load(cls, database: Database, since: int, cluster: str | None, settings: FleetSettings) -> "OutageHistory":
        store = NodeEventStore(database)
        # Reading from an hour earlier keeps a later stage of an outage from being counted as a new outage.
        return cls(store.since(since - HOUR, cluster), store.watches(cluster), settings)

    def known_period(self) -> Period | None:
        watches = [watch for own in self._watches.values() for watch in own]
        return Period(min(each.since for each in watches), max(each.until for each in watches)) if watches else None

    def availability(self, period: Period, cluster: str | None = None) -> Availability | None:
        """Returns None if no node events are known for any part of the period."""
        by_cluster = {name: self._watches_in(period, name) for name in self.clusters if cluster in (None, name)}
        all_watches = [watch for watches in by_cluster.values() for watch in watches]
        if not all_watches:
            return None
        faults = still_out = 0
        seconds_out = seconds_planned = 0.0
        repair_hours: list[float] = []
        for name, watches in by_cluster.items():
            for known in _join_adjacent(watches):
                # An event in the last second of the records counts. One at the period's end is the next period's.
                limit = known.until + (known.until < period.until)
                for outage, spans in self._outages[name]:
                    if outage.start >= limit or outage.end < known.since:
                        continue
                    seconds = known.overlap(outage.start, outage.end)
                    seconds_out += seconds
                    seconds_planned += 0 if spans else seconds
                    faults += sum(known.since <= start < limit for start, _ in spans)
                    repair_hours += [(end - start) / HOUR for start, end in spans if known.since <= end < limit]
                    still_out += known.until == watches[-1].until and outage.end > known.until
        node_seconds = sum(watch.nodes * (watch.until - watch.since) for watch in all_watches)
        return Availability(
            since=as_datetime(min(watch.since for watch in all_watches)),
            until=as_datetime(max(watch.until for watch in all_watches)),
            nodes=sum(watches[-1].nodes for watches in by_cluster.values() if watches),
            nodes_guessed=any(watch.guessed for watch in all_watches),
            node_days=rates.rounded(node_seconds / DAY),
            faults=faults,
            faults_per_1000_node_days=rates.rate(faults, node_seconds / DAY / 1000),
            unavailability=rates.rounded(min(1, seconds_out / node_seconds)),
            planned_unavailability=rates.rounded(min(1, seconds_planned / node_seconds)),
            repairs=len(repair_hours),
            median_repair_hours=rates.rounded(median(repair_hours)) if repair_hours else None,
            mean_repair_hours=rates.rounded(fmean(repair_hours)) if repair_hours else None,
            still_out=still_out,
        )

    def unavailability_by_day(self, period: Period) -> dict[int, float]:
        """Leaves out the days for which no node events are known."""
        seconds_out, node_seconds = Counter[int](), Counter[int]()
        for name in self.clusters:
            watches = self._watches_in(period, name)
            for watch in watches:
                for day, seconds in split_by_day(watch.since, watch.until):
                    node_seconds[day] += watch.nodes * seconds
            for known in _join_adjacent(watches):
                for outage, _ in self._outages[name]:
                    for day, seconds in split_by_day(max(outage.start, known.since), int(min(outage.end, known.until))):
                        seconds_out[day] += seconds
        return {day: rates.rounded(min(1, seconds_out[day] / seconds)) for day, seconds in node_seconds.items()}

    def _watches_in(self, period: Period, cluster: str) -> list[WatchedPeriod]:
        return [
            watch._replace(since=max(watch.since, period.since), until=min(watch.until, period.until))
            for watch in self._watches[cluster]
            if period.overlap(watch.since, watch.until)
        ]


def measured_unavailability(database: Database, cluster: str | None, settings: FleetSettings) -> float | None:
    """The share of node time out of service in the last 90 days, or else in all that is stored."""
    now = int(time.time())
    for since in (now - _RECENT_SECONDS, 0):
        if found := OutageHistory.load(database, since, cluster, settings).availability(Period(since, now)):
            return found.unavailability
    return None


def returns_to_service(
    database: Database, since: int = 0, cluster: str | None = None, nodes: Collection[str] | None = None
) -> dict[tuple[str, str], list[int]]:
    """Maps each cluster and node to the times at which the node came back from an outage, earliest first."""
    returns = defaultdict(list)
    for outage in _merge_into_outages(NodeEventStore(database).since(since, cluster, nodes)):
        if outage.end < inf:
            returns[outage.cluster, outage.node].append(int(outage.end))
    return dict(returns)


def _merge_into_outages(events: Iterable[NodeStateEvent]) -> Iterator[_Outage]:
    ordered = sorted(events, key=node_events.EVENT_KEY)
    for (cluster, node), own_events in groupby(ordered, attrgetter("cluster", "node")):
        stages: list[NodeStateEvent] = []
        end = -inf
        for event in own_events:
            if stages and event.started > end + _MAX_GAP_IN_OUTAGE_SECONDS:
                yield _Outage(cluster, node, stages[0].started, end, stages)
                stages = []
            stages.append(event)
            end = max(end, _end_time(event))
        yield _Outage(cluster, node, stages[0].started, end, stages)


def _remove_overlaps(watches: Sequence[WatchedPeriod]) -> list[WatchedPeriod]:
    """Where one cluster's periods overlap, a known size wins over a guess, and then the scheduler's over a file's."""
    edges = sorted({edge for watch in watches for edge in (watch.since, watch.until)})
    ranked = sorted(watches, key=lambda watch: (watch.guessed, watch.imported))
    parts = []
    for since, until in pairwise(edges):
        if covering := next((watch for watch in ranked if watch.since <= since < watch.until), None):
            parts.append(covering._replace(since=since, until=until))
    return parts


def _join_adjacent(watches: Sequence[WatchedPeriod]) -> list[Period]:
    periods: list[Period] = []
    for watch in watches:
        since = periods.pop().since if periods and periods[-1].until == watch.since else watch.since
        periods.append(Period(since, watch.until))
    return periods


def _end_time(event: NodeStateEvent) -> float:
    return inf if event.ended is None else event.ended


@lru_cache(maxsize=4096)
def _is_planned(state: str, reason: str, planned_reasons: re.Pattern[str]) -> bool:
    return bool(planned_reasons.search(reason) or _PLANNED_STATE.search(state))
