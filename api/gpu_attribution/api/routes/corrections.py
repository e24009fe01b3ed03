"""Operators' confirmations and corrections, and the recurring lines that no signature matches."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Response
from pydantic import BaseModel, Field

from gpu_attribution.api.context import State, Writer, json_response
from gpu_attribution.api.problems import documented
from gpu_attribution.blueprint.core.corrections import Correction, Entry, Signed
from gpu_attribution.blueprint.core.periods import parse_duration
from gpu_attribution.blueprint.diagnosis.lookup import Name
from gpu_attribution.blueprint.features.corrections.recording import Statement
from gpu_attribution.blueprint.features.corrections.unrecognised import Unrecognised
from gpu_attribution.blueprint.runtime.verdicts import Verdicts
from gpu_attribution.blueprint.views.fleet import FleetViews
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.errors import WrongCall

router = APIRouter(prefix="/v1", responses=documented(401, 403, 422, 503))

_Id = Annotated[int, Path(ge=0, lt=10**18)]


class CorrectionListing(BaseModel, extra="forbid"):
    job_id: Name | None = None
    cluster: Name | None = None
    limit: Annotated[int, Field(ge=1, le=1000)] = 50
    cursor: Annotated[int | None, Field(ge=0, lt=10**18, description="The `next` of the page before.")] = None


class CorrectionPage(BaseModel):
    items: list[Entry]
    next: str | None


class LineListing(BaseModel, extra="forbid"):
    since: Annotated[str, Field(max_length=40, description="Jobs that ended within this time.")] = "30d"
    cluster: Name | None = None
    limit: Annotated[int, Field(ge=1, le=1000)] = 20
    min_jobs: Annotated[int, Field(ge=1, description="The fewest jobs that a line must be in.")] = 2


@router.post("/diagnoses/{id}/corrections", status_code=201, response_model=Correction, responses=documented(400, 404))
def correct(id: _Id, statement: Statement, state: State, caller: Writer) -> Response:
    """Confirm a verdict, or correct its `cause`, `nodes` or `ranks`. It applies to every diagnosis of the attempt."""
    entry = Verdicts(state.deployment).record(id, statement.by(caller.name), state.service.pipeline.ruleset)
    return json_response(entry, 201)


@router.post("/corrections/{id}/withdrawal", status_code=201, response_model=Correction, responses=documented(400, 404))
def withdraw_correction(id: _Id, signed: Signed, state: State, caller: Writer) -> Response:
    """Take an entry back. It stays on record, and the entry before it applies again, or else the engine's verdict."""
    entry = Verdicts(state.deployment).withdraw(id, signed.by(caller.name), state.service.pipeline.ruleset)
    return json_response(entry, 201)


@router.get("/corrections", response_model=CorrectionPage)
def list_corrections(listing: Annotated[CorrectionListing, Query()], state: State) -> Response:
    """Confirmations, corrections and withdrawals, the latest first."""
    fleet = FleetViews(state.deployment, listing.cluster)
    entries, cursor = fleet.corrections(listing.limit, listing.job_id, listing.cursor)
    return json_response({"items": entries, "next": cursor})


@router.get("/diagnoses/{id}/original", response_model=Diagnosis, responses=documented(404))
def get_original_diagnosis(id: _Id, state: State) -> Response:
    """The diagnosis as the engine made it, whatever an operator has said since. It is not advice to act on."""
    return json_response(FleetViews(state.deployment).record(id).engine_diagnosis)


@router.get("/unrecognised", response_model=Unrecognised)
def list_unrecognised(listing: Annotated[LineListing, Query()], state: State) -> Response:
    """The recurring lines behind the latest `unknown` verdicts, each with a draft of a signature."""
    try:
        max_age = parse_duration(listing.since)
    except ValueError as error:
        raise WrongCall(f"since: {error}") from error
    fleet = FleetViews(state.deployment, listing.cluster)
    return json_response(fleet.unrecognised(max_age, listing.limit, listing.min_jobs))
