"""Reads exposure, failures and events of a period."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, Table, func, or_, select

from gpu_attribution.blueprint.core.durations import DAY
from gpu_attribution.blueprint.store.fleet_tables import device_events, exposure, failures, gpu_slots
from gpu_attribution.blueprint.store.history.rows import NODE
from gpu_attribution.blueprint.store.tables import attempt_nodes, attempts, diagnoses

COUNTED_KINDS = ("gpu", "program", "nvlink", "power", "port", "rdma")

_IDS_AT_A_TIME = 5000


class Usage(NamedTuple):
    jobs: float = 0
    seconds: float = 0
    networked_seconds: float = 0
    node_seconds: float = 0


class StoredFailure(NamedTuple):
    attempt_id: int
    cluster: str
    time: int
    started: int
    onset: int
    family: str
    user_name: str
    account: str
    partition_name: str
    cause: str
    nodes: str
    blamed: str
    origins: str
    address: str | None
    uuid: str | None


class StoredDeviceEvent(NamedTuple):
    attempt_id: int
    cluster: str
    time: int
    kind: str
    name: str
    node: str
    user_name: str
    spread: int
    own: bool
    address: str | None
    uuid: str | None
    serial: str | None
    link: int | None
    unit: str | None
    port: str | None
    peer: str | None
    peer_gid: str | None
    repeats: int


class GpuPlacement(NamedTuple):
    """A GPU in a slot."""

    time: int
    cluster: str
    node: str
    address: str
    uuid: str


class StoredJob(NamedTuple):
    id: int
    job_id: str
    number: int | None
    diagnosis_id: int
    time: int
    user_name: str | None
    cause: str
    node_count: int


def first_day(connection: Connection, since: int, until: int, cluster: str | None, most: int) -> int:
    """The start of the day of `since`, or of a later one if there would be more than `most` rows to weigh."""
    first = since - since % DAY
    for table, more in ((failures, ()), (device_events, (device_events.c.kind.in_(COUNTED_KINDS),))):
        latest = select(table.c.time).where(*_within(table, first, until, cluster), *more).order_by(table.c.time.desc())
        if (beyond := connection.scalar(latest.offset(most).limit(1))) is not None:
            first = min(beyond - beyond % DAY + DAY, until - 1 - (until - 1) % DAY)
    return first


def newest_diagnosis(connection: Connection) -> int | None:
    newest: int | None = connection.scalar(select(func.max(diagnoses.c.id)))
    return newest


def has_failures(connection: Connection, since: int, until: int, cluster: str, fewest: int) -> bool:
    query = select(failures.c.time).where(*_within(failures, since, until, cluster))
    return connection.scalar(query.offset(fewest - 1).limit(1)) is not None


def usage_in(
    connection: Connection, since: int, until: int, cluster: str | None, nodes: Collection[str] | None = None
) -> defaultdict[str, defaultdict[str, dict[str, Usage]]]:
    """By cluster, kind and name, of the days that the period touches. With `nodes`, only of those, or of all nodes."""
    own = exposure.c
    query = select(own.cluster, own.kind, own.name, *(func.sum(own[name]) for name in Usage._fields))
    query = query.where(own.day > since - DAY, own.day < until, *(() if cluster is None else [own.cluster == cluster]))
    if nodes is not None:
        query = query.where(own.kind == NODE, *([own.name.in_(nodes)] if nodes else ()))
    found: defaultdict[str, defaultdict[str, dict[str, Usage]]] = defaultdict(lambda: defaultdict(dict))
    for where, kind, name, *sums in connection.execute(query.group_by(own.cluster, own.kind, own.name)):
        if sums[0] > 0:
            found[where][kind][name] = Usage(*map(float, sums))
    return found


def failures_in(connection: Connection, since: int, until: int, cluster: str | None) -> list[StoredFailure]:
    query = select(*(failures.c[name] for name in StoredFailure._fields)).where(
        *_within(failures, since, until, cluster)
    )
    return sorted(
        map(StoredFailure._make, connection.execute(query).all()), key=lambda each: (each.onset, each.attempt_id)
    )


def events_in(
    connection: Connection, since: int, until: int, cluster: str | None, kinds: Sequence[str] = COUNTED_KINDS
) -> list[StoredDeviceEvent]:
    return _events(connection, device_events.c.kind.in_(kinds), *_within(device_events, since, until, cluster))


def events_on(
    connection: Connection, since: int, until: int, cluster: str | None, nodes: Collection[str], uuids: Collection[str]
) -> list[StoredDeviceEvent]:
    """Those of the nodes, and those of the GPUs wherever they were."""
    own = device_events.c
    here = own.node.in_(nodes) if cluster is None else own.node.in_(nodes) & (own.cluster == cluster)
    return _events(connection, or_(here, own.uuid.in_(uuids)), *_within(device_events, since, until, None))


def gpu_placements(
    connection: Connection, since: int, until: int, nodes: Collection[str] | None = None
) -> list[GpuPlacement]:
    """Oldest first: the first and the last that each slot was seen with each GPU."""
    own = device_events.c
    slot = (own.cluster, own.node, own.address, own.uuid)
    logged = select(func.min(own.time), func.max(own.time), *slot).where(
        own.kind.in_((*COUNTED_KINDS, "notice")), own.time >= since, own.time < until, own.uuid.is_not(None)
    )
    scraped = select(*(gpu_slots.c[name] for name in GpuPlacement._fields)).where(gpu_slots.c.time < until)
    if nodes is not None:
        logged, scraped = logged.where(own.node.in_(nodes)), scraped.where(gpu_slots.c.node.in_(nodes))
    found = [
        GpuPlacement(time, cluster, node, address, uuid)
        for first, last, cluster, node, address, uuid in connection.execute(logged.group_by(*slot))
        for time in {first, last}
        if address
    ]
    return sorted([*found, *map(GpuPlacement._make, connection.execute(scraped).all())])


def jobs_by_id(connection: Connection, attempt_ids: Collection[int]) -> dict[int, StoredJob]:
    def batches() -> Iterator[Select[Any]]:
        ids = sorted(attempt_ids)
        for first in range(0, len(ids), _IDS_AT_A_TIME):
            columns = (attempts.c[name] for name in StoredJob._fields)
            yield select(*columns).where(attempts.c.id.in_(ids[first : first + _IDS_AT_A_TIME]))

    return {row.id: StoredJob._make(row) for query in batches() for row in connection.execute(query)}


def latest_attempts_on(connection: Connection, cluster: str, node: str, since: int, until: int, most: int) -> list[int]:
    own = attempt_nodes.c
    query = select(own.attempt_id).where(own.node == node, *_within(attempt_nodes, since, until, cluster))
    return list(connection.scalars(query.order_by(own.time.desc()).limit(most)))


def _within(table: Table, since: int, until: int, cluster: str | None) -> list[ColumnElement[bool]]:
    return [table.c.time >= since, table.c.time < until, *(() if cluster is None else [table.c.cluster == cluster])]


def _events(connection: Connection, *conditions: ColumnElement[bool]) -> list[StoredDeviceEvent]:
    columns = (device_events.c["count" if name == "repeats" else name] for name in StoredDeviceEvent._fields)
    found = map(StoredDeviceEvent._make, connection.execute(select(*columns).where(*conditions)).all())
    return sorted(found, key=lambda each: (each.time, each.attempt_id, each.name, each.node))
