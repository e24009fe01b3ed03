"""Kueue jobs from end to end. `make test-live` runs these against a real API server, holding only the shipped role."""

import json

import pytest

from helpers.builders.kube_jobs import START, moment
from helpers.fakes.loki import FakeLoki, push
from helpers.sites import OUT_OF_MEMORY, coverage, errors
from helpers.support import OFF_THE_BUS, diagnose_paths, raised, verdict

PEER_LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.7]:4242"


def failed_jobset(kube, site):
    job = kube.started("JobSet", count=3)
    job.exit(1, -900, says=raised(None, "KeyError: 'input_ids'")).exit(0, -895, says=[PEER_LOST])
    job.finish(-890, message="jobset failed due to one or more job failures (first failed job: train-workers-0)")
    return ("app.exception", [], [1], []), "fail"


def oom_kill(kube, site):
    kube.started().exit(1, -900, 137, "OOMKilled").exit(0, -898, says=[PEER_LOST]).finish(-890)
    return ("app.host_oom", [], [1], []), "fail"


def preemption(kube, site):
    job = kube.started()
    assert not site.sweep().stored
    job.evict(-900)
    return ("scheduler.preempted", [], [], []), "preempted"


def lost_node(kube, site):
    job = kube.started(count=3)
    job.exit(0, -940, says=[PEER_LOST]).exit(2, -939, says=[PEER_LOST]).finish(-930)
    kube.node("gpu-2", "Unknown", -895)
    return ("host.down", ["gpu-2"], [], ["gpu-2"]), "fail"


SCENARIOS = [failed_jobset, oom_kill, preemption, lost_node]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_failure_is_diagnosed_by_post(kube, kueue_site, scenario):
    (cause, nodes, ranks, drains), state = scenario(kube, kueue_site)
    with kueue_site.client() as client:
        first, again = (client.post("/v1/diagnoses?wait=300", json={"job_id": "ml/train"}) for _ in range(2))
    body = first.json()
    assert (first.status_code, again.status_code, body["provisional"]) == (201, 200, False), body
    assert (body["cause"], body["responsible_nodes"], body["responsible_ranks"]) == (cause, nodes, ranks)
    assert (body["terminal_state"], body["workload"]["nodes"][:2]) == (state, ["gpu-1", "gpu-2"])
    commands = [action["command"] for action in body["actions"] if action["kind"] == "drain_node"]
    assert commands == [f"kubectl cordon {node}" for node in drains]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_failure_is_diagnosed_by_sweep_and_only_once(kube, kueue_site, scenario):
    expected, state = scenario(kube, kueue_site)
    assert [kueue_site.sweep().stored.total() for _ in range(2)] == [1, 0]
    [record] = kueue_site.stored()
    assert (verdict(record.diagnosis), record.diagnosis.terminal_state, record.provisional) == (expected, state, None)
    assert not kueue_site.answer("ml/train").is_new


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_bundle_gives_the_same_verdict(fake_kube, kueue_site, scenario, tmp_path):
    expected, _ = scenario(fake_kube, kueue_site)
    code, _, problems = kueue_site.run("bundle", "--job", "ml/train", tmp_path / "case")
    assert code == 0, problems
    offline, online = diagnose_paths(tmp_path / "case" / "input"), kueue_site.diagnose("ml/train")
    assert (verdict(offline), offline.summary, offline.symptoms) == (expected, online.summary, online.symptoms)


@pytest.mark.slow
def test_a_remote_engine_gives_the_same_verdict(fake_kube, kueue_site, site):
    expected, _ = lost_node(fake_kube, kueue_site)
    with site.serving() as engine:
        answer = kueue_site.configure(engine={"url": str(engine.base_url)}).answer("ml/train")
    assert (verdict(answer.record.diagnosis), answer.outcome.timeline) == (expected, None)


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("Job", [1]),
        ("JobSet", [1]),
        ("TrainJob", [1]),
        ("PyTorchJob", [1]),
        ("RayJob", []),
        ("PodGroup", []),
        ("Pod", []),
    ],
)
def test_each_kind_is_found_by_its_name_and_by_its_workloads(kube, kueue_site, kind, ranks):
    job = kube.started(kind, count=1 if kind == "Pod" else 2)
    kube.started(kind, "other", count=1).exit(0, -1000, 137, "OOMKilled")
    job.exit(-1, -900, says=raised(None, "KeyError: 'input_ids'")).finish(-890)
    by_owner, by_workload = kueue_site.answer(job.id), kueue_site.answer(job.workload_id)
    diagnosis = by_owner.record.diagnosis
    assert (verdict(diagnosis), diagnosis.origin.node) == (("app.exception", [], ranks, []), f"gpu-{job.count}")
    assert (by_workload.is_new, by_workload.record.id) == (False, by_owner.record.id)
    workload = diagnosis.workload
    assert (workload.id, workload.cluster, workload.start, workload.end) == (job.id, "lab", moment(START), moment(-890))
    assert (workload.account, workload.partition, workload.gpu_count) == ("ml", "research", job.count)


def test_a_deleted_pods_log_comes_from_loki_and_is_placed_by_the_record(kube, kueue_site):
    job = kube.started()
    kueue_site.sweep()
    pod = job.pods[1]["metadata"]["name"]
    job.evict(-900)
    with FakeLoki(backfill=True, auth=False) as loki:
        for namespace, line in (("ml", OUT_OF_MEMORY.partition(" ")[2]), ("other", OFF_THE_BUS)):
            push(loki.url, None, {"namespace": namespace, "pod": pod, "container": "main"}, [(moment(-1500), line)])
        diagnosis = kueue_site.configure(loki={"url": loki.url}).diagnose(job.id)
    assert (verdict(diagnosis), diagnosis.origin.node) == (("app.gpu_oom", [], [1], []), "gpu-2")
    assert (coverage(diagnosis, "loki").sources_read, coverage(diagnosis, "pod_logs").status) == (1, "empty")


def test_what_an_eviction_took_before_anyone_looked_is_stated(kube, kueue_site):
    diagnosis = kueue_site.diagnose(kube.started().evict(-900).id)
    assert (diagnosis.cause, diagnosis.workload.nodes, diagnosis.workload.gpu_count) == ("scheduler.preempted", (), 2)
    assert coverage(diagnosis, "kueue").status == "partial" and "logs and placement" in errors(diagnosis)


def test_with_no_configuration_the_commands_use_the_current_kubeconfig(kube, kueue_site, tmp_path):
    oom_kill(kube, kueue_site)
    bare = {"ATTRIBUTION_CONFIG": "", "KUBECONFIG": str(kube.server.kubeconfig), "PATH": str(tmp_path)}
    bare["XDG_DATA_HOME"] = str(tmp_path)
    code, printed, problems = kueue_site.run("sweep", **bare)
    assert code == 0 and "Job ml/train failed: host out of memory on rank 1" in printed, problems
    code, printed, _ = kueue_site.run("diagnose", "--job", "ml/train", "--json", **bare)
    assert (code, json.loads(printed)["id"]) == (0, "1")
    code, _, problems = kueue_site.run("diagnose", "--job", "4711", **bare)
    assert code == 1 and "sacct" in problems


def test_check_finds_nothing_wanting(kube, kueue_site):
    oom_kill(kube, kueue_site)
    code, printed, _ = kueue_site.run("check", "--json")
    checks = {each["subject"]: each["status"] for each in json.loads(printed)["checks"]}
    assert (code, [checks[name] for name in ("kueue", "kueue access", "pod_logs")]) == (0, ["ok"] * 3), printed
    assert "slurm" not in checks and "job_files" not in checks
