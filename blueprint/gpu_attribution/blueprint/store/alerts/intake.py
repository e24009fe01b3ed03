"""Failures that wait to be held against the open incidents, and the times before which nothing is news."""

import time
from collections.abc import Collection, Sequence

from sqlalchemy import delete, exists, or_, select

from gpu_attribution.blueprint.core.records import Record
from gpu_attribution.blueprint.store.attempt_rows import records
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.outbox import FOR_WEBHOOK
from gpu_attribution.blueprint.store.tables import attempts, diagnoses, first_sweeps, outbox, webhooks

_BATCH_SIZE = 500


class Intake:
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
            records()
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
