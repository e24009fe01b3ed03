"""Asks the schedulers for a node's present state, and for the cluster that it is in.

A scheduler that is slow or down is never an error here: the caller waits for a limited time, and gets a `problem`.
"""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.settings.backends import KUEUE, KueueSettings
from gpu_attribution.blueprint.fleet.topology.cache import ClusterRacks, RackSource, get_topology_cache
from gpu_attribution.blueprint.fleet.topology.sources import KubernetesRacks, SlurmRacks
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import repairs
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.inputs import NodeState, State
from gpu_attribution.engine.text.wording import listed, shorten

# How long to wait for the scheduler. Its answer is cached, so only the first caller waits.
PAGE_WAIT_SECONDS = 0.5
COMMAND_WAIT_SECONDS = 5

_MAX_STATE_AGE = timedelta(minutes=5)
# A node's name goes into paths, queries and commands, so it is checked first.
_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)

# The clusters that the topology cache does not query: racks are off, or they are not configured.
_other_clusters: dict[tuple[object, str, str | None], ClusterRacks] = {}


@dataclass(frozen=True, kw_only=True)
class Present:
    """A node's state, as its scheduler last reported it."""

    # None if the scheduler has never answered.
    state: State | None = None
    reason: str | None = None
    as_of: datetime | None = None
    # Why there is no state, or no newer one.
    problem: str | None = None

    @property
    def is_fresh(self) -> bool:
        return bool(self.state and self.as_of and datetime.now(UTC) - self.as_of < _MAX_STATE_AGE)

    @property
    def out_of_service(self) -> bool:
        return self.is_fresh and self.state in ("drained", "down")

    @property
    def description(self) -> str:
        if not (self.state and self.as_of):
            return f"state not known: {self.problem}"
        state = "in service" if self.state == "unknown" else self.state
        reason = f" ({self.reason})" if self.reason else ""
        problem = f"; since then: {self.problem}" if self.problem else ""
        return f"{state}{reason} as of {self.as_of:%Y-%m-%d %H:%M:%S} UTC{problem}"


class ClusterNodes(NamedTuple):
    """The states of all of a cluster's nodes."""

    states: Mapping[str, NodeState]
    as_of: datetime | None
    problem: str | None

    def state_of(self, node: str) -> Present:
        if (found := self.states.get(node)) is None:
            return Present(problem=self.problem or "the scheduler lists no node of this name")
        return Present(state=found.state, reason=found.reason, as_of=self.as_of, problem=self.problem)


def cluster_nodes(config: Config, scheduler: str | None, cluster: str | None, wait_seconds: float) -> ClusterNodes:
    if scheduler not in ("slurm", KUEUE):
        return ClusterNodes({}, None, "the job is not from Slurm or Kueue, so neither was asked")
    source = _cluster_source(config, scheduler, cluster)
    answer, problem = source.node_states.get(wait_seconds)
    if answer and scheduler == KUEUE and cluster and not source.is_named(cluster, wait_seconds):
        return ClusterNodes({}, None, f"{cluster} is not the Kubernetes cluster that is configured")
    as_of, states = answer or (None, {})
    return ClusterNodes(states, as_of, problem)


def _cluster_source(config: Config, scheduler: str, cluster: str | None) -> ClusterRacks:
    """The cached source of a cluster's node states.

    The topology cache's own lookup will not do: it may wait for a hung controller, and asks nothing if racks are off.
    """
    cache = get_topology_cache(config)
    if scheduler != "slurm":
        cluster = None
    for each in cache.clusters():
        if each.source and (each.scheduler, each.cluster) == (scheduler, cluster):
            return each
    key = cache, scheduler, cluster
    if key in _other_clusters:
        return _other_clusters[key]
    source: RackSource
    if scheduler == KUEUE:
        source = KubernetesRacks(config.kueue or KueueSettings(), config.racks)
    else:
        source = SlurmRacks(config.slurm, config.racks, cluster)
    return _other_clusters.setdefault(key, ClusterRacks(scheduler, cluster, source, None))


class NodeLocation(NamedTuple):
    scheduler: str
    cluster: str | None
    present: Present


def find_node(database: Database | None, config: Config, node: str, cluster: str | None) -> NodeLocation:
    """Finds a node's scheduler and cluster.

    A name is refused only if every scheduler answered, none has it, and no stored job ran on it.
    """
    if not _NAME.fullmatch(node):
        raise WrongCall(f"{shorten(node, 80)!r} is not the name of one node")
    locations, unanswered, known_names = [], [], set[str]()
    for scheduler, configured in _clusters_to_search(config, cluster):
        nodes = cluster_nodes(config, scheduler, configured, COMMAND_WAIT_SECONDS)
        location = NodeLocation(scheduler, configured or _default_cluster_name(config, scheduler), nodes.state_of(node))
        locations.append(location)
        if nodes.as_of is None:
            unanswered.append(location)
        known_names.update(nodes.states)
    found = [each for each in locations if each.present.state]
    if len(found) > 1:
        clusters = listed([each.cluster or each.scheduler for each in found], 20)
        raise WrongCall(f"there is a node {node} on {clusters}; name its cluster")
    if found or unanswered:
        return (found or unanswered)[0]
    if database:
        with database.reading() as connection:
            stored = repairs.clusters_of(connection, node)
        if retired := [each for each in locations if (each.cluster or "") in stored]:
            return retired[0]
    similar = difflib.get_close_matches(node.lower(), sorted(known_names), 3)
    hint = f"; did you mean {' or '.join(similar)}?" if similar else ""
    raise WrongCall(f"the scheduler knows no node {node}{hint}")


def _clusters_to_search(config: Config, name: str | None) -> list[tuple[str, str | None]]:
    """Pairs of scheduler and cluster: the named cluster, or else all that are configured."""
    known = get_topology_cache(config).clusters()
    chosen = [each for each in known if name is None or each.is_named(name, COMMAND_WAIT_SECONDS)]
    if chosen or name is None:
        return [(each.scheduler, each.cluster) for each in chosen]
    if config.slurm.clusters or not _NAME.fullmatch(name) or all(each.scheduler != "slurm" for each in known):
        raise WrongCall(f"no cluster {shorten(name, 80)!r}, but {listed([each.name for each in known], 20)}")
    return [("slurm", name)]


def _default_cluster_name(config: Config, scheduler: str) -> str | None:
    if scheduler not in ("slurm", KUEUE):
        return None
    return _cluster_source(config, scheduler, None).cluster_name(COMMAND_WAIT_SECONDS)
