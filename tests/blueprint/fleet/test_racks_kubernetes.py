"""Cliques, node states and placements on Kubernetes, with the shipped role."""

import json

import pytest

from gpu_attribution.blueprint.core.settings.backends import KueueSettings
from gpu_attribution.blueprint.schedulers.kueue.api import KubernetesApi
from gpu_attribution.blueprint.schedulers.kueue.nodes import node_states
from helpers.support import findings

CLIQUE = "nvidia.com/gpu.clique"
# The same clique id under two cluster UUIDs is two domains.
FIRST, SECOND = (f"{digit * 8}-0000-4000-8000-000000000000.32766" for digit in "12")


def add_nodes(kube, count=8, specs=None):
    for number in range(1, count + 1):
        name, labels = f"gpu-{number}", {CLIQUE: FIRST if number <= 4 else SECOND}
        spec = (specs or {}).get(name, {})
        kube.nodes[name] = kube.create("Node", name, metadata={"labels": labels}, spec=spec)
        kube.node(name)


def run_pod(kube, name, node, phase="Running", annotations=None, **container):
    main = {"name": "main", "image": "trainer", "resources": {"limits": {"nvidia.com/gpu": "4"}}, **container}
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": name}
    metadata = {"annotations": annotations or {}, "ownerReferences": [owner]}
    kube.create("Pod", name, metadata=metadata, spec={"nodeName": node, "containers": [main]}, status={"phase": phase})


def test_node_states(kube):
    gpu_jobs_only, evicting = (
        {"taints": [{"key": "x.io/gpu", "effect": each}]} for each in ("NoSchedule", "NoExecute")
    )
    add_nodes(kube, 7, {"gpu-2": {"unschedulable": True}, "gpu-5": gpu_jobs_only, "gpu-6": evicting})
    kube.node("gpu-3", "Unknown")
    kube.nodes["gpu-7"]["status"] |= {"capacity": {"nvidia.com/gpu": "4"}, "allocatable": {"nvidia.com/gpu": "3"}}
    kube.server.put(kube.nodes["gpu-7"])
    run_pod(kube, "done", "gpu-1", "Succeeded")
    run_pod(kube, "agent", "gpu-1", resources={})
    run_pod(kube, "train", "gpu-4")
    assert [
        (each.state, each.reason) for each in node_states(KubernetesApi(KueueSettings(**kube.settings()))).values()
    ] == [
        ("idle", None),
        ("drained", "cordoned"),
        ("down", "Kubelet stopped posting node status."),
        ("allocated", None),
        ("idle", None),
        ("drained", "tainted x.io/gpu"),
        ("drained", "3 of 4 GPUs are allocatable"),
    ]


def test_no_node_is_idle_if_pods_cannot_be_listed(fake_kube):
    add_nodes(fake_kube, 1)
    fake_kube.server.refuse["^/api/v1/pods"] = 403
    assert node_states(KubernetesApi(KueueSettings(**fake_kube.settings())))["gpu-1"].state == "unknown"


@pytest.mark.parametrize("slice_size", [None, 1])
def test_a_diagnosis_uses_the_clique_label_and_the_stated_slice(kube, kueue_site, slice_size):
    add_nodes(kube)
    job = kube.job()
    if slice_size:
        request = {"podSetSliceRequiredTopology": CLIQUE, "podSetSliceSize": slice_size}
        spec = job.workload["spec"]
        kube.server.delete(job.workload)
        spec["podSets"][0]["topologyRequest"] = request
        del job.workload["metadata"]["uid"]
        kube.server.put(job.workload)
    job.admit(-900).start_pods(-890, first_node=4).exit(0, -60).exit(1, -60).finish(-50)
    diagnosis = kueue_site.diagnose(job.id)
    assert [(each.name, each.used) for each in diagnosis.racks.domains] == [(FIRST, 1), (SECOND, 1)]
    assert ("perf.placement" in findings(diagnosis)) == (slice_size is None)


def test_a_plan_preempts_the_checkpointing_workload_and_not_the_interactive_one(kube, kueue_site):
    add_nodes(kube)
    for name, node, interval, more in (("shell", "gpu-1", "1m", {"stdin": True}), ("train", "gpu-5", "2h", {})):
        marks = {"kueue.x-k8s.io/workload": f"job-{name}", "gpu-attribution/checkpoint": interval}
        run_pod(kube, name, node, annotations=marks, **more)
    plan = json.loads(kueue_site.run("plan", "place", "--nodes", 6, "--slice", 2, "--json")[1])
    assert [job["id"].partition("/")[2] for job in plan["preempt"]] == ["job-train"]
    assert plan["preempt_commands"][0].startswith("kubectl patch workload job-train -n ")
    template = plan["pod_template"]
    assert template["metadata"]["annotations"] == {
        "kueue.x-k8s.io/podset-slice-required-topology": CLIQUE,
        "kueue.x-k8s.io/podset-slice-size": "2",
    }
    # The real server validates what it is given.
    template["spec"] |= {"restartPolicy": "Never", "containers": [{"name": "main", "image": "trainer"}]}
    kube.create("Job", "placed", spec={"template": template})
    assert plan["nodes"] == ["gpu-2", "gpu-3", "gpu-5", "gpu-6", "gpu-7", "gpu-8"]
