"""One node's page."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response

from gpu_attribution.blueprint.views.nodes import find_node, jobs_on_node
from gpu_attribution.dashboard.admission import CallerSite
from gpu_attribution.dashboard.pages.jobs import JobQuery

router = APIRouter()


@router.get("/nodes/{name}")
def node(site: CallerSite, name: str, query: Annotated[JobQuery, Query()]) -> Response:
    found = find_node(site.deployment, name, query.cluster)
    if found is None:
        raise HTTPException(404, "No stored job ran on a node of this name.")
    page, roles = jobs_on_node(site.deployment, name, query.filters(), query.cursor)
    return site.page("node.html", node=found, page=page, roles=roles, query=query)
