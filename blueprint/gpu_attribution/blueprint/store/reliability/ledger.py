"""Keeps the daily sums in step with each attempt's current diagnosis, and reads them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, bindparam, delete, func, select

from gpu_attribution.blueprint.core.periods import Period
from gpu_attribution.blueprint.store.database import Database, equals_if_given
from gpu_attribution.blueprint.store.fleet_tables import MEASURES, fleet_entries, fleet_sums, node_models
from gpu_attribution.blueprint.store.reliability.entries import KEY, AttemptEntry, make_entry, sum_rows
from gpu_attribution.engine import Diagnosis


class ReliabilityLedger:
    def __init__(self, database: Database) -> None:
        self._add_to_sums, self._insert_entry = database.add_to(fleet_sums), fleet_entries.insert()
        own = fleet_entries.c.attempt_id.in_(bindparam("ids", expanding=True))
        self._delete_entries = delete(fleet_entries).where(own).returning(fleet_entries.c.entry)
        self._select_model = select(node_models.c.model).filter_by(cluster=bindparam("cluster"), node=bindparam("node"))
        insert = database.insert(node_models)
        self._upsert_model = insert.on_conflict_do_update(
            index_elements=list(node_models.primary_key), set_={"model": insert.excluded.model}
        )

    def record(self, connection: Connection, attempt_id: int, diagnosis: Diagnosis, values: Mapping[str, Any]) -> None:
        if entry := make_entry(diagnosis):
            entry = self._with_gpu_model(connection, entry, diagnosis.workload.nodes)
            connection.execute(self._insert_entry, {"attempt_id": attempt_id, "entry": entry})
            connection.execute(self._add_to_sums, sum_rows([entry]))

    def forget(self, connection: Connection, attempt_ids: Sequence[int]) -> None:
        if removed := connection.scalars(self._delete_entries, {"ids": list(attempt_ids)}).all():
            connection.execute(self._add_to_sums, sum_rows(map(AttemptEntry._make, removed), withdrawn=True))

    def tidy(self, connection: Connection, before: int) -> None:
        """Folds the subtractions of earlier days into their sums, and deletes the rows that this leaves empty."""
        old = delete(fleet_sums).where(fleet_sums.c.day < before)
        withdrawn = connection.execute(old.where(fleet_sums.c.withdrawn).returning(fleet_sums)).mappings().all()
        rows = sorted(({**row, "withdrawn": False} for row in withdrawn), key=lambda row: [row[name] for name in KEY])
        if rows:
            connection.execute(self._add_to_sums, rows)
        connection.execute(old.where(*(fleet_sums.c[name] == 0 for name in MEASURES)))

    def record_gpu_model(self, connection: Connection, cluster: str, nodes: Sequence[str], model: str) -> None:
        rows = [{"cluster": cluster, "node": node, "model": model} for node in sorted(set(nodes))]
        connection.execute(self._upsert_model, rows)

    def _with_gpu_model(self, connection: Connection, entry: AttemptEntry, nodes: Sequence[str]) -> AttemptEntry:
        """Often only a failed job's logs name the GPU model. Without its successes, a model would look unreliable."""
        if not (nodes and entry.gpus):
            return entry
        known = connection.scalar(self._select_model, {"cluster": entry.cluster, "node": nodes[0]}) or ""
        if entry.gpu_model and (entry.gpu_model != known or entry.interrupted):
            self.record_gpu_model(connection, entry.cluster, nodes, entry.gpu_model)
        return entry._replace(gpu_model=entry.gpu_model or known)


Measures = Counter[str]
# Each attempt counts once in every dimension, so totals are read from the dimension with the fewest rows.
_SMALLEST_DIMENSION = "size"


@dataclass(frozen=True)
class DailySums:
    """Reads the sums of the days that begin in a period. Empty groups are left out."""

    database: Database
    cluster: str | None
    with_gpus: bool

    def by(self, dimension: str, period: Period) -> dict[str, Measures]:
        if dimension == "cluster":
            return self._read(_SMALLEST_DIMENSION, "cluster", period)
        return self._read(dimension, "value", period)

    def by_day(self, period: Period) -> dict[int, Measures]:
        return self._read(_SMALLEST_DIMENSION, "day", period)

    def _read(self, dimension: str, column: str, period: Period) -> dict[Any, Measures]:
        table = fleet_sums.c
        query = select(table[column], *(func.sum(table[name]) for name in MEASURES)).group_by(table[column])
        query = query.where(table.dimension == dimension, table.day >= period.since, table.day < period.until)
        query = query.where(table.with_gpus == self.with_gpus, equals_if_given(table.cluster, self.cluster))
        with self.database.reading() as connection:
            rows = connection.execute(query).all()
        return {key: Counter(dict(zip(MEASURES, map(round, sums), strict=True))) for key, *sums in rows if any(sums)}
