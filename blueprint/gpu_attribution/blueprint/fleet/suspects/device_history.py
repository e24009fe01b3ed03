"""The stored history of one node, for its page, and of one GPU, for its vendor."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Row

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.periods import DAY, as_datetime
from gpu_attribution.blueprint.fleet.reliability.availability import returns_to_service
from gpu_attribution.blueprint.fleet.suspects.model import LinkReading, Suspect
from gpu_attribution.blueprint.fleet.suspects.records import GpuSlots, RepairTimes
from gpu_attribution.blueprint.fleet.suspects.repairs import RecordedRepair, recorded_repairs
from gpu_attribution.blueprint.fleet.suspects.survey import latest_survey
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import links, reading, repairs
from gpu_attribution.engine import Gpu
from gpu_attribution.rules.correlation.bursts import BURST_SILENCE

MAX_NODE_EVENTS = 50
MAX_GPU_EVENTS = 2000


@dataclass(frozen=True, kw_only=True)
class NodeEvent:
    time: datetime
    kind: str
    name: str
    summary: str
    count: int
    gpu: Gpu | None
    job_id: str
    diagnosis_id: str
    # Why it no longer counts against the node: `repaired` or `replaced`.
    void: str | None


@dataclass(frozen=True, kw_only=True)
class NodeRecord:
    # The node itself or its parts, where `fleet suspects` lists them.
    suspects: tuple[Suspect, ...]
    # The latest first.
    events: tuple[NodeEvent, ...]
    repairs: tuple[RecordedRepair, ...]
    # When it came back from an outage. This does not clear its history, because a reboot is no repair.
    returns: tuple[datetime, ...]


def node_record(database: Database, config: Config, node: str, cluster: str | None) -> NodeRecord:
    with database.reading() as connection:
        rows = reading.latest_events_of_node(connection, node, cluster, MAX_NODE_EVENTS)
        slots = GpuSlots(reading.gpu_placements(connection, rows[-1].time, 2**62, [node]) if rows else ())
        repair_times = RepairTimes(repairs.list_repairs(connection, name=node))
        clusters = repairs.clusters_of(connection, node)
    survey = latest_survey(database, config, clusters[0] if cluster is None and len(clusters) == 1 else cluster)
    returns = [time for times in returns_to_service(database, 0, cluster, [node]).values() for time in times]
    return NodeRecord(
        suspects=tuple(each for each in survey.suspects if node in each.nodes and each.kind != "switch"),
        events=tuple(_node_event(row, slots, repair_times) for row in rows),
        repairs=tuple(recorded_repairs(database, node, cluster)),
        returns=tuple(map(as_datetime, sorted(returns, reverse=True)[:MAX_NODE_EVENTS])),
    )


def _node_event(row: Row[Any], slots: GpuSlots, repair_times: RepairTimes) -> NodeEvent:
    uuid = row.uuid or slots.uuid_in(row.cluster, row.node, row.address, row.time)
    gpu = Gpu(pci_address=row.address, uuid=uuid, serial=row.serial) if row.address or uuid else None
    if gpu:
        repaired_at = repair_times.last(row.cluster, row.node, row.address, uuid)
    else:
        repaired_at = repair_times.last_of_any_part(row.cluster, row.node)
    void = None
    if slots.has_left(row.cluster, row.node, row.address, uuid, row.time):
        void = "replaced"
    elif row.time < repaired_at:
        void = "repaired"
    columns = {name: row._mapping[name] for name in ("kind", "name", "summary", "count", "job_id")}
    return NodeEvent(time=as_datetime(row.time), gpu=gpu, diagnosis_id=str(row.diagnosis_id), void=void, **columns)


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
    # False if the line did not name the GPU, so the event was attributed by its slot.
    named: bool


@dataclass(frozen=True, kw_only=True)
class GpuHistory:
    uuid: str
    serial: str | None
    model: str | None
    # Where it was last seen.
    node: str
    # The latest events, oldest first, including those from before a repair.
    events: tuple[GpuEvent, ...]
    link_readings: tuple[LinkReading, ...]
    repairs: tuple[datetime, ...]


# The result goes to a vendor, so it names no user, job, account or process, and quotes no note.
def gpu_history(database: Database, name: str) -> GpuHistory | None:
    """`name` is the GPU's UUID or serial number. None if nothing is stored about it."""
    if not name.isprintable():
        return None
    with database.reading() as connection:
        uuid = name if name.startswith("GPU-") else reading.uuid_of_serial(connection, name)
        last_place = repairs.last_place_of(connection, uuid) if uuid else None
        if not (uuid and last_place):
            return None
        its_slots = reading.slots_of_gpu(connection, uuid)
        nodes = {node for _, node, _ in its_slots}
        slots = GpuSlots(reading.gpu_placements(connection, 0, int(time.time()) + DAY, nodes))
        rows = reading.events_of_gpu(connection, uuid, its_slots, MAX_GPU_EVENTS)
        counts = links.counts_of_gpu(connection, uuid)
        all_repairs = repairs.list_repairs(connection)

    def covers_the_gpu(repair: repairs.StoredRepair) -> bool:
        for cluster, node, address in its_slots:
            is_of_slot = (repair.cluster, repair.name) == (cluster, node) and repair.part in ("", address)
            if is_of_slot and slots.uuid_in(cluster, node, address, repair.time) == uuid:
                return True
        return repair.part == uuid

    rows = [row for row in rows if (row.uuid or slots.uuid_in(row.cluster, row.node, row.address, row.time)) == uuid]
    return GpuHistory(
        uuid=uuid,
        serial=next((row.serial for row in reversed(rows) if row.serial), None),
        model=next((row.gpu_model for row in reversed(rows) if row.gpu_model), None),
        node=last_place[1],
        events=tuple(_distinct_events(rows)),
        link_readings=tuple(
            LinkReading(time=as_datetime(start), errors=errors, recoveries=recoveries)
            for start, errors, recoveries in counts
        ),
        repairs=tuple(as_datetime(repair.time) for repair in all_repairs if covers_the_gpu(repair)),
    )


def _distinct_events(rows: Sequence[Row[Any]]) -> Iterator[GpuEvent]:
    """Leaves out repeats, because every job on a shared node finds the same line."""
    last_time: dict[tuple[str, int | None], int] = {}
    for row in rows:
        if row.time - last_time.get((row.name, row.link), -BURST_SILENCE) > BURST_SILENCE:
            copied = ("name", "summary", "count", "node", "link", "unit", "detail", "driver_version")
            columns = {name: row._mapping[name] for name in copied}
            yield GpuEvent(time=as_datetime(row.time), pci_address=row.address, named=bool(row.uuid), **columns)
        last_time[row.name, row.link] = row.time
