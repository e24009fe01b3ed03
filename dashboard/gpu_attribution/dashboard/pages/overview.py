"""The overview: of the fleet for an operator, and of their own jobs for a user."""

from typing import Literal

from fastapi import APIRouter, Response

from gpu_attribution.blueprint.core.records import Filters
from gpu_attribution.blueprint.views.fleet import FleetViews
from gpu_attribution.blueprint.views.overview import PERIODS, Overview
from gpu_attribution.dashboard import charts
from gpu_attribution.dashboard.admission import CallerSite, for_users
from gpu_attribution.dashboard.site import OptionalName

_MAX_ROWS = 8

router = APIRouter()


@router.get("/")
@for_users
def overview(
    site: CallerSite, period: Literal["24h", "7d", "30d", "90d"] = "30d", cluster: OptionalName = None
) -> Response:
    figures = Overview(site.deployment, site.caller, PERIODS[period], cluster)
    values = {
        "figures": figures,
        "charts": charts.failures_by_owner(figures, cluster),
        "latest": site.jobs.page(Filters(cluster=cluster, without_successes=True), _MAX_ROWS).rows,
        "period": period,
        "periods": {name: each.label for name, each in PERIODS.items()},
        "cluster": cluster,
    }
    if not site.caller.is_operator:
        return site.page("user_overview.html", 200, **values)
    clusters = site.jobs.clusters()
    if not clusters:
        return site.page("empty.html")
    values["clusters"] = clusters
    values["blamed"] = figures.recently_blamed(_MAX_ROWS)
    values["survey"] = FleetViews(site.deployment, cluster).recent_suspects()
    return site.page("overview.html", 200, **values)
