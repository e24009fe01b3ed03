"""Each admission is an attempt, and stays findable while Kubernetes forgets it."""

import time

import pytest

from gpu_attribution.blueprint.core.errors import UnknownJob
from gpu_attribution.blueprint.store.admissions import delete_old_admissions
from gpu_attribution.engine.errors import WrongCall
from helpers.builders.kube_jobs import START, moment, set_condition
from helpers.sites import coverage, errors
from helpers.support import verdict

LEVELS = ["example.com/rack", "kubernetes.io/hostname"]
DOMAINS = {
    "levels": LEVELS,
    "domains": [{"values": ["r1", node], "count": 1} for node in ("gpu-1.a", "gpu-2.a", "big")],
}
ROOTS = {"individual": {"prefix": "gpu-", "roots": ["1", "2"], "suffix": ".a"}}
SLICES = {
    "levels": LEVELS,
    "slices": [
        {"domainCount": 2, "valuesPerLevel": [{"universal": "r1"}, ROOTS], "podCounts": {"individual": [1, 1]}},
        {
            "domainCount": 1,
            "valuesPerLevel": [{"universal": "r1"}, {"universal": "big"}],
            "podCounts": {"universal": 1},
        },
    ],
}


def attempts(site, job_id="ml/train"):
    found = site.service().pipeline.scheduler.attempts(job_id, None)
    return [(each.workload.state, each.workload.start, each.workload.end, each.workload.nodes) for each in found]


def preempted_and_failed(kube, between=lambda: None, **options):
    job = kube.started(**options)
    between()
    job.evict(-2000).admit(-1500).start_pods(-1495, first_node=3)
    return job.exit(0, -900, 137, "OOMKilled").finish(-890)


def test_each_admission_has_its_own_nodes_and_verdict(kube, kueue_site):
    job = preempted_and_failed(kube, kueue_site.sweep, kind="PyTorchJob")
    assert attempts(kueue_site) == [
        ("PREEMPTED", moment(START), moment(-2000), ("gpu-1", "gpu-2")),
        ("FAILED", moment(-1500), moment(-890), ("gpu-3", "gpu-4")),
    ]
    assert kueue_site.sweep().stored == {"scheduler": 1, "application": 1}
    assert [kueue_site.diagnose(job.id, attempt=n).cause for n in (1, None)] == ["scheduler.preempted", "app.host_oom"]
    assert len(kueue_site.stored()) == 2


def test_events_tell_of_admissions_that_nobody_saw(kube, kueue_site):
    kube.started().evict(-2500).admit(-2400).evict(-2000, "ClusterQueueStopped", "stopped").admit(-1500)
    assert [each[:3] for each in attempts(kueue_site)] == [
        ("PREEMPTED", moment(START + 1), moment(-2500)),
        ("EVICTED", moment(-2399), moment(-2000)),
        ("RUNNING", moment(-1500), None),
    ]


@pytest.mark.parametrize("version", ["v1beta1", "v1beta2"])
def test_without_events_one_earlier_admission_is_worked_out_from_the_conditions(kube, kueue_site, version):
    job = preempted_and_failed(kube, version=version)
    kube.expire_events()
    assert attempts(kueue_site)[0] == ("PREEMPTED", moment(START), moment(-1980), ())
    assert "prioritization in the ClusterQueue" in kueue_site.diagnose(job.id, attempt=1).summary
    assert kueue_site.diagnose(job.id).cause == "app.host_oom"


def test_an_admission_in_the_second_of_an_eviction_is_not_ended_by_it(fake_kube, kueue_site):
    job = fake_kube.started()
    kueue_site.sweep()
    job.evict(-2000).admit(-2000)
    assert [each[0] for each in attempts(kueue_site)] == ["PREEMPTED", "RUNNING"]


