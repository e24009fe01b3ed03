"""Queries of the history tables: usage, failures and device events, by period, by node or by GPU."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Table, and_, func, or_, select, true

from gpu_attribution.blueprint.core.periods import DAY
from gpu_attribution.blueprint.store.database import MAX_PARAMETERS, batched, equals_if_given
from gpu_attribution.blueprint.store.fleet_tables import device_events, exposure, failures, gpu_slots
from gpu_attribution.blueprint.store.history.rows import NODE
from gpu_attribution.blueprint.store.tables import attempt_nodes, attempts, corrections, diagnoses

# The kinds of device event that can count against a device. That is all but `notice`.
COUNTED_KINDS = ("gpu", "program", "nvlink", "power", "port", "rdma")

MAX_JOBS_SHOWN = 20
_event = device_events.c

# A cluster, a node and a PCI address.
Slot = tuple[str, str, str | None]


class Usage(NamedTuple):
    """How much a node, user, account or partition ran."""

    jobs: float = 0
    seconds: float = 0
    # The part of `seconds` that was spent in jobs with more than one node.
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

    @property
    def owner(self) -> str:
        return self.user_name or self.account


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
    # The column `count`, whose name a tuple's method already has.
    repeats: int


class GpuPlacement(NamedTuple):
    """At this time, this GPU was seen in this slot."""

    time: int
    cluster: str
    node: str
    address: str
    uuid: str


def first_day(connection: Connection, since: int, until: int, cluster: str | None, max_rows: int) -> int:
    """The start of the day of `since`, or of a later day if the period would have too many failures or events."""
    first = _day_of(since)
    for table, is_counted in ((failures, true()), (device_events, _event.kind.in_(COUNTED_KINDS))):
        times = select(table.c.time).where(_in_period(table, first, until, cluster), is_counted)
        first_left_out = connection.scalar(times.order_by(table.c.time.desc()).offset(max_rows).limit(1))
        if first_left_out is not None:
            first = min(_day_of(first_left_out) + DAY, _day_of(until - 1))
    return first


def newest_ids(connection: Connection) -> tuple[int | None, int | None]:
    """The ids of the newest diagnosis and the newest correction, which show whether a cached result is stale."""
    return connection.scalar(select(func.max(diagnoses.c.id))), connection.scalar(select(func.max(corrections.c.id)))


def has_failures(connection: Connection, since: int, until: int, cluster: str, at_least: int) -> bool:
    query = select(failures.c.time).where(_in_period(failures, since, until, cluster))
    return connection.scalar(query.offset(at_least - 1).limit(1)) is not None


def usage_in(
    connection: Connection, since: int, until: int, cluster: str | None, nodes: Collection[str] | None = None
) -> defaultdict[str, defaultdict[str, dict[str, Usage]]]:
    """Usage by cluster, kind and name, over the whole days that the period touches.

    If `nodes` is given, only nodes are read: those that it names, or all of them if it is empty.
    """
    column = exposure.c
    keys = (column.cluster, column.kind, column.name)
    query = select(*keys, *(func.sum(column[name]) for name in Usage._fields)).group_by(*keys)
    query = query.where(column.day > since - DAY, column.day < until, equals_if_given(column.cluster, cluster))
    if nodes is not None:
        query = query.where(column.kind == NODE)
    if nodes:
        query = query.where(column.name.in_(nodes))
    found: defaultdict[str, defaultdict[str, dict[str, Usage]]] = defaultdict(lambda: defaultdict(dict))
    for cluster_name, kind, name, *sums in connection.execute(query):
        if sums[0] > 0:
            found[cluster_name][kind][name] = Usage(*map(float, sums))
    return found


def failures_in(connection: Connection, since: int, until: int, cluster: str | None) -> list[StoredFailure]:
    """In order of onset."""
    columns = failures.c[StoredFailure._fields]
    rows = connection.execute(select(*columns).where(_in_period(failures, since, until, cluster))).all()
    return sorted(map(StoredFailure._make, rows), key=lambda each: (each.onset, each.attempt_id))


def events_in(
    connection: Connection, since: int, until: int, cluster: str | None, kinds: Sequence[str] = COUNTED_KINDS
) -> list[StoredDeviceEvent]:
    """Oldest first."""
    return _read_events(connection, _event.kind.in_(kinds), _in_period(device_events, since, until, cluster))


def events_on(
    connection: Connection, since: int, until: int, cluster: str | None, nodes: Collection[str], uuids: Collection[str]
) -> list[StoredDeviceEvent]:
    """The events of these nodes, and those of these GPUs in whichever node they were. Oldest first."""
    on_nodes = and_(_event.node.in_(nodes), equals_if_given(_event.cluster, cluster))
    return _read_events(connection, on_nodes | _event.uuid.in_(uuids), _in_period(device_events, since, until, None))


def gpu_placements(
    connection: Connection, since: int, until: int, nodes: Collection[str] | None = None
) -> list[GpuPlacement]:
    """The first and the last time that each GPU was seen in each slot, in logs or in metrics. Oldest first."""
    slot = (_event.cluster, _event.node, _event.address, _event.uuid)
    logged = select(func.min(_event.time), func.max(_event.time), *slot).group_by(*slot)
    # Naming every kind lets the database use the index on kind and time.
    logged = logged.where(_event.kind.in_((*COUNTED_KINDS, "notice")), _event.uuid.is_not(None))
    logged = logged.where(_in_period(device_events, since, until, None))
    scraped = select(*gpu_slots.c[GpuPlacement._fields]).where(gpu_slots.c.time < until)
    if nodes is not None:
        logged = logged.where(_event.node.in_(nodes))
        scraped = scraped.where(gpu_slots.c.node.in_(nodes))
    found = list(map(GpuPlacement._make, connection.execute(scraped).all()))
    for first, last, cluster, node, address, uuid in connection.execute(logged):
        if address:
            found += (GpuPlacement(time, cluster, node, address, uuid) for time in {first, last})
    return sorted(found)


def attempts_by_id(connection: Connection, attempt_ids: Collection[int]) -> dict[int, Row[Any]]:
    """The columns of `attempts` that a list of jobs shows."""
    columns = attempts.c["id", "job_id", "number", "diagnosis_id", "time", "user_name", "cause", "node_count"]
    queries = (select(*columns).where(attempts.c.id.in_(ids)) for ids in batched(sorted(attempt_ids), MAX_PARAMETERS))
    return {row.id: row for query in queries for row in connection.execute(query)}


def latest_attempts_on(connection: Connection, cluster: str, node: str, since: int, until: int) -> list[int]:
    query = select(attempt_nodes.c.attempt_id).where(attempt_nodes.c.node == node)
    query = query.where(_in_period(attempt_nodes, since, until, cluster))
    return list(connection.scalars(query.order_by(attempt_nodes.c.time.desc()).limit(MAX_JOBS_SHOWN)))


def latest_events_of_node(connection: Connection, node: str, cluster: str | None, limit: int) -> Sequence[Row[Any]]:
    """Whole rows, the latest first, each with the job and the diagnosis that it came from."""
    query = select(device_events, attempts.c.job_id, attempts.c.diagnosis_id).join_from(device_events, attempts)
    query = query.where(_event.node == node, equals_if_given(_event.cluster, cluster))
    return connection.execute(query.order_by(_event.time.desc()).limit(limit)).all()


def uuid_of_serial(connection: Connection, serial: str) -> str | None:
    """None if no GPU has this serial number, or several do, as the GPUs of one board may."""
    query = select(_event.uuid).where(_event.serial == serial, _event.uuid.is_not(None)).distinct()
    found = connection.scalars(query).all()
    return found[0] if len(found) == 1 else None


def slots_of_gpu(connection: Connection, uuid: str) -> list[Slot]:
    logged = select(_event.cluster, _event.node, _event.address).where(_event.uuid == uuid)
    scraped = select(gpu_slots.c.cluster, gpu_slots.c.node, gpu_slots.c.address).where(gpu_slots.c.uuid == uuid)
    return [(row.cluster, row.node, row.address) for row in connection.execute(logged.union(scraped))]


def events_of_gpu(connection: Connection, uuid: str, slots: Collection[Slot], limit: int) -> Sequence[Row[Any]]:
    """The latest whole rows that name this GPU, or that name no GPU but one of its slots. Oldest first."""
    unnamed = (
        and_(_event.cluster == cluster, _event.node == node, _event.address == address, _event.uuid.is_(None))
        for cluster, node, address in slots
        if address
    )
    query = select(device_events).where(or_(_event.uuid == uuid, *unnamed))
    return connection.execute(query.order_by(_event.time.desc(), _event.number.desc()).limit(limit)).all()[::-1]


def _day_of(time: int) -> int:
    return time - time % DAY


def _in_period(table: Table, since: int, until: int, cluster: str | None) -> ColumnElement[bool]:
    return and_(table.c.time >= since, table.c.time < until, equals_if_given(table.c.cluster, cluster))


def _read_events(connection: Connection, *conditions: ColumnElement[bool]) -> list[StoredDeviceEvent]:
    columns = (_event["count" if name == "repeats" else name] for name in StoredDeviceEvent._fields)
    found = map(StoredDeviceEvent._make, connection.execute(select(*columns).where(*conditions)).all())
    return sorted(found, key=lambda each: (each.time, each.attempt_id, each.name, each.node))
