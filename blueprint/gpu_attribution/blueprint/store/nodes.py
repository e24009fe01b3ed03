"""What the stored diagnoses say about one node."""

from dataclasses import dataclass

from sqlalchemy import func, select

from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.tables import AFFECTED, RESPONSIBLE, attempt_nodes


@dataclass(frozen=True)
class Fault:
    cause: str
    gpu: str | None
    jobs: int
    last: int


@dataclass(frozen=True)
class NodeHistory:
    jobs: int
    failed: int
    affected: int
    responsible: int
    first: int
    last: int
    # The latest first.
    faults: list[Fault]


def node_history(database: Database, node: str) -> NodeHistory | None:
    own, count = attempt_nodes.c, func.count()
    parts = (own.cause != "none", own.role == AFFECTED, own.role == RESPONSIBLE)
    sums = select(count, *map(count.filter, parts), func.min(own.time), func.max(own.time)).where(own.node == node)
    faults = (
        select(own.cause, own.gpu, count, func.max(own.time))
        .where(own.node == node, own.role == RESPONSIBLE)
        .group_by(own.cause, own.gpu)
        .order_by(func.max(own.time).desc(), own.cause)
    )
    with database.reading() as connection:
        jobs, failed, affected, responsible, first, last = list(connection.execute(sums).one())
        found = [Fault(*row) for row in connection.execute(faults)]
    return NodeHistory(jobs, failed, affected, responsible, first, last, found) if jobs else None
