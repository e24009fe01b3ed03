"""All that is stored of one GPU, or of one node's."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, Row, and_, func, or_, select

from gpu_attribution.blueprint.store.fleet_tables import device_events, gpu_slots, link_counts
from gpu_attribution.blueprint.store.tables import attempts

_own = device_events.c
# A cluster, a node and a PCI address.
Slot = tuple[str, str, str | None]


def uuid_of_serial(connection: Connection, serial: str) -> str | None:
    """None if several GPUs bear it, as those of one board may."""
    found = connection.scalars(select(_own.uuid).where(_own.serial == serial, _own.uuid.is_not(None)).distinct()).all()
    return found[0] if len(found) == 1 else None


def slots_of_gpu(connection: Connection, uuid: str) -> list[Slot]:
    logged = select(_own.cluster, _own.node, _own.address).where(_own.uuid == uuid)
    scraped = select(gpu_slots.c.cluster, gpu_slots.c.node, gpu_slots.c.address).where(gpu_slots.c.uuid == uuid)
    return [(row.cluster, row.node, row.address) for row in connection.execute(logged.union(scraped))]


def events_of_gpu(connection: Connection, uuid: str, slots: Collection[Slot], most: int) -> Sequence[Row[Any]]:
    """Oldest first: those that name it, and those that name no GPU in a slot that it has been in."""
    unnamed = (
        and_(_own.cluster == cluster, _own.node == node, _own.address == address, _own.uuid.is_(None))
        for cluster, node, address in slots
        if address
    )
    query = select(device_events).where(or_(_own.uuid == uuid, *unnamed))
    return connection.execute(query.order_by(_own.time.desc(), _own.number.desc()).limit(most)).all()[::-1]


def link_counts_of_gpu(connection: Connection, uuid: str) -> list[tuple[int, float, float]]:
    own = link_counts.c
    query = select(own.time, func.sum(own.errors), func.sum(own.recoveries)).where(own.uuid == uuid)
    return [(row[0], row[1], row[2]) for row in connection.execute(query.group_by(own.time).order_by(own.time))]


def latest_events_of_node(connection: Connection, node: str, cluster: str | None, most: int) -> Sequence[Row[Any]]:
    """The latest first, each with the job that it came in."""
    query = select(device_events, attempts.c.job_id, attempts.c.diagnosis_id).join_from(device_events, attempts)
    query = query.where(_own.node == node, *(() if cluster is None else [_own.cluster == cluster]))
    return connection.execute(query.order_by(_own.time.desc()).limit(most)).all()
