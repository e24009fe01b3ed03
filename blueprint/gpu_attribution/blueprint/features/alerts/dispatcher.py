"""Turns stored failures into alerts, and has them sent. Any process of the service can do this."""

import fnmatch
import time

from gpu_attribution.blueprint.core.errors import ConfigError
from gpu_attribution.blueprint.core.records import Record
from gpu_attribution.blueprint.diagnosis.lookup import STATIC
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.features.alerts.incidents import IncidentGrouper, blamed_nodes, is_for_operators
from gpu_attribution.blueprint.schedulers.routing import cursor_name
from gpu_attribution.blueprint.store.alerts import AlertInbox, Deliveries, Incidents
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.outbox import FOR_WEBHOOK
from gpu_attribution.engine import Diagnosis

# A job that ended this recently raises an alert even if no sweep has been running.
_RECENT_SECONDS = 900
# How long after `settle` an alert waits for a sweep to store the final diagnosis.
_FINAL_DIAGNOSIS_SECONDS = 120


class AlertDispatcher:
    def __init__(self, pipeline: Pipeline, database: Database) -> None:
        self._pipeline, self._config, self._database = pipeline, pipeline.config, database
        self._settings, self._causes = pipeline.config.alerts, pipeline.ruleset.causes
        for name, webhook in self._settings.webhooks.items():
            if unknown := [each for each in webhook.causes if not fnmatch.filter(self._causes, each)]:
                raise ConfigError(f"alerts.webhooks.{name}.causes: no cause fits {unknown[0]!r}; see `rules list`")
        self._inbox, self._deliveries = AlertInbox(database), Deliveries(database)
        self._known_since = self._inbox.register_webhooks(self._settings.webhooks) if self._settings.webhooks else {}

    def record_first_sweep(self, scheduler: str) -> None:
        self._inbox.record_first_sweep(cursor_name(self._config, scheduler))

    def outputs_for(self, diagnosis: Diagnosis) -> list[str]:
        """The outbox entries to store with a diagnosis, so that no crash loses its alert."""
        if diagnosis.cause == "none" or not diagnosis.workload.end:
            return []
        end = diagnosis.workload.end.timestamp()
        if time.time() - end > self._settings.max_age.total_seconds():
            return []
        return [
            FOR_WEBHOOK + name
            for name in self._settings.webhooks
            if end >= self._known_since[name] and self._is_wanted(name, diagnosis)
        ]

    def deliver(self) -> None:
        """Groups the waiting failures into incidents, and sends the alerts that are due."""
        for name in self._settings.webhooks:
            # Checking again after the lock is released catches what was added meanwhile.
            while self._waiting(name) or self._is_due(name):
                with self._database.lock(f"webhook-{name}") as held:
                    if not held:
                        break
                    self._group_into_incidents(name)
                    if self._is_due(name):
                        # Imported here because it needs httpx, which most commands can do without.
                        from gpu_attribution.blueprint.features.alerts.webhook import AlertSender

                        AlertSender(self._config, self._database, name, self._causes).run()
                        if self._deliveries.oldest_pending(name):
                            break

    def _is_wanted(self, name: str, diagnosis: Diagnosis) -> bool:
        wants = self._settings.webhooks[name].wants
        return diagnosis.cause != "none" and wants(diagnosis, for_operators=is_for_operators(diagnosis, self._causes))

    def _is_due(self, name: str) -> bool:
        return bool(self._deliveries.oldest_pending(name)) and self._deliveries.backoff(name)[1] <= time.time()

    def _waiting(self, name: str) -> list[tuple[int, Record, bool]]:
        """A provisional diagnosis waits for the logs to settle: an alert cannot be undone."""
        settled_before = time.time() - self._config.settle.total_seconds() - _FINAL_DIAGNOSIS_SECONDS
        return self._inbox.waiting(name, int(settled_before))

    def _group_into_incidents(self, name: str) -> None:
        grouper = IncidentGrouper(self._settings, self._causes, Incidents(self._database, name))
        while batch := self._waiting(name):
            sweeps = self._inbox.first_sweeps()
            first_verdicts = [record for _, record, replaced_final in batch if not replaced_final]
            for record in sorted(first_verdicts, key=_clearest_first):
                if self._is_news(record, sweeps) and self._is_wanted(name, record.diagnosis):
                    grouper.add(record)
            self._inbox.remove(name, [queued for queued, _, _ in batch])

    def _is_news(self, record: Record, first_sweeps: dict[str, int]) -> bool:
        """Whether a failure is recent, or was missed while the sweep was down."""
        job = record.diagnosis.workload
        end = job.end.timestamp() if job.end else 0
        if record.created - end <= _RECENT_SECONDS:
            return True
        cursor = cursor_name(self._config, self._pipeline.scheduler.name_for(job.id or ""))
        return job.scheduler != STATIC and cursor in first_sweeps and end >= first_sweeps[cursor]


def _clearest_first(record: Record) -> tuple[bool, bool]:
    """Failures that name a node come first, to open the incidents that the others join."""
    return not record.diagnosis.responsible_nodes, not blamed_nodes(record.diagnosis)
