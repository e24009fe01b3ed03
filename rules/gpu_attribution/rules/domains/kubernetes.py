"""Rules for jobs on Kubernetes. Its record shows where the pods ran and how they ended, even without their logs."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from math import inf

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, downstream, noted, rule, unrelated, upheld
from gpu_attribution.engine.correlate.tolerances import REPORTING_DELAY, REPORTING_SLACK
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.correlation.common import OUT_OF_SCOPE, SURVIVED, dismiss, pod_of, times_of, without_blame
from gpu_attribution.rules.correlation.failure_window import failure_window
from gpu_attribution.rules.correlation.root_cause import MIN_NODES_FOR_SHARED_FAULT, node_is_not_at_fault
from gpu_attribution.rules.correlation.scope import neighbours

# A job that fails sooner after a restart may have failed of the fault that caused the restart.
_MIN_RUN_AFTER_RESTART_SECONDS = 600
_MAX_KUBELET_RESTART_SECONDS = 120


@neighbours.fault_of_a_neighbour.case
def names_another_pod(job: Timeline, event: Event) -> Iterator[Ruling]:
    """An OOM kill in the cgroup of a pod that is not one of the job's pods on that node is a neighbour's."""
    if not pod_of(event) or not job.is_candidate(event):
        return
    pods = _records(job, "pod-on-node", event.node)
    if pods and pod_of(event) not in map(pod_of, pods):
        yield unrelated(event, "it happened in a pod that is not the job's")


@neighbours.fault_of_a_neighbour.case
def while_no_pod_was_there(job: Timeline, event: Event) -> Iterator[Ruling]:
    """A node's logs and metrics count only for the time that the job had a pod there."""
    if event.source.log_class != "node" or not neighbours.kubernetes_records(job)["pod-on-node"]:
        return
    pods = _records(job, "pod-on-node", event.node)
    if pods and not any(_is_while_pod_ran(pod, event) for pod in pods):
        yield dismiss(job, event, f"the job had no pod on {event.node} then", OUT_OF_SCOPE)
    elif _records(job, "pod-times-unknown", event.node) and job.is_candidate(event):
        reason = f"nothing shows that the job still had a pod on {event.node}"
        yield without_blame(event, reason)
        yield doubtful(event, reason, weight="weak")


def _is_while_pod_ran(pod: Event, event: Event) -> bool:
    start, end = (pod.last.time or 0) - REPORTING_DELAY, inf
    if until := pod.fields.get("until"):
        # A node may log a fault a little after the pod that it ended.
        end = datetime.fromisoformat(until).timestamp() + REPORTING_SLACK + event.signature.lag
    return any((at.latest or inf) >= start and (at.earliest or 0) <= end for at in event.occurrences)


@rule(Phase.SCOPE)
def printed_by_a_pod(job: Timeline) -> Iterator[Ruling]:
    """A pod may print anything about a node. If Kubernetes' own record is there, only that can say a node was lost."""
    if not any(source.format == neighbours.KUBERNETES for source in job.sources):
        return
    for event in job.tagged("node-status", "not-ready", "disrupted"):
        if job.has_kind(event, "node_lost") and event.source.log_class == "job":
            yield unrelated(event, "the job printed it, and only Kubernetes' own record tells a node's state")


@rule(Phase.RECOVERY)
def node_came_back(job: Timeline) -> Iterator[Ruling]:
    """Containers keep running while their kubelet is silent, so a node that came back with its pods ended nothing."""
    end = failure_window(job).job_end or inf
    for event in job.tagged("not-ready"):
        left = event.last.time or 0
        back = min((time for time in times_of(_records(job, "node-ready", event.node)) if time >= left), default=inf)
        lost_a_pod = any(_is_due_to_outage(each, left, back) for each in _records(job, "disrupted", event.node))
        if back < max(end, left + _MAX_KUBELET_RESTART_SECONDS) and not lost_a_pod:
            yield dismiss(job, event, "the node was ready again, and had kept its pods", SURVIVED, alternative=True)


