"""Fills a store with a month of the fictional fleet. Every verdict in it is the engine's own."""

from datetime import UTC, datetime

from gpu_attribution.blueprint.core.records import Record
from gpu_attribution.blueprint.demo import example, schedule
from gpu_attribution.blueprint.demo.evidence import dossier_of
from gpu_attribution.blueprint.demo.racks import with_racks
from gpu_attribution.blueprint.demo.suspects import add_suspects
from gpu_attribution.blueprint.demo.upkeep import record_models, record_upkeep
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.engine.correlate.ruleset import Ruleset


def fill(database: Database, ruleset: Ruleset, now: datetime) -> Record:
    """Diagnose and store the 30 days before `now`, and return the NVLink example. One `now` gives one fleet."""
    now = now.astimezone(UTC).replace(microsecond=0)
    store = Diagnoses(database)

    def diagnose(dossier: EvidenceSet) -> Record:
        failed = [entry.collector for entry in dossier.coverage if entry.status == "error"]
        provisional = f"{', '.join(failed)} failed" if failed else None
        return store.save(analyse_evidence(dossier, ruleset).diagnosis, provisional=provisional)[0]

    record_models(database)
    jobs = sorted(schedule.month(now), key=lambda job: job.end)
    for job in jobs:
        diagnose(with_racks(dossier_of(job), job))
    add_suspects(database, ruleset, now, jobs)
    record_upkeep(database, jobs, now)
    return diagnose(example.dossier(now))
