"""What the routes depend on: the application's state, the caller, and the form of a JSON response."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated

from anyio import CapacityLimiter
from fastapi import Depends, HTTPException, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from gpu_attribution.blueprint.core.callers import Caller
from gpu_attribution.blueprint.runtime.deployment import Deployment
from gpu_attribution.blueprint.runtime.request_runner import RequestRunner
from gpu_attribution.blueprint.runtime.service import Service
from gpu_attribution.blueprint.views.jobs import JobViews
from gpu_attribution.dashboard.admission import admit, identify
from gpu_attribution.dashboard.site import PublicSite
from gpu_attribution.engine.model.diagnosis import to_json


@dataclass(frozen=True)
class AppState:
    service: Service
    deployment: Deployment
    runner: RequestRunner
    # Uploads are diagnosed on threads of their own, so that reads never wait behind them.
    upload_threads: CapacityLimiter
    # How many uploads each user has under way.
    uploads: Counter[str | None] = field(default_factory=Counter)


async def _get_state(request: Request) -> AppState:
    state: AppState = request.app.state.api
    return state


State = Annotated[AppState, Depends(_get_state)]
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False, scheme_name="token"))]


def may_read(request: Request, site: PublicSite, bearer: Bearer) -> Caller:
    """Admits operators to every route, and users to the routes that are marked `for_users`."""
    if caller := identify(request, site, by_cookie=False):
        return admit(request, caller)
    if bearer:
        problem = "the token is not known, has expired or was revoked"
    else:
        problem = "send a token, in the header Authorization with the scheme Bearer"
    if site.startup_token:
        problem += "; your account cannot be told from this request, and `attribution serve` printed a token at start"
    raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})


CurrentCaller = Annotated[Caller, Depends(may_read)]


async def may_write(caller: CurrentCaller) -> Caller:
    if not caller.may_write:
        raise HTTPException(403, "the token may only read; use one of server.write_tokens")
    return caller


Writer = Annotated[Caller, Depends(may_write)]


async def _get_jobs(site: PublicSite, caller: CurrentCaller) -> JobViews:
    return site.jobs.seen_by(caller)


# The stored jobs, as the caller of this request may see them.
CallerJobs = Annotated[JobViews, Depends(_get_jobs)]


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Serialises as the command line does, and skips FastAPI's slower validation of the response."""
    return Response(to_json(body, indent=None), status, headers, "application/json")
