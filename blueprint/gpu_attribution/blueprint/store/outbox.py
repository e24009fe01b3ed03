"""Passes stored diagnoses to the outputs. Each stays listed until its output has taken it."""

import logging
from collections.abc import Mapping

from sqlalchemy import delete, func, select

from gpu_attribution.blueprint.core.connectors import Output
from gpu_attribution.blueprint.core.records import Record
from gpu_attribution.blueprint.store.attempt_rows import select_records
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.tables import diagnoses, outbox

# The prefix of entries for webhooks, which get incidents instead of single diagnoses.
FOR_WEBHOOK = "webhook:"

_BATCH_SIZE = 100

log = logging.getLogger(__name__)


def deliver(database: Database, outputs: Mapping[str, Output]) -> list[str]:
    """Returns the outputs that failed; their diagnoses are offered again next time."""
    failed: list[str] = []
    for name, output in outputs.items():
        # Checking again after the lock is released catches what was added meanwhile.
        while name not in failed and _waiting_records(database, name, 1):
            with database.lock("outputs") as held:
                if not held:
                    return failed
                if not _deliver_all(database, name, output):
                    failed.append(name)
    return failed


def undelivered(database: Database) -> dict[str, int]:
    """How many diagnoses wait for each output."""
    query = select(outbox.c.output, func.count().label("waiting")).group_by(outbox.c.output)
    query = query.where(~outbox.c.output.startswith(FOR_WEBHOOK))
    return {row.output: row.waiting for row in database.rows(query)}


def _deliver_all(database: Database, name: str, output: Output) -> bool:
    """Returns False if the output failed."""
    while batch := _waiting_records(database, name, _BATCH_SIZE):
        try:
            output.publish([record.as_dict() for record in batch])
        except Exception as error:  # a site's output may raise anything
            log.warning("output %s failed, and will be offered its diagnoses again: %s", name, error)
            return False
        taken = outbox.c.diagnosis_id.in_([record.id for record in batch])
        database.execute(delete(outbox).where(outbox.c.output == name, taken))
    return True


def _waiting_records(database: Database, name: str, limit: int) -> list[Record]:
    waiting = select_records().join(outbox, outbox.c.diagnosis_id == diagnoses.c.id).where(outbox.c.output == name)
    return [Record(*row) for row in database.rows(waiting.order_by(outbox.c.diagnosis_id).limit(limit))]
