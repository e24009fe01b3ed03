"""Reaching the cluster: credentials, versions, roles, paging, and living beside Slurm."""

import json
import socket
import subprocess
import sys

import pytest

from gpu_attribution.blueprint import BackendError
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.errors import UnknownJob
from gpu_attribution.blueprint.runtime import sweep
from gpu_attribution.blueprint.runtime.checks import run_checks
from gpu_attribution.blueprint.schedulers.kueue import api
from gpu_attribution.blueprint.schedulers.routing import swept_schedulers
from gpu_attribution.blueprint.store.queue import decode_attempt, encode_attempt
from helpers.servers.processes import free_port
from helpers.sites import coverage, errors


def oom_killed(kube, name="train"):
    return kube.started(name=name).exit(1, -900, 137, "OOMKilled").finish(-890)


@pytest.mark.slow
def test_lists_are_paged(kube, kueue_site, monkeypatch):
    monkeypatch.setattr(api, "PAGE_SIZE", 2)
    for number in range(7):
        oom_killed(kube, f"train{number}")
    assert kueue_site.sweep().stored == {"application": 7}
    assert {(each.diagnosis.cause, len(each.diagnosis.workload.nodes)) for each in kueue_site.stored()} == {
        ("app.host_oom", 2)
    }


def test_a_round_costs_a_few_requests_however_many_jobs_run_or_have_settled(fake_kube, kueue_site):
    for number in range(30):
        fake_kube.started(name=f"runs{number}").evict(-2000).admit(-1500).start_pods(-1495)
        oom_killed(fake_kube, f"ended{number}")
    kueue_site.sweep()
    (calls := fake_kube.server.calls).clear()
    kueue_site.sweep()
    assert len(calls) == 5 and not any("resourceVersion" in query for _, query in calls)


def test_attempts_reach_the_sweeps_other_processes(fake_kube, kueue_site, monkeypatch):
    monkeypatch.setattr(sweep, "_MIN_JOBS_FOR_PROCESSES", 1)
    oom_killed(fake_kube)
    kueue_site.configure(sweep={"processes": 2}).sweep()
    assert [coverage(each.diagnosis, "pod_logs").sources_read for each in kueue_site.stored()] == [2]


def test_attempts_reach_workers_with_their_pods(fake_kube, kueue_site):
    [attempt] = kueue_site.service().pipeline.scheduler.attempts(oom_killed(fake_kube).id, None)
    assert decode_attempt(encode_attempt(attempt)) == attempt and attempt.pods[0].logs


def test_one_damaged_workload_does_not_hold_up_a_sweep(kube, kueue_site):
    oom_killed(kube)
    kube.create("Workload", "damaged", spec={"podSets": "many"})
    assert kueue_site.sweep().stored == {"application": 1}
    with pytest.raises(BackendError, match="ml/damaged is not as Kueue writes one"):
        kueue_site.diagnose("ml/damaged")


@pytest.mark.parametrize(("versions", "problem"), [([], "has no Kueue"), (["v1"], "not v1beta1 or v1beta2")])
def test_an_absent_kueue_is_not_an_absent_job(fake_kube, kueue_site, versions, problem):
    fake_kube.server.versions = versions
    with pytest.raises(BackendError, match=problem):
        kueue_site.diagnose("ml/train")


def test_an_owner_that_may_not_be_read_is_found_through_its_workload(fake_kube, kueue_site):
    oom_killed(fake_kube)
    fake_kube.server.refuse["jobs/|jobsets/|nodes"] = 403
    record = kueue_site.answer("ml/train").record
    assert (record.diagnosis.cause, record.provisional) == ("app.host_oom", None)
    assert coverage(record.diagnosis, "kueue").status == "partial" and "403 for /api/v1/nodes" in errors(
        record.diagnosis
    )
    [check] = [each for each in run_checks(kueue_site.service().pipeline) if each.subject == "kueue access"]
    assert check.status == "warning" and "nodes, jobs, jobsets" in check.summary


@pytest.mark.parametrize("job_id", ["train", "ml/", "ml/a/b", "ml/..", "ml/a,b=c", "ML/train", "ml/a?watch=1", "ml/é"])
def test_an_id_that_is_no_name_is_refused_unasked(fake_kube, kueue_site, job_id):
    with pytest.raises(UnknownJob, match="not a Kueue job's namespace/name"):
        kueue_site.diagnose(job_id)
    assert not fake_kube.server.calls


def test_an_unknown_job_or_cluster_is_404(kube, kueue_site):
    oom_killed(kube)
    with kueue_site.client() as client:
        for lookup in ({"job_id": "ml/nothing"}, {"job_id": "none/train"}, {"job_id": "ml/train", "cluster": "other"}):
            assert client.post("/v1/diagnoses?wait=300", json=lookup).status_code == 404


