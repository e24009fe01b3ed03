"""The fictional fleet's racks, in place of a scheduler that could be asked about them."""

import random
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.demo.clusters import LARGE, SEGMENT, SMALL, Cluster
from gpu_attribution.blueprint.demo.job_faults import SUCCESS
from gpu_attribution.blueprint.demo.jobs import DemoJob
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet
from gpu_attribution.blueprint.fleet.topology.cache import ClusterRacks, get_topology_cache
from gpu_attribution.blueprint.fleet.topology.evidence import make_topology_item
from gpu_attribution.engine.model.inputs import NodeState
from gpu_attribution.rules.parsers.topology.model import RunningJob, Topology

_OUTAGES = (
    NodeState("drained", "Xid 79, awaiting a tray"),
    NodeState("drained", "row remap pending"),
    NodeState("drained", "NVLink errors, cable cartridge to be reseated"),
    NodeState("down", "Not responding"),
)
_OUT_OF_SERVICE = 0.02


class FictionalRacks:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def own_name(self) -> str:
        return self._cluster.name

    def topology(self) -> Topology:
        return _topology(self._cluster)

    def states(self) -> dict[str, NodeState]:
        return _states(self._cluster.racks, random.Random(self._cluster.name))

    def jobs(self) -> list[RunningJob]:
        return []


def use_demo_racks(config: Config) -> None:
    get_topology_cache(config).override(
        [ClusterRacks("slurm", each.name, FictionalRacks(each), None) for each in (LARGE, SMALL)]
    )


def with_racks(dossier: EvidenceSet, job: DemoJob) -> EvidenceSet:
    """With the state of the job's racks just after it failed."""
    if job.scenario is SUCCESS:
        return dossier
    cluster, own = job.project.cluster, set(job.nodes)
    states = _states((rack for rack in cluster.racks if own.intersection(rack)), random.Random(job.id))
    fleet = replace(_topology(cluster), as_of=job.end, states=states | dict.fromkeys(own, NodeState("idle")))
    piece = make_topology_item(fleet, job.nodes, None, min(SEGMENT, len(own)))
    return replace(dossier, items=[*dossier.items, piece])


@cache
def _topology(cluster: Cluster) -> Topology:
    domains = {f"rack{number:02}": rack for number, rack in enumerate(cluster.racks, 1)}
    return Topology(domains=domains, source="scontrol show topology", enforced=True)


def _states(racks: Iterable[tuple[str, ...]], chance: random.Random) -> dict[str, NodeState]:
    states: dict[str, NodeState] = {}
    for rack in racks:
        out = {node: chance.choice(_OUTAGES) for node in rack if chance.random() < _OUT_OF_SERVICE}
        working = [node for node in rack if node not in out]
        busy = chance.choices((0, SEGMENT // 2, SEGMENT, len(rack)), (1, 2, 14, 3))[0]
        states |= out | {node: NodeState("allocated" if place < busy else "idle") for place, node in enumerate(working)}
    return states
