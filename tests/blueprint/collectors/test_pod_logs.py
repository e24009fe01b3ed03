"""The collector `pod_logs`, and Loki's stream for the pods that are gone."""

import pytest

from gpu_attribution.blueprint.core.config import load_config
from gpu_attribution.blueprint.core.errors import ConfigError
from helpers.builders.kube_jobs import START, container_status, ended, moment, running, stamp
from helpers.fakes.loki import FakeLoki, push
from helpers.sites import NO_MODULE, OUT_OF_MEMORY, coverage, errors, quoted
from helpers.support import raised, verdict


def logs_of(answer):
    items = [item for item in answer.outcome.evidence.items if item.header.collector == "pod_logs"]
    return {item.header.source.rpartition("/")[2]: item.content.again().read(2**24).decode() for item in items}


def test_every_container_is_read_with_its_instance_before(kube, kueue_site):
    job = kube.job(count=1).admit(START)
    inits = [{"name": "fetch", "image": "fetch"}]
    containers = [*job.spec["containers"], {"name": "never", "image": "never"}]
    pod = job.pod(0, START + 5, "gpu-1", initContainers=inits, containers=containers)
    pod["status"]["initContainerStatuses"] = [container_status("fetch", ended(START + 5, START + 9, 0, "Completed"))]
    pod["status"]["containerStatuses"] = [
        container_status("main", running(-895), ended(START + 10, -900, 1)),
        container_status("never", {"waiting": {"reason": "ContainerCreating"}}),
    ]
    kube.server.put(pod)
    job.log(pod, [(START + 6, "fetched")], "fetch")
    job.log(pod, [(START + 10, "first"), (-901, NO_MODULE)], previous=True)
    job.log(pod, [(-895, "second")])
    answer = kueue_site.answer(job.finish(-890).id)
    first_lines = {name: text.split("\n")[0] for name, text in logs_of(answer).items()}
    assert first_lines == {"fetch.log": "fetched", "main.log": "second", "main-previous.log": "first"}
    diagnosis = answer.record.diagnosis
    assert (diagnosis.cause, coverage(diagnosis, "pod_logs").error) == ("app.environment", None)


def test_a_container_that_waits_to_be_restarted_has_only_its_last_instances_log(fake_kube, kueue_site):
    job = fake_kube.started(count=1)
    waiting = {"waiting": {"reason": "CrashLoopBackOff"}}
    job.pods[0]["status"]["containerStatuses"] = [container_status("main", waiting, ended(START + 5, -900, 1))]
    fake_kube.server.put(job.pods[0])
    assert list(logs_of(kueue_site.answer(job.id))) == ["main.log"]


def test_only_the_attempts_lines_are_read_and_they_are_left_as_printed(kube, kueue_site):
    job = kube.started(count=1)
    job.log(job.pods[0], [(START - 1, OUT_OF_MEMORY), (START, "inside"), (-829, OUT_OF_MEMORY)])
    assert logs_of(kueue_site.answer(job.finish(-890).id)) == {
        "main.log": f"inside\n-- {stamp(START)[:-1]}.123456Z --\n"
    }


def test_a_long_log_keeps_its_end(kube, kueue_site):
    job = kube.started(count=1)
    job.log(job.pods[0], [(START + 5, f"line {number} " + "x" * 3000) for number in range(1000)])
    job.exit(0, -900, says=[NO_MODULE]).finish(-890)
    answer = kueue_site.configure(kueue=kube.settings(max_lines=300)).answer(job.id)
    assert answer.record.diagnosis.cause == "app.environment" and "read from the end" in errors(answer.record.diagnosis)
    assert len(logs_of(answer)["main.log"]) < 310 * 1024


def test_a_log_that_may_have_been_rotated_says_so(fake_kube, kueue_site):
    job = fake_kube.started(count=1)
    job.log(job.pods[0], [(-1000, "the first line of the newest file")])
    assert "only its newest file" in errors(kueue_site.diagnose(job.finish(-890).id))


def test_a_log_cut_in_a_character_is_read(kube, kueue_site):
    job = kube.started(count=1)
    job.log(job.pods[0], f"{stamp(-900)} {NO_MODULE}\n{stamp(-900)} 加载".encode()[:-1])
    assert kueue_site.diagnose(job.finish(-890).id).cause == "app.environment"


@pytest.mark.parametrize("answer", [b"unable to retrieve container logs for containerd://0a0b", None])
def test_a_removed_container_is_a_gap_and_not_a_line_of_the_job(kube, kueue_site, answer):
    job = kube.started(count=1)
    job.log(job.pods[0], answer)
    record = kueue_site.answer(job.finish(-890).id).record
    entry = coverage(record.diagnosis, "pod_logs")
    assert (entry.status, entry.sources_read, entry.missing_nodes, record.provisional) == (
        "partial",
        0,
        ("gpu-1",),
        None,
    )
    assert "unable" not in quoted(record.diagnosis)


