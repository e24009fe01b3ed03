"""The racks' state, and the nodes that each slice size leaves usable."""

from fastapi import APIRouter, Response

from gpu_attribution.blueprint.views.racks import RackMap, nodes_needing_attention
from gpu_attribution.dashboard.admission import CallerSite
from gpu_attribution.dashboard.site import OptionalName

# A scheduler that takes longer answers in the background, in time for the next visit.
_WAIT_SECONDS = 0.3
_STATE_LABELS = {
    "idle": "Idle",
    "allocated": "Allocated",
    "reserved": "Reserved",
    "suspect": "Suspect, in service",
    "drained": "Drained",
    "down": "Down",
    "unknown": "Not known",
}

router = APIRouter()


@router.get("/fleet/racks")
def racks(site: CallerSite, cluster: OptionalName = None) -> Response:
    rack_map = RackMap(site.deployment, cluster, _WAIT_SECONDS)
    notable = nodes_needing_attention(rack_map.survey)
    return site.page("racks/page.html", rack_map=rack_map, notable=notable, STATE_LABELS=_STATE_LABELS)
