"""What was seen of Kueue's admissions while their pods lived."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, delete, func, literal, or_, select, true

from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.tables import admissions

_MOST_PARAMETERS = 5000


class AdmissionRow(NamedTuple):
    workload_uid: str
    started: int
    namespace: str
    workload: str
    job: str
    job_uid: str
    ended: int | None
    seen: int
    version: str
    settled: bool
    body: bytes


_COLUMNS = [admissions.c[name] for name in AdmissionRow._fields]


class Admissions:
    """Those of one cluster."""

    def __init__(self, database: Database, cluster: str) -> None:
        self._database, self._cluster = database, cluster

    def save(self, rows: Sequence[AdmissionRow]) -> None:
        """A slow look neither replaces a later one nor reopens what has ended."""
        if not rows:
            return
        new = self._database.insert(admissions)
        statement = new.on_conflict_do_update(
            index_elements=list(admissions.primary_key),
            set_={name: new.excluded[name] for name in ("ended", "seen", "version", "settled", "body")},
            where=(admissions.c.seen <= new.excluded.seen)
            & or_(admissions.c.ended.is_(None), new.excluded.ended.is_not(None)),
        )
        with self._database.writing() as connection:
            # In one order for all writers, so that two cannot each hold a row that the other needs.
            ordered = sorted(rows, key=lambda row: (row.workload_uid, row.started))
            connection.execute(statement, [row._asdict() | {"cluster": self._cluster} for row in ordered])

    def of_workloads(self, uids: Sequence[str]) -> list[AdmissionRow]:
        return [AdmissionRow(*row) for row in self._read(_COLUMNS, admissions.c.workload_uid.in_(uids))]

    def of_jobs(self, uids: Sequence[str]) -> list[AdmissionRow]:
        return [AdmissionRow(*row) for row in self._read(_COLUMNS, admissions.c.job_uid.in_(uids))]

    def ended(self, since: int, until: int, namespaces: Sequence[str]) -> list[AdmissionRow]:
        """Without their bodies."""
        found = self._read([*_COLUMNS[:-1], literal(b"")], admissions.c.ended.between(since, until) & _in(namespaces))
        return [AdmissionRow(*row) for row in found]

    def running(self, namespaces: Sequence[str]) -> list[AdmissionRow]:
        under_way = ~admissions.c.settled & admissions.c.ended.is_(None) & (admissions.c.started > 0)
        return [AdmissionRow(*row) for row in self._read(_COLUMNS, under_way & _in(namespaces))]

    def latest_job(self, namespace: str, name: str) -> str | None:
        """The UID of the last job that had this name, or a Workload with it."""
        named = (admissions.c.namespace == namespace) & or_(admissions.c.job == name, admissions.c.workload == name)
        found = self._read([admissions.c.started, admissions.c.job_uid], named)
        return max(((abs(started), str(uid)) for started, uid in found), default=(0, None))[1]

    def unsettled(self, namespaces: Sequence[str]) -> dict[str, str]:
        """The namespace of each Workload that needs another look, by its UID."""
        columns = [admissions.c.workload_uid, admissions.c.namespace]
        return dict(self._read(columns, ~admissions.c.settled & _in(namespaces)))

    def versions(self, uids: Sequence[str]) -> dict[str, str]:
        columns, found = [admissions.c.workload_uid, admissions.c.version], dict[str, str]()
        for first in range(0, len(uids), _MOST_PARAMETERS):
            found |= dict(self._read(columns, admissions.c.workload_uid.in_(uids[first : first + _MOST_PARAMETERS])))
        return found

    def _read(self, columns: Sequence[ColumnElement[Any]], condition: ColumnElement[bool]) -> list[Any]:
        with self._database.reading() as connection:
            query = select(*columns).where(admissions.c.cluster == self._cluster, condition)
            return [tuple(row) for row in connection.execute(query)]


def delete_old_admissions(database: Database, before: int) -> int:
    """Deletes those of jobs that were last seen before a time; a job's attempts are numbered by all of them."""
    each = admissions.alias()
    recent = select(each.c.job_uid).where(func.coalesce(each.c.ended, each.c.seen) >= before)
    with database.writing() as connection:
        return connection.execute(delete(admissions).where(admissions.c.job_uid.not_in(recent))).rowcount


def find_workload_job(database: Database, workload_id: str) -> str | None:
    """The id under which a Workload's attempts are stored, which is its owner's."""
    namespace, _, name = workload_id.partition("/")
    query = select(admissions.c.job).where(admissions.c.namespace == namespace, admissions.c.workload == name)
    with database.reading() as connection:
        job = connection.scalar(query.limit(1)) if name else None
    return job and f"{namespace}/{job}"


def _in(namespaces: Sequence[str]) -> ColumnElement[bool]:
    return admissions.c.namespace.in_(namespaces) if namespaces else true()
