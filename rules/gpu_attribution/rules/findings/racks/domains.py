"""Counts the NVLink domains that a job ran in, and reports a job that was spread over more than it needed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpu_attribution.engine import Diagnosis, Finding, Timeline
from gpu_attribution.engine.correlate.ruleset import check, review
from gpu_attribution.engine.model.sections import Domain, Racks
from gpu_attribution.engine.text.wording import listed, plural
from gpu_attribution.rules.parsers.topology.model import Topology


def find_topology(job: Timeline) -> Topology | None:
    """Of several topologies in the evidence, the one that knows most of the job's nodes; then the latest."""

    def preference(topology: Topology) -> tuple[int, float, int]:
        known_nodes = sum(topology.own_name(node) is not None for node in job.workload.nodes)
        return known_nodes, topology.as_of.timestamp() if topology.as_of else 0, len(topology.node_domains)

    files = sorted(job.artifacts(Topology), key=lambda each: each.source.name)
    return max((each.content for each in files if each.content.domains), key=preference, default=None)


def job_slices(job: Timeline, topology: Topology) -> dict[str, tuple[str, ...]]:
    """The job's nodes in each domain that it used, under the topology's names for them."""
    own = topology.own_names(job.workload.nodes)
    slices = {name: tuple(node for node in nodes if node in own) for name, nodes in topology.domains.items()}
    return {name: nodes for name, nodes in slices.items() if nodes}


def largest_slice(nodes: int, domain_size: int) -> int:
    """The largest slice size that fits a domain and divides the job, as schedulers require."""
    return next(size for size in range(min(nodes, domain_size), 0, -1) if not nodes % size)


@review
def nvlink_domains(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """Counts the job's nodes in each NVLink domain, if a topology is known."""
    topology = find_topology(job) or Topology()
    slices = job_slices(job, topology)
    if not slices:
        return diagnosis
    domains = [Domain(name=name, size=len(topology.domains[name]), used=len(nodes)) for name, nodes in slices.items()]
    logged_segments = filter(None, (fact.number("segment_size") for fact in job.facts))
    segment = topology.segment or min(logged_segments, default=None)
    racks = Racks(
        source=topology.source,
        domains=tuple(domains),
        domains_needed=_domains_needed(domains, segment),
        segment=segment,
        nodes_without_domain=len(job.workload.nodes) - sum(each.used for each in domains),
    )
    return replace(diagnosis, racks=racks)


def _domains_needed(domains: Sequence[Domain], segment: int | None) -> int:
    """Only the job's own domains are considered, since a larger one elsewhere may hold another GPU model."""
    nodes, sizes = sum(each.used for each in domains), sorted((each.size for each in domains), reverse=True)
    fewest = next(count for count in range(1, len(sizes) + 1) if sum(sizes[:count]) >= nodes)
    power_of_two = 1 << (sizes[0].bit_length() - 1)
    if segment is None and all(each.used == power_of_two for each in domains):
        segment = power_of_two
    return max(fewest, math.ceil(nodes / segment)) if segment else fewest


@check
def scattered_job(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """Reports a job that ran in more NVLink domains than it needed, so that traffic left NVLink for the network.

    Each segment that the job asked for may have its own domain. 16 nodes in each rack of 18 also count as intended.
    """
    racks = diagnosis.racks
    if not racks or len(racks.domains) <= racks.domains_needed:
        return
    nodes = sum(each.used for each in racks.domains)
    shares = listed([f"{each.used} in {each.name}" for each in sorted(racks.domains, key=lambda each: -each.used)], 6)
    asked = f" in segments of {racks.segment}" if racks.segment else ""
    yield Finding(
        id="perf.placement",
        summary=f"{plural(nodes, 'node')} ran in {len(racks.domains)} NVLink domains ({shares}), where "
        f"{racks.domains_needed} would hold them{asked}; traffic between domains leaves NVLink for the network",
        fix=_placement_fix(nodes, racks, job.workload.scheduler),
        confirm=f"Run it in {plural(racks.domains_needed, 'domain')} and compare the time per step. "
        "With NCCL_DEBUG=INFO, cliqueSize on the MNNVL line is the number of ranks that share a domain.",
    )


def _placement_fix(nodes: int, racks: Racks, scheduler: str | None) -> str:
    domain_size, segment = max(each.size for each in racks.domains), racks.segment
    if segment and segment <= domain_size and (segment >= nodes or not nodes % segment):
        size = segment
    else:
        size = largest_slice(nodes, domain_size)
    plan = f"`attribution plan place --nodes {nodes} --slice {size}`"
    if size == segment or math.ceil(nodes / size) >= len(racks.domains):  # asking for this size would not help
        return f"Name the nodes to use, so that each domain is filled; {plan} gives a list."
    if scheduler in ("kueue", "kubernetes"):
        how = (
            "Annotate the pod template with kueue.x-k8s.io/podset-slice-required-topology: nvidia.com/gpu.clique "
            f'and kueue.x-k8s.io/podset-slice-size: "{size}"'
        )
    else:
        how = f"Submit with --segment={size}, which needs Slurm's block topology"
    return f"{how}; or use the nodes that {plan} gives."
