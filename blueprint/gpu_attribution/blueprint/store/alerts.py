"""Stores alerts: waiting failures, incidents, deliveries, and the jobs watched for stalls."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, and_, delete, exists, func, or_, select, update

from gpu_attribution.blueprint.core.records import Key, Record
from gpu_attribution.blueprint.store import tables
from gpu_attribution.blueprint.store.attempt_rows import select_records
from gpu_attribution.blueprint.store.database import MAX_PARAMETERS, Database, Repository, batched
from gpu_attribution.blueprint.store.history import repairs
from gpu_attribution.blueprint.store.outbox import FOR_WEBHOOK
from gpu_attribution.blueprint.store.reliability.node_events import NodeEventStore
from gpu_attribution.blueprint.store.tables import alert_jobs, alerts, attempts, diagnoses, outbox, webhooks

PENDING, SENT, REJECTED, EXPIRED, OVERRULED = STATES = ("pending", "sent", "rejected", "expired", "overruled")
# An alert's subject is one of these prefixes, followed by the name of a node or a cause.
NODE, CAUSE = "node ", "cause "

_SENT_COUNT, _FAILURE_COUNT = "alerts_sent", "alert_failures"
_MAX_NEAR_JOBS = 20
_BATCH_SIZE = 500
# A node that goes from drained to down ends one outage and begins the next. So short a gap is no return to service.
_MAX_OUTAGE_GAP_SECONDS = 1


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


class WebhookStatus(NamedTuple):
    """One webhook's alerts, counted by state, and its totals of sent alerts and failed tries."""

    states: dict[str, int]
    # Since when its oldest pending alert has waited.
    waiting_since: int | None
    sent: int
    failures: int


class Deliveries(Repository):
    """Tracks the delivery of each alert to its webhook."""

    def oldest_pending(self, webhook: str) -> Alert | None:
        return next(iter(self._read(_pending(webhook).order_by(alerts.c.id).limit(1))), None)

    def least_tried(self, behind: Alert) -> Alert | None:
        """The pending alert after this one that has been tried least."""
        query = _pending(behind.webhook).where(alerts.c.id > behind.id).order_by(alerts.c.tries, alerts.c.id)
        return next(iter(self._read(query.limit(1))), None)

    def recent(self, limit: int, webhook: str | None = None, state: str | None = None) -> list[Alert]:
        """The latest first."""
        wanted = {name: value for name, value in {"webhook": webhook, "state": state}.items() if value}
        return self._read(select(alerts).filter_by(**wanted).order_by(alerts.c.id.desc()).limit(limit))

    def jobs(self, alert: Alert) -> list[tuple[str, int]]:
        """The id and a diagnosis of each job, in order of failure. A requeued job counts once."""
        query = select(alert_jobs.c.job_id, func.min(alert_jobs.c.diagnosis_id)).filter_by(alert_id=alert.id)
        query = query.group_by(alert_jobs.c.job_id).order_by(func.min(alert_jobs.c.onset), alert_jobs.c.job_id)
        return [(job, diagnosis) for job, diagnosis in self._database.rows(query)]

    def record_try(self, alert: Alert, state: str, error: str | None) -> None:
        values = {"state": state, "error": error, "tried": int(time.time()), "tries": alerts.c.tries + 1}
        count = {"name": _SENT_COUNT if state == SENT else _FAILURE_COUNT, "label": alert.webhook, "value": 1}
        with self._database.writing() as connection:
            connection.execute(update(alerts).filter_by(id=alert.id).values(values))
            connection.execute(self._database.add_to(tables.counters), count)

    def mark_overruled(self, alert: Alert) -> None:
        self._database.execute(update(alerts).filter_by(id=alert.id).values(state=OVERRULED, error=None))

    def expire(self, webhook: str, queued_before: int) -> int:
        old = update(alerts).filter_by(webhook=webhook, state=PENDING).where(alerts.c.queued < queued_before)
        return self._database.execute(old.values(state=EXPIRED))

    def backoff(self, webhook: str) -> tuple[int, int]:
        """How often in a row the webhook has failed, and when it may be called again."""
        row = self._database.first(select(webhooks.c.failures, webhooks.c.due).filter_by(name=webhook))
        return (row.failures, row.due) if row else (0, 0)

    def set_backoff(self, webhook: str, failures: int, due: int) -> None:
        self._database.execute(update(webhooks).filter_by(name=webhook).values(failures=failures, due=due))

    def requeue(self, webhook: str, uids: Collection[str]) -> int:
        """Makes these rejected or expired alerts pending again. Returns how many."""
        lost = update(alerts).filter_by(webhook=webhook).where(alerts.c.state.in_((REJECTED, EXPIRED)))
        again = lost.where(alerts.c.uid.in_(uids)).values(state=PENDING, tries=0, queued=int(time.time()))
        return self._database.execute(again)

    def status(self, webhook: str) -> WebhookStatus:
        by_state = select(alerts.c.state, func.count(), func.min(alerts.c.queued)).filter_by(webhook=webhook)
        counted = select(tables.counters.c.name, tables.counters.c.value).filter_by(label=webhook)
        rows = self._database.rows(by_state.group_by(alerts.c.state))
        counts = {name: int(value) for name, value in self._database.rows(counted)}
        states = dict.fromkeys(STATES, 0) | {state: count for state, count, _ in rows}
        waiting_since = next((since for state, _, since in rows if state == PENDING), None)
        return WebhookStatus(states, waiting_since, counts.get(_SENT_COUNT, 0), counts.get(_FAILURE_COUNT, 0))

    def prune(self, before: int, webhooks_in_use: Collection[str], *, dry_run: bool) -> int:
        """Deletes old alerts, unless they are unsent or their incident has hit a job since."""
        old = (
            alerts.c.created < before,
            (alerts.c.state != PENDING) | alerts.c.webhook.not_in(webhooks_in_use),
            ~exists().where(alert_jobs.c.alert_id == alerts.c.id, alert_jobs.c.onset >= before),
        )
        if dry_run:
            return self._database.scalar(select(func.count()).select_from(alerts).where(*old)) or 0
        return self._database.execute(delete(alerts).where(*old))

    def _read(self, query: Select[Any]) -> list[Alert]:
        return list(map(Alert._make, self._database.rows(query)))


