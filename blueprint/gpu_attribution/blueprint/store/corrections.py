"""The append-only log of corrections. An attempt's latest entry not withdrawn is in force."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from sqlalchemy import Connection, Select, exists, insert, select

from gpu_attribution.blueprint.core.corrections import Correction, Entry, OperatorVerdict, Signed, Verdict
from gpu_attribution.blueprint.core.errors import UnknownJob
from gpu_attribution.blueprint.core.records import Record, parse_correction
from gpu_attribution.blueprint.store.attempt_rows import Values, read_record
from gpu_attribution.blueprint.store.database import Repository, equals_if_given
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.tables import attempts, corrections, diagnoses
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.model.diagnosis import to_json

_MAX_ENTRIES_PER_ATTEMPT = 200
_later = corrections.alias()
_IS_WITHDRAWN = exists().where(_later.c.attempt_id == corrections.c.attempt_id, _later.c.withdraws == corrections.c.id)


class Corrections(Repository):
    def add(self, diagnosis_id: int, describe: Callable[[Record], str], causes: Mapping[str, Cause]) -> Correction:
        """`describe` is called with the attempt locked, and returns the new entry's `entry_body`."""
        with self._database.writing() as connection:
            attempt = _lock_attempt(connection, select(diagnoses.c.attempt_id).where(diagnoses.c.id == diagnosis_id))
            record = read_record(connection, diagnosis_id) if attempt else None
            if not (attempt and record):
                raise UnknownJob(f"no diagnosis has the id {diagnosis_id}")
            return self._append(connection, attempt, describe(record), None, causes)

    def withdraw(self, correction_id: int, signed: Signed, causes: Mapping[str, Cause]) -> Correction:
        """The entry before it is in force again, or else the engine's verdict."""
        is_it = corrections.c.id == correction_id
        with self._database.writing() as connection:
            attempt = _lock_attempt(connection, select(corrections.c.attempt_id).where(is_it))
            record = read_record(connection, attempt["diagnosis_id"]) if attempt else None
            if not (attempt and record):
                raise UnknownJob(f"no confirmation or correction has the id {correction_id}")
            withdraws, withdrawn = connection.execute(select(corrections.c.withdraws, _IS_WITHDRAWN).where(is_it)).one()
            if withdraws or withdrawn:
                problem = "is a withdrawal; state the verdict again instead" if withdraws else "is withdrawn already"
                raise WrongCall(f"entry {correction_id} {problem}")
            body = entry_body(record, signed, "withdrawn", withdraws=correction_id)
            return self._append(connection, attempt, body, correction_id, causes)

    def for_attempt(self, attempt_id: int) -> list[Entry]:
        return self.entries(_MAX_ENTRIES_PER_ATTEMPT, attempt_id=attempt_id)

    def entries(
        self,
        limit: int,
        *,
        before: int | None = None,
        attempt_id: int | None = None,
        job_id: str | None = None,
        cluster: str | None = None,
    ) -> list[Entry]:
        """The latest first. `before` is an entry's id."""
        query = select(corrections.c.id, corrections.c.body, attempts.c.correction_id, _IS_WITHDRAWN)
        query = query.join_from(corrections, attempts).where(
            equals_if_given(corrections.c.attempt_id, attempt_id),
            equals_if_given(attempts.c.job_id, job_id),
            equals_if_given(attempts.c.cluster, cluster),
        )
        if before is not None:
            query = query.where(corrections.c.id < before)
        return [_entry(*row) for row in self._database.rows(query.order_by(corrections.c.id.desc()).limit(limit))]

    def reviewed_diagnosis_ids(self, cluster: str | None = None) -> list[int]:
        """The current diagnoses of all attempts that are confirmed or corrected."""
        query = select(attempts.c.diagnosis_id).where(
            attempts.c.id.in_(select(corrections.c.attempt_id)),
            equals_if_given(attempts.c.cluster, cluster),
            attempts.c.correction_id.is_not(None),
        )
        return self._database.scalars(query.order_by(attempts.c.id))

    def _append(
        self, connection: Connection, attempt: Values, body: str, withdraws: int | None, causes: Mapping[str, Cause]
    ) -> Correction:
        row = {"attempt_id": attempt["id"], "withdraws": withdraws, "body": body}
        new_id = connection.execute(insert(corrections).returning(corrections.c.id), row).scalar_one()
        standing = select(corrections.c.id, corrections.c.body).where(
            corrections.c.attempt_id == attempt["id"], corrections.c.withdraws.is_(None), ~_IS_WITHDRAWN
        )
        latest = connection.execute(standing.order_by(corrections.c.id.desc()).limit(1)).first()
        in_force = parse_correction(*latest) if latest else None
        Diagnoses(self._database).recount(connection, attempt, in_force, causes)
        return parse_correction(new_id, body)


def entry_body(
    record: Record, signed: Signed, kind: str, ruling: OperatorVerdict | None = None, withdraws: int | None = None
) -> str:
    """A `Correction` as it is stored: in JSON, without its id."""
    workload = record.engine_diagnosis.workload
    fields = {
        "kind": kind,
        "created_at": int(time.time()),
        **signed.model_dump(include={*Signed.model_fields}),
        "cluster": workload.cluster,
        "job_id": workload.id,
        "attempt": workload.attempt,
        "diagnosis_id": str(record.id),
        "engine_said": Verdict.of(record.engine_diagnosis),
        "ruling": ruling,
        "withdraws": withdraws and str(withdraws),
    }
    return to_json(fields, indent=None)


def _lock_attempt(connection: Connection, attempt_id: Select[Any]) -> Values | None:
    query = select(attempts).where(attempts.c.id == attempt_id.scalar_subquery()).with_for_update()
    return connection.execute(query).mappings().first()


def _entry(correction_id: int, body: str, id_in_force: int | None, withdrawn: bool) -> Entry:
    correction = parse_correction(correction_id, body)
    if correction.withdraws or withdrawn:
        return Entry(**vars(correction), status="withdrawn" if withdrawn else "withdrawal")
    return Entry(**vars(correction), status="governs" if correction_id == id_in_force else "superseded")
