"""Which nodes share an NVLink domain, and what was known of them at one time."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Literal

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
    # Where the domains were learnt.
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

    def spell(self, node: str) -> str | None:
        """This topology's name for a node, which a log may give in full or short."""
        return node if node in self.node_domains else self._by_short_name.get(short_name(node).lower())

    def domain_of(self, node: str) -> str | None:
        return self.node_domains.get(self.spell(node) or "")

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


def grouped(members: Iterable[tuple[str, str]]) -> dict[str, tuple[str, ...]]:
    """From pairs of a domain and a node, in an order that does not depend on theirs."""
    homes: dict[str, str] = {}
    for name, node in members:
        if homes.setdefault(node, name) != name:
            raise ValueError(shorten(printable(f"{node} is in two domains, {homes[node]} and {name}"), 300))
    domains: dict[str, list[str]] = {name: [] for name in sorted(set(homes.values()), key=natural_order)}
    for node in sorted(homes, key=natural_order):
        domains[homes[node]].append(node)
    return {printable(name): tuple(nodes) for name, nodes in domains.items()}
