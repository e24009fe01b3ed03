"""What the stored diagnoses say about nodes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, func, select

from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import repairs
from gpu_attribution.blueprint.store.tables import AFFECTED, AT_FAULT, RESPONSIBLE, attempt_nodes, attempts

_own = attempt_nodes.c
_MOST_FAULTS_WEIGHED = 500
_MOST_NODES_WEIGHED = 40


@dataclass(frozen=True)
class Fault:
    cause: str
    gpu: str | None
    jobs: int
    last: int


@dataclass(frozen=True)
class NodeHistory:
    clusters: list[str]
    jobs: int
    failed: int
    affected: int
    responsible: int
    first: int
    last: int
    # The latest first.
    faults: list[Fault]


class BlamedNode(NamedTuple):
    """A node, with the latest fault that it was blamed for."""

    node: str
    cluster: str
    cause: str
    gpu: str | None
    time: int
    drain: bool
    job_id: str
    diagnosis_id: int
    faults: int
    # Whether a job has succeeded on it since.
    worked_since: bool


def node_history(database: Database, node: str, cluster: str | None = None) -> NodeHistory | None:
    count = func.count()
    parts = (_own.cause != "none", _own.role == AFFECTED, _own.role == RESPONSIBLE)
    sums = select(_own.cluster, count, *map(count.filter, parts), func.min(_own.time), func.max(_own.time))
    faults = select(_own.cause, _own.gpu, count, func.max(_own.time)).where(_own.node == node, AT_FAULT)
    faults = faults if cluster is None else faults.where(_own.cluster == cluster)
    with database.reading() as connection:
        every: list[list[Any]] = [
            list(row) for row in connection.execute(sums.where(_own.node == node).group_by(_own.cluster))
        ]
        found = connection.execute(faults.group_by(_own.cause, _own.gpu).order_by(func.max(_own.time).desc())).all()
    if not (rows := [row for row in every if cluster in (None, row[0])]):
        return None
    _, jobs, failed, affected, responsible, first, last = zip(*rows, strict=True)
    counts, clusters = (sum(jobs), sum(failed), sum(affected), sum(responsible)), sorted(str(row[0]) for row in every)
    return NodeHistory(clusters, *counts, min(first), max(last), [Fault(*row) for row in found])


def node_roles(database: Database, node: str, attempt_ids: list[int]) -> dict[int, int]:
    query = select(_own.attempt_id, _own.role).where(_own.node == node, _own.attempt_id.in_(attempt_ids))
    with database.reading() as connection:
        return {row.attempt_id: row.role for row in connection.execute(query)}


def recently_blamed(database: Database, since: int, cluster: str | None, most: int) -> list[BlamedNode]:
    """Of the nodes blamed most lately and not repaired since, first those on which nothing has succeeded since."""
    columns = (_own.node, _own.cluster, _own.cause, _own.gpu, _own.time, _own.drain)
    query = select(*columns, attempts.c.job_id, attempts.c.diagnosis_id).join_from(attempt_nodes, attempts)
    query = query.where(AT_FAULT, _own.time >= since).order_by(_own.time.desc())
    query = query if cluster is None else query.where(_own.cluster == cluster)
    with database.reading() as connection:
        repaired = {(each.name, each.cluster): each.time for each in repairs.listed(connection, since)}
        rows = connection.execute(query.limit(_MOST_FAULTS_WEIGHED)).all()
        rows = [row for row in rows if row.time > repaired.get((row.node, row.cluster), 0)]
        latest = {(row.node, row.cluster): row for row in reversed(rows)}
        recent = sorted(latest.values(), key=lambda row: -row.time)[:_MOST_NODES_WEIGHED]
        found = [
            BlamedNode._make(
                (*row, *_record(connection, row.node, row.cluster, repaired.get(row[:2], since), row.time))
            )
            for row in recent
        ]
    return sorted(found, key=lambda each: (each.worked_since, each.worked_since and -each.faults, -each.time))[:most]


def _record(connection: Connection, node: str, cluster: str, since: int, last_fault: int) -> tuple[int, bool]:
    own = (_own.node == node, _own.cluster == cluster)
    faults = select(func.count()).where(*own, _own.time >= since, AT_FAULT)
    # A job that was already running at the fault says little of the node's state after it.
    later = (_own.time > last_fault, _own.cause == "none", attempts.c.state == "pass", attempts.c.started >= last_fault)
    worked = select(_own.time).join_from(attempt_nodes, attempts).where(*own, *later).limit(1)
    return connection.scalar(faults) or 0, connection.scalar(worked) is not None


_nodes = attempt_nodes.c


def unresolved_faults(database: Database, since: int, cluster: str | None) -> dict[tuple[str, str], int]:
    """By cluster and node, the time of the last fault, if no job that began later has succeeded there."""
    faults = select(_nodes.cluster, _nodes.node, func.max(_nodes.time).label("last")).where(
        AT_FAULT, _nodes.time >= since
    )
    latest = faults.group_by(_nodes.cluster, _nodes.node).subquery()
    same = (_nodes.node == latest.c.node, _nodes.cluster == latest.c.cluster, _nodes.time > latest.c.last)
    passed = (_nodes.cause == "none", attempts.c.state == "pass", attempts.c.started >= latest.c.last)
    query = select(latest).where(~select(_nodes.time).join_from(attempt_nodes, attempts).where(*same, *passed).exists())
    query = query if cluster is None else query.where(latest.c.cluster == cluster)
    with database.reading() as connection:
        return {(row.cluster, row.node): row.last for row in connection.execute(query)}


_drains = attempt_nodes.c


def count_drained_nodes(connection: Connection, cluster: str, since: float, until: float) -> int:
    """How many of a cluster's nodes were to be drained, for jobs that ended in a period."""
    period = _drains.time.between(int(since), int(until))
    query = select(func.count(_drains.node.distinct())).where(
        AT_FAULT, period, _drains.cluster == cluster, _drains.drain
    )
    return connection.scalar(query) or 0


def latest_drain_diagnosis(connection: Connection, node: str, cluster: str) -> int | None:
    """The id of the last diagnosis that advises to drain a node."""
    query = select(attempts.c.diagnosis_id).join_from(attempt_nodes, attempts)
    query = query.where(AT_FAULT, _drains.node == node, _drains.cluster == cluster, _drains.drain)
    found: int | None = connection.scalar(query.order_by(_drains.time.desc()).limit(1))
    return found
