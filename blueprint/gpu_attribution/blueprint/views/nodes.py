"""One node: its jobs, its faults, its history and its current state."""

from dataclasses import replace
from typing import Any, NamedTuple

from gpu_attribution.blueprint.core.periods import as_datetime
from gpu_attribution.blueprint.core.records import Filters
from gpu_attribution.blueprint.features.advice.current import NodeNow, as_json_with_advice, node_now
from gpu_attribution.blueprint.fleet.suspects.device_history import NodeRecord, node_record
from gpu_attribution.blueprint.runtime.deployment import Deployment
from gpu_attribution.blueprint.store import nodes
from gpu_attribution.blueprint.store.search import AttemptPage, DiagnosisSearch
from gpu_attribution.blueprint.views.jobs import PAGE_SIZE

_MAX_DIAGNOSES_IN_JSON = 10


class NodeView(NamedTuple):
    name: str
    # None for every cluster that has a node of this name.
    cluster: str | None
    # How many jobs ran on it, and its faults.
    history: nodes.NodeHistory
    # What its GPUs and ports reported, and its repairs.
    record: NodeRecord
    # Its current state and advice, in each cluster.
    now: list[NodeNow]


def find_node(deployment: Deployment, name: str, cluster: str | None = None) -> NodeView | None:
    """None if no stored job ran on a node of this name."""
    database, config = deployment.database, deployment.config
    history = nodes.node_history(database, name, cluster) if name.isprintable() else None
    if history is None:
        return None
    now = [node_now(database, config, name, each) for each in history.clusters if cluster in (None, each)]
    return NodeView(name, cluster, history, node_record(database, config, name, cluster), now)


def is_known_node(deployment: Deployment, name: str) -> bool:
    return nodes.node_history(deployment.database, name) is not None


def jobs_on_node(
    deployment: Deployment, name: str, filters: Filters, cursor: str | None
) -> tuple[AttemptPage, dict[int, int]]:
    """A page of the node's jobs, and the node's role in each by the attempt's id."""
    page = DiagnosisSearch(deployment.database).page(replace(filters, node=name), PAGE_SIZE, cursor)
    return page, nodes.node_roles(deployment.database, name, [row.id for row in page.rows])


def node_as_json(deployment: Deployment, node: NodeView) -> dict[str, Any]:
    """The API's form, which includes the latest diagnoses that blame the node."""
    database, history = deployment.database, node.history
    search = DiagnosisSearch(database)
    blamed = search.page(Filters(node=node.name, cluster=node.cluster, responsible=True), _MAX_DIAGNOSES_IN_JSON)
    return {
        "name": node.name,
        **{name: getattr(history, name) for name in ("clusters", "jobs", "failed", "affected", "responsible")},
        "faults": [
            {"cause": fault.cause, "gpu": fault.gpu, "jobs": fault.jobs, "last_time": as_datetime(fault.last)}
            for fault in history.faults
        ],
        "first_time": as_datetime(history.first),
        "last_time": as_datetime(history.last),
        "diagnoses": [as_json_with_advice(database, deployment.config, each) for each in search.records_of(blamed)],
        "history": node.record,
        "now": node.now,
    }
