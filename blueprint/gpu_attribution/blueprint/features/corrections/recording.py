"""Confirms, corrects and withdraws: the one path of the command and the API."""

from gpu_attribution.blueprint.core.corrections import Correction, Kind, OperatorVerdict
from gpu_attribution.blueprint.core.errors import UnknownJob
from gpu_attribution.blueprint.core.records import Filters, Record
from gpu_attribution.blueprint.features.corrections.statement import Signed, Statement, confirmation_of, correction_of
from gpu_attribution.blueprint.store.corrections import Corrections
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.search import Search
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.ruleset import Ruleset
from gpu_attribution.engine.text.wording import listed, shorten

_MOST_ATTEMPTS = 500


def stored_attempt(database: Database, job_id: str, cluster: str | None, attempt: int | None) -> Record:
    """From the store alone, as the scheduler may have forgotten the job. It never guesses among several."""
    rows = Search(database).page(Filters(job_id=job_id, cluster=cluster), _MOST_ATTEMPTS).rows
    job = f"job {shorten(job_id, 80)}"
    if not rows:
        place = f" on {cluster}" if cluster else ""
        raise UnknownJob(f"no {job}{place} is stored; `attribution diagnose --job` stores it")
    if len(clusters := sorted({row.cluster for row in rows})) > 1:
        raise WrongCall(f"there is a {job} on each of {listed(clusters, 8)}; pick one with --cluster")
    chosen = [row for row in rows if attempt in (None, row.number or 1)]
    if len(chosen) != 1:
        each = [f"attempt {row.number or 1} ({row.cause}, diagnosis {row.diagnosis_id})" for row in reversed(rows)]
        raise WrongCall(f"{job} has {listed(each, 10)}; pick one with --attempt or --diagnosis")
    return stored_diagnosis(database, chosen[0].diagnosis_id)


def stored_diagnosis(database: Database, diagnosis_id: int) -> Record:
    if record := Diagnoses(database).get(diagnosis_id):
        return record
    raise UnknownJob(f"no diagnosis has the id {diagnosis_id}")


def record_statement(
    database: Database, ruleset: Ruleset, diagnosis_id: int, statement: Statement, most_drains: int | None = None
) -> Correction:
    def decide(record: Record) -> tuple[Kind, OperatorVerdict]:
        job = f"job {record.diagnosis.workload.id}"
        if record.engine_diagnosis.terminal_state == "running":
            raise WrongCall(f"{job} had not ended at this diagnosis; a word on it now would govern however it ends")
        if not statement.confirms:
            return "corrected", correction_of(record.diagnosis, statement, ruleset, most_drains)
        if record.overruled and (standing := record.correction):
            # Whichever of the two verdicts was meant, taking the other could blame a node that was cleared.
            raise WrongCall(
                f"the engine's verdict on {job} is overruled by entry {standing.id} ({shorten(standing.signed, 120)}); "
                "withdraw that first, or state the verdict as a correction"
            )
        return "confirmed", confirmation_of(record.engine_diagnosis, ruleset)

    _require(statement, "author", *(() if statement.confirms else ("reason",)))
    return Corrections(database).add(diagnosis_id, statement, decide)


def withdraw(database: Database, correction_id: int, signed: Signed) -> Correction:
    _require(signed, "author")
    return Corrections(database).withdraw(correction_id, signed)


def _require(signed: Signed, *names: str) -> None:
    for name in names:
        if not getattr(signed, name):
            raise WrongCall(f"{name}: is missing")
