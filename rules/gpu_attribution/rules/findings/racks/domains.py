"""The domains that a job ran in, and how many it needed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpu_attribution.engine import Diagnosis, Finding, Timeline
from gpu_attribution.engine.correlate.ruleset import check, review
from gpu_attribution.engine.model.sections import Domain, Racks
from gpu_attribution.engine.text.wording import listed, plural
from gpu_attribution.rules.parsers.topology.model import Topology


def topology_of(job: Timeline) -> Topology | None:
    """Of several, the one that places most of the job's nodes; then the one with the latest states."""

    def worth(topology: Topology) -> tuple[int, float, int]:
        placed = sum(topology.own_name(node) is not None for node in job.workload.nodes)
        return placed, topology.as_of.timestamp() if topology.as_of else 0, len(topology.node_domains)

    offered = sorted(job.artifacts(Topology), key=lambda each: each.source.name)
    return max((each.content for each in offered if each.content.domains), key=worth, default=None)


def slices_of(job: Timeline, topology: Topology) -> dict[str, tuple[str, ...]]:
    """The job's nodes in each of its domains, as the topology spells them."""
    own = set(map(topology.own_name, job.workload.nodes))
    slices = {name: tuple(node for node in nodes if node in own) for name, nodes in topology.domains.items()}
    return {name: nodes for name, nodes in slices.items() if nodes}


@review
def nvlink_domains(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """Given a topology, the job's nodes are counted by NVLink domain."""
    if not (topology := topology_of(job)) or not (slices := slices_of(job, topology)):
        return diagnosis
    domains = [Domain(name=name, size=len(topology.domains[name]), used=len(nodes)) for name, nodes in slices.items()]
    logged = {size for fact in job.facts if (size := fact.number("segment_size"))}
    segment = topology.segment or min(logged, default=None)
    racks = Racks(
        source=topology.source,
        domains=tuple(domains),
        domains_needed=_needed(domains, segment),
        segment=segment,
        nodes_without_domain=len(job.workload.nodes) - sum(each.used for each in domains),
    )
    return replace(diagnosis, racks=racks)


@check
def scattered_job(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """A job in more NVLink domains than it needed sends over the network what could have stayed on NVLink.

    Each segment that it asked for may have a domain to itself, and so may a run of 16 nodes in a rack of 18.
    """
    if not (racks := diagnosis.racks) or len(racks.domains) <= racks.domains_needed:
        return
    nodes = sum(each.used for each in racks.domains)
    size = _slice_for(nodes, racks)
    shares = listed([f"{each.used} in {each.name}" for each in sorted(racks.domains, key=lambda each: -each.used)], 6)
    asked = f" in segments of {racks.segment}" if racks.segment else ""
    if job.workload.scheduler in ("kueue", "kubernetes"):
        how = (
            "Annotate the pod template with kueue.x-k8s.io/podset-slice-required-topology: nvidia.com/gpu.clique "
            f'and kueue.x-k8s.io/podset-slice-size: "{size}"'
        )
    else:
        how = f"Submit with --segment={size}, which needs Slurm's block topology"
    plan = f"`attribution plan place --nodes {nodes} --slice {size}`"
    yield Finding(
        id="perf.placement",
        summary=f"{plural(nodes, 'node')} ran in {len(racks.domains)} NVLink domains ({shares}), where "
        f"{racks.domains_needed} would hold them{asked}; traffic between domains leaves NVLink for the network",
        fix=f"{how}; or use the nodes that {plan} gives."
        if math.ceil(nodes / size) < len(racks.domains) and size != racks.segment
        else f"Name the nodes to use, so that each domain is filled; {plan} gives a list.",
        confirm=f"Run it in {plural(racks.domains_needed, 'domain')} and compare the time per step. "
        "With NCCL_DEBUG=INFO, cliqueSize on the MNNVL line is the number of ranks that share a domain.",
    )


def _needed(domains: Sequence[Domain], segment: int | None) -> int:
    """Judged by the job's own domains alone: a larger one elsewhere may hold other GPUs."""
    nodes, sizes = sum(each.used for each in domains), sorted((each.size for each in domains), reverse=True)
    fewest = next(count for count in range(1, len(sizes) + 1) if sum(sizes[:count]) >= nodes)
    usual = _power_of_two(sizes[0])
    if segment is None and all(each.used == usual for each in domains):
        segment = usual
    return max(fewest, math.ceil(nodes / segment)) if segment else fewest


def _slice_for(nodes: int, racks: Racks) -> int:
    """Schedulers want a slice size that divides the job."""
    room = max(each.size for each in racks.domains)
    if racks.segment and racks.segment <= room and (racks.segment >= nodes or not nodes % racks.segment):
        return racks.segment
    return largest_slice(nodes, room)


def largest_slice(nodes: int, room: int) -> int:
    return next(size for size in range(min(nodes, room), 0, -1) if not nodes % size)


def _power_of_two(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)
