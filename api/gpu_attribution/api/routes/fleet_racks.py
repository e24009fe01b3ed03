"""NVLink domains, and how to fill them."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query
from pydantic import BaseModel

from gpu_attribution.api.context import State, may_read
from gpu_attribution.api.problems import documented
from gpu_attribution.blueprint.diagnosis.lookup import Name
from gpu_attribution.blueprint.fleet.racks import slices, status
from gpu_attribution.blueprint.views.racks import plan_fleet_slices, survey_racks

router = APIRouter(prefix="/v1/fleet", dependencies=[Depends(may_read)], responses=documented(401, 403, 422))


class FleetRacks(BaseModel):
    clusters: list[status.RackSurvey]


@router.get("/racks")
def get_fleet_racks(state: State, cluster: Name | None = None) -> FleetRacks:
    """Each NVLink domain with its nodes' states. If the scheduler is down, these are the last known states."""
    return FleetRacks(clusters=survey_racks(state.deployment, cluster, state.deployment.config.racks.timeout))


@router.get("/slices", responses=documented(503))
def get_fleet_slices(
    state: State,
    cluster: Name | None = None,
    racks: Annotated[int | None, Query(ge=1, le=slices.MAX_RACKS)] = None,
    nodes_per_rack: Annotated[int | None, Query(ge=1, le=slices.MAX_RACK_NODES)] = None,
    unavailable: Annotated[float | None, Query(ge=0, le=1)] = None,
) -> slices.SlicePlan:
    """The nodes that each slice size leaves usable; by default for this fleet's racks and measured unavailability."""
    wait_seconds = state.deployment.config.racks.timeout
    return plan_fleet_slices(state.deployment, cluster, racks, nodes_per_rack, unavailable, wait_seconds)
