"""Diagnoses by job id, and the stored ones."""

import asyncio
import json
import re
from datetime import datetime
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Depends, HTTPException, Query, Response
from pydantic import BaseModel, ConfigDict, Field

from gpu_attribution.api.context import Context, Here, Who, as_served, may_read, may_write, visible_record
from gpu_attribution.api.problems import Problem, as_told, documented
from gpu_attribution.api.schemas import DiagnosisPage, ParkedJobs, RequestStatus, StoredDiagnosis
from gpu_attribution.blueprint.core.callers import Caller
from gpu_attribution.blueprint.core.records import CURSOR_PATTERN, PENDING, Filters, Record, StoredRequest
from gpu_attribution.blueprint.diagnosis.lookup import Lookup, Name
from gpu_attribution.blueprint.features.access.visibility import FIELDS_FOR_USERS, find_visible_attempt
from gpu_attribution.blueprint.store.search import DiagnosisSearch
from gpu_attribution.blueprint.store.sweeps import Sweeps
from gpu_attribution.dashboard.admission import for_users
from gpu_attribution.rules.findings.speed.baseline import compare_with_baseline

router = APIRouter(prefix="/v1", dependencies=[Depends(may_read)], responses=documented(401, 403, 422, 503))

_STILL_PENDING: dict[int | str, dict[str, Any]] = {202: {"model": RequestStatus, "description": "Still under way"}}


class Listing(BaseModel):
    # A misspelt filter would otherwise list everything.
    model_config = ConfigDict(extra="forbid")

    job_id: Name | None = None
    cluster: Name | None = None
    node: Annotated[Name | None, Field(description="Jobs that ran on this node.")] = None
    responsible: Annotated[bool, Field(description="With `node`: only those that it was at fault in.")] = False
    user: Name | None = None
    cause: Name | None = None
    sub_domain: Name | None = None
    state: Annotated[Name | None, Field(description="The `terminal_state`.")] = None
    since: Annotated[datetime | None, Field(description="Attempts that ended at or after this time.")] = None
    until: Annotated[datetime | None, Field(description="Attempts that ended before this time.")] = None
    limit: Annotated[int, Field(ge=1, le=1000)] = 50
    cursor: Annotated[str | None, Field(pattern=CURSOR_PATTERN, description="The `next` of the page before.")] = None


def as_json(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


@router.post(
    "/diagnoses",
    dependencies=[Depends(may_write)],
    status_code=201,
    response_model=StoredDiagnosis,
    responses={200: {"model": StoredDiagnosis, "description": "A final diagnosis was stored already"}}
    | _STILL_PENDING
    | documented(400, 404, 413, 429),
)
@for_users
async def diagnose(
    lookup: Lookup, here: Here, caller: Who, wait: Annotated[float, Query(ge=0, le=600, description="Seconds.")] = 30
) -> Response:
    """Collect a job's evidence, diagnose it, and store the diagnosis."""
    if not caller.is_operator:
        await to_thread.run_sync(_require_own, here, caller, lookup)
    result = here.dispatcher.submit(lookup)
    waiting = asyncio.wrap_future(result)
    waiting.add_done_callback(lambda done: done.cancelled() or done.exception())  # unread, asyncio would log it
    await asyncio.wait([waiting], timeout=wait)
    if not result.done():
        return _status(await to_thread.run_sync(here.dispatcher.follow, lookup, result, caller.name), None, caller)
    answer = result.result()
    location = {"Location": f"/v1/diagnoses/{answer.record.id}"}
    status = 201 if answer.is_new else 200
    return await to_thread.run_sync(lambda: as_json(_body(here, caller, answer.record), status, location))


@router.get("/diagnoses", response_model=DiagnosisPage)
@for_users
def list_diagnoses(listing: Annotated[Listing, Query()], here: Here, caller: Who) -> Response:
    """The current diagnosis of each attempt, newest first."""
    search = DiagnosisSearch(here.service.database, caller)
    page = search.page(Filters(**listing.model_dump(exclude={"limit", "cursor"})), listing.limit, listing.cursor)
    items = [_body(here, caller, record) for record in search.records_of(page)]
    return as_json({"items": items, "next": page.next})


@router.get("/diagnoses/{id}", response_model=StoredDiagnosis, responses=documented(404))
@for_users
def get_diagnosis(
    id: str,
    here: Here,
    caller: Who,
    baseline: Annotated[str | None, Query(description="The id of a good run's diagnosis, to compare with.")] = None,
) -> Response:
    """One diagnosis, also one that has been superseded. A comparison is made for the answer, and is not stored."""
    record = visible_record(here, caller, id)
    if baseline is None:
        return as_json(as_served(here, caller, record))
    good = visible_record(here, caller, baseline, "the id in `baseline`").diagnosis
    compared = compare_with_baseline(record.diagnosis, good, f"job {good.workload.id}")
    return as_json(as_served(here, caller, record) | json.loads(compared.to_json()))


@router.get("/requests/{id}", response_model=RequestStatus, responses=_STILL_PENDING | documented(404))
@for_users
def get_request(id: str, here: Here, caller: Who) -> Response:
    """What became of a request that was answered 202. It is kept for a week."""
    request = here.dispatcher.requests.get(id) if re.fullmatch("[0-9a-f]{32}", id) else None
    if request is None or not (caller.is_operator or request.asked_by == caller.name):
        raise HTTPException(404, "no request of the last week has this id")
    record = here.service.diagnoses.get(request.diagnosis_id) if request.diagnosis_id else None
    return _status(request, _body(here, caller, record) if record else None, caller)


@router.get("/parked")
def list_parked(here: Here) -> ParkedJobs:
    """The latest 1,000 attempts that failed every try. Posting one tries it again."""
    return ParkedJobs(items=Sweeps(here.service.database).parked(1000))


def _require_own(here: Context, user: Caller, lookup: Lookup) -> None:
    """Whose the job is must be known before any work is done on it."""
    if others := sorted(lookup.model_dump(exclude_defaults=True).keys() - FIELDS_FOR_USERS):
        raise HTTPException(403, f"only operators may give {', '.join(others)}; name your job by its id")
    find_visible_attempt(user, here.service.pipeline, lookup)


def _body(here: Context, caller: Caller, record: Record) -> dict[str, Any]:
    """The id may have gone to another's job since it was looked up."""
    if not (caller.is_operator or caller.may_see(record.diagnosis.workload)):
        raise HTTPException(404, f"{caller.name} has no such job")
    return as_served(here, caller, here.view.shown(record, caller))


def _status(request: StoredRequest, diagnosis: dict[str, Any] | None, caller: Caller) -> Response:
    error = request.error and as_told(Problem(**request.error), caller).model_dump()
    body = {"id": request.id, "state": request.state, "diagnosis": diagnosis, "error": error}
    if request.state == PENDING:
        return as_json(body, 202, {"Location": f"/v1/requests/{request.id}", "Retry-After": "2"})
    return as_json(body, headers={"Location": f"/v1/diagnoses/{diagnosis['id']}"} if diagnosis else None)
