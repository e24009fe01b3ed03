"""Diagnoses jobs and keeps the diagnoses: the one path of the command, the API and the sweep."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from gpu_attribution.blueprint.collectors.runner import Collectors
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.core.records import Record, key_of
from gpu_attribution.blueprint.diagnosis import replay
from gpu_attribution.blueprint.diagnosis.lookup import STATIC
from gpu_attribution.blueprint.diagnosis.pipeline import NOT_READ, Outcome, Pipeline
from gpu_attribution.blueprint.evidence import supplies
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem
from gpu_attribution.blueprint.features.alerts.dispatcher import AlertDispatcher
from gpu_attribution.blueprint.outputs.registry import build_outputs
from gpu_attribution.blueprint.store import outbox
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses, replace_supply
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.errors import WrongCall


@dataclass(frozen=True)
class StoredResult:
    record: Record
    # Whether it was stored just now.
    is_new: bool
    # None if nothing had to be diagnosed.
    outcome: Outcome | None = None


class Service:
    def __init__(self, pipeline: Pipeline, database: Database) -> None:
        self.pipeline, self.config, self.database = pipeline, pipeline.config, database
        pipeline.use_store(database)
        self.diagnoses = Diagnoses(database)
        self.outputs = build_outputs(self.config)
        self.alerts = AlertDispatcher(pipeline, database)

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(Pipeline(config), Database(config.database()))

    def settled(self, attempt: Attempt, *, refresh: bool = False) -> Record | None:
        """The stored diagnosis, if it is final and there is no call to make another."""
        stored = self.diagnoses.current(key_of(attempt.workload))
        if stored and attempt.workload.scheduler == STATIC != stored.diagnosis.workload.scheduler:
            raise WrongCall(
                f"job {attempt.workload.id} is stored as its scheduler knows it; leave out `start` and `nodes`"
            )
        return stored if stored and not (stored.provisional or refresh) and _same_question(stored, attempt) else None

    def answer(self, attempt: Attempt, *, refresh: bool = False) -> StoredResult:
        """The final diagnosis if one is stored; else, or with `refresh`, a new one."""
        key = key_of(attempt.workload)
        before = self.diagnoses.current(key)
        if stored := self.settled(attempt, refresh=refresh):
            return StoredResult(stored, is_new=False)
        outcome = self.pipeline.diagnose(attempt, self.diagnoses.stored_evidence(key) if before else ())
        # A final one that someone else stores meanwhile is as good as this.
        return self._save(
            outcome, replace_final=refresh or bool(before and not before.provisional), replace_identical=True
        )

    def sweep(self, attempt: Attempt, collectors: Collectors) -> StoredResult:
        """Reads no log of a small success, and adds nothing that says what is stored already."""
        outcome = None if self.config.fleet.reads_success(attempt.workload) else self.pipeline.diagnose_success(attempt)
        outcome = outcome or self.pipeline.diagnose(
            attempt, self.diagnoses.stored_evidence(key_of(attempt.workload)), collectors
        )
        return self.keep(outcome)

    def store(self, outcome: Outcome) -> StoredResult:
        """As the attempt's current diagnosis, unless that says the same."""
        return self._save(outcome, replace_final=True, replace_identical=False)

    def keep(self, outcome: Outcome) -> StoredResult:
        """The same, but a final diagnosis stays."""
        return self._save(outcome, replace_final=False, replace_identical=False)

    def deliver(self) -> list[str]:
        """Returns the outputs that failed. Webhooks are not among them, as each keeps its own time."""
        self.alerts.deliver()
        return outbox.deliver(self.database, self.outputs)

    def _save(self, outcome: Outcome, *, replace_final: bool, replace_identical: bool) -> StoredResult:
        attempt, diagnosis = outcome.attempt, outcome.diagnosis
        end, retry_at = attempt.workload.end, None
        if outcome.provisional and end and attempt.workload.scheduler != STATIC:
            retry_at = max(time.time(), (end + self.config.settle).timestamp() + 1)
        outputs = self.outputs if diagnosis.cause != "none" or self.config.outputs.successes else ()
        record, is_new = self.diagnoses.save(
            diagnosis,
            self.pipeline.ruleset.causes,
            provisional=outcome.provisional,
            evidence=replay.evidence_to_store(outcome.evidence, diagnosis, self.pipeline.ruleset),
            submitted=attempt.submitted.timestamp() if attempt.submitted else None,
            retry_at=retry_at,
            seconds=outcome.seconds,
            outputs=[*outputs, *self.alerts.outputs_for(diagnosis)],
            replace_final=replace_final,
            replace_identical=replace_identical,
        )
        return StoredResult(record, is_new, outcome)


def _same_question(stored: Record, attempt: Attempt) -> bool:
    """With no scheduler to ask, a caller may describe the same job differently the next time."""
    asked, answered = attempt.workload, stored.diagnosis.workload
    if answered.scheduler != STATIC:
        return True
    return all(getattr(answered, name) == getattr(asked, name) for name in ("scheduler", "end", "nodes", "state"))


def answer_with(service: Service, attempt: Attempt, pieces: Sequence[EvidenceItem], *, replace: bool) -> StoredResult:
    """With `replace`, what was supplied earlier is dropped."""
    workload = attempt.workload
    if pieces and workload.start is None:
        raise WrongCall(f"job {workload.id} has not started, so no file can be its own")
    kept = service.diagnoses.stored_evidence(key_of(workload))
    supply = supplies.from_upload(pieces, supplies.from_stored(() if replace else kept), running=workload.end is None)
    outcome = service.pipeline.diagnose(attempt, kept, supply=supply)
    copies = list(supplies.to_stored(supply, outcome.diagnosis))
    answer = service.store(outcome)
    replace_supply(service.database, answer.record.attempt_id, copies)
    return answer


def answer_in_full(service: Service, attempt: Attempt, *, refresh: bool = False) -> StoredResult:
    """As `Service.answer`, but a success that a sweep stored without reading its logs gets a new diagnosis."""
    stored = service.settled(attempt, refresh=refresh)
    return service.answer(attempt, refresh=refresh or bool(stored and is_unread(stored.diagnosis)))


def is_unread(diagnosis: Diagnosis) -> bool:
    return NOT_READ in diagnosis.coverage
