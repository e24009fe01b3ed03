"""Operations that change the fleet's history: repairs, imported outages and NVLink counter readings."""

from pathlib import Path

from gpu_attribution.blueprint.fleet.reliability.importing import ImportResult, import_file
from gpu_attribution.blueprint.fleet.reliability.outage_files import ImportOptions
from gpu_attribution.blueprint.fleet.suspects import repairs
from gpu_attribution.blueprint.runtime.deployment import Deployment


def record_repair(
    deployment: Deployment,
    name: str,
    *,
    cluster: str | None,
    gpu: str | None,
    port: str | None,
    moment: float | None,
    note: str | None,
) -> repairs.RecordedRepair:
    database, config = deployment.database, deployment.config
    return repairs.record_repair(database, config, name, cluster=cluster, gpu=gpu, port=port, moment=moment, note=note)


def undo_repair(deployment: Deployment, repair_id: str) -> bool:
    """Returns whether there was such a repair."""
    return repairs.undo_repair(deployment.database, repair_id)


def import_outages(
    deployment: Deployment, file: Path, options: ImportOptions, *, replace: bool, dry_run: bool
) -> ImportResult:
    database = None if dry_run else deployment.database
    return import_file(file, options, deployment.config.fleet, database, replacing=replace)


def update_link_counters(deployment: Deployment) -> None:
    """Stores the latest NVLink error counters from Prometheus, if one is configured."""
    if deployment.config.prometheus:
        # The Prometheus client is slow to import, and most callers of this module do not need it.
        from gpu_attribution.blueprint.fleet.suspects.link_counters import read_link_counters

        read_link_counters(deployment.database, deployment.config)
