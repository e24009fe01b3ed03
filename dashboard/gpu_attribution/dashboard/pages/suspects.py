"""The suspects to repair, and the export of one GPU's history."""

from datetime import timedelta
from typing import Literal

from fastapi import APIRouter, HTTPException, Response

from gpu_attribution.blueprint.fleet.suspects.model import KINDS
from gpu_attribution.blueprint.views.fleet import FleetViews
from gpu_attribution.dashboard import charts
from gpu_attribution.dashboard.admission import CallerSite
from gpu_attribution.dashboard.site import HEADERS, OptionalName
from gpu_attribution.engine.model.diagnosis import to_json

_PERIOD_DAYS = {"7d": 7, "30d": 30, "90d": 90}
_MAX_REPAIRS = 10

router = APIRouter()


@router.get("/fleet/suspects")
def suspects(
    site: CallerSite, period: Literal["7d", "30d", "90d"] | None = None, cluster: OptionalName = None
) -> Response:
    clusters = site.jobs.clusters()
    if not clusters:
        return site.page("empty.html")
    fleet = FleetViews(site.deployment, cluster)
    length = timedelta(days=_PERIOD_DAYS[period]) if period else site.deployment.config.history.window
    return site.page(
        "suspects/page.html",
        survey=fleet.recent_suspects(length),
        repairs=fleet.repairs()[:_MAX_REPAIRS],
        query={"period": period, "cluster": cluster},
        period=f"{length.days}d",
        periods={name: f"{days} days" for name, days in _PERIOD_DAYS.items()},
        cluster=cluster,
        clusters=clusters,
        charts=charts,
        KINDS=KINDS,
    )


@router.get("/fleet/gpus/{uuid}.json")
def export(site: CallerSite, uuid: str) -> Response:
    history = FleetViews(site.deployment).gpu_history(uuid)
    if history is None:
        raise HTTPException(404, "Nothing is stored of this GPU.")
    headers = HEADERS | {"Content-Disposition": 'attachment; filename="gpu-history.json"'}
    return Response(to_json(history) + "\n", headers=headers, media_type="application/json")
