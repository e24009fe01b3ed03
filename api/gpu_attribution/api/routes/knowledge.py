"""The catalog of rules, and one node's state and history."""

from fastapi import APIRouter, HTTPException, Response

from gpu_attribution.api import schemas
from gpu_attribution.api.context import State, json_response
from gpu_attribution.api.problems import documented
from gpu_attribution.blueprint.diagnosis.lookup import Name
from gpu_attribution.blueprint.views.nodes import find_node, node_as_json

router = APIRouter(prefix="/v1", responses=documented(401, 403))


@router.get("/rules")
def get_rules(state: State) -> schemas.Catalog:
    """Every cause, rule, signature and metric, a site's own included."""
    ruleset = state.service.pipeline.ruleset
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


@router.get("/nodes/{name}", response_model=schemas.Node, responses=documented(404, 422, 503))
def get_node(name: str, state: State, cluster: Name | None = None) -> Response:
    """A node's present state, its stored jobs, those that it failed, and what its GPUs and ports reported."""
    node = find_node(state.deployment, name, cluster)
    if node is None:
        raise HTTPException(404, "no stored job ran on a node of this name")
    return json_response(node_as_json(state.deployment, node))
