"""Asks Prometheus by how much the NVLink error counters of the whole fleet rose, independently of any job."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from gpu_attribution.blueprint.collectors.prometheus import promql
from gpu_attribution.blueprint.collectors.prometheus.client import PrometheusClient
from gpu_attribution.blueprint.collectors.prometheus.queries import load_queries
from gpu_attribution.blueprint.collectors.prometheus.search import SeriesOrigins
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.settings.backends import PrometheusSettings
from gpu_attribution.engine.text.wording import printable

_QUERY_ID = "nvlink-errors"
# How many links are read for each counter. A link that is not among the worst of them does not stand out.
_MAX_LINKS = 500

_GPU_LABELS = ("UUID", "uuid", "pci_bus_id", "gpu")
_LINK_LABEL = "nvlink"
_TAG = "attribution_metric"
# DCGM's "no data" is a number from 2^31 - 16 up.
_MAX_RISE = 2e9
# Gauges that every dcgm-exporter has, which show where each GPU is.
_HEARTBEATS = ("DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_DEV_GPU_TEMP_CELSIUS")
_BUS_ID = re.compile(r"[0-9a-f]{0,4}([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2})(?:\.\d)?")


class Device(NamedTuple):
    labels: Mapping[str, str]
    # These are empty where the series lacks them. Without a bus id, `address` is the GPU's index.
    cluster: str
    address: str
    uuid: str
    link: str


class LinkCounters:
    def __init__(
        self, client: PrometheusClient, settings: PrometheusSettings, seconds_left: Callable[[], float]
    ) -> None:
        self._client, self._settings, self._seconds_left = client, settings, seconds_left
        self.metrics = next((each.metrics for each in load_queries(settings.queries) if each.id == _QUERY_ID), ())
        self._matchers = promql.equal_to(settings.matchers)
        labels = (*settings.node_labels, *_GPU_LABELS, settings.cluster_label, *SeriesOrigins(settings).labels)
        self._by_gpu = ",".join(dict.fromkeys(filter(None, labels)))

    def rises(self, end: int, seconds: int) -> Iterator[tuple[Device, str, float]]:
        """Yields each link, metric and rise. It uses `delta`, since `increase` takes a brief zero for a reset."""
        parts = []
        for metric in self.metrics:
            samples = promql.selector((f'__name__="{metric}"', *self._matchers), seconds)
            rise = f"sum by ({self._by_gpu},{_LINK_LABEL}) (delta({samples}) > 0 < {_MAX_RISE:.0f})"
            parts.append(promql.tagged(f"topk({_MAX_LINKS}, {rise})", {_TAG: metric}))
        for labels, value in self._query(" or ".join(parts), end):
            yield self._device(labels), labels.get(_TAG, ""), value

    def gpus_counted(self, end: int, seconds: int) -> int:
        """How many GPUs have any of the counters."""
        found = self._query(f"count({self._present(self.metrics, seconds)})", end)
        return int(sum(value for _, value in found))

    def gpus(self, end: int) -> list[Device]:
        query = self._present((*self.metrics, *_HEARTBEATS), 300)
        return [self._device(labels) for labels, _ in self._query(query, end)]

    def _present(self, metrics: tuple[str, ...], seconds: int) -> str:
        samples = promql.selector((promql.one_of("__name__", metrics), *self._matchers), seconds)
        return f"count by ({self._by_gpu}) (last_over_time({samples}))"

    def _query(self, expression: str, at: int) -> list[tuple[Mapping[str, str], float]]:
        answer = self._client.query(expression, at, self._seconds_left)
        if answer.warnings:  # in a partial answer, a part of the fleet would seem to have had no errors
            raise BackendError(f"the server warns: {answer.warnings[0]}")
        try:
            return [(entry["metric"], float(entry["value"][1])) for entry in answer.result]
        except (LookupError, TypeError, ValueError) as error:
            raise BackendError("the answer is not to the query that was asked") from error

    def _device(self, labels: Mapping[str, str]) -> Device:
        def text(*names: str | None) -> str:
            return printable(next((labels[name] for name in names if name and name in labels), ""))[:100]

        bus = _BUS_ID.fullmatch(text("pci_bus_id").lower())
        address = bus[1] if bus else text("gpu")
        return Device(labels, text(self._settings.cluster_label), address, text("UUID", "uuid"), text(_LINK_LABEL))