def _pending(webhook: str) -> Select[Any]:
    return select(alerts).filter_by(webhook=webhook, state=PENDING)


_subject = alert_jobs.c.subject
_nodes = tables.attempt_nodes.c
_IS_BLAMED = (_nodes.attempt_id == attempts.c.id, _nodes.role == tables.RESPONSIBLE, _subject == NODE + _nodes.node)
_STILL_BLAMED = exists().where(*_IS_BLAMED).correlate(attempts, alert_jobs)
# Whether a correction has cleared the subject. A false alarm must not silence a later true one.
_IS_OVERRULED = exists().where(
    *(attempts.c[name] == alert_jobs.c[name] for name in Key._fields),
    attempts.c.correction == "corrected",
    or_(
        and_(_subject.startswith(NODE), ~_STILL_BLAMED),
        and_(_subject.startswith(CAUSE), _subject != CAUSE + attempts.c.cause),
    ),
)


class AffectedJob(NamedTuple):
    """An attempt in an incident. It ran well until `well_until`, and failed at `onset`."""

    cluster: str
    job_id: str
    started: int
    diagnosis_id: int
    onset: int
    well_until: int

    @property
    def key(self) -> Key:
        return Key(self.cluster, self.job_id, self.started)


class AlertedJob(NamedTuple):
    """An attempt that an alert already covers."""

    alert_id: int
    subject: str
    job: AffectedJob


class Incidents:
    """The incidents of one webhook. Each is an alert, with the attempts that it covers."""

    def __init__(self, database: Database, webhook: str) -> None:
        self._database, self._webhook = database, webhook

    def for_attempt(self, key: Key) -> dict[str, int]:
        """The alerts that already cover an attempt, by subject."""
        is_attempt = (alert_jobs.c[name] == value for name, value in key._asdict().items())
        return {row.subject: row.alert_id for row in self._database.rows(self._jobs().where(*is_attempt))}

    def near(self, job: AffectedJob, subjects: Sequence[str], seconds: int) -> list[AlertedJob]:
        """The jobs with these subjects that failed within `seconds` of this, nearest first."""
        distance = func.abs(alert_jobs.c.onset - job.onset)
        is_close = alert_jobs.c.onset.between(job.onset - seconds, job.onset + seconds)
        query = self._jobs().where(alert_jobs.c.cluster == job.cluster, is_close, ~_IS_OVERRULED)
        query = query.order_by(distance, alerts.c.id).limit(_MAX_NEAR_JOBS)
        rows: list[Any] = []
        for batch in batched(subjects, MAX_PARAMETERS):
            rows += self._database.rows(query.where(_subject.in_(batch)))
        return [AlertedJob(alert_id, subject, AffectedJob(*rest)) for alert_id, subject, *rest in rows]

    def recovery_times(self, cluster: str, node: str, since: int) -> list[int]:
        """When the node was repaired, or came back into service."""
        with self._database.reading() as connection:
            node_repairs = repairs.list_repairs(connection, since, name=node)
        repaired = [each.time for each in node_repairs if each.cluster == cluster]
        outages = NodeEventStore(self._database).since(since, cluster, [node])

        def stayed_out(moment: int) -> bool:
            return any(
                each.started <= moment + _MAX_OUTAGE_GAP_SECONDS and (each.ended or 2**62) > moment for each in outages
            )

        return repaired + [each.ended for each in outages if each.ended and not stayed_out(each.ended)]

    def has_alert(self, uid: str) -> bool:
        return bool(self._database.scalar(select(alerts.c.id).filter_by(webhook=self._webhook, uid=uid)))

    def open(self, content: Mapping[str, Any], subjects: Collection[str], job: AffectedJob) -> None:
        """Opens an incident by queueing its alert, unless there is an alert with that id."""
        now = int(time.time())
        values = {"webhook": self._webhook, "uid": content["id"], "content": content, "state": PENDING, "tries": 0}
        new = self._database.insert(alerts).values(**values, created=now, queued=now)
        with self._database.writing() as connection:
            if alert_id := connection.scalar(new.on_conflict_do_nothing().returning(alerts.c.id)):
                self._add(connection, dict.fromkeys(subjects, alert_id), job)

    def join(self, alert_ids: Mapping[str, int], job: AffectedJob) -> None:
        """Adds a job to open incidents. `alert_ids` gives the alert for each subject."""
        if alert_ids:
            with self._database.writing() as connection:
                self._add(connection, alert_ids, job)

    def _add(self, connection: Connection, alert_ids: Mapping[str, int], job: AffectedJob) -> None:
        rows = [{"alert_id": each, "subject": subject, **job._asdict()} for subject, each in alert_ids.items()]
        connection.execute(self._database.insert(alert_jobs).on_conflict_do_nothing(), rows)

    def _jobs(self) -> Select[Any]:
        columns = alert_jobs.c["alert_id", "subject", *AffectedJob._fields]
        return select(*columns).join(alerts).where(alerts.c.webhook == self._webhook)


