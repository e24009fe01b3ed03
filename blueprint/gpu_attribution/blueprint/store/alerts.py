"""How far each alert has come on its way to its receiver."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, and_, delete, exists, func, or_, select, update

from gpu_attribution.blueprint.core.records import Key, Record
from gpu_attribution.blueprint.store import tables
from gpu_attribution.blueprint.store.attempt_rows import select_records
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import repairs
from gpu_attribution.blueprint.store.outbox import FOR_WEBHOOK
from gpu_attribution.blueprint.store.reliability.node_events import NodeEventStore
from gpu_attribution.blueprint.store.tables import (
    RESPONSIBLE,
    alert_jobs,
    alerts,
    attempt_nodes,
    attempts,
    diagnoses,
    first_sweeps,
    outbox,
    watched_jobs,
    webhooks,
)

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


class WebhookStatus(NamedTuple):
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

    def standing(self, webhook: str) -> WebhookStatus:
        by_state = select(alerts.c.state, func.count(), func.min(alerts.c.queued)).filter_by(webhook=webhook)
        counted = select(tables.counters.c.name, tables.counters.c.value).filter_by(label=webhook)
        with self._database.reading() as connection:
            rows = connection.execute(by_state.group_by(alerts.c.state)).all()
            counts = {name: int(value) for name, value in connection.execute(counted)}
        return WebhookStatus(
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


# A subject is one of these and a name.
NODE, CAUSE = "node ", "cause "
_NEAREST = 20
_MOST_PARAMETERS = 5000
# A node that goes from drained to down ends one event and begins the next.
_NO_RETURN_SECONDS = 1
_subject = alert_jobs.c.subject
_STILL_BLAMED = (
    exists()
    .where(
        attempt_nodes.c.attempt_id == attempts.c.id,
        attempt_nodes.c.role == RESPONSIBLE,
        _subject == NODE + attempt_nodes.c.node,
    )
    .correlate(attempts, alert_jobs)
)
# A false alarm must not silence the true one that follows it.
_IS_OVERRULED = exists().where(
    *(attempts.c[name] == alert_jobs.c[name] for name in Key._fields),
    attempts.c.correction == "corrected",
    or_(
        and_(_subject.startswith(NODE), ~_STILL_BLAMED),
        and_(_subject.startswith(CAUSE), _subject != CAUSE + attempts.c.cause),
    ),
)


class AffectedJob(NamedTuple):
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
    alert_id: int
    subject: str
    casualty: AffectedJob


class Incidents:
    def __init__(self, database: Database, webhook: str) -> None:
        self._database, self._webhook = database, webhook

    def of_attempt(self, key: Key) -> list[AlertedJob]:
        return self._told(*(alert_jobs.c[name] == value for name, value in key._asdict().items()))

    def near(self, casualty: AffectedJob, subjects: Sequence[str], seconds: int) -> list[AlertedJob]:
        """The nearest in time come first. Not those that an operator has put down to something else."""
        distance = func.abs(alert_jobs.c.onset - casualty.onset)
        close = alert_jobs.c.onset.between(casualty.onset - seconds, casualty.onset + seconds)
        found = []
        for first in range(0, len(subjects), _MOST_PARAMETERS):
            named = alert_jobs.c.subject.in_(subjects[first : first + _MOST_PARAMETERS])
            here = alert_jobs.c.cluster == casualty.cluster
            found += self._told(named, here, close, ~_IS_OVERRULED, nearest=distance)
        return found

    def put_right(self, cluster: str, node: str, since: int) -> list[int]:
        """When the node was repaired, or came back into service."""
        with self._database.reading() as connection:
            repaired = [each.time for each in repairs.listed(connection, since, name=node) if each.cluster == cluster]
        outages = NodeEventStore(self._database).since(since, cluster, [node])

        def stayed_out(moment: int) -> bool:
            return any(
                each.started <= moment + _NO_RETURN_SECONDS and (each.ended or 2**62) > moment for each in outages
            )

        return repaired + [each.ended for each in outages if each.ended and not stayed_out(each.ended)]

    def has(self, uid: str) -> bool:
        with self._database.reading() as connection:
            return bool(connection.scalar(select(alerts.c.id).filter_by(webhook=self._webhook, uid=uid)))

    def open(self, content: Mapping[str, Any], subjects: Collection[str], casualty: AffectedJob) -> None:
        """Queues an alert, unless there is one with its id."""
        now = int(time.time())
        values = {"webhook": self._webhook, "uid": content["id"], "content": content, "state": PENDING, "tries": 0}
        new = self._database.insert(alerts).values(**values, created=now, queued=now)
        with self._database.writing() as connection:
            if alert_id := connection.scalar(new.on_conflict_do_nothing().returning(alerts.c.id)):
                self._add(connection, dict.fromkeys(subjects, alert_id), casualty)

    def join(self, alert_ids: Mapping[str, int], casualty: AffectedJob) -> None:
        """Adds a job to alerts, by their subjects."""
        if alert_ids:
            with self._database.writing() as connection:
                self._add(connection, alert_ids, casualty)

    def _add(self, connection: Connection, alert_ids: Mapping[str, int], casualty: AffectedJob) -> None:
        rows = [{"alert_id": each, "subject": subject, **casualty._asdict()} for subject, each in alert_ids.items()]
        connection.execute(self._database.insert(alert_jobs).on_conflict_do_nothing(), rows)

    def _told(self, *conditions: ColumnElement[bool], nearest: ColumnElement[Any] | None = None) -> list[AlertedJob]:
        columns = [alert_jobs.c[name] for name in ("alert_id", "subject", *AffectedJob._fields)]
        query = select(*columns).join(alerts).where(alerts.c.webhook == self._webhook, *conditions)
        query = query if nearest is None else query.order_by(nearest, alerts.c.id).limit(_NEAREST)
        with self._database.reading() as connection:
            return [AlertedJob(each, subject, AffectedJob(*rest)) for each, subject, *rest in connection.execute(query)]


_BATCH_SIZE = 500


class AlertInbox:
    def __init__(self, database: Database) -> None:
        self._database = database

    def enrol(self, names: Collection[str]) -> dict[str, int]:
        """Since when each webhook has been known, which for a new one is now."""
        query = select(webhooks.c.name, webhooks.c.since)
        with self._database.reading() as connection:
            known = {row.name: row.since for row in connection.execute(query)}
        if new := [{"name": name, "since": int(time.time())} for name in sorted(names) if name not in known]:
            with self._database.writing() as connection:
                connection.execute(self._database.insert(webhooks).on_conflict_do_nothing(), new)
                known = {row.name: row.since for row in connection.execute(query)}
        return known

    def note_sweep(self, cursor: str) -> None:
        if cursor not in self.first_sweeps():
            first = self._database.insert(first_sweeps).values(name=cursor, time=int(time.time()))
            with self._database.writing() as connection:
                connection.execute(first.on_conflict_do_nothing())

    def first_sweeps(self) -> dict[str, int]:
        with self._database.reading() as connection:
            return {row.name: row.time for row in connection.execute(select(first_sweeps))}

    def waiting(self, webhook: str, settled_before: int) -> list[tuple[int, Record, bool]]:
        """Each diagnosis's id, its attempt's current one, and whether it replaced a final one. Oldest first.

        A job with a provisional diagnosis is left waiting unless it ended before `settled_before`.
        """
        queued, earlier = diagnoses.alias(), diagnoses.alias()
        again = exists().where(
            earlier.c.attempt_id == queued.c.attempt_id, earlier.c.id < queued.c.id, earlier.c.provisional.is_(None)
        )
        query = (
            select_records()
            .add_columns(queued.c.id, again)
            .join(queued, queued.c.attempt_id == attempts.c.id)
            .join(outbox, outbox.c.diagnosis_id == queued.c.id)
            .where(outbox.c.output == FOR_WEBHOOK + webhook, attempts.c.diagnosis_id == diagnoses.c.id)
            .where(or_(~attempts.c.provisional, attempts.c.time < settled_before))
        )
        with self._database.reading() as connection:
            rows = connection.execute(query.order_by(attempts.c.time, queued.c.id).limit(_BATCH_SIZE)).all()
        return [(queued_id, Record(*current), replaced) for *current, queued_id, replaced in rows]

    def done(self, webhook: str, ids: Sequence[int]) -> None:
        taken = delete(outbox).where(outbox.c.output == FOR_WEBHOOK + webhook, outbox.c.diagnosis_id.in_(ids))
        with self._database.writing() as connection:
            connection.execute(taken)


class WatchState(NamedTuple):
    looked: int
    step: str | None
    moved: int
    read_due: int | None


class WatchedJobs:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> dict[Key, WatchState]:
        with self._database.reading() as connection:
            return {Key(*row[:3]): WatchState(*row[3:]) for row in connection.execute(select(watched_jobs))}

    def save(self, key: Key, sighting: WatchState) -> None:
        new = self._database.insert(watched_jobs).values(key._asdict() | sighting._asdict())
        with self._database.writing() as connection:
            connection.execute(new.on_conflict_do_update(index_elements=Key._fields, set_=sighting._asdict()))

    def forget(self, looked_before: int) -> None:
        with self._database.writing() as connection:
            connection.execute(delete(watched_jobs).where(watched_jobs.c.looked < looked_before))
