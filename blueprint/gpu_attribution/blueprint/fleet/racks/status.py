"""Describes a cluster's racks as they are now: the scheduler's node states, plus the suspects from the store."""

from collections import Counter
from collections.abc import Iterator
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
    # The nodes that are idle and not suspect.
    free: int
    suspects: int
    states: dict[str, int]
    nodes: tuple[RackNode, ...]


@dataclass(frozen=True, kw_only=True)
class RackSurvey:
    cluster: str
    source: str | None
    # When the scheduler reported the node states, and why there are no newer ones.
    as_of: datetime | None
    problem: str | None
    racks: tuple[Rack, ...]


def current_topology(
    racks: ClusterRacks, config: Config, database: Database, timeout: float
) -> tuple[Topology, str | None]:
    """Returns the last known topology with node states and suspects, and why it is stale or incomplete, if it is."""
    topology, domains_problem = racks.domains.get(timeout)
    if not (topology and topology.domains):
        return Topology(), domains_problem
    racks.node_states.get(0)  # starts the scheduler's query, which then runs while the store is read
    suspects = topology.own_names(find_nodes_to_avoid(database, config, racks.cluster))
    latest, states_problem = racks.node_states.get(timeout)
    as_of, states = latest or (None, {})
    topology = replace(topology, as_of=as_of if states else None, states=states, suspects=suspects)
    return topology, states_problem or domains_problem


def topology_with_jobs(racks: ClusterRacks, config: Config, database: Database) -> Topology:
    """Returns everything that a placement needs, or raises if any of it is unknown."""
    topology, problem = current_topology(racks, config, database, 4 * config.racks.timeout)
    if problem:
        raise BackendError(f"cannot learn the racks of {racks.name}: {problem}")
    if not topology.domains:
        raise InputError(f"no NVLink domains are known for {racks.name}. {HOW_TO_GIVE_DOMAINS}")
    jobs = racks.source.jobs() if racks.source else ()
    return replace(topology, jobs=tuple(job for job in jobs if any(map(topology.domain_of, job.nodes))))


def describe_racks(cluster: str, topology: Topology, problem: str | None = None) -> RackSurvey:
    racks = tuple(_describe_rack(topology, domain) for domain in topology.domains)
    return RackSurvey(cluster=cluster, source=topology.source, as_of=topology.as_of, problem=problem, racks=racks)


def _describe_rack(topology: Topology, domain: str) -> Rack:
    states = {node: topology.state_of(node) for node in topology.domains[domain]}
    suspects = topology.suspects & states.keys()
    return Rack(
        name=domain,
        size=len(states),
        free=sum(map(topology.is_free, states)),
        suspects=len(suspects),
        states=dict(sorted(Counter(each.state for each in states.values()).items())),
        nodes=tuple(RackNode(node, each.state, each.reason, node in suspects) for node, each in states.items()),
    )


def estimate_unavailability(config: Config, database: Database, cluster: str | None) -> tuple[float, slices.Basis]:
    """Returns the share of node time out of service, and whether it is measured or assumed."""
    measured = measured_unavailability(database, cluster, settings=config.fleet)
    return (slices.ASSUMED_UNAVAILABLE, "assumed") if measured is None else (measured, "measured")


def check_racks(config: Config) -> Iterator[Check]:
    """Reports to `attribution check` which NVLink domains were found. Most clusters have none, which is fine."""
    clusters = get_topology_cache(config).clusters() if config.racks.enabled else []
    for racks in clusters:
        yield _check_cluster(racks, config, one_of_several=len(clusters) > 1)


def _check_cluster(racks: ClusterRacks, config: Config, *, one_of_several: bool) -> Check:
    subject = f"racks of {racks.name}" if one_of_several else "racks"
    timeout = 4 * config.racks.timeout
    topology, problem = racks.domains.get(timeout)
    if problem and config.racks.file:
        return Check(subject, "failed", problem, "Correct racks.file, or the file that it names.")
    if not (topology and topology.domains):
        why = f" ({problem})." if problem else f". {HOW_TO_GIVE_DOMAINS}"
        return Check(subject, "ok", f"no NVLink domains found, so no spare is named{why}")
    nodes = topology.node_domains
    found = (
        f"{plural(len(topology.domains), 'NVLink domain')} with {plural(len(nodes), 'node')}, from {topology.source}"
    )
    latest, problem = racks.node_states.get(timeout)
    if problem or not latest:
        return Check(subject, "warning", f"{found}; {problem}", "Without the nodes' states, no spare is named.")
    _, states = latest
    unlisted = [node for node in nodes if node not in states]
    file_covers_other_clusters = config.racks.file and one_of_several and len(unlisted) < len(nodes)
    if racks.source and unlisted and not file_covers_other_clusters:
        fix = "Spell nodes as the scheduler does. On Slurm, a node must be in a partition."
        return Check(subject, "warning", f"{found}; the scheduler does not list {listed(unlisted)}", fix)
    return Check(subject, "ok", found)