def test_pods_that_were_seen_before_their_admission_was_go_to_that_admission(fake_kube, kueue_site):
    job = fake_kube.started()
    kueue_site.sweep()
    later = job.delete_pods().start_pods(-1495, first_node=3).pods
    kueue_site.sweep()
    job.pods = []
    job.evict(-2000).admit(-1500)
    assert [each[3] for each in attempts(kueue_site)] == [
        ("gpu-1", "gpu-2"),
        tuple(pod["spec"]["nodeName"] for pod in later),
    ]


def test_evictions_that_left_no_trace_are_counted_in_coverage(fake_kube, kueue_site):
    job = fake_kube.started().evict(-2500).admit(-2400).evict(-2000).admit(-1500).evict(-900)
    fake_kube.expire_events()
    assert [kueue_site.sweep().stored.total() for _ in range(2)] == [1, 0]
    diagnosis = kueue_site.diagnose(job.id)
    assert (diagnosis.cause, diagnosis.workload.start, len(kueue_site.stored())) == ("scheduler.preempted", None, 1)
    assert "2 evictions with no record left" in errors(diagnosis) and "its start" in errors(diagnosis)


def test_a_job_first_seen_hours_later_says_that_its_events_are_gone(fake_kube, kueue_site):
    assert "Events last an hour" in errors(kueue_site.diagnose(fake_kube.started(at=-9000).finish(-8000).id))


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgresql", marks=pytest.mark.live)])
def test_attempts_outlive_their_workload_until_they_are_pruned(kube, kueue_site, database, request):
    if database == "postgresql":
        kueue_site.configure(database_url=request.getfixturevalue("postgres_server").new_database())
    job = preempted_and_failed(kube, kueue_site.sweep)
    kueue_site.sweep()
    before = attempts(kueue_site)
    job.delete()
    kube.expire_events()
    assert attempts(kueue_site) == attempts(kueue_site, job.workload_id) == before
    assert verdict(kueue_site.diagnose(job.id, refresh=True)) == ("app.host_oom", [], [0], [])
    assert [delete_old_admissions(kueue_site.database, int(moment(at).timestamp())) for at in (-2500, -1000, 0)] == [
        0,
        0,
        2,
    ]
    with pytest.raises(UnknownJob):
        kueue_site.diagnose(job.id)


@pytest.mark.parametrize(
    ("reason", "expected"),
    [("Completed", "none"), ("BackoffLimitExceeded", "unknown"), ("Killing", "scheduler.cancelled"), (None, "unknown")],
)
def test_a_job_that_went_between_two_sweeps_is_closed(fake_kube, kueue_site, reason, expected):
    job = fake_kube.started()
    kueue_site.sweep()
    if reason:
        fake_kube.event(
            job.pods[0] if reason == "Killing" else job.owner, int(time.time() - moment(0).timestamp()), reason, ""
        )
    job.delete()
    kueue_site.sweep()
    [record] = kueue_site.stored()
    assert (record.diagnosis.cause, record.diagnosis.workload.nodes) == (expected, ("gpu-1", "gpu-2"))
    assert ("last seen running" in errors(record.diagnosis)) == (reason is None)


def test_a_group_whose_pods_failed_is_closed_when_it_is_deleted(fake_kube, kueue_site):
    job = fake_kube.started("PodGroup").exit(0, -900, 137, "OOMKilled").exit(1, -880)
    assert not kueue_site.sweep().stored
    job.delete()
    assert attempts(kueue_site)[0][:3] == ("FAILED", moment(START), moment(-880))


@pytest.mark.parametrize("kind", ["Job", "JobSet", "TrainJob"])
def test_a_name_that_is_used_again_is_another_job(kube, kueue_site, kind):
    old = kube.started(kind).exit(0, -2000, 137, "OOMKilled").finish(-1990)
    kueue_site.sweep()
    old.delete(pods=False)
    kube.job(kind).admit(-1500).start_pods(-1495, first_node=3).finish(-900)
    assert attempts(kueue_site) == [("FAILED", moment(-1500), moment(-900), ("gpu-3", "gpu-4"))]
    assert attempts(kueue_site, old.workload_id) == [("FAILED", moment(START), moment(-1990), ("gpu-1", "gpu-2"))]


