"""Watches large running jobs, and alerts once for each stall.

The tails of a job's logs show whether it has made progress. The logs are read in full only if it has not.
"""

import logging
import threading
import time
from collections.abc import Iterator

from gpu_attribution.blueprint.collectors.runner import with_breakers
from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.core.durations import DAY, HOUR
from gpu_attribution.blueprint.core.errors import StoreError
from gpu_attribution.blueprint.core.records import Key, key_of
from gpu_attribution.blueprint.diagnosis.pipeline import Outcome
from gpu_attribution.blueprint.features.alerts.content import alert_content, alert_id
from gpu_attribution.blueprint.features.alerts.incidents import STALL, as_affected_job
from gpu_attribution.blueprint.features.alerts.latest_step import LatestStepReader
from gpu_attribution.blueprint.runtime.service import Service
from gpu_attribution.blueprint.store.alerts import Incidents, WatchedJobs, WatchState
from gpu_attribution.engine import Workload
from gpu_attribution.engine.text.wording import duration, printable
from gpu_attribution.rules.findings.stalls import STALLED

# Jobs that a round has no time for come first in the next.
_MAX_ROUND_SECONDS = 60
_MAX_SECONDS_BETWEEN_READS = 6 * HOUR
_RETENTION_SECONDS = 7 * DAY

log = logging.getLogger(__name__)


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
        """Checks one job, and returns its new state."""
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
            # The longer a job has been silent without stalling, the less often its logs are read in full.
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
