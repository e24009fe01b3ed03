"""What was read of the fleet's NVLink counters."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, select, tuple_

from gpu_attribution.blueprint.core.durations import DAY, HOUR
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.fleet_tables import gpu_slots, link_counts, link_readings
from gpu_attribution.blueprint.store.history.reading import GpuPlacement

# The seconds that one reading covers, and that are weighed.
READING_SECONDS, LOOK_BACK_SECONDS = 6 * HOUR, 7 * DAY


class NvLink(NamedTuple):
    """All of a GPU's links, unless the series tell them apart."""

    cluster: str
    node: str
    address: str
    uuid: str
    link: str


class LinkCount(NamedTuple):
    time: int
    link: NvLink
    errors: float
    recoveries: float


def readings(connection: Connection, since: int, until: int) -> dict[int, int]:
    """When each began, and how many GPUs had counters."""
    own = link_readings.c
    query = select(own.time, own.gpus).where(own.time >= since, own.time <= until - READING_SECONDS).order_by(own.time)
    return {row.time: row.gpus for row in connection.execute(query)}


def counts(connection: Connection, since: int, until: int, links: Sequence[NvLink] | None = None) -> list[LinkCount]:
    own = link_counts.c
    query = select(link_counts).where(own.time >= since, own.time <= until - READING_SECONDS)
    if links is not None:
        query = query.where(tuple_(*(own[name] for name in NvLink._fields)).in_(links))
    return [LinkCount(row[0], NvLink._make(row[1:6]), row[6], row[7]) for row in connection.execute(query).all()]


def save(database: Database, time: int, gpus: int, found: Sequence[LinkCount], slots: Sequence[GpuPlacement]) -> None:
    """A stretch that another process has stored meanwhile stays as it is."""
    with database.writing() as connection:
        reading = database.insert(link_readings).on_conflict_do_nothing().returning(link_readings.c.time)
        if connection.scalar(reading, {"time": time, "gpus": gpus}) is None:
            return
        if found:
            rows = [each._asdict() | each.link._asdict() for each in found]
            connection.execute(link_counts.insert(), rows)
        if slots:
            seen = database.insert(gpu_slots)
            changed = seen.on_conflict_do_update(
                index_elements=list(gpu_slots.primary_key),
                set_={name: seen.excluded[name] for name in ("uuid", "time")},
                where=(gpu_slots.c.uuid != seen.excluded.uuid) & (gpu_slots.c.time < seen.excluded.time),
            )
            connection.execute(changed, [each._asdict() for each in sorted(slots)])


def forget(database: Database, before: int) -> None:
    with database.writing() as connection:
        for table in (link_counts, link_readings):
            connection.execute(delete(table).where(table.c.time < before))