@pytest.mark.parametrize("kind", ["Job", "JobSet"])
def test_a_namesakes_pod_is_told_by_uid_where_its_time_would_fit(fake_kube, kueue_site, kind):
    fake_kube.started(kind).delete(pods=False)
    fake_kube.job(kind).admit(START).start_pods(START + 5, first_node=3)
    assert attempts(kueue_site)[0][3] == ("gpu-3", "gpu-4")


def test_two_kinds_with_one_name_must_be_told_apart(kube, kueue_site):
    job, _ = kube.started("Job"), kube.started("JobSet")
    with pytest.raises(WrongCall, match=f"several jobs are named ml/train.*{job.workload_id}"):
        kueue_site.diagnose("ml/train")


def test_a_pod_of_a_group_leads_to_the_group(kube, kueue_site):
    job = kube.started("PodGroup")
    assert kueue_site.diagnose(f"ml/{job.pods[0]['metadata']['name']}").workload.id == "ml/train"


def test_a_workload_is_found_after_its_owner_has_gone(kube, kueue_site):
    job = kube.started().finish(-900)
    kube.server.delete(job.owner)
    assert attempts(kueue_site)[0][0] == "FAILED"


def test_a_job_that_waits_has_not_started_and_one_that_lost_only_its_quota_has_no_attempt(kube, kueue_site):
    job = kube.job()
    set_condition(job.workload, "Evicted", True, -900, "AdmissionCheck", "retry")
    kube.server.put(job.workload)
    assert not kueue_site.sweep().stored
    assert kueue_site.diagnose(job.id).summary == "Job ml/train has not started."


@pytest.mark.parametrize(("version", "topology"), [("v1beta1", DOMAINS), ("v1beta2", SLICES)])
def test_the_topology_assignment_names_nodes_and_is_remembered(fake_kube, kueue_site, version, topology):
    fake_kube.server.versions = [version]
    job = fake_kube.job(version=version).admit(START, topology)
    kueue_site.sweep()
    job.evict(-900)
    assert attempts(kueue_site) == [("PREEMPTED", moment(START), moment(-900), ("gpu-1.a", "gpu-2.a", "big"))]
    [attempt] = kueue_site.service().pipeline.scheduler.attempts(job.id, None)
    assert "priority class low" in attempt.records["kubernetes"]


def test_a_level_other_than_the_hostname_names_no_node(fake_kube, kueue_site):
    fake_kube.job().admit(START, {"levels": LEVELS[:1], "domains": [{"values": ["r1"], "count": 2}]})
    assert attempts(kueue_site)[0][3] == ()


def test_pods_that_cannot_be_listed_are_not_taken_for_gone(fake_kube, kueue_site):
    job = fake_kube.started()
    kueue_site.sweep()
    job.exit(0, -900, 137, "OOMKilled").finish(-890)
    fake_kube.server.refuse["/pods$"] = 500
    kueue_site.sweep()
    [record] = kueue_site.stored()
    assert (record.provisional, coverage(record.diagnosis, "pod_logs").sources_read) == ("kueue failed", 2)
    fake_kube.server.refuse.clear()
    kueue_site.sweep()
    assert [(each.provisional, each.diagnosis.cause) for each in kueue_site.stored()] == [(None, "app.host_oom")]


def test_attempts_keep_their_numbers_when_the_first_is_old_and_a_workloads_name_finds_their_page(fake_kube, kueue_site):
    job = preempted_and_failed(fake_kube, kueue_site.sweep)
    kueue_site.sweep()
    assert delete_old_admissions(kueue_site.database, int(moment(-1700).timestamp())) == 0
    with kueue_site.client() as client:
        assert "Attempt 2 (this one)" in client.get("/find", params={"q": job.workload_id}).text
