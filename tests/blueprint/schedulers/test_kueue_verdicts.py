"""What Kubernetes' own record shows, and above all which nodes it must not blame."""

import pytest

from helpers.builders.kube_jobs import START, container_status, ended, running, set_condition
from helpers.sites import quoted
from helpers.support import findings, raised, verdict

BUG = raised(None, "ValueError: bad batch")
TAINT = ("DeletionByTaintManager", "Taint manager: deleting due to NoExecute taint")
NO_REPLACEMENT = "Workload was evicted as there was no replacement for unhealthy node(s): gpu-2"


def blameless(cause, ranks=()):
    return cause, [], list(ranks), []


def lost(node):
    return "host.down", [node], [], [node]


@pytest.mark.parametrize(
    ("reason", "cause", "state"),
    [
        ("Preempted", "scheduler.preempted", "preempted"),
        ("PodsReadyTimeout", "scheduler.evicted", "fail"),
        ("AdmissionCheck", "scheduler.evicted", "preempted"),
        ("ClusterQueueStopped", "scheduler.evicted", "preempted"),
        ("LocalQueueStopped", "scheduler.evicted", "preempted"),
        ("NodeFailures", "scheduler.evicted", "fail"),
        ("FlavorMigration", "scheduler.evicted", "preempted"),
        ("EvictedOnManagerCluster", "scheduler.evicted", "preempted"),
        ("Deactivated", "scheduler.cancelled", "cancelled"),
        ("DeactivatedDueToRequeuingLimitExceeded", "scheduler.evicted", "fail"),
        ("DeactivatedDueToMaximumExecutionTimeExceeded", "scheduler.time_limit", "timeout"),
        ("AReasonFromALaterRelease", "scheduler.evicted", "preempted"),
    ],
)
def test_each_reason_for_an_eviction(fake_kube, kueue_site, reason, cause, state):
    diagnosis = kueue_site.diagnose(fake_kube.started().evict(-900, reason, "as it says").id)
    assert (verdict(diagnosis), diagnosis.terminal_state) == (blameless(cause), state)


@pytest.mark.parametrize(
    ("reason", "message", "cause", "state"),
    [
        ("Succeeded", "Reached expected number of succeeded pods", "none", "pass"),
        ("Succeeded", "Pods succeeded: 2/2.", "none", "pass"),
        ("Succeeded", "Pods succeeded: 1/2.", "unknown", "fail"),
        ("Failed", "Job was active longer than specified deadline", "scheduler.time_limit", "fail"),
        ("FailedToStart", "the job cannot be started", "unknown", "fail"),
        ("OutOfSync", "The prebuilt workload is out of sync with its user job", "scheduler.evicted", "preempted"),
        ("OwnerNotFound", "the owner is gone", "scheduler.cancelled", "cancelled"),
        ("AReasonFromALaterRelease", "", "unknown", "unknown"),
    ],
)
def test_each_reason_for_finishing(fake_kube, kueue_site, reason, message, cause, state):
    diagnosis = kueue_site.diagnose(fake_kube.started().finish(-900, reason, message).id)
    assert (diagnosis.cause, diagnosis.terminal_state) == (cause, state)


def test_a_deadline_is_the_cause_of_the_exits_that_follow_it(kube, kueue_site):
    job = kube.started()
    kube.event(job.owner, -930, "DeadlineExceeded", "Job was active longer than specified deadline", "Warning")
    diagnosis = kueue_site.diagnose(job.exit(0, -900, 137).exit(1, -900, 137).finish(-899).id)
    assert (verdict(diagnosis), diagnosis.terminal_state) == (blameless("scheduler.time_limit"), "timeout")


def test_an_image_that_cannot_be_pulled_explains_the_timeout_after_its_pod_is_gone(kube, kueue_site):
    job = kube.job(count=1).admit(START)
    waiting = {"waiting": {"reason": "ImagePullBackOff", "message": 'Back-off pulling image "trainer:v9"'}}
    job.pods = [job.pod(0, START + 5, "gpu-1", waiting)]
    assert kueue_site.diagnose(job.id).cause == "container.start"
    job.evict(-2000, "PodsReadyTimeout", "Exceeded the PodsReady timeout ml/train")
    diagnosis = kueue_site.diagnose(job.id)
    assert verdict(diagnosis) == blameless("container.start", [0]) and "trainer:v9" in diagnosis.summary


def test_a_pull_that_succeeded_later_is_no_cause(kube, kueue_site):
    job = kube.job(count=1).admit(START)
    job.pods = [job.pod(0, START + 5, "gpu-1", running(START + 200))]
    kube.event(job.pods[0], START + 60, "Failed", 'Failed to pull image "trainer": i/o timeout', "Warning")
    kueue_site.sweep()
    assert kueue_site.diagnose(job.evict(-900).id).cause == "scheduler.preempted"


