"""The copies of supplied files. They lie with an attempt's other evidence, and are pruned with it."""

from collections.abc import Sequence

from sqlalchemy import delete, insert, select

from gpu_attribution.blueprint.core.records import key_of
from gpu_attribution.blueprint.evidence.stored_evidence import StoredEvidence
from gpu_attribution.blueprint.store.attempt_rows import bound, has_key
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.tables import attempts, evidence
from gpu_attribution.engine import Workload, cache

# Keys that sort apart from those of other evidence, which are hexadecimal.
_MARK = "supplied"
_IS_SUPPLIED = evidence.c.source_key.startswith(_MARK)
_ANY = select(evidence.c.source_key).join(attempts).where(has_key(attempts), _IS_SUPPLIED).limit(1)


def has_supply(database: Database, workload: Workload) -> bool:
    with database.reading() as connection:
        return connection.scalar(_ANY, bound(key_of(workload))) is not None


def replace_supply(database: Database, attempt_id: int, kept: Sequence[StoredEvidence]) -> None:
    rows = [
        {
            "attempt_id": attempt_id,
            "source_key": _MARK + cache.digest(each.header.source.encode()),
            "about": {"header": each.header.model_dump(), "shows": sorted(each.shows), "quotes": []},
            "content": each.content,
        }
        for each in kept
    ]
    with database.writing() as connection:
        connection.execute(select(attempts.c.id).where(attempts.c.id == attempt_id).with_for_update())
        connection.execute(delete(evidence).where(evidence.c.attempt_id == attempt_id, _IS_SUPPLIED))
        if rows:
            connection.execute(insert(evidence), rows)
