"""Turns what is known of a job's racks into an item of its evidence."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.fleet.topology.cache import get_topology_cache
from gpu_attribution.rules.parsers.job_states import terminal_state
from gpu_attribution.rules.parsers.topology.model import Topology

_HEADER = Header(source="nvlink-domains.json", kind="fact", collector="topology", first_line=None)
_MAX_OTHER_DOMAINS = 3


def topology_evidence(
    config: Config, attempt: Attempt, suspects: Callable[[], Collection[str]] = tuple
) -> list[EvidenceItem]:
    """Returns one item, or none if no node of the job is in a known domain. That is not a gap in coverage."""
    workload, timeout = attempt.workload, config.racks.timeout
    if not workload.nodes:
        return []
    racks = get_topology_cache(config).for_cluster(workload.scheduler or config.scheduler, workload.cluster)
    topology = racks.domains.get(timeout).value or Topology()
    if not any(map(topology.domain_of, workload.nodes)):
        return []
    if terminal_state(workload.state) != "pass":
        latest, problem = racks.node_states.get(timeout)
        as_of, states = latest or (None, {})
        if states and not problem:
            topology = replace(topology, as_of=as_of, states=states, suspects=topology.own_names(suspects()))
    return [make_topology_item(topology, workload.nodes, workload.partition, attempt.segment)]


def make_topology_item(
    topology: Topology, nodes: Collection[str], partition: str | None, segment: int | None
) -> EvidenceItem:
    """Keeps only the job's own domains, and the few with most free nodes, to which a slice could move."""
    from gpu_attribution.rules.parsers.topology import state_file

    wanted = {domain for node in nodes if (domain := topology.domain_of(node))}
    if topology.states:
        others = {node: name for node, name in topology.node_domains.items() if name not in wanted}
        free = Counter(name for node, name in others.items() if topology.is_free(node, partition))
        wanted.update(name for name, _ in free.most_common(_MAX_OTHER_DOMAINS))
    domains = {name: members for name, members in topology.domains.items() if name in wanted}
    kept = {node for members in domains.values() for node in members}
    states = {node: topology.states[node] for node in kept & topology.states.keys()}
    part = replace(topology, domains=domains, states=states, suspects=topology.suspects & kept, segment=segment)
    return EvidenceItem.of_text(_HEADER, state_file.dump(part))
