"""The service's own metrics, for Prometheus."""

import contextlib
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpu_attribution.blueprint.errors import StoreError
from gpu_attribution.blueprint.service import Answer, Service
from gpu_attribution.blueprint.store.outbox import undelivered
from gpu_attribution.blueprint.store.sweeps import Sweeps
from gpu_attribution.blueprint.sweep import cursor_name

_SECONDS = (0.05, 0.25, 1, 5, 15, 60, 300)


class Metrics:
    def __init__(self, service: Service) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_FromTheStore(service))
        self._verdicts = Counter(
            "attribution_diagnoses", "Diagnoses that requests made.", ["sub_domain", "cause"], registry=registry
        )
        self._errors = Counter(
            "attribution_collector_errors", "Collectors that failed.", ["collector"], registry=registry
        )
        self._duration = Histogram(
            "attribution_diagnosis_seconds", "From looking a job up to storing it.", buckets=_SECONDS, registry=registry
        )

    def observe(self, answer: Answer, seconds: float) -> None:
        if answer.outcome:
            diagnosis = answer.outcome.diagnosis
            self._verdicts.labels(diagnosis.sub_domain, diagnosis.cause).inc()
            self._duration.observe(seconds)
            for collector in {entry.collector for entry in diagnosis.coverage if entry.status == "error"}:
                self._errors.labels(collector).inc()


class _FromTheStore(Collector):
    """The sweep is another process, so what is known of it is in the database."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[GaugeMetricFamily]:
        gauges = []
        with contextlib.suppress(StoreError):
            sweeps = Sweeps(self._service.database)
            waiting, given_up = sweeps.backlog()
            behind = GaugeMetricFamily("attribution_output_backlog", "Diagnoses yet to be sent.", labels=["output"])
            for name, count in (dict.fromkeys(self._service.outputs, 0) | undelivered(self._service.database)).items():
                behind.add_metric([name], count)
            gauges += [
                behind,
                GaugeMetricFamily("attribution_retries_waiting", "Attempts that a sweep will try again.", waiting),
                GaugeMetricFamily("attribution_retries_given_up", "Attempts that no sweep will try again.", given_up),
            ]
            if cursor := sweeps.cursor(cursor_name(self._service.config)):
                name = "attribution_swept_until_timestamp_seconds"
                gauges.append(GaugeMetricFamily(name, "How far the sweep has come.", cursor.swept_until))
        yield GaugeMetricFamily("attribution_store_up", "Whether the database answers.", int(bool(gauges)))
        yield from gauges
