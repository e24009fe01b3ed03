"""The collector `prometheus`: the series that changed during a job, and which of its nodes had metrics at all."""

import io
import json
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from urllib.parse import quote

from gpu_attribution.blueprint.collectors.clusters import Domains, Exclusion, SourceOrigin, exclusion_coverage
from gpu_attribution.blueprint.collectors.http import QueryRejected
from gpu_attribution.blueprint.collectors.prometheus.checks import check_server
from gpu_attribution.blueprint.collectors.prometheus.client import PrometheusClient
from gpu_attribution.blueprint.collectors.prometheus.queries import MetricQuery, load_queries
from gpu_attribution.blueprint.collectors.prometheus.search import ChangedSeries, MetricInventory, MetricSearch
from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.connectors import PARTIAL_ANSWER, Attempt, BackendError, CollectorTraits, Request
from gpu_attribution.blueprint.core.settings.backends import PrometheusSettings
from gpu_attribution.engine import Coverage, Observation
from gpu_attribution.engine.model.diagnosis import CoverageStatus
from gpu_attribution.engine.model.series import MetricSample, Series
from gpu_attribution.engine.text.wording import duration

_NAME = "prometheus"
# The collector makes up this series for each node that it searched, because a healthy node leaves no other.
NODE_SEARCHED = "attribution_node_searched"
# Limits on what one call may ask the server to scan.
_MAX_NODES_PER_CALL = 1024
_MAX_NODE_SECONDS_PER_CALL = 40_000 * 3600
# Limits on what one query may fetch, assuming one sample every 30 seconds.
MAX_CHANGED_SERIES = 500
MAX_SERIES_SECONDS = 500_000 * 30
_PARALLEL_CALLS = 4
# Within a steady rise, samples are kept at this interval, so that the rise can still be dated.
_RISE_STEP_SECONDS = 240


class PrometheusCollector:
    """Keeps nothing from one job to the next. Raises InputError if the site's queries cannot be read."""

    traits = CollectorTraits(reads=("metrics",))

    def __init__(self, settings: PrometheusSettings, domains: Domains = None) -> None:
        self._settings, self._domains = settings, domains
        self._queries = load_queries(settings.queries)

    def collect(self, request: Request) -> Iterator[Observation | Coverage]:
        nodes = request.workload.nodes
        if not nodes:
            yield Coverage(collector=_NAME, status="empty", error="the job's nodes are not known")
            return
        try:
            with closing(PrometheusClient(self._settings)) as client:
                found = MetricCollection(MetricSearch(client, self._settings, request), self._queries, self._domains)
                found.run(nodes)
        except BackendError as error:
            yield Coverage(collector=_NAME, status="error", missing_nodes=nodes, error=str(error))
            return
        for node, series in sorted(found.series.items()):
            yield _observation(quote(node, safe="", errors="replace"), series, node)
        if found.searched_nodes:
            mark = [MetricSample(request.start.timestamp(), 1)]
            searched = [Series({"__name__": NODE_SEARCHED, "node": node}, mark) for node in found.searched_nodes]
            yield _observation("nodes-searched", searched)

        missing = tuple(node for node in nodes if node not in found.searched_nodes)
        note = partial(Coverage, collector=_NAME, missing_nodes=missing)
        yield from (note(status=status, error=problem) for status, problem in sorted(found.problems))
        yield from exclusion_coverage(found.excluded.values(), _NAME)
        if found.problems or not missing:
            return
        if found.searched_nodes or found.excluded:
            yield note(status="partial")
        else:
            labels = ", ".join(self._settings.node_labels)
            yield note(status="empty", error=f"no series names the job's nodes in {labels}; run `attribution check`")

    def check(self, recent: Sequence[Attempt]) -> Iterable[Check]:
        return check_server(self._settings, self._queries, recent)


