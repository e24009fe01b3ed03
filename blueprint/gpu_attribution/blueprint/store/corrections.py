"""The record of what operators have said. It is only added to, and an attempt's latest entry that stands governs."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from sqlalchemy import Connection, Select, exists, insert, select

from gpu_attribution.blueprint.core.corrections import (
    Correction,
    CorrectionKind,
    Entry,
    OperatorVerdict,
    Signed,
    Verdict,
)
from gpu_attribution.blueprint.core.errors import UnknownJob
from gpu_attribution.blueprint.core.records import Record, parse_correction
from gpu_attribution.blueprint.store.attempt_rows import select_records
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.tables import attempts, corrections, diagnoses
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.diagnosis import to_json

_MOST_OF_AN_ATTEMPT = 200
_later = corrections.alias()
_IS_WITHDRAWN = exists().where(_later.c.attempt_id == corrections.c.attempt_id, _later.c.withdraws == corrections.c.id)


class Corrections:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(
        self, diagnosis_id: int, signed: Signed, decide: Callable[[Record], tuple[CorrectionKind, OperatorVerdict]]
    ) -> Correction:
        """`decide` sees the diagnosis while no one else can change what governs it."""
        with self._database.writing() as connection:
            attempt = _locked(connection, select(diagnoses.c.attempt_id).where(diagnoses.c.id == diagnosis_id))
            if not (attempt and (record := _record(connection, diagnosis_id))):
                raise UnknownJob(f"no diagnosis has the id {diagnosis_id}")
            kind, ruling = decide(record)
            return self._append(connection, attempt, record, signed, kind, ruling=ruling)

    def withdraw(self, correction_id: int, signed: Signed) -> Correction:
        """The entry before it governs again, or the engine if there is none."""
        own = corrections.c.id == correction_id
        with self._database.writing() as connection:
            attempt = _locked(connection, select(corrections.c.attempt_id).where(own))
            if not (attempt and (record := _record(connection, attempt["diagnosis_id"]))):
                raise UnknownJob(f"no confirmation or correction has the id {correction_id}")
            withdraws, withdrawn = connection.execute(select(corrections.c.withdraws, _IS_WITHDRAWN).where(own)).one()
            if withdraws or withdrawn:
                problem = "is a withdrawal; state the verdict again instead" if withdraws else "is withdrawn already"
                raise WrongCall(f"entry {correction_id} {problem}")
            return self._append(connection, attempt, record, signed, "withdrawn", withdraws=correction_id)

    def of_attempt(self, attempt_id: int) -> list[Entry]:
        return self.entries(_MOST_OF_AN_ATTEMPT, attempt_id=attempt_id)

    def entries(
        self,
        limit: int,
        *,
        before: int | None = None,
        attempt_id: int | None = None,
        job_id: str | None = None,
        cluster: str | None = None,
    ) -> list[Entry]:
        """The latest first."""
        own = corrections.c
        query = select(own.id, own.body, attempts.c.correction_id, _IS_WITHDRAWN).join_from(corrections, attempts)
        for column, value in ((own.attempt_id, attempt_id), (attempts.c.job_id, job_id), (attempts.c.cluster, cluster)):
            query = query if value is None else query.where(column == value)
        query = query if before is None else query.where(own.id < before)
        with self._database.reading() as connection:
            return [_entry(*row) for row in connection.execute(query.order_by(own.id.desc()).limit(limit))]

    def governed_diagnoses(self, cluster: str | None = None) -> list[int]:
        """The ids of the current diagnoses of all attempts that an entry governs."""
        query = select(attempts.c.diagnosis_id).where(attempts.c.id.in_(select(corrections.c.attempt_id)))
        query = query if cluster is None else query.where(attempts.c.cluster == cluster)
        with self._database.reading() as connection:
            return list(connection.scalars(query.where(attempts.c.correction_id.is_not(None)).order_by(attempts.c.id)))

    def _append(
        self,
        connection: Connection,
        attempt: Mapping[Any, Any],
        seen: Record,
        signed: Signed,
        kind: CorrectionKind,
        *,
        ruling: OperatorVerdict | None = None,
        withdraws: int | None = None,
    ) -> Correction:
        workload, own = seen.engine_diagnosis.workload, corrections.c
        about = {"cluster": workload.cluster, "job_id": workload.id, "attempt": workload.attempt}
        body = to_json(
            {"kind": kind, "created_at": int(time.time()), **signed.model_dump(include={*Signed.model_fields})}
            | about
            | {"diagnosis_id": str(seen.id), "engine_said": Verdict.of(seen.engine_diagnosis)}
            | {"ruling": ruling, "withdraws": withdraws and str(withdraws)},
            indent=None,
        )
        row = {"attempt_id": attempt["id"], "withdraws": withdraws, "body": body}
        added = connection.execute(insert(corrections).returning(own.id), row).scalar_one()
        standing = select(own.id, own.body).where(own.attempt_id == attempt["id"], own.withdraws.is_(None))
        latest = connection.execute(standing.where(~_IS_WITHDRAWN).order_by(own.id.desc()).limit(1)).first()
        Diagnoses(self._database).govern(connection, attempt, parse_correction(*latest) if latest else None)
        return parse_correction(added, body)


def _locked(connection: Connection, attempt_id: Select[Any]) -> Mapping[Any, Any] | None:
    query = select(attempts).where(attempts.c.id == attempt_id.scalar_subquery()).with_for_update()
    return connection.execute(query).mappings().first()


def _record(connection: Connection, diagnosis_id: int) -> Record | None:
    row = connection.execute(select_records().where(diagnoses.c.id == diagnosis_id)).first()
    return Record(*row) if row else None


def _entry(number: int, body: str, governing: int | None, withdrawn: bool) -> Entry:
    fields = vars(correction := parse_correction(number, body))
    if correction.withdraws or withdrawn:
        return Entry(**fields, status="withdrawn" if withdrawn else "withdrawal")
    return Entry(**fields, status="governs" if number == governing else "superseded")
