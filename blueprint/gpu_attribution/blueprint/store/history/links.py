"""Stores and reads the fleet's NVLink error counters. One reading holds how much they rose in six hours."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, select, tuple_

from gpu_attribution.blueprint.core.periods import DAY, HOUR
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.fleet_tables import gpu_slots, link_counts, link_readings
from gpu_attribution.blueprint.store.history.reading import GpuPlacement

READING_SECONDS = 6 * HOUR
# How far back readings are fetched and compared.
LOOK_BACK_SECONDS = 7 * DAY


class NvLink(NamedTuple):
    """One link of a GPU; or all of its links together, with an empty `link`, if the series do not separate them."""

    cluster: str
    node: str
    address: str
    uuid: str
    link: str


class LinkCount(NamedTuple):
    """How much a link's counters rose in the reading that began at `time`."""

    time: int
    link: NvLink
    errors: float
    recoveries: float


def readings(connection: Connection, since: int, until: int) -> dict[int, int]:
    """For the start of each reading, how many GPUs had counters."""
    column = link_readings.c
    query = select(link_readings).where(column.time >= since, column.time <= until - READING_SECONDS)
    return {row.time: row.gpus for row in connection.execute(query.order_by(column.time))}


def counts(connection: Connection, since: int, until: int, links: Sequence[NvLink] | None = None) -> list[LinkCount]:
    column = link_counts.c
    query = select(link_counts).where(column.time >= since, column.time <= until - READING_SECONDS)
    if links is not None:
        query = query.where(tuple_(*column[NvLink._fields]).in_(links))
    return [LinkCount(row[0], NvLink._make(row[1:6]), row[6], row[7]) for row in connection.execute(query).all()]


def counts_of_gpu(connection: Connection, uuid: str) -> list[tuple[int, float, float]]:
    """The time, errors and recoveries of each reading, summed over the GPU's links."""
    column = link_counts.c
    query = select(column.time, func.sum(column.errors), func.sum(column.recoveries)).where(column.uuid == uuid)
    return [(row[0], row[1], row[2]) for row in connection.execute(query.group_by(column.time).order_by(column.time))]


def save(database: Database, time: int, gpus: int, found: Sequence[LinkCount], slots: Sequence[GpuPlacement]) -> None:
    """Stores one reading, unless another process has stored it meanwhile."""
    with database.writing() as connection:
        reading = database.insert(link_readings).on_conflict_do_nothing().returning(link_readings.c.time)
        if connection.scalar(reading, {"time": time, "gpus": gpus}) is None:
            return
        if found:
            connection.execute(link_counts.insert(), [each._asdict() | each.link._asdict() for each in found])
        if slots:
            old, new = gpu_slots.c, database.insert(gpu_slots).excluded
            upsert = database.upsert(gpu_slots, ("uuid", "time"), where=(old.uuid != new.uuid) & (old.time < new.time))
            connection.execute(upsert, [each._asdict() for each in sorted(slots)])


def forget(database: Database, before: int) -> None:
    with database.writing() as connection:
        for table in (link_counts, link_readings):
            connection.execute(delete(table).where(table.c.time < before))
