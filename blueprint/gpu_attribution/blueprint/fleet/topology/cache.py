"""The NVLink domains of each cluster, and the state of their nodes: asked for seldom, and never an error."""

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
from gpu_attribution.blueprint.fleet.topology.kubernetes import KubernetesRacks
from gpu_attribution.blueprint.fleet.topology.slurm import SlurmRacks
from gpu_attribution.blueprint.schedulers.routing import swept_schedulers
from gpu_attribution.engine import InputError
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.inputs import NodeState
from gpu_attribution.engine.text.reading import decode
from gpu_attribution.engine.text.wording import listed, shorten
from gpu_attribution.rules.parsers.topology.formats import parse_topology
from gpu_attribution.rules.parsers.topology.model import RunningJob, Topology

_DOMAINS_SECONDS = 600
_STATES_SECONDS = 30


class RackSource(Protocol):
    def own_name(self) -> str | None: ...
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
    """`source` is None under a scheduler that cannot be asked, where a file is all there is."""

    def __init__(self, scheduler: str, cluster: str | None, source: RackSource | None, file: Path | None) -> None:
        self.scheduler, self.cluster, self.source, self._file = scheduler, cluster, source, file
        self._own_name = CachedCall(lambda: source.own_name() if source else None, _DOMAINS_SECONDS)
        self.domains = CachedCall(self._domains, _DOMAINS_SECONDS)
        self.present = CachedCall(self._present, _STATES_SECONDS)

    @property
    def name(self) -> str:
        return self.cluster or self.scheduler

    def own_name(self, patience: float) -> str | None:
        """A cluster that the configuration does not name goes by what its scheduler calls it."""
        return self.cluster or self._own_name.get(patience).value

    def is_called(self, name: str, patience: float) -> bool:
        return name == self.own_name(patience)

    def required(self, patience: float) -> Topology:
        """Its domains, if it has any; an error if that cannot be told."""
        found, problem = self.domains.get(patience)
        if found is None:
            raise BackendError(f"cannot learn the racks of {self.name}: {problem}")
        return found

    def _domains(self) -> Topology:
        found = read_topology_file(self._file) if self._file else self.source.topology() if self.source else Topology()
        return Topology(domains=found.domains, source=found.source, enforced=found.enforced, scheduler=self.scheduler)

    def _present(self) -> tuple[datetime, Mapping[str, NodeState]]:
        return datetime.now(UTC).replace(microsecond=0), self.source.states() if self.source else {}


class TopologyCache:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._lock = threading.Lock()
        self._clusters: dict[tuple[str, str | None], ClusterRacks] = {}
        self._fixed: list[ClusterRacks] = []

    def fix(self, clusters: Sequence[ClusterRacks]) -> None:
        """Use these instead of the configured ones."""
        self._fixed = list(clusters)
        self._clusters = {(each.scheduler, each.cluster): each for each in clusters}

    def one(self, name: str | None, patience: float | None = None) -> ClusterRacks:
        clusters = self.clusters()
        named = [each for each in clusters if name is None or name in (each.cluster, each.scheduler)]
        named = named or [
            each for each in clusters if name and each.is_called(name, patience or self.config.racks.timeout)
        ]
        if len(named) != 1:
            problem = "name a cluster" if named else f"no cluster {shorten(name or '', 80)!r}, but"
            raise WrongCall(f"{problem}: {listed([each.name for each in clusters], 20)}")
        return named[0]

    def clusters(self) -> list[ClusterRacks]:
        """Those that are swept."""
        return self._fixed or [
            self.of(scheduler, cluster)
            for scheduler in swept_schedulers(self.config)
            for cluster in (self.config.slurm.clusters if scheduler == "slurm" else ()) or (None,)
        ]

    def of(self, scheduler: str, cluster: str | None) -> ClusterRacks:
        if cluster and scheduler == "slurm" and not (self.config.slurm.clusters or self._fixed):
            local = self.of(scheduler, None)
            if local.is_called(cluster, self.config.racks.timeout):
                return local
        key = scheduler, cluster if scheduler == "slurm" else None
        with self._lock:
            if key not in self._clusters:
                file = self.config.racks.file if self.config.racks.enabled else None
                self._clusters[key] = ClusterRacks(*key, self._source(*key), file)
            return self._clusters[key]

    def node_domains(self, patience: float | None = None) -> dict[str, str]:
        """Each node's domain, over all clusters; empty where none is known."""
        wait = self.config.racks.timeout if patience is None else patience
        known = [(each.name, found) for each in self.clusters() if (found := each.domains.get(wait).value)]
        apart = not self.config.racks.file and sum(bool(found.domains) for _, found in known) > 1
        return {
            node: f"{cluster}/{domain}" if apart else domain
            for cluster, found in known
            for node, domain in found.node_domains.items()
        }

    def _source(self, scheduler: str, cluster: str | None) -> RackSource | None:
        config = self.config
        if config.racks.enabled and scheduler == KUEUE:
            return KubernetesRacks(config.kueue or KueueSettings(), config.racks)
        if config.racks.enabled and scheduler == "slurm":
            return SlurmRacks(config.slurm, config.racks, cluster)
        return None


_atlases: dict[int, TopologyCache] = {}


def get_topology_cache(config: Config) -> TopologyCache:
    """One for each configuration, so that diagnoses, routes and pages share its answers."""
    return _atlases.get(id(config)) or _atlases.setdefault(id(config), TopologyCache(config))


T = TypeVar("T")
_RETRY_SECONDS = 60


class CachedResult(NamedTuple, Generic[T]):
    # The last one that came, if any did.
    value: T | None
    # Why there is no newer one.
    problem: str | None


class CachedCall(Generic[T]):
    """One call at a time, in a thread of its own, so that nobody waits for a hung scheduler longer than they choose."""

    def __init__(self, load: Callable[[], T], seconds: float) -> None:
        self._load, self._seconds = load, seconds
        self._lock = threading.Lock()
        self._answer: CachedResult[T] = CachedResult(None, None)
        self._expires = self._began = 0.0
        self._thread: threading.Thread | None = None

    def get(self, patience: float) -> CachedResult[T]:
        """Patience runs from when the call began, so one that hangs delays only the first to ask."""
        with self._lock:
            if time.monotonic() >= self._expires and not (self._thread and self._thread.is_alive()):
                self._began = time.monotonic()
                self._thread = threading.Thread(target=self._renew, name="racks", daemon=True)
                self._thread.start()
            thread, began = self._thread, self._began
        if thread:
            thread.join(max(0, began + patience - time.monotonic()))
        return CachedResult(self._answer.value, "no answer yet") if thread and thread.is_alive() else self._answer

    def _renew(self) -> None:
        try:
            self._answer, seconds = CachedResult(self._load(), None), self._seconds
        except Exception as error:  # nothing that goes wrong here may cost a diagnosis
            problem = str(error) if isinstance(error, BackendError | InputError) else f"{type(error).__name__}: {error}"
            self._answer, seconds = CachedResult(self._answer.value, problem), min(self._seconds, _RETRY_SECONDS)
        self._expires = time.monotonic() + seconds
