"""A cluster's racks as they are now, with what the store knows of their nodes."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime

from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.fleet.racks import slices
from gpu_attribution.blueprint.fleet.reliability.availability import measured_unavailability
from gpu_attribution.blueprint.fleet.suspects.survey import find_nodes_to_avoid
from gpu_attribution.blueprint.fleet.topology.cache import ClusterRacks, get_topology_cache
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.engine import InputError
from gpu_attribution.engine.model.inputs import State
from gpu_attribution.engine.text.wording import listed, plural
from gpu_attribution.rules.parsers.topology.model import Topology

HOW_TO_GIVE_DOMAINS = (
    "They come from Slurm's block topology, the nvidia.com/gpu.clique node label, or the file named by racks.file."
)


@dataclass(frozen=True)
class RackNode:
    name: str
    state: State
    reason: str | None
    suspect: bool


@dataclass(frozen=True, kw_only=True)
class Rack:
    name: str
    size: int
    # Idle, and not suspect.
    free: int
    suspects: int
    states: dict[str, int]
    nodes: tuple[RackNode, ...]


@dataclass(frozen=True, kw_only=True)
class RackSurvey:
    cluster: str
    source: str | None
    # When the scheduler gave the nodes' states, and why it has given no later ones.
    as_of: datetime | None
    problem: str | None
    racks: tuple[Rack, ...]


def current_topology(
    racks: ClusterRacks, config: Config, database: Database, patience: float
) -> tuple[Topology, str | None]:
    """The last that is known, and why it is no newer or no more."""
    fleet, problem = racks.domains.get(patience)
    if not (fleet and fleet.domains):
        return Topology(), problem
    racks.present.get(0)  # so that the scheduler works while the store does
    suspects = frozenset(filter(None, map(fleet.spell, find_nodes_to_avoid(database, config, racks.cluster))))
    present, late = racks.present.get(patience)
    as_of, states = present if present and present[1] else (None, {})
    return replace(fleet, as_of=as_of, states=states, suspects=suspects), late or problem


def topology_with_jobs(racks: ClusterRacks, config: Config, database: Database) -> Topology:
    """All that a placement needs, or an error."""
    fleet, problem = current_topology(racks, config, database, 4 * config.racks.timeout)
    if problem:
        raise BackendError(f"cannot learn the racks of {racks.name}: {problem}")
    if not fleet.domains:
        raise InputError(f"no NVLink domains are known for {racks.name}. {HOW_TO_GIVE_DOMAINS}")
    jobs = racks.source.jobs() if racks.source else ()
    return replace(fleet, jobs=tuple(job for job in jobs if any(map(fleet.domain_of, job.nodes))))


def describe_racks(name: str, fleet: Topology, problem: str | None = None) -> RackSurvey:
    racks = tuple(_rack(fleet, domain, nodes) for domain, nodes in fleet.domains.items())
    return RackSurvey(cluster=name, source=fleet.source, as_of=fleet.as_of, problem=problem, racks=racks)


def estimate_unavailability(config: Config, database: Database, cluster: str | None) -> tuple[float, slices.Basis]:
    measured = measured_unavailability(database, cluster, settings=config.fleet)
    return (slices.ASSUMED_UNAVAILABLE, "assumed") if measured is None else (min(measured, 1.0), "measured")


def _rack(fleet: Topology, name: str, members: Iterable[str]) -> Rack:
    states = {node: fleet.state_of(node) for node in members}
    return Rack(
        name=name,
        size=len(states),
        free=sum(map(fleet.is_free, states)),
        suspects=len(fleet.suspects & states.keys()),
        states=dict(sorted(Counter(each.state for each in states.values()).items())),
        nodes=tuple(RackNode(node, each.state, each.reason, node in fleet.suspects) for node, each in states.items()),
    )


def check_racks(config: Config) -> Iterator[Check]:
    clusters = get_topology_cache(config).clusters() if config.racks.enabled else []
    for racks in clusters:
        yield _check(f"racks of {racks.name}" if len(clusters) > 1 else "racks", racks, config)


def _check(subject: str, racks: ClusterRacks, config: Config) -> Check:
    patience = 4 * config.racks.timeout
    fleet, problem = racks.domains.get(patience)
    if problem and config.racks.file:
        return Check(subject, "failed", problem, "Correct racks.file, or the file that it names.")
    if not (fleet and fleet.domains):
        why = f" ({problem})." if problem else f". {HOW_TO_GIVE_DOMAINS}"
        return Check(subject, "ok", f"no NVLink domains found, so no spare is named{why}")
    found = f"{plural(len(fleet.domains), 'NVLink domain')} with {plural(len(fleet.node_domains), 'node')}"
    found += f", from {fleet.source}"
    present, problem = racks.present.get(patience)
    if problem or not present:
        return Check(subject, "warning", f"{found}; {problem}", "Without the nodes' states, no spare is named.")
    if racks.source and (unknown := [node for node in fleet.node_domains if node not in present[1]]):
        # One file may serve several clusters.
        shared = (
            config.racks.file
            and len(get_topology_cache(config).clusters()) > 1
            and len(unknown) < len(fleet.node_domains)
        )
        if not shared:
            fix = "Spell nodes as the scheduler does. On Slurm, a node must be in a partition."
            return Check(subject, "warning", f"{found}; the scheduler does not list {listed(unknown)}", fix)
    return Check(subject, "ok", found)
