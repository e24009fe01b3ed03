"""Stores Kueue's admissions as they were seen while their pods existed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, delete, func, literal, or_, select, true

from gpu_attribution.blueprint.store.database import MAX_PARAMETERS, Database, batched
from gpu_attribution.blueprint.store.tables import admissions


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
    """The admissions of one cluster."""

    def __init__(self, database: Database, cluster: str) -> None:
        self._database, self._cluster = database, cluster

    def save(self, rows: Sequence[AdmissionRow]) -> None:
        """An older observation neither replaces a newer one nor reopens an ended admission."""
        if not rows:
            return
        old, new = admissions.c, self._database.insert(admissions).excluded
        may_replace = (old.seen <= new.seen) & or_(old.ended.is_(None), new.ended.is_not(None))
        statement = self._database.upsert(admissions, ("ended", "seen", "version", "settled", "body"), may_replace)
        # All writers lock rows in the same order, which prevents deadlocks.
        ordered = sorted(rows, key=lambda row: (row.workload_uid, row.started))
        self._database.execute(statement, [row._asdict() | {"cluster": self._cluster} for row in ordered])

    def for_workloads(self, uids: Sequence[str]) -> list[AdmissionRow]:
        return [AdmissionRow(*row) for row in self._read(_COLUMNS, admissions.c.workload_uid.in_(uids))]

    def for_jobs(self, uids: Sequence[str]) -> list[AdmissionRow]:
        return [AdmissionRow(*row) for row in self._read(_COLUMNS, admissions.c.job_uid.in_(uids))]

    def ended(self, since: int, until: int, namespaces: Sequence[str]) -> list[AdmissionRow]:
        """The admissions that ended in a period, with empty bodies."""
        has_ended = admissions.c.ended.between(since, until) & _in_namespaces(namespaces)
        return [AdmissionRow(*row) for row in self._read([*_COLUMNS[:-1], literal(b"")], has_ended)]

    def running(self, namespaces: Sequence[str]) -> list[AdmissionRow]:
        is_running = ~admissions.c.settled & admissions.c.ended.is_(None) & (admissions.c.started > 0)
        return [AdmissionRow(*row) for row in self._read(_COLUMNS, is_running & _in_namespaces(namespaces))]

    def latest_job(self, namespace: str, name: str) -> str | None:
        """The UID of the last job that had this name, or whose Workload had it."""
        named = (admissions.c.namespace == namespace) & or_(admissions.c.job == name, admissions.c.workload == name)
        found = self._read([admissions.c.started, admissions.c.job_uid], named)
        return max(((abs(started), str(uid)) for started, uid in found), default=(0, None))[1]

    def unsettled(self, namespaces: Sequence[str]) -> dict[str, str]:
        """The namespace of each Workload that must be read again, by its UID."""
        columns = [admissions.c.workload_uid, admissions.c.namespace]
        return dict(self._read(columns, ~admissions.c.settled & _in_namespaces(namespaces)))

    def versions(self, uids: Sequence[str]) -> dict[str, str]:
        """The resourceVersion that was last seen of each of these Workloads."""
        columns = [admissions.c.workload_uid, admissions.c.version]
        found: dict[str, str] = {}
        for batch in batched(uids, MAX_PARAMETERS):
            found |= dict(self._read(columns, admissions.c.workload_uid.in_(batch)))
        return found

    def _read(self, columns: Sequence[ColumnElement[Any]], condition: ColumnElement[bool]) -> list[Any]:
        query = select(*columns).where(admissions.c.cluster == self._cluster, condition)
        return [tuple(row) for row in self._database.rows(query)]


def delete_old_admissions(database: Database, before: int) -> int:
    """Deletes old jobs. A job's admissions go together, since they number its attempts."""
    each = admissions.alias()
    recent = select(each.c.job_uid).where(func.coalesce(each.c.ended, each.c.seen) >= before)
    return database.execute(delete(admissions).where(admissions.c.job_uid.not_in(recent)))


def find_workload_job(database: Database, workload_id: str) -> str | None:
    """The id of the job that owns a Kueue Workload, under which its attempts are stored."""
    namespace, _, name = workload_id.partition("/")
    query = select(admissions.c.job).where(admissions.c.namespace == namespace, admissions.c.workload == name)
    job = database.scalar(query.limit(1)) if name else None
    return job and f"{namespace}/{job}"


def _in_namespaces(namespaces: Sequence[str]) -> ColumnElement[bool]:
    """An empty list selects all namespaces."""
    return admissions.c.namespace.in_(namespaces) if namespaces else true()
