"""NVLink domains, and how to fill them."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query
from pydantic import BaseModel

from gpu_attribution.api.context import Here, may_read
from gpu_attribution.api.problems import documented
from gpu_attribution.blueprint.diagnosis.lookup import Name
from gpu_attribution.blueprint.fleet.racks import slices, status
from gpu_attribution.blueprint.fleet.topology.cache import get_topology_cache

router = APIRouter(prefix="/v1/fleet", dependencies=[Depends(may_read)], responses=documented(401, 403, 422))


class FleetRacks(BaseModel):
    clusters: list[status.RackSurvey]


@router.get("/racks")
def get_fleet_racks(here: Here, cluster: Name | None = None) -> FleetRacks:
    """Each NVLink domain with its nodes' states. If the scheduler is down, `problem` says so beside the last known."""
    config, database = here.service.config, here.service.database
    atlas = get_topology_cache(config)
    return FleetRacks(
        clusters=[
            status.describe_racks(each.name, *status.current_topology(each, config, database, config.racks.timeout))
            for each in ([atlas.one(cluster)] if cluster else atlas.clusters())
        ]
    )


@router.get("/slices", responses=documented(503))
def get_fleet_slices(
    here: Here,
    cluster: Name | None = None,
    racks: Annotated[int | None, Query(ge=1, le=slices.MAX_RACKS)] = None,
    nodes_per_rack: Annotated[int | None, Query(ge=1, le=slices.MAX_RACK_NODES)] = None,
    unavailable: Annotated[float | None, Query(ge=0, le=1)] = None,
) -> slices.SlicePlan:
    """The nodes that each slice size leaves usable; by default for this fleet's racks and measured unavailability."""
    config = here.service.config
    fleet = None if racks and nodes_per_rack else get_topology_cache(config).one(cluster).required(config.racks.timeout)
    sizes = slices.rack_sizes(fleet, racks, nodes_per_rack)
    if unavailable is None:
        return slices.plan_slices(sizes, *status.estimate_unavailability(config, here.service.database, cluster))
    return slices.plan_slices(sizes, unavailable)
