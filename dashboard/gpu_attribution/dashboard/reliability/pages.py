"""How reliable the fleet is."""

from typing import Literal

from fastapi import APIRouter, Depends, Response

from gpu_attribution.blueprint.fleet.reliability.report import (
    DIMENSIONS,
    Dimension,
    build_report,
    known_clusters,
    last_days,
)
from gpu_attribution.blueprint.views import reliability_text
from gpu_attribution.dashboard.job_list import OptionalName
from gpu_attribution.dashboard.reliability import charts
from gpu_attribution.dashboard.sign_in import require_sign_in
from gpu_attribution.dashboard.site import Here

router = APIRouter(dependencies=[Depends(require_sign_in)])

_DAYS = {"7d": 7, "14d": 14, "30d": 30, "90d": 90}
_MOST_GROUPS, _MOST_CAUSES = 25, 12


@router.get("/fleet")
def reliability(
    site: Here,
    period: Literal["7d", "14d", "30d", "90d"] | None = None,
    cluster: OptionalName = None,
    by: Dimension = "size",
) -> Response:
    clusters = known_clusters(site.database)
    if not clusters:
        return site.page("empty.html")
    report = build_report(site.database, site.config, last_days(_DAYS[period]) if period else None, cluster, by=[by])
    is_usual = report.since.timestamp() == last_days().since
    return site.page(
        "reliability/page.html",
        report=report,
        period=period or ("30d" if is_usual else None),
        asked={"period": period, "cluster": cluster, "by": None if by == "size" else by},
        cluster=cluster,
        clusters=list(filter(None, clusters)),
        by=by,
        charts=charts,
        words=reliability_text,
        DAYS=_DAYS,
        DIMENSIONS=DIMENSIONS,
        MOST_GROUPS=_MOST_GROUPS,
        MOST_CAUSES=_MOST_CAUSES,
    )