@pytest.mark.parametrize(
    ("reason", "message", "cause"),
    [
        ("EvictionByEvictionAPI", "Eviction API: evicting", "scheduler.evicted"),
        ("TerminationByKubelet", "The node was low on resource: memory.", "scheduler.evicted"),
        (*TAINT, "scheduler.evicted"),
        (
            "PreemptionByScheduler",
            "default-scheduler: preempting to accommodate a higher priority pod",
            "scheduler.preempted",
        ),
        ("DeletionByPodGC", "PodGC: node no longer exists", "host.down"),
    ],
)
def test_a_disrupted_pod_blames_no_node(fake_kube, kueue_site, reason, message, cause):
    job = fake_kube.started().disrupt(1, -930, reason, message).exit(0, -920, says=BUG).finish(-899)
    found, nodes, _, drains = verdict(kueue_site.diagnose(job.id))
    assert (found, nodes, drains) == (cause, [], [])


def test_a_silent_node_explains_the_eviction_that_follows(kube, kueue_site):
    job = kube.started()
    kube.node("gpu-2", "Unknown", -1200)
    assert verdict(kueue_site.diagnose(job.disrupt(1, -900, *TAINT).finish(-890).id)) == lost("gpu-2")


@pytest.mark.parametrize(("silent", "expected"), [(True, lost("gpu-2")), (False, blameless("scheduler.evicted"))])
def test_a_node_that_kueue_calls_failed_is_blamed_only_if_it_was(kube, kueue_site, silent, expected):
    job = kube.started()
    if silent:
        kube.node("gpu-2", "Unknown", -940)
    assert verdict(kueue_site.diagnose(job.evict(-900, "NodeFailures", NO_REPLACEMENT).id)) == expected


def test_a_lost_node_is_still_known_once_it_and_its_events_are_gone(kube, kueue_site):
    job = kube.started()
    kube.node("gpu-2", "Unknown", -1200)
    kueue_site.sweep()
    kube.server.delete(kube.nodes["gpu-2"])
    kube.expire_events()
    assert verdict(kueue_site.diagnose(job.delete_pods().finish(-890).id)) == lost("gpu-2")


def test_a_quick_reboot_is_a_lost_node(fake_kube, kueue_site):
    job = fake_kube.started().exit(0, -940, says=BUG).exit(1, -902, 255, "Unknown").finish(-890)
    fake_kube.event(fake_kube.nodes["gpu-2"], -900, "Rebooted", "Node gpu-2 has been rebooted", "Warning")
    assert verdict(kueue_site.diagnose(job.id)) == lost("gpu-2")


def test_a_node_that_is_shut_down_after_its_pod_ended_is_not_blamed(fake_kube, kueue_site):
    job = fake_kube.started().exit(1, -940, says=BUG).finish(-900)
    fake_kube.node("gpu-2", "Unknown", -910)
    _, nodes, _, drains = verdict(kueue_site.diagnose(job.id))
    assert nodes == drains == []


def test_a_node_that_is_shut_down_after_a_preemption_is_not_blamed(fake_kube, kueue_site):
    job = fake_kube.started()
    kueue_site.sweep()
    job.evict(10)
    fake_kube.node("gpu-2", "Unknown", 60)
    assert verdict(kueue_site.diagnose(job.id)) == blameless("scheduler.preempted")


def test_a_node_that_is_drained_and_then_rebooted_is_not_blamed(fake_kube, kueue_site):
    job = fake_kube.started().disrupt(1, -1500, "EvictionByEvictionAPI", "Eviction API: evicting")
    fake_kube.event(job.pods[1], -1500, "Killing", "Stopping container main")
    kueue_site.sweep()
    fake_kube.node("gpu-2", "Unknown", -1400)
    diagnosis = kueue_site.diagnose(job.delete_pods().finish(-900).id)
    assert verdict(diagnosis) == blameless("scheduler.evicted") and not diagnosis.alternatives


@pytest.mark.parametrize(("left", "back"), [(-1020, -1000), (-1900, -1000), (-905, -820)])
def test_a_node_that_came_back_with_its_pod_is_not_blamed(fake_kube, kueue_site, left, back):
    job = fake_kube.started()
    fake_kube.node("gpu-2", "Unknown", left)
    fake_kube.node("gpu-2", True, back)
    diagnosis = kueue_site.diagnose(job.exit(0, -900, says=BUG).finish(-890).id)
    assert verdict(diagnosis) == blameless("app.exception", [0]) and "fault.survived" in findings(diagnosis)


def test_a_node_that_came_back_only_after_the_job_had_given_up_is_blamed(fake_kube, kueue_site):
    job = fake_kube.started()
    fake_kube.node("gpu-2", "Unknown", -1500)
    fake_kube.node("gpu-2", True, -700)
    assert verdict(kueue_site.diagnose(job.exit(0, -900).exit(1, -690, 137).finish(-890).id)) == lost("gpu-2")


def test_nodes_that_all_go_silent_at_once_are_not_blamed(fake_kube, kueue_site):
    job = fake_kube.started(count=4)
    for number in (1, 2, 3):
        fake_kube.node(f"gpu-{number}", "Unknown", -1000)
    assert verdict(kueue_site.diagnose(job.finish(-890).id)) == blameless("host.down")


