"""The nodes that were blamed for a job, and have not proved themselves since."""

from sqlalchemy import func, select

from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.tables import AT_FAULT, attempt_nodes, attempts

_nodes = attempt_nodes.c


def unproven(database: Database, since: int, cluster: str | None) -> dict[tuple[str, str], int]:
    """By cluster and node, the time of the last fault, if no job that began later has succeeded there."""
    faults = select(_nodes.cluster, _nodes.node, func.max(_nodes.time).label("last")).where(AT_FAULT, _nodes.time >= since)
    latest = faults.group_by(_nodes.cluster, _nodes.node).subquery()
    same = (_nodes.node == latest.c.node, _nodes.cluster == latest.c.cluster, _nodes.time > latest.c.last)
    passed = (_nodes.cause == "none", attempts.c.state == "pass", attempts.c.started >= latest.c.last)
    query = select(latest).where(~select(_nodes.time).join_from(attempt_nodes, attempts).where(*same, *passed).exists())
    query = query if cluster is None else query.where(latest.c.cluster == cluster)
    with database.reading() as connection:
        return {(row.cluster, row.node): row.last for row in connection.execute(query)}
