"""Caches each cluster's NVLink domains and node states, so that a slow or failing scheduler never fails a diagnosis."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Generic, NamedTuple, Protocol, TypeVar

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.settings.backends import KUEUE, KueueSettings
from gpu_attribution.blueprint.fleet.topology.sources import KubernetesRacks, SlurmRacks
from gpu_attribution.blueprint.schedulers.routing import swept_schedulers
from gpu_attribution.engine import InputError
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.inputs import NodeState
from gpu_attribution.engine.text.reading import decode
from gpu_attribution.engine.text.wording import listed, shorten
from gpu_attribution.rules.parsers.topology.formats import parse_topology
from gpu_attribution.rules.parsers.topology.model import RunningJob, Topology

T = TypeVar("T")

_DOMAINS_TTL_SECONDS = 600
_STATES_TTL_SECONDS = 30
_RETRY_SECONDS = 60


class CachedResult(NamedTuple, Generic[T]):
    # The result of the last call that succeeded.
    value: T | None
    # Why there is no newer result.
    problem: str | None


class CachedCall(Generic[T]):
    """Caches a slow call. It runs in a background thread, so that each caller decides how long to wait for it."""

    def __init__(self, load: Callable[[], T], ttl_seconds: float) -> None:
        self._load, self._ttl_seconds = load, ttl_seconds
        self._lock = threading.Lock()
        self._result: CachedResult[T] = CachedResult(None, None)
        self._expires = self._started = 0.0
        self._thread: threading.Thread | None = None

    def get(self, timeout: float) -> CachedResult[T]:
        """The timeout counts from the start of the call, so a call that hangs delays only its first callers."""
        with self._lock:
            if time.monotonic() >= self._expires and not (self._thread and self._thread.is_alive()):
                self._started = time.monotonic()
                self._thread = threading.Thread(target=self._refresh, name="racks", daemon=True)
                self._thread.start()
            thread, started = self._thread, self._started
        if thread:
            thread.join(max(0, started + timeout - time.monotonic()))
            if thread.is_alive():
                return CachedResult(self._result.value, "no answer yet")
        return self._result

    def _refresh(self) -> None:
        ttl_seconds = self._ttl_seconds
        try:
            self._result = CachedResult(self._load(), None)
        except Exception as error:  # no failure here may stop a diagnosis
            problem = str(error) if isinstance(error, BackendError | InputError) else f"{type(error).__name__}: {error}"
            self._result = CachedResult(self._result.value, problem)
            ttl_seconds = min(ttl_seconds, _RETRY_SECONDS)
        self._expires = time.monotonic() + ttl_seconds


class RackSource(Protocol):
    """A scheduler that can be asked about its racks."""

    def cluster_name(self) -> str | None: ...
    def topology(self) -> Topology: ...
    def states(self) -> Mapping[str, NodeState]: ...
    def jobs(self) -> Sequence[RunningJob]: ...


def read_topology_file(path: Path) -> Topology:
    try:
        topology = parse_topology(decode(path.expanduser().read_bytes()))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    return replace(topology, source=str(path))


class ClusterRacks:
    """The cached racks of one cluster. `source` is None if its scheduler cannot be asked; a file overrides it."""

    def __init__(self, scheduler: str, cluster: str | None, source: RackSource | None, file: Path | None) -> None:
        self.scheduler, self.cluster, self.source, self._file = scheduler, cluster, source, file
        self._reported_name = CachedCall(lambda: source.cluster_name() if source else None, _DOMAINS_TTL_SECONDS)
        self.domains = CachedCall(self._load_domains, _DOMAINS_TTL_SECONDS)
        self.node_states = CachedCall(self._load_states, _STATES_TTL_SECONDS)

    @property
    def name(self) -> str:
        return self.cluster or self.scheduler

    def cluster_name(self, timeout: float) -> str | None:
        """The cluster's name in the configuration, or else the name that its scheduler reports."""
        return self.cluster or self._reported_name.get(timeout).value

    def is_named(self, name: str, timeout: float) -> bool:
        return name == self.cluster_name(timeout)

    def require_domains(self, timeout: float) -> Topology:
        """Returns the cluster's domains, which may be none. Raises BackendError if the lookup has never succeeded."""
        topology, problem = self.domains.get(timeout)
        if topology is None:
            raise BackendError(f"cannot learn the racks of {self.name}: {problem}")
        return topology

    def _load_domains(self) -> Topology:
        found = Topology()
        if self._file:
            found = read_topology_file(self._file)
        elif self.source:
            found = self.source.topology()
        return Topology(domains=found.domains, source=found.source, enforced=found.enforced, scheduler=self.scheduler)

    def _load_states(self) -> tuple[datetime, Mapping[str, NodeState]]:
        return datetime.now(UTC).replace(microsecond=0), self.source.states() if self.source else {}


