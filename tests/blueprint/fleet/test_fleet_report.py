"""The reliability report, on synthetic attempts whose figures can be worked out by hand."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from alembic import command, config
from sqlalchemy import select, text

from gpu_attribution.blueprint.core.records import Key
from gpu_attribution.blueprint.fleet.reliability import rates
from gpu_attribution.blueprint.store.database import MIGRATIONS, Database
from gpu_attribution.blueprint.store.fleet_tables import fleet_sums
from gpu_attribution.blueprint.store.retention import Retention
from gpu_attribution.blueprint.store.sweeps import Cursor, Sweeps
from gpu_attribution.blueprint.views import reliability_text
from gpu_attribution.engine.model.diagnosis import Finding
from gpu_attribution.engine.model.sections import Training
from helpers.builders.fleet_jobs import at, attempt, report, second, store
from helpers.sites import OUT_OF_MEMORY, Site
from helpers.support import progress

approx = pytest.approx
MIXED = (
    (1, 0, 100),
    (2, 10, 60, "gpu.off_bus"),
    (3, 20, 40, "app.exception"),
    (4, 30, 40, "unknown"),
    (5, 50, 60, "scheduler.time_limit"),
    (6, 50, 60, "scheduler.cancelled"),
)


def mixed():
    return [attempt(*each) for each in MIXED]


def test_interruptions_are_unplanned_ends_and_mtbi_has_three_units(any_site):
    store(any_site, *mixed(), attempt(7, 5, None), attempt(8, 0, 9, "unknown", gpus=0))
    found = report(any_site)
    total = found.total
    assert (total.jobs, total.gpu_hours, found.jobs_left_out) == (6, 16_000, 1)
    assert (total.interruptions, total.infrastructure_interruptions, total.unknown_share) == (3, 1, approx(1 / 3, 1e-5))
    mtbi = (total.mtbi_job_hours.value, total.mtbi_node_days.value, total.mtbi_gpu_hours.value)
    assert mtbi == approx((200 / 3, 2000 / 24 / 3, 16_000 / 3), 1e-5)
    assert total.per_day_per_8000_gpus.value == approx(192_000 / total.mtbi_gpu_hours.value, 1e-5)


def test_llama_3s_counts_give_its_published_rate():
    assert rates.rate(419, 16_384 * 54 / 8000).value == approx(3.8, abs=0.05)


@pytest.mark.parametrize(("count", "low", "high"), [(0, 0, 3.6889), (1, 0.0253, 5.5716), (10, 4.7954, 18.3904)])
def test_intervals_are_those_of_the_poisson_tables(count, low, high):
    found = rates.rate(count, 1)
    assert (found.low, found.high) == approx((low, high), abs=1e-4)


def test_without_an_interruption_mtbi_is_only_a_lower_bound(site):
    store(site, attempt(1, 0, 100))
    found = report(site)
    assert reliability_text.format_estimate(found.total.mtbi_job_hours) == "over 27.1"
    assert (found.total.unknown_share, found.best_intervals[0].interval_minutes.value) == (None, None)


def test_a_long_jobs_exposure_is_split_and_its_interruption_is_not(site):
    store(site, attempt(1, 12, 300, "gpu.off_bus"))
    assert (report(site, first=10).previous, report(site, first=10).change) == (None, None)
    Sweeps(site.database).save_cursor("slurm", Cursor(second(0), second(480)))
    found = report(site, first=10)
    assert (found.previous.gpu_hours, found.previous.interruptions) == (80 * 228, 0)
    assert (found.total.gpu_hours, found.total.interruptions) == (80 * 60, 1)
    assert [day.gpu_hours for day in found.days] == [80 * 24, 80 * 24, 80 * 12]


def test_every_grouping_adds_up_to_the_total(site):
    store(
        site,
        attempt(1, 0, 10, gpus=8, account="a", partition="p", gpu_model="h100"),
        attempt(2, 0, 10, "unknown", gpus=16, account="b", cluster="other"),
        attempt(3, 0, 10, "gpu.off_bus", gpus=4104, account="b", partition="p", gpu_model="h100"),
    )
    found = report(site)
    assert {name: [group.name for group in groups] for name, groups in found.by.items()} == {
        "cluster": ["lab", "other"],
        "account": ["b", "a"],
        "partition": ["p", None],
        "gpu_model": ["h100", None],
        "size": ["1-8", "9-64", "over 4,096"],
    }
    for groups in found.by.values():
        assert sum(group.figures.gpu_hours for group in groups) == found.total.gpu_hours == 41_280
        assert sum(group.figures.interruptions for group in groups) == 2
    assert report(site, cluster="other").total.gpu_hours == 160


def test_successes_whose_logs_were_not_read_count_for_their_nodes_model(site):
    store(site, attempt(1, 0, 1, "gpu.off_bus", gpu_model="H100"), attempt(2, 2, 50))
    assert [(group.name, group.figures.jobs) for group in report(site).by["gpu_model"]] == [("H100", 2)]


@pytest.mark.parametrize(("before", "now", "change"), [(3, 5, "within_chance"), (3, 20, "worse"), (20, 3, "better")])
def test_a_change_is_named_only_beyond_chance(site, before, now, change):
    for opens, count in ((0, before), (240, now)):
        store(site, attempt(f"{opens}", opens, opens + 200))
        store(site, *(attempt(f"{opens}-{each}", opens + 1, opens + 1.01, "unknown") for each in range(count)))
    assert report(site, first=10).change == change


def test_goodput_from_the_logs_needs_no_assumption(site):
    training = Training(
        checkpoints=10,
        checkpoint_stall_seconds=36,
        startup_seconds=720,
        unsaved_seconds=1800,
        recovered=2,
        recovery_seconds=1440,
    )
    store(site, attempt(1, 0, 10, "gpu.off_bus", 100, training), attempt(2, 0, 10, "none", 100, training))
    found = report(site)
    assert vars(found.total.unproductive) == {
        "lost": 70,
        "startup": 20,
        "checkpoints": 20,
        "recoveries": 80,
        "assumed": 0,
    }
    assert (found.total.goodput, found.total.measured_share) == (1 - 190 / 2000, 1)
    assert (found.total.interruptions, found.total.recovered) == (1, 4)
    assert [(each.cause, each.gpu_hours_lost, each.gpu_hours_held) for each in found.losses] == [
        ("gpu.off_bus", 70, 1000)
    ]


@pytest.mark.parametrize(("interval", "hours"), [("1h", 40 / 60), ("4h", 130 / 60), ("10m", 15 / 60)])
def test_without_checkpoint_lines_the_loss_follows_the_configuration_and_never_exceeds_the_job(site, interval, hours):
    store(site, attempt(1, 0, 20, "gpu.off_bus", 60), attempt(2, 0, 0.1, "app.exception", 60))
    found = report(site.configure(fleet={"checkpoint_interval": interval}))
    assert [(each.gpu_hours_lost, each.gpu_hours_assumed) for each in found.losses] == [(60 * hours,) * 2, (6, 6)]


def test_a_hang_loses_its_idle_time_and_a_cancel_nothing(site):
    store(
        site, attempt(1, 0, 20, "unknown", 60, Training(idle_seconds=5 * 3600)), attempt(2, 0, 9, "scheduler.cancelled")
    )
    assert [(each.gpu_hours_lost, each.gpu_hours_assumed) for each in report(site).losses] == [(340, 40)]


def test_a_survived_node_fault_is_recovered(site):
    store(site, replace(attempt(1, 0, 5), findings=(Finding(id="fault.survived", summary="a link flapped"),)))
    assert (report(site).total.recovered, report(site).total.interruptions) == (1, 0)


def test_the_best_interval_is_youngs(site):
    store(site, attempt(1, 0, 100, "gpu.off_bus", 1000), attempt(2, 0, 0.0001, "app.exception"))
    [best] = report(site.configure(fleet={"checkpoint_stall": "50s"}), sizes=[4000]).best_intervals
    assert (best.mttf_hours.value, best.interval_minutes.value) == (25, 50)
    assert best.goodput == approx((1 - 2100 / 90_000) / (1 + 50 / 3000), 1e-5)


def test_a_corrected_diagnosis_leaves_no_trace_of_the_earlier_one(any_site, tmp_path):
    fresh = Site(tmp_path / "fresh")
    store(any_site, attempt(2, 10, 60, "unknown", account="a"), attempt(1, 0, None), *mixed())
    store(fresh, *mixed())
    assert replace(report(any_site), until=None) == replace(report(fresh), until=None)


def test_pruning_takes_jobs_out_of_the_sums_and_leaves_no_rows(any_site):
    store(any_site, *mixed())
    retention = Retention(any_site.database, (), dry_run=False)
    retention.attempts(second(70))
    assert (report(any_site).total.jobs, report(any_site).total.gpu_hours) == (1, 8000)
    retention.attempts(second(200))
    with any_site.database.reading() as connection:
        assert connection.execute(select(fleet_sums)).all() == []


def test_writers_that_add_and_correct_at_once_lose_nothing(any_site):
    def write(number):
        for cause in ("unknown", "gpu.off_bus", "none"):
            store(any_site, *(attempt(f"{number}-{each}", each, 30 + each, cause) for each in range(4)))

    any_site.database.revision()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert (report(any_site).total.gpu_hours, report(any_site).total.interruptions) == (16 * 30 * 80, 0)


def test_the_migration_sums_what_a_store_already_holds(any_site):
    store(any_site, attempt(2, 10, 60, "unknown"), *mixed(), attempt(7, 0, 1, gpu_model="h100"), attempt(8, 0, 2))
    expected = report(any_site)
    settings = config.Config()
    settings.set_main_option("script_location", str(MIGRATIONS))
    with any_site.database.writing() as connection:
        for table in ("fleet_entries", "fleet_sums", "node_models", "node_events", "node_watches"):
            connection.execute(text(f"DROP TABLE {table}"))
        connection.execute(text("UPDATE alembic_version SET version_num = '0002'"))
        settings.attributes["connection"] = connection
        command.upgrade(settings, "0003")
        command.stamp(settings, "head")
    Database(any_site.settings["database_url"]).close()
    assert report(any_site) == expected
    store(any_site, attempt(2, 10, 60))
    assert report(any_site).total.infrastructure_interruptions == 0


def test_gaps_in_the_sweep_are_told(site):
    store(site, *mixed())
    assert "No sweep has run" in next(reliability_text.warnings(report(site)))
    sweeps = Sweeps(site.database)
    sweeps.save_cursor("slurm", Cursor(second(24), second(200)))
    sweeps.save_cursor("slurm retired", Cursor(0, 1))
    sweeps.add_failure(Key("lab", "9", second(1)), second(30), "no answer")
    completeness = report(site).completeness
    assert [(gap.since, gap.until) for gap in completeness.gaps] == [(at(0), at(24)), (at(200), at(240))]
    assert (completeness.not_diagnosed, completeness.gaps_before) == (1, True)
    assert report(site, first=2, days=1).completeness.gaps == []


def test_the_sweep_reads_a_large_successs_log_and_counts_its_restart_as_recovered(site, slurm):
    steps = [line.partition("] ")[2] for line in progress()]
    log = [
        *steps[:5],
        OUT_OF_MEMORY,
        "[default] Worker group FAILED. 3/3 attempts left; will restart worker group",
        *steps,
    ]
    end = int(time.time()) - 600
    slurm.add("1", "COMPLETED", end - 20 * 3600, end, log=log)
    slurm.add("2", "COMPLETED", end - 3600, end, log=log)
    site.sweep()
    with site.client() as client:
        total = client.get("/v1/fleet/report").json()["total"]
    assert (total["jobs"], total["interruptions"], total["recovered"]) == (2, 0, 1)
