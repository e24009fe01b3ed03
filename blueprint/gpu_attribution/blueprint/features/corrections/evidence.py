"""Finds the evidence of a stored diagnosis again: where it was collected, or else in the store."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from gpu_attribution.blueprint.core.connectors import Attempt, BackendError
from gpu_attribution.blueprint.core.path_templates import escape_template
from gpu_attribution.blueprint.core.records import Record, key_of
from gpu_attribution.blueprint.diagnosis import replay
from gpu_attribution.blueprint.diagnosis.bundle import make_label, write_case
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence
from gpu_attribution.blueprint.diagnosis.lookup import STATIC
from gpu_attribution.blueprint.diagnosis.pipeline import Outcome, Pipeline
from gpu_attribution.blueprint.diagnosis.upload_trust import UNCONFIRMED, limit_trust
from gpu_attribution.blueprint.evidence import supplies
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet
from gpu_attribution.blueprint.evidence.stored_evidence import STORE, StoredEvidence
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.engine import Coverage, Diagnosis, InputError
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.errors import WrongCall

_FROM_THE_STORE = Coverage(collector=STORE, status="ok")
# The states of nodes change by the minute, and decide no verdict.
_NOT_EVIDENCE = ("topology",)


@dataclass(frozen=True)
class RecollectedEvidence:
    outcome: Outcome
    # Whether each source gave just as much as it did for the stored diagnosis, and whether at least as much.
    is_the_same: bool
    lacks_nothing: bool


class PastEvidence:
    def __init__(self, stored: Diagnosis, pipeline: Pipeline, store: Diagnoses) -> None:
        self._stored, self._pipeline = stored, pipeline
        self._kept: list[StoredEvidence] = store.stored_evidence(key_of(stored.workload), with_manifest=True)
        self._supplied = [each for each in self._kept if supplies.is_supplied(each.header.source)]
        self.recipe = replay.find_manifest(self._kept, stored, pipeline.config.zone())

    @cached_property
    def kept(self) -> EvidenceSet | None:
        if self.recipe is None:
            return None
        dossier = self.recipe.to_evidence_set(self._kept)
        return replace(dossier, coverage=tuple(dict.fromkeys((*dossier.coverage, _FROM_THE_STORE))))

    @cached_property
    def collected(self) -> RecollectedEvidence | None:
        """What is still out there, diagnosed with the pipeline's rules."""
        attempt = self._attempt()
        known = [escape_template(each.header.source) for each in self._kept if each.header.collector == "job_files"]
        attempt = replace(attempt, logs=tuple(dict.fromkeys((*attempt.logs, *known))))
        try:
            outcome = self._pipeline.diagnose(attempt, self._supplied)
        except (InputError, BackendError):
            return None
        then, now = _amounts(self._stored), _amounts(outcome.diagnosis)
        # An excerpt's size says nothing of the log that it was cut from.
        comparable = _FROM_THE_STORE not in self._stored.coverage
        return RecollectedEvidence(outcome, comparable and then == now, comparable and then <= now)

    def joined(self, dossier: EvidenceSet) -> EvidenceSet:
        """With the files that the job's owner supplied; the very same, if they add nothing."""
        supply = supplies.from_stored(self._supplied)
        read = {supplies.PREFIX + piece.header.source for piece in dossier.items}
        if not (added := [piece for piece in supply.items if piece.header.source not in read]):
            return dossier
        return EvidenceSet(dossier.job, [*dossier.items, *added], [*dossier.coverage, supply.coverage])

    def judged(self, dossier: EvidenceSet, ruleset: Ruleset) -> Diagnosis:
        """As the pipeline would: what was supplied may explain a failure, but accuses no node."""
        own = analyse_evidence(dossier, ruleset).diagnosis
        if (joined := self.joined(dossier)) is dossier:
            return own
        return limit_trust(analyse_evidence(joined, ruleset).diagnosis, own, ruleset.causes)

    def _attempt(self) -> Attempt:
        """As the scheduler has it, unless that has forgotten it, is down, or has given its id to another job."""
        workload = self._stored.workload
        try:
            asked = workload.id and workload.scheduler != STATIC
            known = self._pipeline.scheduler.attempts(workload.id or "", workload.cluster) if asked else []
        except (InputError, BackendError):
            known = []
        return next((each for each in known if key_of(each.workload) == key_of(workload)), Attempt(workload=workload))


def _amounts(diagnosis: Diagnosis) -> Counter[tuple[str, str]]:
    amounts = Counter[tuple[str, str]]()
    for entry in (each for each in diagnosis.coverage if each.collector not in _NOT_EVIDENCE):
        amounts[entry.collector, "sources"] += entry.sources_read
        amounts[entry.collector, "bytes"] += entry.bytes_read
    return amounts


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
    evidence = PastEvidence(said, pipeline, store)
    if (found := evidence.collected) and (found.is_the_same if evidence.kept else found.lacks_nothing):
        dossier, source = found.outcome.evidence, "its logs"
    elif evidence.kept:
        dossier, source = evidence.kept, "kept evidence"
    else:
        raise InputError(f"job {said.workload.id}: its logs have changed or are gone, and no evidence is kept")
    # `eval` believes every file, so supplied ones stay out if neither the engine nor the operator did.
    disbelieved = not record.overruled and any(finding.id == UNCONFIRMED for finding in said.findings)
    write_case(dossier if disbelieved else evidence.joined(dossier), make_label(said, record.correction), folder)
    return source
