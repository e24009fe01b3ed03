"""Which nodes share an NVLink domain, with their states and running jobs at one moment."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Literal

from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.model.hosts import short_name
from gpu_attribution.engine.model.inputs import NodeState
from gpu_attribution.engine.text.wording import natural_order, printable, shorten

JobKind = Literal["checkpointing", "interactive", "other"]


@dataclass(frozen=True, kw_only=True)
class RunningJob:
    id: str
    nodes: tuple[str, ...]
    # Only a checkpointing job is ever preempted.
    kind: JobKind = "other"
    # GPU-hours that its preemption would lose.
    cost: float = 0.0
    name: str | None = None
    user: str | None = None


@dataclass(frozen=True, kw_only=True)
class Topology:
    domains: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The command, label or file that the domains came from.
    source: str | None = None
    scheduler: str | None = None
    # Whether the scheduler knows these domains too, and so can keep a job's slices within them.
    enforced: bool = False
    as_of: datetime | None = None
    # Empty if the scheduler was not asked.
    states: Mapping[str, NodeState] = field(default_factory=dict)
    suspects: frozenset[str] = frozenset()
    jobs: tuple[RunningJob, ...] = ()
    # The slice size that the job under diagnosis asked for.
    segment: int | None = None

    @cached_property
    def node_domains(self) -> dict[str, str]:
        return {node: name for name, nodes in self.domains.items() for node in nodes}

    def own_name(self, node: str) -> str | None:
        """This topology's name for a node, which a log may give with or without its DNS domain."""
        return node if node in self.node_domains else self._by_short_name.get(short_name(node).lower())

    def own_names(self, nodes: Iterable[str | None]) -> frozenset[str]:
        """This topology's names for those of the nodes that it knows."""
        return frozenset(name for node in nodes if node and (name := self.own_name(node)))

    def domain_of(self, node: str) -> str | None:
        return self.node_domains.get(self.own_name(node) or "")

    def state_of(self, node: str) -> NodeState:
        return self.states.get(node) or NodeState("unknown")

    def is_free(self, node: str, partition: str | None = None) -> bool:
        state = self.state_of(node)
        return state.state == "idle" and state.serves(partition) and node not in self.suspects

    @cached_property
    def _by_short_name(self) -> dict[str, str]:
        names = {node: short_name(node).lower() for node in self.node_domains}
        uses = Counter(names.values())
        return {short: node for node, short in names.items() if uses[short] == 1}


def group_by_domain(members: Iterable[tuple[str, str]]) -> dict[str, tuple[str, ...]]:
    """Groups (domain, node) pairs by domain, in natural order. Raises ValueError for a node in two domains."""
    domain_by_node: dict[str, str] = {}
    for name, node in members:
        if domain_by_node.setdefault(node, name) != name:
            raise ValueError(shorten(printable(f"{node} is in two domains, {domain_by_node[node]} and {name}"), 300))
    domains = group_by(sorted(domain_by_node, key=natural_order), domain_by_node.__getitem__)
    return {printable(name): tuple(domains[name]) for name in sorted(domains, key=natural_order)}
