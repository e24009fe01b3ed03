"""Stores diagnoses. None is ever changed: a new one becomes its attempt's current one."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import (
    Connection,
    bindparam,
    delete,
    insert,
    select,
    update,
)

from gpu_attribution.blueprint.core.corrections import Correction, apply_correction
from gpu_attribution.blueprint.core.records import Key, Record, key_of, pack_diagnosis
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.evidence.stored_evidence import REPLAY_MANIFEST, StoredEvidence
from gpu_attribution.blueprint.store import tables
from gpu_attribution.blueprint.store.attempt_rows import (
    DerivedTables,
    attempt_values,
    correction_values,
    key_parameters,
    matches_key,
    node_values,
    select_records,
)
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history.ledger import DeviceLedger, HistoryLedger
from gpu_attribution.blueprint.store.reliability.ledger import ReliabilityLedger
from gpu_attribution.blueprint.store.tables import (
    attempt_nodes,
    attempts,
    diagnoses,
    evidence,
    outbox,
    retries,
    totals,
)
from gpu_attribution.blueprint.store.totals import changes_to_totals, counter_increments
from gpu_attribution.engine import Diagnosis, Workload, cache


def derived_tables(database: Database) -> tuple[DerivedTables, ...]:
    return *_ledgers_of_verdicts(database), DeviceLedger()


def _ledgers_of_verdicts(database: Database) -> tuple[DerivedTables, ...]:
    return ReliabilityLedger(database), HistoryLedger(database)


class Diagnoses:
    def __init__(self, database: Database) -> None:
        self._database = database
        # Building a statement costs more than running it.
        self._current = select_records().where(matches_key(attempts), attempts.c.diagnosis_id == diagnoses.c.id)
        self._locked = select(attempts).where(matches_key(attempts)).with_for_update()
        self._new_attempt = database.insert(attempts).on_conflict_do_nothing().returning(attempts.c.id)
        self._change_attempt = update(attempts).where(attempts.c.id == bindparam("attempt"))
        self._new_diagnosis = insert(diagnoses).returning(diagnoses.c.id)
        self._settled = delete(retries).where(matches_key(retries))
        self._kept = select(evidence).join(attempts).where(matches_key(attempts)).order_by(evidence.c.source_key)
        self._add_totals, self._count = database.add_to(totals), database.add_to(tables.counters)
        self._ledgers, self._devices = _ledgers_of_verdicts(database), DeviceLedger()
        keeping = database.insert(evidence)
        self._keep = keeping.on_conflict_do_update(
            index_elements=list(evidence.primary_key),
            set_={name: keeping.excluded[name] for name in ("about", "content")},
        )
        # One that is waiting keeps its turn; one that was parked starts afresh.
        retrying = database.insert(retries)
        self._retry = retrying.on_conflict_do_update(
            index_elements=Key._fields,
            set_={name: retrying.excluded[name] for name in ("ended", "tries", "due", "reason")},
            where=retries.c.due.is_(None),
        )

    def get(self, diagnosis_id: int) -> Record | None:
        with self._database.reading() as connection:
            row = connection.execute(select_records().where(diagnoses.c.id == diagnosis_id)).first()
        return Record(*row) if row else None

    def current(self, key: Key) -> Record | None:
        with self._database.reading() as connection:
            row = connection.execute(self._current, key_parameters(key)).first()
        return Record(*row) if row else None

    def governed(self, diagnosis: Diagnosis) -> Diagnosis:
        """One that is not stored, under what an operator has said of its attempt."""
        stored = self.current(key_of(diagnosis.workload))
        return apply_correction(diagnosis, stored.correction if stored else None)

    def kept(self, key: Key, *, with_recipe: bool = False) -> list[StoredEvidence]:
        with self._database.reading() as connection:
            rows = connection.execute(self._kept, key_parameters(key)).all()
        return [
            StoredEvidence(
                Header(**row.about["header"]), frozenset(row.about["shows"]), tuple(row.about["quotes"]), row.content
            )
            for row in rows
            if with_recipe or row.about["header"]["collector"] != REPLAY_MANIFEST
        ]

    def save(
        self,
        diagnosis: Diagnosis,
        *,
        provisional: str | None = None,
        kept: Sequence[StoredEvidence] = (),
        submitted: float | None = None,
        retry_at: float | None = None,
        seconds: float | None = None,
        outputs: Collection[str] = (),
        over_final: bool = True,
        if_same: bool = True,
        only_over: int | None = None,
    ) -> tuple[Record, bool]:
        """The attempt's current diagnosis, and whether it is this one. All is stored, or nothing."""
        key, body, now = key_of(diagnosis.workload), pack_diagnosis(diagnosis), int(time.time())
        values = attempt_values(diagnosis, provisional is not None, submitted) | key._asdict()
        with self._database.writing() as connection:
            attempt_id, before = self._claim(connection, key, values)
            earlier, governing = None, diagnosis
            if before:
                earlier = Record(
                    *connection.execute(select_records().where(diagnoses.c.id == before["diagnosis_id"])).one()
                )
                same = (earlier.body, earlier.provisional) == (body, provisional)
                if only_over not in (None, earlier.id):
                    return earlier, False
                if (earlier.provisional is None and not over_final) or (same and not if_same):
                    if earlier.provisional is None:
                        connection.execute(self._settled, key_parameters(key))
                    return earlier, False
                if earlier.correction:
                    governing = apply_correction(diagnosis, earlier.correction)
                    values |= attempt_values(governing, provisional is not None, submitted)
                    values |= correction_values(diagnosis, earlier.correction)
            supersedes = before["diagnosis_id"] if before else None
            new: dict[str, Any] = {
                "attempt_id": attempt_id,
                "supersedes": supersedes,
                "created": now,
                "provisional": provisional,
            }
            record = Record(id=connection.scalar(self._new_diagnosis, new | {"body": body}), body=body, **new)
            if earlier:
                record = replace(record, correction_id=earlier.correction_id, correction_body=earlier.correction_body)
                self._forget(connection, attempt_id)
                self._devices.forget(connection, [attempt_id])
            changes = {"attempt": attempt_id, "diagnosis_id": record.id, **(values if before else {})}
            connection.execute(self._change_attempt, changes)
            if rows := {row["source_key"]: row | {"attempt_id": attempt_id} for row in map(_as_row, kept)}:
                connection.execute(self._keep, list(rows.values()))
            if outputs:
                connection.execute(insert(outbox), [{"output": name, "diagnosis_id": record.id} for name in outputs])
            if retry_at is not None:
                retry = {"ended": values["time"], "tries": 0, "due": int(retry_at), "reason": provisional}
                connection.execute(self._retry, key._asdict() | retry)
            else:
                connection.execute(self._settled, key_parameters(key))
            self._enter(connection, attempt_id, governing, before, values)
            self._devices.record(connection, attempt_id, diagnosis, values)
            connection.execute(self._count, counter_increments(diagnosis, seconds))
        return record, True

    def govern(self, connection: Connection, attempt: Mapping[Any, Any], correction: Correction | None) -> None:
        """Counts an attempt, whose row the caller has locked, anew under an operator's word or under none."""
        row = connection.execute(select_records().where(diagnoses.c.id == attempt["diagnosis_id"])).one()
        said = Record(*row).engine_diagnosis
        diagnosis = apply_correction(said, correction)
        changes = attempt_values(diagnosis, attempt["provisional"], attempt["time"])
        changes |= correction_values(said, correction)
        self._forget(connection, attempt["id"])
        connection.execute(self._change_attempt, {"attempt": attempt["id"], **changes})
        self._enter(connection, attempt["id"], diagnosis, attempt, {**attempt, **changes})

    def _forget(self, connection: Connection, attempt_id: int) -> None:
        for ledger in self._ledgers:
            ledger.forget(connection, [attempt_id])
        connection.execute(delete(attempt_nodes).where(attempt_nodes.c.attempt_id == attempt_id))

    def _enter(
        self,
        connection: Connection,
        attempt_id: int,
        diagnosis: Diagnosis,
        before: Mapping[Any, Any] | None,
        values: Mapping[str, Any],
    ) -> None:
        if nodes := node_values(diagnosis, values["time"]):
            connection.execute(attempt_nodes.insert(), [row | {"attempt_id": attempt_id} for row in nodes])
        connection.execute(self._add_totals, changes_to_totals(before, values))
        for ledger in self._ledgers:
            ledger.record(connection, attempt_id, diagnosis, values)

    def _claim(
        self, connection: Connection, key: Key, values: Mapping[str, Any]
    ) -> tuple[int, Mapping[Any, Any] | None]:
        """The attempt's id, locked until the transaction ends, and its row if it had one."""
        # What was said of a job while it waited is superseded by the first word on how it ran.
        for candidate in (key, key._replace(started=0)):
            if row := connection.execute(self._locked, key_parameters(candidate)).mappings().first():
                return row["id"], row
        if attempt_id := connection.scalar(self._new_attempt, values):
            return attempt_id, None
        row = connection.execute(self._locked, key_parameters(key)).mappings().one()  # another process was quicker
        return row["id"], row


