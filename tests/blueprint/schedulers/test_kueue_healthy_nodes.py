"""Ways in which a sound node looks faulty on Kubernetes, each beside the real fault that it resembles."""

import pytest

from helpers.builders.kube_jobs import START, container_status, ended, set_condition, stamp
from helpers.support import raised, verdict

BUG = raised(None, "ValueError: bad batch")
TAINT = ("DeletionByTaintManager", "Taint manager: deleting due to NoExecute taint")
DRAIN = ("EvictionByEvictionAPI", "Eviction API: evicting")
POD_GC = ("DeletionByPodGC", "PodGC: node no longer exists")
OFF_THE_BUS = "NVRM: Xid (PCI:0000:cb:00): 79, pid=4242, name=other, GPU has fallen off the bus."
CONTAINED = "NVRM: Xid (PCI:0000:cb:00): 94, pid=4242, name=other, Contained: SM (0x1). RST: No, D-RST: No"
TOPOLOGY = {"levels": ["kubernetes.io/hostname"], "domains": [{"values": [f"gpu-{n}"], "count": 1} for n in (1, 2)]}
THE_BUG = ("app.exception", [], [0], [])


def blameless(cause, ranks=()):
    return cause, [], list(ranks), []


def lost(node):
    return "host.down", [node], [], [node]


@pytest.fixture
def cluster(fake_kube):
    return fake_kube


@pytest.fixture
def judged(kueue_site):
    return lambda job: verdict(kueue_site.diagnose(job.id))


@pytest.fixture
def kernel_log(kueue_site):
    def write(at, *lines):
        (kueue_site.folder / "gpu-1.log").write_text("".join(f"{stamp(at)} gpu-1 kernel: {each}\n" for each in lines))
        kueue_site.configure(files={"node_logs": [f"{kueue_site.folder}/{{node}}.log"]})

    return write


def not_ready(cluster, name, at, message):
    set_condition(cluster.nodes[name], "Ready", False, at, "KubeletNotReady", message)
    cluster.server.put(cluster.nodes[name])
    cluster.event(cluster.nodes[name], at, "NodeNotReady", f"Node {name} status is now: NodeNotReady")


def reboot(cluster, name, at):
    cluster.event(cluster.nodes[name], at, "Rebooted", f"Node {name} has been rebooted", "Warning")


@pytest.mark.parametrize(("reason", "at"), [("DeletingNode", -995), ("RemovingNode", -600), (None, -940)])
def test_a_silent_node_that_was_then_removed_is_not_blamed(cluster, judged, reason, at):
    job = cluster.started()
    cluster.node("gpu-2", "Unknown", -1000)
    if reason:
        cluster.event(cluster.nodes["gpu-2"], at, reason, "gpu-2 does not exist in the cloud provider")
    else:
        job.disrupt(1, at, *POD_GC)
    assert judged(job.finish(-900)) == blameless("host.down", [] if reason else [1])


@pytest.mark.parametrize("removed", ["gpu-1", "gpu-2"])
def test_the_removal_of_another_node_or_at_another_time_excuses_nothing(cluster, judged, removed):
    job = cluster.started()
    cluster.node("gpu-2", "Unknown", -1300)
    cluster.node("gpu-2", True, -950)
    cluster.event(cluster.nodes[removed], -500, "RemovingNode", "Removing Node from Controller")
    assert judged(job.disrupt(1, -1000, *TAINT).finish(-900)) == lost("gpu-2")


@pytest.mark.parametrize(
    ("message", "expected"), [("node is shutting down", blameless("host.down")), ("PLEG is not healthy", lost("gpu-2"))]
)
def test_a_node_that_announces_its_shutdown_is_not_blamed(cluster, judged, message, expected):
    job = cluster.started()
    not_ready(cluster, "gpu-2", -931, message)
    assert judged(job.finish(-900)) == expected


@pytest.mark.parametrize(("left", "expected"), [(-931, blameless("host.down")), (-1500, lost("gpu-2"))])
def test_a_shutdown_that_only_the_pod_tells_of_excuses_no_earlier_fault(cluster, judged, left, expected):
    job = cluster.started()
    not_ready(cluster, "gpu-2", left, "")
    job.disrupt(1, -930, "TerminationByKubelet", "Pod was terminated in response to imminent node shutdown.")
    cluster.node("gpu-2", "Unknown", -860)
    assert judged(job.exit(1, -915, 137).exit(0, -910).finish(-900)) == expected


