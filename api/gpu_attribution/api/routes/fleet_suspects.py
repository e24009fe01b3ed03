"""The suspects to repair, the recorded repairs, and one GPU's history."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from fastapi.responses import PlainTextResponse
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from gpu_attribution.api.context import State, json_response, may_read, may_write
from gpu_attribution.api.problems import documented
from gpu_attribution.blueprint.core.periods import parse_period
from gpu_attribution.blueprint.diagnosis.lookup import Name
from gpu_attribution.blueprint.fleet.suspects.device_history import GpuHistory
from gpu_attribution.blueprint.fleet.suspects.model import Survey
from gpu_attribution.blueprint.fleet.suspects.repairs import RecordedRepair
from gpu_attribution.blueprint.runtime import fleet_records
from gpu_attribution.blueprint.views.fleet import FleetViews, exclude_hostlist

router = APIRouter(prefix="/v1/fleet", dependencies=[Depends(may_read)], responses=documented(401, 403, 422, 503))

_TOPOLOGY_WAIT_SECONDS = 0.3
_When = Annotated[str | None, Query(max_length=40, description="An age such as 7d, or an ISO date or time.")]


class NewRepair(BaseModel):
    model_config = ConfigDict(extra="forbid")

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
    recorded = fleet_records.record_repair(state.deployment, moment=moment, **repair.model_dump(exclude={"time"}))
    return json_response(recorded, 201)


@router.delete("/repairs/{id}", dependencies=[Depends(may_write)], status_code=204, responses=documented(404))
def undo_repair(id: str, state: State) -> None:
    """Take back a repair that was recorded in error."""
    if not fleet_records.undo_repair(state.deployment, id):
        raise HTTPException(404, "no repair has this id")
