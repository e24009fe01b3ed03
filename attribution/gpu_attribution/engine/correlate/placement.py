"""Puts every event on its node, and maps ranks to nodes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations, starmap
from operator import attrgetter
from typing import Any, TypeVar

from gpu_attribution.engine.model.artifacts import Artifact
from gpu_attribution.engine.model.diagnosis import Workload
from gpu_attribution.engine.model.events import Event, Source
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.model.hosts import Hosts, is_named_like_a_machine, may_be_one_host, short_name
from gpu_attribution.engine.model.inputs import Platforms

V = TypeVar("V")
# A line with this tag is about some other node than the one that printed it.
WHOLE_JOB = "whole-job"


class Placement:
    """Where ranks ran: as the logs show it, else as schedulers usually place them, in blocks along the node list."""

    def __init__(self, workload: Workload, events: Sequence[Event], platforms: Platforms) -> None:
        self._nodes = workload.nodes
        # A line that only mentions a fault may quote another rank's prefix too.
        reports = [event for event in events if event.from_job and not event.signature.mentioned]
        writers = dict.fromkeys(map(attrgetter("rank", "task", "node"), reports))
        self._task_nodes = _consistent((task, node) for _, task, node in writers)
        self._rank_tasks = _consistent((rank, task) for rank, task, _ in writers)
        self._rank_nodes = _consistent((rank, node or self._task_nodes.get(task)) for rank, task, node in writers)

        sizes = (event.number("world_size") for event in events if event.signature.role == "fact")
        self.stated_world_size = max(filter(None, sizes), default=None)
        self.world_size = self.stated_world_size or workload.gpu_count
        # The job has at least this many ranks, by the highest that a label or a launcher's summary shows.
        self.known_ranks = 1 + max((rank for rank, _, _ in writers if rank is not None), default=-1)
        if self.world_size and self.known_ranks > self.world_size:
            self.world_size = None
        self.known_ranks = self.world_size or self.known_ranks

        # It is 0 unless the ranks may lie in equal blocks, and no line contradicts that.
        self._ranks_per_node = 0
        if self._nodes and workload.scheduler not in platforms.unordered_schedulers:
            per_node, remainder = divmod(self.world_size or 0, len(self._nodes))
            self._ranks_per_node = 0 if remainder else per_node
        if any(self._node_by_block(rank) != node for rank, node in self._rank_nodes.items()):
            self._ranks_per_node = 0

        pairs = self._rank_tasks.items()
        # A node runs only one launcher, so several tasks on one node are ranks.
        tasks_share_a_node = len(set(self._task_nodes.values())) < len(self._task_nodes)
        tasks_share_a_node = tasks_share_a_node or any("tasks" in event.fields for event in reports)
        has_other_ranks = any(rank for rank, _ in pairs)  # rank 0 is task 0 either way
        self.tasks_are_ranks = (tasks_share_a_node or has_other_ranks) and all(rank == task for rank, task in pairs)
        # srun numbers tasks along the node list, so with one launcher per node a task's label names its node.
        self._has_one_task_per_node = (
            bool(pairs and self._ranks_per_node)
            and all(task == rank // self._ranks_per_node for rank, task in pairs)
            and all(self._nodes[task : task + 1] == (node,) for task, node in self._task_nodes.items())
        )

    def node_of(self, rank: int | None, task: int | None = None) -> tuple[str | None, bool]:
        """The node, and whether it is only assumed."""
        if len(self._nodes) == 1:
            return self._nodes[0], False
        task = self._rank_tasks.get(rank) if task is None else task
        if node := self._rank_nodes.get(rank) or self._task_nodes.get(task):
            return node, False
        if self._has_one_task_per_node and task is not None and task < len(self._nodes):
            return self._nodes[task], False
        node = self._node_by_block(rank)
        return node, node is not None

    def common_node(self, ranks: Iterable[int]) -> str | None:
        """The node that all the ranks ran on, if there is one."""
        nodes = {self.node_of(rank)[0] for rank in ranks}
        return nodes.pop() if len(nodes) == 1 else None

    def _node_by_block(self, rank: int | None) -> str | None:
        if rank is None or not self._ranks_per_node or rank // self._ranks_per_node >= len(self._nodes):
            return None
        return self._nodes[rank // self._ranks_per_node]


def place(
    workload: Workload, sources: Sequence[Source], events: Sequence[Event], current: list[Event], platforms: Platforms
) -> Placement:
    """Sets the node of each source and event. Only the `current` events, this attempt's, show where its ranks ran."""
    hosts = Hosts(workload.nodes, _find_namesakes(workload, sources, events))
    canonical_name, allocated = cache(hosts.canonical_name), cache(hosts.allocated)
    if not workload.nodes:
        _forget_pod_names(workload, sources, events, platforms)
    named_in_logs = {canonical_name(event.node) for event in events if event.node}
    _place_sources(workload, hosts, sources, set(filter(None, named_in_logs)))
    is_whole_job_log = _may_be_one_log_of_many_nodes(workload, sources, events)

    for event in events:
        source = event.source
        node = canonical_name(event.node) if event.node else None
        if node and workload.nodes and not allocated(node):
            # A container, or a host that the scheduler knows by another name, logs a name that is no node's.
            is_alias = source.hosts == {node} and source.node and allocated(source.node)
            node = None if event.from_job or is_alias else node
        has_only_a_path = is_whole_job_log and source.log_class == "job" and node is None and not source.stated_node
        if has_only_a_path and (event.rank is not None or event.task is not None):
            event.node = None
        else:
            event.node = node or (source.node if len(source.hosts) <= 1 else None)
            event.node_assumed = bool(has_only_a_path and event.node and workload.nodes)

    placement = Placement(workload, current, platforms)
    node_of = cache(placement.node_of)
    for event in current:
        if WHOLE_JOB in event.tags:
            event.node = event.rank = event.task = None
        if event.node is None and event.source.log_class != "controller":
            event.node, event.node_assumed = node_of(event.rank, event.task)
    return placement


