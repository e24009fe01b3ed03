"""Counts over many jobs, from the sums that are kept as diagnoses are stored."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    cast,
    func,
    select,
)

from gpu_attribution.blueprint.core.callers import Caller
from gpu_attribution.blueprint.core.durations import DAY, HOUR
from gpu_attribution.blueprint.store.attempt_rows import owned_by
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.tables import (
    attempts,
    counters,
    totals,
)
from gpu_attribution.engine import Diagnosis


class Total(NamedTuple):
    time: int
    sub_domain: str
    cause: str
    gaps: str
    jobs: int
    gpu_seconds: float


def totals_since(database: Database, span: int, since: int, cluster: str | None) -> list[Total]:
    """For each hour or each day, as `span` says."""
    keys = [totals.c[name] for name in Total._fields[:4]]
    query = select(*keys, cast(func.sum(totals.c.jobs), BigInteger), func.sum(totals.c.gpu_seconds))
    query = query.where(totals.c.span == span, totals.c.time >= since, totals.c.jobs > 0)
    query = query if cluster is None else query.where(totals.c.cluster == cluster)
    with database.reading() as connection:
        return list(map(Total._make, connection.execute(query.group_by(*keys))))


def user_totals_since(database: Database, user: Caller, span: int, since: int, cluster: str | None) -> list[Total]:
    """No sums are kept for each user, so these are made from their jobs."""
    bar = (attempts.c.time - attempts.c.time % span).label("bar")
    keys = [bar, *(attempts.c[name] for name in Total._fields[1:4])]
    query = select(*keys, func.count(), func.sum(attempts.c.gpu_seconds)).where(
        owned_by(user), attempts.c.time >= since
    )
    query = query if cluster is None else query.where(attempts.c.cluster == cluster)
    with database.reading() as connection:
        return list(map(Total._make, connection.execute(query.group_by(*keys))))


def user_clusters(database: Database, user: Caller) -> list[str]:
    with database.reading() as connection:
        return sorted(connection.scalars(select(attempts.c.cluster).where(owned_by(user)).distinct()))


def clusters(database: Database) -> list[str]:
    """Every one that has a job; the empty name among them, for jobs of no cluster."""
    query = select(totals.c.cluster).where(totals.c.span == DAY, totals.c.jobs > 0).distinct()
    with database.reading() as connection:
        return sorted(connection.scalars(query))


VERDICTS, COLLECTOR_ERRORS, DURATIONS, SECONDS = "verdicts", "collector_errors", "durations", "seconds"
BUCKETS = ("0.05", "0.25", "1", "5", "15", "60", "300", "+Inf")


def counter_increments(diagnosis: Diagnosis, seconds: float | None) -> list[dict[str, Any]]:
    """In one order for all writers, so that two cannot each hold a row that the other needs."""
    counts = [(VERDICTS, f"{diagnosis.sub_domain} {diagnosis.cause}", 1.0)]
    counts += {(COLLECTOR_ERRORS, entry.collector, 1.0) for entry in diagnosis.coverage if entry.status == "error"}
    if seconds is not None:
        counts += [(DURATIONS, next(each for each in BUCKETS if seconds <= float(each)), 1), (SECONDS, "", seconds)]
    return [{"name": name, "label": label, "value": value} for name, label, value in sorted(counts)]


def read_counts(database: Database) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {name: {} for name in (VERDICTS, COLLECTOR_ERRORS, DURATIONS, SECONDS)}
    with database.reading() as connection:
        for row in connection.execute(select(counters).where(counters.c.name.in_(found))):
            found[row.name][row.label] = row.value
    return found


_TOTALLED_BY = ("cluster", "sub_domain", "cause", "gaps")


def changes_to_totals(before: Mapping[Any, Any] | None, after: Mapping[Any, Any] | None) -> list[dict[str, Any]]:
    """In one order for all writers, so that two cannot each hold a row that the other needs."""
    changes = [
        {"span": span, "time": row["time"] - row["time"] % span, **{name: row[name] for name in _TOTALLED_BY}}
        | {"jobs": sign, "gpu_seconds": sign * row["gpu_seconds"]}
        for row, sign in ((before, -1), (after, 1))
        if row
        for span in (HOUR, DAY)
    ]
    return sorted(changes, key=lambda change: tuple(change.values()))