class TopologyCache:
    """The racks of all the clusters in one configuration."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._lock = threading.Lock()
        self._clusters: dict[tuple[str, str | None], ClusterRacks] = {}
        self._overrides: list[ClusterRacks] = []

    def override(self, clusters: Sequence[ClusterRacks]) -> None:
        """Uses these clusters instead of the configured ones."""
        self._overrides = list(clusters)
        self._clusters = {(each.scheduler, each.cluster): each for each in clusters}

    def find(self, name: str | None, timeout: float | None = None) -> ClusterRacks:
        """Finds a cluster by its own name or its scheduler's. Without a name, there must be only one cluster."""
        clusters = self.clusters()
        named = [each for each in clusters if name is None or name in (each.cluster, each.scheduler)]
        if name and not named:
            named = [each for each in clusters if each.is_named(name, timeout or self.config.racks.timeout)]
        if len(named) != 1:
            problem = "name a cluster" if named else f"no cluster {shorten(name or '', 80)!r}, but"
            raise WrongCall(f"{problem}: {listed([each.name for each in clusters], 20)}")
        return named[0]

    def clusters(self) -> list[ClusterRacks]:
        """The clusters that the sweep covers."""
        if self._overrides:
            return self._overrides
        clusters = []
        for scheduler in swept_schedulers(self.config):
            if scheduler == "slurm" and self.config.slurm.clusters:
                clusters += [self.for_cluster(scheduler, name) for name in self.config.slurm.clusters]
            else:
                clusters.append(self.for_cluster(scheduler, None))
        return clusters

    def for_cluster(self, scheduler: str, cluster: str | None) -> ClusterRacks:
        if cluster and scheduler == "slurm" and not (self.config.slurm.clusters or self._overrides):
            local = self.for_cluster(scheduler, None)
            if local.is_named(cluster, self.config.racks.timeout):
                return local
        key = scheduler, cluster if scheduler == "slurm" else None
        with self._lock:
            if key not in self._clusters:
                file = self.config.racks.file if self.config.racks.enabled else None
                self._clusters[key] = ClusterRacks(*key, self._make_source(*key), file)
            return self._clusters[key]

    def node_domains(self, timeout: float | None = None) -> dict[str, str]:
        """Maps each node of every cluster to its domain, prefixed with the cluster's name if several have domains."""
        wait = self.config.racks.timeout if timeout is None else timeout
        topologies = [(each.name, each.domains.get(wait).value or Topology()) for each in self.clusters()]
        prefixed = not self.config.racks.file and sum(bool(topology.domains) for _, topology in topologies) > 1
        return {
            node: f"{cluster}/{domain}" if prefixed else domain
            for cluster, topology in topologies
            for node, domain in topology.node_domains.items()
        }

    def _make_source(self, scheduler: str, cluster: str | None) -> RackSource | None:
        config = self.config
        if config.racks.enabled and scheduler == KUEUE:
            return KubernetesRacks(config.kueue or KueueSettings(), config.racks)
        if config.racks.enabled and scheduler == "slurm":
            return SlurmRacks(config.slurm, config.racks, cluster)
        return None


_caches: dict[int, TopologyCache] = {}


def get_topology_cache(config: Config) -> TopologyCache:
    """There is one cache for each configuration, which diagnoses, routes and pages share."""
    return _caches.get(id(config)) or _caches.setdefault(id(config), TopologyCache(config))
