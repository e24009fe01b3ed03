"""The service's Prometheus metrics. Most are read from the store, so they cover sweeps and workers too."""

import time
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import PROCESS_COLLECTOR, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from gpu_attribution.blueprint.core.errors import StoreError
from gpu_attribution.blueprint.runtime.request_runner import RequestRunner
from gpu_attribution.blueprint.runtime.service import Service
from gpu_attribution.blueprint.schedulers.routing import cursor_name
from gpu_attribution.blueprint.store.alerts import Deliveries
from gpu_attribution.blueprint.store.outbox import undelivered
from gpu_attribution.blueprint.store.sweeps import Sweeps
from gpu_attribution.blueprint.store.totals import BUCKETS, COLLECTOR_ERRORS, DURATIONS, SECONDS, VERDICTS, read_counts


class ServiceMetrics(Collector):
    """The counts of verdicts are optional, because they would tell an unknown caller about the site's jobs."""

    def __init__(self, service: Service, runner: RequestRunner, *, with_verdicts: bool) -> None:
        self._service, self._workers_client, self._with_verdicts = service, runner.workers, with_verdicts

    def collect(self) -> Iterator[Metric]:
        yield from PROCESS_COLLECTOR.collect()
        try:
            found = [*self._diagnoses(), *self._backlog(), *self._workers(), *self._alerts()]
        except StoreError:
            found = []
        yield GaugeMetricFamily("attribution_store_up", "Whether the database answers.", int(bool(found)))
        yield from found

    def _diagnoses(self) -> Iterator[Metric]:
        counts = read_counts(self._service.database)
        verdicts = CounterMetricFamily("attribution_diagnoses", "Diagnoses stored.", labels=["sub_domain", "cause"])
        for label, count in counts[VERDICTS].items():
            verdicts.add_metric(label.split(" ", 1), count)
        if self._with_verdicts:
            yield verdicts
        errors = CounterMetricFamily(
            "attribution_collector_errors", "Diagnoses in which a collector failed.", labels=["collector"]
        )
        for name, count in (dict.fromkeys(self._service.pipeline.collectors, 0.0) | counts[COLLECTOR_ERRORS]).items():
            errors.add_metric([name], count)
        yield errors
        cumulative = accumulate(counts[DURATIONS].get(bucket, 0) for bucket in BUCKETS)
        yield HistogramMetricFamily(
            "attribution_diagnosis_seconds",
            "Time to collect and diagnose; a swept success is not counted.",
            list(zip(BUCKETS, cumulative, strict=True)),
            counts[SECONDS].get("", 0),
        )

    def _backlog(self) -> Iterator[Metric]:
        database = self._service.database
        backlog = GaugeMetricFamily("attribution_output_backlog", "Diagnoses yet to be sent.", labels=["output"])
        for name, count in (dict.fromkeys(self._service.outputs, 0) | undelivered(database)).items():
            backlog.add_metric([name], count)
        yield backlog
        sweeps = Sweeps(database)
        waiting, parked = sweeps.backlog()
        yield GaugeMetricFamily("attribution_retries_waiting", "Attempts that a sweep will try again.", waiting)
        yield GaugeMetricFamily("attribution_parked_jobs", "Attempts that failed every try.", parked)
        lag = GaugeMetricFamily("attribution_sweep_lag_seconds", "How far the sweep is behind.", labels=["scheduler"])
        for name in self._service.pipeline.scheduler.swept:
            if cursor := sweeps.cursor(cursor_name(self._service.config, name)):
                lag.add_metric([name], max(0, time.time() - cursor.swept_until))
        yield lag

    def _alerts(self) -> Iterator[Metric]:
        if not self._service.config.alerts.webhooks:
            return
        label = ["webhook"]
        stored = GaugeMetricFamily("attribution_alerts", "Alerts in the store.", labels=[*label, "state"])
        sent = CounterMetricFamily("attribution_alert_deliveries", "Alerts that a receiver took.", labels=label)
        failures = CounterMetricFamily("attribution_alert_failures", "Tries that failed.", labels=label)
        lag = GaugeMetricFamily("attribution_alert_lag_seconds", "How long the oldest has waited.", labels=label)
        for name in self._service.config.alerts.webhooks:
            status = Deliveries(self._service.database).status(name)
            for state, count in status.states.items():
                stored.add_metric([name, state], count)
            sent.add_metric([name], status.sent)
            failures.add_metric([name], status.failures)
            lag.add_metric([name], max(0, time.time() - status.waiting_since) if status.waiting_since else 0)
        yield from (stored, sent, failures, lag)

    def _workers(self) -> Iterator[Metric]:
        if self._workers_client is None:
            return
        state = self._workers_client.queue.state(self._service.config.workers.stalled_after.total_seconds())
        depth = GaugeMetricFamily("attribution_queue_depth", "Jobs in the workers' queue.", labels=["state"])
        for name in ("asked", "swept", "running"):
            depth.add_metric([name], getattr(state, name))
        yield depth
        yield GaugeMetricFamily("attribution_queue_lag_seconds", "How long the oldest has waited.", state.lag)
        yield GaugeMetricFamily("attribution_workers", "Workers that are alive.", state.workers)