def test_a_kubelet_that_does_not_answer_costs_its_own_logs_and_is_tried_again(kube, kueue_site):
    job = kube.started().exit(0, -900, says=[NO_MODULE]).finish(-890)
    kube.node("gpu-2", answers=False)
    record = kueue_site.answer(job.id).record
    entry = coverage(record.diagnosis, "pod_logs")
    assert (record.diagnosis.cause, record.provisional) == ("app.environment", "pod_logs failed")
    assert (entry.sources_read, entry.missing_nodes) == (1, ("gpu-2",)) and "answered 500" in entry.error


@pytest.mark.parametrize("what", ["pod", "node"])
def test_a_pod_or_node_that_goes_during_the_diagnosis_is_a_gap(kube, kueue_site, what):
    job, pipeline = kube.started().finish(-890), kueue_site.service().pipeline
    [attempt] = pipeline.scheduler.attempts(job.id, None)
    kube.server.delete(job.pods[1] if what == "pod" else kube.nodes["gpu-2"])
    entry = coverage(pipeline.diagnose(attempt).diagnosis, "pod_logs")
    assert (entry.status, entry.sources_read, entry.missing_nodes) == ("partial", 1, ("gpu-2",))


def test_a_pod_that_was_never_scheduled_is_not_asked_for(kube, kueue_site):
    job = kube.started(count=1)
    pod = kube.create("Pod", "unplaced", metadata={"labels": job.pods[0]["metadata"]["labels"]}, spec=job.spec)
    kube.event(pod, 0, "FailedScheduling", "0/1 nodes are available: 1 Insufficient nvidia.com/gpu.", "Warning")
    diagnosis = kueue_site.diagnose(job.id)
    assert (coverage(diagnosis, "pod_logs").error, diagnosis.workload.nodes) == (None, ("gpu-1",))
    assert "Insufficient nvidia.com/gpu" in quoted(diagnosis)


def test_logs_need_their_own_grant(fake_kube, kueue_site):
    fake_kube.server.refuse["/log$"] = 403
    diagnosis = kueue_site.diagnose(fake_kube.started().exit(0, -900, 137, "OOMKilled").finish(-890).id)
    assert diagnosis.cause == "app.host_oom" and "pods/log needs a grant" in errors(diagnosis)


def test_of_very_many_pods_those_that_failed_first_are_read(fake_kube, kueue_site):
    job = fake_kube.started(count=1200).exit(1100, -900, says=raised(None, "KeyError: 'x'")).finish(-890)
    diagnosis = kueue_site.configure(kueue=fake_kube.settings(max_logs=50)).diagnose(job.id)
    assert (verdict(diagnosis), len(diagnosis.workload.nodes)) == (("app.exception", [], [1100], []), 1200)
    assert "1,150 pods" in errors(diagnosis) and len(fake_kube.server.calls) < 70


def test_what_was_read_is_kept_for_when_the_pod_is_gone(fake_kube, kueue_site):
    job = fake_kube.started().exit(0, -900, says=[NO_MODULE]).finish(-890)
    kueue_site.sweep()
    assert kueue_site.diagnose(job.delete().id, refresh=True).cause == "app.environment"


@pytest.mark.parametrize(("pod_logs", "sources"), [(True, (1, 1)), (False, (0, 2))])
def test_loki_gives_only_what_the_kubelets_do_not(fake_kube, kueue_site, pod_logs, sources):
    job = fake_kube.started("PyTorchJob", count=1)
    kueue_site.sweep()
    job.delete_pods().start_pods(-1000, first_node=5).finish(-890)
    with FakeLoki(backfill=True, auth=False) as loki:
        lines = [(moment(-1010), NO_MODULE), (moment(-1000), "starting")]
        push(loki.url, None, {"namespace": "ml", "pod": "train-worker-0"}, lines)
        kueue_site.configure(loki={"url": loki.url}, kueue=fake_kube.settings(pod_logs=pod_logs))
        diagnosis = kueue_site.diagnose(job.id)
    assert tuple(coverage(diagnosis, name).sources_read for name in ("pod_logs", "loki")) == sources
    assert (diagnosis.cause, diagnosis.origin.node) == ("app.environment", "gpu-1")


def test_a_stream_of_pods_needs_their_namespace(site):
    site.configure(loki={"url": "http://127.0.0.1:9", "streams": [{"name": "p", "kind": "job", "pod_label": "pod"}]})
    with pytest.raises(ConfigError, match="needs `namespace_label`"):
        load_config(site.path)
