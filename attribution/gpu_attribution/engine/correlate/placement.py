"""Puts every event on its node, and maps ranks to nodes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations, starmap
from operator import attrgetter
from typing import TypeVar

from gpu_attribution.engine.model.artifacts import Artifact
from gpu_attribution.engine.model.diagnosis import Workload
from gpu_attribution.engine.model.events import Event, Source
from gpu_attribution.engine.model.hosts import Hosts, is_named_like_a_machine, may_be_one_host, short_name

V = TypeVar("V")
# A line with this tag is about some other node than the one that printed it.
ELSEWHERE = "elsewhere"
# The tags of a scheduler's lines, which name nodes as the scheduler does.
_SCHEDULERS = frozenset({"slurm", "kueue"})


class Placement:
    """Where ranks ran: as the logs show it, else as schedulers usually place them, in blocks along the node list."""

    def __init__(self, workload: Workload, events: Sequence[Event]) -> None:
        self._nodes = workload.nodes
        # A line that mentions a fault may quote another rank's prefix too.
        seen = [event for event in events if event.from_job and not event.signature.mentioned]
        speakers = dict.fromkeys(map(attrgetter("rank", "task", "node"), seen))
        self._task_nodes = _agreed((task, node) for _, task, node in speakers)
        self._rank_tasks = _agreed((rank, task) for rank, task, _ in speakers)
        self._rank_nodes = _agreed((rank, node or _get(self._task_nodes, task)) for rank, task, node in speakers)
        sizes = [size for event in events if event.signature.role == "fact" if (size := event.number("world_size"))]
        self.stated_world_size = max(sizes, default=None)
        self.world_size = self.stated_world_size or workload.gpu_count
        if self.world_size and max((rank or 0 for rank, _, _ in speakers), default=0) >= self.world_size:
            self.world_size = None
        per_node, spare = divmod(self.world_size or 0, len(self._nodes) or 1)
        # Kubernetes places pods in no order.
        self._per_node = per_node if self._nodes and not spare and workload.scheduler != "kueue" else 0
        if any(self._by_block(rank) != node for rank, node in self._rank_nodes.items()):
            self._per_node = 0
        pairs = self._rank_tasks.items()
        # Launchers run one to a node, so several tasks on one node are ranks.
        crowded = len(set(self._task_nodes.values())) < len(self._task_nodes) or any("tasks" in e.fields for e in seen)
        beyond_zero = any(rank for rank, _ in pairs)  # rank 0 is task 0 either way
        self.tasks_are_ranks = (crowded or beyond_zero) and all(rank == task for rank, task in pairs)
        # srun numbers tasks along the node list, so with one launcher per node a label names its node.
        self._task_per_node = (
            bool(pairs and self._per_node)
            and all(task == rank // self._per_node for rank, task in pairs)
            and all(self._nodes[task : task + 1] == (node,) for task, node in self._task_nodes.items())
        )

    def node_of(self, rank: int | None, task: int | None = None) -> tuple[str | None, bool]:
        """The node, and whether it is only assumed."""
        if len(self._nodes) == 1:
            return self._nodes[0], False
        task = _get(self._rank_tasks, rank) if task is None else task
        if node := _get(self._rank_nodes, rank) or _get(self._task_nodes, task):
            return node, False
        if self._task_per_node and task is not None and task < len(self._nodes):
            return self._nodes[task], False
        node = None if rank is None else self._by_block(rank)
        return node, node is not None

    def _by_block(self, rank: int | None) -> str | None:
        if rank is None or not self._per_node or rank // self._per_node >= len(self._nodes):
            return None
        return self._nodes[rank // self._per_node]


def place(
    workload: Workload, sources: Sequence[Source], events: Sequence[Event], current: Sequence[Event]
) -> Placement:
    """Give `events` their nodes. Only the `current` ones, those of this attempt, say where its ranks ran."""
    hosts = Hosts(workload.nodes, _namesakes(workload, sources, events))
    spell, allocated = cache(hosts.canonical_name), cache(hosts.allocated)
    if not workload.nodes:
        _forget_pod_names(workload, sources, events)
    _place_sources(workload, hosts, sources, {name for event in events if event.node and (name := spell(event.node))})
    whole_job = _is_one_log_of_many_nodes(workload, sources, events)

    for event in events:
        source = event.source
        node = spell(event.node) if event.node else None
        if node and workload.nodes and not allocated(node):
            # A container, or a host whose own name is not the scheduler's, calls itself something else.
            renamed = source.hosts == {node} and source.node and allocated(source.node)
            node = None if event.from_job or renamed else node
        by_path = whole_job and source.log_class == "job" and node is None and not source.stated_node
        if by_path and (event.rank is not None or event.task is not None):
            event.node = None
        else:
            event.node = node or (source.node if len(source.hosts) <= 1 else None)
            event.node_assumed = bool(by_path and event.node and workload.nodes)

    placement = Placement(workload, current)
    node_of = cache(placement.node_of)
    for event in current:
        if ELSEWHERE in event.tags:
            event.node = event.rank = event.task = None
        if event.node is None and event.source.log_class != "controller":
            event.node, event.node_assumed = node_of(event.rank, event.task)
    return placement


def _forget_pod_names(workload: Workload, sources: Sequence[Source], events: Sequence[Event]) -> None:
    """A process in a pod or a container calls that its host. With no list of nodes, other evidence must tell."""
    own = [event for event in events if event.node and event.from_job and _SCHEDULERS.isdisjoint(event.tags)]
    if not own:
        return
    by_others = {event.node for event in set(events).difference(own) if event.node and not event.signature.mentioned}
    known = Hosts([*by_others, *(name for source in sources for name in (*source.hosts, source.stated_node) if name)])
    on_kubernetes = workload.scheduler in ("kueue", "kubernetes") or any(
        "kueue" in event.tags or event.first.raw.startswith(b"[pod/") for event in events
    )

    @cache
    def is_a_node(name: str) -> bool:
        return known.is_named_like_a_node(name) or (not on_kubernetes and is_named_like_a_machine(name))

    for event in own:
        if not is_a_node(event.node or ""):
            event.node = None


def _namesakes(workload: Workload, sources: Sequence[Source], events: Sequence[Event]) -> set[str]:
    """Where system logs show one short name in several domains: all but the one that the job or its cluster names."""
    logged = {event.node for event in events if event.node and event.source.log_class == "node"}
    by_short_name: defaultdict[str, set[str]] = defaultdict(set)
    for name in logged.union(*(source.hosts for source in sources if source.log_class == "node")):
        if short_name(name) != name:
            by_short_name[short_name(name).lower()].add(name.lower())
    clashes = [names for names in by_short_name.values() if not all(starmap(may_be_one_host, combinations(names, 2)))]
    if not clashes:
        return set()
    stated = {*workload.nodes, *(event.node for event in events if event.node and event.from_job)}
    domains = {name for name in stated if short_name(name) != name}
    cluster = (workload.cluster or "").lower()
    return {
        name
        for names in clashes
        for name in names
        if cluster not in name.split(".")[1:] and not any(may_be_one_host(name, own) for own in domains)
    }


def place_artifacts(workload: Workload, artifacts: Sequence[Artifact[object]], logs: Sequence[Source]) -> None:
    """A file's name is a node's only if it is known as one, or looks like one: `dump_12` is a rank's."""
    strict = {replace(each.source, log_class="job"): each.source for each in artifacts}
    for source, node in (
        Hosts(workload.nodes).nodes_in_paths(list(strict), {log.node for log in logs if log.node}).items()
    ):
        strict[source].node = node


