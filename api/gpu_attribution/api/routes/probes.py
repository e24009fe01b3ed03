"""For load balancers and for Prometheus."""

import logging
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from gpu_attribution.api.context import Bearer, Here, may_read
from gpu_attribution.api.metrics import WithoutVerdicts
from gpu_attribution.api.problems import documented
from gpu_attribution.blueprint.core.errors import StoreError
from gpu_attribution.dashboard.admission import identify
from gpu_attribution.dashboard.site import Site, site_of

router = APIRouter()

log = logging.getLogger(__name__)


@router.get("/metrics", response_class=PlainTextResponse, responses=documented(401, 403))
def metrics(request: Request, here: Here, site: Annotated[Site, Depends(site_of)], bearer: Bearer) -> Response:
    """In Prometheus's text format. Until access is configured, anyone may read all but the counts of verdicts."""
    caller = may_read(request, site, bearer) if site.server.is_configured else identify(request, site, by_cookie=False)
    shown = here.metrics if caller and caller.is_operator else WithoutVerdicts(here.metrics)
    return Response(generate_latest(shown), media_type="text/plain; version=0.0.4; charset=utf-8")


@router.get("/healthz", responses=documented(403, 503))
def health(here: Here) -> dict[str, str]:
    """Whether the service and its database answer. It needs no token."""
    try:
        here.service.database.revision()
    except StoreError as error:
        log.error("%s", error)
        raise HTTPException(503, "the database does not answer") from error  # its address is not for everyone
    return {"status": "ok"}
