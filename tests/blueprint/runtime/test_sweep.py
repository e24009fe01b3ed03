import json
import os
import re
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
from sqlalchemy import func, select, update

from gpu_attribution.blueprint import BackendError
from gpu_attribution.blueprint.schedulers.slurm import accounting, scheduler
from gpu_attribution.blueprint.store import tables
from gpu_attribution.blueprint.store.sweeps import BACKOFF, Sweeps
from helpers.command import PROGRAM
from helpers.fakes.slurm import NOW
from helpers.servers.processes import wait_for
from helpers.sites import OUT_OF_MEMORY, coverage

KEPT_OF_A_FAILURE = 2  # its log, and the scheduler's record
HOUR = 3600


def causes(site):
    return {each.diagnosis.workload.id: each.diagnosis.cause for each in site.stored()}


def count(site, table):
    with site.database.reading() as connection:
        return connection.scalar(select(func.count()).select_from(table))


def many(slurm, jobs):
    for job in range(1, jobs + 1):
        slurm.add(str(job), end=NOW - 600 - job, log=[OUT_OF_MEMORY], save=False)
    slurm.save()


def test_every_ended_job_is_stored_once_and_a_success_without_evidence(any_site, slurm):
    slurm.add("1", log=[OUT_OF_MEMORY])
    slurm.add("2", "COMPLETED", log=["step 9 loss 0.5"])
    slurm.add("3", "RUNNING")
    slurm.add("4", end=NOW - 30 * HOUR)
    assert any_site.sweep().stored == {"application": 1, "none": 1}
    assert any_site.sweep().stored == {}
    assert causes(any_site) == {"1": "app.gpu_oom", "2": "none"}
    [success] = any_site.stored(job_id="2")
    assert (coverage(success.diagnosis, "job_logs").bytes_read, success.diagnosis.confidence) == (0, "high")
    assert count(any_site, tables.evidence) == KEPT_OF_A_FAILURE


def test_the_number_of_calls_does_not_grow_with_the_jobs(site, slurm):
    many(slurm, 60)
    site.sweep()
    assert len(site.stored()) == 60
    assert [len(slurm.calls(name)) for name in ("sacct", "scontrol", "sacctmgr")] == [5, 4, 2]


def test_it_resumes_after_days_and_since_reaches_further_back(any_site, slurm):
    slurm.add("1", end=NOW - 2 * HOUR)
    slurm.add("2", end=NOW - 70 * HOUR)
    slurm.add("3", end=NOW - 200 * HOUR)
    any_site.sweep(since=timedelta(hours=1))
    any_site.sweep()
    assert causes(any_site) == {}
    with any_site.database.writing() as connection:
        connection.execute(update(tables.cursors).values(swept_from=NOW - 100 * HOUR, swept_until=NOW - 72 * HOUR))
    any_site.sweep(since=timedelta(hours=1))
    assert set(causes(any_site)) == {"1", "2"}
    any_site.sweep(since=timedelta(days=10))
    assert set(causes(any_site)) == {"1", "2", "3"}


def test_a_record_that_reaches_accounting_late_is_found(site, slurm):
    site.sweep()
    slurm.add("1", "TIMEOUT", end=NOW - 5 * HOUR)
    site.sweep()
    assert causes(site) == {"1": "scheduler.time_limit"}


def test_the_cursor_stays_when_accounting_is_down(site, slurm):
    site.configure(sweep={"late_records": "0s"})
    slurm.add("1", end=NOW - 5 * HOUR)
    slurm.set(broken=["sacct"])
    with pytest.raises(BackendError):
        site.sweep()
    code, _, err = site.run("sweep")
    assert (code, err.startswith("attribution: sacct failed")) == (1, True)
    slurm.set(broken=[])
    site.sweep()
    assert list(causes(site)) == ["1"]


def test_a_job_that_has_just_ended_is_diagnosed_again_once_its_log_has_settled(any_site, slurm):
    slurm.add("1", end=NOW - 600, log=["starting"])
    assert any_site.configure(settle="1h").sweep().provisional == 1
    slurm.write("slurm-1.out", [OUT_OF_MEMORY])
    assert any_site.sweep().stored == {}
    with any_site.database.writing() as connection:
        connection.execute(update(tables.retries).values(due=NOW))
    any_site.configure(settle="1m").sweep()
    [record] = any_site.stored()
    assert (record.diagnosis.cause, record.provisional, count(any_site, tables.retries)) == ("app.gpu_oom", None, 0)


def test_a_job_that_was_asked_about_while_it_ran_is_swept_when_it_ends(site, slurm):
    slurm.add("1", "RUNNING", start=NOW - 900)
    site.diagnose("1")
    slurm.set(rows=[])
    slurm.add("1", "TIMEOUT", start=NOW - 900)
    site.sweep()
    assert causes(site) == {"1": "scheduler.time_limit"}


def test_a_failed_collection_is_retried_and_adds_nothing_until_it_says_more(any_site, slurm):
    slurm.add("1", end=NOW - 20 * HOUR)
    os.mkfifo(slurm.work / "slurm-1.out")
    any_site.configure(sweep={"late_records": "1m"})
    assert [any_site.sweep().collector_errors for _ in range(2)] == [{"job_files": 1}] * 2
    assert count(any_site, tables.diagnoses) == 1
    (slurm.work / "slurm-1.out").unlink()
    slurm.write("slurm-1.out", [OUT_OF_MEMORY])
    any_site.sweep()
    assert [(each.diagnosis.cause, each.provisional) for each in any_site.stored()] == [("app.gpu_oom", None)]


