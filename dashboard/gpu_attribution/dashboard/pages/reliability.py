"""The fleet's reliability report."""

from typing import Literal

from fastapi import APIRouter, Response

from gpu_attribution.blueprint.fleet.reliability.report import DIMENSIONS, Dimension, last_days
from gpu_attribution.blueprint.views import reliability_text
from gpu_attribution.blueprint.views.fleet import FleetViews
from gpu_attribution.dashboard import charts
from gpu_attribution.dashboard.admission import CallerSite
from gpu_attribution.dashboard.site import OptionalName

_PERIOD_DAYS = {"7d": 7, "14d": 14, "30d": 30, "90d": 90}

router = APIRouter()


@router.get("/fleet")
def reliability(
    site: CallerSite,
    period: Literal["7d", "14d", "30d", "90d"] | None = None,
    cluster: OptionalName = None,
    by: Dimension = "size",
) -> Response:
    fleet = FleetViews(site.deployment, cluster)
    clusters = fleet.reported_clusters()
    if not clusters:
        return site.page("empty.html")
    report = fleet.reliability(last_days(_PERIOD_DAYS[period]) if period else None, [by])
    query = {"period": period, "cluster": cluster, "by": None if by == "size" else by}
    # With no period given, the report falls back to an older one if the last 30 days have no data.
    if period is None and report.since.timestamp() == last_days().since:
        period = "30d"
    return site.page(
        "reliability/page.html",
        report=report,
        query=query,
        period=period,
        periods={name: f"{days} days" for name, days in _PERIOD_DAYS.items()},
        cluster=cluster,
        clusters=clusters,
        by=by,
        groupings={name: reliability_text.GROUP_HEADINGS[name] for name in DIMENSIONS} | {"size": "Job size"},
        charts=charts,
        words=reliability_text,
    )
