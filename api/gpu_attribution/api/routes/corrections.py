"""Operators' confirmations and corrections, and the lines that no signature knows."""

import time
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Response
from pydantic import BaseModel, ConfigDict, Field

from gpu_attribution.api.context import Here, Who, may_read, may_write
from gpu_attribution.api.problems import documented
from gpu_attribution.blueprint.core.corrections import Correction, Entry, Signed
from gpu_attribution.blueprint.core.durations import parse_duration
from gpu_attribution.blueprint.diagnosis.lookup import Name
from gpu_attribution.blueprint.features.corrections import recording
from gpu_attribution.blueprint.features.corrections.recording import Statement
from gpu_attribution.blueprint.features.corrections.unrecognised import Unrecognised, find_unrecognised
from gpu_attribution.blueprint.store.corrections import Corrections
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.diagnosis import to_json

router = APIRouter(prefix="/v1", dependencies=[Depends(may_read)], responses=documented(401, 403, 422, 503))

_Id = Annotated[int, Path(ge=0, lt=10**18)]


class CorrectionListing(BaseModel):
    model_config = ConfigDict(extra="forbid")

    job_id: Name | None = None
    cluster: Name | None = None
    limit: Annotated[int, Field(ge=1, le=1000)] = 50
    cursor: Annotated[int | None, Field(ge=0, lt=10**18, description="The `next` of the page before.")] = None


class CorrectionPage(BaseModel):
    items: list[Entry]
    next: str | None


class LineListing(BaseModel):
    model_config = ConfigDict(extra="forbid")

    since: Annotated[str, Field(max_length=40, description="Jobs that ended within this time.")] = "30d"
    cluster: Name | None = None
    limit: Annotated[int, Field(ge=1, le=1000)] = 20
    min_jobs: Annotated[int, Field(ge=1, description="The fewest jobs that a line must be in.")] = 2


@router.post(
    "/diagnoses/{id}/corrections",
    dependencies=[Depends(may_write)],
    status_code=201,
    response_model=Correction,
    responses=documented(400, 404),
)
def correct(id: _Id, statement: Statement, here: Here, caller: Who) -> Response:
    """Confirm a verdict, or correct it with `cause`, `nodes` or `ranks`. This governs all diagnoses of the attempt."""
    service, statement = here.service, statement.by(caller.name)
    most_drains = service.config.advice.max_drain_nodes
    made = recording.record_statement(service.database, service.pipeline.ruleset, id, statement, most_drains)
    return _as_json(made, 201)


@router.post(
    "/corrections/{id}/withdrawal",
    dependencies=[Depends(may_write)],
    status_code=201,
    response_model=Correction,
    responses=documented(400, 404),
)
def withdraw_correction(id: _Id, signed: Signed, here: Here, caller: Who) -> Response:
    """Take an entry back. It stays on record, and the one before it governs again, or else the engine."""
    return _as_json(
        recording.withdraw(here.service.database, here.service.pipeline.ruleset, id, signed.by(caller.name)), 201
    )


@router.get("/corrections", response_model=CorrectionPage)
def list_corrections(listing: Annotated[CorrectionListing, Query()], here: Here) -> Response:
    """What operators have said, the latest first."""
    store, limit = Corrections(here.service.database), listing.limit
    found = store.entries(limit + 1, before=listing.cursor, job_id=listing.job_id, cluster=listing.cluster)
    return _as_json({"items": found[:limit], "next": found[limit - 1].id if len(found) > limit else None})


@router.get("/diagnoses/{id}/original", response_model=Diagnosis, responses=documented(404))
def get_original_diagnosis(id: _Id, here: Here) -> Response:
    """The diagnosis as the engine made it, whatever an operator has said since. It is not advice to act on."""
    return _as_json(recording.stored_diagnosis(here.service.database, id).engine_diagnosis)


@router.get("/unrecognised", response_model=Unrecognised)
def list_unrecognised(listing: Annotated[LineListing, Query()], here: Here) -> Response:
    """The recurring lines behind the latest `unknown` verdicts, each with a draft of a signature."""
    try:
        since = time.time() - parse_duration(listing.since).total_seconds()
    except ValueError as error:
        raise WrongCall(f"since: {error}") from error
    database = here.service.database
    return _as_json(
        find_unrecognised(database, since, listing.cluster, limit=listing.limit, fewest_jobs=listing.min_jobs)
    )


def _as_json(body: object, status: int = 200) -> Response:
    return Response(to_json(body, indent=None), status, media_type="application/json")