def _is_due_to_outage(disruption: Event, left: float, back: float) -> bool:
    # A pod is evicted while its node is away, but the kubelet notices a lost pod only after it is back.
    latest = back + (REPORTING_DELAY if "kill" in disruption.tags else _MAX_KUBELET_RESTART_SECONDS)
    return any(left <= time <= latest for time in times_of([disruption]))


@rule(Phase.RECOVERY)
def pods_were_restarted(job: Timeline) -> Iterator[Ruling]:
    """If every container was restarted and the job then kept running, nothing before the restart ended it."""
    restart = max((fact.last.time or 0 for fact in job.facts if "all-restarted" in fact.tags), default=None)
    if restart is None:
        return
    reason = "the job was restarted after it"
    if end := failure_window(job).job_end:
        if end - restart <= _MIN_RUN_AFTER_RESTART_SECONDS:
            return
        reason += f", and ran for another {duration(end - restart)}"
    for event in job.related:
        if event.last.latest is not None and event.last.latest <= restart:
            yield dismiss(job, event, reason, SURVIVED)


@rule(Phase.TEARDOWN)
def out_of_memory_while_stopping(job: Timeline) -> Iterator[Ruling]:
    """A container that is told to stop may run out of memory as it saves its state."""
    kills = failure_window(job).kills
    for event in job.tagged("oom-killed"):
        if kills and job.precedes(kills[0], event):
            yield downstream(event, f"it came after the kill: {kills[0].summary}", of=kills[0])


@node_is_not_at_fault.case
def node_left_for_no_fault_of_its_own(job: Timeline, loss: Event) -> Iterator[Ruling]:
    """A lost node is not at fault if it was removed, announced its shutdown, or went silent with many others."""
    is_recorded = loss.source.format == neighbours.KUBERNETES or loss.from_metrics
    if not job.has_kind(loss, "node_lost") or not is_recorded or not job.status(loss).blames_node:
        return
    returns = times_of(_records(job, "node-ready", loss.node))
    silences = [each for each in _records(job, "silent-together", loss.node) if _is_at_onset(loss, each, returns)]
    silent_nodes = max((each.number("count") or 0 for each in silences), default=0)
    if any(_is_in_same_outage(loss, time, returns) for time in times_of(_records(job, "removed", loss.node))):
        yield without_blame(loss, "the node was removed from the cluster, and nothing is left to drain")
    elif any(_is_at_onset(loss, shutdown, returns) for shutdown in _records(job, "shutting-down", loss.node)):
        yield without_blame(loss, "the node had announced its shutdown")
    elif silent_nodes >= MIN_NODES_FOR_SHARED_FAULT:
        reason = f"{silent_nodes} of the cluster's nodes went silent together, which points at what they share"
        yield without_blame(loss, reason)


def _is_at_onset(loss: Event, record: Event, returns: Sequence[float]) -> bool:
    """Whether the record is from the start of the outage. A node shut down after it failed is still at fault."""
    latest = (loss.last.estimate or 0) + REPORTING_SLACK
    return any(time <= latest and _is_in_same_outage(loss, time, returns) for time in times_of([record]))


def _is_in_same_outage(loss: Event, time: float, returns: Sequence[float]) -> bool:
    first, last = sorted((loss.last.time or loss.last.estimate or time, time))
    # A reboot is reported just as the node returns.
    return not any(first < back < last - REPORTING_DELAY for back in returns)


@node_is_not_at_fault.case
def node_behind_a_pod(job: Timeline, root: Event) -> Iterator[Ruling]:
    """If a node is at fault but the line names only a pod or a container, the diagnosis asks where that ran."""
    host = root.fields.get("node")
    if host and job.status(root).blames_node and job.status(root).node is None:
        sentence = (
            f"{host} may be the name of a pod or a container, and nothing shows its node. "
            "Add that node's kernel log, or name the node in job.toml; `kubectl get pod -o wide` shows a pod's."
        )
        yield upheld(root, f"{host} is not known to be a node", drain=False)
        yield noted(root, sentence, finding="scope.node_not_named", collect=True)


def _records(job: Timeline, tag: str, node: str | None) -> list[Event]:
    return neighbours.kubernetes_records(job)[tag].get(node, [])
