"""`worker`."""

import asyncio
import gc
import logging

from gpu_attribution.blueprint.runtime.service import Service
from gpu_attribution.blueprint.runtime.worker import Worker
from gpu_attribution.cli import options
from gpu_attribution.cli.render import terminal
from gpu_attribution.cli.settings import read_settings, start_logging

log = logging.getLogger(__name__)


def worker(rules: options.RuleFolders = None, config: options.ConfigFile = None) -> None:
    """Diagnose the jobs that the API and the sweep queue. Needs PostgreSQL; run one for each core."""
    start_logging(dated=True)
    logging.getLogger("psycopg.pool").setLevel(logging.ERROR)  # it would log every try to reconnect
    with terminal.reserve_stdout():
        service = Service.of(read_settings(config, rules))
        queue_worker = Worker(service)
        if not service.config.workers.enabled:
            log.warning("workers.enabled is not set here; the API and the sweep need it")
        gc.freeze()
        asyncio.run(queue_worker.run())
