"""Turns stored failures into alerts and has them sent, in whichever process comes by."""

import time
from fnmatch import filter as matching

from gpu_attribution.blueprint.core.errors import ConfigError
from gpu_attribution.blueprint.core.records import Record
from gpu_attribution.blueprint.diagnosis.lookup import STATIC
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.features.alerts.incidents import IncidentGrouper, is_for_operators, suspects_of
from gpu_attribution.blueprint.schedulers.routing import cursor_name
from gpu_attribution.blueprint.store.alerts import AlertInbox, Deliveries, Incidents
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.outbox import FOR_WEBHOOK
from gpu_attribution.engine import Diagnosis

# A job that ended this lately is news even where no sweep has been running.
_JUST_NOW = 900
# After `settle`, for a sweep to make the final diagnosis.
_TIME_FOR_A_FINAL = 120


class AlertDispatcher:
    def __init__(self, pipeline: Pipeline, database: Database) -> None:
        self._pipeline, self._config, self._database = pipeline, pipeline.config, database
        self._settings, self._causes = pipeline.config.alerts, pipeline.ruleset.causes
        for name, webhook in self._settings.webhooks.items():
            if unknown := [each for each in webhook.causes if not matching(self._causes, each)]:
                raise ConfigError(f"alerts.webhooks.{name}.causes: no cause fits {unknown[0]!r}; see `rules list`")
        self._intake, self._deliveries = AlertInbox(database), Deliveries(database)
        self._since = self._intake.register_webhooks(self._settings.webhooks) if self._settings.webhooks else {}

    def record_first_sweep(self, scheduler: str) -> None:
        self._intake.record_first_sweep(cursor_name(self._config, scheduler))

    def outputs_for(self, diagnosis: Diagnosis) -> list[str]:
        """The outbox entries to store with a diagnosis, so that no crash can come between it and its alert."""
        end = diagnosis.workload.end
        if (
            diagnosis.cause == "none"
            or not end
            or time.time() - end.timestamp() > self._settings.max_age.total_seconds()
        ):
            return []
        return [
            FOR_WEBHOOK + name
            for name in self._settings.webhooks
            if end.timestamp() >= self._since[name] and self._is_wanted(name, diagnosis)
        ]

    def deliver(self) -> None:
        for name in self._settings.webhooks:
            # Whoever holds the lock looks again once it has let go, so what is added meanwhile is not left behind.
            while self._waiting(name) or self._is_due(name):
                with self._database.lock(f"webhook-{name}") as held:
                    if not held:
                        break
                    self._triage(name)
                    if self._is_due(name):
                        from gpu_attribution.blueprint.features.alerts.delivery import AlertSender

                        AlertSender(self._config, self._database, name, self._causes).run()
                        if self._deliveries.oldest_pending(name):
                            break

    def _is_wanted(self, name: str, diagnosis: Diagnosis) -> bool:
        wants = self._settings.webhooks[name].wants
        return diagnosis.cause != "none" and wants(diagnosis, for_operators=is_for_operators(diagnosis, self._causes))

    def _is_due(self, name: str) -> bool:
        return bool(self._deliveries.oldest_pending(name)) and self._deliveries.backoff(name)[1] <= time.time()

    def _waiting(self, name: str) -> list[tuple[int, Record, bool]]:
        """A verdict may still change while the job's logs settle, and an alert cannot be taken back."""
        return self._intake.waiting(name, int(time.time() - self._config.settle.total_seconds() - _TIME_FOR_A_FINAL))

    def _triage(self, name: str) -> None:
        triage = IncidentGrouper(self._settings, self._causes, Incidents(self._database, name))
        while batch := self._waiting(name):
            sweeps = self._intake.first_sweeps()
            news = [record for _, record, again in batch if not again and self._is_news(record, sweeps)]
            for record in sorted(news, key=_clearest_first):
                if self._is_wanted(name, record.diagnosis):
                    triage.take(record)
            self._intake.remove(name, [queued for queued, _, _ in batch])

    def _is_news(self, record: Record, first_sweeps: dict[str, int]) -> bool:
        """A sweep that was down is catching up on what ended after its first run; all else that is old is backfill."""
        job = record.diagnosis.workload
        end = job.end.timestamp() if job.end else 0
        cursor = cursor_name(self._config, self._pipeline.scheduler.name_for(job.id or ""))
        return record.created - end <= _JUST_NOW or (
            job.scheduler != STATIC and end >= first_sweeps.get(cursor, end + 1)
        )


def _clearest_first(record: Record) -> tuple[bool, bool]:
    return not record.diagnosis.responsible_nodes, not suspects_of(record.diagnosis)
