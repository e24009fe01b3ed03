"""Deletes what is old, a little at a time, so that nothing else has to wait for long."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

from sqlalchemy import Connection, Select, delete, exists, func, select, update

from gpu_attribution.blueprint.store.admissions import delete_old_admissions
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import derived_tables
from gpu_attribution.blueprint.store.reliability.ledger import ReliabilityLedger
from gpu_attribution.blueprint.store.tables import attempts, cursors, diagnoses, evidence, outbox, retries, totals
from gpu_attribution.blueprint.store.totals import changes_to_totals

_BATCH = 500


class Retention:
    """Each method returns how many it deleted, or would delete."""

    def __init__(self, database: Database, outputs: Collection[str], *, dry_run: bool) -> None:
        self._database, self._dry_run = database, dry_run
        self._unsent = select(outbox.c.diagnosis_id).where(outbox.c.output.in_(outputs))

    def attempts(self, before: int) -> int:
        """With all their diagnoses and evidence, unless an output has yet to take one."""
        unsent = select(diagnoses.c.attempt_id).where(diagnoses.c.id.in_(self._unsent))
        old = select(attempts.c.id).where(attempts.c.time < before, attempts.c.id.not_in(unsent))
        if not self._dry_run:
            with self._database.writing() as connection:
                # Or the next sweep's look back would store them again.
                connection.execute(update(cursors).where(cursors.c.swept_from < before).values(swept_from=before + 1))
                connection.execute(delete(retries).where(retries.c.ended < before))
        count = self._in_batches(old, self._delete_attempts)
        if not self._dry_run:
            delete_old_admissions(self._database, before)
            with self._database.writing() as connection:
                connection.execute(delete(totals).where(totals.c.jobs == 0, totals.c.time < before))
            with self._database.writing() as connection:
                ReliabilityLedger(self._database).tidy(connection, before)
        return count

    def evidence(self, before: int) -> int:
        """The kept logs of attempts. Their diagnoses still quote the lines that matter.

        Those of an attempt that an operator has spoken on stay as long as it does: they make it a case for `eval`.
        """
        old = select(attempts.c.id).where(
            attempts.c.time < before,
            attempts.c.correction_id.is_(None),
            exists().where(evidence.c.attempt_id == attempts.c.id),
        )
        return self._in_batches(
            old, lambda each, ids: each.execute(delete(evidence).where(evidence.c.attempt_id.in_(ids)))
        )

    def superseded(self, before: int) -> int:
        """Diagnoses that a later one replaced before that time."""
        later = diagnoses.alias()
        replaced = select(later.c.supersedes).where(later.c.created < before, later.c.supersedes.is_not(None))
        old = select(diagnoses.c.id).where(diagnoses.c.id.in_(replaced), diagnoses.c.id.not_in(self._unsent))
        return self._in_batches(old, lambda each, ids: each.execute(delete(diagnoses).where(diagnoses.c.id.in_(ids))))

    def _in_batches(self, ids: Select[Any], remove: Callable[[Connection, Sequence[int]], object]) -> int:
        with self._database.reading() as connection:
            if self._dry_run:
                return connection.scalar(select(func.count()).select_from(ids.subquery())) or 0
            found = connection.scalars(ids).all()
        for first in range(0, len(found), _BATCH):
            with self._database.writing() as connection:
                remove(connection, found[first : first + _BATCH])
        return len(found)

    def _delete_attempts(self, connection: Connection, ids: Sequence[int]) -> None:
        # Locked first, or one that is corrected meanwhile would be forgotten as it was before.
        connection.execute(
            select(attempts.c.id).where(attempts.c.id.in_(ids)).order_by(attempts.c.id).with_for_update()
        )
        for ledger in derived_tables(self._database):
            ledger.forget(connection, ids)
        gone = connection.execute(delete(attempts).where(attempts.c.id.in_(ids)).returning(attempts)).mappings()
        names = [column.name for column in totals.primary_key]
        jobs, seconds = Counter[tuple[Any, ...]](), Counter[tuple[Any, ...]]()
        for change in (change for row in gone.all() for change in changes_to_totals(row, None)):
            key = tuple(change[name] for name in names)
            jobs[key] += change["jobs"]
            seconds[key] += change["gpu_seconds"]
        changes = [dict(zip(names, key, strict=True), jobs=jobs[key], gpu_seconds=seconds[key]) for key in sorted(jobs)]
        if changes:
            connection.execute(self._database.add_to(totals), changes)
