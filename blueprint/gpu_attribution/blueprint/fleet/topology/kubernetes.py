"""Asks Kubernetes for its nodes' NVLink cliques, their states and the workloads that run on them."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from gpu_attribution.blueprint.core.settings.backends import KueueSettings
from gpu_attribution.blueprint.core.settings.fleet import RackSettings
from gpu_attribution.blueprint.fleet.topology.running_jobs import classify_job, preemption_cost
from gpu_attribution.blueprint.schedulers.kueue.api import KubeObject, KubernetesApi, clean_word, dig, parse_time
from gpu_attribution.blueprint.schedulers.kueue.nodes import gpu_pods, node_states, pod_gpus
from gpu_attribution.engine.model.inputs import NodeState
from gpu_attribution.rules.parsers.topology.model import JobKind, RunningJob, Topology, group_by_domain

CHECKPOINT_ANNOTATION = "gpu-attribution/checkpoint"

# Kueue puts this annotation on the pods that it places by topology.
_WORKLOAD_ANNOTATION = "kueue.x-k8s.io/workload"


class KubernetesRacks:
    def __init__(self, kueue: KueueSettings, settings: RackSettings) -> None:
        self._settings = settings
        self._api = KubernetesApi(kueue.model_copy(update={"timeout": settings.timeout, "retries": 0}))

    def cluster_name(self) -> str | None:
        return self._api.cluster

    def topology(self) -> Topology:
        label = self._settings.label
        domains = group_by_domain(
            (clique, node["metadata"]["name"])
            for node in self._api.items("/api/v1/nodes", labelSelector=label)
            if (clique := dig(node, "metadata", "labels", label))
        )
        return Topology(domains=domains, source=f"the node label {label}", enforced=True)

    def states(self) -> dict[str, NodeState]:
        return node_states(self._api)

    def jobs(self) -> list[RunningJob]:
        groups: defaultdict[str, list[KubeObject]] = defaultdict(list)
        for pod in gpu_pods(self._api):
            workload = clean_word(dig(pod, "metadata", "annotations", _WORKLOAD_ANNOTATION))
            groups[f"{pod['metadata']['namespace']}/{workload or 'pod/' + pod['metadata']['name']}"].append(pod)
        return [self._running_job(name, pods) for name, pods in groups.items()]

    def _running_job(self, name: str, pods: Sequence[KubeObject]) -> RunningJob:
        """A workload checkpoints only if all of its pods do, and is interactive if any is."""
        kinds, intervals = zip(*(self._classify_pod(name, pod) for pod in pods), strict=True)
        kind = min(kinds, key=("interactive", "other", "checkpointing").index)
        now = datetime.now(UTC).timestamp()
        ran = timedelta(seconds=now - min(parse_time(dig(pod, "status", "startTime")) or now for pod in pods))
        return RunningJob(
            id=name,
            nodes=tuple(sorted({pod["spec"]["nodeName"] for pod in pods})),
            kind=kind,
            cost=preemption_cost(self._settings, sum(pod_gpus(pod) or 1 for pod in pods), ran, max(intervals)),
        )

    def _classify_pod(self, name: str, pod: KubeObject) -> tuple[JobKind, timedelta]:
        metadata, containers = pod["metadata"], dig(pod, "spec", "containers") or ()
        labels = metadata.get("labels") or {}
        queues = (dig(pod, "spec", "priorityClassName"), labels.get("kueue.x-k8s.io/priority-class"))
        return classify_job(
            self._settings,
            has_terminal="notebook-name" in labels or any(each.get("tty") or each.get("stdin") for each in containers),
            # A pod without an owner is not recreated once it is stopped.
            restartable=bool(dig(metadata, "annotations", _WORKLOAD_ANNOTATION) and metadata.get("ownerReferences")),
            name=name,
            queues=[each for each in queues if each],
            checkpoint=dig(metadata, "annotations", CHECKPOINT_ANNOTATION),
        )