@pytest.mark.parametrize("rejected", [True, False])
def test_a_pod_that_failed_before_it_ran_has_left_its_node(cluster, judged, rejected):
    job = cluster.job(count=1).admit(START)
    waiting = {"waiting": {"reason": "PodInitializing"}}
    pod = job.pod(0, START + 5, "gpu-1", waiting, initContainers=[{"name": "fetch", "image": "fetch"}])
    if rejected:
        pod["status"] = {"reason": "OutOfcpu", "message": "Pod was rejected", "startTime": stamp(START + 5)}
    else:
        pod["status"]["initContainerStatuses"] = [container_status("fetch", ended(START + 5, START + 20, 1))]
        job.log(pod, [], "fetch")
    pod["status"]["phase"] = "Failed"
    cluster.server.put(pod)
    job.pods = [job.pod(0, START + 40, "gpu-2")]
    cluster.node("gpu-1", "Unknown", -2000)
    assert judged(job.exit(0, -900, says=BUG).finish(-890)) == THE_BUG


@pytest.mark.parametrize("state", [None, {"waiting": {"reason": "ContainerCreating"}}])
def test_a_pod_that_was_failed_for_its_nodes_loss_was_still_there(cluster, judged, state):
    job = cluster.job(count=1).admit(START)
    job.pods = [job.pod(0, START + 5, "gpu-1", state)]
    cluster.node("gpu-1", "Unknown", -1300)
    job.pods[0]["status"]["phase"] = "Failed"
    job.disrupt(0, -1000, "DeletionByPodGC", "PodGC: pod is terminating on an out-of-service node")
    assert judged(job.finish(-890)) == lost("gpu-1")


@pytest.mark.parametrize(
    ("code", "reason", "cause"), [(1, "Error", "app.exception"), (137, "OOMKilled", "app.host_oom")]
)
def test_a_gpu_fault_after_the_pod_there_had_finished_is_not_the_jobs(cluster, judged, kernel_log, code, reason, cause):
    kernel_log(-1500, OFF_THE_BUS)
    job = cluster.started().exit(0, -2500, 0, "Completed").exit(1, -900, code, reason, BUG if code == 1 else ())
    assert judged(job.finish(-890)) == blameless(cause, [1])


def test_a_gpu_fault_before_the_pod_came_is_not_the_jobs(cluster, judged, kernel_log):
    kernel_log(-1500, OFF_THE_BUS)
    assert judged(cluster.job(count=1).admit(START).start_pods(-1200).exit(0, -900, says=BUG).finish(-890)) == THE_BUG


@pytest.mark.parametrize("at", [-1510, -1490])
def test_a_gpu_fault_as_the_pod_there_failed_is_the_jobs(cluster, judged, kernel_log, at):
    kernel_log(at, OFF_THE_BUS)
    cause, nodes, _, drains = judged(cluster.started().exit(0, -1500).exit(1, -900).finish(-890))
    assert (cause, nodes, drains) == ("gpu.off_bus", ["gpu-1"], ["gpu-1"])


@pytest.mark.parametrize("keeps_its_log", [True, False])
@pytest.mark.parametrize(
    ("line", "expected"),
    [(CONTAINED, blameless("scheduler.preempted")), (OFF_THE_BUS, ("gpu.off_bus", ["gpu-1"], [], ["gpu-1"]))],
)
def test_only_a_fault_of_more_than_one_process_outweighs_a_preemption(
    cluster, kueue_site, judged, kernel_log, line, expected, keeps_its_log
):
    kernel_log(-1000, line)
    job = cluster.started(count=1)
    kueue_site.sweep()
    if keeps_its_log:
        job.pods = []
    assert judged(job.evict(-900)) == expected


@pytest.mark.parametrize("cgroup", ["/kubepods/burstable/pod{}/ab", "/kubepods.slice/kubepods-pod{}.slice/ab.scope"])
@pytest.mark.parametrize(("own", "preempted"), [(True, True), (False, True), (False, False)])
def test_an_oom_kill_is_that_of_the_pod_in_its_cgroup(cluster, kueue_site, kernel_log, cgroup, own, preempted):
    job = cluster.started(count=1)
    uid = job.pods[0]["metadata"]["uid"] if own else "11111111-2222-3333-4444-555555555555"
    path = cgroup.format(uid.replace("-", "_") if "slice" in cgroup else uid)
    kernel_log(
        -1000,
        f"oom-kill:constraint=CONSTRAINT_MEMCG,oom_memcg={path},task_memcg={path},task=loader,pid=777,uid=0",
        "Memory cgroup out of memory: Killed process 777 (loader) total-vm:100kB",
    )
    kueue_site.sweep()
    diagnosis = kueue_site.diagnose((job.evict(-900) if preempted else job.delete_pods().finish(-900)).id)
    cause = "app.host_oom" if own else "scheduler.preempted" if preempted else "unknown"
    assert (verdict(diagnosis), "loader" in diagnosis.summary) == (blameless(cause), own)


