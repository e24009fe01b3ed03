"""Housekeeping of the store: pruning old data, and listing or releasing parked jobs."""

import time
from datetime import timedelta
from typing import NamedTuple

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.records import ParkedJob
from gpu_attribution.blueprint.store.alerts import Deliveries
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.retention import Retention
from gpu_attribution.blueprint.store.sweeps import Sweeps


class Pruned(NamedTuple):
    """How many of each were deleted, or would be. None where no age was given."""

    jobs: int | None
    evidence: int | None
    superseded: int | None
    alerts: int | None


def prune(
    config: Config, jobs: timedelta | None, evidence: timedelta | None, superseded: timedelta | None, dry_run: bool
) -> Pruned:
    """Deletes what is older than the given ages. Alerts are deleted at the same age as jobs."""
    database, now = Database(config.database()), time.time()
    retention = Retention(database, config.outputs.names, dry_run=dry_run)

    def delete_alerts(before: int) -> int:
        return Deliveries(database).prune(before, list(config.alerts.webhooks), dry_run=dry_run)

    steps = (
        (retention.attempts, jobs),
        (retention.evidence, evidence),
        (retention.superseded, superseded),
        (delete_alerts, jobs),
    )
    return Pruned._make(None if age is None else delete(int(now - age.total_seconds())) for delete, age in steps)


def parked_jobs(config: Config) -> list[ParkedJob]:
    return Sweeps(Database(config.database())).parked()


def release_parked_jobs(config: Config) -> int:
    """Has the next sweep retry the parked jobs. Returns how many there are."""
    return Sweeps(Database(config.database())).release_parked()