def test_retries_grow_rarer_and_end(any_site, slurm):
    slurm.add("1")
    os.mkfifo(slurm.work / "slurm-1.out")
    assert [bool(any_site.sweep().collector_errors) for _ in range(5)] == [True] * 4 + [False]
    with any_site.database.writing() as connection:
        connection.execute(update(tables.retries).values(due=NOW, tries=len(BACKOFF)))
    any_site.sweep()
    assert Sweeps(any_site.database).backlog() == (0, 1)


def test_a_job_that_trips_a_rule_holds_up_no_other_and_is_not_lost(site, slurm, tmp_path):
    rule = "from gpu_attribution.engine import Phase, rule\n@rule(Phase.SCOPE)\ndef fragile(job):\n    assert job.workload.id != '2'\n    return []\n"
    (tmp_path / "rules").mkdir()
    (tmp_path / "rules" / "fragile.py").write_text(rule)
    many(slurm, 3)
    code, _, err = site.run("sweep", "--rules", tmp_path / "rules")
    assert (code, "job 2 was not diagnosed" in err, set(causes(site))) == (1, True, {"1", "3"})
    assert site.run("sweep", "--quiet") == (0, "", "")
    assert len(causes(site)) == 3


def test_sweeps_and_requests_that_overlap_store_each_attempt_once(any_site, slurm):
    many(slurm, 30)
    with any_site.database.lock("sweep"):
        assert any_site.run("sweep")[::2] == (0, "attribution: another sweep is under way, and is left to finish\n")
    with ThreadPoolExecutor(6) as pool:
        runs = [pool.submit(any_site.sweep) for _ in range(2)] + [pool.submit(any_site.answer, "7") for _ in range(4)]
    assert any([run.result() for run in runs])  # noqa: C419
    assert (len(any_site.stored()), count(any_site, tables.diagnoses)) == (30, 30)


@pytest.mark.slow
def test_sigkill_loses_nothing_and_duplicates_nothing(any_site, slurm, tmp_path):
    jobs, lines = 300, tmp_path / "out.jsonl"
    many(slurm, jobs)
    any_site.configure(outputs={"jsonl": {"path": lines}})
    for more in (1, 20, 45):
        goal = count(any_site, tables.attempts) + more
        process = subprocess.Popen([PROGRAM, "sweep", "--quiet"], env=any_site.environment())
        wait_for(lambda: process.poll() is not None or count(any_site, tables.attempts) >= goal, "some jobs")  # noqa: B023
        process.kill()
        process.wait()
    wait_for(any_site.sweep, "the dead sweep's lock")
    assert set(causes(any_site).items()) == {(str(job), "app.gpu_oom") for job in range(1, jobs + 1)}
    assert (count(any_site, tables.diagnoses), count(any_site, tables.evidence)) == (jobs, jobs * KEPT_OF_A_FAILURE)
    assert Counter(json.loads(line)["workload"]["id"] for line in lines.read_text().splitlines()) == dict.fromkeys(
        causes(any_site), 1
    )
    with any_site.database.reading() as connection:
        assert connection.scalar(select(func.sum(tables.totals.c.jobs)).where(tables.totals.c.span == HOUR)) == jobs


@pytest.mark.slow
def test_watch_outlasts_an_outage_and_stops_when_asked(site, slurm):
    site.configure(sweep={"interval": "0.1s"})
    slurm.set(broken=["sacct"])
    process = subprocess.Popen([PROGRAM, "sweep", "--watch", "--json"], env=site.environment(), stdout=subprocess.PIPE)
    try:
        wait_for(lambda: len(slurm.calls("sacct")) > 1, "two failed rounds")
        slurm.set(broken=[])
        for job in ("1", "2"):
            slurm.add(job, log=[OUT_OF_MEMORY], end=int(time.time()) - 300)
            assert json.loads(process.stdout.readline())["workload"]["id"] == job
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    finally:
        process.kill()


def test_a_misspelt_cluster_or_variable_is_pointed_out(site):
    code, _, err = site.run(
        "sweep",
        ATTRIBUTION_SLURM__CLUSTERS='["labb"]',
        ATTRIBUTION_SERVER_READ_TOKENS="x",
        ATTRIBUTION_SETLE="1m",
        ATTRIBUTION_PORT="1",
    )
    assert code == 1 and "accounting has no labb, but lab, other" in err
    assert re.findall(r"did you mean (\w+)", err) == ["ATTRIBUTION_SERVER__READ_TOKENS", "ATTRIBUTION_SETTLE"]


@pytest.mark.parametrize("filled_in_time", [True, False])
def test_a_record_that_is_still_a_stub_is_waited_for_and_never_stored(site, slurm, monkeypatch, filled_in_time):
    ended = int(time.time()) - 5

    def fill(_=None):
        slurm.set(rows=[])
        slurm.add("50_1", JobIDRaw="51", end=ended, log=[OUT_OF_MEMORY])

    slurm.add("51", end=ended, JobName="allocation", WorkDir="", SubmitLine="")
    monkeypatch.setattr(accounting, "time", SimpleNamespace(sleep=fill if filled_in_time else bool))
    monkeypatch.setattr(scheduler, "time", SimpleNamespace(sleep=bool))
    with pytest.raises(BackendError, match="ask again"):
        site.diagnose("51")
    site.sweep()
    assert len(site.stored()) == filled_in_time
    fill()
    site.sweep()
    assert causes(site) == {"50_1": "app.gpu_oom"}
