"""Keeps the store's readings of the NVLink counters up to date, so that no page has to wait for Prometheus."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing

from gpu_attribution.blueprint.collectors.clusters import Domains, find_exclusions
from gpu_attribution.blueprint.collectors.prometheus.client import PrometheusClient
from gpu_attribution.blueprint.collectors.prometheus.link_counters import Device, LinkCounters
from gpu_attribution.blueprint.collectors.prometheus.search import CLUSTER_SETTING, SeriesOrigins
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.settings.backends import PrometheusSettings
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import links, reading
from gpu_attribution.blueprint.store.history.links import LOOK_BACK_SECONDS, READING_SECONDS, LinkCount, NvLink
from gpu_attribution.blueprint.store.history.reading import GpuPlacement
from gpu_attribution.engine import Workload
from gpu_attribution.engine.model.hosts import Hosts, short_name
from gpu_attribution.engine.model.series import node_from_labels

_LATE_SAMPLES = 120

log = logging.getLogger(__name__)


def read_link_counters(database: Database, config: Config, now: float | None = None) -> None:
    """The stretches that are missing, the latest first. What fails is logged, and left for the next time."""
    settings = config.prometheus
    if not (settings and config.history.link_counters):
        return
    end = int(time.time() if now is None else now) - _LATE_SAMPLES
    end -= end % READING_SECONDS
    since = end - int(config.history.window.total_seconds())
    with database.reading() as connection:
        known = links.readings(connection, end - LOOK_BACK_SECONDS, end)
        if not (
            missing := [
                each
                for each in range(end - READING_SECONDS, end - LOOK_BACK_SECONDS - 1, -READING_SECONDS)
                if each not in known
            ]
        ):
            return
        uses = reading.usage_in(connection, since, end + 2 * READING_SECONDS, None, ())
    fleet = _Fleet(
        {cluster: [node for own in kinds.values() for node in own] for cluster, kinds in uses.items()},
        settings,
        config.node_domains,
    )
    deadline = time.monotonic() + settings.timeout

    def seconds_left() -> float:
        if (left := deadline - time.monotonic()) <= 0:
            raise BackendError("timed out")
        return left

    try:
        with closing(PrometheusClient(settings)) as client:
            counters = LinkCounters(client, settings, seconds_left)
            for start in missing if counters.metrics else ():
                _read(database, counters, fleet, start, with_slots=start == end - READING_SECONDS)
    except BackendError as error:
        log.warning("the fleet's NVLink counters are not all read: %s", error)
    links.forget(database, min(since, end - LOOK_BACK_SECONDS))


class _Fleet:
    def __init__(self, clusters: dict[str, list[str]], settings: PrometheusSettings, domains: Domains) -> None:
        self._origins, self._domains = SeriesOrigins(settings), domains
        self._labels = settings.node_labels
        self._all = Hosts([node for nodes in clusters.values() for node in nodes])
        self._places: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for cluster, nodes in clusters.items():
            for node in nodes:
                self._places[short_name(node).lower()][cluster] = node

    def own(self, devices: Sequence[Device]) -> list[Device]:
        """Without another cluster's GPUs. Raises BackendError if the series do not tell which those are."""
        links = [self.link_of(each) for each in devices]
        refused: set[int] = set()
        for cluster in {link.cluster for link in links if link and link.cluster}:
            origins = {
                index: self._origins.of(devices[index].labels, link.node)
                for index, link in enumerate(links)
                if link and link.cluster == cluster
            }
            workload = Workload(cluster=cluster, nodes=tuple({each.node for each in origins.values()}))
            found = find_exclusions(set(origins.values()), workload, self._domains, CLUSTER_SETTING)
            if unsure := next((each for each in found.values() if not each.certain), None):
                raise BackendError(f"two clusters may be mixed: {unsure.reason}")
            refused.update(index for index, origin in origins.items() if origin in found)
        return [each for index, each in enumerate(devices) if index not in refused]

    def link_of(self, device: Device) -> NvLink | None:
        """With its node as the scheduler spells it. The cluster is empty if nothing tells which it is."""
        name = node_from_labels(device.labels, self._labels, self._all)
        if not name or not (device.address or device.uuid):
            return None
        places = self._places.get(short_name(name).lower(), {})
        cluster = device.cluster or (next(iter(places)) if len(places) == 1 else "")
        return NvLink(cluster, places.get(cluster, name), device.address, device.uuid, device.link)


def _read(database: Database, counters: LinkCounters, fleet: _Fleet, start: int, with_slots: bool) -> None:
    end = start + READING_SECONDS
    gpus = counters.gpus_counted(end, READING_SECONDS)
    rises: defaultdict[NvLink, dict[str, float]] = defaultdict(dict)
    risen = list(counters.rises(end, READING_SECONDS)) if gpus else []
    # The GPUs whose counters stood still show whether a node's name is in use twice.
    present = counters.gpus(end) if risen or with_slots else []
    own_devices = set(map(id, fleet.own([*(device for device, _, _ in risen), *present])))
    for device, metric, rise in risen:
        if id(device) in own_devices and (link := fleet.link_of(device)):
            rises[link][metric] = rises[link].get(metric, 0) + round(rise)
    counts = [LinkCount(start, link, _largest(own, False), _largest(own, True)) for link, own in rises.items()]
    seen = filter(None, (fleet.link_of(each) for each in present if with_slots and id(each) in own_devices))
    slots = {each[:3]: GpuPlacement(end, *each[:4]) for each in sorted(seen) if each.uuid and ":" in each.address}
    links.save(database, start, gpus, counts, list(slots.values()))


def _largest(rises: dict[str, float], recoveries: bool) -> float:
    """One damaged packet shows in several counters, and a counter may go by two names."""
    return max((rise for metric, rise in rises.items() if ("RECOVERY" in metric.upper()) == recoveries), default=0)
