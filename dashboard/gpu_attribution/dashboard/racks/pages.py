"""The racks' state, and the nodes that each slice size leaves usable."""

from collections import Counter

from fastapi import APIRouter, Depends, Response

from gpu_attribution.blueprint.fleet.racks import slices, status
from gpu_attribution.blueprint.fleet.topology.cache import get_topology_cache
from gpu_attribution.dashboard.job_list import OptionalName
from gpu_attribution.dashboard.sign_in import require_sign_in
from gpu_attribution.dashboard.site import Here

router = APIRouter(dependencies=[Depends(require_sign_in)])

# Seconds. A scheduler that is slower has answered by the next visit.
_PATIENCE = 0.3
_MOST_LISTED = 200
_LOOKS = {
    "idle": "Idle",
    "allocated": "Allocated",
    "reserved": "Reserved",
    "suspect": "Suspect, in service",
    "drained": "Drained",
    "down": "Down",
    "unknown": "Not known",
}


@router.get("/fleet/racks")
def racks(site: Here, cluster: OptionalName = None) -> Response:
    atlas = get_topology_cache(site.config)
    chosen = atlas.one(cluster, _PATIENCE) if cluster else atlas.clusters()[0]
    fleet, problem = status.current_topology(chosen, site.config, site.database, _PATIENCE)
    found = status.describe_racks(chosen.name, fleet, problem)
    looks = {node.name: _look(node) for rack in found.racks for node in rack.nodes}
    notable = [(rack, node) for rack in found.racks for node in rack.nodes if node.suspect or _is_out(node)]
    plan = None
    if found.racks and max(rack.size for rack in found.racks) <= slices.MAX_RACK_NODES:
        sizes = slices.rack_sizes(fleet, None, None)
        plan = slices.plan_slices(sizes, *status.estimate_unavailability(site.config, site.database, chosen.cluster))
    in_service = [sum(not _is_out(node) for node in rack.nodes) for rack in found.racks]
    return site.page(
        "racks.html",
        found=found,
        cluster=chosen.cluster,
        clusters=[each.name for each in atlas.clusters()],
        looks=looks,
        counts=Counter(looks.values()),
        notable=notable[:_MOST_LISTED],
        not_listed=len(notable[_MOST_LISTED:]),
        plan=plan,
        usable_now={each.size: sum(up - up % each.size for up in in_service) for each in plan.slices} if plan else {},
        LOOKS=_LOOKS,
    )


def _is_out(node: status.RackNode) -> bool:
    return node.state in ("drained", "down")


def _look(node: status.RackNode) -> str:
    return "suspect" if node.suspect and not _is_out(node) else node.state
