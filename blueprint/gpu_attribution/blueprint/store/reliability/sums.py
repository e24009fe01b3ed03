"""Reads the daily sums."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from sqlalchemy import func, select

from gpu_attribution.blueprint.core.periods import Period
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.reliability.entries import MEASURES
from gpu_attribution.blueprint.store.reliability.tables import fleet_sums

Measures = Counter[str]

# Every attempt is in each dimension once. This one has the fewest rows.
_ALL = "size"


@dataclass(frozen=True)
class Sums:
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
