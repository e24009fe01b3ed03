"""The collector: the series that moved during a job, and which of its nodes had metrics at all."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from urllib.parse import quote

from gpu_attribution.blueprint.collectors.clusters import Domains, exclusion_coverage
from gpu_attribution.blueprint.collectors.prometheus.checks import check_server
from gpu_attribution.blueprint.collectors.prometheus.client import PrometheusClient
from gpu_attribution.blueprint.collectors.prometheus.collection import MetricCollection
from gpu_attribution.blueprint.collectors.prometheus.queries import load_queries
from gpu_attribution.blueprint.collectors.prometheus.search import search_for
from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.connectors import Attempt, BackendError, Request
from gpu_attribution.blueprint.core.settings.backends import PrometheusSettings
from gpu_attribution.engine import Coverage, Observation
from gpu_attribution.engine.model.series import MetricSample, Series

NAME = "prometheus"
# A series of ours, one for each node that was searched, because a healthy node leaves no other.
NODE_SEARCHED = "attribution_node_searched"


class PrometheusCollector:
    """Keeps nothing from one job to the next. Raises InputError if the site's queries cannot be read."""

    def __init__(self, settings: PrometheusSettings, domains: Domains = None) -> None:
        self._domains = domains
        self._settings, self._queries = settings, load_queries(settings.queries)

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
