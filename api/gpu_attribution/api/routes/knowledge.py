"""The rules, and what is known of a node."""

import json
from dataclasses import asdict
from datetime import UTC, datetime

from fastapi import APIRouter, Depends, HTTPException, Response

from gpu_attribution.api import schemas
from gpu_attribution.api.context import Here, may_read
from gpu_attribution.api.problems import documented
from gpu_attribution.api.routes.diagnoses import as_json
from gpu_attribution.blueprint.core.records import Filters
from gpu_attribution.blueprint.diagnosis.lookup import Name
from gpu_attribution.blueprint.features.advice.current import NodeNow, as_json_with_advice, nodes_now
from gpu_attribution.blueprint.fleet.suspects.node_record import NodeRecord, node_record
from gpu_attribution.blueprint.store.nodes import node_history
from gpu_attribution.blueprint.store.search import DiagnosisSearch
from gpu_attribution.engine.model.diagnosis import to_json

router = APIRouter(prefix="/v1", dependencies=[Depends(may_read)], responses=documented(401, 403))

_DIAGNOSES_OF_A_NODE = 10


class Node(schemas.Node):
    history: NodeRecord
    # One for each cluster that has a node of this name.
    now: list[NodeNow]


@router.get("/rules")
def get_rules(here: Here) -> schemas.Catalog:
    """Every cause, rule, signature and metric, a site's own included."""
    ruleset = here.service.pipeline.ruleset
    return schemas.Catalog(
        ruleset=ruleset.digest,
        causes=[schemas.CauseEntry(**vars(cause)) for cause in ruleset.causes.values()],
        rules=[
            schemas.RuleEntry(name=rule.name, phase=rule.phase.name.lower(), description=rule.description)
            for rule in ruleset.rules
        ],
        signatures=[schemas.SignatureEntry(**vars(signature)) for signature in ruleset.signatures],
        metrics=[schemas.SignatureEntry(**vars(metric)) for metric in ruleset.metrics],
    )


@router.get("/nodes/{name}", response_model=Node, responses=documented(404, 422, 503))
def get_node(name: str, here: Here, cluster: Name | None = None) -> Response:
    """A node's present state, its stored jobs, those that it failed, and what its GPUs and ports reported."""
    history = node_history(here.service.database, name, cluster) if name.isprintable() else None
    if history is None:
        raise HTTPException(404, "no stored job ran on a node of this name")
    search = DiagnosisSearch(here.service.database)
    latest = search.records_of(search.page(Filters(node=name, cluster=cluster, responsible=True), _DIAGNOSES_OF_A_NODE))
    counts = {key: value for key, value in asdict(history).items() if key in schemas.Node.model_fields}
    faults = [
        {"cause": each.cause, "gpu": each.gpu, "jobs": each.jobs, "last_time": _stamp(each.last)}
        for each in history.faults
    ]
    times = {"first_time": _stamp(history.first), "last_time": _stamp(history.last)}
    database, config = here.service.database, here.service.config
    now = nodes_now(database, config, [(each, name) for each in history.clusters if cluster in (None, each)])
    more = json.loads(to_json({"history": node_record(database, config, name, cluster), "now": list(now.values())}))
    diagnoses = as_json_with_advice(database, config, latest)
    return as_json({"name": name, **counts, **times, "faults": faults, "diagnoses": diagnoses, **more})


def _stamp(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"