@pytest.mark.parametrize(("left", "back", "blamed"), [(-2800, -2790, False), (-970, -960, False), (-1300, -925, True)])
def test_an_eviction_counts_against_a_node_only_while_it_was_away(cluster, judged, left, back, blamed):
    job = cluster.started()
    cluster.node("gpu-2", "Unknown", left)
    cluster.node("gpu-2", True, back)
    job.disrupt(1, -930, *DRAIN).exit(1, -920, 143).exit(0, -910).finish(-900)
    assert judged(job) == (lost("gpu-2") if blamed else blameless("scheduler.evicted"))


@pytest.mark.parametrize(
    ("others", "at", "removed", "blamed"),
    [
        (39, -1300, False, False),
        (2, -1290, False, False),
        (1, -1300, False, True),
        (9, -2000, False, True),
        (9, -1300, True, True),
    ],
)
def test_a_node_that_went_silent_with_many_of_the_cluster_is_not_blamed(cluster, judged, others, at, removed, blamed):
    job = cluster.started(count=1)
    cluster.node("gpu-1", "Unknown", -1300)
    for name in (f"cpu-{number}" for number in range(others)):
        cluster.node(name, "Unknown", at)
        if removed:
            cluster.event(cluster.nodes[name], at + 30, "RemovingNode", "Removing Node from Controller")
    assert judged(job.disrupt(0, -1000, *TAINT).finish(-930)) == (lost("gpu-1") if blamed else blameless("host.down"))


def test_an_outage_is_still_known_once_its_events_are_gone(cluster, kueue_site, judged):
    job = cluster.started(count=1)
    for number in range(1, 6):
        cluster.node(f"gpu-{number}", "Unknown", -1300)
    kueue_site.sweep()
    cluster.expire_events()
    assert judged(job.finish(-930)) == blameless("host.down")


@pytest.mark.parametrize("deleted", [1, 2])
def test_an_assigned_node_counts_only_while_no_pod_says_more(cluster, judged, deleted):
    job = cluster.job().admit(START, TOPOLOGY).start_pods(START + 5).exit(0, -900, says=BUG)
    for _ in range(deleted):
        cluster.server.delete(job.pods.pop())
    cluster.node("gpu-2", "Unknown", -1300)
    assert judged(job.finish(-890)) == (THE_BUG if job.pods else lost("gpu-2"))


def test_the_log_of_an_assigned_node_with_no_known_pod_does_not_blame_it(cluster, judged, kernel_log):
    kernel_log(-1000, OFF_THE_BUS)
    job = cluster.job().admit(START, TOPOLOGY).start_pods(START + 5).exit(1, -900, 137, "OOMKilled")
    cluster.server.delete(job.pods.pop(0))
    assert judged(job.finish(-890)) == blameless("app.host_oom", [1])


def test_an_assigned_node_that_kueue_evicted_for_was_still_needed(cluster, judged):
    job = cluster.job().admit(START, TOPOLOGY).start_pods(START + 5)
    job.pods.pop(0)
    cluster.node("gpu-2", "Unknown", -940)
    job.evict(-900, "NodeFailures", "Workload was evicted as there was no replacement for unhealthy node(s): gpu-2")
    assert judged(job) == lost("gpu-2")


@pytest.mark.parametrize("silent", [True, False])
@pytest.mark.parametrize(
    "line",
    [
        "watcher: Node gpu-2 status is now: NodeNotReady",
        "kubernetes Node/gpu-2 node=gpu-2 job=present Ready=Unknown NodeStatusUnknown: stopped",
    ],
)
def test_only_the_record_says_that_a_node_was_lost(cluster, judged, line, silent):
    job = cluster.started().exit(0, -900, says=[line, *BUG])
    if silent:
        cluster.node("gpu-2", "Unknown", -910)
    assert judged(job.finish(-890)) == (lost("gpu-2") if silent else THE_BUG)


@pytest.mark.parametrize("silent", [True, False])
def test_a_late_reboot_explains_an_error_only_if_the_node_had_gone_silent(cluster, judged, silent):
    job = cluster.started().exit(0, -1400, says=BUG)
    if silent:
        cluster.node("gpu-2", "Unknown", -1360)
        cluster.node("gpu-2", True, -899)
    reboot(cluster, "gpu-2", -900)
    assert judged(job.exit(1, -902, 255, "Unknown").finish(-890)) == (lost("gpu-2") if silent else THE_BUG)
