"""One job's search, in three steps: which nodes have metrics, which series moved, and the samples of those."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from string import Template
from typing import Any, NamedTuple

from gpu_attribution.blueprint.collectors import clusters
from gpu_attribution.blueprint.collectors.clusters import (
    CLUSTER_LABELS,
    Domains,
    Exclusion,
    SourceOrigin,
    find_exclusions,
    is_marked_as_own,
    labels_of,
)
from gpu_attribution.blueprint.collectors.prometheus import promql
from gpu_attribution.blueprint.collectors.prometheus.client import PrometheusClient
from gpu_attribution.blueprint.collectors.prometheus.queries import MetricQuery
from gpu_attribution.blueprint.core.connectors import BackendError, Request
from gpu_attribution.blueprint.core.settings.backends import PrometheusSettings
from gpu_attribution.engine.model.hosts import Hosts, short_name
from gpu_attribution.engine.model.series import Series, node_from_labels, to_series

BASELINE = 900
QUERY_TAG, METRIC_TAG, LABEL_TAG = "attribution_query", "attribution_metric", "attribution_label"

# The census only asks who is there, so for a large job its last hour serves.
_CENSUS_NODE_SECONDS, _SHORTEST_CENSUS = 2000 * 3600, 3600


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


class MetricSearch:
    """Its steps may run side by side."""

    def __init__(
        self, client: PrometheusClient, request: Request, settings: PrometheusSettings, matchers: Sequence[str]
    ) -> None:
        self._client, self._request, self._matchers = client, request, matchers
        self._node_labels, self.origins = settings.node_labels, SeriesOrigins(settings)
        # Of every series that a census has counted.
        self.seen: set[SourceOrigin] = set()
        self._hosts = Hosts(request.workload.nodes)
        self._start, self._end = request.start.timestamp(), request.end.timestamp()
        self.warnings: set[str] = set()

    def seconds(self, query: MetricQuery) -> float:
        """From the baseline to as far past the window as the query looks."""
        return BASELINE + self._end - self._start + query.after

    def node_of(self, labels: Mapping[str, str]) -> str | None:
        name = node_from_labels(labels, self._node_labels, self._hosts)
        return self._hosts.allocated(name) if name else None

    def census(self, nodes: Sequence[str], queries: Iterable[MetricQuery]) -> MetricInventory:
        names = promql.one_of("__name__", (name for query in queries for name in query.names))
        longest = max(_SHORTEST_CENSUS, _CENSUS_NODE_SECONDS / len(self._request.workload.nodes))
        seconds, pattern = min(self._end - self._start + BASELINE, longest), promql.any_node(nodes)
        parts = []
        for index, label in enumerate(self._node_labels):
            not_earlier = (f"{earlier}!~{pattern}" for earlier in self._node_labels[:index])
            samples = promql.selector((names, *self._matchers, f"{label}=~{pattern}", *not_earlier), seconds)
            series = f'label_replace(last_over_time({samples}), "{METRIC_TAG}", "$1", "__name__", "(.+)")'
            parts.append(f"count by ({','.join((*self._node_labels, *self.origins.labels))}) ({series})")
            parts.append(promql.tagged(f"count by ({METRIC_TAG}) ({series})", {LABEL_TAG: label}))
        found = MetricInventory(set(), {})
        for labels in (entry["metric"] for entry in self._ask(" or ".join(parts), self._end)):
            if METRIC_TAG in labels and labels.get(LABEL_TAG) in self._node_labels:
                found.labels.setdefault(labels[METRIC_TAG], set()).add(labels[LABEL_TAG])
            elif node := self.node_of(labels):
                found.nodes.add(node)
                self.seen.add(self.origins.of(labels, node))
        return found

    def refusals(
        self, seen: set[SourceOrigin], queries: Iterable[MetricQuery], domains: Domains
    ) -> dict[SourceOrigin, Exclusion]:
        """Those that must not be read. If this cluster's nodes have no series, the job's may all be the other's."""
        workload, witnesses = self._request.workload, set[SourceOrigin]()
        unsure = [each for each in seen if not (is_marked_as_own(each, workload) or each.domain in (domains or ()))]
        if labels := [label for label in CLUSTER_LABELS if any(each.get(label) for each in unsure)]:
            names = promql.one_of("__name__", (query.metrics[0] for query in queries))
            every = f"count by ({','.join(labels)}) ({{{','.join((names, *self._matchers))}}})"
            found = (labels_of(entry["metric"].get, labels) for entry in self._ask(every, self._end))
            witnesses = {SourceOrigin("", "", "", each) for each in found if each}
        refused = find_exclusions(seen | witnesses, workload, domains, CLUSTER_SETTING)
        return {origin: refusal for origin, refusal in refused.items() if origin in seen}

    def movers(
        self, nodes: Sequence[str], queries: Sequence[MetricQuery], census: MetricInventory
    ) -> list[ChangedSeries]:
        furthest = max(query.after for query in queries)
        pattern, parts = promql.any_node(nodes), []
        for query in queries:
            node_labels = sorted({label for name in query.names for label in census.labels.get(name, ())})
            for metric, label in ((metric, label) for metric in query.metrics for label in node_labels):
                matchers = (f'__name__="{metric}"', *self._matchers, f"{label}=~{pattern}")
                expression = Template(query.moved).substitute(
                    window=promql.selector(matchers, self.seconds(query), furthest - query.after),
                    before=promql.selector(matchers, BASELINE, self._end + furthest - self._start),
                    by=",".join(dict.fromkeys((label, *query.by, *self.origins.labels))),
                )
                parts.append(promql.tagged(expression, {QUERY_TAG: query.id, METRIC_TAG: metric, LABEL_TAG: label}))
        return list(map(_as_mover, self._ask(" or ".join(parts), self._end + furthest))) if parts else []

    def samples(self, query: MetricQuery, movers: Sequence[ChangedSeries], seconds: float) -> dict[str, list[Series]]:
        """By node. An instant query for a range gives the true times, where query_range would make them up."""
        found: defaultdict[str, list[Series]] = defaultdict(list)
        for label in sorted({mover.node_label for mover in movers}):
            own = [mover for mover in movers if mover.node_label == label]
            # A series that seems to appear may only have been renamed, and its old name then holds the baseline.
            matchers = [promql.one_of("__name__", query.names if query.heartbeats else (each.metric for each in own))]
            matchers += [
                promql.one_of(each, (mover.labels.get(each, "") for mover in own)) for each in (label, *query.by)
            ]
            for entry in self._ask(promql.selector((*matchers, *self._matchers), seconds), self._end + query.after):
                try:
                    series = to_series(entry)
                except ValueError as error:
                    raise BackendError(f"a series in the answer is not readable: {error}") from error
                if series.samples and (node := self.node_of(series.labels)):
                    found[node].append(series)
        return found

    def _ask(self, expression: str, at: float) -> list[dict[str, Any]]:
        answer = self._request.retry(lambda: self._client.query(expression, at, self._request.seconds_left))
        self.warnings.update(answer.warnings)
        return answer.result


