"""How much of their time nodes are out of service, how often they fail, and how long a repair takes."""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import groupby, pairwise
from math import inf
from statistics import fmean, median
from typing import NamedTuple

from gpu_attribution.blueprint.core.durations import DAY, HOUR
from gpu_attribution.blueprint.core.periods import Period, as_datetime
from gpu_attribution.blueprint.core.settings.fleet import FleetSettings
from gpu_attribution.blueprint.fleet.reliability import rates
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.reliability.node_events import NodeEventStore, NodeStateEvent, WatchedPeriod

_RECENT = 90 * DAY


@dataclass(frozen=True, kw_only=True)
class Availability:
    # The part of the period for which node events are known.
    since: datetime
    until: datetime
    nodes: int
    # Whether `nodes` is only how many had an event, which overstates every rate.
    nodes_guessed: bool
    node_days: float
    faults: int
    faults_per_1000_node_days: rates.Estimate | None
    # Shares of all node time. The first includes the second.
    unavailability: float
    planned_unavailability: float
    # Of the faults that ended in the period.
    repairs: int
    median_repair_hours: float | None
    mean_repair_hours: float | None
    still_out: int


class OutageHistory:
    """The outages of some clusters, and the times and sizes to hold them against."""

    def __init__(
        self, events: Iterable[NodeStateEvent], watches: Sequence[WatchedPeriod], settings: FleetSettings
    ) -> None:
        self._outages: defaultdict[str, list[tuple[Outage, list[tuple[int, float]]]]] = defaultdict(list)
        for outage in outages_in(events):
            self._outages[outage.cluster].append((outage, outage.faults(settings.planned_reasons)))
        self._watches = {
            cluster: [
                watch._replace(nodes=settings.nodes[cluster], guessed=False) if cluster in settings.nodes else watch
                for watch in without_overlaps([each for each in watches if each.cluster == cluster])
            ]
            for cluster in sorted({watch.cluster for watch in watches})
        }
        self.clusters = list(self._watches)

    @classmethod
    def stored(cls, database: Database, since: int, cluster: str | None, settings: FleetSettings) -> "OutageHistory":
        store = NodeEventStore(database)
        # A little earlier, so that a later stage of an outage does not pass for a new one.
        return cls(store.since(since - HOUR, cluster), store.watches(cluster), settings)

    def extent(self) -> Period | None:
        watches = [watch for own in self._watches.values() for watch in own]
        return Period(min(each.since for each in watches), max(each.until for each in watches)) if watches else None

    def during(self, period: Period, cluster: str | None = None) -> Availability | None:
        watched = {name: own for name in self.clusters if cluster in (None, name) and (own := self._in(period, name))}
        if not watched:
            return None
        faults, still_out, out, planned, repairs = 0, 0, 0.0, 0.0, list[float]()
        for name, watches in watched.items():
            for known in _joined(watches):
                # A record's last moment is its own, though the next period's first is not.
                closes = known.until + (known.until < period.until)
                for outage, spans in self._outages[name]:
                    if outage.start >= closes or outage.end < known.since:
                        continue
                    out += (seconds := known.overlap(outage.start, outage.end))
                    planned += 0 if spans else seconds
                    faults += sum(known.since <= start < closes for start, _ in spans)
                    repairs += [(end - start) / HOUR for start, end in spans if known.since <= end < closes]
                    still_out += known.until == watches[-1].until and outage.end > known.until
        every = [watch for own in watched.values() for watch in own]
        node_seconds = sum(watch.nodes * (watch.until - watch.since) for watch in every)
        return Availability(
            since=as_datetime(min(watch.since for watch in every)),
            until=as_datetime(max(watch.until for watch in every)),
            nodes=sum(own[-1].nodes for own in watched.values()),
            nodes_guessed=any(watch.guessed for watch in every),
            node_days=rates.rounded(node_seconds / DAY),
            faults=faults,
            faults_per_1000_node_days=rates.rate(faults, node_seconds / DAY / 1000),
            unavailability=rates.rounded(min(1, out / node_seconds)),
            planned_unavailability=rates.rounded(min(1, planned / node_seconds)),
            repairs=len(repairs),
            median_repair_hours=rates.rounded(median(repairs)) if repairs else None,
            mean_repair_hours=rates.rounded(fmean(repairs)) if repairs else None,
            still_out=still_out,
        )

    def unavailability_by_day(self, period: Period) -> dict[int, float]:
        """The days for which it is known."""
        out, whole = defaultdict[int, float](float), defaultdict[int, float](float)

        def spread(into: defaultdict[int, float], start: int, end: int, nodes: int) -> None:
            for day in range(start - start % DAY, end, DAY) if start < end else ():
                into[day] += nodes * (min(end, day + DAY) - max(start, day))

        for name in self.clusters:
            for watch in (watches := self._in(period, name)):
                spread(whole, watch.since, watch.until, watch.nodes)
            for known in _joined(watches):
                for outage, _ in self._outages[name]:
                    spread(out, max(outage.start, known.since), int(min(outage.end, known.until)), 1)
        return {day: rates.rounded(min(1, out[day] / seconds)) for day, seconds in whole.items()}

    def _in(self, period: Period, cluster: str) -> list[WatchedPeriod]:
        return [
            watch._replace(since=max(watch.since, period.since), until=min(watch.until, period.until))
            for watch in self._watches[cluster]
            if period.overlap(watch.since, watch.until)
        ]


