"""Queries about nodes: their jobs, the faults that they were blamed for, and drain advice."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, func, select

from gpu_attribution.blueprint.store.database import Database, equals_if_given
from gpu_attribution.blueprint.store.history import repairs
from gpu_attribution.blueprint.store.tables import AFFECTED, AT_FAULT, RESPONSIBLE, attempt_nodes, attempts

_nodes = attempt_nodes.c
# `recently_blamed` considers only this many of the latest faults, and of the nodes in them.
_MAX_RECENT_FAULTS = 500
_MAX_RECENT_NODES = 40


@dataclass(frozen=True)
class Fault:
    """How many jobs one cause on one GPU has ended, and when the last did."""

    cause: str
    gpu: str | None
    jobs: int
    last: int


@dataclass(frozen=True)
class NodeHistory:
    """Counts of the jobs that ran on a node."""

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
    """None if no stored job ran on the node. `clusters` lists all that have such a node."""
    count, last = func.count(), func.max(_nodes.time)
    sums = select(
        _nodes.cluster,
        count.label("jobs"),
        count.filter(_nodes.cause != "none").label("failed"),
        count.filter(_nodes.role == AFFECTED).label("affected"),
        count.filter(_nodes.role == RESPONSIBLE).label("responsible"),
        func.min(_nodes.time).label("first"),
        last.label("last"),
    )
    faults = select(_nodes.cause, _nodes.gpu, count, last).where(
        _nodes.node == node, AT_FAULT, equals_if_given(_nodes.cluster, cluster)
    )
    by_cluster = database.rows(sums.where(_nodes.node == node).group_by(_nodes.cluster))
    fault_rows = database.rows(faults.group_by(_nodes.cause, _nodes.gpu).order_by(last.desc()))
    rows = [row for row in by_cluster if cluster in (None, row.cluster)]
    if not rows:
        return None
    return NodeHistory(
        clusters=sorted(row.cluster for row in by_cluster),
        jobs=sum(row.jobs for row in rows),
        failed=sum(row.failed for row in rows),
        affected=sum(row.affected for row in rows),
        responsible=sum(row.responsible for row in rows),
        first=min(row.first for row in rows),
        last=max(row.last for row in rows),
        faults=[Fault(*row) for row in fault_rows],
    )


def node_roles(database: Database, node: str, attempt_ids: list[int]) -> dict[int, int]:
    """The node's role in each of these attempts: QUIET, AFFECTED or RESPONSIBLE."""
    query = select(_nodes.attempt_id, _nodes.role).where(_nodes.node == node, _nodes.attempt_id.in_(attempt_ids))
    return {row.attempt_id: row.role for row in database.rows(query)}


def recently_blamed(database: Database, since: int, cluster: str | None, limit: int) -> list[BlamedNode]:
    """The nodes blamed last and not repaired. Those with no success since come first."""
    columns = (_nodes.node, _nodes.cluster, _nodes.cause, _nodes.gpu, _nodes.time, _nodes.drain)
    query = select(*columns, attempts.c.job_id, attempts.c.diagnosis_id).join_from(attempt_nodes, attempts)
    query = query.where(AT_FAULT, _nodes.time >= since, equals_if_given(_nodes.cluster, cluster))
    found = []
    with database.reading() as connection:
        repaired = {(each.name, each.cluster): each.time for each in repairs.list_repairs(connection, since)}
        rows = connection.execute(query.order_by(_nodes.time.desc()).limit(_MAX_RECENT_FAULTS)).all()
        rows = [row for row in rows if row.time > repaired.get((row.node, row.cluster), 0)]
        latest = {(row.node, row.cluster): row for row in reversed(rows)}
        for row in sorted(latest.values(), key=lambda row: -row.time)[:_MAX_RECENT_NODES]:
            counted_from = repaired.get((row.node, row.cluster), since)
            faults = select(func.count()).where(
                _nodes.node == row.node, _nodes.cluster == row.cluster, _nodes.time >= counted_from, AT_FAULT
            )
            success = connection.scalar(_successes_after(row.time, row.node, row.cluster).limit(1))
            found.append(BlamedNode._make((*row, connection.scalar(faults) or 0, success is not None)))
    return sorted(found, key=lambda each: (each.worked_since, each.worked_since and -each.faults, -each.time))[:limit]


def unresolved_faults(database: Database, since: int, cluster: str | None) -> dict[tuple[str, str], int]:
    """Each node's last fault, by cluster and node, unless a job has succeeded there since."""
    faults = select(_nodes.cluster, _nodes.node, func.max(_nodes.time).label("last"))
    latest = faults.where(AT_FAULT, _nodes.time >= since).group_by(_nodes.cluster, _nodes.node).subquery()
    successes = _successes_after(latest.c.last, latest.c.node, latest.c.cluster)
    query = select(latest).where(~successes.exists(), equals_if_given(latest.c.cluster, cluster))
    return {(row.cluster, row.node): row.last for row in database.rows(query)}


def count_drained_nodes(connection: Connection, cluster: str, since: float, until: float) -> int:
    """How many of a cluster's nodes were to be drained, for jobs that ended in a period."""
    period = _nodes.time.between(int(since), int(until))
    query = select(func.count(_nodes.node.distinct())).where(AT_FAULT, period, _nodes.cluster == cluster, _nodes.drain)
    return connection.scalar(query) or 0


def latest_drain_diagnosis(database: Database, node: str, cluster: str) -> int | None:
    """The id of the last diagnosis that advises to drain a node."""
    query = select(attempts.c.diagnosis_id).join_from(attempt_nodes, attempts)
    query = query.where(AT_FAULT, _nodes.node == node, _nodes.cluster == cluster, _nodes.drain)
    row = database.first(query.order_by(_nodes.time.desc()).limit(1))
    return row.diagnosis_id if row else None


def _successes_after(fault_time: Any, node: Any, cluster: Any) -> Select[Any]:
    """A job that was already running at the fault says little about the node after it."""
    query = select(_nodes.time).join_from(attempt_nodes, attempts)
    query = query.where(_nodes.node == node, _nodes.cluster == cluster, _nodes.time > fault_time)
    return query.where(_nodes.cause == "none", attempts.c.state == "pass", attempts.c.started >= fault_time)
