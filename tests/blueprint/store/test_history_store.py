"""The tables of history stay in step with the diagnoses."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from alembic import command, config
from sqlalchemy import text

from gpu_attribution.blueprint.store.database import MIGRATIONS
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.history import reading
from gpu_attribution.blueprint.store.retention import Retention
from helpers.builders.history_jobs import UUID, Fleet, ago
from helpers.support import ruleset


@pytest.fixture
def fleet(any_site):
    made = Fleet(any_site, "gpu-[1-4]")
    made.found = [
        made.memory_fault(100, "ann"),
        made.bad_address(70, "bob", "gpu-2", "GPU-2"),
        made.run(5, None, "gpu-[1-2]"),
    ]
    return made


def contents(database):
    with database.reading() as connection:
        period = (connection, 0, 2**40, None)
        return reading.usage_in(*period), reading.failures_in(*period), reading.events_in(*period)


def test_diagnosing_again_counts_nothing_twice_even_from_many_threads(fleet):
    before, store = contents(fleet.site.database), Diagnoses(fleet.site.database)
    assert before[0]["lab"]["node"]["gpu-1"][:3] == (3, (480 + 4) * 3600, (480 + 2) * 3600)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda each: store.save(each, ruleset().causes), fleet.found * 10))
    assert contents(fleet.site.database) == before


def test_a_running_job_counts_once_it_has_ended(fleet):
    before, ended = contents(fleet.site.database), fleet.found[-1]
    store, workload = Diagnoses(fleet.site.database), replace(ended.workload, id="900")
    store.save(
        replace(ended, terminal_state="running", workload=replace(workload, end=None)),
        ruleset().causes,
        provisional="it runs",
    )
    assert contents(fleet.site.database) == before
    store.save(replace(ended, workload=workload), ruleset().causes)
    assert contents(fleet.site.database)[0]["lab"]["node"]["gpu-1"].jobs == 4


def test_pruning_takes_exposure_and_events_with_it(fleet):
    database = fleet.site.database
    assert Retention(database, (), dry_run=False).attempts(int(ago(24).timestamp())) == 3
    uses, left, events = contents(database)
    assert ({node: use.jobs for node, use in uses["lab"]["node"].items()}, len(left), events) == (
        {"gpu-1": 1, "gpu-2": 1},
        1,
        [],
    )


def test_the_migration_fills_them_from_the_lines_that_diagnoses_quote(fleet):
    database = fleet.site.database
    uses, failed, _ = contents(database)
    for each in fleet.found[:2]:  # the migration takes an event for the job's own if the verdict was sure
        Diagnoses(database).save(replace(each, confidence="high"), ruleset().causes)
    settings = config.Config()
    settings.set_main_option("script_location", str(MIGRATIONS))
    with database.writing() as connection:
        for table in ("exposure", "failures", "device_events", "repairs", "link_readings", "link_counts", "gpu_slots"):
            connection.execute(text(f"DROP TABLE {table}"))
        connection.execute(text("UPDATE alembic_version SET version_num = '0003'"))
        settings.attributes["connection"] = connection
        command.upgrade(settings, "0004")
    filled = contents(database)
    assert filled[:2] == (uses, failed)
    assert [(e.kind, e.name, e.uuid, e.own) for e in filled[2]] == [
        ("gpu", "xid-48", UUID, True),
        ("program", "xid-31", None, True),
    ]
