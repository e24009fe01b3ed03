"""The handle through which the front ends use a store without touching it."""

import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.records import ParkedJob
from gpu_attribution.blueprint.features.access.credentials import Credentials
from gpu_attribution.blueprint.fleet.reliability.importing import ImportResult, import_file
from gpu_attribution.blueprint.fleet.reliability.outage_files import ImportOptions
from gpu_attribution.blueprint.fleet.suspects import repairs
from gpu_attribution.blueprint.store.alerts import Deliveries
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.retention import Retention
from gpu_attribution.blueprint.store.sweeps import Sweeps

if TYPE_CHECKING:
    from gpu_attribution.blueprint.runtime.service import Service


class Deployment:
    """A configuration and its store. Front ends call its operations or pass it to views, and never use `database`."""

    def __init__(self, config: Config, database: Database | None = None) -> None:
        self.config = config
        self._database = database

    @classmethod
    def sharing(cls, service: "Service") -> Self:
        """A deployment that uses the service's connections to the store."""
        return cls(service.config, service.database)

    @property
    def database(self) -> Database:
        """The store is opened on first use, so that a command that needs none creates none."""
        if self._database is None:
            self._database = Database(self.config.database())
        return self._database

    def credentials(self, startup_token: str | None) -> Credentials:
        return Credentials(self.config.server, self.database, startup_token)

    def check_store(self) -> None:
        """Raises StoreError if the database does not answer."""
        self.database.revision()

    def record_repair(self, name: str, **details: Any) -> repairs.RecordedRepair:
        return repairs.record_repair(self.database, self.config, name, **details)

    def undo_repair(self, repair_id: str) -> bool:
        """Returns whether there was such a repair."""
        return repairs.undo_repair(self.database, repair_id)

    def import_outages(self, file: Path, options: ImportOptions, *, replace: bool, dry_run: bool) -> ImportResult:
        return import_file(file, options, self.config.fleet, None if dry_run else self.database, replacing=replace)

    def update_link_counters(self) -> None:
        """Stores the latest NVLink error counters from Prometheus, if one is configured."""
        if self.config.prometheus:
            from gpu_attribution.blueprint.fleet.suspects import link_counters  # its client is slow to import

            link_counters.read_link_counters(self.database, self.config)

    def parked_jobs(self) -> list[ParkedJob]:
        return Sweeps(self.database).parked()

    def release_parked_jobs(self) -> int:
        """Has the next sweep retry the parked jobs. Returns how many there are."""
        return Sweeps(self.database).release_parked()

    def prune(self, ages: Mapping[str, timedelta], *, dry_run: bool) -> dict[str, int]:
        """Deletes the "jobs", "evidence" or "superseded" that are older than their age, and counts each kind."""
        retention, now = Retention(self.database, self.config.outputs.names, dry_run=dry_run), time.time()
        delete = {"jobs": retention.attempts, "evidence": retention.evidence, "superseded": retention.superseded}
        before = {kind: int(now - age.total_seconds()) for kind, age in ages.items()}
        counts = {kind: delete[kind](moment) for kind, moment in before.items()}
        if "jobs" in before:  # alerts are deleted at the same age as jobs
            webhooks = list(self.config.alerts.webhooks)
            counts["alerts"] = Deliveries(self.database).prune(before["jobs"], webhooks, dry_run=dry_run)
        return counts