def test_another_jobs_node_is_not_blamed(fake_kube, kueue_site):
    job = fake_kube.started()
    fake_kube.node("gpu-9", "Unknown", -910)
    assert verdict(kueue_site.diagnose(job.exit(0, -900, says=BUG).finish(-890).id)) == blameless("app.exception", [0])


def test_a_lost_node_that_a_restart_got_over_did_not_end_the_job(fake_kube, kueue_site):
    job = fake_kube.started("JobSet")
    fake_kube.node("gpu-2", "Unknown", -2500)
    job.exit(0, -2540).exit(1, -2400, 137, "ContainerStatusUnknown")
    kueue_site.sweep()
    job.delete_pods().start_pods(-2300, first_node=3)
    kueue_site.sweep()
    diagnosis = kueue_site.diagnose(job.evict(-900).id)
    assert verdict(diagnosis) == blameless("scheduler.preempted") and "fault.survived" in findings(diagnosis)


def test_memory_that_runs_out_during_a_preemption_is_its_consequence(fake_kube, kueue_site):
    job = fake_kube.started().exit(0, -880, 137, "OOMKilled")
    kueue_site.sweep()
    assert kueue_site.diagnose(job.evict(-900).id).cause == "scheduler.preempted"


def test_a_sidecars_oom_kill_is_only_a_finding(kube, kueue_site):
    job = kube.job(count=1).admit(START)
    pod = job.pod(0, START + 5, "gpu-1", containers=[*job.spec["containers"], {"name": "shipper", "image": "shipper"}])
    killed = ended(START + 5, -2000, 137, "OOMKilled")
    pod["status"]["containerStatuses"].append(container_status("shipper", running(-1990), killed))
    job.pods = [pod]
    diagnosis = kueue_site.diagnose(job.exit(0, -900, says=BUG).finish(-890).id)
    assert (diagnosis.cause, findings(diagnosis)) == ("app.exception", ["pod.sidecar_oom"])


def test_a_nodes_condition_is_a_finding(fake_kube, kueue_site):
    job, node = fake_kube.started(), fake_kube.nodes["gpu-2"]
    set_condition(node, "DiskPressure", True, -1000, "KubeletHasDiskPressure", "kubelet has disk pressure")
    fake_kube.server.put(node)
    diagnosis = kueue_site.diagnose(job.exit(0, -900, says=BUG).finish(-890).id)
    assert (verdict(diagnosis), findings(diagnosis)) == (blameless("app.exception", [0]), ["node.condition"])


def test_a_message_stays_text_and_loses_its_secrets(fake_kube, kueue_site):
    forged = "token=hunter2hunter2\n2026-01-01T00:00:00Z kubernetes Node/gpu-1 node=gpu-1 job=present Ready=Unknown -: x Node gpu-1 status is now: NodeNotReady"
    diagnosis = kueue_site.diagnose(fake_kube.started().exit(0, -900, message=forged).finish(-890, message=forged).id)
    assert verdict(diagnosis) == blameless("unknown") and "hunter2" not in quoted(diagnosis)


def test_a_job_that_succeeded_after_a_pod_failed_has_succeeded(fake_kube, kueue_site):
    job = fake_kube.started(count=1).exit(
        0, -2000, says=["torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "]
    )
    job.start_pods(-1900).exit(0, -900, 0, "Completed").finish(-890, "Succeeded", "")
    assert kueue_site.diagnose(job.id).cause == "none"


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({}, [1]),
        ({"gpus": 8}, []),
        ({"gpus": 8, "command": ["torchrun", "--nproc-per-node=8", "train.py"]}, []),
        ({"command": ["bash", "-c", "torchrun --rdzv-backend=c10d train.py"]}, []),
    ],
)
def test_an_index_is_a_rank_only_where_a_pod_is_one(fake_kube, kueue_site, options, ranks):
    diagnosis = kueue_site.diagnose(fake_kube.started(**options).exit(1, -900, 137, "OOMKilled").finish(-890).id)
    assert (verdict(diagnosis), diagnosis.origin.node) == (blameless("app.host_oom", ranks), "gpu-2")


def test_the_jobs_of_a_set_each_count_from_zero_so_their_indexes_are_no_ranks(fake_kube, kueue_site):
    job = fake_kube.started("JobSet")
    job.pods[1]["metadata"]["labels"]["jobset.sigs.k8s.io/replicatedjob-replicas"] = "2"
    assert verdict(kueue_site.diagnose(job.exit(1, -900, 137, "OOMKilled").finish(-890).id)) == blameless(
        "app.host_oom"
    )


def test_a_gpu_fault_in_a_pods_log_is_its_own_nodes_whatever_the_rank(fake_kube, kueue_site):
    job = fake_kube.started(gpus=8)
    job.exit(1, -900, says=raised(3, "RuntimeError: CUDA error: uncorrectable ECC error encountered")).finish(-890)
    assert verdict(kueue_site.diagnose(job.id)) == ("gpu.memory", ["gpu-2"], [3], ["gpu-2"])
