"""Diagnoses stored attempts again, to find the verdicts that a change of rules flips.

A verdict counts as flipped only if the evidence is known to be as complete as it was. Otherwise the job is not judged.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.corrections import Correction, Verdict
from gpu_attribution.blueprint.core.records import Filters, Record
from gpu_attribution.blueprint.diagnosis import replay
from gpu_attribution.blueprint.diagnosis.lookup import STATIC
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet
from gpu_attribution.blueprint.evidence.stored_evidence import StoredEvidence
from gpu_attribution.blueprint.features.corrections.evidence import PastEvidence
from gpu_attribution.blueprint.outputs.registry import build_outputs
from gpu_attribution.blueprint.store import outbox
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.search import DiagnosisSearch
from gpu_attribution.engine import Diagnosis, InputError
from gpu_attribution.engine.model.sections import DeviceEvent
from gpu_attribution.rules.loading.catalog import load_ruleset

_PAGE_SIZE = 100


@dataclass(frozen=True, kw_only=True)
class RediagnosedJob:
    cluster: str | None
    job_id: str | None
    attempt: int | None
    diagnosis_id: str


@dataclass(frozen=True, kw_only=True)
class VerdictChange(RediagnosedJob):
    old: Verdict
    new: Verdict
    summary: str
    evidence: Literal["collected", "kept"]
    # Whether the new verdict agrees with the operator's, which stays in force either way.
    operator: Literal["agrees", "contradicts"] | None
    correction: Correction | None
    # The id of the new diagnosis, if it was stored.
    stored_as: str | None = None


@dataclass(frozen=True, kw_only=True)
class NotJudged(RediagnosedJob):
    reason: str


@dataclass(kw_only=True)
class RediagnosisReport:
    unchanged: int = 0
    flips: list[VerdictChange] = field(default_factory=list)
    not_judged: list[NotJudged] = field(default_factory=list)


class _NewDiagnosis(NamedTuple):
    diagnosis: Diagnosis
    evidence: Literal["collected", "kept"]
    evidence_to_store: Callable[[], Sequence[StoredEvidence]]


class Rediagnosis:
    """Diagnoses stored attempts with the site's rules and `more_rules`."""

    def __init__(self, config: Config, more_rules: Sequence[Path]) -> None:
        database = Database(config.database())
        # A remote engine would use its own rules, so it is turned off.
        self._pipeline = Pipeline(config.model_copy(update={"rules": (*config.rules, *more_rules), "engine": None}))
        self._pipeline.use_store(database)
        self._rules = self._pipeline.ruleset
        self._site_rules = load_ruleset(config.rules) if more_rules else self._rules
        self._config, self._database, self._store = config, database, Diagnoses(database)

    def run(
        self, since: datetime | None, *, dry_run: bool, on_flip: Callable[[VerdictChange], None] = lambda _: None
    ) -> RediagnosisReport:
        found = RediagnosisReport()
        outputs = {} if dry_run else build_outputs(self._config)
        for record in self._records(since):
            old = record.engine_diagnosis
            result = None if old.ruleset == self._rules.digest else self._rediagnose(old)
            if isinstance(result, str):
                found.not_judged.append(NotJudged(**_job_fields(record), reason=result))
            elif result is None or Verdict.of(result.diagnosis) == Verdict.of(old):
                found.unchanged += 1
            else:
                stored_as = None if dry_run else self._save(record, result, list(outputs))
                found.flips.append(_describe_change(record, result, stored_as))
                on_flip(found.flips[-1])
        outbox.deliver(self._database, outputs)
        return found

    def _records(self, since: datetime | None) -> Iterator[Record]:
        search, filters = DiagnosisSearch(self._database), Filters(since=since)
        cursor: str | None = ""
        while cursor is not None:
            page = search.page(filters, _PAGE_SIZE, cursor)
            # Successes are skipped: they have no stored evidence, and most were never read.
            rows = [row for row in page.rows if row.state != "running" and (row.cause != "none" or row.correction)]
            if rows:
                yield from search.records_of(replace(page, rows=rows))
            cursor = page.next

    def _rediagnose(self, old: Diagnosis) -> _NewDiagnosis | str:
        """The new diagnosis, or why there is none. Whole logs are preferred to excerpts."""
        try:
            evidence = PastEvidence(old, self._pipeline, self._store)
            return self._from_collected(old, evidence) or self._from_stored(old, evidence)
        except InputError as error:
            return str(error)

    def _from_collected(self, old: Diagnosis, evidence: PastEvidence) -> _NewDiagnosis | None:
        found = evidence.collected
        if not (found and found.lacks_nothing):
            return None
        new, evidence_set = found.outcome.diagnosis, found.outcome.evidence
        # Equal sizes suggest that the evidence is unchanged. If the old rules are at hand, they are run instead.
        looks_unchanged = found.is_the_same and self._site_rules.digest != old.ruleset
        same_verdict = Verdict.of(new) == Verdict.of(old)
        if same_verdict or looks_unchanged or self._site_rules_reproduce(old, evidence, evidence_set):
            return _NewDiagnosis(new, "collected", lambda: replay.evidence_to_store(evidence_set, new, self._rules))
        return None

    def _from_stored(self, old: Diagnosis, evidence: PastEvidence) -> _NewDiagnosis | str:
        evidence_set, manifest = evidence.stored, evidence.manifest
        if not (evidence_set and manifest):
            return "its logs have changed or are gone, and no evidence is kept"
        new = evidence.diagnose(evidence_set, self._rules)
        same_verdict = Verdict.of(new) == Verdict.of(old)
        if not (same_verdict or manifest.reproduces(old) or self._site_rules_reproduce(old, evidence, evidence_set)):
            return "its logs have changed or are gone, and what is kept is not known to give the stored verdict"
        manifest = manifest.model_copy(update={"ruleset": new.ruleset, "gave": Verdict.of(new)})
        # These fields are kept, because they were measured on the whole logs.
        measured = {name: getattr(old, name) for name in ("workload", "training", "performance")}
        new = replace(new, **measured, device_events=_merge_device_events(new, old))
        return _NewDiagnosis(new, "kept", lambda: [manifest.to_stored()])

    def _site_rules_reproduce(self, old: Diagnosis, evidence: PastEvidence, evidence_set: EvidenceSet) -> bool:
        """Whether the site's rules alone give the stored verdict on this evidence."""
        if self._site_rules is self._rules:
            return False
        return Verdict.of(evidence.diagnose(evidence_set, self._site_rules)) == Verdict.of(old)

    def _save(self, record: Record, result: _NewDiagnosis, outputs: Sequence[str]) -> str | None:
        """Returns the new diagnosis's id; None if another was stored meanwhile, which stays."""
        new = result.diagnosis
        stored, is_new = self._store.save(
            new,
            self._rules.causes,
            provisional=record.provisional,
            evidence=result.evidence_to_store(),
            retry_at=time.time() if record.provisional and new.workload.scheduler != STATIC else None,
            outputs=outputs,
            replace_only_id=record.id,
        )
        return str(stored.id) if is_new else None


def _merge_device_events(new: Diagnosis, old: Diagnosis) -> tuple[DeviceEvent, ...]:
    """Keeps the old events whose lines were not stored, so that history does not lose them."""
    in_new = {(each.name, each.node) for each in new.device_events}
    return (*new.device_events, *(each for each in old.device_events if (each.name, each.node) not in in_new))


def _job_fields(record: Record) -> dict[str, Any]:
    job = record.engine_diagnosis.workload
    return {"cluster": job.cluster, "job_id": job.id, "attempt": job.attempt, "diagnosis_id": str(record.id)}


def _describe_change(record: Record, result: _NewDiagnosis, stored_as: str | None) -> VerdictChange:
    new, ruling = Verdict.of(result.diagnosis), record.correction.ruling if record.correction else None
    operator: Literal["agrees", "contradicts"] | None = None
    if ruling:
        operator = "agrees" if ruling.agrees_with(new) else "contradicts"
    return VerdictChange(
        **_job_fields(record),
        old=Verdict.of(record.engine_diagnosis),
        new=new,
        summary=result.diagnosis.summary,
        evidence=result.evidence,
        operator=operator,
        correction=record.correction,
        stored_as=stored_as,
    )
