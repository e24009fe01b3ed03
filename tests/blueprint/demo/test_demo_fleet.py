"""The demo's fleet is believable, and the engine finds what was planted in it."""

from collections import Counter, defaultdict
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone
from itertools import pairwise

import pytest

from gpu_attribution.blueprint.core.records import Filters, Key
from gpu_attribution.blueprint.demo import example, schedule, submissions
from gpu_attribution.blueprint.demo.evidence import make_evidence, with_racks
from gpu_attribution.blueprint.demo.fleet import fill
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence, analyse_files
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.nodes import node_history
from gpu_attribution.blueprint.store.search import DiagnosisSearch
from gpu_attribution.blueprint.views.job_report import JobReport
from gpu_attribution.cli.render.report import render_report
from gpu_attribution.engine.conclude.coverage import find_gaps
from gpu_attribution.rules.loading.catalog import load_ruleset
from helpers.support import EXAMPLE

pytestmark = pytest.mark.slow

# The month crosses a new year, which syslog and PyTorch leave out of their times.
NOW = datetime(2027, 1, 14, 9, 41, 7, tzinfo=UTC)
OTHER_TIMES = [
    datetime(2027, 1, 1, tzinfo=UTC),
    datetime(2028, 3, 1, 23, 59, 59, tzinfo=UTC),
    datetime(2026, 10, 5, 3, 0, tzinfo=UTC),
]


@pytest.fixture(scope="module")
def ruleset():
    return load_ruleset([])


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    opened = Database(f"sqlite:///{tmp_path_factory.mktemp('demo')}/demo.db")
    yield opened
    opened.close()


@pytest.fixture(scope="module")
def returned(database, ruleset):
    return fill(database, ruleset, NOW.astimezone(timezone(timedelta(hours=-11))))


@pytest.fixture(scope="module")
def stored(database, returned):
    """Each job with its diagnosis."""
    store = Diagnoses(database)
    return [
        (job, store.current(Key(job.project.cluster.name, str(job.id), int(job.start.timestamp()))).diagnosis)
        for job in schedule.month(NOW)
    ]


def report(diagnosis, ruleset):
    """But for the cluster, which the example's folder does not name."""
    lines = render_report(JobReport(diagnosis, ruleset.causes), 100)
    return ["".join(text for text, _ in line).replace(" -M pebble", "") for line in lines]


def test_the_engine_finds_each_planted_cause_and_blames_no_other_node(stored):
    planted, found = {}, {}
    for job, diagnosis in stored:
        named = job.broken if len(job.broken) == 1 else ()
        drained = {action.node for action in diagnosis.actions if action.kind == "drain_node"}
        planted[job.id, job.attempt] = (job.scenario.cause, named, set(job.broken))
        found[job.id, job.attempt] = (diagnosis.cause, diagnosis.responsible_nodes, drained)
    assert found == planted


def test_the_engine_names_the_rank_that_failed_first(stored):
    ranks = [(job.rank, diagnosis.responsible_ranks) for job, diagnosis in stored if job.scenario.names_rank]
    assert len(ranks) > 50
    assert [found for _, found in ranks] == [(planted,) for planted, _ in ranks]


def test_survived_faults_become_findings_on_their_nodes(stored):
    with_faults = [(job, diagnosis) for job, diagnosis in stored if job.survived]
    assert len({job.survived for job, _ in with_faults}) == 3
    for job, diagnosis in with_faults:
        assert (job.survived.finding, (job.distant_node,)) in {(each.id, each.nodes) for each in diagnosis.findings}


def test_the_store_holds_the_month_and_the_example(database, stored):
    rows = DiagnosisSearch(database).page(Filters(since=NOW - timedelta(days=30), until=NOW), 5000).rows
    assert 1000 < len(stored) < len(rows) < len(stored) + 30


def test_mistakes_are_commonest_and_hardware_costs_most(stored):
    jobs, node_hours = Counter(), Counter()
    for job, diagnosis in stored:
        jobs[diagnosis.sub_domain] += 1
        node_hours[diagnosis.sub_domain] += len(job.nodes) * (job.end - job.start) / timedelta(hours=1)
    assert jobs.keys() == {
        "none",
        "application",
        "hardware",
        "system_software",
        "scheduler",
        "unattributed",
        "ambiguous",
    }
    assert jobs["none"] > 0.7 * len(stored)
    assert jobs["ambiguous"] == 1
    assert [owner for owner, _ in jobs.most_common(2)] == ["none", "application"]
    assert [owner for owner, _ in node_hours.most_common(2)] == ["none", "hardware"]
    assert len({diagnosis.cause for _, diagnosis in stored}) >= 24