def _as_mover(entry: Mapping[str, Any]) -> ChangedSeries:
    labels = entry["metric"]
    try:
        value = float(entry["value"][1])
        tags = labels[QUERY_TAG], labels[METRIC_TAG], labels[LABEL_TAG]
    except (LookupError, TypeError, ValueError) as error:
        raise BackendError("the answer is not to the query that was asked") from error
    # A move as large as a blank reading is one, and is the first to be left out.
    return ChangedSeries(*tags, labels, value if math.isfinite(value) and value < 1e18 else 0)


def search_for(client: PrometheusClient, settings: PrometheusSettings, request: Request) -> MetricSearch:
    """Raises BackendError if the job's nodes could not be told from another cluster's."""
    wanted, label = dict(settings.matchers), settings.cluster_label
    if label and label not in wanted:
        if not request.workload.cluster:
            raise BackendError(
                f"the job's cluster is not known, so `cluster_label` cannot select it; set matchers.{label}"
            )
        wanted[label] = request.workload.cluster
    return MetricSearch(client, request, settings, promql.equal_to(wanted))


CLUSTER_SETTING = "`cluster_label` or `matchers` under [prometheus]"


class SeriesOrigins:
    def __init__(self, settings: PrometheusSettings) -> None:
        self._node_labels = settings.node_labels
        # An operator who names such a label has chosen the cluster already.
        self._chosen = bool(settings.cluster_label or settings.matchers.keys() & set(clusters.CLUSTER_LABELS))
        # The labels that a query must keep.
        self.labels = (
            () if self._chosen else tuple(e for e in clusters.DISTINGUISHING_LABELS if e not in settings.matchers)
        )

    def of(self, labels: Mapping[str, str], node: str) -> SourceOrigin:
        """Exporters spell a host differently, so only series that name it in the same labels are compared."""
        name = short_name(node).lower()
        naming = [e for e in self._node_labels if short_name(labels.get(e, "").partition(":")[0]).lower() == name]
        domain = "" if self._chosen else next(filter(None, (clusters.domain_of(labels[e]) for e in naming)), "")
        return SourceOrigin(",".join(naming), node, domain, clusters.labels_of(labels.get, self.labels))
