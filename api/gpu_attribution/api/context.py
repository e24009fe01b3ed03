"""What the routes work with, and who may call them."""

from dataclasses import dataclass
from typing import Annotated

from anyio import CapacityLimiter
from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CollectorRegistry

from gpu_attribution.api.dispatcher import Dispatcher
from gpu_attribution.blueprint.service import Service
from gpu_attribution.blueprint.tokens import Scope, scope_of


@dataclass(frozen=True)
class Context:
    service: Service
    dispatcher: Dispatcher
    metrics: CollectorRegistry
    # Scans get threads of their own, so that reads never queue behind them.
    scans: CapacityLimiter


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


Here = Annotated[Context, Depends(_context)]
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False, scheme_name="token"))]


async def may_read(here: Here, bearer: _Bearer) -> Scope:
    scope = scope_of(here.service.config.server, bearer.credentials if bearer else None)
    if scope is None:
        problem = "the token is not known" if bearer else "send a token, as `Authorization: Bearer TOKEN`"
        raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
    return scope


async def may_write(scope: Annotated[Scope, Depends(may_read)]) -> None:
    if scope != "write":
        raise HTTPException(403, "the token may only read; use one of server.write_tokens")