def _place_sources(workload: Workload, hosts: Hosts, sources: Sequence[Source], named: set[str]) -> None:
    node_logs = [source for source in sources if source.log_class == "node"]
    for source, node in hosts.nodes_in_paths(node_logs, named).items():
        source.hosts = frozenset(filter(None, map(hosts.canonical_name, source.hosts)))
        host = next(iter(source.hosts)) if len(source.hosts) == 1 else None
        # A host's own name may not be the scheduler's; but one named like the job's nodes, or in the path, is itself.
        alias = node and hosts.allocated(node) and host and not (hosts.is_named_like_a_node(host) or host in source.log)
        source.node = node if alias else host or node
    named = named | {source.node for source in node_logs if source.node}
    for source, node in hosts.nodes_in_paths(
        [source for source in sources if source.log_class == "job"], named
    ).items():
        source.node = hosts.allocated(node) if node and workload.nodes else node


def _is_one_log_of_many_nodes(workload: Workload, sources: Sequence[Source], events: Sequence[Event]) -> bool:
    """A job's only log under a node's name may be the whole job's, kept on its first node."""
    if len({source.node for source in sources if source.log_class == "job"} - {None}) != 1:
        return False
    if workload.nodes:
        return len(workload.nodes) > 1
    own = [event for event in events if event.from_job]
    return len({event.task for event in own} - {None}) > 1 or len({event.node for event in own} - {None}) > 1


def _agreed(pairs: Iterable[tuple[int | None, V | None]]) -> dict[int, V]:
    """The keys that always came with the same value."""
    distinct = [(key, value) for key, value in dict.fromkeys(pairs) if key is not None and value is not None]
    counts = Counter(key for key, _ in distinct)
    return {key: value for key, value in distinct if counts[key] == 1}


def _get(known: dict[int, V], key: int | None) -> V | None:
    return None if key is None else known.get(key)
