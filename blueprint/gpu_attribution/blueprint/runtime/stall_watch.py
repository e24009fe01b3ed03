"""Watches large running jobs, and alerts once for each stall.

The tails of a job's logs show whether it has made progress, at a cost that does not grow with the
logs. They are read in full only if it has not.
"""

import contextlib
import io
import logging
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from heapq import nlargest
from itertools import chain, islice

from gpu_attribution.blueprint.collectors.local.job_files import JobFiles
from gpu_attribution.blueprint.collectors.local.reader import MAX_FILES
from gpu_attribution.blueprint.collectors.registry import build_collectors
from gpu_attribution.blueprint.collectors.runner import collect, serving, with_breakers
from gpu_attribution.blueprint.core import path_templates
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import Attempt, Request, traits_of
from gpu_attribution.blueprint.core.errors import StoreError
from gpu_attribution.blueprint.core.file_access import FileAccess
from gpu_attribution.blueprint.core.periods import DAY, HOUR
from gpu_attribution.blueprint.core.records import Key, key_of
from gpu_attribution.blueprint.core.settings.backends import KueueSettings
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence
from gpu_attribution.blueprint.diagnosis.pipeline import Outcome
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.features.alerts.content import alert_content, alert_id
from gpu_attribution.blueprint.features.alerts.incidents import STALL, as_affected_job
from gpu_attribution.blueprint.runtime.service import Service
from gpu_attribution.blueprint.store.alerts import Incidents, WatchedJobs, WatchState
from gpu_attribution.engine import Observation, Workload
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.text.wording import duration, printable
from gpu_attribution.rules.findings.stalls import STALLED

_MAX_LOGS = 16
_TAIL_BYTES = 256 * 2**10
_MAX_POD_LINES, _MAX_LOKI_LINES = 2000, 20_000

# Jobs that a round has no time for come first in the next.
_MAX_ROUND_SECONDS = 60
_MAX_SECONDS_BETWEEN_READS = 6 * HOUR
_RETENTION_SECONDS = 7 * DAY
log = logging.getLogger(__name__)


class LogTails(JobFiles):
    """Collects only the tails of the job's most recently written logs."""

    def collect(self, request: Request) -> Iterator[Observation]:
        attempt, values = request.attempt, path_templates.placeholder_values(request.attempt)
        access = FileAccess(attempt.uid, [root.resolve() for root in self.settings.roots])
        patterns = (*attempt.logs, *self.settings.job_logs)
        matches = chain.from_iterable(path_templates.expand(each, values, attempt.workload.nodes) for each in patterns)
        modified_at = {}
        for match in islice(matches, MAX_FILES):
            request.seconds_left()  # raises once the time is up
            with contextlib.suppress(OSError, ValueError), access.open(match.path) as file:
                modified_at[match.path] = os.fstat(file.fileno()).st_mtime
        for path in nlargest(_MAX_LOGS, modified_at, key=modified_at.__getitem__):
            with contextlib.suppress(OSError), access.open(path) as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
                yield Observation(source=path, stream=io.BytesIO(file.read(_TAIL_BYTES)), first_line=None)


