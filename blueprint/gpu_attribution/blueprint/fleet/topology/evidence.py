"""Hands the engine what is known of a job's racks, as one more piece of evidence."""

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
_OTHER_DOMAINS = 3


def topology_evidence(
    config: Config, attempt: Attempt, suspects: Callable[[], Collection[str]] = tuple
) -> list[EvidenceItem]:
    """None where no domain is known: that is no gap in the evidence."""
    workload, patience = attempt.workload, config.racks.timeout
    if not workload.nodes:
        return []
    racks = get_topology_cache(config).of(workload.scheduler or config.scheduler, workload.cluster)
    whole = racks.domains.get(patience).value or Topology()
    if not any(map(whole.domain_of, workload.nodes)):
        return []
    if terminal_state(workload.state) != "pass":
        present, problem = racks.present.get(patience)
        if present and present[1] and not problem:
            avoided = frozenset(filter(None, map(whole.spell, suspects())))
            whole = replace(whole, as_of=present[0], states=present[1], suspects=avoided)
    return [make_topology_item(whole, workload.nodes, workload.partition, attempt.segment)]


def make_topology_item(
    whole: Topology, nodes: Collection[str], partition: str | None, segment: int | None
) -> EvidenceItem:
    """Only the job's own domains, and a few with room."""
    from gpu_attribution.rules.parsers.topology import state_file

    own = {domain for node in nodes if (domain := whole.domain_of(node))}
    own.update(_roomiest(whole, own, partition) if whole.states else ())
    domains = {name: members for name, members in whole.domains.items() if name in own}
    kept = {node for members in domains.values() for node in members}
    states = {node: whole.states[node] for node in kept & whole.states.keys()}
    part = replace(whole, domains=domains, states=states, suspects=whole.suspects & kept, segment=segment)
    return EvidenceItem.of_text(_HEADER, state_file.dump(part))


def _roomiest(topology: Topology, own: Collection[str], partition: str | None) -> list[str]:
    """Where a slice that must move could go."""
    free = {
        name: sum(topology.is_free(node, partition) for node in nodes)
        for name, nodes in topology.domains.items()
        if name not in own
    }
    return sorted(filter(free.__getitem__, free), key=lambda name: -free[name])[:_OTHER_DOMAINS]
