"""Every error, as application/problem+json (RFC 9457), or as a page for a browser."""

import logging
from collections.abc import Mapping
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
from gpu_attribution.dashboard.admission import admitted
from gpu_attribution.dashboard.site import site_of
from gpu_attribution.engine import InputError, RuleError
from gpu_attribution.engine.text.wording import printable, shorten

MEDIA_TYPE = "application/problem+json"

# The first that fits.
_STATUSES = {
    UnknownJob: 404,
    StoreError: 503,
    BackendError: 503,
    Parked: 500,
    ConfigError: 500,
    RuleError: 500,
    InputError: 422,
}

_STRANGER = Caller()

log = logging.getLogger(__name__)


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str


def problem_of(error: BaseException) -> Problem:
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
    elif known := next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), None):
        status, detail = known, str(error)
    return Problem(title=HTTPStatus(status).phrase, status=status, detail=shorten(printable(detail), 2000))


def as_told(problem: Problem, caller: Caller) -> Problem:
    """What a failing backend says may name its address, or another job."""
    if caller.is_operator or problem.status < HTTPStatus.INTERNAL_SERVER_ERROR:
        return problem
    return problem.model_copy(update={"detail": "the service or one of its backends failed; its log tells an operator"})


def respond(error: BaseException, caller: Caller = _STRANGER) -> Response:
    problem = problem_of(error)
    headers: Mapping[str, str] | None = error.headers if isinstance(error, HTTPException) else None
    if problem.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        log.error("%s", problem.detail)
    return Response(as_told(problem, caller).model_dump_json(), problem.status, headers, MEDIA_TYPE)


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": HTTPStatus(status).phrase, "content": content} for status in statuses}


def install(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        site = await site_of(request)
        caller = admitted(request) or (site.caller if site.server.is_open else _STRANGER)
        response, problem = respond(error, caller), as_told(problem_of(error), caller)
        in_a_browser = "text/html" in request.headers.get("accept", "") and not request.url.path.startswith("/v1/")
        if in_a_browser and problem.status >= HTTPStatus.BAD_REQUEST:
            return replace(site, caller=caller).error_page(problem.status, problem.detail)
        return response

    for kind in (HTTPException, RequestValidationError, ClientDisconnect, *_STATUSES, Exception):
        app.add_exception_handler(kind, handle)