def _joined(watches: Sequence[WatchedPeriod]) -> list[Period]:
    periods: list[Period] = []
    for watch in watches:
        since = periods.pop().since if periods and periods[-1].until == watch.since else watch.since
        periods.append(Period(since, watch.until))
    return periods


def measured_unavailability(
    database: Database, cluster: str | None = None, period: Period | None = None, settings: FleetSettings | None = None
) -> float | None:
    """The share of node time out of service: by default in the last 90 days, else in all that is stored."""
    now = int(time.time())
    for each in [period] if period else [Period(now - _RECENT, now), Period(0, now)]:
        if found := OutageHistory.stored(database, each.since, cluster, settings or FleetSettings()).during(each):
            return found.unavailability
    return None


def returns_to_service(
    database: Database, since: int = 0, cluster: str | None = None, nodes: Collection[str] | None = None
) -> dict[tuple[str, str], list[int]]:
    """By cluster and node, the times at which it came back from an outage, earliest first."""
    found = defaultdict(list)
    for outage in outages_in(NodeEventStore(database).since(since, cluster, nodes)):
        if outage.end < inf:
            found[outage.cluster, outage.node].append(int(outage.end))
    return dict(found)


# Slurm ends one event and begins another when a node's state or reason changes.
_SAME_OUTAGE_SECONDS = 2
_PLANNED_STATE = re.compile(r"MAINT|BOOT|[$@^]", re.IGNORECASE)


class Outage(NamedTuple):
    """An unbroken time out of service. `end` is infinite while it lasts."""

    cluster: str
    node: str
    start: int
    end: float
    events: list[NodeStateEvent]

    def faults(self, planned_reasons: re.Pattern[str]) -> list[tuple[int, float]]:
        """From when to when. A scheduler's events have a state, and are stages of one; other rows are one each."""
        unplanned = [each for each in self.events if not _is_planned(each.state, each.reason, planned_reasons)]
        if rows := [(each.started, _end(each)) for each in unplanned if each.imported and not each.state]:
            return rows
        return [(unplanned[0].started, self.end)] if unplanned else []


def outages_in(events: Iterable[NodeStateEvent]) -> Iterator[Outage]:
    for (cluster, node), own in groupby(sorted(events, key=lambda event: event[:4]), lambda event: event[:2]):
        stages: list[NodeStateEvent] = []
        end = -inf
        for event in own:
            if stages and event.started > end + _SAME_OUTAGE_SECONDS:
                yield Outage(cluster, node, stages[0].started, end, stages)
                stages = []
            stages.append(event)
            end = max(end, _end(event))
        yield Outage(cluster, node, stages[0].started, end, stages)


def without_overlaps(watches: Sequence[WatchedPeriod]) -> list[WatchedPeriod]:
    """Of one cluster. Where two cover a moment, a size that is known holds, and of those the scheduler's."""
    edges = sorted({edge for watch in watches for edge in (watch.since, watch.until)})
    ranked = sorted(watches, key=lambda watch: (watch.guessed, watch.imported))
    return [
        covering._replace(since=since, until=until)
        for since, until in pairwise(edges)
        if (covering := next((watch for watch in ranked if watch.since <= since < watch.until), None))
    ]


def _end(event: NodeStateEvent) -> float:
    return inf if event.ended is None else event.ended


@lru_cache(maxsize=4096)
def _is_planned(state: str, reason: str, planned_reasons: re.Pattern[str]) -> bool:
    return bool(planned_reasons.search(reason) or _PLANNED_STATE.search(state))
