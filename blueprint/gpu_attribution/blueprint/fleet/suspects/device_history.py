"""The history of one node, as its page and its API route show it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Row

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.periods import as_datetime
from gpu_attribution.blueprint.fleet.reliability.availability import returns_to_service
from gpu_attribution.blueprint.fleet.suspects.model import Suspect
from gpu_attribution.blueprint.fleet.suspects.records import GpuSlots, RepairTimes
from gpu_attribution.blueprint.fleet.suspects.repairs import RecordedRepair, recorded_repairs
from gpu_attribution.blueprint.fleet.suspects.survey import latest_survey
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import reading, repairs
from gpu_attribution.engine import Gpu

MAX_NODE_EVENTS = 50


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
