"""What the store knows that bears on advice to drain a node."""

from sqlalchemy import Connection, func, select

from gpu_attribution.blueprint.store.tables import AT_FAULT, attempt_nodes, attempts

_drains = attempt_nodes.c


def nodes_advised(connection: Connection, cluster: str, since: float, until: float) -> int:
    """How many of a cluster's nodes were to be drained, for jobs that ended in a period."""
    period = _drains.time.between(int(since), int(until))
    query = select(func.count(_drains.node.distinct())).where(AT_FAULT, period, _drains.cluster == cluster, _drains.drain)
    return connection.scalar(query) or 0


def latest_advice(connection: Connection, node: str, cluster: str) -> int | None:
    """The id of the last diagnosis that advises to drain a node."""
    query = select(attempts.c.diagnosis_id).join_from(attempt_nodes, attempts)
    query = query.where(AT_FAULT, _drains.node == node, _drains.cluster == cluster, _drains.drain)
    found: int | None = connection.scalar(query.order_by(_drains.time.desc()).limit(1))
    return found
