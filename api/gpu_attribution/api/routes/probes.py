"""The health check for load balancers, and the metrics for Prometheus."""

import logging

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from gpu_attribution.api.context import Bearer, State, may_read
from gpu_attribution.api.problems import documented
from gpu_attribution.blueprint.core.errors import StoreError
from gpu_attribution.blueprint.views.metrics import ServiceMetrics
from gpu_attribution.dashboard.admission import identify
from gpu_attribution.dashboard.site import PublicSite

router = APIRouter()

log = logging.getLogger(__name__)


@router.get("/metrics", response_class=PlainTextResponse, responses=documented(401, 403))
def metrics(request: Request, state: State, site: PublicSite, bearer: Bearer) -> Response:
    """In Prometheus's text format. Until access is configured, anyone may read all but the counts of verdicts."""
    caller = may_read(request, site, bearer) if site.server.is_configured else identify(request, site, by_cookie=False)
    shown = ServiceMetrics(state.service, state.runner, with_verdicts=bool(caller and caller.is_operator))
    return Response(generate_latest(shown), media_type="text/plain; version=0.0.4; charset=utf-8")


@router.get("/healthz", responses=documented(403, 503))
def health(state: State) -> dict[str, str]:
    """Whether the service and its database answer. It needs no token."""
    try:
        state.deployment.check_store()
    except StoreError as error:
        log.error("%s", error)
        raise HTTPException(503, "the database does not answer") from error  # the error names its address
    return {"status": "ok"}
