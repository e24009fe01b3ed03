"""Turns what an operator has said of an attempt into a case for `attribution eval`."""

import re
from pathlib import Path

from gpu_attribution.blueprint.core.records import Record
from gpu_attribution.blueprint.diagnosis.bundle import make_label, write_case
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.diagnosis.upload_trust import UNCONFIRMED
from gpu_attribution.blueprint.features.corrections.evidence import EvidenceOf
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.engine import InputError
from gpu_attribution.engine.errors import WrongCall


def case_name(record: Record) -> str:
    """The entry's id keeps it apart from a job that had the same id."""
    workload = record.diagnosis.workload
    job = "-".join(filter(None, (workload.cluster, workload.id)))
    return re.sub(r"[^\w.+-]", "_", f"{job[:100]}-entry-{record.correction_id}", flags=re.ASCII).lstrip(".-")


def export_case(record: Record, pipeline: Pipeline, store: Diagnoses, folder: Path) -> str:
    """Returns where the evidence came from."""
    said = record.engine_diagnosis
    if record.correction is None:
        raise WrongCall(
            f"job {said.workload.id} is neither confirmed nor corrected; `attribution bundle` saves any job"
        )
    evidence = EvidenceOf(said, pipeline, store)
    if (found := evidence.collected) and (found.is_the_same if evidence.kept else found.lacks_nothing):
        dossier, source = found.outcome.dossier, "its logs"
    elif evidence.kept:
        dossier, source = evidence.kept, "kept evidence"
    else:
        raise InputError(f"job {said.workload.id}: its logs have changed or are gone, and no evidence is kept")
    # `eval` believes every file, so supplied ones stay out if neither the engine nor the operator did.
    disbelieved = not record.overruled and any(finding.id == UNCONFIRMED for finding in said.findings)
    write_case(dossier if disbelieved else evidence.joined(dossier), make_label(said, record.correction), folder)
    return source
