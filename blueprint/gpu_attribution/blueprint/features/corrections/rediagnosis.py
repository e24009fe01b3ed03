"""Judges stored attempts again, to find the verdicts that a change of rules flips.

A verdict has flipped only if the evidence is known to be as good as it was. Otherwise the job is not judged.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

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
from gpu_attribution.engine.model.sections.devices import DeviceEvent
from gpu_attribution.rules.loading.catalog import load_ruleset

_AT_A_TIME = 100
_GONE = "its logs have changed or are gone, and no evidence is kept"
_TOO_LITTLE = "its logs have changed or are gone, and what is kept is not known to give the stored verdict"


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
    # How the new verdict stands to the operator's word, which governs either way.
    operator: Literal["agrees", "contradicts"] | None
    correction: Correction | None
    # The id of the new diagnosis, if it was stored.
    stored_as: str | None = None


@dataclass(frozen=True, kw_only=True)
class NotJudged(RediagnosedJob):
    reason: str


@dataclass(kw_only=True)
class RediagnosisReport:
    ruleset: str
    dry_run: bool
    unchanged: int = 0
    flips: list[VerdictChange] = field(default_factory=list)
    not_judged: list[NotJudged] = field(default_factory=list)


class _Judged(NamedTuple):
    diagnosis: Diagnosis
    evidence: Literal["collected", "kept"]
    to_keep: Callable[[], Sequence[StoredEvidence]]


class Rediagnosis:
    def __init__(self, config: Config, more_rules: Sequence[Path], database: Database) -> None:
        # A remote engine would judge by its own rules.
        self._pipeline = Pipeline(config.model_copy(update={"rules": (*config.rules, *more_rules), "engine": None}))
        self._pipeline.use_store(database)
        self._rules = self._pipeline.ruleset
        self._in_force = load_ruleset(config.rules) if more_rules else self._rules
        self._config, self._database, self._store = config, database, Diagnoses(database)

    def run(
        self, since: datetime | None, *, dry_run: bool, on_flip: Callable[[VerdictChange], None] = lambda _: None
    ) -> RediagnosisReport:
        found = RediagnosisReport(ruleset=self._rules.digest, dry_run=dry_run)
        outputs = {} if dry_run else build_outputs(self._config)
        for record in self._records(since):
            said = record.engine_diagnosis
            judged = None if said.ruleset == self._rules.digest else self._judge(said)
            if isinstance(judged, str):
                found.not_judged.append(NotJudged(**vars(_job(record)), reason=judged))
            elif judged is None or Verdict.of(judged.diagnosis) == Verdict.of(said):
                found.unchanged += 1
            else:
                stored_as = None if dry_run else self._save(record, judged, list(outputs))
                found.flips.append(replace(_flip(record, judged), stored_as=stored_as))
                on_flip(found.flips[-1])
        outbox.deliver(self._database, outputs)
        return found

    def _records(self, since: datetime | None) -> Iterator[Record]:
        search, filters = DiagnosisSearch(self._database), Filters(since=since)
        cursor: str | None = ""
        while cursor is not None:
            page = search.page(filters, _AT_A_TIME, cursor)
            # Nothing is kept of a success, and most were never read.
            rows = [row for row in page.rows if row.state != "running" and (row.cause != "none" or row.correction)]
            yield from search.records_of(replace(page, rows=rows)) if rows else ()
            cursor = page.next

    def _judge(self, said: Diagnosis) -> _Judged | str:
        """Whole logs come first: a new signature may match where nothing was kept."""
        try:
            evidence = PastEvidence(said, self._pipeline, self._store)
            return self._from_collected(said, evidence) or self._from_kept(said, evidence)
        except InputError as error:
            return str(error)

    def _from_collected(self, said: Diagnosis, evidence: PastEvidence) -> _Judged | None:
        if not ((found := evidence.collected) and found.lacks_nothing):
            return None
        new, dossier = found.outcome.diagnosis, found.outcome.evidence
        # Where the rules that gave the stored verdict are at hand, they are the better witness.
        as_then = found.is_the_same and self._in_force.digest != said.ruleset
        if Verdict.of(new) == Verdict.of(said) or as_then or self._gives_the_same(said, evidence, dossier):
            return _Judged(new, "collected", lambda: replay.evidence_to_store(dossier, new, self._rules))
        return None

    def _from_kept(self, said: Diagnosis, evidence: PastEvidence) -> _Judged | str:
        if not ((dossier := evidence.kept) and (recipe := evidence.recipe)):
            return _GONE
        new = evidence.judged(dossier, self._rules)
        stays = Verdict.of(new) == Verdict.of(said)
        if not (stays or recipe.reproduces(said) or self._gives_the_same(said, evidence, dossier)):
            return _TOO_LITTLE
        recipe = recipe.model_copy(update={"ruleset": new.ruleset, "gave": Verdict.of(new)})
        # These were measured on the whole of the logs.
        measured = {name: getattr(said, name) for name in ("workload", "training", "performance")}
        new = replace(new, **measured, device_events=_with_the_unkept(new, said))
        return _Judged(new, "kept", lambda: [recipe.as_keepsake()])

    def _gives_the_same(self, said: Diagnosis, evidence: PastEvidence, dossier: EvidenceSet) -> bool:
        """Under the rules in force, without those that are being tried."""
        if self._in_force is self._rules:
            return False
        return Verdict.of(evidence.judged(dossier, self._in_force)) == Verdict.of(said)

    def _save(self, record: Record, judged: _Judged, outputs: Sequence[str]) -> str | None:
        """Not over a diagnosis that someone has stored meanwhile."""
        new = judged.diagnosis
        stored, is_new = self._store.save(
            new,
            self._rules.causes,
            provisional=record.provisional,
            evidence=judged.to_keep(),
            retry_at=time.time() if record.provisional and new.workload.scheduler != STATIC else None,
            outputs=outputs,
            replace_only_id=record.id,
        )
        return str(stored.id) if is_new else None


def _with_the_unkept(new: Diagnosis, said: Diagnosis) -> tuple[DeviceEvent, ...]:
    """History must not lose the events whose lines were not kept."""
    again = {(each.name, each.node) for each in new.device_events}
    return (*new.device_events, *(each for each in said.device_events if (each.name, each.node) not in again))


def _job(record: Record) -> RediagnosedJob:
    workload = record.engine_diagnosis.workload
    return RediagnosedJob(
        cluster=workload.cluster, job_id=workload.id, attempt=workload.attempt, diagnosis_id=str(record.id)
    )


def _flip(record: Record, judged: _Judged) -> VerdictChange:
    new, ruling = Verdict.of(judged.diagnosis), record.correction.ruling if record.correction else None
    return VerdictChange(
        **vars(_job(record)),
        old=Verdict.of(record.engine_diagnosis),
        new=new,
        summary=judged.diagnosis.summary,
        evidence=judged.evidence,
        operator=None if ruling is None else "agrees" if ruling.agrees_with(new) else "contradicts",
        correction=record.correction,
    )
