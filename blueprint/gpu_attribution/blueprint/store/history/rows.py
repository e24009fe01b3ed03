"""Writes an attempt's rows in the history tables, and takes them out again."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import add
from typing import Any

from sqlalchemy import Connection, delete, func, select

from gpu_attribution.blueprint.core.periods import DAY
from gpu_attribution.blueprint.store.attempt_rows import Values, node_values
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.fleet_tables import exposure, failures
from gpu_attribution.blueprint.store.tables import attempt_nodes, attempts
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.rules.loading.causes import find_cause

Row = dict[str, Any]
Causes = Mapping[str, Cause]
# For each day, cluster, kind and name: jobs, seconds, seconds in multi-node jobs, and node-seconds.
_Sums = dict[tuple[int, str, str, str], tuple[int, ...]]

# The kinds of row in `exposure`.
NODE, USER, ACCOUNT, PARTITION = "node", "user", "account", "partition"

# The largest node count of each class of job size. The jobs of one class fail about equally often.
_SIZE_CLASSES = (1, 4, 16, 64, 256)
_MAX_NAME_LENGTH = 200
# The attributes of a DeviceEvent that are stored as they are.
_EVENT_COLUMNS = ("kind", "name", "node", "summary", "count", "spread", "own", "link", "unit", "detail", "port", "peer")


class HistoryTables:
    """Keeps `exposure` and `failures` in step with each attempt's verdict."""

    def __init__(self, database: Database) -> None:
        self._add_exposure = database.add_to(exposure)
        self._insert_failure = failures.insert()

    def record(
        self, connection: Connection, attempt_id: int, diagnosis: Diagnosis, attempt: Values, causes: Causes
    ) -> None:
        # These must be the nodes of `attempt_nodes`, because `forget` reads them from there.
        nodes = [row["node"] for row in node_values(diagnosis, attempt["time"])]
        if rows := _exposure_rows([_exposure_of(attempt, nodes)], withdrawn=False):
            connection.execute(self._add_exposure, rows)
        if failure := failure_row(diagnosis, attempt, causes):
            connection.execute(self._insert_failure, failure | {"attempt_id": attempt_id})

    def forget(self, connection: Connection, attempt_ids: Sequence[int]) -> None:
        nodes = defaultdict(list)
        query = select(attempt_nodes.c.attempt_id, attempt_nodes.c.node)
        for attempt_id, node in connection.execute(query.where(attempt_nodes.c.attempt_id.in_(attempt_ids))):
            nodes[attempt_id].append(node)
        found = connection.execute(select(attempts).where(attempts.c.id.in_(attempt_ids))).mappings()
        if rows := _exposure_rows([_exposure_of(row, nodes[row["id"]]) for row in found], withdrawn=True):
            connection.execute(self._add_exposure, rows)
        connection.execute(delete(failures).where(failures.c.attempt_id.in_(attempt_ids)))
        if len(attempt_ids) > 1:
            # Only pruning forgets several at once. The rows of the days that it has emptied now add up to zero.
            oldest = select(func.min(attempts.c.time)).scalar_subquery()
            connection.execute(delete(exposure).where(exposure.c.day <= oldest - DAY))


def group_names(user: str | None, account: str | None, partition: str | None, nodes: int) -> dict[str, str]:
    """The groups that a job is compared with: its user's jobs, and its account's and partition's of similar size."""
    size = bisect_left(_SIZE_CLASSES, nodes)
    return {
        USER: (user or "")[:_MAX_NAME_LENGTH],
        ACCOUNT: f"{size}:{account or ''}"[:_MAX_NAME_LENGTH],
        PARTITION: f"{size}:{partition or ''}"[:_MAX_NAME_LENGTH],
    }


def failure_row(diagnosis: Diagnosis, attempt: Values, causes: Causes) -> Row | None:
    """The attempt's row in `failures`. None if it failed for a reason of its own, or did not fail."""
    cause = find_cause(causes, diagnosis.cause, diagnosis.sub_domain)
    was_braked = diagnosis.terminal_state == "fail" and any(each.kind == "power" for each in diagnosis.device_events)
    if not _has_run(attempt) or not (cause.may_be_shared or diagnosis.responsible_nodes or was_braked):
        return None
    origin, blamed = diagnosis.origin, diagnosis.responsible_nodes
    gpu = origin.gpu if origin and (origin.node,) == blamed else None
    root_nodes = [node for symptom in diagnosis.symptoms if symptom.role == "root" for node in symptom.nodes]
    onset = int(origin.time.timestamp()) if origin and origin.time else attempt["time"]
    return {
        **{name: attempt[name] for name in ("cluster", "time", "started")},
        **{name: attempt[name] or "" for name in ("user_name", "account", "partition_name")},
        "onset": min(max(onset, attempt["started"]), attempt["time"]),
        "family": re.split(r"[_+]", attempt["job_id"])[0],
        "cause": diagnosis.cause,
        "nodes": ",".join(diagnosis.workload.nodes),
        "blamed": ",".join(blamed),
        "origins": ",".join(dict.fromkeys(blamed or root_nodes)),
        "address": gpu and gpu.pci_address,
        "uuid": gpu and gpu.uuid,
    }


def event_rows(diagnosis: Diagnosis, attempt: Values) -> list[Row]:
    """The attempt's rows in `device_events`."""
    if attempt["started"] <= 0:
        return []
    return [
        {
            **{name: getattr(event, name) for name in _EVENT_COLUMNS},
            "number": number,
            "time": int(event.time.timestamp()) if event.time else attempt["time"],
            "peer_gid": event.peer_gid,
            "address": event.gpu and event.gpu.pci_address,
            "uuid": event.gpu and event.gpu.uuid,
            "serial": event.gpu and event.gpu.serial,
            "cluster": attempt["cluster"],
            "user_name": attempt["user_name"] or attempt["account"] or "",
            "gpu_model": diagnosis.workload.gpu_model,
            "driver_version": diagnosis.workload.driver_version,
        }
        for number, event in enumerate(diagnosis.device_events)
        if event.node
    ]


def _has_run(attempt: Values) -> bool:
    return bool(attempt["started"] > 0 and attempt["state"] != "running" and attempt["node_count"])


def _exposure_of(attempt: Values, nodes: Iterable[str]) -> _Sums:
    if not _has_run(attempt):
        return {}
    seconds, node_count = max(0, attempt["time"] - attempt["started"]), attempt["node_count"]
    amounts = (1, seconds, seconds if node_count > 1 else 0)
    groups = group_names(attempt["user_name"], attempt["account"], attempt["partition_name"], node_count)
    day, cluster = attempt["time"] - attempt["time"] % DAY, attempt["cluster"]
    of_groups = {(day, cluster, kind, name): (*amounts, seconds * node_count) for kind, name in groups.items()}
    return of_groups | {(day, cluster, NODE, node): (*amounts, seconds) for node in nodes}


def _exposure_rows(parts: Iterable[_Sums], *, withdrawn: bool) -> list[Row]:
    """The rows to add to `exposure`. They are sorted, so that concurrent writers cannot deadlock."""
    sums: _Sums = {}
    for part in parts:
        for key, amounts in part.items():
            sums[key] = tuple(map(add, sums[key], amounts)) if key in sums else amounts
    sign = -1 if withdrawn else 1
    columns = exposure.c.keys()
    return [
        dict(zip(columns, (*key, withdrawn, *(sign * amount for amount in sums[key])), strict=True))
        for key in sorted(sums)
    ]
