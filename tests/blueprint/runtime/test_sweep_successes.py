"""The sweep looks at the end of the log of a job that its scheduler calls successful."""

import os
from datetime import UTC, datetime

import pytest
from sqlalchemy import update

from gpu_attribution.blueprint.collectors import runner
from gpu_attribution.blueprint.core.connectors import ENDING_BYTES, ENDING_LINES, ENDING_LOGS
from gpu_attribution.blueprint.diagnosis.log_ends import may_show_failure
from gpu_attribution.blueprint.diagnosis.lookup import Lookup
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.store import tables
from gpu_attribution.blueprint.store.reliability.ledger import make_entry
from gpu_attribution.blueprint.store.sweeps import Sweeps
from helpers.builders.kube_jobs import START
from helpers.fakes.loki import FakeLoki, push
from helpers.fakes.slurm import NOW
from helpers.sites import errors
from helpers.support import CASES, LINK_DOWN, diagnose, ruleset

STEPS = [f"step {step} loss 0.5 {'.' * 60}" for step in range(5000)]
CRASH = ["Traceback (most recent call last):", '  File "train.py", line 9, in <module>', "KeyError: 'label'", "Done"]
FAILED, SUCCEEDED = ("fail", "app.exception"), ("pass", "none")


def outcomes(site):
    return {each.diagnosis.workload.id: (each.diagnosis.terminal_state, each.diagnosis.cause) for each in site.stored()}


def endings(site, job):
    pipeline = site.service().pipeline
    found = runner.collect_endings(pipeline.collectors, pipeline.find(Lookup(job_id=job)), "UTC")
    return [item.content.again().read(2**30) for item in found.items]


def retry_now(site):
    with site.database.writing() as connection:
        connection.execute(update(tables.retries).values(due=0))
    site.sweep()


def test_a_completed_job_that_ends_with_an_exception_is_diagnosed_in_full(site, slurm):
    slurm.add("1", "COMPLETED", log=[*STEPS, *CRASH])
    slurm.add("2", "COMPLETED", log=[*CRASH, *STEPS])
    site.sweep()
    assert outcomes(site) == {"1": FAILED, "2": SUCCEEDED}
    [record] = site.stored(job_id="1")
    assert record.diagnosis.roots[0].evidence[0].line == len(STEPS) + 3
    assert site.diagnose("1", refresh=True).terminal_state == "fail"


def test_a_node_fault_that_only_coincides_makes_it_no_interruption_by_hardware(site, slurm):
    slurm.add("1", "COMPLETED", log=[*STEPS, *CRASH])
    syslog = slurm.write(
        "gpu-1.syslog", [f"{datetime.fromtimestamp(NOW - 605, UTC).isoformat()} gpu-1 kernel: {LINK_DOWN}"]
    )
    site.configure(files={"node_logs": [f"{syslog.parent}/{{node}}.syslog"]}).sweep()
    [record] = site.stored()
    assert (record.diagnosis.terminal_state, record.diagnosis.responsible_nodes) == ("fail", ())
    assert not make_entry(record.diagnosis).infrastructure


def test_only_whole_lines_from_the_end_of_a_few_logs_are_read(site, slurm):
    slurm.add("1", "COMPLETED", log=STEPS)
    for rank in range(40):
        slurm.write(f"1-{rank}.log", ["ok"], modified=NOW - 600)
    first, *others = endings(site.configure(files={"job_logs": [f"{slurm.work}/{{job_id}}-{{rank}}.log"]}), "1")
    assert first.startswith(b"step ") and first.endswith(f"{STEPS[-1]}\n".encode())
    assert (len(first) <= ENDING_BYTES, len(others)) == (True, ENDING_LOGS)


@pytest.mark.parametrize("problem", ["missing", "not mounted", "not a file"])
def test_a_success_whose_log_cannot_be_read_is_final(site, slurm, problem):
    slurm.add("1", "COMPLETED", **({"WorkDir": "/not/mounted"} if problem == "not mounted" else {}))
    if problem == "not a file":
        os.mkfifo(slurm.work / "slurm-1.out")
    site.sweep()
    [record] = site.stored()
    assert (outcomes(site), record.provisional, Sweeps(site.database).backlog()) == ({"1": SUCCEEDED}, None, (0, 0))
    assert "the end of its log could not be read" in errors(record.diagnosis)


