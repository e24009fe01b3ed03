"""One run of the hook. `plan` changes no job and may be abandoned; `apply` then acts quickly."""

import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from gpu_attribution.blueprint.core.backend import HttpBackend
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import Attempt, BackendError, call_with_retries
from gpu_attribution.blueprint.runtime.requeue.controller import JobControl, with_note, write_comment
from gpu_attribution.blueprint.runtime.requeue.decision import (
    AttemptFailure,
    ControllerJob,
    Decision,
    decide,
    why_ineligible,
)
from gpu_attribution.blueprint.schedulers.slurm.scheduler import Slurm
from gpu_attribution.engine import Diagnosis, Workload
from gpu_attribution.engine.errors import InputError
from gpu_attribution.rules.loading.catalog import load_ruleset_once

_JOURNAL_RETENTION_SECONDS = 90 * 86400
_POLL_SECONDS = 1
_RUNNING_STATES = ("RUNNING", "SUSPENDED", "CONFIGURING")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JournalEntry:
    start: datetime
    failure: AttemptFailure | None
    # None until the decision has been carried out.
    note: str | None = None


_ENTRIES = TypeAdapter(list[JournalEntry])


class Journal:
    """What the hook has done with a job, in a JSON file.

    The store cannot tell that: a requeue rewrites the attempt's state, and diagnoses are replaced.
    """

    def __init__(self, folder: Path, cluster: str, job_id: str) -> None:
        self._path = folder / "jobs" / f"{cluster}-{job_id}.json"

    def read(self, starts: Sequence[datetime]) -> list[JournalEntry]:
        """The entries for these starts. Any others belong to an earlier job with this id."""
        try:
            return [entry for entry in _ENTRIES.validate_json(self._path.read_bytes()) if entry.start in starts]
        except FileNotFoundError:
            return []
        except ValidationError as error:
            raise InputError(f"{self._path} is damaged; delete it to count the job's failures afresh") from error

    def write(self, entries: Sequence[JournalEntry]) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self._path.with_suffix(".new")
        draft.write_bytes(_ENTRIES.dump_json(list(entries)))
        draft.replace(self._path)

    def forget_old_jobs(self) -> None:
        for path in self._path.parent.glob("*.json"):
            with contextlib.suppress(FileNotFoundError):  # another hook was quicker
                if path.stat().st_mtime < time.time() - _JOURNAL_RETENTION_SECONDS:
                    path.unlink()


@dataclass(frozen=True)
class RequeuePlan:
    decision: Decision
    job: ControllerJob
    attempt: Attempt
    # The text for the job's comment and the hook's log.
    note: str
    journal: Journal
    earlier: list[JournalEntry]


