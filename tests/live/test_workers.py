"""Workers, as real processes on a real PostgreSQL."""

import json
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from procrastinate.schema import SchemaManager
from sqlalchemy import func, select, text

from gpu_attribution.blueprint.core.errors import StoreError
from gpu_attribution.blueprint.store import tables
from gpu_attribution.blueprint.store.queue import WorkQueue
from gpu_attribution.blueprint.store.sweeps import Sweeps
from helpers.command import PROGRAM
from helpers.fakes.slurm import NOW
from helpers.servers.processes import wait_for
from helpers.sites import OUT_OF_MEMORY

pytestmark = pytest.mark.live

RULE = "import os, signal\nfrom gpu_attribution.engine import Phase, rule\n@rule(Phase.SCOPE)\ndef fragile(job):\n    if job.workload.id == '2':\n        {}\n    return []\n"


@pytest.fixture
def site(site, postgres_server):
    return site.configure(database_url=postgres_server.new_database(), workers={"enabled": True, "stalled_after": "3s"})


@pytest.fixture
def start_worker(site):
    started = []

    def start(*flags):
        with (site.folder / "workers.log").open("a") as log:
            started.append(subprocess.Popen([PROGRAM, "worker", *flags], env=site.environment(), stderr=log))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def failed_jobs(slurm, count):
    for job in range(1, count + 1):
        slurm.add(str(job), end=NOW - 600 - count + job, log=[OUT_OF_MEMORY], save=False)
    slurm.save()


def count(site, table):
    with suppress(StoreError), site.database.reading() as connection:
        return connection.scalar(select(func.count()).select_from(table))
    return 0


def metrics(client):
    return {
        name: float(value)
        for name, value in re.findall(r"^attribution_(\S+) (\S+)$", client.get("/metrics").text, re.MULTILINE)
    }


def fragile_rules(site, statement):
    (site.folder / "rules").mkdir()
    (site.folder / "rules" / "fragile.py").write_text(RULE.format(statement))
    return "--rules", site.folder / "rules"


def test_2000_jobs_outlast_killed_workers_and_a_database_restart(site, slurm, postgres_server, start_worker):
    failed_jobs(slurm, 2000)
    assert site.sweep().queued == 2000
    queue, workers = WorkQueue(site.database), [start_worker() for _ in range(3)]
    for done, mishap in ((200, "kill"), (500, "immediate"), (900, "kill"), (1300, "fast")):
        wait_for(lambda: count(site, tables.attempts) >= done, f"{done} diagnoses", 600)  # noqa: B023
        if mishap == "kill":
            for index in (0, 1):
                workers[index].kill()
                workers[index] = start_worker()
        else:
            postgres_server.control("restart", mishap)
        assert queue.unfinished(), "the mishap came too late to show anything"
    wait_for(lambda: not queue.unfinished(), "the queue to empty", 600)
    stored = site.stored()
    assert sorted(int(each.diagnosis.workload.id) for each in stored) == list(range(1, 2001))
    assert {each.diagnosis.cause for each in stored} == {"app.gpu_oom"}
    assert (count(site, tables.diagnoses), Sweeps(site.database).parked(), site.sweep().queued) == (2000, [], 0)
    assert "is taken over" in (site.folder / "workers.log").read_text()
    for worker in workers:
        worker.send_signal(signal.SIGTERM)
    assert [worker.wait(60) for worker in workers] == [0, 0, 0]


def test_a_job_is_queued_once_and_a_persons_request_goes_first(site, slurm, start_worker):
    failed_jobs(slurm, 30)
    site.configure(workers=site.settings["workers"] | {"parallel": 1})
    assert [site.sweep().queued, site.sweep().queued] == [30, 0]
    with site.client() as one, site.client() as other, ThreadPoolExecutor(6) as pool:
        bodies = [{"job_id": "20"}, {"job_id": "20", "attempt": 1}, {"job_id": "20", "cluster": "lab"}]
        asking = [
            pool.submit(client.post, "/v1/diagnoses?wait=0", json=body) for client in (one, other) for body in bodies
        ]
        places = [each.result().headers["location"] for each in asking]
        wait_for(lambda: sum("event=node" in call for call in slurm.calls("sacctmgr")) == 7, "the lookups")
        wait_for(lambda: metrics(one)['queue_depth{state="asked"}'] == 1, "the request to be queued")
        assert [metrics(one)[name] for name in ('queue_depth{state="swept"}', "workers")] == [29, 0]
        assert site.run("check")[0] == 1
        start_worker()
        answers = [wait_for(lambda: one.get(place).json()["diagnosis"], "an answer") for place in places]  # noqa: B023
        assert {(each["id"], each["workload"]["id"]) for each in answers} == {("1", "20")}
        wait_for(lambda: not WorkQueue(site.database).unfinished(), "the rest")
        assert [
            one.post("/v1/diagnoses", json={"job_id": "7", "refresh": again}).status_code for again in (False, True)
        ] == [200, 201]
        figures = metrics(other)
    assert (
        figures['diagnoses_total{cause="app.gpu_oom",sub_domain="application"}']
        == figures["diagnosis_seconds_count"]
        == 31
    )
    assert (figures["queue_lag_seconds"], figures["workers"]) == (0, 1)


