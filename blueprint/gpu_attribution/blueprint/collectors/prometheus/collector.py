"""The collector: the series that moved during a job, and which of its nodes had metrics at all."""

import io
import json
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Self
from urllib.parse import quote

from gpu_attribution.blueprint.collectors.clusters import Domains, Exclusion, SourceOrigin, exclusion_coverage
from gpu_attribution.blueprint.collectors.prometheus.checks import check_server
from gpu_attribution.blueprint.collectors.prometheus.client import PrometheusClient, QueryRejected
from gpu_attribution.blueprint.collectors.prometheus.queries import MetricQuery, load_queries
from gpu_attribution.blueprint.collectors.prometheus.search import (
    ChangedSeries,
    MetricInventory,
    MetricSearch,
    search_for,
)
from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import PARTIAL_ANSWER, Attempt, BackendError, CollectorTraits, Request
from gpu_attribution.blueprint.core.settings.backends import PrometheusSettings
from gpu_attribution.engine import Coverage, Observation
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.model.diagnosis import CoverageStatus
from gpu_attribution.engine.model.series import MetricSample, Series
from gpu_attribution.engine.text.wording import duration

NAME = "prometheus"
# A series of ours, one for each node that was searched, because a healthy node leaves no other.
NODE_SEARCHED = "attribution_node_searched"
# What one call may ask the server to scan.
MOST_NODES, MOST_NODE_SECONDS = 1024, 40_000 * 3600
# What one query may fetch. Samples are reckoned at one in 30 s.
MOST_MOVERS, MOST_SERIES_SECONDS = 500, 500_000 * 30
_CALLS_AT_ONCE = 4
# Inside a climb, samples are kept this close, so that what is left still dates it.
_CLIMB_STEP = 240


class MetricCollection:
    def __init__(self, search: MetricSearch, queries: Sequence[MetricQuery], domains: Domains = None) -> None:
        self._search, self._queries, self._domains = search, queries, domains
        self.refused: dict[SourceOrigin, Exclusion] = {}
        # The nodes whose metrics were searched.
        self.read: set[str] = set()
        self.series: defaultdict[str, list[Series]] = defaultdict(list)
        self.problems: set[tuple[CoverageStatus, str]] = set()

    def run(self, nodes: Sequence[str]) -> None:
        seconds = max(map(self._search.seconds, self._queries))
        size = min(MOST_NODES, math.ceil(MOST_NODE_SECONDS / seconds))
        batches = [nodes[start : start + size] for start in range(0, len(nodes), size)]
        with ThreadPoolExecutor(_CALLS_AT_ONCE, "prometheus") as pool:
            movers = [mover for found in pool.map(self._scan, batches) for mover in found]
            moved = [[mover for mover in movers if mover.query == query.id] for query in self._queries]
            for found in pool.map(self._fetch, self._queries, moved):
                for node, series in found.items():
                    self.series[node] += series
        self._leave_out_other_clusters()
        self.problems.update(("partial", f"{PARTIAL_ANSWER}: {warning}") for warning in self._search.warnings)

    def _leave_out_other_clusters(self) -> None:
        origin_of = self._search.origins.of
        seen = self._search.seen | {origin_of(each.labels, node) for node, own in self.series.items() for each in own}
        self.refused = self._search.refusals(seen, self._queries, self._domains)
        for node, every in list(self.series.items()):
            self.series[node] = [each for each in every if origin_of(each.labels, node) not in self.refused]
            if not self.series[node]:
                del self.series[node]
        self.read.update(self.series)
        self.read &= {origin.node for origin in seen if origin not in self.refused}

    def _scan(self, nodes: Sequence[str]) -> list[ChangedSeries]:
        try:
            census = self._search.census(nodes, self._queries)
            try:
                movers = self._search.movers(nodes, self._queries, census)
            except QueryRejected:
                movers = self._scan_one_by_one(nodes, census)
        except BackendError as error:
            self._note(error)
            return []
        self.read.update(census.nodes)
        return movers

    def _scan_one_by_one(self, nodes: Sequence[str], census: MetricInventory) -> list[ChangedSeries]:
        """One query that is wrong or too costly must not take the others with it."""
        movers = []
        for query in self._queries:
            try:
                movers += self._search.movers(nodes, [query], census)
            except BackendError as error:
                self._note(error, query)
        return movers

    def _fetch(self, query: MetricQuery, movers: list[ChangedSeries]) -> dict[str, list[Series]]:
        if not movers:
            return {}
        if len(movers) > MOST_MOVERS:
            self.problems.add(("partial", f"query {query.id}: read {MOST_MOVERS} of {len(movers):,} series that moved"))
            movers = sorted(movers, key=lambda mover: (-mover.value, sorted(mover.labels.items())))[:MOST_MOVERS]
        seconds = min(self._search.seconds(query), MOST_SERIES_SECONDS / len(movers))
        if seconds < self._search.seconds(query):
            self.problems.add(("empty", f"query {query.id}: so much moved that its last {duration(seconds)} were read"))
        try:
            found = self._search.samples(query, movers, seconds)
        except BackendError as error:
            self._note(error, query)
            return {}
        return {node: downsample(series, query.heartbeats) for node, series in found.items()}

    def _note(self, error: BackendError, query: MetricQuery | None = None) -> None:
        if isinstance(error, QueryRejected):
            self.problems.add(("partial", f"query {query.id}: {error}" if query else str(error)))
        else:
            self.problems.add(("error", str(error)))


