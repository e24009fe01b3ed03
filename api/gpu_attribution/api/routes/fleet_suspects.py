"""What to repair, what was repaired, and one GPU's history."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from fastapi.responses import PlainTextResponse
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from gpu_attribution.api.context import Here, may_read, may_write
from gpu_attribution.api.problems import documented
from gpu_attribution.blueprint.core.periods import parse_period
from gpu_attribution.blueprint.diagnosis.lookup import Name
from gpu_attribution.blueprint.fleet.suspects import repairs
from gpu_attribution.blueprint.fleet.suspects.gpu_history import GpuHistory, gpu_history
from gpu_attribution.blueprint.fleet.suspects.model import Survey
from gpu_attribution.blueprint.fleet.suspects.repairs import RecordedRepair
from gpu_attribution.blueprint.fleet.suspects.survey import survey
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.text.wording import listed

router = APIRouter(prefix="/v1/fleet", dependencies=[Depends(may_read)], responses=documented(401, 403, 422, 503))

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


def _survey(here: Here, since: _When = None, until: _When = None, cluster: Name | None = None) -> Survey:
    config = here.service.config
    return survey(
        here.service.database, config, parse_period(since, until, config.history.window), cluster, wait_seconds=0.3
    )


_Found = Annotated[Survey, Depends(_survey)]


def _json(body: object, status: int = 200) -> Response:
    return Response(to_json(body, indent=None), status, media_type="application/json")


@router.get("/suspects", response_model=Survey)
def get_suspects(found: _Found) -> Response:
    """The nodes, GPUs, links, ports and switches to repair, each with the jobs that show it, and the incidents."""
    return _json(found)


@router.get("/suspects/exclude", response_class=PlainTextResponse)
def get_exclude(found: _Found) -> str:
    """A hostlist for `sbatch --exclude`; an empty line if there is no suspect."""
    if len(found.exclude) > 1:
        raise WrongCall(f"there are suspects on {listed(list(found.exclude), 8)}; choose one with `cluster`")
    return "".join(found.exclude.values()) + "\n"


@router.get("/gpus/{uuid}", response_model=GpuHistory, responses=documented(404))
def get_gpu(uuid: str, here: Here) -> Response:
    """One GPU's history without any user's data, for its vendor. Its serial number serves too."""
    if (found := gpu_history(here.service.database, uuid)) is None:
        raise HTTPException(404, "nothing is stored of this GPU")
    return _json(found)


@router.get("/repairs", response_model=RepairList)
def list_repairs(here: Here, name: Name | None = None, cluster: Name | None = None) -> Response:
    """The repairs that were recorded, the latest first."""
    return _json({"items": repairs.recorded_repairs(here.service.database, name, cluster)})


@router.post("/repairs", dependencies=[Depends(may_write)], status_code=201, response_model=RecordedRepair)
def record_repair(repair: NewRepair, here: Here) -> Response:
    """Record a repair, so that what came before no longer counts."""
    moment, named = repair.time.timestamp() if repair.time else None, repair.model_dump(exclude={"time"})
    return _json(repairs.record_repair(here.service.database, here.service.config, moment=moment, **named), 201)


@router.delete("/repairs/{id}", dependencies=[Depends(may_write)], status_code=204, responses=documented(404))
def undo_repair(id: str, here: Here) -> None:
    """Take back a repair that was recorded in error."""
    if not repairs.undo_repair(here.service.database, id):
        raise HTTPException(404, "no repair has this id")
