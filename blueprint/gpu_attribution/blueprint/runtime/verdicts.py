"""Operations on stored verdicts: confirming, correcting and withdrawing them, and saving them as case folders."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.corrections import Correction, Signed
from gpu_attribution.blueprint.core.errors import StoreError
from gpu_attribution.blueprint.core.records import key_of
from gpu_attribution.blueprint.diagnosis.bundle import write_bundle
from gpu_attribution.blueprint.diagnosis.lookup import Lookup
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.features.corrections import recording
from gpu_attribution.blueprint.features.corrections.evidence import case_name, export_case
from gpu_attribution.blueprint.features.corrections.recording import Statement
from gpu_attribution.blueprint.runtime.deployment import Deployment
from gpu_attribution.blueprint.store.corrections import Corrections
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.errors import InputError, WrongCall

log = logging.getLogger(__name__)


class Verdicts:
    """Each method names its diagnosis by id, or by a lookup that must fit exactly one stored attempt."""

    def __init__(self, deployment: Deployment) -> None:
        self._database, self._config = deployment.database, deployment.config

    def record(self, target: int | Lookup, statement: Statement, ruleset: Ruleset) -> Correction:
        """Confirms or corrects a verdict, as the statement says."""
        max_drains = self._config.advice.max_drain_nodes
        return recording.record_statement(self._database, ruleset, self._diagnosis_id(target), statement, max_drains)

    def withdraw(self, correction_id: int, signed: Signed, ruleset: Ruleset) -> Correction:
        return recording.withdraw(self._database, ruleset, correction_id, signed)

    def export(self, target: int | Lookup, folder: Path) -> str:
        """Saves one confirmed or corrected job as a case. Returns where its evidence came from."""
        record = recording.stored_diagnosis(self._database, self._diagnosis_id(target))
        return export_case(record, self._pipeline(), Diagnoses(self._database), folder)

    def export_all(self, cluster: str | None, folder: Path) -> Iterator[tuple[Path, str | InputError]]:
        """Saves every confirmed or corrected job. Yields each case with its evidence's origin, or with its error."""
        ids = Corrections(self._database).reviewed_diagnosis_ids(cluster)
        if not ids:
            raise WrongCall("no verdict is confirmed or corrected")
        pipeline, diagnoses = self._pipeline(), Diagnoses(self._database)
        for record in filter(None, map(diagnoses.get, ids)):
            case = folder / case_name(record)
            try:
                yield case, export_case(record, pipeline, diagnoses, case)
            except InputError as error:
                yield case, error

    def _diagnosis_id(self, target: int | Lookup) -> int:
        if isinstance(target, int):
            return target
        return recording.stored_attempt(self._database, target.job_id, target.cluster, target.attempt).id

    def _pipeline(self) -> Pipeline:
        pipeline = Pipeline(self._config)
        pipeline.use_store(self._database)
        return pipeline


def save_bundle(config: Config, lookup: Lookup, folder: Path) -> tuple[Diagnosis, int]:
    """Collects a job's evidence into a folder, and stores nothing. Returns its diagnosis and the number of sources."""
    pipeline = Pipeline(config)
    attempt = pipeline.find(lookup)
    stored_evidence, record = [], None
    try:
        database = Database(config.database())
        pipeline.use_store(database)
        diagnoses, key = Diagnoses(database), key_of(attempt.workload)
        stored_evidence, record = diagnoses.stored_evidence(key), diagnoses.current(key)
    except StoreError as error:
        log.warning("evidence that was stored earlier is left out: %s", error)
    outcome = pipeline.diagnose(attempt, stored_evidence)
    outcome = replace(outcome, evidence=outcome.evidence_with_supplied or outcome.evidence)
    return outcome.diagnosis, write_bundle(outcome, folder, record.correction if record else None)
