"""What one webhook has been told of, and when nodes were put right."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, exists, func, or_, select

from gpu_attribution.blueprint.core.records import Key
from gpu_attribution.blueprint.store.alerts.deliveries import PENDING
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import repairs
from gpu_attribution.blueprint.store.reliability.node_events import NodeEvents
from gpu_attribution.blueprint.store.tables import RESPONSIBLE, alert_jobs, alerts, attempt_nodes, attempts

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


class Casualty(NamedTuple):
    cluster: str
    job_id: str
    started: int
    diagnosis_id: int
    onset: int
    well_until: int

    @property
    def key(self) -> Key:
        return Key(self.cluster, self.job_id, self.started)


class Told(NamedTuple):
    alert_id: int
    subject: str
    casualty: Casualty


class Incidents:
    def __init__(self, database: Database, webhook: str) -> None:
        self._database, self._webhook = database, webhook

    def of_attempt(self, key: Key) -> list[Told]:
        return self._told(*(alert_jobs.c[name] == value for name, value in key._asdict().items()))

    def near(self, casualty: Casualty, subjects: Sequence[str], seconds: int) -> list[Told]:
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
        outages = NodeEvents(self._database).since(since, cluster, [node])

        def stayed_out(moment: int) -> bool:
            return any(
                each.started <= moment + _NO_RETURN_SECONDS and (each.ended or 2**62) > moment for each in outages
            )

        return repaired + [each.ended for each in outages if each.ended and not stayed_out(each.ended)]

    def has(self, uid: str) -> bool:
        with self._database.reading() as connection:
            return bool(connection.scalar(select(alerts.c.id).filter_by(webhook=self._webhook, uid=uid)))

    def open(self, content: Mapping[str, Any], subjects: Collection[str], casualty: Casualty) -> None:
        """Queues an alert, unless there is one with its id."""
        now = int(time.time())
        values = {"webhook": self._webhook, "uid": content["id"], "content": content, "state": PENDING, "tries": 0}
        new = self._database.insert(alerts).values(**values, created=now, queued=now)
        with self._database.writing() as connection:
            if alert_id := connection.scalar(new.on_conflict_do_nothing().returning(alerts.c.id)):
                self._add(connection, dict.fromkeys(subjects, alert_id), casualty)

    def join(self, alert_ids: Mapping[str, int], casualty: Casualty) -> None:
        """Adds a job to alerts, by their subjects."""
        if alert_ids:
            with self._database.writing() as connection:
                self._add(connection, alert_ids, casualty)

    def _add(self, connection: Connection, alert_ids: Mapping[str, int], casualty: Casualty) -> None:
        rows = [{"alert_id": each, "subject": subject, **casualty._asdict()} for subject, each in alert_ids.items()]
        connection.execute(self._database.insert(alert_jobs).on_conflict_do_nothing(), rows)

    def _told(self, *conditions: ColumnElement[bool], nearest: ColumnElement[Any] | None = None) -> list[Told]:
        columns = [alert_jobs.c[name] for name in ("alert_id", "subject", *Casualty._fields)]
        query = select(*columns).join(alerts).where(alerts.c.webhook == self._webhook, *conditions)
        query = query if nearest is None else query.order_by(nearest, alerts.c.id).limit(_NEAREST)
        with self._database.reading() as connection:
            return [Told(each, subject, Casualty(*rest)) for each, subject, *rest in connection.execute(query)]
