"""Each node's exposure, and the raw events of its GPUs, links and ports."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, delete, func, select

from gpu_attribution.blueprint.core.durations import DAY
from gpu_attribution.blueprint.store.attempt_rows import node_values
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.fleet_tables import device_events, exposure, failures
from gpu_attribution.blueprint.store.history import rows
from gpu_attribution.blueprint.store.tables import attempt_nodes, attempts
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.model.definitions import Cause


class HistoryLedger:
    def __init__(self, database: Database) -> None:
        self._add = database.add_to(exposure)
        self._new_failure = failures.insert()

    def record(
        self,
        connection: Connection,
        attempt_id: int,
        diagnosis: Diagnosis,
        values: Mapping[str, Any],
        causes: Mapping[str, Cause],
    ) -> None:
        # The nodes of `attempt_nodes`, which is where `forget` finds them.
        nodes = [row["node"] for row in node_values(diagnosis, values["time"])]
        if sums := _as_rows([rows.exposure_of(values, nodes)], withdrawn=False):
            connection.execute(self._add, sums)
        if failure := rows.failure_row(diagnosis, values, causes):
            connection.execute(self._new_failure, failure | {"attempt_id": attempt_id})

    def forget(self, connection: Connection, attempt_ids: Sequence[int]) -> None:
        nodes = defaultdict(list)
        listed = select(attempt_nodes.c.attempt_id, attempt_nodes.c.node)
        for attempt_id, node in connection.execute(listed.where(attempt_nodes.c.attempt_id.in_(attempt_ids))):
            nodes[attempt_id].append(node)
        found = connection.execute(select(attempts).where(attempts.c.id.in_(attempt_ids))).mappings()
        if sums := _as_rows([rows.exposure_of(row, nodes[row["id"]]) for row in found], withdrawn=True):
            connection.execute(self._add, sums)
        connection.execute(delete(failures).where(failures.c.attempt_id.in_(attempt_ids)))
        if len(attempt_ids) > 1:  # a prune: the days that it has emptied add up to nothing
            oldest = select(func.min(attempts.c.time)).scalar_subquery()
            connection.execute(delete(exposure).where(exposure.c.day <= oldest - DAY))


class DeviceLedger:
    """Apart, as no operator's word changes what was logged, and a migrated store has events that no diagnosis holds."""

    def __init__(self) -> None:
        self._new_events = device_events.insert()

    def record(self, connection: Connection, attempt_id: int, diagnosis: Diagnosis, values: Mapping[str, Any]) -> None:
        if events := rows.event_rows(diagnosis, diagnosis.device_events, values):
            connection.execute(self._new_events, [each | {"attempt_id": attempt_id} for each in events])

    def forget(self, connection: Connection, attempt_ids: Sequence[int]) -> None:
        connection.execute(delete(device_events).where(device_events.c.attempt_id.in_(attempt_ids)))


def _as_rows(parts: Iterable[Mapping[rows.Key, tuple[int, ...]]], *, withdrawn: bool) -> list[rows.Row]:
    """In one order for all writers."""
    sums: dict[rows.Key, tuple[int, ...]] = {}
    for part in parts:
        for key, amounts in part.items():
            sums[key] = tuple(map(sum, zip(sums[key], amounts, strict=True))) if key in sums else amounts
    sign, names = -1 if withdrawn else 1, exposure.c.keys()
    return [
        dict(zip(names, (*key, withdrawn, *(sign * amount for amount in sums[key])), strict=True))
        for key in sorted(sums)
    ]