class LatestStepReader:
    def __init__(self, config: Config, ruleset: Ruleset) -> None:
        self._config, self._ruleset = config, ruleset
        limits = {
            "loki": config.loki and config.loki.model_copy(update={"max_lines": _MAX_LOKI_LINES}),
            "kueue": (config.kueue or KueueSettings()).model_copy(update={"max_lines": _MAX_POD_LINES}),
        }
        offered = build_collectors(config.model_copy(update=limits), ruleset)
        self._collectors = {
            name: each for name, each in with_breakers(offered).items() if "job_logs" in traits_of(each[0]).reads
        }
        self._collectors["job_files"] = LogTails(config.files, ruleset), config.files

    def latest_step(self, attempt: Attempt, since: int) -> str | None:
        """A text that changes whenever the job logs a new step. None if the tails show no step."""
        job, zone = attempt.workload, self._config.zone()
        recent_part = replace(job, start=max(filter(None, (job.start, datetime.fromtimestamp(since, UTC)))))
        # The rank that prints the steps is nearly always the first or the last.
        pods = sorted(attempt.pods, key=lambda pod: pod.rank or 0)
        if len(pods) > _MAX_LOGS:
            pods = pods[: _MAX_LOGS // 2] + pods[-_MAX_LOGS // 2 :]
        collectors = serving(self._collectors, job.scheduler)
        items = collect(collectors, replace(attempt, workload=recent_part, pods=tuple(pods)), zone).items
        if not items:
            return None
        deadline = time.monotonic() + self._config.scan_timeout.total_seconds()
        evidence = EvidenceSet(JobFile(timezone=zone), [item._replace(deadline=deadline) for item in items])
        steps = analyse_evidence(evidence, self._ruleset).timeline.progress
        last = max(steps, key=lambda step: (step.at.time or 0, step.at.line), default=None)
        return last and f"{last.step} at {last.at.time}"


class StallWatch:
    def __init__(self, service: Service, stop: threading.Event) -> None:
        self._service, self._stop = service, stop
        self._settings = service.config.alerts
        self._watched = WatchedJobs(service.database)
        self._step_reader = LatestStepReader(service.config, service.pipeline.ruleset)
        self._collectors = with_breakers(service.pipeline.collectors)

    def check(self) -> None:
        """Checks the jobs that are due, unless another process is doing so."""
        with self._service.database.lock("stalls") as held:
            if not held:
                return
            seen, deadline = self._watched.all(), time.monotonic() + _MAX_ROUND_SECONDS
            due = {key_of(each.workload): each for each in self._due_jobs(seen)}
            for key in sorted(due, key=lambda key: seen[key].looked if key in seen else 0):
                self._watched.save(key, self._check_job(due[key], seen.get(key)))
                if self._stop.is_set() or time.monotonic() > deadline:
                    break
            if any(each.looked < time.time() - _RETENTION_SECONDS for each in seen.values()):
                self._watched.forget(int(time.time() - _RETENTION_SECONDS))

    def _due_jobs(self, seen: dict[Key, WatchState]) -> Iterator[Attempt]:
        checked_before = time.time() - self._settings.stalls.interval.total_seconds()

        def wanted(job: Workload) -> bool:
            last = seen.get(key_of(job))
            is_due = not last or last.looked <= checked_before
            return is_due and bool(job.start and not job.end and self._webhooks_for(job))

        schedulers = self._service.pipeline.scheduler
        for name in schedulers.swept:
            try:
                if running := getattr(schedulers[name], "running", None):
                    yield from (each for each in running(wanted) if wanted(each.workload))
            except Exception as error:  # a site's scheduler may raise anything
                log.warning("%s did not list its running jobs: %s", name, printable(str(error)))

    def _webhooks_for(self, job: Workload) -> list[str]:
        if not self._settings.stalls.is_large(job):
            return []
        return [name for name, each in self._settings.webhooks.items() if each.stalls and each.covers(job)]

    def _check_job(self, attempt: Attempt, last: WatchState | None) -> WatchState:
        now, interval = int(time.time()), int(self._settings.stalls.interval.total_seconds())
        seen = last._replace(looked=now) if last else WatchState(now, None, now, now)
        try:
            step = self._step_reader.latest_step(attempt, (last.looked if last else now) - interval)
            if step is not None and step != seen.step:
                seen = WatchState(now, step, now, now)
                if last:
                    return seen
            if seen.read_due is None or now < seen.read_due:
                return seen
            # The longer a job is silent without stalling, the rarer its full reads become.
            seen = seen._replace(read_due=now + min((now - seen.moved) // 2, _MAX_SECONDS_BETWEEN_READS))
            stalled = self._alert_if_stalled(self._service.pipeline.diagnose(attempt, (), self._collectors))
            # A stalled job is not read again until its tails show a new step. If they never show one, it has to be.
            return seen._replace(read_due=None) if stalled and seen.step else seen
        except StoreError:
            raise
        except Exception as error:  # one job, or a site's rule that it trips, must not hold up the others
            reason = printable(f"{type(error).__name__}: {error}")
            log.warning("job %s was not checked for a stall: %s", attempt.workload.id, reason)
            return seen

    def _alert_if_stalled(self, outcome: Outcome) -> bool:
        """Returns whether the job has stalled."""
        diagnosis, job = outcome.diagnosis, outcome.attempt.workload
        if not diagnosis.stalled_since:
            return False
        # A stall is identified by its last step's line. The time of an undated step changes with each write to the log.
        lines = [line.text for each in diagnosis.findings if each.id == STALLED for line in each.evidence]
        uid = alert_id(*key_of(job), STALL, *lines)
        webhooks = [Incidents(self._service.database, name) for name in self._webhooks_for(job)]
        not_alerted = [each for each in webhooks if not each.has_alert(uid)]
        silence = time.time() - diagnosis.stalled_since.timestamp()
        if not_alerted and silence <= self._settings.max_age.total_seconds():
            record = self._service.save(outcome).record
            title = f"Job {job.id} has made no progress for {duration(silence)}"
            if record.diagnosis.stalled_since:  # otherwise the job has ended, and has a final diagnosis by now
                for each in not_alerted:
                    each.open(alert_content(uid, STALL, title, (), record), [STALL], as_affected_job(record))
        return True
