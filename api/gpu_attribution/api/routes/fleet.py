"""The fleet's reliability report."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response
from pydantic import BaseModel, ConfigDict, Field

from gpu_attribution.api.context import State, json_response, may_read
from gpu_attribution.api.problems import documented
from gpu_attribution.blueprint.core.periods import parse_period
from gpu_attribution.blueprint.diagnosis.lookup import Name
from gpu_attribution.blueprint.fleet.reliability.model import Nodes, Report
from gpu_attribution.blueprint.fleet.reliability.report import DIMENSIONS, Dimension
from gpu_attribution.blueprint.views.fleet import FleetViews

router = APIRouter(prefix="/v1/fleet", dependencies=[Depends(may_read)], responses=documented(401, 403, 422, 503))


class FleetPeriod(BaseModel):
    # A misspelt filter would otherwise report on everything.
    model_config = ConfigDict(extra="forbid")

    since: Annotated[
        Name | None, Field(description="An age or a date, widened to whole UTC days.", examples=["30d"])
    ] = None
    until: Annotated[Name | None, Field(description="Exclusive; by default now.")] = None
    cluster: Name | None = None


class ReportQuery(FleetPeriod):
    by: Annotated[list[Dimension], Field(max_length=5, description="The groupings wanted; by default all.")] = []
    gpus: Annotated[
        list[Annotated[int, Field(ge=1, le=10**7)]],
        Field(max_length=20, description="Job sizes to advise a checkpoint interval for."),
    ] = []


@router.get("/report", response_model=Report)
def get_fleet_report(state: State, query: Annotated[ReportQuery, Query()]) -> Response:
    """Interruptions, their cost, goodput and node availability, against the period before."""
    return json_response(_report(state, query, query.by or list(DIMENSIONS), query.gpus))


@router.get("/availability", response_model=Nodes)
def get_fleet_availability(state: State, query: Annotated[FleetPeriod, Query()]) -> Response:
    """Node faults, unavailability and repair time: the `nodes` of the report."""
    return json_response(_report(state, query, [], []).nodes)


def _report(state: State, query: FleetPeriod, by: list[Dimension], sizes: list[int]) -> Report:
    period = parse_period(query.since, query.until) if query.since or query.until else None
    return FleetViews(state.deployment, query.cluster).reliability(period, by, sizes)