def test_unknown_verdicts_say_which_collector_fell_short(stored):
    gaps = {gap for _, diagnosis in stored if diagnosis.cause == "unknown" for gap in find_gaps(diagnosis)}
    assert gaps >= {"loki", "job_logs"}


def test_the_largest_job_failed_lately_across_hundreds_of_nodes(stored):
    [(job, diagnosis)] = [pair for pair in stored if pair[0].id == submissions.HEADLINE_ID]
    [kernel_logs] = [entry for entry in diagnosis.coverage if entry.collector == "kernel_logs"]
    assert (len(diagnosis.workload.nodes), diagnosis.responsible_nodes) == (1024, ("r23-t09",))
    assert NOW - diagnosis.workload.end < timedelta(days=1)
    assert 200 < len(diagnosis.affected_nodes) < 600
    assert set(kernel_logs.missing_nodes) == job.without_syslog
    assert 2 <= len(job.without_syslog) <= 10


def test_a_repeat_offender_fails_on_one_gpu_and_did_so_today(database, returned):
    memory = node_history(database, "r07-t12").faults[0]
    assert (memory.cause, memory.gpu, memory.jobs) == ("gpu.memory", "0018:01:00", 4)
    assert NOW.timestamp() - memory.last < 86400


@pytest.mark.parametrize("now", [NOW, *OTHER_TIMES], ids=str)
class TestSchedule:
    def test_no_node_runs_two_jobs_at_once_or_any_just_after_it_broke(self, now):
        busy = defaultdict(list, {node: [example.window(now)] for node in example.NODES})
        for job in schedule.month(now):
            for node in job.nodes:
                busy[node].append((job.start, job.end + timedelta(hours=8 if node in job.broken else 0)))
        assert [node for node, spans in busy.items() if any(b[0] <= a[1] for a, b in pairwise(sorted(spans)))] == []

    def test_attempts_share_an_id_and_follow_each_other(self, now):
        attempts = defaultdict(list)
        for job in schedule.month(now):
            assert now - timedelta(days=30) <= job.start < job.end <= now
            attempts[job.id].append(job)
        assert example.JOB_ID not in attempts
        assert {len(jobs) for jobs in attempts.values()} == {1, 2, 3}
        for jobs in attempts.values():
            assert [job.attempt for job in jobs] == list(range(1, len(jobs) + 1))
            assert all(earlier.end < later.start for earlier, later in pairwise(jobs))

    def test_the_scripted_jobs_all_find_room(self, now):
        placed = {(job.start, len(job.nodes)): job.id for job in schedule.month(now)}
        attempts = Counter(job.id for job in schedule.month(now))
        for submission in submissions.SCRIPTED:
            start = now - timedelta(seconds=round(submission.days_ago * 86400))
            assert attempts[placed[start, submission.size]] == len(submission.runs)

    def test_weekends_are_quieter(self, now):
        started = Counter(job.start.weekday() for job in schedule.month(now))
        assert max(started[5], started[6]) < min(started[day] for day in range(5))


def test_one_time_gives_one_fleet(stored, ruleset):
    again = schedule.month(NOW)
    assert again == [job for job, _ in stored]
    for job, diagnosis in stored[::25]:
        assert analyse_evidence(with_racks(make_evidence(job), job), ruleset).diagnosis == diagnosis


def test_the_example_has_the_logs_of_the_one_in_the_repository():
    evidence = example.make_evidence(datetime(2026, 7, 26, 8, tzinfo=UTC))
    logs = [path for path in EXAMPLE.rglob("*") if path.is_file() and path.name != "job.toml"]
    assert {item.header.source: item.open().read(2**20) for item in evidence.items} == {
        str(path.relative_to(EXAMPLE)): path.read_bytes() for path in logs
    }


@pytest.mark.parametrize("now", OTHER_TIMES, ids=str)
def test_the_example_reads_the_same_on_any_day(now, ruleset):
    moved = analyse_evidence(example.make_evidence(now), ruleset).diagnosis
    assert report(moved, ruleset) == report(analyse_files([EXAMPLE], ruleset).diagnosis, ruleset)


def test_fill_returns_the_example_as_of_yesterday(database, returned, ruleset):
    original = analyse_files([EXAMPLE], ruleset).diagnosis
    shift = NOW.date() - timedelta(days=1) - original.workload.start.date()
    added = dict.fromkeys(("attempt", "cluster", "name", "user", "account", "partition"))
    assert Diagnoses(database).get(returned.id) == returned
    assert report(returned.diagnosis, ruleset) == report(original, ruleset)
    assert replace(returned.diagnosis.workload, **added) == replace(
        original.workload, start=original.workload.start + shift, end=original.workload.end + shift
    )
