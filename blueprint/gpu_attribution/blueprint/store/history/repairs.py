"""The repairs that operators have recorded."""

import time
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, insert, select

from gpu_attribution.blueprint.store.database import Database, equals_if_given
from gpu_attribution.blueprint.store.fleet_tables import device_events, gpu_slots, link_counts, repairs
from gpu_attribution.blueprint.store.tables import attempt_nodes


class StoredRepair(NamedTuple):
    id: int
    cluster: str
    name: str
    part: str
    time: int
    recorded: int
    note: str | None


def add(database: Database, cluster: str, name: str, part: str, moment: int, note: str | None) -> StoredRepair:
    values = {"cluster": cluster, "name": name, "part": part, "time": moment, "recorded": int(time.time())}
    with database.writing() as connection:
        return StoredRepair._make(connection.execute(insert(repairs).returning(repairs), values | {"note": note}).one())


def remove(database: Database, repair_id: int) -> bool:
    return bool(database.execute(delete(repairs).where(repairs.c.id == repair_id)))


def list_repairs(
    connection: Connection, since: int = 0, until: int = 2**62, name: str | None = None
) -> list[StoredRepair]:
    """Oldest first."""
    query = select(repairs).where(repairs.c.time >= since, repairs.c.time < until)
    query = query.where(equals_if_given(repairs.c.name, name))
    return [StoredRepair._make(row) for row in connection.execute(query.order_by(repairs.c.time, repairs.c.id))]


def clusters_of(connection: Connection, node: str) -> list[str]:
    """The clusters in which a node of this name ran a job, or else those in which its metrics were read."""
    for table in (attempt_nodes, gpu_slots, link_counts):
        if found := connection.scalars(select(table.c.cluster).where(table.c.node == node).distinct()).all():
            return sorted(found)
    return []


def last_place_of(connection: Connection, uuid: str) -> tuple[str, str] | None:
    """The cluster and the node in which a GPU was last seen."""
    places = []
    for table in (device_events, gpu_slots, link_counts):
        query = select(table.c.time, table.c.cluster, table.c.node).where(table.c.uuid == uuid)
        if row := connection.execute(query.order_by(table.c.time.desc()).limit(1)).first():
            places.append((row.time, row.cluster, row.node))
    return max(places)[1:] if places else None


def version(connection: Connection) -> tuple[int, ...]:
    """A value that changes whenever a repair is recorded or removed."""
    return tuple(connection.execute(select(func.count(), func.max(repairs.c.id))).one())
