"""How far each alert has come on its way to its receiver."""

import time
from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import Select, delete, exists, func, select, update

from gpu_attribution.blueprint.store import tables
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.tables import alert_jobs, alerts, webhooks

PENDING, SENT, REJECTED, EXPIRED, OVERRULED = STATES = ("pending", "sent", "rejected", "expired", "overruled")
_SENT_COUNT, _FAILURE_COUNT = "alerts_sent", "alert_failures"


class Alert(NamedTuple):
    id: int
    webhook: str
    uid: str
    created: int
    content: dict[str, Any]
    state: str
    queued: int
    tried: int | None
    tries: int
    error: str | None


class Standing(NamedTuple):
    """Of one webhook."""

    states: dict[str, int]
    # Since when its oldest pending alert has waited.
    waiting_since: int | None
    sent: int
    failures: int


class Deliveries:
    def __init__(self, database: Database) -> None:
        self._database = database

    def first(self, webhook: str) -> Alert | None:
        return next(iter(self._read(_pending(webhook).order_by(alerts.c.id).limit(1))), None)

    def least_tried(self, behind: Alert) -> Alert | None:
        query = _pending(behind.webhook).where(alerts.c.id > behind.id).order_by(alerts.c.tries, alerts.c.id)
        return next(iter(self._read(query.limit(1))), None)

    def recent(self, most: int, webhook: str | None = None, state: str | None = None) -> list[Alert]:
        """The latest first."""
        wanted = {name: value for name, value in {"webhook": webhook, "state": state}.items() if value}
        return self._read(select(alerts).filter_by(**wanted).order_by(alerts.c.id.desc()).limit(most))

    def jobs(self, alert: Alert) -> list[tuple[str, int]]:
        """Each job's id and a diagnosis of it, in the order in which they were hit. A requeued job counts once."""
        query = select(alert_jobs.c.job_id, func.min(alert_jobs.c.diagnosis_id)).filter_by(alert_id=alert.id)
        query = query.group_by(alert_jobs.c.job_id).order_by(func.min(alert_jobs.c.onset), alert_jobs.c.job_id)
        with self._database.reading() as connection:
            return [(job, diagnosis) for job, diagnosis in connection.execute(query)]

    def tried(self, alert: Alert, state: str, error: str | None) -> None:
        values = {"state": state, "error": error, "tried": int(time.time()), "tries": alerts.c.tries + 1}
        count = {"name": _SENT_COUNT if state == SENT else _FAILURE_COUNT, "label": alert.webhook, "value": 1}
        with self._database.writing() as connection:
            connection.execute(update(alerts).filter_by(id=alert.id).values(values))
            connection.execute(self._database.add_to(tables.counters), count)

    def overrule(self, alert: Alert) -> None:
        with self._database.writing() as connection:
            connection.execute(update(alerts).filter_by(id=alert.id).values(state=OVERRULED, error=None))

    def expire(self, webhook: str, queued_before: int) -> int:
        old = update(alerts).filter_by(webhook=webhook, state=PENDING).where(alerts.c.queued < queued_before)
        with self._database.writing() as connection:
            return connection.execute(old.values(state=EXPIRED)).rowcount

    def rest(self, webhook: str) -> tuple[int, int]:
        """Its failures in a row, and when it may be called again."""
        with self._database.reading() as connection:
            row = connection.execute(select(webhooks.c.failures, webhooks.c.due).filter_by(name=webhook)).first()
        return (row.failures, row.due) if row else (0, 0)

    def set_rest(self, webhook: str, failures: int, due: int) -> None:
        with self._database.writing() as connection:
            connection.execute(update(webhooks).filter_by(name=webhook).values(failures=failures, due=due))

    def requeue(self, webhook: str, uids: Collection[str]) -> int:
        """Those with these ids that were given up."""
        lost = update(alerts).filter_by(webhook=webhook).where(alerts.c.state.in_((REJECTED, EXPIRED)))
        again = lost.where(alerts.c.uid.in_(uids)).values(state=PENDING, tries=0, queued=int(time.time()))
        with self._database.writing() as connection:
            return connection.execute(again).rowcount

    def standing(self, webhook: str) -> Standing:
        by_state = select(alerts.c.state, func.count(), func.min(alerts.c.queued)).filter_by(webhook=webhook)
        counted = select(tables.counters.c.name, tables.counters.c.value).filter_by(label=webhook)
        with self._database.reading() as connection:
            rows = connection.execute(by_state.group_by(alerts.c.state)).all()
            counts = {name: int(value) for name, value in connection.execute(counted)}
        return Standing(
            dict.fromkeys(STATES, 0) | {state: count for state, count, _ in rows},
            next((since for state, _, since in rows if state == PENDING), None),
            counts.get(_SENT_COUNT, 0),
            counts.get(_FAILURE_COUNT, 0),
        )

    def prune(self, before: int, webhooks_in_use: Collection[str], *, dry_run: bool) -> int:
        """Not one that is yet to be sent, nor one whose incident has hit a job since."""
        old = (
            alerts.c.created < before,
            (alerts.c.state != PENDING) | alerts.c.webhook.not_in(webhooks_in_use),
            ~exists().where(alert_jobs.c.alert_id == alerts.c.id, alert_jobs.c.onset >= before),
        )
        if dry_run:
            with self._database.reading() as connection:
                return connection.scalar(select(func.count()).select_from(alerts).where(*old)) or 0
        with self._database.writing() as connection:
            return connection.execute(delete(alerts).where(*old)).rowcount

    def _read(self, query: Select[Any]) -> list[Alert]:
        with self._database.reading() as connection:
            return list(map(Alert._make, connection.execute(query)))


def _pending(webhook: str) -> Select[Any]:
    return select(alerts).filter_by(webhook=webhook, state=PENDING)
