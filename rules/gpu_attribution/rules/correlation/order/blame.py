"""Order rules that run once the root cause stands: on which ranks it began, and whether its node is at fault."""

from collections import defaultdict
from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, located, rule
from gpu_attribution.engine.correlate.ruleset import rule_with_cases
from gpu_attribution.engine.correlate.timeline import cached_between_rulings
from gpu_attribution.rules.correlation.common import (
    AWAITED,
    FROM_DUMPS,
    blames_or_drains,
    failed_workers,
    has_kind,
    rank_of,
    without_blame,
)

# When this many nodes lose a link or power at once, the fault is in their switch or their rack.
MIN_NODES_FOR_SHARED_FAULT = 3

# An event with one of these tags has already been given every rank that can be named.
_RANKS_ALREADY_DECIDED = frozenset({"symmetric", FROM_DUMPS})


@rule_with_cases(Phase.ORDER)
def node_is_not_at_fault(job: Timeline) -> list[Event]:
    """A root cause stands without draining its node, if the fault may lie elsewhere or the node is not known."""
    return [event for event in job.candidates if blames_or_drains(job, event)]


@node_is_not_at_fault.case
def fault_of_something_shared(job: Timeline, root: Event) -> Iterator[Ruling]:
    """Nodes that all report the same secondary error, or all lose the same service at once, are not each at fault."""
    hosts = _hosts_by_cause(job)[root.cause]
    if "shared" in root.tags and len(hosts) >= MIN_NODES_FOR_SHARED_FAULT:
        yield without_blame(root, f"{len(hosts)} nodes report it at once, which points at what they share")
    elif job.weight(root) != "firm" and len(hosts) > 1 and not hosts.get(_host_of(root) or ""):
        yield without_blame(root, f"{len(hosts)} nodes report it, and this one shows no fault of its own")


@cached_between_rulings
def _hosts_by_cause(job: Timeline) -> defaultdict[str | None, dict[str, bool]]:
    """For each root cause that blames a node: the hosts that report it, and whether each has a firm report."""
    hosts: defaultdict[str | None, dict[str, bool]] = defaultdict(dict)
    for root in node_is_not_at_fault.select(job):
        if host := _host_of(root):
            hosts[root.cause][host] = hosts[root.cause].get(host) or job.weight(root) == "firm"
    return hosts


def _host_of(event: Event) -> str | None:
    """The event's node, or else the pod or container that its line names."""
    return event.node or event.fields.get("node")


@node_is_not_at_fault.case
def line_of_a_shared_log(job: Timeline, root: Event) -> Iterator[Ruling]:
    """A line in a log that another job also wrote to blames no node, unless it names this job."""
    if root.source.shared and root.fields.get("job") not in job.scope.job_ids:
        yield without_blame(root, "another job wrote to the same log, so the fault may be on that job's nodes")


@rule(Phase.ORDER)
def ranks_on_the_faulty_node(job: Timeline) -> Iterator[Ruling]:
    """A fault in a node's log is attributed to the ranks on that node that failed, were killed or were waited for."""
    roots = [event for event in job.candidates if event.node and event.source.log_class == "node"]
    if not roots:
        return
    ranks_by_node: defaultdict[str | None, set[int]] = defaultdict(set)
    for event in job.tagged("local", "gpu", "died", AWAITED):
        ranks_by_node[event.node].update(job.status(event).ranks)
    for root in roots:
        if ranks := ranks_by_node[root.node]:
            yield located(root, "these ranks failed on its node", ranks=ranks)


@rule(Phase.ORDER)
def worker_named_by_the_launcher(job: Timeline) -> Iterator[Ruling]:
    """An error that names no rank belongs to the one worker that the launcher saw fail, and that is not a victim."""
    roots = [event for event in job.candidates if event.from_job and "kill" not in event.tags]
    if not roots or any(job.status(root).ranks or _RANKS_ALREADY_DECIDED.intersection(root.tags) for root in roots):
        return
    if job.placement.tasks_are_ranks and all(root.task is not None for root in roots):
        yield from (located(root, "srun's tasks are the ranks", ranks=(root.task or 0,)) for root in roots)
        return
    failed = failed_workers(job)
    ranks, nodes = {rank_of(job, event) for event in failed}, {event.node for event in failed}
    rank = ranks.pop() if len(ranks) == 1 else None
    node = nodes.pop() if len(nodes) == 1 else None
    printed_once = all(root.count == 1 for root in roots) and len({(root.task, root.node) for root in roots}) == 1
    for root in roots:
        if has_kind(job, root, "node_lost") or root.cause == "scheduler.health_check":
            continue
        if printed_once and rank is not None:
            yield located(root, f"the launcher saw only rank {rank} fail", ranks=(rank,))
        if node and root.node is None:
            yield located(root, f"the launcher saw a worker fail only on {node}", node=node)
            if job.status(root).blames_node:
                yield doubtful(root, "the node is taken from the launcher's summary", kind="place")
