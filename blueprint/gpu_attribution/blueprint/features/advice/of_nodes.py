"""A node's present state, and the last advice to drain it as that stands now."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.records import Filters
from gpu_attribution.blueprint.features.advice.current import CurrentAdvice, current_advice
from gpu_attribution.blueprint.features.advice.node_state import FOR_A_PAGE, Present, roster_of
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.nodes import latest_advice
from gpu_attribution.blueprint.store.search import Search


@dataclass(frozen=True, kw_only=True)
class NodeNow:
    cluster: str | None
    present: Present
    # Of the last job for which it was to be drained; all None if there was none.
    advice: CurrentAdvice | None = None
    job_id: str | None = None
    job_end: datetime | None = None
    diagnosis_id: str | None = None


def nodes_now(database: Database, config: Config, nodes: Iterable[tuple[str, str]]) -> dict[tuple[str, str], NodeNow]:
    """By cluster and node. A cluster is as the store has it: empty for jobs that name none."""
    return {(cluster, node): _node_now(database, config, node, cluster) for cluster, node in nodes}


def _node_now(database: Database, config: Config, node: str, cluster: str) -> NodeNow:
    with database.reading() as connection:
        latest = latest_advice(connection, node, cluster)
    if latest and (record := Diagnoses(database).get(latest)):
        workload = record.diagnosis.workload
        for each in (each for each in current_advice(database, config, record.diagnosis) if each.node == node):
            return NodeNow(
                cluster=cluster or None,
                present=each.present,
                advice=each,
                job_id=workload.id,
                job_end=workload.end,
                diagnosis_id=str(record.id),
            )
    search = Search(database)
    last_jobs = search.records_of(search.page(Filters(node=node, cluster=cluster), 1))
    scheduler = last_jobs[0].diagnosis.workload.scheduler if last_jobs else None
    return NodeNow(cluster=cluster or None, present=roster_of(config, scheduler, cluster or None, FOR_A_PAGE).of(node))