def test_a_traceback_that_arrives_late_is_found_and_then_kept(site, slurm):
    slurm.add("1", "COMPLETED", end=NOW - 5, log=STEPS[:9])
    site.configure(settle="1h").sweep()
    assert outcomes(site) == {"1": SUCCEEDED}
    log = slurm.write("slurm-1.out", [*STEPS[:9], *CRASH])
    retry_now(site)
    assert outcomes(site) == {"1": FAILED}
    log.unlink()
    retry_now(site.configure(settle="0s"))
    assert (outcomes(site), Sweeps(site.database).backlog()) == ({"1": FAILED}, (0, 0))


def test_another_jobs_exception_in_a_shared_log_fails_no_success(site, slurm):
    for job, state in (("47101", "COMPLETED"), ("47102", "FAILED")):
        slurm.add(job, state, SubmitLine="sbatch -o all.log train.sh")
    slurm.write("all.log", CRASH, modified=NOW - 600)
    site.sweep()
    assert outcomes(site) == {"47101": SUCCEEDED, "47102": FAILED}


def test_from_loki_the_last_lines_are_read_and_an_outage_fails_no_success(site, slurm):
    streams = [
        {"name": "jobs", "kind": "job", "selector": '{job="slurm"}', "job_label": "job_id"},
        {"name": "syslog", "kind": "node", "selector": '{job="syslog"}', "node_label": "host"},
    ]
    end = (NOW - 601) * 10**9
    with FakeLoki(backfill=True) as loki:
        push(loki.url, "lab", {"job": "syslog", "host": "gpu-1"}, [(end, "kernel: eth0 is up")])
        for job, lines in (("1", [*STEPS[:900], *CRASH]), ("2", STEPS[:900])):
            slurm.add(job, "COMPLETED")
            # Lines that are written together share a timestamp.
            entries = [(end + min(index, 900), line) for index, line in enumerate(lines)]
            push(loki.url, "lab", {"job": "slurm", "job_id": job}, entries)
        site.configure(loki={"url": loki.url, "tenant": "lab", "streams": streams, "retries": 0}).sweep()
        [text] = endings(site, "2")
        assert text.count(b"step ") == ENDING_LINES and b"step 899 " in text
        slurm.add("3", "COMPLETED")
        site.configure(loki={"url": f"{loki.url}/wrong", "streams": streams, "retries": 0}).sweep()
    assert outcomes(site) == {"1": FAILED, "2": SUCCEEDED, "3": SUCCEEDED}
    assert [record.provisional for record in site.stored(job_id="3")] == [None]


@pytest.mark.parametrize(("last", "expected"), [(CRASH, FAILED), (["Done"], SUCCEEDED)])
def test_a_kueue_job_that_succeeded_is_judged_by_the_end_of_its_pods_log(fake_kube, kueue_site, last, expected):
    job = fake_kube.started(count=1)
    job.log(job.pods[0], [(START + 5, line) for line in STEPS[:900]])
    job.exit(0, -900, 0, "Completed", says=last).finish(-890, "Succeeded", "Job finished successfully")
    kueue_site.sweep()
    assert outcomes(kueue_site) == {job.id: expected}
    [text] = endings(kueue_site, job.id)
    assert text.count(b"step ") == ENDING_LINES - len(last)


def test_the_quick_look_misses_no_case_that_would_fail_despite_exit_code_0():
    logs = [log for case in CASES if case.parent.name == "injected" for log in case.glob("input/*.out")]
    texts = [log.read_text(errors="replace") for log in logs]
    texts += [
        "\n".join([*CRASH[:2], last, "Done\n"]) for last in ("mylib.Oops: no", "KeyboardInterrupt", "StopIteration")
    ]
    failed = [text for text in texts if diagnose({"job.toml": 'state = "COMPLETED"', "job.out": text}).cause != "none"]
    assert len(failed) > 3
    assert all(may_show_failure(EvidenceItem.of_text(Header(source="log"), text), ruleset()) for text in failed)
    assert not may_show_failure(EvidenceItem.of_text(Header(source="log"), "\n".join([*STEPS, "Done"])), ruleset())
