"""From a job's id to its diagnosis: scope, collect, and run the engine."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING

from gpu_attribution.blueprint.collectors.local.job_files import mark_shared_logs
from gpu_attribution.blueprint.collectors.local.reader import DENIED
from gpu_attribution.blueprint.collectors.registry import build_collectors
from gpu_attribution.blueprint.collectors.runner import (
    Collected,
    Collectors,
    collect,
    collect_second_look,
    filter_stored,
    serving,
)
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import PARTIAL_ANSWER, Attempt, BackendError
from gpu_attribution.blueprint.core.errors import StoreError, UnknownJob
from gpu_attribution.blueprint.core.path_templates import escape_template
from gpu_attribution.blueprint.core.settings.backends import KUEUE
from gpu_attribution.blueprint.diagnosis import second_look
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence
from gpu_attribution.blueprint.diagnosis.lookup import STATIC, Lookup
from gpu_attribution.blueprint.evidence import stored_evidence, supplies
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem, EvidenceSet
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.evidence.stored_evidence import StoredEvidence
from gpu_attribution.blueprint.evidence.supplies import Supply
from gpu_attribution.blueprint.fleet.topology.evidence import topology_evidence
from gpu_attribution.blueprint.schedulers.routing import Schedulers
from gpu_attribution.engine import Coverage, Diagnosis, Timeline
from gpu_attribution.engine.conclude.coverage import late_nodes
from gpu_attribution.engine.text.clock import fixed_zone, offset_at, parse_zone
from gpu_attribution.engine.text.wording import listed, shorten
from gpu_attribution.rules.loading.catalog import load_ruleset
from gpu_attribution.rules.parsers.job_states import terminal_state

if TYPE_CHECKING:
    from gpu_attribution.blueprint.diagnosis.remote import RemoteEngine
    from gpu_attribution.blueprint.fleet.suspects.history_lookup import HistoryLookup
    from gpu_attribution.blueprint.store.database import Database

NOT_READ = Coverage(collector="job_files", status="empty", error="skipped: the job succeeded")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    attempt: Attempt
    diagnosis: Diagnosis
    evidence: EvidenceSet
    # Why it may still change; None if it is final.
    provisional: str | None = None
    # None if the engine ran elsewhere.
    timeline: Timeline | None = None
    # How long it took; None if nothing was collected.
    seconds: float | None = None
    # The dossier with the files that were supplied, if the verdict rests on them.
    evidence_with_supplied: EvidenceSet | None = None


class Pipeline:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.ruleset = load_ruleset(config.rules)
        self.scheduler = Schedulers(config)
        self.collectors: Collectors = build_collectors(config, self.ruleset)
        self._zone = config.zone()
        self._recall: HistoryLookup | None = None
        self._database: Database | None = None

    def use_store(self, database: "Database") -> None:
        """From now on, jobs are held against what this store knows of their GPUs and nodes."""
        from gpu_attribution.blueprint.fleet.suspects.history_lookup import HistoryLookup

        self._recall, self._database = HistoryLookup(database, self.config, self.ruleset), database

    @cached_property
    def remote(self) -> "RemoteEngine | None":
        if not self.config.engine:
            return None
        from gpu_attribution.blueprint.diagnosis.remote import RemoteEngine

        return RemoteEngine(self.config.engine)

    def find(self, lookup: Lookup) -> Attempt:
        if static := lookup.static_attempt(self._zone):
            return static
        attempts = self.scheduler.attempts(lookup.job_id, lookup.cluster)
        if not attempts:
            place = f" on {lookup.cluster}" if lookup.cluster else ""
            raise UnknownJob(f"the scheduler knows no job {shorten(lookup.job_id, 80)}{place}, or hides it from us")
        if lookup.attempt and lookup.attempt > len(attempts):
            states = listed([f"{number} ({each.workload.state})" for number, each in enumerate(attempts, 1)], 20)
            raise UnknownJob(f"job {lookup.job_id} has no attempt {lookup.attempt}, but: {states}")
        return attempts[(lookup.attempt or 0) - 1]

    def diagnose(
        self,
        attempt: Attempt,
        kept: Sequence[StoredEvidence] = (),
        collectors: Collectors | None = None,
        supply: Supply | None = None,
    ) -> Outcome:
        began = datetime.now(UTC)
        # The copy of a running job's log would make the job look stalled.
        supply = supply or supplies.from_stored(kept if attempt.workload.end else ())
        kept = [each for each in kept if not supplies.is_supplied(each.header.source)]
        # Slurm may have forgotten a path that an earlier diagnosis knew.
        known = [escape_template(each.header.source) for each in kept if each.header.collector == "job_files"]
        widened = replace(attempt, logs=tuple(dict.fromkeys((*attempt.logs, *known))))
        collected = collect(serving(collectors or self.collectors, attempt.workload.scheduler), widened, self._zone)
        racks = topology_evidence(self.config, attempt, lambda: self._suspects(attempt))
        # Files last, as only their size is in the hands of the job's owner alone.
        pieces = sorted(collected.items, key=lambda piece: piece.header.collector == "job_files")
        pieces = self._with_shared_marked(pieces, attempt)
        outcome = self._run(attempt, self._dossier(attempt, [*self._timed(pieces), *racks], collected.coverage))
        outcome = self._with_second_look(self._with_other_users_jobs(outcome))
        kept = filter_stored(self.collectors, kept, outcome.evidence, attempt)
        if fuller := stored_evidence.restore(outcome.evidence, outcome.diagnosis, kept):
            outcome = self._run(attempt, fuller)
        outcome = self._with_supply(self._with_history(outcome), supply)
        seconds = (datetime.now(UTC) - began).total_seconds()
        return replace(outcome, provisional=self._why_provisional(outcome, attempt.as_of or began), seconds=seconds)

    def diagnose_success(self, attempt: Attempt) -> Outcome | None:
        """From the scheduler's record alone, if that shows the attempt succeeded."""
        if terminal_state(attempt.workload.state) != "pass" or self._has_supply(attempt):
            return None
        dossier = self._dossier(replace(attempt, coverage=()), topology_evidence(self.config, attempt), (NOT_READ,))
        diagnosis = analyse_evidence(dossier, self.ruleset).diagnosis
        return Outcome(attempt, diagnosis, dossier) if diagnosis.cause == "none" else None

    def _timed(self, pieces: Sequence[EvidenceItem]) -> list[EvidenceItem]:
        deadline = time.monotonic() + self.config.scan_timeout.total_seconds()
        return [piece._replace(deadline=deadline) for piece in pieces]

    def _timed_anew(self, pieces: Sequence[EvidenceItem]) -> list[EvidenceItem]:
        return [piece if piece.deadline is None else self._timed([piece])[0] for piece in pieces]

    def _with_shared_marked(
        self, pieces: Sequence[EvidenceItem], attempt: Attempt, *, by_anyone: bool = False
    ) -> list[EvidenceItem]:
        if attempt.workload.scheduler in (STATIC, KUEUE):
            return list(pieces)
        scheduler = self.scheduler[self.scheduler.name_for(attempt.workload.id or "")]
        return mark_shared_logs(pieces, attempt, scheduler, self.config.files.job_logs, by_anyone=by_anyone)

    def _with_other_users_jobs(self, outcome: Outcome) -> Outcome:
        """Listing every user's jobs is slow, so it is done only before a job's log alone blames a node."""
        dossier, diagnosis = outcome.evidence, outcome.diagnosis
        job_logs = {piece.header.source for piece in dossier.items if piece.header.collector == "job_files"}
        quoted = {each.source for root in diagnosis.symptoms if root.role == "root" for each in root.evidence}
        drains = any(action.kind == "drain_node" for action in diagnosis.actions)
        if not ((drains or diagnosis.responsible_nodes) and quoted <= job_logs):
            return outcome
        pieces = self._with_shared_marked(dossier.items, outcome.attempt, by_anyone=True)
        if pieces == list(dossier.items):
            return outcome
        return self._run(outcome.attempt, replace(dossier, items=self._timed_anew(pieces)))

    def _with_second_look(self, outcome: Outcome) -> Outcome:
        """Searching all of the nodes' logs is too slow for every job, and few verdicts could change by it."""
        dossier, diagnosis = outcome.evidence, outcome.diagnosis
        node_logs = {piece.header.source for piece in dossier.items if piece.header.collector == "node_files"}
        if not (question := second_look.find_question(diagnosis, outcome.timeline, self.ruleset, node_logs)):
            return outcome
        first = Collected(list(dossier.items), list(dossier.coverage))
        fuller = collect_second_look(self.collectors, outcome.attempt, self._zone, question, first)
        coverage = [second_look.mark_missing_logs(each, diagnosis, question) for each in fuller.coverage]
        if (fuller.items, coverage) == (first.items, first.coverage):
            return outcome
        pieces = [self._timed([each])[0] if each.header.kind == "log" else each for each in fuller.items]
        return self._run(outcome.attempt, replace(dossier, items=self._timed_anew(pieces), coverage=coverage))

    def _suspects(self, attempt: Attempt) -> frozenset[str]:
        try:
            return self._recall.suspects(attempt.workload.cluster) if self._recall else frozenset()
        except StoreError as error:
            log.warning("spares are named without regard to suspects: %s", error)
            return frozenset()

    def _with_history(self, outcome: Outcome) -> Outcome:
        """Only a first reading tells which GPUs matter, and by which UUIDs. Few jobs have a history to read again."""
        try:
            history = self._recall and self.config.history.cite and self._recall.piece_for(outcome.diagnosis)
        except StoreError as error:
            log.warning("the history of the job's nodes is left out: %s", error)
            return outcome
        if not history:
            return outcome
        pieces = self._timed_anew(outcome.evidence.items)
        return self._run(outcome.attempt, replace(outcome.evidence, items=[*pieces, history]))

    def _has_supply(self, attempt: Attempt) -> bool:
        if self._database is None:
            return False
        from gpu_attribution.blueprint.store.diagnoses import has_supply

        return has_supply(self._database, attempt.workload)

    def _with_supply(self, own: Outcome, supply: Supply) -> Outcome:
        read = {supplies.PREFIX + piece.header.source for piece in own.evidence.items}
        if not (added := [piece for piece in supply.items if piece.header.source not in read]):
            return own
        from gpu_attribution.blueprint.diagnosis.upload_trust import UNCONFIRMED, limit_trust

        pieces = self._timed_anew(own.evidence.items)
        dossier = EvidenceSet(
            own.evidence.job, [*pieces, *self._timed(added)], [*own.evidence.coverage, supply.coverage]
        )
        joined = self._run(own.attempt, dossier)
        diagnosis = limit_trust(joined.diagnosis, own.diagnosis, self.ruleset.causes)
        coverage = tuple(each for each in diagnosis.coverage if not (each.error or "").startswith(DENIED))
        outcome = replace(own, diagnosis=replace(diagnosis, coverage=coverage))
        if any(finding.id == UNCONFIRMED for finding in diagnosis.findings):
            return outcome
        return replace(outcome, timeline=joined.timeline, evidence_with_supplied=dossier)

    def _dossier(self, attempt: Attempt, pieces: Sequence[EvidenceItem], coverage: Sequence[Coverage]) -> EvidenceSet:
        described = {name: value for name, value in vars(attempt.workload).items() if name in JobFile.model_fields}
        records = [
            EvidenceItem.of_text(Header(source=name, kind="fact", timezone="UTC"), text)
            for name, text in attempt.records.items()
        ]
        as_of = None if attempt.workload.end else datetime.now(UTC).replace(microsecond=0)
        zone, most_drains = self.config.timezone, self.config.advice.max_drain_nodes
        if not zone:
            # This host's zone is only a guess at the logs'. As the offset of the job's times, evidence can overrule it.
            described |= {name: self._in_own_offset(time) for name in ("start", "end") if (time := described[name])}
        job = JobFile(**described, timezone=zone, as_of=as_of, max_drain_nodes=most_drains)
        return EvidenceSet(job, [*records, *pieces], [*attempt.coverage, *coverage])

    def _in_own_offset(self, time: datetime) -> datetime:
        return time.astimezone(fixed_zone(offset_at(parse_zone(self._zone), time.timestamp())))

    def _run(self, attempt: Attempt, dossier: EvidenceSet) -> Outcome:
        try:
            if self.remote:
                return Outcome(attempt, self.remote.diagnose(dossier), dossier)
        except BackendError as error:
            fallback = Coverage(collector="engine", status="error", error=f"diagnosed here instead: {error}")
            dossier = replace(dossier, coverage=(*dossier.coverage, fallback))
        analysis = analyse_evidence(dossier, self.ruleset)
        return Outcome(attempt, analysis.diagnosis, dossier, timeline=analysis.timeline)

    def _why_provisional(self, outcome: Outcome, began: datetime) -> str | None:
        workload = outcome.attempt.workload
        if workload.end is None or terminal_state(workload.state) == "running":
            return "the job has not ended"
        if failed := {each.collector for each in outcome.diagnosis.coverage if _may_be_mended(each)}:
            return f"{listed(sorted(failed), 8)} failed"
        if workload.start and began < workload.end + self.config.settle:
            return "its logs may still grow"
        if began < workload.end + self.config.late_logs and self._expects_node_logs(outcome.diagnosis):
            question = second_look.find_question(outcome.diagnosis, outcome.timeline, self.ruleset)
            if question and question.quiet:
                return f"the kernel log of {listed(question.quiet)} does not reach the failure, and may be late"
        return None

    def _expects_node_logs(self, diagnosis: Diagnosis) -> bool:
        loki = self.config.loki
        if self.config.files.node_logs or (loki and any(stream.kind == "node" for stream in loki.streams)):
            return True
        return bool(late_nodes(diagnosis.coverage))  # from a site's own collector


def _may_be_mended(entry: Coverage) -> bool:
    """Whether a later try may read what this one could not. It would not get past a limit, or get a supplied file."""
    if supplies.is_supplied(entry.source or ""):
        return False
    # A file that broke off while it was read has an entry of its own, under "files".
    cut_short = entry.collector == "files" or PARTIAL_ANSWER in (entry.error or "")
    return entry.status == "error" or (entry.status == "partial" and cut_short)