class AlertInbox(Repository):
    """The failures yet to be grouped into incidents, and the times before which none alerts."""

    def register_webhooks(self, names: Collection[str]) -> dict[str, int]:
        """Returns since when each webhook has been known. For a new one, that is now."""
        query = select(webhooks.c.name, webhooks.c.since)
        known = {row.name: row.since for row in self._database.rows(query)}
        if new := [{"name": name, "since": int(time.time())} for name in sorted(names) if name not in known]:
            self._database.execute(self._database.insert(webhooks).on_conflict_do_nothing(), new)
            known = {row.name: row.since for row in self._database.rows(query)}
        return known

    def record_first_sweep(self, cursor: str) -> None:
        if cursor not in self.first_sweeps():
            first = self._database.insert(tables.first_sweeps).values(name=cursor, time=int(time.time()))
            self._database.execute(first.on_conflict_do_nothing())

    def first_sweeps(self) -> dict[str, int]:
        return {row.name: row.time for row in self._database.rows(select(tables.first_sweeps))}

    def waiting(self, webhook: str, settled_before: int) -> list[tuple[int, Record, bool]]:
        """The oldest failures that are final, or that ended before `settled_before`.

        Each is the id of the queued diagnosis, its attempt's current diagnosis, and whether it replaced a final one.
        """
        queued, earlier = diagnoses.alias(), diagnoses.alias()
        replaced_final = exists().where(
            earlier.c.attempt_id == queued.c.attempt_id, earlier.c.id < queued.c.id, earlier.c.provisional.is_(None)
        )
        query = (
            select_records()
            .add_columns(queued.c.id, replaced_final)
            .join(queued, queued.c.attempt_id == attempts.c.id)
            .join(outbox, outbox.c.diagnosis_id == queued.c.id)
            .where(outbox.c.output == FOR_WEBHOOK + webhook, attempts.c.diagnosis_id == diagnoses.c.id)
            .where(or_(~attempts.c.provisional, attempts.c.time < settled_before))
        )
        rows = self._database.rows(query.order_by(attempts.c.time, queued.c.id).limit(_BATCH_SIZE))
        return [(queued_id, Record(*current), replaced) for *current, queued_id, replaced in rows]

    def remove(self, webhook: str, ids: Sequence[int]) -> None:
        taken = delete(outbox).where(outbox.c.output == FOR_WEBHOOK + webhook, outbox.c.diagnosis_id.in_(ids))
        self._database.execute(taken)


class WatchState(NamedTuple):
    """What was last seen of a running job."""

    # When it was last checked, its latest step, and when that step was first seen.
    looked: int
    step: str | None
    moved: int
    # When its logs may next be read in full; None for not until it makes progress.
    read_due: int | None


class WatchedJobs(Repository):
    def all(self) -> dict[Key, WatchState]:
        return {Key(*row[:3]): WatchState(*row[3:]) for row in self._database.rows(select(tables.watched_jobs))}

    def save(self, key: Key, state: WatchState) -> None:
        upsert = self._database.upsert(tables.watched_jobs, WatchState._fields)
        self._database.execute(upsert, key._asdict() | state._asdict())

    def forget(self, looked_before: int) -> None:
        self._database.execute(delete(tables.watched_jobs).where(tables.watched_jobs.c.looked < looked_before))
