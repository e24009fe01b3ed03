"""Turns every error into application/problem+json (RFC 9457), or into a page for a browser."""

import logging
from dataclasses import replace
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gpu_attribution.blueprint import BackendError
from gpu_attribution.blueprint.core.callers import Caller
from gpu_attribution.blueprint.core.errors import ConfigError, Parked, StoreError, UnknownJob, describe_problem
from gpu_attribution.dashboard.site import get_site
from gpu_attribution.engine import InputError, RuleError
from gpu_attribution.engine.text.wording import printable, shorten

MEDIA_TYPE = "application/problem+json"
Responses = dict[int | str, dict[str, Any]]

# An error gets the status of the first of these classes that it belongs to.
_STATUSES = {
    UnknownJob: 404,
    StoreError: 503,
    BackendError: 503,
    Parked: 500,
    ConfigError: 500,
    RuleError: 500,
    InputError: 422,
}

_ANONYMOUS = Caller()

log = logging.getLogger(__name__)


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str


def to_problem(error: BaseException) -> Problem:
    status, detail = 500, "an unexpected error; the service's log has it"
    if isinstance(error, HTTPException):
        status, detail = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            status, detail = 400, f"the body is not JSON: {first['ctx']['error']}"
        else:
            status, detail = 422, describe_problem({**first, "loc": first["loc"][1:] or first["loc"]})
    elif isinstance(error, ClientDisconnect):
        status, detail = 400, "the body was cut short"
    else:
        for kind, kind_status in _STATUSES.items():
            if isinstance(error, kind):
                status, detail = kind_status, str(error)
                break
    return Problem(title=HTTPStatus(status).phrase, status=status, detail=shorten(printable(detail), 2000))


def redact(problem: Problem, caller: Caller) -> Problem:
    """Hides a server error's detail from a user, because it may name a backend's address or another job."""
    if caller.is_operator or problem.status < HTTPStatus.INTERNAL_SERVER_ERROR:
        return problem
    return problem.model_copy(update={"detail": "the service or one of its backends failed; its log tells an operator"})


def respond(error: BaseException, caller: Caller = _ANONYMOUS) -> Response:
    problem = to_problem(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    if problem.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        log.error("%s", problem.detail)
    return Response(redact(problem, caller).model_dump_json(), problem.status, headers, MEDIA_TYPE)


def documented(*statuses: int) -> Responses:
    """The OpenAPI description of a route's errors."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": HTTPStatus(status).phrase, "content": content} for status in statuses}


def install(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        site = await get_site(request)
        # `admit` records the caller, unless the request failed before that.
        caller = getattr(request.state, "caller", site.caller if site.server.is_open else _ANONYMOUS)
        response, problem = respond(error, caller), redact(to_problem(error), caller)
        in_a_browser = "text/html" in request.headers.get("accept", "") and not request.url.path.startswith("/v1/")
        if in_a_browser and problem.status >= HTTPStatus.BAD_REQUEST:
            values = {"title": problem.title, "detail": problem.detail, "signed_in": False}
            return replace(site, caller=caller).page("error.html", problem.status, **values)
        return response

    for kind in (HTTPException, RequestValidationError, ClientDisconnect, *_STATUSES, Exception):
        app.add_exception_handler(kind, handle)
