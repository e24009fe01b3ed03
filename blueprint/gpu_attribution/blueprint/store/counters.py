"""Running counts for /metrics. They are in the database because every process adds to them."""

from typing import Any

from sqlalchemy import select

from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.tables import counters
from gpu_attribution.engine import Diagnosis

VERDICTS, COLLECTOR_ERRORS, DURATIONS, SECONDS = "verdicts", "collector_errors", "durations", "seconds"
BUCKETS = ("0.05", "0.25", "1", "5", "15", "60", "300", "+Inf")


def counts_of(diagnosis: Diagnosis, seconds: float | None) -> list[dict[str, Any]]:
    """In one order for all writers, so that two cannot each hold a row that the other needs."""
    counts = [(VERDICTS, f"{diagnosis.sub_domain} {diagnosis.cause}", 1.0)]
    counts += {(COLLECTOR_ERRORS, entry.collector, 1.0) for entry in diagnosis.coverage if entry.status == "error"}
    if seconds is not None:
        counts += [(DURATIONS, next(each for each in BUCKETS if seconds <= float(each)), 1), (SECONDS, "", seconds)]
    return [{"name": name, "label": label, "value": value} for name, label, value in sorted(counts)]


def read_counts(database: Database) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {name: {} for name in (VERDICTS, COLLECTOR_ERRORS, DURATIONS, SECONDS)}
    with database.reading() as connection:
        for row in connection.execute(select(counters).where(counters.c.name.in_(found))):
            found[row.name][row.label] = row.value
    return found
