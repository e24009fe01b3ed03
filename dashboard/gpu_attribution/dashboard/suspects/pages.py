"""What to repair."""

from datetime import timedelta
from typing import Literal

from fastapi import APIRouter, Depends, HTTPException, Response

from gpu_attribution.blueprint.fleet.suspects.gpu_history import gpu_history
from gpu_attribution.blueprint.fleet.suspects.model import KINDS
from gpu_attribution.blueprint.fleet.suspects.repairs import recorded_repairs
from gpu_attribution.blueprint.fleet.suspects.survey import latest_survey
from gpu_attribution.blueprint.store import totals
from gpu_attribution.dashboard.job_list import OptionalName
from gpu_attribution.dashboard.sign_in import require_sign_in
from gpu_attribution.dashboard.site import HEADERS, Here
from gpu_attribution.dashboard.suspects import charts
from gpu_attribution.engine.model.diagnosis import to_json

router = APIRouter(prefix="/fleet", dependencies=[Depends(require_sign_in)])

_PERIODS = {"7d": 7, "30d": 30, "90d": 90}
_MOST_SHOWN, _MOST_REPAIRS = 50, 10


@router.get("/suspects")
def suspects(site: Here, period: Literal["7d", "30d", "90d"] | None = None, cluster: OptionalName = None) -> Response:
    if not (clusters := totals.clusters(site.database)):
        return site.page("empty.html")
    length = timedelta(days=_PERIODS[period]) if period else site.config.history.window
    found = latest_survey(site.database, site.config, cluster, length)
    return site.page(
        "suspects/page.html",
        found=found,
        charts=charts,
        repairs=recorded_repairs(site.database, cluster=cluster)[:_MOST_REPAIRS],
        period=period,
        days=length.days,
        cluster=cluster,
        clusters=list(filter(None, clusters)),
        PERIODS=_PERIODS,
        KINDS=KINDS,
        MOST_SHOWN=_MOST_SHOWN,
    )


@router.get("/gpus/{uuid}.json")
def export(site: Here, uuid: str) -> Response:
    if (found := gpu_history(site.database, uuid)) is None:
        raise HTTPException(404, "Nothing is stored of this GPU.")
    headers = HEADERS | {"Content-Disposition": 'attachment; filename="gpu-history.json"'}
    return Response(to_json(found) + "\n", headers=headers, media_type="application/json")