class MetricCollection:
    """Runs one job's search in a bounded number of calls, and keeps what was read when some of them fail."""

    def __init__(self, search: MetricSearch, queries: Sequence[MetricQuery], domains: Domains = None) -> None:
        self._search, self._queries, self._domains = search, queries, domains
        self.excluded: dict[SourceOrigin, Exclusion] = {}
        self.searched_nodes: set[str] = set()
        self.series: defaultdict[str, list[Series]] = defaultdict(list)
        self.problems: set[tuple[CoverageStatus, str]] = set()

    def run(self, nodes: Sequence[str]) -> None:
        seconds = max(map(self._search.seconds, self._queries))
        size = min(_MAX_NODES_PER_CALL, math.ceil(_MAX_NODE_SECONDS_PER_CALL / seconds))
        batches = [nodes[start : start + size] for start in range(0, len(nodes), size)]
        with ThreadPoolExecutor(_PARALLEL_CALLS, "prometheus") as pool:
            changed = [each for found in pool.map(self._scan, batches) for each in found]
            by_query = [[each for each in changed if each.query == query.id] for query in self._queries]
            for found in pool.map(self._fetch, self._queries, by_query):
                for node, series in found.items():
                    self.series[node] += series
        self._leave_out_other_clusters()
        self.problems.update(("partial", f"{PARTIAL_ANSWER}: {warning}") for warning in self._search.warnings)

    def _leave_out_other_clusters(self) -> None:
        origin_of = self._search.origins.of
        seen = self._search.seen | {origin_of(each.labels, node) for node, own in self.series.items() for each in own}
        self.excluded = self._search.find_excluded(seen, self._queries, self._domains)
        for node, every in list(self.series.items()):
            self.series[node] = [each for each in every if origin_of(each.labels, node) not in self.excluded]
            if not self.series[node]:
                del self.series[node]
        self.searched_nodes.update(self.series)
        self.searched_nodes &= {origin.node for origin in seen if origin not in self.excluded}

    def _scan(self, nodes: Sequence[str]) -> list[ChangedSeries]:
        try:
            inventory = self._search.take_inventory(nodes, self._queries)
            try:
                changed = self._search.find_changed(nodes, self._queries, inventory)
            except QueryRejected:
                changed = self._scan_one_by_one(nodes, inventory)
        except BackendError as error:
            self._record_error(error)
            return []
        self.searched_nodes.update(inventory.nodes)
        return changed

    def _scan_one_by_one(self, nodes: Sequence[str], inventory: MetricInventory) -> list[ChangedSeries]:
        """Runs the queries separately, so that one that is wrong or too costly does not fail the others."""
        changed = []
        for query in self._queries:
            try:
                changed += self._search.find_changed(nodes, [query], inventory)
            except BackendError as error:
                self._record_error(error, query)
        return changed

    def _fetch(self, query: MetricQuery, changed: list[ChangedSeries]) -> dict[str, list[Series]]:
        if not changed:
            return {}
        if len(changed) > MAX_CHANGED_SERIES:
            problem = f"query {query.id}: read {MAX_CHANGED_SERIES} of {len(changed):,} series that changed"
            self.problems.add(("partial", problem))
            changed = sorted(changed, key=lambda each: (-each.value, sorted(each.labels.items())))[:MAX_CHANGED_SERIES]
        seconds = min(self._search.seconds(query), MAX_SERIES_SECONDS / len(changed))
        if seconds < self._search.seconds(query):
            problem = f"query {query.id}: so many series changed that only the last {duration(seconds)} were read"
            self.problems.add(("empty", problem))
        try:
            found = self._search.samples(query, changed, seconds)
        except BackendError as error:
            self._record_error(error, query)
            return {}
        return {node: downsample(series, query.heartbeats) for node, series in found.items()}

    def _record_error(self, error: BackendError, query: MetricQuery | None = None) -> None:
        if isinstance(error, QueryRejected):
            self.problems.add(("partial", f"query {query.id}: {error}" if query else str(error)))
        else:
            self.problems.add(("error", str(error)))


def _observation(name: str, series: Iterable[Series], node: str | None = None) -> Observation:
    """Writes series in the format of the server's own answer, so that a saved answer is read in the same way."""
    result = [
        {"metric": dict(sorted(labels.items())), "values": [[time, repr(value)] for time, value in samples]}
        for labels, samples in sorted(series, key=lambda each: sorted(each.labels.items()))
    ]
    content = json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})
    stream = io.BytesIO(content.encode() + b"\n")
    return Observation(source=f"{_NAME}/{name}.json", stream=stream, kind="series", node=node, first_line=None)


def downsample(node_series: Sequence[Series], heartbeats: Collection[str]) -> list[Series]:
    """Drops the samples of one node's series that lie inside a flat stretch or a steady rise.

    Each series keeps its samples around the start of any other series, because they date that start.
    """
    starts = {series.samples[0].time for series in node_series}
    result = []
    for series in node_series:
        samples = series.samples
        times = [sample.time for sample in samples]
        marks = {bisect_left(times, start) for start in starts}
        kept = {0, len(samples) - 2, len(samples) - 1, *(mark - back for mark in marks for back in (0, 1))}
        if series.name not in heartbeats:
            kept.update(_around_changes(samples))
        result.append(Series(series.labels, [samples[index] for index in sorted(kept) if 0 <= index < len(samples)]))
    return result


def _around_changes(samples: Sequence[MetricSample]) -> Iterable[int]:
    last_kept = 0.0
    for index, sample in enumerate(samples):
        # Two samples on each side of a change are kept, which also shows the scrape interval.
        near = [each.value for each in samples[max(0, index - 2) : index + 3]]
        rising = len(near) == 5 and near[0] < near[1] < near[2] < near[3] < near[4]
        if min(near) != max(near) and not (rising and sample.time - last_kept < _RISE_STEP_SECONDS):
            last_kept = sample.time
            yield index
