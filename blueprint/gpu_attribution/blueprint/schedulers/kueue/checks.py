"""What `attribution check` asks of Kubernetes."""

from collections.abc import Iterator

from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.schedulers.kueue import workloads as owners
from gpu_attribution.blueprint.schedulers.kueue.api import KubernetesApi, KubernetesError, is_forbidden
from gpu_attribution.blueprint.schedulers.kueue.workloads import WorkloadFinder
from gpu_attribution.engine.text.wording import listed

_GRANT = "Bind the ClusterRole in deploy/kubernetes/rbac.yaml to this user."
# Kubernetes checks the role before it looks up a name, so any name shows whether a kind may be read.
_PROBE_NAME = "attribution-check"


def check_kueue(api: KubernetesApi) -> Iterator[Check]:
    settings = api.settings
    try:
        workloads = WorkloadFinder(api)
        for namespace in settings.namespaces or (None,):
            api.get(workloads.path(namespace), limit=1)
    except BackendError as error:
        fix = (
            f"{_GRANT} Or set kueue.namespaces." if is_forbidden(error) else "Check kueue.kubeconfig and kueue.context."
        )
        yield Check("kueue", "failed", str(error), fix)
        return
    scope = listed(settings.namespaces, 8) or "all namespaces"
    yield Check("kueue", "ok", f"{workloads.version} at {api.address}, as the cluster {api.cluster}, in {scope}")

    probes = [("nodes", "/api/v1/nodes"), ("events of nodes", "/api/v1/events")]
    for namespace in settings.namespaces or ("default",):
        base = f"/api/v1/namespaces/{namespace}"
        probes += [("pods", f"{base}/pods"), ("events", f"{base}/events")]
        if settings.pod_logs:
            probes.append(("pods/log", f"{base}/pods/{_PROBE_NAME}/log"))
        probes += [
            (kind.plural, owners.owner_path(name, namespace, _PROBE_NAME)) for name, kind in owners.OWNER_KINDS.items()
        ]
    if hidden := list(dict.fromkeys(what for what, path in probes if _is_denied(api, path))):
        summary = f"may not read {listed(hidden, 20)}"
        yield Check("kueue access", "failed" if "pods" in hidden else "warning", summary, _GRANT)
    else:
        yield Check("kueue access", "ok", "may read pods, Events, nodes and every kind of job")


def _is_denied(api: KubernetesApi, path: str) -> bool:
    try:
        api.get(path, limit=1)
    except KubernetesError as error:
        return is_forbidden(error)
    return False
