"""One GPU's history, for its vendor. It names no user, job, account or process, and quotes no note."""

import time
from dataclasses import dataclass
from datetime import datetime

from gpu_attribution.blueprint.core.durations import DAY
from gpu_attribution.blueprint.core.periods import as_datetime
from gpu_attribution.blueprint.fleet.suspects.identity import GpuSlots
from gpu_attribution.blueprint.fleet.suspects.model import LinkReading
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import gpu, reading, repairs
from gpu_attribution.rules.correlation.bursts import BURST_SILENCE

MAX_EVENTS = 2000


@dataclass(frozen=True, kw_only=True)
class GpuEvent:
    time: datetime
    name: str
    summary: str
    count: int
    node: str
    pci_address: str | None
    link: int | None
    unit: str | None
    detail: str | None
    driver_version: str | None
    # False if the line did not name the GPU, and this is the one that was last named in its slot.
    named: bool


@dataclass(frozen=True, kw_only=True)
class GpuHistory:
    uuid: str
    serial: str | None
    model: str | None
    # Where it was last seen.
    node: str
    # The latest, oldest first, also those before a repair.
    events: tuple[GpuEvent, ...]
    link_readings: tuple[LinkReading, ...]
    repairs: tuple[datetime, ...]


def gpu_history(database: Database, name: str) -> GpuHistory | None:
    """By its UUID or its serial number."""
    if not name.isprintable():
        return None
    with database.reading() as connection:
        uuid = name if name.startswith("GPU-") else gpu.uuid_of_serial(connection, name)
        if not uuid or not (place := repairs.last_place_of(connection, uuid)):
            return None
        slots = gpu.slots_of_gpu(connection, uuid)
        sightings = reading.gpu_placements(connection, 0, int(time.time()) + DAY, {node for _, node, _ in slots})
        rows, known = gpu.events_of_gpu(connection, uuid, slots, MAX_EVENTS), GpuSlots(sightings)
        rows = [
            row for row in rows if (row.uuid or known.uuid_in(row.cluster, row.node, row.address, row.time)) == uuid
        ]
        counts = gpu.link_counts_of_gpu(connection, uuid)
        mended = [
            each.time
            for each in repairs.list_repairs(connection)
            if each.part == uuid
            or any(
                (each.cluster, each.name) == (cluster, node)
                and each.part in ("", address)
                and known.uuid_in(cluster, node, address, each.time) == uuid
                for cluster, node, address in slots
            )
        ]
    events, last = [], dict[tuple[str, int | None], int]()
    for row in rows:
        # Each job on a shared node finds the same line.
        if row.time - last.get((row.name, row.link), -BURST_SILENCE) > BURST_SILENCE:
            plain = {
                name: row._mapping[name] for name in ("name", "summary", "count", "node", "link", "unit", "detail")
            }
            more = {"pci_address": row.address, "driver_version": row.driver_version, "named": bool(row.uuid)}
            events.append(GpuEvent(time=as_datetime(row.time), **plain, **more))
        last[row.name, row.link] = row.time
    return GpuHistory(
        uuid=uuid,
        serial=next((row.serial for row in reversed(rows) if row.serial), None),
        model=next((row.gpu_model for row in reversed(rows) if row.gpu_model), None),
        node=place[1],
        events=tuple(events),
        link_readings=tuple(LinkReading(time=as_datetime(at), errors=e, recoveries=r) for at, e, r in counts),
        repairs=tuple(map(as_datetime, mended)),
    )
