"""Diagnoses uploaded evidence: by itself, or as a job's files that the service has no permission to read."""

import logging
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from pydantic import BaseModel, Field

from gpu_attribution.api.context import CallerJobs, CurrentCaller, State, Writer, may_write
from gpu_attribution.api.problems import documented
from gpu_attribution.api.routes.diagnoses import stored_response
from gpu_attribution.api.schemas import StoredDiagnosis
from gpu_attribution.api.uploads import read_upload
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence
from gpu_attribution.blueprint.diagnosis.lookup import Lookup, Name
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.features.access.uploads import Whereabouts
from gpu_attribution.blueprint.features.access.visibility import find_visible_attempt
from gpu_attribution.dashboard.admission import for_users
from gpu_attribution.engine import Diagnosis

router = APIRouter(prefix="/v1", responses=documented(401, 403, 422))
log = logging.getLogger(__name__)

_MAX_UPLOADS_PER_USER = 2
_MANIFEST = {"$ref": "#/components/schemas/AttributionRequest"}
_STREAMS = {"type": "array", "items": {"type": "string", "format": "binary"}}
_FORM = {"type": "object", "required": ["manifest"], "properties": {"manifest": _MANIFEST, "stream": _STREAMS}}
_UPLOAD_BODY = {
    "required": True,
    "content": {
        "application/json": {"schema": _MANIFEST},
        "multipart/form-data": {"schema": _FORM, "encoding": {"manifest": {"contentType": "application/json"}}},
    },
}


@router.post(
    "/attributions",
    dependencies=[Depends(may_write)],
    response_model=Diagnosis,
    responses=documented(400, 413, 415),
    openapi_extra={"requestBody": _UPLOAD_BODY},
)
async def attribute(request: Request, state: State) -> Response:
    """Diagnose the evidence in the request. Nothing is collected, and nothing is stored."""
    evidence = await read_upload(request, state.service.config.server)

    def diagnose() -> str:
        return analyse_evidence(evidence, state.service.pipeline.ruleset).diagnosis.to_json()

    return Response(await to_thread.run_sync(diagnose, limiter=state.upload_threads), media_type="application/json")


class AttemptQuery(BaseModel, extra="forbid", str_strip_whitespace=True):
    job_id: Name
    cluster: Name | None = None
    attempt: Annotated[int, Field(ge=1, le=10**6)] | None = None

    def lookup(self) -> Lookup:
        return Lookup(job_id=self.job_id, cluster=self.cluster, attempt=self.attempt)


class SupplyQuery(AttemptQuery):
    replace: Annotated[bool, Field(description="Drop what was supplied for this attempt before.")] = False


@router.get("/whereabouts", responses=documented(404, 503))
@for_users
def get_whereabouts(query: Annotated[AttemptQuery, Query()], state: State, caller: CurrentCaller) -> Whereabouts:
    """Where an attempt's files may be. It is for `diagnose --server`, and reads none of them."""
    config = state.service.config
    attempt = find_visible_attempt(caller, state.service.pipeline, query.lookup())
    return Whereabouts.of(attempt, config.files, config.zone(), config.server.max_upload_mib)


@router.post(
    "/supplies",
    status_code=201,
    response_model=StoredDiagnosis,
    responses={200: {"model": StoredDiagnosis, "description": "The stored diagnosis says the same"}}
    | documented(400, 404, 413, 415, 429, 503),
    openapi_extra={"requestBody": _UPLOAD_BODY},
)
@for_users
async def supply(
    query: Annotated[SupplyQuery, Query()], request: Request, state: State, caller: Writer, jobs: CallerJobs
) -> Response:
    """Diagnose a job with these logs, dumps and captures too, and store the diagnosis. They cannot blame a node."""
    service, uploads = state.service, state.uploads
    attempt = await to_thread.run_sync(find_visible_attempt, caller, service.pipeline, query.lookup())
    if not caller.is_operator and uploads[caller.name] >= _MAX_UPLOADS_PER_USER:
        raise HTTPException(429, "two of your uploads are under way; wait for one to end", {"Retry-After": "30"})
    uploads[caller.name] += 1
    try:
        evidence = await read_upload(request, service.config.server, may_be_empty=query.replace)
        if evidence.job != JobFile() or evidence.coverage:
            raise HTTPException(422, "send only `observations`; the scheduler describes the job")

        def diagnose() -> Response:
            stored = service.diagnose_with_uploads(attempt, evidence.items, replace=query.replace)
            sender = caller.name or "an operator's token"
            log.info("%s supplied %d files for diagnosis %d", sender, len(evidence.items), stored.record.id)
            return stored_response(jobs, stored)

        return await to_thread.run_sync(diagnose, limiter=state.upload_threads)
    finally:
        uploads[caller.name] -= 1
