"""One job's search, in three steps: which nodes have metrics, which series changed, and the samples of those."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from string import Template
from typing import Any, NamedTuple

from gpu_attribution.blueprint.collectors import clusters
from gpu_attribution.blueprint.collectors.clusters import Domains, Exclusion, SourceOrigin
from gpu_attribution.blueprint.collectors.prometheus import promql
from gpu_attribution.blueprint.collectors.prometheus.client import PrometheusClient
from gpu_attribution.blueprint.collectors.prometheus.queries import MetricQuery
from gpu_attribution.blueprint.core.connectors import BackendError, Request
from gpu_attribution.blueprint.core.settings.backends import PrometheusSettings
from gpu_attribution.engine.model.hosts import Hosts, short_name
from gpu_attribution.engine.model.series import Series, node_from_labels, to_series

# How long before the job a series' normal value is read.
_BASELINE_SECONDS = 900
# Labels that are added to results, to tell which part of a combined query each came from.
_QUERY_KEY, METRIC_KEY, _LABEL_KEY = "attribution_query", "attribution_metric", "attribution_label"
# The inventory only asks which nodes have metrics, so for a large job its last hour is enough.
_MAX_INVENTORY_NODE_SECONDS = 2000 * 3600
_MIN_INVENTORY_SECONDS = 3600
CLUSTER_SETTING = "`cluster_label` or `matchers` under [prometheus]"


class MetricInventory(NamedTuple):
    nodes: set[str]
    # For each metric that was seen, the labels that named the node.
    labels: dict[str, set[str]]


class ChangedSeries(NamedTuple):
    query: str
    metric: str
    node_label: str
    labels: Mapping[str, str]
    value: float


class SeriesOrigins:
    """Works out which cluster a series comes from."""

    def __init__(self, settings: PrometheusSettings) -> None:
        self._node_labels = settings.node_labels
        labels = clusters.labels_to_compare({settings.cluster_label, *settings.matchers}, settings.cluster_label)
        self._cluster_is_chosen = labels is None
        # The labels that a query must keep.
        self.labels = labels or ()

    def of(self, labels: Mapping[str, str], node: str) -> SourceOrigin:
        """Exporters spell a host differently, so series are grouped by the labels in which they name it."""
        name = short_name(node).lower()
        hosts = {label: labels.get(label, "") for label in self._node_labels}
        naming = [label for label, host in hosts.items() if short_name(host.partition(":")[0]).lower() == name]
        domains = (clusters.domain_of(hosts[label]) for label in naming)
        domain = "" if self._cluster_is_chosen else next(filter(None, domains), "")
        return SourceOrigin(",".join(naming), node, domain, clusters.labels_of(labels.get, self.labels))


class MetricSearch:
    """The queries of the three steps. They may run in parallel threads."""

    def __init__(self, client: PrometheusClient, settings: PrometheusSettings, request: Request) -> None:
        """Raises BackendError if the job's nodes cannot be told from another cluster's."""
        required, label = dict(settings.matchers), settings.cluster_label
        if label and label not in required:
            if not request.workload.cluster:
                problem = "the job's cluster is not known, so `cluster_label` cannot select it"
                raise BackendError(f"{problem}; set matchers.{label}")
            required[label] = request.workload.cluster
        self._client, self._request, self._matchers = client, request, promql.equal_to(required)
        self._node_labels, self.origins = settings.node_labels, SeriesOrigins(settings)
        # The origins of all the series that an inventory has counted.
        self.seen: set[SourceOrigin] = set()
        self._hosts = Hosts(request.workload.nodes)
        self._start, self._end = request.start.timestamp(), request.end.timestamp()
        self.warnings: set[str] = set()

    def seconds(self, query: MetricQuery) -> float:
        """The length of a query's range: from the baseline to as far past the window as it looks."""
        return _BASELINE_SECONDS + self._end - self._start + query.after

    def node_of(self, labels: Mapping[str, str]) -> str | None:
        name = node_from_labels(labels, self._node_labels, self._hosts)
        return self._hosts.allocated(name) if name else None

    def take_inventory(self, nodes: Sequence[str], queries: Iterable[MetricQuery]) -> MetricInventory:
        """Finds, in one query, which of the nodes have series, and which labels name the node in each metric."""
        names = promql.one_of("__name__", (name for query in queries for name in query.names))
        longest = max(_MIN_INVENTORY_SECONDS, _MAX_INVENTORY_NODE_SECONDS / len(self._request.workload.nodes))
        seconds, pattern = min(self._end - self._start + _BASELINE_SECONDS, longest), promql.any_node(nodes)
        parts = []
        for index, label in enumerate(self._node_labels):
            not_earlier = (f"{earlier}!~{pattern}" for earlier in self._node_labels[:index])
            samples = promql.selector((names, *self._matchers, f"{label}=~{pattern}", *not_earlier), seconds)
            series = f'label_replace(last_over_time({samples}), "{METRIC_KEY}", "$1", "__name__", "(.+)")'
            parts.append(f"count by ({','.join((*self._node_labels, *self.origins.labels))}) ({series})")
            parts.append(promql.labelled(f"count by ({METRIC_KEY}) ({series})", {_LABEL_KEY: label}))
        found = MetricInventory(set(), {})
        for labels in (entry["metric"] for entry in self._query(" or ".join(parts), self._end)):
            if METRIC_KEY in labels and labels.get(_LABEL_KEY) in self._node_labels:
                found.labels.setdefault(labels[METRIC_KEY], set()).add(labels[_LABEL_KEY])
            elif node := self.node_of(labels):
                found.nodes.add(node)
                self.seen.add(self.origins.of(labels, node))
        return found

    def find_excluded(
        self, seen: set[SourceOrigin], queries: Iterable[MetricQuery], domains: Domains
    ) -> dict[SourceOrigin, Exclusion]:
        """The origins not to read. The server is also asked for other clusters, since all the series may be theirs."""
        workload, others = self._request.workload, set[SourceOrigin]()
        unsure = [each for each in seen if not clusters.is_known_as_own(each, workload, domains)]
        if labels := [label for label in clusters.CLUSTER_LABELS if any(each.get(label) for each in unsure)]:
            names = promql.one_of("__name__", (query.metrics[0] for query in queries))
            every = f"count by ({','.join(labels)}) ({{{','.join((names, *self._matchers))}}})"
            found = (clusters.labels_of(entry["metric"].get, labels) for entry in self._query(every, self._end))
            others = {SourceOrigin("", "", "", each) for each in found if each}
        excluded = clusters.find_exclusions(seen | others, workload, domains, CLUSTER_SETTING)
        return {origin: exclusion for origin, exclusion in excluded.items() if origin in seen}

    def find_changed(
        self, nodes: Sequence[str], queries: Sequence[MetricQuery], inventory: MetricInventory
    ) -> list[ChangedSeries]:
        """Runs each query's `moved` expression, for every metric and node label, as one combined query."""
        furthest = max(query.after for query in queries)
        pattern, parts = promql.any_node(nodes), []
        for query in queries:
            node_labels = sorted({label for name in query.names for label in inventory.labels.get(name, ())})
            for metric, label in product(query.metrics, node_labels):
                matchers = (f'__name__="{metric}"', *self._matchers, f"{label}=~{pattern}")
                expression = Template(query.moved).substitute(
                    window=promql.selector(matchers, self.seconds(query), furthest - query.after),
                    before=promql.selector(matchers, _BASELINE_SECONDS, self._end + furthest - self._start),
                    by=",".join(dict.fromkeys((label, *query.by, *self.origins.labels))),
                )
                parts.append(promql.labelled(expression, {_QUERY_KEY: query.id, METRIC_KEY: metric, _LABEL_KEY: label}))
        return list(map(_parse_changed, self._query(" or ".join(parts), self._end + furthest))) if parts else []

    def samples(self, query: MetricQuery, changed: Sequence[ChangedSeries], seconds: float) -> dict[str, list[Series]]:
        """The samples by node. An instant range query gives their true times, while query_range resamples."""
        found: defaultdict[str, list[Series]] = defaultdict(list)
        for label in sorted({change.node_label for change in changed}):
            own = [change for change in changed if change.node_label == label]
            # A series that seems to appear may only have been renamed, and its old name then holds the baseline.
            matchers = [promql.one_of("__name__", query.names if query.heartbeats else (each.metric for each in own))]
            for name in (label, *query.by):
                matchers.append(promql.one_of(name, (change.labels.get(name, "") for change in own)))
            for entry in self._query(promql.selector((*matchers, *self._matchers), seconds), self._end + query.after):
                try:
                    series = to_series(entry)
                except ValueError as error:
                    raise BackendError(f"a series in the answer is not readable: {error}") from error
                if series.samples and (node := self.node_of(series.labels)):
                    found[node].append(series)
        return found

    def _query(self, expression: str, at: float) -> list[dict[str, Any]]:
        answer = self._request.retry(lambda: self._client.query(expression, at, self._request.seconds_left))
        self.warnings.update(answer.warnings)
        return answer.result


def _parse_changed(entry: Mapping[str, Any]) -> ChangedSeries:
    labels = entry["metric"]
    try:
        value = float(entry["value"][1])
        added = labels[_QUERY_KEY], labels[METRIC_KEY], labels[_LABEL_KEY]
    except (LookupError, TypeError, ValueError) as error:
        raise BackendError("the answer is not to the query that was asked") from error
    # DCGM reports "no data" as a huge number. Such a change is ranked last, so that it is the first to be left out.
    return ChangedSeries(*added, labels, value if math.isfinite(value) and value < 1e18 else 0)
