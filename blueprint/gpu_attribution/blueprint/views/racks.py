"""The racks' current state, and the nodes that each slice size leaves usable."""

from collections import Counter

from gpu_attribution.blueprint.fleet.racks import slices, status
from gpu_attribution.blueprint.fleet.racks.status import RackNode, RackSurvey
from gpu_attribution.blueprint.fleet.topology.cache import get_topology_cache
from gpu_attribution.blueprint.runtime.deployment import Deployment
from gpu_attribution.rules.parsers.topology.model import Topology


class RackViews:
    """Queries on one cluster's racks. A command waits longer for the scheduler than an API call does."""

    def __init__(self, deployment: Deployment, cluster: str | None, *, for_command: bool = False) -> None:
        self._deployment, self._config, self._cluster = deployment, deployment.config, cluster
        self._wait_seconds = self._config.racks.timeout * (4 if for_command else 1)

    def surveys(self) -> list[RackSurvey]:
        """The racks of the cluster, or else of all. A scheduler that is too slow is reported as a problem."""
        cache, database = get_topology_cache(self._config), self._deployment.database
        chosen = [cache.find(self._cluster)] if self._cluster else cache.clusters()
        return [
            status.describe_racks(each.name, *status.current_topology(each, self._config, database, self._wait_seconds))
            for each in chosen
        ]

    def topology_with_jobs(self) -> Topology:
        """The racks, node states and running jobs: all that a placement needs."""
        chosen = get_topology_cache(self._config).find(self._cluster)
        return status.topology_with_jobs(chosen, self._config, self._deployment.database)

    def plan_slices(self, racks: int | None, nodes_per_rack: int | None, unavailable: float | None) -> slices.SlicePlan:
        """Each figure that is None is taken from the fleet."""
        topology = None
        if not (racks and nodes_per_rack):
            topology = get_topology_cache(self._config).find(self._cluster).require_domains(self._wait_seconds)
        sizes = slices.rack_sizes(topology, racks, nodes_per_rack)
        if unavailable is not None:
            return slices.plan_slices(sizes, unavailable)
        estimate = status.estimate_unavailability(self._config, self._deployment.database, self._cluster)
        return slices.plan_slices(sizes, *estimate)


def is_out_of_service(node: RackNode) -> bool:
    return node.state in ("drained", "down")


def nodes_needing_attention(found: RackSurvey) -> list[tuple[status.Rack, RackNode]]:
    """The nodes that are out of service or suspect, each with its rack."""
    return [(rack, node) for rack in found.racks for node in rack.nodes if node.suspect or is_out_of_service(node)]


class RackMap:
    """One cluster's racks, node by node, with its slice plan. By default it is the first cluster."""

    def __init__(self, deployment: Deployment, cluster: str | None, wait_seconds: float) -> None:
        config, database = deployment.config, deployment.database
        cache = get_topology_cache(config)
        chosen = cache.find(cluster, wait_seconds) if cluster else cache.clusters()[0]
        topology, problem = status.current_topology(chosen, config, database, wait_seconds)
        self.cluster = chosen.cluster
        self.clusters = [each.name for each in cache.clusters()]
        self.survey = status.describe_racks(chosen.name, topology, problem)
        racks = self.survey.racks
        # Each node's state, in which "suspect" replaces that of a suspect node that is in service.
        self.states = {node.name: _shown_state(node) for rack in racks for node in rack.nodes}
        self.state_counts = Counter(self.states.values())
        self.plan: slices.SlicePlan | None = None
        if racks and max(rack.size for rack in racks) <= slices.MAX_RACK_NODES:
            sizes = slices.rack_sizes(topology, None, None)
            self.plan = slices.plan_slices(sizes, *status.estimate_unavailability(config, database, chosen.cluster))
        self._in_service = [sum(not is_out_of_service(node) for node in rack.nodes) for rack in racks]

    def usable_now(self, slice_size: int) -> int:
        """How many of the nodes that are in service now fit into whole slices."""
        return sum(count - count % slice_size for count in self._in_service)


def _shown_state(node: RackNode) -> str:
    return "suspect" if node.suspect and not is_out_of_service(node) else node.state
