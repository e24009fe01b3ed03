"""Runs one job's search in a bounded number of calls, and keeps whatever was read when some of them fail."""

import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from gpu_attribution.blueprint.collectors.clusters import Domains, Exclusion, SourceOrigin
from gpu_attribution.blueprint.collectors.prometheus.client import QueryRejected
from gpu_attribution.blueprint.collectors.prometheus.queries import MetricQuery
from gpu_attribution.blueprint.collectors.prometheus.search import ChangedSeries, MetricInventory, MetricSearch
from gpu_attribution.blueprint.collectors.prometheus.thinning import downsample
from gpu_attribution.blueprint.core.connectors import PARTIAL_ANSWER, BackendError
from gpu_attribution.engine.model.diagnosis import CoverageStatus
from gpu_attribution.engine.model.series import Series
from gpu_attribution.engine.text.wording import duration

# What one call may ask the server to scan.
MOST_NODES, MOST_NODE_SECONDS = 1024, 40_000 * 3600
# What one query may fetch. Samples are reckoned at one in 30 s.
MOST_MOVERS, MOST_SERIES_SECONDS = 500, 500_000 * 30

_CALLS_AT_ONCE = 4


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
