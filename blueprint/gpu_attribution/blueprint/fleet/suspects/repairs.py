"""Records, lists and undoes repairs. Errors from before a repair no longer count against what was repaired."""

import re
import time
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.periods import as_datetime
from gpu_attribution.blueprint.fleet.suspects.cabling import read_cables
from gpu_attribution.blueprint.store import totals
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import repairs
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.wording import listed, printable, shorten

_ADDRESS = re.compile(r"(?:[0-9a-f]{4})?([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2})(?:\.\d)?")
_MAX_NAME_LENGTH = 200
_MAX_NOTE_LENGTH = 1000
_MAX_CLOCK_SKEW_SECONDS = 300


@dataclass(frozen=True, kw_only=True)
class RecordedRepair:
    id: str
    cluster: str | None
    # A node or a switch.
    name: str
    # A GPU's UUID or PCI address, or a port; null for the whole node or switch.
    part: str | None
    time: datetime
    recorded_at: datetime
    note: str | None


def _as_recorded(repair: repairs.StoredRepair) -> RecordedRepair:
    return RecordedRepair(
        id=str(repair.id),
        cluster=repair.cluster or None,
        name=repair.name,
        part=repair.part or None,
        time=as_datetime(repair.time),
        recorded_at=as_datetime(repair.recorded),
        note=repair.note,
    )


def recorded_repairs(database: Database, name: str | None = None, cluster: str | None = None) -> list[RecordedRepair]:
    """The latest first."""
    with database.reading() as connection:
        found = repairs.list_repairs(connection, name=name and printable(name))
    return [_as_recorded(each) for each in reversed(found) if cluster in (None, each.cluster)]


def undo_repair(database: Database, repair_id: str) -> bool:
    return bool(re.fullmatch("[0-9]{1,18}", repair_id)) and repairs.remove(database, int(repair_id))


def record_repair(
    database: Database,
    config: Config,
    name: str,
    *,
    cluster: str | None = None,
    gpu: str | None = None,
    port: str | None = None,
    moment: float | None = None,
    note: str | None = None,
) -> RecordedRepair:
    """`name` is a node, a switch or a GPU's UUID. An unknown name raises WrongCall, or a typo would go unnoticed."""
    for text in filter(None, (name, cluster, gpu, port)):
        if not text.isprintable() or len(text) > _MAX_NAME_LENGTH:
            raise WrongCall(f"a name should be printable, and no longer than {_MAX_NAME_LENGTH} characters")
    if note and len(note) > _MAX_NOTE_LENGTH:
        raise WrongCall(f"the note should be no longer than {_MAX_NOTE_LENGTH:,} characters")
    if moment is not None and not 0 < moment <= time.time() + _MAX_CLOCK_SKEW_SECONDS:
        raise WrongCall("the time of a repair should be in the past; record it once it is done")
    if sum(map(bool, (gpu, port, name.startswith("GPU-")))) > 1:
        raise WrongCall("name one GPU or one port; record several repairs one by one")
    with database.reading() as connection:
        if name.startswith("GPU-"):
            gpu = name
            its_cluster, name = _place_of(connection, gpu)
            clusters = [its_cluster] if its_cluster else repairs.clusters_of(connection, name)
        else:
            clusters = repairs.clusters_of(connection, name) or _clusters_of_switch(database, config, name)
        part = _gpu_name(connection, name, gpu) if gpu else port or ""
    if not clusters:
        raise WrongCall(f"no stored job ran on a node named {name}, and the cabling has no such switch")
    if cluster not in clusters and (cluster is not None or len(clusters) > 1):
        raise WrongCall(f"{name} is in {listed([each or '(no cluster)' for each in clusters], 8)}; name its cluster")
    when = int(time.time() if moment is None else moment)
    where = clusters[0] if cluster is None else cluster
    return _as_recorded(repairs.add(database, where, name, part, when, printable(note) if note else None))


def _place_of(connection: Connection, uuid: str) -> tuple[str, str]:
    if not (place := repairs.last_place_of(connection, uuid)):
        raise WrongCall(f"nothing is stored of {uuid}; name its node, and its PCI address as the GPU")
    return place


def _gpu_name(connection: Connection, node: str, gpu: str) -> str:
    """The PCI address in its stored form, or the UUID of a GPU that is in the node."""
    if address := _ADDRESS.fullmatch(gpu.lower()):
        return address[1]
    if not gpu.startswith("GPU-"):
        raise WrongCall(f"{shorten(gpu, 60)!r} is not a GPU's UUID, or a PCI address such as 0000:3b:00")
    _, last_node = _place_of(connection, gpu)
    if last_node != node:
        raise WrongCall(f"{gpu} was last seen in {last_node}, not in {node}")
    return gpu


def _clusters_of_switch(database: Database, config: Config, switch: str) -> list[str]:
    def has_switch(cluster: str) -> bool:
        path = config.history.cabling_of(cluster)
        nodes = [each.node for each in read_cables(path) if each.switch == switch] if path else []
        with database.reading() as connection:
            known = {each for node in nodes for each in repairs.clusters_of(connection, node)}
        return bool(nodes) and (cluster in known or not known)

    return list(filter(has_switch, totals.clusters(database)))
