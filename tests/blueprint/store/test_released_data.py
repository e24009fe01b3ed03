"""A store and a bundle that commit 0e4fe5b wrote open whole. `recorded/0e4fe5b/record.py` says what they hold."""

import ast
import json
import sqlite3
import subprocess
from contextlib import closing
from types import SimpleNamespace

import psycopg
import pytest
import sqlalchemy

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.diagnosis.evaluation import score_case
from gpu_attribution.blueprint.features.corrections.evidence import PastEvidence
from gpu_attribution.blueprint.store import outbox
from gpu_attribution.blueprint.store.database import HEAD, MIGRATIONS
from gpu_attribution.blueprint.store.queue import WorkQueue
from helpers.builders.corrected_jobs import current
from helpers.builders.history_jobs import UUID
from helpers.command import PROGRAM
from helpers.servers.processes import wait_for
from helpers.sites import OUT_OF_MEMORY
from helpers.support import OFF_THE_BUS, ROOT, diagnose_paths, ruleset
from helpers.users import bearer

RECORDED = ROOT / "tests/recorded/0e4fe5b"
# The time of the recording.
NOON = 1772625600
PERIOD = {"since": "2026-03-01", "until": "2026-03-08"}
CAUSES = {
    "1": "gpu.off_bus",
    "2": "gpu.memory",
    "3": "app.environment",
    "4": "storage.unavailable",
    "5": "none",
    "6": "unknown",
    "7": "app.gpu_oom",
}


def rows_in(url):
    url = sqlalchemy.make_url(url)
    engine = sqlalchemy.create_engine(url if url.drivername == "sqlite" else url.set(drivername="postgresql+psycopg"))
    with engine.connect() as connection:
        rows = {
            table: [dict(row) for row in connection.exec_driver_sql(f"SELECT * FROM {table}").mappings()]
            for table in sqlalchemy.inspect(connection).get_table_names()
        }
    engine.dispose()
    return rows


@pytest.fixture
def released(any_site):
    """The store is restored from its dump, and not yet opened. Its jobs' logs are gone, and Slurm knows none."""
    url = any_site.settings["database_url"]
    kind = url.partition(":")[0]
    dump = (RECORDED / f"{kind}.sql").read_text()
    if kind == "sqlite":
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(dump)
    else:
        with psycopg.connect(url) as connection:
            connection.execute(dump)
    return SimpleNamespace(site=any_site, rows=rows_in(url), **json.loads((RECORDED / "known.json").read_text())[kind])


