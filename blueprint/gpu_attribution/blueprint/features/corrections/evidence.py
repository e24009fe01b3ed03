"""Recovers a stored diagnosis's evidence, from its sources or the store, and exports cases."""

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
# These are not compared: the states of nodes change by the minute, and decide no verdict.
_IGNORED_COLLECTORS = ("topology",)


@dataclass(frozen=True)
class RecollectedEvidence:
    outcome: Outcome
    # Whether each collector gave exactly as much as before, and whether at least as much.
    is_the_same: bool
    lacks_nothing: bool


class PastEvidence:
    """The two ways to get a stored diagnosis's evidence back: `collected` again, or as `stored`."""

    def __init__(self, diagnosis: Diagnosis, pipeline: Pipeline, store: Diagnoses) -> None:
        self._diagnosis, self._pipeline = diagnosis, pipeline
        self._stored_items: list[StoredEvidence] = store.stored_evidence(key_of(diagnosis.workload), with_manifest=True)
        self._supplied = [each for each in self._stored_items if supplies.is_supplied(each.header.source)]
        self.manifest = replay.find_manifest(self._stored_items, diagnosis, pipeline.config.zone())

    @cached_property
    def stored(self) -> EvidenceSet | None:
        if self.manifest is None:
            return None
        evidence_set = self.manifest.to_evidence_set(self._stored_items)
        return replace(evidence_set, coverage=tuple(dict.fromkeys((*evidence_set.coverage, _FROM_THE_STORE))))

    @cached_property
    def collected(self) -> RecollectedEvidence | None:
        """What the sources still hold, diagnosed with the pipeline's rules. None if that fails."""
        attempt = self._attempt()
        log_paths = [each.header.source for each in self._stored_items if each.header.collector == "job_files"]
        attempt = replace(attempt, logs=tuple(dict.fromkeys((*attempt.logs, *map(escape_template, log_paths)))))
        try:
            outcome = self._pipeline.diagnose(attempt, self._supplied)
        except (InputError, BackendError):
            return None
        before, now = _amounts_read(self._diagnosis), _amounts_read(outcome.diagnosis)
        # An excerpt's size says nothing of the log that it was cut from.
        comparable = _FROM_THE_STORE not in self._diagnosis.coverage
        return RecollectedEvidence(outcome, comparable and before == now, comparable and before <= now)

    def with_supplied(self, evidence_set: EvidenceSet) -> EvidenceSet:
        """Adds the files that the job's owner uploaded. Returns the same object if none."""
        return supplies.from_stored(self._supplied).add_to(evidence_set) or evidence_set

    def diagnose(self, evidence_set: EvidenceSet, ruleset: Ruleset) -> Diagnosis:
        """As in the pipeline, uploaded files may explain a failure, but not blame a node."""
        own = analyse_evidence(evidence_set, ruleset).diagnosis
        if (joined := self.with_supplied(evidence_set)) is evidence_set:
            return own
        return limit_trust(analyse_evidence(joined, ruleset).diagnosis, own, ruleset.causes)

    def _attempt(self) -> Attempt:
        """The scheduler's record of the attempt, or else one made from the stored workload."""
        workload = self._diagnosis.workload
        try:
            has_scheduler = workload.id and workload.scheduler != STATIC
            known = self._pipeline.scheduler.attempts(workload.id or "", workload.cluster) if has_scheduler else []
        except (InputError, BackendError):
            known = []
        return next((each for each in known if key_of(each.workload) == key_of(workload)), Attempt(workload=workload))


def _amounts_read(diagnosis: Diagnosis) -> Counter[tuple[str, str]]:
    amounts = Counter[tuple[str, str]]()
    for entry in diagnosis.coverage:
        if entry.collector in _IGNORED_COLLECTORS:
            continue
        amounts[entry.collector, "sources"] += entry.sources_read
        amounts[entry.collector, "bytes"] += entry.bytes_read
    return amounts


def case_name(record: Record) -> str:
    """A folder name. It includes the correction's id, since job ids are reused."""
    workload = record.diagnosis.workload
    job = "-".join(filter(None, (workload.cluster, workload.id)))
    return re.sub(r"[^\w.+-]", "_", f"{job[:100]}-entry-{record.correction_id}", flags=re.ASCII).lstrip(".-")


def export_case(record: Record, pipeline: Pipeline, store: Diagnoses, folder: Path) -> str:
    """Writes a reviewed attempt as a case for `eval`. Returns where its evidence came from."""
    diagnosis = record.engine_diagnosis
    if record.correction is None:
        raise WrongCall(
            f"job {diagnosis.workload.id} is neither confirmed nor corrected; `attribution bundle` saves any job"
        )
    evidence = PastEvidence(diagnosis, pipeline, store)
    found = evidence.collected
    if found and (found.is_the_same if evidence.stored else found.lacks_nothing):
        evidence_set, source = found.outcome.evidence, "its logs"
    elif evidence.stored:
        evidence_set, source = evidence.stored, "kept evidence"
    else:
        raise InputError(f"job {diagnosis.workload.id}: its logs have changed or are gone, and no evidence is kept")
    # `eval` trusts every file. So uploaded files are left out if the engine distrusted them and the operator agreed.
    is_distrusted = not record.overruled and any(finding.id == UNCONFIRMED for finding in diagnosis.findings)
    if not is_distrusted:
        evidence_set = evidence.with_supplied(evidence_set)
    write_case(evidence_set, make_label(diagnosis, record.correction), folder)
    return source
