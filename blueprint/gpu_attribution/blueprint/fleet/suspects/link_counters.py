"""Copies the NVLink counters from Prometheus to the store, so that no page has to wait for Prometheus."""

import logging
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from gpu_attribution.blueprint.collectors.clusters import Domains, find_exclusions
from gpu_attribution.blueprint.collectors.prometheus import promql
from gpu_attribution.blueprint.collectors.prometheus.client import PrometheusClient
from gpu_attribution.blueprint.collectors.prometheus.queries import load_queries
from gpu_attribution.blueprint.collectors.prometheus.search import CLUSTER_SETTING, METRIC_KEY, SeriesOrigins
from gpu_attribution.blueprint.core.backend import standalone_request
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.settings.backends import PrometheusSettings
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import links, reading
from gpu_attribution.blueprint.store.history.links import LOOK_BACK_SECONDS, READING_SECONDS, LinkCount, NvLink
from gpu_attribution.blueprint.store.history.reading import GpuPlacement
from gpu_attribution.blueprint.store.history.rows import NODE
from gpu_attribution.engine import Workload
from gpu_attribution.engine.model.hosts import Hosts, short_name
from gpu_attribution.engine.model.series import node_from_labels
from gpu_attribution.engine.text.wording import printable

# Samples may reach Prometheus this late.
_SAMPLE_DELAY_SECONDS = 120
_QUERY_ID = "nvlink-errors"
# How many links are read for each counter. A link that is not among the worst of them does not stand out.
_MAX_LINKS = 500
_GPU_LABELS = ("UUID", "uuid", "pci_bus_id", "gpu")
_LINK_LABEL = "nvlink"
# DCGM's "no data" is a number from 2^31 - 16 up.
_MAX_RISE = 2e9
# Gauges that every dcgm-exporter has, which show where each GPU is.
_HEARTBEATS = ("DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_DEV_GPU_TEMP_CELSIUS")
_BUS_ID = re.compile(r"[0-9a-f]{0,4}([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2})(?:\.\d)?")

log = logging.getLogger(__name__)


def read_link_counters(database: Database, config: Config) -> None:
    """Stores the readings that are missing, the latest first. A failure is logged, and the next call tries again."""
    settings = config.prometheus
    if not (settings and config.history.link_counters):
        return
    end = int(time.time()) - _SAMPLE_DELAY_SECONDS
    end -= end % READING_SECONDS
    since = end - int(config.history.window.total_seconds())
    with database.reading() as connection:
        stored = links.readings(connection, end - LOOK_BACK_SECONDS, end)
        missing = sorted(set(range(end - LOOK_BACK_SECONDS, end, READING_SECONDS)) - set(stored), reverse=True)
        if not missing:
            return
        usage = reading.usage_in(connection, since, end + 2 * READING_SECONDS, None, ())
    matcher = _NodeMatcher({cluster: list(usage[cluster][NODE]) for cluster in usage}, settings, config.node_domains)

    try:
        with closing(PrometheusClient(settings)) as client:
            counters = LinkCounters(client, settings)
            if counters.metrics:
                for start in missing:
                    _store_reading(database, counters, matcher, start, with_slots=start == end - READING_SECONDS)
    except BackendError as error:
        log.warning("the fleet's NVLink counters are not all read: %s", error)
    links.forget(database, min(since, end - LOOK_BACK_SECONDS))


class Device(NamedTuple):
    labels: Mapping[str, str]
    # These are empty where the series lacks them. Without a bus id, `address` is the GPU's index.
    cluster: str
    address: str
    uuid: str
    link: str


class LinkCounters:
    """The fleet-wide queries for the counters. They share one deadline."""

    def __init__(self, client: PrometheusClient, settings: PrometheusSettings) -> None:
        self._client, self._settings, self._request = client, settings, standalone_request(settings)
        self.metrics = next((each.metrics for each in load_queries(settings.queries) if each.id == _QUERY_ID), ())
        self._matchers = promql.equal_to(settings.matchers)
        labels = (*settings.node_labels, *_GPU_LABELS, settings.cluster_label, *SeriesOrigins(settings).labels)
        self._by_gpu = ",".join(dict.fromkeys(filter(None, labels)))

    def rises(self, end: int) -> Iterator[tuple[Device, str, float]]:
        """Yields each link, metric and rise. It uses `delta`, since `increase` takes a brief zero for a reset."""
        parts = []
        for metric in self.metrics:
            samples = promql.selector((f'__name__="{metric}"', *self._matchers), READING_SECONDS)
            rise = f"sum by ({self._by_gpu},{_LINK_LABEL}) (delta({samples}) > 0 < {_MAX_RISE:.0f})"
            parts.append(promql.labelled(f"topk({_MAX_LINKS}, {rise})", {METRIC_KEY: metric}))
        for labels, value in self._query(" or ".join(parts), end):
            yield self._device(labels), labels.get(METRIC_KEY, ""), value

    def gpus_counted(self, end: int) -> int:
        """How many GPUs have any of the counters."""
        found = self._query(f"count({self._present(self.metrics, READING_SECONDS)})", end)
        return int(sum(value for _, value in found))

    def gpus(self, end: int) -> list[Device]:
        query = self._present((*self.metrics, *_HEARTBEATS), 300)
        return [self._device(labels) for labels, _ in self._query(query, end)]

    def _present(self, metrics: tuple[str, ...], seconds: int) -> str:
        samples = promql.selector((promql.one_of("__name__", metrics), *self._matchers), seconds)
        return f"count by ({self._by_gpu}) (last_over_time({samples}))"

    def _query(self, expression: str, at: int) -> list[tuple[Mapping[str, str], float]]:
        answer = self._client.query(expression, at, self._request.seconds_left)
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


