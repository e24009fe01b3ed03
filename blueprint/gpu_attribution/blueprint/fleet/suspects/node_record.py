"""The history of one node, for its page and its route."""

from dataclasses import dataclass
from datetime import datetime

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.periods import as_datetime
from gpu_attribution.blueprint.fleet.reliability.availability import returns_to_service
from gpu_attribution.blueprint.fleet.suspects.identity import GpuSlots, RepairTimes
from gpu_attribution.blueprint.fleet.suspects.model import Suspect
from gpu_attribution.blueprint.fleet.suspects.repairs import RecordedRepair, recorded_repairs
from gpu_attribution.blueprint.fleet.suspects.survey import latest_survey
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import gpu, reading, repairs
from gpu_attribution.engine import Gpu

MAX_EVENTS = 50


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
    # What `fleet suspects` lists in it.
    suspects: tuple[Suspect, ...]
    # The latest first.
    events: tuple[NodeEvent, ...]
    repairs: tuple[RecordedRepair, ...]
    # When it came back from an outage. That restarts nothing, because a reboot repairs nothing.
    returns: tuple[datetime, ...]


def node_record(database: Database, config: Config, node: str, cluster: str | None) -> NodeRecord:
    with database.reading() as connection:
        rows = gpu.latest_events_of_node(connection, node, cluster, MAX_EVENTS)
        slots = GpuSlots(reading.gpu_placements(connection, rows[-1].time, 2**62, [node]) if rows else ())
        mended, clusters = (
            RepairTimes(repairs.list_repairs(connection, name=node)),
            repairs.clusters_of(connection, node),
        )
    events = []
    for row in rows:
        uuid = row.uuid or slots.uuid_in(row.cluster, node, row.address, row.time)
        last = mended.last(row.cluster, node, row.address, uuid)
        repaired = row.time < (last if row.address or uuid else mended.last_of_any_part(row.cluster, node))
        replaced = slots.has_left(row.cluster, node, row.address, uuid, row.time)
        event = NodeEvent(
            **{name: row._mapping[name] for name in ("kind", "name", "summary", "count", "job_id")},
            time=as_datetime(row.time),
            gpu=Gpu(pci_address=row.address, uuid=uuid, serial=row.serial) if row.address or uuid else None,
            diagnosis_id=str(row.diagnosis_id),
            void="replaced" if replaced else "repaired" if repaired else None,
        )
        events.append(event)
    survey = latest_survey(database, config, clusters[0] if cluster is None and len(clusters) == 1 else cluster)
    returns = [time for own in returns_to_service(database, 0, cluster, [node]).values() for time in own]
    return NodeRecord(
        suspects=tuple(each for each in survey.suspects if node in each.nodes and each.kind != "switch"),
        events=tuple(events),
        repairs=tuple(recorded_repairs(database, node, cluster)),
        returns=tuple(map(as_datetime, sorted(returns, reverse=True)[:MAX_EVENTS])),
    )
