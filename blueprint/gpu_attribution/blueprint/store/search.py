"""Lists the current diagnoses, newest first, a page at a time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Row, Select, select, tuple_, union_all

from gpu_attribution.blueprint.core.callers import OPERATOR, Caller
from gpu_attribution.blueprint.core.records import CURSOR_PATTERN, Filters, Record
from gpu_attribution.blueprint.store.attempt_rows import owned_by, select_records
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.tables import AT_FAULT, attempt_nodes, attempts, diagnoses
from gpu_attribution.engine import Workload
from gpu_attribution.engine.errors import WrongCall

_LONGEST_HISTORY = 20
_MOST_ATTEMPTS = 500


@dataclass(frozen=True)
class AttemptPage:
    # Rows of `attempts`.
    rows: Sequence[Row[*tuple[Any, ...]]]
    next: str | None


class DiagnosisSearch:
    def __init__(self, database: Database, caller: Caller = OPERATOR) -> None:
        """For a user, it is as if there were no jobs but theirs."""
        self._database, self._caller = database, caller

    def page(self, filters: Filters, limit: int, cursor: str | None = None) -> AttemptPage:
        query = _query(filters, cursor)
        query = query if self._caller.is_operator else query.where(owned_by(self._caller))
        with self._database.reading() as connection:
            rows = connection.execute(query.limit(limit + 1)).all()
        last = rows[limit - 1] if len(rows) > limit else None
        return AttemptPage(rows[:limit], f"{last.time}-{last.id}" if last else None)

    def attempts_of(self, workload: Workload, attempt_id: int) -> list[Row[*tuple[Any, ...]]]:
        """Oldest first. Ids and names are used again, and another job begins where the numbers start over."""
        same_id = Filters(job_id=workload.id or "", cluster=workload.cluster or "", user=workload.user)
        jobs: list[list[Row[*tuple[Any, ...]]]] = []
        for row in reversed(self.page(same_id, _MOST_ATTEMPTS).rows):
            if not jobs or (row.number or 1) <= (jobs[-1][-1].number or 1):
                jobs.append([])
            jobs[-1].append(row)
        return next((rows for rows in jobs if any(row.id == attempt_id for row in rows)), [])

    def history(self, attempt_id: int) -> list[Row[*tuple[Any, ...]]]:
        """The latest diagnoses of one attempt, without their bodies."""
        query = select(diagnoses.c.id, diagnoses.c.created, diagnoses.c.provisional)
        query = query.where(diagnoses.c.attempt_id == attempt_id).order_by(diagnoses.c.id.desc())
        with self._database.reading() as connection:
            return list(connection.execute(query.limit(_LONGEST_HISTORY)))

    def records_of(self, page: AttemptPage) -> list[Record]:
        ids = [row.diagnosis_id for row in page.rows]
        with self._database.reading() as connection:
            found = {
                row.id: Record(*row) for row in connection.execute(select_records().where(diagnoses.c.id.in_(ids)))
            }
        return [found[each] for each in ids if each in found]


def _query(filters: Filters, cursor: str | None) -> Select[*tuple[Any, ...]]:
    query = select(attempts)
    time, number = attempts.c.time, attempts.c.id
    if filters.node is not None:
        query = query.join(attempt_nodes).where(attempt_nodes.c.node == filters.node)
        query = query.where(AT_FAULT) if filters.responsible else query
        time, number = attempt_nodes.c.time, attempt_nodes.c.attempt_id
    for name in ("cluster", "user", "cause", "sub_domain", "state"):
        if (value := getattr(filters, name)) is not None:
            query = query.where(attempts.c["user_name" if name == "user" else name] == value)
    if filters.job_id is not None:
        query = query.where(attempts.c.job_id == filters.job_id)
    if (job := filters.job_or_array) is not None:
        # As a subquery, or SQLite would rather walk all jobs in order of time than sort these few.
        tasks = (attempts.c.job_id > f"{job}_") & (attempts.c.job_id < f"{job}_~")
        ids = union_all(*(select(attempts.c.id).where(test) for test in (attempts.c.job_id == job, tasks)))
        query = query.where(attempts.c.id.in_(ids))
    if filters.without_successes:
        query = query.where(attempts.c.cause != "none")
    if filters.since:
        query = query.where(time >= _seconds(filters.since))
    if filters.until:
        query = query.where(time < _seconds(filters.until))
    if cursor:
        if not re.fullmatch(CURSOR_PATTERN, cursor):
            raise WrongCall("the cursor is not one that a page gave as `next`")
        query = query.where(tuple_(time, number) < tuple(map(int, cursor.split("-"))))
    return query.order_by(time.desc(), number.desc())


def _seconds(time: datetime) -> int:
    """Rounded up, as stored times are whole."""
    return -int((datetime.fromtimestamp(0, UTC) - time.replace(tzinfo=time.tzinfo or UTC)).total_seconds() // 1)