class _NodeMatcher:
    """Matches the GPUs that Prometheus reports to the nodes and clusters that the store knows."""

    def __init__(self, clusters: dict[str, list[str]], settings: PrometheusSettings, domains: Domains) -> None:
        self._origins, self._domains = SeriesOrigins(settings), domains
        self._labels = settings.node_labels
        self._hosts = Hosts([node for nodes in clusters.values() for node in nodes])
        # By short name in lower case: the node's full name in each cluster that has one of that name.
        self._places: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for cluster, nodes in clusters.items():
            for node in nodes:
                self._places[short_name(node).lower()][cluster] = node

    def in_our_clusters(self, devices: Sequence[Device]) -> list[Device]:
        """Leaves out another cluster's GPUs. Raises BackendError if the series do not show which those are."""
        links = [self.link_of(each) for each in devices]
        foreign: set[int] = set()
        for cluster in {link.cluster for link in links if link and link.cluster}:
            origins = {
                index: self._origins.of(devices[index].labels, link.node)
                for index, link in enumerate(links)
                if link and link.cluster == cluster
            }
            workload = Workload(cluster=cluster, nodes=tuple({each.node for each in origins.values()}))
            found = find_exclusions(set(origins.values()), workload, self._domains, CLUSTER_SETTING)
            if uncertain := next((each for each in found.values() if not each.certain), None):
                raise BackendError(f"two clusters may be mixed: {uncertain.reason}")
            foreign.update(index for index, origin in origins.items() if origin in found)
        return [each for index, each in enumerate(devices) if index not in foreign]

    def link_of(self, device: Device) -> NvLink | None:
        """The device's link, with its node spelled as the scheduler spells it. An unknown cluster is left empty."""
        name = node_from_labels(device.labels, self._labels, self._hosts)
        if not name or not (device.address or device.uuid):
            return None
        places = self._places.get(short_name(name).lower(), {})
        cluster = device.cluster or (next(iter(places)) if len(places) == 1 else "")
        return NvLink(cluster, places.get(cluster, name), device.address, device.uuid, device.link)


def _store_reading(
    database: Database, counters: LinkCounters, matcher: _NodeMatcher, start: int, with_slots: bool
) -> None:
    end = start + READING_SECONDS
    gpus = counters.gpus_counted(end)
    rises = list(counters.rises(end)) if gpus else []
    # GPUs whose counters stood still are needed too, to show whether two clusters use the same node name.
    present = counters.gpus(end) if rises or with_slots else []
    ours = set(map(id, matcher.in_our_clusters([*(device for device, _, _ in rises), *present])))
    by_link: defaultdict[NvLink, Counter[str]] = defaultdict(Counter)
    for device, metric, rise in rises:
        if id(device) in ours and (link := matcher.link_of(device)):
            by_link[link][metric] += round(rise)
    counts = [_link_count(start, link, by_metric) for link, by_metric in by_link.items()]

    slots = {}
    if with_slots:
        for link in sorted(filter(None, (matcher.link_of(device) for device in present if id(device) in ours))):
            if link.uuid and ":" in link.address:
                slot = link.cluster, link.node, link.address
                slots[slot] = GpuPlacement(end, *slot, link.uuid)
    links.save(database, start, gpus, counts, list(slots.values()))


def _link_count(start: int, link: NvLink, rises: Counter[str]) -> LinkCount:
    """Takes the largest rise, not the sum: one damaged packet shows in several counters, and some have two names."""
    errors = [rise for metric, rise in rises.items() if "RECOVERY" not in metric.upper()]
    recoveries = [rise for metric, rise in rises.items() if "RECOVERY" in metric.upper()]
    return LinkCount(start, link, max(errors, default=0), max(recoveries, default=0))