def holds(new, old):
    """Whether `new` has all that `old` has. Fields may be added."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_every_row_outlasts_the_migrations(released):
    assert released.rows.pop("alembic_version") == [{"version_num": "0007"}]
    assert [table for table, rows in released.rows.items() if not rows and "procrastinate" not in table] == []
    assert released.site.database.revision() == HEAD
    now = rows_in(released.site.settings["database_url"])
    for table, rows in released.rows.items():
        assert len(now[table]) == len(rows), table
        assert [row for row in rows if not any(holds(each, row) for each in now[table])] == [], table


def test_each_diagnosis_is_served_as_it_was_stored(released):
    with released.site.client() as client:
        items = client.get("/v1/diagnoses").json()["items"]
        assert {each["workload"]["id"]: each["cause"] for each in items} == CAUSES
        for row in released.rows["diagnoses"]:
            served = client.get(f"/v1/diagnoses/{row['id']}/original").json()
            assert holds(served, json.loads(zstd.decompress(row["body"]))), row["id"]
            assert client.get(f"/diagnoses/{row['id']}").status_code == 200
        total = client.get("/v1/fleet/report", params=PERIOD).json()["total"]
        pages = ("/", "/jobs", "/jobs.csv", "/nodes/gpu-2", "/fleet", "/fleet/suspects", "/metrics")
        assert {client.get(path).status_code for path in pages} == {200}
    assert (total["jobs"], total["interruptions"], total["infrastructure_interruptions"]) == (6, 5, 3)


@pytest.mark.parametrize("job", "12347")
def test_kept_evidence_gives_the_stored_verdict_again(released, job):
    service, said = released.site.service(), current(released.site, job).engine_diagnosis
    evidence = PastEvidence(said, service.pipeline, service.diagnoses)
    again = evidence.diagnose(evidence.stored, ruleset())
    # The release left a job that exits after a plain last line unexplained.
    cause = "unknown" if "exited_after_its_last_line" in again.rules_fired else again.cause
    assert (cause, again.responsible_nodes) == (said.cause, said.responsible_nodes)
    assert again.workload.start == said.workload.start


def test_corrections_still_govern_and_can_be_withdrawn(released):
    site = released.site
    with site.client() as client:
        assert len(client.get("/v1/corrections").json()["items"]) == 4
    assert [each and each.kind for each in (current(site, job).correction for job in "134")] == [
        "confirmed",
        None,
        "corrected",
    ]
    assert site.run("corrections", "withdraw", current(site, "4").correction.id)[0] == 0
    assert current(site, "4").diagnosis.cause == "unknown"


def test_repairs_outages_and_a_gpus_history_are_served(released):
    with released.site.client() as client:
        [repair] = client.get("/v1/fleet/repairs").json()["items"]
        history = client.get(f"/v1/fleet/gpus/{UUID}").json()
        nodes = client.get("/v1/fleet/availability", params=PERIOD).json()
    assert (repair["name"], repair["part"], repair["note"]) == ("gpu-2", UUID, "replaced")
    assert [each["name"] for each in history["events"]] == ["xid-48"]
    assert nodes["total"]["faults"] == 1


def test_a_token_signs_its_user_in_and_a_revoked_one_does_not(released):
    with released.site.configure(server={"operators": ["olga"]}).client() as client:
        own = client.get("/v1/diagnoses", headers=bearer(released.token)).json()["items"]
        assert [each["workload"]["id"] for each in own] == ["3"]
        assert client.get("/v1/diagnoses", headers=bearer(released.revoked_token)).status_code == 401
        assert client.post("/sign-in", data={"token": released.token}, follow_redirects=False).status_code == 303
        assert client.get(f"/diagnoses/{own[0]['id']}", follow_redirects=False).status_code == 200


def test_a_pending_request_is_answered(released, slurm):
    slurm.add("11", end=NOON - 900, log=[OUT_OF_MEMORY])
    with released.site.client() as client:
        answer = wait_for(lambda: client.get(f"/v1/requests/{released.request}").json()["diagnosis"], "the answer")
    assert (answer["id"], answer["cause"]) == (str(len(released.rows["diagnoses"]) + 1), "app.gpu_oom")


def test_an_output_gets_what_it_was_owed_and_a_parked_job_stays_parked(released, tmp_path):
    site = released.site.configure(outputs={"jsonl": {"path": tmp_path / "out.jsonl"}})
    site.service().deliver()
    assert json.loads((tmp_path / "out.jsonl").read_text())["workload"]["id"] == "7"
    assert outbox.undelivered(site.database) == {}
    with site.client() as client:
        assert [each["job_id"] for each in client.get("/v1/parked").json()["items"]] == ["8"]


@pytest.mark.slow
@pytest.mark.parametrize("any_site", [pytest.param("postgresql", marks=pytest.mark.live)], indirect=True)
def test_a_queued_job_runs(released, slurm):
    slurm.write("gpu-3.log", [f"2026-03-04T11:58:00+00:00 gpu-3 kernel: {OFF_THE_BUS}"])
    site = released.site.configure(workers={"enabled": True}, files={"node_logs": [f"{slurm.work}/{{node}}.log"]})
    assert [key.job_id for key in WorkQueue(site.database).unfinished()] == ["9"]
    with subprocess.Popen([PROGRAM, "worker"], env=site.environment()) as worker:
        try:
            wait_for(lambda: site.stored(job_id="9"), "the queued job")
        finally:
            worker.kill()
    found = current(site, "9").diagnosis
    assert (found.cause, found.responsible_nodes) == ("gpu.off_bus", ("gpu-3",))


def test_a_bundle_gives_the_verdict_that_it_was_saved_with():
    assert score_case(RECORDED / "bundle", "", ruleset()).faults == ()
    found = diagnose_paths(RECORDED / "bundle/input")
    assert (found.workload.id, found.cause, found.origin.gpu.uuid) == ("2", "gpu.memory", UUID)


@pytest.mark.parametrize("path", sorted(MIGRATIONS.glob("versions/*.py")), ids=lambda path: path.stem)
def test_no_migration_imports_the_product(path):
    """A migration must do the same for good, whatever becomes of the code around it."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += ["." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)]
    assert [name for name in names if name.startswith(("gpu_attribution", "."))] == []
