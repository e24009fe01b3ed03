"""A store of schema 0002, with the rows that its release wrote for four synthetic jobs."""

import json
from base64 import b64decode

import pytest
import sqlalchemy
from alembic import command, config

from gpu_attribution.blueprint.store.database import HEAD, MIGRATIONS
from gpu_attribution.blueprint.store.fleet_tables import device_events
from helpers.builders.corrected_jobs import current, say, take_back
from helpers.support import ROOT

PERIOD = {"since": "2026-03-01", "until": "2026-03-08"}


@pytest.fixture
def upgraded(any_site):
    url = sqlalchemy.make_url(any_site.settings["database_url"])
    engine = sqlalchemy.create_engine(url if url.drivername == "sqlite" else url.set(drivername="postgresql+psycopg"))
    settings, schema = config.Config(), sqlalchemy.MetaData()
    settings.set_main_option("script_location", str(MIGRATIONS))
    with engine.begin() as connection:
        settings.attributes["connection"] = connection
        command.upgrade(settings, "0002")
        schema.reflect(connection)
        for entry in map(json.loads, (ROOT / "tests/recorded/store-0002.jsonl").read_text().splitlines()):
            row = {
                name: b64decode(value) if name in ("body", "content") else value for name, value in entry["row"].items()
            }
            connection.execute(schema.tables[entry["table"]].insert(), row)
    engine.dispose()
    assert any_site.database.revision() == HEAD
    return any_site


def test_its_jobs_are_in_every_list_figure_and_page(upgraded):
    with upgraded.client() as client:
        items = client.get("/v1/diagnoses").json()["items"]
        total = client.get("/v1/fleet/report", params=PERIOD).json()["total"]
        pages = [client.get(f"/diagnoses/{each['id']}") for each in items]
        pages += [client.get(path) for path in ("/", "/jobs", "/jobs.csv", "/nodes/gpu-2", "/fleet", "/fleet/suspects")]
    assert [each["cause"] for each in items] == ["none", "unknown", "app.environment", "gpu.off_bus"]
    assert (total["jobs"], total["interruptions"], total["infrastructure_interruptions"]) == (4, 3, 1)
    assert {page.status_code for page in pages} == {200}
    assert "grep -qzv Reason=" in items[-1]["current_advice"][0]["command"]


def test_a_correction_and_its_withdrawal_leave_a_gpus_history_whole(upgraded):
    with upgraded.database.reading() as connection:
        before = connection.execute(device_events.select()).all()
    take_back(upgraded, say(upgraded, current(upgraded), cause="app.exception"))
    with upgraded.database.reading() as connection:
        assert (connection.execute(device_events.select()).all(), len(before)) == (before, 1)
