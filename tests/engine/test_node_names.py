"""Which host names are nodes: not a pod's or a container's, and not a namesake's in another domain."""

import pytest

from helpers.support import (
    OFF_THE_BUS,
    diagnose,
    drained,
    findings,
    job,
    kernel,
    nccl,
    progress,
    raised,
    timeouts,
    verdict,
)

ECC = "Cuda failure 'uncorrectable ECC error encountered'"
PODS = [
    "pretrain-worker-0-0-9fzq7",
    "nccl-sleep-c7d759db6-cgz82",
    "llama-3-8b-node-0-0",
    "bert-master-0",
    "resnet-worker-12",
    "mpijob-launcher",
    "raycluster-head",
    "llama-3",
    "jupyter-alice",
    "gpu-train-0",
    "gpu-0.llama.default.svc.cluster.local",
    "3f9a1c07b2e4",
]
MACHINES = ["gpu-2", "node017", "nid006922", "ip-10-0-1-23", "a100-st-p4d24xlarge-12", "r12n03", "eos-0042", "ampere"]


def commands(diagnosis):
    return [action.command for action in diagnosis.actions if action.command]


@pytest.mark.parametrize("host", PODS)
def test_a_pod_is_not_a_node(host):
    found = diagnose({"train.log": [nccl("12:00:00", host, ECC)]})
    assert (found.cause, found.responsible_nodes, found.affected_nodes, commands(found)) == ("gpu.memory", (), (), [])
    assert (drained(found), findings(found)) == ([], ["scope.node_not_named"])


@pytest.mark.parametrize("host", MACHINES)
def test_a_machine_is_a_node(host):
    assert drained(diagnose({"train.log": [nccl("12:00:00", host, ECC)]})) == [host]


@pytest.mark.parametrize(
    "files",
    [
        {"train.log": ["[pod/gpu-2/main] " + nccl("12:00:00", "gpu-2", ECC)]},
        {"train.log": [nccl("12:00:00", "gpu-2", ECC)], "job.toml": 'scheduler = "kueue"'},
        {"bert-x7k2p/dmesg.txt": [f"[ 8123.000123] {OFF_THE_BUS}"]},
    ],
)
def test_on_kubernetes_a_name_that_only_the_pod_gives_is_no_node(files):
    found = diagnose(files)
    assert (found.sub_domain, found.responsible_nodes, commands(found)) == ("hardware", (), [])


@pytest.mark.parametrize(
    "more",
    [
        {"job.toml": job(nodes="worker-[0-3]")},
        {"messages": [kernel("10:00:05", "worker-1", "nvidia-uvm: Loaded the UVM driver")]},
        {"slurm-77.out": ["srun: error: worker-1: task 1: Exited with exit code 1"]},
    ],
)
def test_a_name_like_a_pods_is_a_nodes_where_other_evidence_says_so(more):
    assert drained(diagnose({"train.log": [nccl("12:00:00", "worker-1", ECC)]} | more)) == ["worker-1"]


def test_the_kernel_log_names_the_node_under_a_pod():
    log = [nccl("12:00:01", PODS[0], "Cuda failure 'unspecified launch failure'")]
    found = diagnose({"train.log": log, "messages": [kernel("12:00:00", "gpu-2", OFF_THE_BUS)]})
    assert verdict(found) == ("gpu.off_bus", ["gpu-2"], [], ["gpu-2"])


@pytest.mark.parametrize(
    ("nodes", "more", "host", "blamed"),
    [
        ("gpu-[1-4].lab.example", "", "gpu-2.other.example", []),
        ("gpu-[1-4].lab.example", "", "gpu-2.lab.example", ["gpu-2.lab.example"]),
        ("gpu-[1-4].lab.example", "", "gpu-2.mgmt.lab.example", ["gpu-2.lab.example"]),
        ("gpu-[1-4]", "", "gpu-2.lab.example", ["gpu-2"]),
        ("gpu-[1-4]", "", "gpu-2.other.example", []),
        ("gpu-[1-4]", 'cluster = "lab"', "gpu-2.other.example", []),
        ("gpu-[1-4]", 'cluster = "other"', "gpu-2.other.example", ["gpu-2"]),
    ],
)
def test_a_namesake_in_another_domain_is_not_the_jobs_node(nodes, more, host, blamed):
    messages = [kernel("10:00:05", "gpu-2.lab.example", "nvidia-uvm: Loaded"), kernel("12:00:00", host, OFF_THE_BUS)]
    files = {"job.toml": job(nodes=nodes, more=more), "slurm-77.out": [progress(), timeouts(range(16))]}
    assert drained(diagnose(files | {"messages": messages})) == blamed


NVLINK = "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution"


@pytest.mark.parametrize("ranks", [[5], range(16)])
def test_an_nvlink_error_in_the_jobs_log_alone_asks_for_the_domains_kernel_logs(ranks):
    found = diagnose({"job.toml": job(), "slurm-77.out": [progress(), *(raised(rank, NVLINK) for rank in ranks)]})
    assert (found.cause, found.responsible_nodes, drained(found)) == ("nvlink.link", (), [])
    asked = [action.reason for action in found.actions if action.kind == "collect_evidence"]
    assert len(asked) == 1 and "kernel logs of every node in the NVLink domain" in asked[0]
