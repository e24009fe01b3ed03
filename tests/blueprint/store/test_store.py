import json
import stat
from datetime import UTC, datetime

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import select, text

from gpu_attribution.blueprint.core.errors import ConfigError, StoreError
from gpu_attribution.blueprint.core.periods import DAY
from gpu_attribution.blueprint.outputs.jsonl import JsonLines
from gpu_attribution.blueprint.store import tables
from gpu_attribution.blueprint.store.database import HEAD, MIGRATIONS, Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from helpers.sites import NO_MODULE, OUT_OF_MEMORY
from helpers.support import CASES, EXAMPLE, diagnose_paths, ruleset


def test_the_migrations_make_the_schema(any_site):
    assert ScriptDirectory(MIGRATIONS).get_current_head() == HEAD == any_site.database.revision()
    with any_site.database.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_a_store_from_a_later_release_is_left_alone(any_site):
    with any_site.database.writing() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(StoreError, match="schema 9999, from a later release"):
        Database(any_site.settings["database_url"])


def test_a_diagnosis_reads_back_as_it_was(any_site):
    store = Diagnoses(any_site.database)
    for diagnosis in (diagnose_paths(case / "input") for case in CASES[::4]):
        assert store.get(store.save(diagnosis, ruleset().causes)[0].id).diagnosis.to_json() == diagnosis.to_json()


def test_diagnosing_again_keeps_the_earlier_one_and_moves_the_totals(any_site, slurm):
    slurm.add("1", log=[NO_MODULE])
    first = any_site.answer("1").record
    slurm.write("slurm-1.out", [OUT_OF_MEMORY, NO_MODULE])
    assert any_site.answer("1").record == first
    second = any_site.answer("1", refresh=True).record
    assert ([each.id for each in any_site.stored()], second.supersedes) == ([second.id], first.id)
    earlier = Diagnoses(any_site.database).get(first.id)
    assert (earlier.current, earlier.body) == (False, first.body)
    with any_site.database.reading() as connection:
        rows = connection.execute(select(tables.totals).where(tables.totals.c.span == DAY))
        assert {row.cause: (row.jobs, row.gpu_seconds) for row in rows} == {
            "app.environment": (0, 0),
            "app.gpu_oom": (1, 16 * 300),
        }


def test_filters(any_site):
    Diagnoses(any_site.database).save(diagnose_paths(EXAMPLE), ruleset().causes)
    end = datetime(2026, 7, 25, 12, 11, tzinfo=UTC)
    fitting = [
        {"job_id": "75641"},
        {"node": "node-01"},
        {"node": "node-02", "responsible": True},
        {"since": end},
        {"state": "fail", "sub_domain": "hardware"},
    ]
    others = [
        {"job_id": "7564%"},
        {"node": "node-01", "responsible": True},
        {"until": end},
        {"user": "' OR 1=1 --"},
        {"cause": "gpu.memory"},
    ]
    assert [len(any_site.stored(**filters)) for filters in fitting + others] == [1] * 5 + [0] * 5


@pytest.mark.parametrize(
    ("url", "error", "message"),
    [
        ("store.db", ConfigError, "not a URL"),
        ("mysql://host/db", ConfigError, "mysql is not supported"),
        ("sqlite://", ConfigError, "needs a file"),
        ("sqlite:///{folder}/not-a-database", StoreError, "not a database"),
        ("sqlite:///{folder}/not-a-database/store.db", StoreError, "not-a-database"),
        ("postgresql://me:hunter2@/db?host={folder}", StoreError, "No such file"),
    ],
)
def test_a_database_that_cannot_be_used_is_named(tmp_path, url, error, message):
    (tmp_path / "not-a-database").write_text("my notes, which are long enough to be taken for a header " * 9)
    with pytest.raises(error, match=message) as raised:
        Database(url.format(folder=tmp_path))
    assert "hunter2" not in str(raised.value)


def test_only_its_owner_may_read_a_new_store(tmp_path):
    Database(f"sqlite:///{tmp_path}/store.db").close()
    assert stat.S_IMODE((tmp_path / "store.db").stat().st_mode) == 0o600


def test_an_output_that_was_down_gets_what_it_missed(any_site, slurm, tmp_path):
    path = tmp_path / "later" / "out.jsonl"
    any_site.configure(outputs={"jsonl": {"path": path}})
    slurm.add("1", log=[OUT_OF_MEMORY])
    slurm.add("2", "COMPLETED")
    any_site.sweep()
    path.parent.mkdir()
    any_site.sweep()
    any_site.sweep()
    assert list(map(json.loads, path.read_text().splitlines())) == [any_site.stored(job_id="1")[0].as_dict()]


def test_json_lines_mends_what_a_killed_writer_left(tmp_path):
    records = [
        {"id": str(number), "created_at": "2026-03-04T12:00:00Z", "summary": "x" * 50_000} for number in range(4)
    ]
    path = tmp_path / "out.jsonl"
    JsonLines(path).publish(records[:3])
    path.write_bytes(path.read_bytes()[:-100])
    JsonLines(path).publish(records[1:])
    assert list(map(json.loads, path.read_text().splitlines())) == records
