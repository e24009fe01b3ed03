"""Once the root cause stands: which ranks it began on, and whether its nodes are themselves at fault."""

from collections.abc import Iterator, Sequence

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, located, noted, rule, upheld
from gpu_attribution.engine.correlate.tolerances import REPORTING_DELAY
from gpu_attribution.rules.correlation.launchers import failed_workers, rank_of
from gpu_attribution.rules.correlation.signs import AWAITED, FROM_DUMPS, is_recorded, recorded, times_of

# From this many nodes at once, a lost link or a power brake is the switch's or the rack's.
_TOO_MANY_FOR_CHANCE = 3
# Kubernetes may report one change of a node in lines that are this far apart.
_SAME_CHANGE = 60
# Where such an event names no rank, none can be named.
_NAME_THEIR_OWN = frozenset({"symmetric", FROM_DUMPS})


@rule(Phase.ORDER)
def fault_of_something_shared(job: Timeline) -> Iterator[Ruling]:
    """Nodes that all report the same echo, or all lose the same service at once, are not each at fault."""
    roots = [event for event in job.candidates if job.status(event).blames_node or job.status(event).drain]
    for cause in sorted({event.cause or "" for event in roots}):
        events = [event for event in roots if event.cause == cause]
        sure = {_host_of(event) for event in events if job.weight(event) == "firm"} - {None}
        nodes = {_host_of(event) for event in events} - {None}
        for event in events:
            if "shared" in event.tags and len(nodes) >= _TOO_MANY_FOR_CHANCE:
                reason = f"{len(nodes)} nodes report it at once, which points at what they share"
            elif job.weight(event) != "firm" and len(nodes) > 1 and _host_of(event) not in sure:
                reason = f"{len(nodes)} nodes report it, and this one shows no fault of its own"
            else:
                continue
            yield upheld(event, reason, blames_node=False, drain=False)


def _host_of(event: Event) -> str | None:
    """Its node, or else the pod or container that its line names."""
    return event.node or event.fields.get("node")


@rule(Phase.ORDER)
def node_left_for_no_fault_of_its_own(job: Timeline) -> Iterator[Ruling]:
    """A lost node is not at fault if it was removed, announced its shutdown, or went with many others."""
    losses = [e for e in job.candidates if e.cause == "host.down" and (is_recorded(e) or e.from_metrics)]
    if not losses:
        return
    returns, removals = recorded(job, "node-ready"), recorded(job, "removed")
    shutdowns, crowds = recorded(job, "shutting-down"), recorded(job, "silent-together")
    for loss in (event for event in losses if job.status(event).blames_node):
        node, back = loss.node, times_of(returns[loss.node])
        together = max((e.number("count") or 0 for e in crowds[node] if _began_with(loss, e, back)), default=0)
        if any(_in_one_absence(loss, time, back) for time in times_of(removals[node])):
            reason = "the node was removed from the cluster, and nothing is left to drain"
        elif any(_began_with(loss, shutdown, back) for shutdown in shutdowns[node]):
            reason = "the node had announced its shutdown"
        elif together >= _TOO_MANY_FOR_CHANCE:
            reason = f"{together} of the cluster's nodes went silent together, which points at what they share"
        else:
            continue
        yield upheld(loss, reason, blames_node=False, drain=False)


def _began_with(loss: Event, sign: Event, returns: Sequence[float]) -> bool:
    """A node that is shut down because it had failed is still at fault."""
    latest = (loss.last.estimate or 0) + _SAME_CHANGE
    return any(time <= latest and _in_one_absence(loss, time, returns) for time in times_of([sign]))


def _in_one_absence(loss: Event, time: float, returns: Sequence[float]) -> bool:
    first, last = sorted((loss.last.time or loss.last.estimate or time, time))
    # A reboot is reported as the node returns.
    return not any(first < back < last - REPORTING_DELAY for back in returns)


@rule(Phase.ORDER)
def ranks_on_the_faulty_node(job: Timeline) -> Iterator[Ruling]:
    """A fault in a node's log began, for the job, on the ranks there that failed, were killed or were waited for."""
    roots = [
        event for event in job.candidates if event.node and (event.source.log_class == "node" or event.from_metrics)
    ]
    hit = job.tagged("local", "gpu", "died", AWAITED) if roots else []
    for root in roots:
        if ranks := {rank for event in hit if event.node == root.node for rank in job.status(event).ranks}:
            yield located(root, "these ranks failed on its node", ranks=ranks)


@rule(Phase.ORDER)
def worker_named_by_the_launcher(job: Timeline) -> Iterator[Ruling]:
    """An error with no rank of its own is that of the one worker which the launcher saw fail and which is no victim."""
    roots = [event for event in job.candidates if event.from_job and "kill" not in event.tags]
    if not roots or any(job.status(event).ranks or not _NAME_THEIR_OWN.isdisjoint(event.tags) for event in roots):
        return
    if job.placement.tasks_are_ranks and all(event.task is not None for event in roots):
        yield from (located(event, "srun's tasks are the ranks", ranks=(event.task or 0,)) for event in roots)
        return
    failed = failed_workers(job)
    ranks, nodes = {rank_of(job, event) for event in failed}, {event.node for event in failed}
    printed_once = max(event.count for event in roots) == 1 and len({(e.task, e.node) for e in roots}) == 1
    for event in roots:
        if event.cause in ("host.down", "scheduler.health_check"):
            continue
        if printed_once and len(ranks) == 1 and (rank := next(iter(ranks))) is not None:
            yield located(event, f"the launcher saw only rank {rank} fail", ranks=(rank,))
        if event.node is None and len(nodes) == 1 and (node := next(iter(nodes))):
            yield located(event, f"the launcher saw a worker fail only on {node}", node=node)
            if job.status(event).blames_node:
                yield doubtful(event, "the node is taken from the launcher's summary", kind="place")


@rule(Phase.ORDER)
def node_behind_a_pod(job: Timeline) -> Iterator[Ruling]:
    """Where a node is at fault and the line names only a pod or a container, ask where that ran."""
    for event in job.in_order(job.candidates):
        status = job.status(event)
        if status.blames_node and status.node is None and (host := event.fields.get("node")):
            sentence = (
                f"{host} may be the name of a pod or a container, and nothing shows its node. "
                "Add that node's kernel log, or name the node in job.toml; `kubectl get pod -o wide` shows a pod's."
            )
            yield upheld(event, f"{host} is not known to be a node", drain=False)
            yield noted(event, sentence, finding="scope.node_not_named", collect=True)
