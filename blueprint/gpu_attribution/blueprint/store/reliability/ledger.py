"""Keeps the daily sums in step with each attempt's current diagnosis."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, bindparam, delete, func, select

from gpu_attribution.blueprint.core.periods import Period
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.fleet_tables import MEASURES, fleet_entries, fleet_sums, node_models
from gpu_attribution.blueprint.store.reliability.entries import KEY, AttemptEntry, make_entry, sum_rows
from gpu_attribution.engine import Diagnosis


class ReliabilityLedger:
    def __init__(self, database: Database) -> None:
        self._add, self._enter = database.add_to(fleet_sums), fleet_entries.insert()
        own = fleet_entries.c.attempt_id.in_(bindparam("ids", expanding=True))
        self._remove = delete(fleet_entries).where(own).returning(fleet_entries.c.entry)
        self._model = select(node_models.c.model).filter_by(cluster=bindparam("cluster"), node=bindparam("node"))
        learning = database.insert(node_models)
        self._learn = learning.on_conflict_do_update(
            index_elements=list(node_models.primary_key), set_={"model": learning.excluded.model}
        )

    def record(self, connection: Connection, attempt_id: int, diagnosis: Diagnosis, values: Mapping[str, Any]) -> None:
        if entry := make_entry(diagnosis):
            entry = self._with_model(connection, entry, diagnosis.workload.nodes)
            connection.execute(self._enter, {"attempt_id": attempt_id, "entry": entry})
            connection.execute(self._add, sum_rows([entry]))

    def forget(self, connection: Connection, attempt_ids: Sequence[int]) -> None:
        if removed := connection.scalars(self._remove, {"ids": list(attempt_ids)}).all():
            connection.execute(self._add, sum_rows(map(AttemptEntry._make, removed), withdrawn=True))

    def tidy(self, connection: Connection, before: int) -> None:
        """Cancels what was withdrawn against what was added, and deletes the rows that this leaves empty."""
        old = delete(fleet_sums).where(fleet_sums.c.day < before)
        withdrawn = connection.execute(old.where(fleet_sums.c.withdrawn).returning(fleet_sums)).mappings().all()
        rows = sorted(({**row, "withdrawn": False} for row in withdrawn), key=lambda row: [row[name] for name in KEY])
        if rows:
            connection.execute(self._add, rows)
        connection.execute(old.where(*(fleet_sums.c[name] == 0 for name in MEASURES)))

    def learn_model(self, connection: Connection, cluster: str, nodes: Sequence[str], model: str) -> None:
        rows = [{"cluster": cluster, "node": node, "model": model} for node in sorted(set(nodes))]
        connection.execute(self._learn, rows)

    def _with_model(self, connection: Connection, entry: AttemptEntry, nodes: Sequence[str]) -> AttemptEntry:
        """Often only a failure's logs name the model. Without its successes, every model would look fragile."""
        if not (nodes and entry.gpus):
            return entry
        known = connection.scalar(self._model, {"cluster": entry.cluster, "node": nodes[0]}) or ""
        if entry.gpu_model and (entry.gpu_model != known or entry.interrupted):
            self.learn_model(connection, entry.cluster, nodes, entry.gpu_model)
        return entry._replace(gpu_model=entry.gpu_model or known)


Measures = Counter[str]
# Every attempt is in each dimension once. This one has the fewest rows.
_ALL = "size"


@dataclass(frozen=True)
class DailySums:
    """Over the days that begin in a period. Groups with nothing in them are left out."""

    database: Database
    cluster: str | None
    with_gpus: bool

    def by(self, dimension: str, period: Period) -> dict[str, Measures]:
        return self._read(_ALL, dimension, period) if dimension == "cluster" else self._read(dimension, "value", period)

    def by_day(self, period: Period) -> dict[int, Measures]:
        return self._read(_ALL, "day", period)

    def _read(self, dimension: str, column: str, period: Period) -> dict[Any, Measures]:
        table = fleet_sums.c
        query = select(table[column], *(func.sum(table[name]) for name in MEASURES)).group_by(table[column])
        query = query.where(table.dimension == dimension, table.day >= period.since, table.day < period.until)
        query = query.where(table.with_gpus == self.with_gpus)
        query = query if self.cluster is None else query.where(table.cluster == self.cluster)
        with self.database.reading() as connection:
            rows = connection.execute(query).all()
        return {key: Counter(dict(zip(MEASURES, map(round, sums), strict=True))) for key, *sums in rows if any(sums)}