def _as_row(keepsake: StoredEvidence) -> dict[str, Any]:
    about = {"header": keepsake.header.model_dump(), "shows": sorted(keepsake.shows), "quotes": keepsake.quotes}
    return {"source_key": cache.digest(keepsake.header.source.encode()), "about": about, "content": keepsake.content}


# Keys that sort apart from those of other evidence, which are hexadecimal.
_MARK = "supplied"
_IS_SUPPLIED = evidence.c.source_key.startswith(_MARK)
_ANY = select(evidence.c.source_key).join(attempts).where(matches_key(attempts), _IS_SUPPLIED).limit(1)


def has_supply(database: Database, workload: Workload) -> bool:
    with database.reading() as connection:
        return connection.scalar(_ANY, key_parameters(key_of(workload))) is not None


def replace_supply(database: Database, attempt_id: int, kept: Sequence[StoredEvidence]) -> None:
    rows = [
        {
            "attempt_id": attempt_id,
            "source_key": _MARK + cache.digest(each.header.source.encode()),
            "about": {"header": each.header.model_dump(), "shows": sorted(each.shows), "quotes": []},
            "content": each.content,
        }
        for each in kept
    ]
    with database.writing() as connection:
        connection.execute(select(attempts.c.id).where(attempts.c.id == attempt_id).with_for_update())
        connection.execute(delete(evidence).where(evidence.c.attempt_id == attempt_id, _IS_SUPPLIED))
        if rows:
            connection.execute(insert(evidence), rows)
