"""The present state of Kubernetes nodes."""

from gpu_attribution.blueprint.schedulers.kueue import api as kube
from gpu_attribution.blueprint.schedulers.kueue.api import KubeObject, KubernetesApi, KubernetesError, dig
from gpu_attribution.engine.model.inputs import NodeState

# Only these NoSchedule taints count. Most others reserve GPU nodes for GPU jobs, which tolerate them.
_BLOCKING_TAINTS = ("node.kubernetes.io/", "ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted")
_PRESSURES = ("MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable")


def node_states(api: KubernetesApi) -> dict[str, NodeState]:
    """Every node's state. Without the right to list all namespaces' pods, a node in service is `unknown`."""
    try:
        pods = gpu_pods(api)
    except KubernetesError as error:
        if error.transient:
            raise
        pods = None
    busy = {pod["spec"]["nodeName"] for pod in pods or ()}
    unused = NodeState("unknown" if pods is None else "idle")
    states = {}
    for node in api.items("/api/v1/nodes"):
        name = node["metadata"]["name"]
        states[name] = _out_of_service(node) or (NodeState("allocated") if name in busy else unused)
    return states


def gpu_pods(api: KubernetesApi) -> list[KubeObject]:
    """The pods that hold, or may hold, a node's GPUs."""
    return [
        pod
        for pod in api.items("/api/v1/pods", fieldSelector="status.phase!=Succeeded,status.phase!=Failed")
        if dig(pod, "spec", "nodeName") and (kube.pod_gpus(pod) or dig(pod, "spec", "resourceClaims"))
    ]


def _out_of_service(node: KubeObject) -> NodeState | None:
    conditions = {each.get("type"): each for each in dig(node, "status", "conditions") or ()}
    ready = conditions.get("Ready", {})
    if ready.get("status") != "True":
        return NodeState("down", kube.clean_message(ready.get("message") or ready.get("reason")) or "not ready")
    if dig(node, "spec", "unschedulable"):
        return NodeState("drained", "cordoned")
    if pressure := next((name for name in _PRESSURES if dig(conditions, name, "status") == "True"), None):
        return NodeState("drained", pressure)
    for taint in dig(node, "spec", "taints") or ():
        key, effect = taint.get("key", ""), taint.get("effect")
        if effect == "NoExecute" or (effect == "NoSchedule" and key.startswith(_BLOCKING_TAINTS)):
            return NodeState("drained", f"tainted {kube.clean_message(key)}")
    capacity = kube.clean_word(dig(node, "status", "capacity", "nvidia.com/gpu"))
    usable = kube.clean_word(dig(node, "status", "allocatable", "nvidia.com/gpu"))
    if capacity and usable and (capacity != usable or usable == "0"):
        return NodeState("drained", f"{usable} of {capacity} GPUs are allocatable")
    return None
