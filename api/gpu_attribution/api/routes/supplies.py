"""Lets a job's owner upload the files that the service has no permission to read."""

import logging
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from gpu_attribution.api.context import CallerJobs, CurrentCaller, State, may_write
from gpu_attribution.api.problems import documented
from gpu_attribution.api.routes.attributions import UPLOAD
from gpu_attribution.api.routes.diagnoses import stored_response
from gpu_attribution.api.schemas import StoredDiagnosis
from gpu_attribution.api.uploads import read_upload
from gpu_attribution.blueprint.diagnosis.lookup import Lookup, Name
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.features.access.uploads import Whereabouts
from gpu_attribution.blueprint.features.access.visibility import find_visible_attempt
from gpu_attribution.dashboard.admission import for_users

router = APIRouter(prefix="/v1", responses=documented(401, 403, 404, 422, 503))

_MAX_UPLOADS_PER_USER = 2

log = logging.getLogger(__name__)


class AttemptQuery(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    job_id: Name
    cluster: Name | None = None
    attempt: Annotated[int, Field(ge=1, le=10**6)] | None = None

    def lookup(self) -> Lookup:
        return Lookup(job_id=self.job_id, cluster=self.cluster, attempt=self.attempt)


class SupplyQuery(AttemptQuery):
    replace: Annotated[bool, Field(description="Drop what was supplied for this attempt before.")] = False


@router.get("/whereabouts")
@for_users
def get_whereabouts(query: Annotated[AttemptQuery, Query()], state: State, caller: CurrentCaller) -> Whereabouts:
    """Where an attempt's files may be. It is for `diagnose --server`, and reads none of them."""
    config = state.service.config
    attempt = find_visible_attempt(caller, state.service.pipeline, query.lookup())
    return Whereabouts.of(attempt, config.files, config.zone(), config.server.max_upload_mib)


@router.post(
    "/supplies",
    dependencies=[Depends(may_write)],
    status_code=201,
    response_model=StoredDiagnosis,
    responses={200: {"model": StoredDiagnosis, "description": "The stored diagnosis says the same"}}
    | documented(400, 413, 415, 429),
    openapi_extra={"requestBody": UPLOAD},
)
@for_users
async def supply(
    query: Annotated[SupplyQuery, Query()], request: Request, state: State, caller: CurrentCaller, jobs: CallerJobs
) -> Response:
    """Diagnose a job with these logs, dumps and captures too, and store the diagnosis. They cannot blame a node."""
    service = state.service
    attempt = await to_thread.run_sync(find_visible_attempt, caller, service.pipeline, query.lookup())
    uploads = state.uploads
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
