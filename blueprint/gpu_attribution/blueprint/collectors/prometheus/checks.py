"""What `attribution check` says of the server: whether it answers, what it lacks, and whether its labels fit."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from operator import attrgetter

from gpu_attribution.blueprint.collectors.http import QueryRejected
from gpu_attribution.blueprint.collectors.prometheus import promql
from gpu_attribution.blueprint.collectors.prometheus.client import PrometheusClient
from gpu_attribution.blueprint.collectors.prometheus.queries import MetricQuery
from gpu_attribution.blueprint.collectors.prometheus.search import MetricInventory, MetricSearch
from gpu_attribution.blueprint.core.backend import Check, standalone_request
from gpu_attribution.blueprint.core.connectors import Attempt, BackendError
from gpu_attribution.blueprint.core.settings.backends import PrometheusSettings
from gpu_attribution.engine import Workload
from gpu_attribution.engine.text.wording import listed, plural

_RECENT_SECONDS = 86400
_MAX_JOBS = 3
_MAX_NODES_PER_JOB = 64


def check_server(
    settings: PrometheusSettings, queries: Sequence[MetricQuery], recent: Sequence[Attempt]
) -> Iterator[Check]:
    settings = settings.model_copy(update={"retries": 0})
    try:
        with closing(PrometheusClient(settings)) as client:
            answer = client.query("vector(1)", time.time(), lambda: settings.timeout)
            yield Check("prometheus", "ok", f"{settings.url} answers queries")
            yield from (Check("prometheus", "warning", f"the server warns: {text}") for text in answer.warnings)
            if settings.queries:
                yield from _check_syntax(client, settings, queries)
            present = set(client.label_values("__name__", _any_series(settings, queries), _RECENT_SECONDS))
            served = [query for query in queries if not present.isdisjoint(query.names)]
            yield from _check_metrics(queries, served)
            if served:
                yield from _check_nodes(client, settings, served, recent)
    except BackendError as error:
        yield Check("prometheus", "failed", str(error), "check the [prometheus] table, and that the server is up")


def _check_syntax(
    client: PrometheusClient, settings: PrometheusSettings, queries: Sequence[MetricQuery]
) -> Iterator[Check]:
    """Only the server can parse PromQL, so each query runs once, for a node that does not exist."""
    workload = Workload(cluster="none", nodes=("no-such-node",))
    search = MetricSearch(client, settings, standalone_request(settings, workload))
    for query in queries:
        inventory = MetricInventory(set(), {query.metrics[0]: {settings.node_labels[0]}})
        try:
            search.find_changed(workload.nodes, [query], inventory)
        except QueryRejected as error:
            yield Check(f"prometheus query {query.id}", "failed", str(error), f"correct `moved` in {settings.queries}")


def _check_metrics(queries: Sequence[MetricQuery], served: Sequence[MetricQuery]) -> Iterator[Check]:
    if not served:
        fix = "scrape dcgm-exporter and node_exporter, and check `tenant` and `matchers`"
        yield Check("prometheus metrics", "warning", "none of the metrics was seen in the last day", fix)
        return
    yield Check("prometheus metrics", "ok", f"{len(served)} of {len(queries)} queries have data")
    for query in (query for query in queries if query not in served):
        summary = f"no series of {listed(query.metrics, 2)} in the last day"
        yield Check(f"prometheus query {query.id}", "warning", summary, query.enable)


def _check_nodes(
    client: PrometheusClient, settings: PrometheusSettings, queries: Sequence[MetricQuery], recent: Sequence[Attempt]
) -> Iterator[Check]:
    subject = "prometheus nodes"
    ran = [attempt.workload for attempt in recent if attempt.workload.start and attempt.workload.nodes]
    if not ran:
        yield Check(subject, "warning", "no recent job to compare the node labels with", "check again after a job")
        return
    asked: set[str] = set()
    found: set[str] = set()
    found_metrics: set[str] = set()
    for job in sorted(ran, key=attrgetter("start"))[-_MAX_JOBS:]:
        workload = replace(job, nodes=job.nodes[:_MAX_NODES_PER_JOB])
        search = MetricSearch(client, settings, standalone_request(settings, workload))
        inventory = search.take_inventory(workload.nodes, queries)
        asked.update(workload.nodes)
        found |= inventory.nodes
        found_metrics.update(inventory.labels)
    missing = sorted(asked - found)
    # Each query is checked too, since one exporter's labels may name the node while another's hold only an address.
    unmatched = [query for query in queries if found_metrics.isdisjoint(query.names)]
    fix = "set `node_labels` to the labels that hold the scheduler's node names; check `cluster_label` and `matchers`"
    if missing:
        summary = f"no series names {listed(missing)}{_example_labels(client, settings, queries)}"
        yield Check(subject, "warning" if found else "failed", summary, fix)
    elif unmatched:
        names = listed([query.id for query in unmatched])
        summary = f"the series of {names} name no node of recent jobs{_example_labels(client, settings, unmatched)}"
        yield Check(subject, "warning", summary, fix)
    else:
        yield Check(subject, "ok", f"series name all {plural(len(asked), 'node')} of recent jobs")


def _example_labels(client: PrometheusClient, settings: PrometheusSettings, queries: Sequence[MetricQuery]) -> str:
    selector = _any_series(settings, queries)
    values = {label: client.label_values(label, selector, _RECENT_SECONDS) for label in settings.node_labels}
    pairs = [f"{label}={promql.literal(each[0])}" for label, each in values.items() if each]
    return f"; the labels look like {', '.join(pairs)}" if pairs else ""


def _any_series(settings: PrometheusSettings, queries: Sequence[MetricQuery]) -> str:
    names = promql.one_of("__name__", (name for query in queries for name in query.names))
    return f"{{{','.join((names, *promql.equal_to(settings.matchers)))}}}"
