"""What the routes work with, and who may call them."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated, Any

from anyio import CapacityLimiter
from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CollectorRegistry

from gpu_attribution.blueprint.core.callers import Caller
from gpu_attribution.blueprint.core.records import Record
from gpu_attribution.blueprint.features.access.visibility import UserView
from gpu_attribution.blueprint.features.advice.current import as_json_with_advice
from gpu_attribution.blueprint.runtime.request_runner import Dispatcher
from gpu_attribution.blueprint.runtime.service import Service
from gpu_attribution.dashboard.admission import admit, identify
from gpu_attribution.dashboard.admission import for_users as for_users
from gpu_attribution.dashboard.site import Site, site_of


@dataclass(frozen=True)
class Context:
    service: Service
    dispatcher: Dispatcher
    metrics: CollectorRegistry
    # Scans get threads of their own, so that reads never queue behind them.
    scans: CapacityLimiter
    view: UserView
    # Those under way, by user.
    uploads: Counter[str | None] = field(default_factory=Counter)


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


Here = Annotated[Context, Depends(_context)]
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False, scheme_name="token"))]


def may_read(request: Request, site: Annotated[Site, Depends(site_of)], bearer: Bearer) -> Caller:
    """Admits operators, and users to the routes that are marked `for_users`."""
    if caller := identify(request, site, by_cookie=False):
        return admit(request, caller)
    unknown = "the token is not known, has expired or was revoked"
    problem = unknown if bearer else "send a token, in the header Authorization with the scheme Bearer"
    if site.startup_token:
        problem += "; your account cannot be told from this request, and `attribution serve` printed a token at start"
    raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})


Who = Annotated[Caller, Depends(may_read)]


async def may_write(caller: Who) -> Caller:
    if not caller.may_write:
        raise HTTPException(403, "the token may only read; use one of server.write_tokens")
    return caller


def visible_record(here: Context, caller: Caller, id: str, subject: str = "this id") -> Record:
    """Another user's diagnosis is refused in the same words as one that does not exist."""
    record = here.service.diagnoses.get(int(id)) if re.fullmatch("[0-9]{1,18}", id) else None
    if record is None or not (caller.is_operator or caller.may_see(record.diagnosis.workload)):
        raise HTTPException(404, f"no diagnosis has {subject}; to find a job's, use /v1/diagnoses?job_id=")
    return here.view.shown(record, caller)


def as_served(here: Context, caller: Caller, record: Record) -> dict[str, Any]:
    """Of a record that has been cut to what the caller may see. A node's present state is not of a user's job."""
    if caller.is_operator:
        return as_json_with_advice(here.service.database, here.service.config, [record])[0]
    return record.as_dict() | {"current_advice": []}
