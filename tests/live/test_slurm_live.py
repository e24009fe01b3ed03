"""Real jobs on a real Slurm, each diagnosed by POST and by a sweep, into SQLite and into PostgreSQL."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest

from gpu_attribution.blueprint.core.settings.backends import SlurmSettings
from helpers.fuzzing import server_errors
from helpers.servers.processes import wait_for
from helpers.servers.slurm import cluster
from helpers.sites import Site, errors
from helpers.support import diagnose_paths, verdict

pytestmark = pytest.mark.live

RAISES = """python3 -c 'import os; print("loading", flush=True); {"0": 1}[os.environ["SLURM_PROCID"]]'"""
NO_MODULE = "python3 -c 'import no_such_module'"
NOBODY = {"user": "nobody", "group": "nogroup", "extra_groups": []}
# By name and attempt: the terminal state, the cause, and the responsible nodes.
EXPECTED = {
    ("succeeds", 1): ("pass", "none", []),
    ("raises", 1): ("fail", "app.exception", []),
    ("hides a failed step", 1): ("fail", "app.environment", []),
    ("times out", 1): ("timeout", "scheduler.time_limit", []),
    ("is cancelled", 1): ("cancelled", "scheduler.cancelled", []),
    ("never starts", 1): ("cancelled", "scheduler.cancelled", []),
    ("has no place for its log", 1): ("fail", "app.launch", []),
    ("exceeds its memory", 1): ("fail", "app.host_oom", []),
    ("array task that fails", 1): ("fail", "app.environment", []),
    ("array task that succeeds", 1): ("pass", "none", []),
    ("heterogeneous", 1): ("fail", "app.environment", []),
    ("has a log for each task", 1): ("fail", "app.exception", []),
    ("loses a node", 1): ("fail", "host.down", ["node-04"]),
    ("loses a node", 2): ("fail", "app.environment", []),
    ("loses its batch host and its log", 1): ("fail", "host.down", ["node-04"]),
    ("loses its batch host and its log", 2): ("pass", "none", []),
    ("links to a private file", 1): ("fail", "unknown", []),
}


@pytest.fixture(scope="module")
def lab():
    with cluster() as made, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", made.configuration)
        yield SimpleNamespace(cluster=made, jobs=run_jobs(made))


def run_jobs(slurm):
    """All at once, as a time limit and a lost node each take a minute."""
    private = slurm.work / "private"
    private.write_text("ValueError: the launch codes\n")
    private.chmod(0o600)
    safe, rerun = ("--exclude=node-04", "--mem=500M"), '[ "${SLURM_RESTART_COUNT:-0}" = 0 ] && srun sleep 600'
    array = slurm.submit(f'[ "$SLURM_ARRAY_TASK_ID" = 0 ] || {NO_MODULE}', "--array=0-1", *safe)
    jobs = {
        "times out": slurm.submit("srun sleep 600", "--time=1", *safe),
        "succeeds": slurm.submit("srun true", *safe),
        "raises": slurm.submit(f"srun --label {RAISES}", "-N2", "-J", "a|b\nc", "-o", "odd name-%j-%N.log", *safe),
        "hides a failed step": slurm.submit(f"#SBATCH -e errors-%6j.log\nsrun {NO_MODULE}\ntrue", *safe),
        "is cancelled": slurm.submit("srun sleep 600", *safe),
        "never starts": slurm.submit("true", "--begin=now+1hour", *safe),
        "has no place for its log": slurm.submit("true", "-o", "/no/such/folder/%j.out", *safe),
        "exceeds its memory": slurm.submit(
            """srun python3 -c 'import time; x = b"x" * 300_000_000; time.sleep(90)'""", safe[0], "--mem=100M"
        ),
        "array task that succeeds": f"{array}_0",
        "array task that fails": f"{array}_1",
        "heterogeneous": slurm.submit(f"srun --het-group=1 {NO_MODULE}", "-N1", *safe, ":", "-N1", *safe),
        "has a log for each task": slurm.submit(f"srun -o task-%J-%N-%t.log {RAISES}", "-N2", *safe),
        "loses a node": slurm.submit(
            f"echo loading\n{rerun}\n{NO_MODULE}", "-N2", "-w", "node-03,node-04", "--open-mode=append", "--mem=500M"
        ),
        "loses its batch host and its log": slurm.submit(f"echo loading\n{rerun}\ntrue", "-w", "node-04", "--mem=500M"),
        "links to a private file": slurm.submit(f"ln -sf {private} slurm-$SLURM_JOB_ID.out; exit 1", *safe, **NOBODY),
    }
    lost = [jobs["loses a node"], jobs["loses its batch host and its log"]]
    for job in (jobs["is cancelled"], *lost):
        slurm.wait(job, "RUNNING")
    slurm.run("scancel", jobs["is cancelled"], jobs["never starts"])
    slurm.cut_power("node-04")
    for job in lost:
        wait_for(lambda: slurm.states(job)[0] == "NODE_FAIL", "the node to be missed", 300)  # noqa: B023
    slurm.lab("up")
    slurm.wait(lost[0], "NODE_FAIL", "FAILED")
    slurm.wait(lost[1], "NODE_FAIL", "COMPLETED")
    slurm.wait(jobs["times out"], "TIMEOUT")
    wait_for(lambda: not slurm.run("squeue", "--noheader"), "the last job")
    return jobs


@pytest.fixture(params=["sqlite", "postgresql"])
def site(request, lab, tmp_path, postgres_server):
    made = Site(tmp_path, postgres_server.new_database() if request.param == "postgresql" else None, settle="0s")
    yield made
    made.close()


def summed_up(diagnosis):
    return diagnosis["terminal_state"], diagnosis["cause"], diagnosis["responsible_nodes"]


def swept(site, lab, **environment):
    code, _, err = site.run("sweep", **environment)
    assert code == 0, err
    names = {job: name for name, job in lab.jobs.items()}
    stored = [each.as_dict() for each in site.stored() if each.diagnosis.workload.id in names]
    return {(names[each["workload"]["id"]], each["workload"]["attempt"]): summed_up(each) for each in stored}, len(
        stored
    )


def test_each_job_by_post(site, lab):
    with site.serving() as client:
        answers = {
            key: client.post("/v1/diagnoses", json={"job_id": lab.jobs[key[0]], "attempt": key[1]}) for key in EXPECTED
        }
        assert {key: summed_up(answer.json()) for key, answer in answers.items()} == EXPECTED
        assert {answer.status_code for answer in answers.values()} == {201}
        latest = client.post("/v1/diagnoses", json={"job_id": lab.jobs["loses a node"]})
        assert (latest.status_code, latest.json()) == (200, answers["loses a node", 2].json())
        assert "node-04" not in latest.json()["affected_nodes"]
        assert "launch codes" not in answers["links to a private file", 1].text
        assert client.post("/v1/diagnoses", json={"job_id": "999999"}).status_code == 404
        assert client.get("/v1/nodes/node-04").json()["responsible"] == 2


def test_each_job_by_sweep_whatever_the_callers_zone(site, lab):
    assert (
        swept(site, lab, TZ="Asia/Kolkata")
        == swept(site, lab, SLURM_TIME_FORMAT="relative")
        == (EXPECTED, len(EXPECTED))
    )


def test_each_job_after_the_controller_has_forgotten_it(site, lab, tmp_path):
    """A controller that knows no job, before the real accounting."""
    (tmp_path / "scontrol").write_text(
        '#!/bin/sh\necho "slurm_load_jobs error: Invalid job id specified" >&2; exit 1\n'
    )
    (tmp_path / "scontrol").chmod(0o755)
    assert swept(site, lab, PATH=f"{tmp_path}:{os.environ['PATH']}")[0] == EXPECTED


def test_a_job_is_found_the_moment_it_is_submitted_and_the_moment_it_ends(lab, tmp_path):
    site = Site(tmp_path)
    job = lab.cluster.submit(f"while [ ! -e go-$SLURM_JOB_ID ]; do sleep 0.1; done; {NO_MODULE}")
    assert site.answer(job).record.provisional == "the job has not ended"
    (lab.cluster.work / f"go-{job}").touch()
    wait_for(lambda: not lab.cluster.run("squeue", "--noheader"), "its end")
    record = site.answer(job).record
    assert (record.diagnosis.cause, record.provisional) == ("app.environment", "its logs may still grow")
    assert len(site.stored()) == 1


def test_jobs_that_end_before_accounting_knows_them_are_swept_once(lab, tmp_path):
    site, slurm = Site(tmp_path), lab.cluster
    site.sweep()
    before, array = len(site.stored()), slurm.submit(NO_MODULE, "--array=0-39", "--mem=100M")
    wait_for(lambda: not slurm.run("squeue", "--noheader"), "their end")
    wait_for(lambda: site.sweep() and len(site.stored()) >= before + 40, "their records")
    assert len(site.stored()) == before + 40
    assert {each.diagnosis.cause for each in site.stored(job_or_array=array)} == {"app.environment"}


def test_evidence_outlasts_a_requeue_that_empties_the_log(lab, tmp_path):
    site, slurm = Site(tmp_path), lab.cluster
    job = slurm.submit(f'[ "${{SLURM_RESTART_COUNT:-0}}" = 0 ] && {{ {NO_MODULE}; sleep 600; }}; echo fine')
    slurm.wait(job, "RUNNING")
    wait_for(lambda: "no_such_module" in (slurm.work / f"slurm-{job}.out").read_text(), "its error")
    slurm.run("scontrol", "requeuehold", job)
    wait_for(lambda: slurm.states(job)[0] == "REQUEUED", "the requeue")
    before = site.diagnose(job)
    wait_for(lambda: slurm.run("squeue", "--noheader", "-j", job, "-o", "%T") == "PENDING", "its nodes to be free")
    slurm.run("scontrol", "release", job)
    slurm.wait(job, "REQUEUED", "COMPLETED")
    assert site.diagnose(job, attempt=1, refresh=True).cause == before.cause == "app.environment"
    assert "emptied" in errors(Site(tmp_path / "new").diagnose(job, attempt=1))


def test_a_bundle_gives_the_same_verdict_offline(lab, tmp_path):
    site = Site(tmp_path)
    for number, (name, attempt) in enumerate(EXPECTED):
        if attempt == 2 or name in ("loses a node", "raises", "never starts", "heterogeneous"):
            assert site.run("bundle", "--job", lab.jobs[name], "--attempt", attempt, tmp_path / str(number))[0] == 0
            assert verdict(diagnose_paths(tmp_path / str(number))) == verdict(
                site.diagnose(lab.jobs[name], attempt=attempt)
            )


def test_check_counts_readable_logs_and_notices_private_data(lab, tmp_path):
    code, out, _ = Site(tmp_path).run("check", "--json")
    checks = {each["subject"]: each for each in json.loads(out)["checks"]}
    assert (code, checks["job_files"]["status"]) == (0, "warning") and "refused" in checks["job_files"]["summary"]

    settings = lab.cluster.folder / "etc" / "slurmdbd.conf"
    before = settings.read_text()
    (tmp_path / "bin").mkdir()
    for name in ("sacct", "sacctmgr", "scontrol"):
        (tmp_path / "bin" / name).write_text(
            f'#!/bin/sh\nexec setpriv --reuid=nobody --regid=nogroup --clear-groups {shutil.which(name)} "$@"\n'
        )
        (tmp_path / "bin" / name).chmod(0o755)
    try:
        settings.write_text(f"{before}PrivateData=jobs\n")
        lab.cluster.run("sacctmgr", "-i", "reconfigure")
        assert visibility_to_nobody(tmp_path / "bin").summary == "PrivateData=jobs hides other users' jobs from nobody"
    finally:
        settings.write_text(before)
        lab.cluster.run("sacctmgr", "-i", "reconfigure")


def visibility_to_nobody(bin_folder):
    from gpu_attribution.blueprint.schedulers.slurm import checks, scheduler

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checks.os, "geteuid", lambda: 65534)
        found = checks.check_slurm(scheduler.Slurm(SlurmSettings(bin_folder=bin_folder)))
        return next(each for each in found if each.subject == "slurm visibility")


def test_schemathesis_finds_no_server_error(site, lab):
    site.sweep()
    assert server_errors(site) is None
