"""What a node's scheduler says of it now. Nobody waits for that longer than they choose, and it is never an error."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.settings.backends import KUEUE, KueueSettings
from gpu_attribution.blueprint.fleet.topology.cache import ClusterRacks, RackSource, get_topology_cache
from gpu_attribution.blueprint.fleet.topology.kubernetes import KubernetesRacks
from gpu_attribution.blueprint.fleet.topology.slurm import SlurmRacks
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import repairs
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.inputs import NodeState, State
from gpu_attribution.engine.text.wording import listed, shorten

# Seconds. Only the first to ask waits at all.
PAGE_WAIT_SECONDS = 0.5
COMMAND_WAIT_SECONDS = 5

_FRESH = timedelta(minutes=5)


@dataclass(frozen=True, kw_only=True)
class Present:
    # None if the scheduler has never told.
    state: State | None = None
    reason: str | None = None
    as_of: datetime | None = None
    # Why there is no state, or no newer one.
    problem: str | None = None

    @property
    def is_fresh(self) -> bool:
        return bool(self.state and self.as_of and datetime.now(UTC) - self.as_of < _FRESH)

    @property
    def out_of_service(self) -> bool:
        return self.is_fresh and self.state in ("drained", "down")

    @property
    def in_words(self) -> str:
        if not (self.state and self.as_of):
            return f"state not known: {self.problem}"
        state = "in service" if self.state == "unknown" else self.state
        reason, problem = f" ({self.reason})" * bool(self.reason), f"; since then: {self.problem}" * bool(self.problem)
        return f"{state}{reason} as of {self.as_of:%Y-%m-%d %H:%M:%S} UTC{problem}"


class ClusterNodes(NamedTuple):
    """A cluster's nodes."""

    states: Mapping[str, NodeState]
    as_of: datetime | None
    problem: str | None

    def of(self, node: str) -> Present:
        if (found := self.states.get(node)) is None:
            return Present(problem=self.problem or "the scheduler lists no node of this name")
        return Present(state=found.state, reason=found.reason, as_of=self.as_of, problem=self.problem)


def cluster_nodes(config: Config, scheduler: str | None, cluster: str | None, patience: float) -> ClusterNodes:
    if scheduler not in ("slurm", KUEUE):
        return ClusterNodes({}, None, "the job is not from Slurm or Kueue, so neither was asked")
    asked = cluster_of(config, scheduler, cluster)
    answer, problem = asked.present.get(patience)
    if answer and scheduler == KUEUE and cluster and not asked.is_called(cluster, patience):
        return ClusterNodes({}, None, f"{cluster} is not the Kubernetes cluster that is configured")
    as_of, states = answer or (None, {})
    return ClusterNodes(states, as_of, problem)


_beyond_the_atlas: dict[tuple[object, str, str | None], ClusterRacks] = {}


def cluster_of(config: Config, scheduler: str, cluster: str | None) -> ClusterRacks:
    """Not by `Atlas.of`, which may wait for a hung controller to tell its name, and asks nothing if racks are off."""
    atlas, cluster = get_topology_cache(config), cluster if scheduler == "slurm" else None
    for each in atlas.clusters():
        if each.source and (each.scheduler, each.cluster) == (scheduler, cluster):
            return each
    key = atlas, scheduler, cluster
    return _beyond_the_atlas.get(key) or _beyond_the_atlas.setdefault(
        key, ClusterRacks(scheduler, cluster, _source(config, scheduler, cluster), None)
    )


def _source(config: Config, scheduler: str, cluster: str | None) -> RackSource:
    if scheduler == KUEUE:
        return KubernetesRacks(config.kueue or KueueSettings(), config.racks)
    return SlurmRacks(config.slurm, config.racks, cluster)


# It goes into paths, queries and commands.
_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)


class NodeLocation(NamedTuple):
    scheduler: str
    cluster: str | None
    present: Present


def find_node(database: Database | None, config: Config, node: str, cluster: str | None) -> NodeLocation:
    """A name is refused only if every scheduler answered, none has it, and no stored job ran on it."""
    if not _NAME.fullmatch(node):
        raise WrongCall(f"{shorten(node, 80)!r} is not the name of one node")
    places, names = [], set[str]()
    for scheduler, configured in _clusters(config, cluster):
        roster = cluster_nodes(config, scheduler, configured, COMMAND_WAIT_SECONDS)
        place = NodeLocation(scheduler, configured or _own_name(config, scheduler), roster.of(node))
        places.append((place, roster.as_of is not None))
        names.update(roster.states)
    if len(found := [place for place, _ in places if place.present.state]) > 1:
        clusters = listed([each.cluster or each.scheduler for each in found], 20)
        raise WrongCall(f"there is a node {node} on {clusters}; name its cluster")
    if found := found or [place for place, answered in places if not answered]:
        return found[0]
    if database:
        with database.reading() as connection:
            stored = repairs.clusters_of(connection, node)
        if retired := [place for place, _ in places if (place.cluster or "") in stored]:
            return retired[0]
    close = difflib.get_close_matches(node.lower(), sorted(names), 3)
    raise WrongCall(f"the scheduler knows no node {node}" + (f"; did you mean {' or '.join(close)}?" if close else ""))


def _clusters(config: Config, name: str | None) -> list[tuple[str, str | None]]:
    known = get_topology_cache(config).clusters()
    if name is None:
        return [(each.scheduler, each.cluster) for each in known]
    if named := [each for each in known if each.is_called(name, COMMAND_WAIT_SECONDS)]:
        return [(each.scheduler, each.cluster) for each in named]
    if config.slurm.clusters or not _NAME.fullmatch(name) or all(each.scheduler != "slurm" for each in known):
        raise WrongCall(f"no cluster {shorten(name, 80)!r}, but {listed([each.name for each in known], 20)}")
    return [("slurm", name)]


def _own_name(config: Config, scheduler: str) -> str | None:
    return (
        cluster_of(config, scheduler, None).own_name(COMMAND_WAIT_SECONDS) if scheduler in ("slurm", "kueue") else None
    )
