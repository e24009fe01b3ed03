"""Brings the scheduler's node events into the store, as part of a sweep."""

import logging
import time

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.schedulers.slurm.node_history import node_history
from gpu_attribution.blueprint.schedulers.slurm.scheduler import Slurm
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.reliability.node_events import NodeEvents

log = logging.getLogger(__name__)


def take_in(database: Database, slurm: Slurm, looked_from: int, swept_from: int) -> None:
    """From where the last intake ended, or as far back as jobs were swept. A failure costs no job its diagnosis."""
    store = NodeEvents(database)
    reached = {watch.cluster: watch.until for watch in store.watches() if not watch.imported}
    ends = [reached.get(cluster, swept_from) for cluster in slurm.clusters] or [
        max(reached.values(), default=swept_from)
    ]
    try:
        store.add(*node_history(slurm.commands, slurm.clusters, min(looked_from, *ends), int(time.time())))
    except BackendError as error:
        log.warning("node events were not read, and the next sweep will make up for it: %s", error)