def test_namespaces_limit_lookups_and_sweeps(kube, kueue_site):
    oom_killed(kube)
    with pytest.raises(UnknownJob, match=r"not among kueue\.namespaces"):
        kueue_site.configure(kueue=kube.settings(namespaces=["other"])).diagnose("ml/train")
    assert not kueue_site.sweep().stored
    kueue_site.configure(kueue=kube.settings(namespaces=["other", "ml"], cluster="east")).sweep()
    assert [each.diagnosis.workload.cluster for each in kueue_site.stored()] == ["east"]


@pytest.mark.parametrize(
    ("text", "context", "problem"),
    [(None, None, "cannot use"), ("a: [hunter2", None, "cannot use"), ("", "elsewhere", "elsewhere")],
)
def test_a_bad_kubeconfig_is_named(fake_kube, kueue_site, text, context, problem):
    path = fake_kube.server.kubeconfig
    path.unlink() if text is None else path.write_text(text or path.read_text())
    with pytest.raises(BackendError, match=problem) as raised:
        kueue_site.configure(kueue=fake_kube.settings(**({"context": context} if context else {}))).diagnose("ml/a")
    assert str(path) in str(raised.value) and "hunter2" not in str(raised.value)


def test_a_server_that_is_down_or_silent_is_an_error(fake_kube, kueue_site):
    path, text = fake_kube.server.kubeconfig, fake_kube.server.kubeconfig.read_text()
    kueue_site.configure(kueue=fake_kube.settings(timeout=0.3))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for port, problem in ((free_port(), "refused"), (silent.getsockname()[1], "timed out")):
            path.write_text(text.replace(fake_kube.server.url, f"http://127.0.0.1:{port}"))
            with pytest.raises(BackendError, match=f"cannot reach Kubernetes at .*{problem}"):
                kueue_site.diagnose("ml/train")


def test_with_no_credentials_a_kueue_id_says_so(site):
    with pytest.raises(UnknownJob, match="there is no kubeconfig"):
        site.diagnose("ml/train")


def test_without_a_store_the_job_is_still_diagnosed(fake_kube, kueue_site, tmp_path):
    oom_killed(fake_kube)
    (tmp_path / "file").touch()
    kueue_site.configure(database_url=f"sqlite:///{tmp_path}/file/store.db")
    code, printed, _ = kueue_site.run("diagnose", "--job", "ml/train", "--json")
    assert (code, json.loads(printed)["cause"], json.loads(printed)["provisional"]) == (0, "app.host_oom", True)


@pytest.mark.parametrize(
    ("settings", "has", "expected"),
    [
        ({}, "", "slurm"),
        ({}, "kubeconfig", "kueue"),
        ({}, "kubeconfig sacct", "slurm"),
        ({"kueue": {}}, "", "kueue"),
        ({"kueue": {}}, "sacct", "kueue slurm"),
        ({"kueue": {}, "scheduler": "slurm"}, "", "kueue slurm"),
        ({"scheduler": "kueue"}, "sacct", "kueue"),
        ({"scheduler": "kueue", "slurm": {}}, "", "kueue slurm"),
        ({"slurm": {}}, "kubeconfig", "slurm"),
    ],
)
def test_which_schedulers_are_swept(tmp_path, monkeypatch, settings, has, expected):
    for name in has.split():
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    assert swept_schedulers(Config(**settings)) == tuple(expected.split())


def test_a_site_with_both_sweeps_one_while_the_other_is_down(fake_kube, site, slurm):
    slurm.add("7", "TIMEOUT")
    oom_killed(fake_kube)
    fake_kube.server.refuse["."] = 503
    with pytest.raises(BackendError, match="503"):
        site.configure(kueue=fake_kube.settings()).sweep()
    [of_slurm] = site.stored()
    assert "pod_logs" not in [entry.collector for entry in of_slurm.diagnosis.coverage]
    fake_kube.server.refuse.clear()
    site.sweep()
    assert {each.diagnosis.workload.id for each in site.stored()} == {"7", "ml/train"}


def test_the_client_is_imported_only_when_a_cluster_is_asked():
    program = "import sys; from gpu_attribution.blueprint.runtime import checks; from gpu_attribution.blueprint.core import config; from gpu_attribution.blueprint.diagnosis import pipeline; pipeline.Pipeline(config.Config(kueue={})); print('kubernetes' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"


def test_a_namespace_or_an_object_that_cannot_be_read_holds_up_no_other(fake_kube, kueue_site):
    fake_kube.started().exit(0, -900, 137, "OOMKilled").finish(-890)
    odd = fake_kube.started("PyTorchJob", name="odd").finish(-800)
    odd.owner["status"] = {"conditions": [{"type": "Failed", "status": "True", "lastTransitionTime": "yesterday"}]}
    fake_kube.server.put(odd.owner)
    fake_kube.server.refuse = {"/namespaces/old/": 403}
    kueue_site.configure(kueue=fake_kube.settings(namespaces=["old", "ml"])).sweep()
    assert [each.diagnosis.cause for each in kueue_site.stored(job_id="ml/train")] == ["app.host_oom"]
