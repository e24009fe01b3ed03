from sqlalchemy import func, select, update

from gpu_attribution.blueprint.core.periods import DAY
from gpu_attribution.blueprint.diagnosis.lookup import Lookup
from gpu_attribution.blueprint.store import tables
from gpu_attribution.blueprint.store.queue import decode_attempt, encode_attempt
from helpers.fakes.slurm import NOW
from helpers.sites import OUT_OF_MEMORY

HOUR = 3600


def counts(site):
    with site.database.reading() as connection:
        rows = [
            connection.scalar(select(func.count()).select_from(table))
            for table in (tables.attempts, tables.diagnoses, tables.evidence, tables.attempt_nodes)
        ]
        return [
            *rows,
            connection.scalar(select(func.sum(tables.totals.c.jobs)).where(tables.totals.c.span == DAY)),
        ]


def test_prune_deletes_only_what_it_is_told_and_a_sweep_does_not_bring_it_back(any_site, slurm):
    for job, hours in (("1", 20), ("2", 10), ("3", 1)):
        slurm.add(job, end=NOW - hours * HOUR, log=[OUT_OF_MEMORY])
    any_site.sweep()
    any_site.answer("3", refresh=True)
    with any_site.database.writing() as connection:
        connection.execute(update(tables.diagnoses).values(created=NOW - HOUR))
    assert [any_site.run("prune", *flags)[0] for flags in ((), ("--older-than", "30"), ("--older-than", "6m"))] == [
        2,
        2,
        2,
    ]
    assert any_site.run("prune", "--older-than", "15h", "--dry-run")[1] == "Jobs that would be deleted: 1\n"
    assert counts(any_site) == [3, 4, 6, 6, 3]  # each job keeps its log and the scheduler's record
    any_site.configure(retention={"jobs": "15h", "evidence": "5h", "superseded": "30m"})
    assert (
        any_site.run("prune", "--force")[1]
        == "Jobs deleted: 1\nJobs with their kept logs deleted: 1\nSuperseded diagnoses deleted: 1\n"
    )
    any_site.sweep()
    assert counts(any_site) == [2, 2, 2, 4, 2]
    assert [each.diagnosis.symptoms[0].evidence[0].text for each in any_site.stored()] == [OUT_OF_MEMORY] * 2


def test_prune_spares_what_an_output_has_yet_to_take(any_site, slurm, tmp_path):
    slurm.add("1", log=[OUT_OF_MEMORY])
    any_site.configure(outputs={"jsonl": {"path": tmp_path / "down" / "out.jsonl"}}).sweep()
    assert any_site.run("prune", "--older-than", "1m", "--force")[1] == "Jobs deleted: 0\n"
    assert any_site.configure(outputs=None).run("prune", "--older-than", "1m", "--force")[1] == "Jobs deleted: 1\n"


def test_workers_need_postgresql(site):
    code, _, err = site.run("worker")
    assert (code, "workers need PostgreSQL" in err) == (1, True)


def test_an_attempt_reaches_a_worker_as_it_was(site, slurm):
    slurm.add("50_1", "NODE_FAIL", JobIDRaw="51", end=NOW - HOUR, WorkDir="/caf\udce9")
    slurm.add("50_1", JobIDRaw="51")
    slurm.set(broken=["sacctmgr"])
    attempt = site.service().pipeline.find(Lookup(job_id="50_1", attempt=1))
    assert decode_attempt(encode_attempt(attempt)) == attempt and attempt.coverage
