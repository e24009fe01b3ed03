"""Diagnoses by job id, and the stored ones."""

import asyncio
import json
import re
from datetime import datetime
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Depends, HTTPException, Query, Response
from pydantic import BaseModel, ConfigDict, Field

from gpu_attribution.api.context import Here, may_read, may_write
from gpu_attribution.api.problems import documented
from gpu_attribution.api.schemas import DiagnosisPage, ParkedJobs, RequestStatus, StoredDiagnosis
from gpu_attribution.blueprint.lookup import Lookup, Name
from gpu_attribution.blueprint.store.records import Record
from gpu_attribution.blueprint.store.requests import PENDING, StoredRequest
from gpu_attribution.blueprint.store.search import CURSOR, Filters, Search
from gpu_attribution.blueprint.store.sweeps import Sweeps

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
    cursor: Annotated[str | None, Field(pattern=CURSOR, description="The `next` of the page before.")] = None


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
async def diagnose(
    lookup: Lookup, here: Here, wait: Annotated[float, Query(ge=0, le=600, description="Seconds.")] = 30
) -> Response:
    """Collect a job's evidence, diagnose it, and store the diagnosis."""
    result = here.dispatcher.submit(lookup)
    waiting = asyncio.wrap_future(result)
    waiting.add_done_callback(lambda done: done.cancelled() or done.exception())  # unread, asyncio would log it
    await asyncio.wait([waiting], timeout=wait)
    if not result.done():
        return _status(await to_thread.run_sync(here.dispatcher.follow, lookup, result), None)
    answer = result.result()
    location = {"Location": f"/v1/diagnoses/{answer.record.id}"}
    return await to_thread.run_sync(lambda: as_json(answer.record.as_dict(), 201 if answer.is_new else 200, location))


@router.get("/diagnoses", response_model=DiagnosisPage)
def list_diagnoses(listing: Annotated[Listing, Query()], here: Here) -> Response:
    """The current diagnosis of each attempt, newest first."""
    search = Search(here.service.database)
    page = search.page(Filters(**listing.model_dump(exclude={"limit", "cursor"})), listing.limit, listing.cursor)
    return as_json({"items": [record.as_dict() for record in search.records_of(page)], "next": page.next})


@router.get("/diagnoses/{id}", response_model=StoredDiagnosis, responses=documented(404))
def get_diagnosis(id: str, here: Here) -> Response:
    """One diagnosis, also one that has been superseded."""
    record = here.service.diagnoses.get(int(id)) if re.fullmatch("[0-9]{1,18}", id) else None
    if record is None:
        raise HTTPException(404, "no diagnosis has this id; to find a job's, use /v1/diagnoses?job_id=")
    return as_json(record.as_dict())


@router.get("/requests/{id}", response_model=RequestStatus, responses=_STILL_PENDING | documented(404))
def get_request(id: str, here: Here) -> Response:
    """What became of a request that was answered 202. It is kept for a week."""
    request = here.dispatcher.requests.get(id) if re.fullmatch("[0-9a-f]{32}", id) else None
    if request is None:
        raise HTTPException(404, "no request of the last week has this id")
    return _status(request, here.service.diagnoses.get(request.diagnosis_id) if request.diagnosis_id else None)


@router.get("/parked")
def list_parked(here: Here) -> ParkedJobs:
    """The latest 1,000 attempts that failed every try. Posting one tries it again."""
    return ParkedJobs(items=Sweeps(here.service.database).parked(1000))


def _status(request: StoredRequest, record: Record | None) -> Response:
    body = {"id": request.id, "state": request.state, "diagnosis": record and record.as_dict(), "error": request.error}
    if request.state == PENDING:
        return as_json(body, 202, {"Location": f"/v1/requests/{request.id}", "Retry-After": "2"})
    return as_json(body, headers={"Location": f"/v1/diagnoses/{record.id}"} if record else None)