def test_a_request_outlasts_the_service_that_took_it(site, slurm, start_worker):
    failed_jobs(slurm, 1)
    with site.serving() as client:
        place = client.post("/v1/diagnoses?wait=0", json={"job_id": "1"}).headers["location"]
        client.process.kill()
    start_worker()
    with site.serving() as client:
        assert wait_for(lambda: client.get(place).json()["diagnosis"], "the answer")["cause"] == "app.gpu_oom"


def test_a_job_that_always_fails_is_parked_and_can_be_released(site, slurm, start_worker):
    failed_jobs(slurm, 3)
    site.configure(workers=site.settings["workers"] | {"tries": 2}).sweep()
    worker = start_worker(*fragile_rules(site, "raise KeyError('x')"))
    wait_for(lambda: not WorkQueue(site.database).unfinished(), "the queue to empty")
    assert (len(site.stored()), site.sweep().queued) == (2, 0)
    assert re.fullmatch(
        r"2 on lab, ended .* 2 tries: RuleError: .*fragile failed: KeyError: 'x'\n", site.run("parked")[1]
    )
    with site.client() as client:
        assert (metrics(client)["parked_jobs"], client.get("/v1/parked").json()) == (
            1,
            json.loads(site.run("parked", "--json")[1]),
        )
        again = client.post("/v1/diagnoses?wait=120", json={"job_id": "2"})
        assert (again.status_code, again.json()["detail"][:16]) == (500, "job 2 is parked:")
    worker.terminate()
    worker.wait(60)
    start_worker()
    assert site.run("parked", "--retry")[0] == 0 and site.sweep().queued == 1
    wait_for(lambda: len(site.stored()) == 3, "the released job")
    assert Sweeps(site.database).backlog() == (0, 0)


def test_a_job_that_kills_its_worker_is_parked_too(site, slurm, start_worker):
    failed_jobs(slurm, 3)
    site.configure(workers=site.settings["workers"] | {"tries": 2, "parallel": 1}).sweep()
    flags = fragile_rules(site, "os.kill(os.getpid(), signal.SIGKILL)")
    for _ in range(2):
        assert start_worker(*flags).wait(120) == -signal.SIGKILL
    start_worker(*flags)
    wait_for(lambda: not WorkQueue(site.database).unfinished(), "the queue to empty")
    [parked] = Sweeps(site.database).parked()
    assert (parked.job_id, parked.reason[:15], len(site.stored())) == ("2", "its worker died", 2)


def test_a_queue_from_an_earlier_procrastinate_is_upgraded(site, slurm):
    earlier = sorted(Path(SchemaManager.get_migrations_path()).glob("*.sql"))[:-4]
    with site.database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        for path in earlier:
            connection.connection.driver_connection.execute(path.read_text())
        connection.execute(text(f"COMMENT ON TABLE procrastinate_jobs IS '{earlier[-1].name}'"))
    failed_jobs(slurm, 2)
    assert site.sweep().queued == 2


def test_a_verdict_on_what_the_scheduler_said_too_soon_is_not_final(site, slurm, start_worker):
    slurm.add("1", end=int(time.time()), log=[OUT_OF_MEMORY])
    site.sweep()
    settled = int(time.time()) + 2
    site.configure(settle=f"{settled - slurm.state['rows'][0]['End']}s")
    wait_for(lambda: time.time() > settled, "the logs to settle")
    start_worker()
    assert wait_for(site.stored, "the diagnosis")[0].provisional == "its logs may still grow"


def test_a_worker_that_is_finishing_keeps_its_job(site, slurm, start_worker):
    failed_jobs(slurm, 2)
    site.sweep()
    began = site.folder / "began"
    first = start_worker(*fragile_rules(site, f"import time; open('{began}', 'w'); time.sleep(9)"))
    wait_for(began.exists, "the slow job")
    start_worker()
    first.terminate()
    assert (first.wait(60), len(site.stored())) == (0, 2) and "taken over" not in (
        site.folder / "workers.log"
    ).read_text()


def test_a_failed_refresh_and_a_failed_window_do_not_stay_in_the_way(site, slurm, start_worker):
    failed_jobs(slurm, 2)
    site.configure(workers=site.settings["workers"] | {"tries": 1}).diagnose("2")
    start_worker(*fragile_rules(site, "raise KeyError('x')"))
    with site.client() as client:
        bodies = [{"refresh": True}, {}, {"start": "2026-03-04T10:00:00Z", "nodes": "a"}]
        assert [client.post("/v1/diagnoses?wait=120", json={"job_id": "2", **body}).status_code for body in bodies] == [
            500,
            200,
            500,
        ]
    assert (Sweeps(site.database).release_parked(), [each.cluster for each in Sweeps(site.database).parked()]) == (
        0,
        [None],
    )
