"""The nodes that are neither named as a spare nor given to a job, though the scheduler may think them well."""

import time

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.fleet.reliability.availability import returns_to_service
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import repairs
from gpu_attribution.blueprint.store.nodes import unresolved_faults

_REMEMBERED_SECONDS = 7 * 86400


def find_nodes_to_avoid(database: Database, config: Config, cluster: str | None) -> frozenset[str]:
    """Suspects, and nodes blamed lately that have since been neither repaired nor used with success."""
    from gpu_attribution.blueprint.fleet.suspects.survey import suspect_nodes

    since = int(time.time()) - _REMEMBERED_SECONDS
    blamed = unresolved_faults(database, since, cluster)
    back = returns_to_service(database, since, cluster, {node for _, node in blamed}) if blamed else {}
    with database.reading() as connection:
        for repair in repairs.list_repairs(connection, since):
            back.setdefault((repair.cluster, repair.name), []).append(repair.time)
    unrepaired = (key[1] for key, fault in blamed.items() if max(back.get(key, ()), default=0) <= fault)
    return suspect_nodes(database, config, cluster).union(unrepaired)
