"""The fleet's reliability report, its suspects and repairs, and its racks."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from fastapi.responses import PlainTextResponse
from pydantic import AwareDatetime, BaseModel, Field

from gpu_attribution.api.context import State, json_response, may_write
from gpu_attribution.api.problems import documented
from gpu_attribution.blueprint.core.periods import parse_period
from gpu_attribution.blueprint.diagnosis.lookup import Name
from gpu_attribution.blueprint.fleet.racks import slices, status
from gpu_attribution.blueprint.fleet.reliability.report import DIMENSIONS, Dimension, Nodes, Report
from gpu_attribution.blueprint.fleet.suspects.device_history import GpuHistory
from gpu_attribution.blueprint.fleet.suspects.model import Survey
from gpu_attribution.blueprint.fleet.suspects.repairs import RecordedRepair
from gpu_attribution.blueprint.views.fleet import FleetViews, exclude_hostlist
from gpu_attribution.blueprint.views.racks import RackViews

_TOPOLOGY_WAIT_SECONDS = 0.3
_When = Annotated[str | None, Query(max_length=40, description="An age such as 7d, or an ISO date or time.")]

router = APIRouter(prefix="/v1/fleet", responses=documented(401, 403, 422, 503))
# A scheduler that is down is no error on /racks.
racks_router = APIRouter(prefix="/v1/fleet", responses=documented(401, 403, 422))


# A misspelt filter would otherwise report on everything.
class FleetPeriod(BaseModel, extra="forbid"):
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


class NewRepair(BaseModel, extra="forbid"):
    name: Annotated[Name, Field(description="A node, a switch, or a GPU's UUID.")]
    cluster: Name | None = None
    gpu: Annotated[Name | None, Field(description="Only this GPU: a UUID or a PCI address.")] = None
    port: Annotated[Name | None, Field(description="Only this port.")] = None
    time: Annotated[AwareDatetime | None, Field(description="By default now.")] = None
    note: Annotated[str | None, Field(max_length=1000)] = None


class RepairList(BaseModel):
    items: list[RecordedRepair]


def _survey(state: State, since: _When = None, until: _When = None, cluster: Name | None = None) -> Survey:
    period = parse_period(since, until, state.deployment.config.history.window)
    return FleetViews(state.deployment, cluster).suspects(period, _TOPOLOGY_WAIT_SECONDS)


_Survey = Annotated[Survey, Depends(_survey)]


@router.get("/suspects", response_model=Survey)
def get_suspects(survey: _Survey) -> Response:
    """The nodes, GPUs, links, ports and switches to repair, each with the jobs that show it, and the incidents."""
    return json_response(survey)


@router.get("/suspects/exclude", response_class=PlainTextResponse)
def get_exclude(survey: _Survey) -> str:
    """A hostlist for `sbatch --exclude`; an empty line if there is no suspect."""
    return exclude_hostlist(survey, "`cluster`") + "\n"


@router.get("/gpus/{uuid}", response_model=GpuHistory, responses=documented(404))
def get_gpu(uuid: str, state: State) -> Response:
    """One GPU's history without any user's data, for its vendor. The GPU's serial number works too."""
    history = FleetViews(state.deployment).gpu_history(uuid)
    if history is None:
        raise HTTPException(404, "nothing is stored of this GPU")
    return json_response(history)


@router.get("/repairs", response_model=RepairList)
def list_repairs(state: State, name: Name | None = None, cluster: Name | None = None) -> Response:
    """The repairs that were recorded, the latest first."""
    return json_response({"items": FleetViews(state.deployment, cluster).repairs(name)})


@router.post("/repairs", dependencies=[Depends(may_write)], status_code=201, response_model=RecordedRepair)
def record_repair(repair: NewRepair, state: State) -> Response:
    """Record a repair, so that earlier faults no longer count."""
    moment = repair.time.timestamp() if repair.time else None
    recorded = state.deployment.record_repair(moment=moment, **repair.model_dump(exclude={"time"}))
    return json_response(recorded, 201)


@router.delete("/repairs/{id}", dependencies=[Depends(may_write)], status_code=204, responses=documented(404))
def undo_repair(id: str, state: State) -> None:
    """Take back a repair that was recorded in error."""
    if not state.deployment.undo_repair(id):
        raise HTTPException(404, "no repair has this id")


class FleetRacks(BaseModel):
    clusters: list[status.RackSurvey]


@racks_router.get("/racks")
def get_fleet_racks(state: State, cluster: Name | None = None) -> FleetRacks:
    """Each NVLink domain with its nodes' states. If the scheduler is down, these are the last known states."""
    return FleetRacks(clusters=RackViews(state.deployment, cluster).surveys())


@racks_router.get("/slices", responses=documented(503))
def get_fleet_slices(
    state: State,
    cluster: Name | None = None,
    racks: Annotated[int | None, Query(ge=1, le=slices.MAX_RACKS)] = None,
    nodes_per_rack: Annotated[int | None, Query(ge=1, le=slices.MAX_RACK_NODES)] = None,
    unavailable: Annotated[float | None, Query(ge=0, le=1)] = None,
) -> slices.SlicePlan:
    """The nodes that each slice size leaves usable; by default for this fleet's racks and measured unavailability."""
    return RackViews(state.deployment, cluster).plan_slices(racks, nodes_per_rack, unavailable)
