"""Totals of jobs and GPU time, and the counters of /metrics, updated with each diagnosis.

The counters are in the database because every process adds to them. Rows are sorted before they are written, so
that all writers lock them in the same order and cannot deadlock.
"""

from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, cast, func, select

from gpu_attribution.blueprint.core.callers import Caller
from gpu_attribution.blueprint.core.periods import DAY, HOUR
from gpu_attribution.blueprint.store.attempt_rows import Values, owned_by
from gpu_attribution.blueprint.store.database import Database, equals_if_given
from gpu_attribution.blueprint.store.tables import attempts, counters, totals
from gpu_attribution.engine import Diagnosis

# The names of the counters.
VERDICTS, COLLECTOR_ERRORS, DURATIONS, SECONDS = "verdicts", "collector_errors", "durations", "seconds"
# The upper bounds of the histogram of how long a diagnosis takes, in seconds.
BUCKETS = ("0.05", "0.25", "1", "5", "15", "60", "300", "+Inf")

_TOTALLED_BY = ("cluster", "sub_domain", "cause", "gaps")


class Total(NamedTuple):
    """The jobs of one hour or day that share a verdict."""

    time: int
    sub_domain: str
    cause: str
    gaps: str
    jobs: int
    gpu_seconds: float


def changes_to_totals(removed: Iterable[Values], added: Iterable[Values]) -> list[dict[str, Any]]:
    """The rows to add to `totals` when these rows of `attempts` are removed and added."""
    changes = []
    for rows, sign in ((removed, -1), (added, 1)):
        for row, span in product(rows, (HOUR, DAY)):
            period = {"span": span, "time": row["time"] - row["time"] % span}
            amounts = {"jobs": sign, "gpu_seconds": sign * row["gpu_seconds"]}
            changes.append(period | {name: row[name] for name in _TOTALLED_BY} | amounts)
    return sorted(changes, key=lambda change: tuple(change.values()))


def totals_since(database: Database, caller: Caller, span: int, since: int, cluster: str | None) -> list[Total]:
    """`span` is HOUR or DAY. No sums are stored for each user, so a user's are computed from `attempts`."""
    start: ColumnElement[int]
    jobs: ColumnElement[int]
    is_counted: ColumnElement[bool]
    if caller.is_operator:
        table, start, jobs = totals, totals.c.time, cast(func.sum(totals.c.jobs), BigInteger)
        is_counted = (totals.c.span == span) & (totals.c.jobs > 0)
    else:
        table, start, jobs = attempts, (attempts.c.time - attempts.c.time % span).label("span_start"), func.count()
        is_counted = owned_by(caller)
    keys = [start, *table.c["sub_domain", "cause", "gaps"]]
    query = select(*keys, jobs, func.sum(table.c.gpu_seconds)).group_by(*keys)
    query = query.where(is_counted, table.c.time >= since, equals_if_given(table.c.cluster, cluster))
    return list(map(Total._make, database.rows(query)))


def clusters(database: Database) -> list[str]:
    """Every cluster that has a job. Jobs without a cluster count under the empty name."""
    query = select(totals.c.cluster).where(totals.c.span == DAY, totals.c.jobs > 0).distinct()
    return sorted(database.scalars(query))


def user_clusters(database: Database, user: Caller) -> list[str]:
    return sorted(database.scalars(select(attempts.c.cluster).where(owned_by(user)).distinct()))


def counter_increments(diagnosis: Diagnosis, seconds: float | None) -> list[dict[str, Any]]:
    """The rows to add to `counters` for a diagnosis that took so many seconds."""
    counts = [(VERDICTS, f"{diagnosis.sub_domain} {diagnosis.cause}", 1.0)]
    counts += {(COLLECTOR_ERRORS, entry.collector, 1.0) for entry in diagnosis.coverage if entry.status == "error"}
    if seconds is not None:
        bucket = next(each for each in BUCKETS if seconds <= float(each))
        counts += [(DURATIONS, bucket, 1), (SECONDS, "", seconds)]
    return [{"name": name, "label": label, "value": value} for name, label, value in sorted(counts)]


def read_counts(database: Database) -> dict[str, dict[str, float]]:
    """Each counter's values, by label."""
    found: dict[str, dict[str, float]] = {name: {} for name in (VERDICTS, COLLECTOR_ERRORS, DURATIONS, SECONDS)}
    for row in database.rows(select(counters).where(counters.c.name.in_(found))):
        found[row.name][row.label] = row.value
    return found
