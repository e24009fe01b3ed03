"""Counts over many jobs, from the sums that are kept as diagnoses are stored."""

from typing import NamedTuple

from sqlalchemy import BigInteger, cast, func, select

from gpu_attribution.blueprint.core.callers import Caller
from gpu_attribution.blueprint.core.durations import DAY
from gpu_attribution.blueprint.store.attempt_rows import owned_by
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.tables import attempts, totals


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


def own_totals_since(database: Database, user: Caller, span: int, since: int, cluster: str | None) -> list[Total]:
    """No sums are kept for each user, so these are made from their jobs."""
    bar = (attempts.c.time - attempts.c.time % span).label("bar")
    keys = [bar, *(attempts.c[name] for name in Total._fields[1:4])]
    query = select(*keys, func.count(), func.sum(attempts.c.gpu_seconds)).where(
        owned_by(user), attempts.c.time >= since
    )
    query = query if cluster is None else query.where(attempts.c.cluster == cluster)
    with database.reading() as connection:
        return list(map(Total._make, connection.execute(query.group_by(*keys))))


def own_clusters(database: Database, user: Caller) -> list[str]:
    with database.reading() as connection:
        return sorted(connection.scalars(select(attempts.c.cluster).where(owned_by(user)).distinct()))


def clusters(database: Database) -> list[str]:
    """Every one that has a job; the empty name among them, for jobs of no cluster."""
    query = select(totals.c.cluster).where(totals.c.span == DAY, totals.c.jobs > 0).distinct()
    with database.reading() as connection:
        return sorted(connection.scalars(query))
