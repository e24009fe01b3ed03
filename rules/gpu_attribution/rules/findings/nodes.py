"""Decides which node printed a line, and whether the job had that node."""

from gpu_attribution.engine import Timeline
from gpu_attribution.engine.correlate.timeline import cached_between_rulings
from gpu_attribution.engine.model.events import Source


def is_outside_allocation(job: Timeline, node: str | None) -> bool:
    """Whether the node is known not to be one of the job's."""
    return bool(node and job.workload.nodes and not job.hosts.allocated(node))


def node_of_line(job: Timeline, source: Source, host: str | None, rank: int | None, task: int | None) -> str | None:
    """The node on which a line was printed, if the logs show it. An assumed placement of ranks is not enough."""
    if host:
        node = job.hosts.allocated(host) if job.workload.nodes else job.hosts.canonical_name(host)
        if node:
            return node
    node, assumed = job.placement.node_of(rank, task)
    if node and not assumed:
        return node
    # If only one log is filed under a node's name, it may be the whole job's log, kept on its first node.
    unlabelled = rank is None and task is None
    return source.node if source.node and (source.stated_node or unlabelled or _has_logs_by_node(job)) else None


@cached_between_rulings
def _has_logs_by_node(job: Timeline) -> bool:
    return len({source.node for source in job.sources if source.log_class == "job"} - {None}) > 1