def place_artifacts(workload: Workload, artifacts: Sequence[Artifact[object]], logs: Sequence[Source]) -> None:
    """Sets each artifact's node by the stricter rules for job logs, because a name like `dump_12` is a rank's."""
    originals = {replace(artifact.source, log_class="job"): artifact.source for artifact in artifacts}
    nodes = Hosts(workload.nodes).nodes_in_paths(list(originals), {log.node for log in logs if log.node})
    for source, node in nodes.items():
        originals[source].node = node


def _forget_pod_names(
    workload: Workload, sources: Sequence[Source], events: Sequence[Event], platforms: Platforms
) -> None:
    """A process in a pod logs the pod's name as its host. With no node list, other evidence must tell them apart."""
    named = [event for event in events if event.node]
    # A scheduler's own messages name nodes correctly.
    by_processes = {event for event in named if event.from_job and platforms.scheduler_tags.isdisjoint(event.tags)}
    if not by_processes:
        return
    known_nodes = {event.node for event in named if event not in by_processes and not event.signature.mentioned}
    for source in sources:
        known_nodes.update(source.hosts, [source.stated_node])
    known = Hosts(list(filter(None, known_nodes)))
    runs_in_pods = workload.scheduler in platforms.pod_schedulers or any(
        not platforms.pod_schedulers.isdisjoint(event.tags) or event.first.raw.startswith(platforms.pod_line_prefixes)
        for event in events
    )

    @cache
    def is_a_node(name: str) -> bool:
        return known.is_named_like_a_node(name) or (not runs_in_pods and is_named_like_a_machine(name))

    for event in by_processes:
        if not is_a_node(event.node or ""):
            event.node = None


def _find_namesakes(workload: Workload, sources: Sequence[Source], events: Sequence[Event]) -> set[str]:
    """System logs may show one short name in several domains. These are the hosts that are not the job's."""
    logged = {event.node for event in events if event.node and event.source.log_class == "node"}
    logged.update(*(source.hosts for source in sources if source.log_class == "node"))
    by_short_name = group_by({name.lower() for name in logged if short_name(name) != name}, short_name)
    clashes = [names for names in by_short_name.values() if not all(starmap(may_be_one_host, combinations(names, 2)))]
    if not clashes:
        return set()
    job_hosts = {*workload.nodes, *(event.node for event in events if event.node and event.from_job)}
    full_names = {name for name in job_hosts if short_name(name) != name}
    cluster = (workload.cluster or "").lower()

    def belongs_to_the_job(name: str) -> bool:
        return cluster in name.split(".")[1:] or any(may_be_one_host(name, own) for own in full_names)

    return {name for name in set().union(*clashes) if not belongs_to_the_job(name)}


def _place_sources(workload: Workload, hosts: Hosts, sources: Sequence[Source], named_in_logs: set[str]) -> None:
    node_logs = [source for source in sources if source.log_class == "node"]
    for source, path_node in hosts.nodes_in_paths(node_logs, named_in_logs).items():
        source.hosts = frozenset(filter(None, map(hosts.canonical_name, source.hosts)))
        host = next(iter(source.hosts)) if len(source.hosts) == 1 else None
        source.node = host or path_node
        # The host may be the path's node under another name, unless it is named like a node or is in the path itself.
        may_be_alias = host and path_node and hosts.allocated(path_node)
        if host and may_be_alias and not (hosts.is_named_like_a_node(host) or host in source.log):
            source.node = path_node
    job_logs = [source for source in sources if source.log_class == "job"]
    named_in_logs = named_in_logs | {source.node for source in node_logs if source.node}
    for source, path_node in hosts.nodes_in_paths(job_logs, named_in_logs).items():
        source.node = hosts.allocated(path_node) if path_node and workload.nodes else path_node


def _may_be_one_log_of_many_nodes(workload: Workload, sources: Sequence[Source], events: Sequence[Event]) -> bool:
    """A job's only log under a node's name may be the whole job's, kept on its first node."""
    if len({source.node for source in sources if source.log_class == "job"} - {None}) != 1:
        return False
    if workload.nodes:
        return len(workload.nodes) > 1
    own = [event for event in events if event.from_job]
    return len({event.task for event in own} - {None}) > 1 or len({event.node for event in own} - {None}) > 1


def _consistent(pairs: Iterable[tuple[int | None, V | None]]) -> dict[Any, V]:
    """The numbers that always came with the same value. None may be looked up too, and is never found."""
    distinct = [(key, value) for key, value in dict.fromkeys(pairs) if key is not None and value is not None]
    counts = Counter(key for key, _ in distinct)
    return {key: value for key, value in distinct if counts[key] == 1}