class PrometheusCollector:
    """Keeps nothing from one job to the next. Raises InputError if the site's queries cannot be read."""

    traits = CollectorTraits(reads=("metrics",))

    def __init__(self, settings: PrometheusSettings, domains: Domains = None) -> None:
        self._settings, self._domains = settings, domains
        self._queries = load_queries(settings.queries)

    @classmethod
    def from_config(cls, config: Config, ruleset: Ruleset) -> Self:
        assert config.prometheus
        return cls(config.prometheus, config.node_domains)

    def collect(self, request: Request) -> Iterator[Observation | Coverage]:
        nodes = request.workload.nodes
        if not nodes:
            yield Coverage(collector=NAME, status="empty", error="the job's nodes are not known")
            return
        try:
            with closing(PrometheusClient(self._settings)) as client:
                found = MetricCollection(search_for(client, self._settings, request), self._queries, self._domains)
                found.run(nodes)
        except BackendError as error:
            yield Coverage(collector=NAME, status="error", missing_nodes=nodes, error=str(error))
            return
        for node, series in sorted(found.series.items()):
            yield _observation(quote(node, safe="", errors="replace"), series, node)
        if found.read:
            mark = [MetricSample(request.start.timestamp(), 1)]
            searched = [Series({"__name__": NODE_SEARCHED, "node": node}, mark) for node in found.read]
            yield _observation("nodes-searched", searched)
        yield from self._notes(found, tuple(node for node in nodes if node not in found.read))

    def check(self, recent: Sequence[Attempt]) -> Iterable[Check]:
        return check_server(self._settings, self._queries, recent)

    def _notes(self, found: MetricCollection, missing: tuple[str, ...]) -> Iterator[Coverage]:
        for status, problem in sorted(found.problems):
            yield Coverage(collector=NAME, status=status, missing_nodes=missing, error=problem)
        yield from exclusion_coverage(found.refused.values(), NAME)
        if missing and not found.problems:
            labels = ", ".join(self._settings.node_labels)
            why = (
                None
                if found.read or found.refused
                else f"no series names the job's nodes in {labels}; run `attribution check`"
            )
            yield Coverage(collector=NAME, status="empty" if why else "partial", missing_nodes=missing, error=why)


def _observation(name: str, series: Iterable[Series], node: str | None = None) -> Observation:
    """In the form of the server's own answer, so that a saved copy reads the same."""
    result = [
        {"metric": dict(sorted(labels.items())), "values": [[time, repr(value)] for time, value in samples]}
        for labels, samples in sorted(series, key=lambda each: sorted(each.labels.items()))
    ]
    content = json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})
    stream = io.BytesIO(content.encode() + b"\n")
    return Observation(source=f"{NAME}/{name}.json", stream=stream, kind="series", node=node, first_line=None)


def downsample(node_series: Sequence[Series], heartbeats: Collection[str]) -> list[Series]:
    """The series of one node. Each keeps its samples around the start of any other, because they date that start."""
    starts = {series.samples[0].time for series in node_series}
    thinned = []
    for series in node_series:
        samples = series.samples
        times = [sample.time for sample in samples]
        marks = {bisect_left(times, start) for start in starts}
        kept = {0, len(samples) - 2, len(samples) - 1, *(mark - back for mark in marks for back in (0, 1))}
        if series.name not in heartbeats:
            kept.update(_around_changes(samples))
        thinned.append(Series(series.labels, [samples[index] for index in sorted(kept) if 0 <= index < len(samples)]))
    return thinned


def _around_changes(samples: Sequence[MetricSample]) -> Iterable[int]:
    last_kept = 0.0
    for index, sample in enumerate(samples):
        # Two samples before a change give the scrape interval.
        near = [each.value for each in samples[max(0, index - 2) : index + 3]]
        climbing = len(near) == 5 and near[0] < near[1] < near[2] < near[3] < near[4]
        if min(near) != max(near) and not (climbing and sample.time - last_kept < _CLIMB_STEP):
            last_kept = sample.time
            yield index