class RequeueHook:
    def __init__(self, config: Config, folder: Path, seconds: float) -> None:
        self._config, self._folder = config, folder
        self._slurm = Slurm(config.slurm)
        self._control = JobControl(self._slurm.commands)
        self._deadline = time.monotonic() + seconds
        # Waiting for processes and logs may take half the time; the diagnosis gets the rest.
        self._stop_waiting_at = time.monotonic() + seconds / 2
        # This is named in the message if the deadline passes.
        self.waiting_for = "Slurm's controller"

    def plan(self, job_id: str) -> RequeuePlan | str:
        """Returns the plan, or a sentence that says why there is nothing to decide."""
        job = self._control.read(job_id)
        if job.state in _RUNNING_STATES:
            return "left alone: it is running"
        while job.is_ending and time.monotonic() < self._stop_waiting_at:
            time.sleep(_POLL_SECONDS)
            job = self._control.read(job_id)
        cluster = self._slurm.controller.settings(None).get("ClusterName", "")
        attempt = self._ended_attempt(job, cluster)
        workload = attempt.workload
        if reason := why_ineligible(job, workload, self._config.hook):
            return f"left alone: {reason}"
        if not (workload.start and workload.end):
            return "left alone: it has not run"
        journal = Journal(self._folder, cluster, job_id)
        entries = journal.read(attempt.all_starts)
        if done := next((each.note for each in entries if each.start == workload.start), None):
            return f"handled already: {done}"

        self.waiting_for = "the diagnosis"
        arrival = (workload.end + self._config.hook.log_delay).timestamp()
        time.sleep(max(0, min(arrival - time.time(), self._stop_waiting_at - time.monotonic())))
        diagnosis = diagnose_and_store(self._config, attempt)

        self.waiting_for = "Slurm's controller"
        before, job = job, self._control.read(job_id)
        if job.restarts != before.restarts:
            return "left alone: someone else requeued it meanwhile"
        earlier = [each for each in entries if each.start != workload.start]
        job = self._control.with_eligible_nodes(job, workload.nodes)
        failures = [each.failure for each in earlier if each.failure]
        decision = decide(job, diagnosis, failures, self._config.hook, load_ruleset_once(*self._config.rules).causes)
        # The summary is left out: it quotes the job's log, and other users can read a comment.
        note = f"attempt {workload.attempt} ended with {diagnosis.cause}, {decision.reason}"
        return RequeuePlan(decision, job, attempt, note, journal, earlier)

    def apply(self, plan: RequeuePlan) -> None:
        decision, job, start = plan.decision, plan.job, plan.attempt.workload.start
        if start and (decision.failure or decision.step != "leave"):
            # The journal is written first, so that no requeued failure goes uncounted.
            entry = JournalEntry(start, decision.failure)
            plan.journal.write([*plan.earlier, entry])
            self._control.apply(job, decision)
            plan.journal.write([*plan.earlier, replace(entry, note=plan.note)])
            plan.journal.forget_old_jobs()
        comment = with_note(plan.job.admin_comment, plan.note)
        if comment and self._config.hook.admin_comment:
            try:
                write_comment(self._slurm.commands, job.id, plan.attempt.workload.cluster or "", comment)
            except BackendError as error:
                log.warning("job %s: its AdminComment could not be set: %s", job.id, error)

    def _ended_attempt(self, job: ControllerJob, cluster: str) -> Attempt:
        """Waits for accounting, which learns of an end some seconds after the hook does."""
        self.waiting_for = "Slurm's accounting"
        while True:
            try:
                attempts = self._slurm.attempts(job.id, cluster)
            except BackendError as error:
                self.waiting_for, attempts = f"Slurm's accounting ({error})", ()
            if attempts and _is_recorded(attempts[-1], job):
                return attempts[-1]
            if time.monotonic() > self._deadline:
                raise BackendError(f"gave up waiting for {self.waiting_for}")
            time.sleep(_POLL_SECONDS)


def _is_recorded(last: Attempt, job: ControllerJob) -> bool:
    """After a short run, accounting's last attempt may still be the one before."""
    if job.state == "PENDING":
        return bool(last.workload.end or not last.workload.start)
    is_older = last.submitted and job.submitted and last.submitted < job.submitted
    return bool(last.workload.end) and not (is_older and job.state == "COMPLETING")


def diagnose_and_store(config: Config, attempt: Attempt) -> Diagnosis:
    """Through the service if `hook.server` is set, and otherwise in this process."""
    if server := config.hook.server:
        return call_with_retries(lambda: ask_service(server, attempt.workload), server.retries, server.timeout)
    from gpu_attribution.blueprint.runtime.service import Service

    return Service.of(config).diagnose(attempt).record.diagnosis


def ask_service(server: HttpBackend, workload: Workload) -> Diagnosis:
    """Only the hook's deadline ends the wait for a request that stays pending."""
    from gpu_attribution.blueprint.diagnosis.service_client import ServiceClient  # httpx is slow to import

    client = ServiceClient(server)
    lookup = {"job_id": workload.id, "cluster": workload.cluster, "attempt": workload.attempt}
    return client.parse(Diagnosis, client.diagnose_job(lookup))
