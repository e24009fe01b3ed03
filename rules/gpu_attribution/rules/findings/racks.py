"""Relates a job to its NVLink domains: how many it used, which nodes a fault affects, and which spare is free.

An *echo* is a non-fatal NVLink error that a healthy node logs because a GPU elsewhere in its domain has failed.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import UTC

from gpu_attribution.engine import Diagnosis, Event, Finding, Phase, Ruling, Timeline, downstream, rule
from gpu_attribution.engine.correlate.ruleset import check, review
from gpu_attribution.engine.correlate.tolerances import REPORTING_DELAY
from gpu_attribution.engine.model.sections import BlastRadius, Domain, Racks, Replacement
from gpu_attribution.engine.text.wording import listed, plural
from gpu_attribution.rules.correlation.bursts import BURST_SILENCE
from gpu_attribution.rules.parsers.topology.model import Topology

_MAX_DOMAINS = 16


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


@rule(Phase.DEPTH)
def rack_echoes(job: Timeline) -> Iterator[Ruling]:
    """When a GPU fails, its peers in the NVLink domain log non-fatal link errors, which are no fault of theirs.

    An error stays a candidate if it gives a physical or local reason, came earlier, or is in another domain.
    """
    gpu_faults = job.in_order(
        each for each in job.candidates if each.node and job.component_of(each) == "gpu" and job.weight(each) == "firm"
    )
    if not gpu_faults:
        return
    topology = find_topology(job) or Topology()
    for event in job.candidates:
        if "nvlink" not in event.tags or job.weight(event) != "weak":
            continue
        if event.fields.get("origin") in ("physical", "local"):
            continue
        if fault := next((each for each in gpu_faults if _may_be_echo(job, topology, each, event)), None):
            yield downstream(event, f"it is a side effect of a GPU failing on {fault.node}, across NVLink", of=fault)


def _may_be_echo(job: Timeline, topology: Topology, fault: Event, event: Event) -> bool:
    domains = {topology.domain_of(each.node or "") for each in (fault, event)} - {None}
    after, before = job.gap(fault, event), job.gap(event, fault)
    if event.node in (None, fault.node) or len(domains) > 1 or after is None or before is None:
        return False
    return after <= BURST_SILENCE and before <= REPORTING_DELAY


@review
def blast_radius(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """A node's fault stops the job's slice of that NVLink domain, which then needs a healthy idle spare there, or must
    move. A fault in a switch affects the whole domain."""
    topology = find_topology(job)
    if not topology:
        return diagnosis
    failed = topology.own_names((*diagnosis.responsible_nodes, *diagnosis.drained_nodes))
    affected = failed or _nodes_behind_failed_switch(job, diagnosis, topology)
    domains = [name for name, nodes in topology.domains.items() if len(nodes) > 1 and not affected.isdisjoint(nodes)]
    if not domains:
        return diagnosis
    echoes = _find_echoes(job)
    echoing = topology.own_names(event.node for event in echoes) - failed
    # A node that showed a fault is no spare, whether or not that fault touched this job.
    faulty = failed | topology.own_names(event.node for event in job.of_kind(job.is_node_fault) if event not in echoes)
    faulty |= topology.own_names(node for finding in diagnosis.findings for node in finding.nodes)
    slices = job_slices(job, topology)
    other_domains = [name for name in topology.domains if name not in slices and name not in domains]
    radii, replacements = [], []
    for name in domains[:_MAX_DOMAINS]:
        nodes, own = topology.domains[name], slices.get(name, ())
        radius = BlastRadius(
            domain=name,
            scope="node" if failed else "domain",
            failed=tuple(node for node in nodes if node in failed),
            slice=own,
            echoes=tuple(node for node in nodes if node in echoing),
            neighbours=tuple(node for node in nodes if node not in own and node not in failed) if own else (),
            summary="",
        )
        radii.append(replace(radius, summary=_describe_radius(radius, len(nodes), job, diagnosis)))
        if own:  # without a list of the job's nodes, a spare cannot be told from one of them
            replacement = _find_replacement(radius, topology, faulty, other_domains, job.workload.partition)
            replacements.append(replacement)
            other_domains = [each for each in other_domains if each != replacement.move_to]
    racks = diagnosis.racks or Racks(source=topology.source)
    return replace(
        diagnosis,
        racks=replace(racks, blast_radius=tuple(radii), replacements=tuple(replacements)),
        rules_fired=(*diagnosis.rules_fired, "blast_radius"),
    )


def _find_echoes(job: Timeline) -> set[Event]:
    """The NVLink errors that a rule traced to a node's fault, and not merely to the job's end."""
    errors = ((event, job.status(event).decided_by) for event in job.consequences if "nvlink" in event.tags)
    return {event for event, ruling in errors if ruling and ruling.follows and job.is_node_fault(ruling.follows)}


def _nodes_behind_failed_switch(job: Timeline, diagnosis: Diagnosis, topology: Topology) -> frozenset[str]:
    """A switch serves one domain, so the nodes that lost the link must all be in the same domain."""
    if diagnosis.cause != "nvlink.switch":
        return frozenset()
    link = diagnosis.origin and diagnosis.origin.link
    lost_the_link = [event.node for event in job.tagged("link-down") if event.number("link") == link]
    nodes = topology.own_names(lost_the_link or job.workload.nodes)
    return nodes if len({topology.domain_of(node) for node in nodes}) == 1 else frozenset()


def _describe_radius(radius: BlastRadius, size: int, job: Timeline, diagnosis: Diagnosis) -> str:
    if radius.scope == "domain":
        others = f", {len(radius.neighbours)} of them outside this job" if radius.neighbours else ""
        return f"All {size} nodes of {radius.domain} share the failed switch{others}."
    hedge = ", which may be at fault," if diagnosis.cause == "ambiguous" else ""
    text = f"{listed(radius.failed)}{hedge} {'is' if len(radius.failed) == 1 else 'are'} in {radius.domain}"
    if radius.slice:
        text += f", where the job had {len(radius.slice)} of {size} nodes"
        if gpus := job.workload.gpus_per_node:
            text += f" ({len(radius.slice) * gpus} GPUs)"
        if rest := len(job.workload.nodes) - len(radius.slice):
            text += f"; {plural(rest, 'more node')} ran elsewhere"
    else:
        text += f", an NVLink domain of {size} nodes"
    if radius.echoes:
        text += f". The NVLink errors on {listed(radius.echoes)} are side effects, and no fault of those nodes"
    return f"{text}."


def _find_replacement(
    radius: BlastRadius, topology: Topology, faulty: Collection[str], other_domains: list[str], partition: str | None
) -> Replacement:
    """Finds spares in the failed nodes' own domain, or else one of `other_domains` that the slice could move to."""

    def status(node: str) -> str:
        """Only a node whose status is "idle" can be a spare."""
        if node in faulty:
            return "faulty"
        if node in topology.suspects:
            return "suspect"
        state = topology.state_of(node)
        return state.state if state.serves(partition) else "in another partition"

    domain, failed = radius.domain, radius.failed
    statuses = {node: status(node) for node in radius.neighbours}
    free = [node for node in statuses if statuses[node] == "idle"]
    unknown = [node for node in statuses if statuses[node] == "unknown"]
    as_of = topology.as_of if topology.states else None
    when = f" as of {as_of.astimezone(UTC):%Y-%m-%d %H:%M} UTC" if as_of else ""
    result = Replacement(domain=domain, outcome="move", failed=failed, as_of=as_of, summary="")
    if radius.scope == "node" and len(free) >= len(failed):
        spares = tuple(free[: len(failed)])
        summary = f"{listed(spares)} can replace {listed(failed)}: in {domain} too, idle and with no known fault{when}."
        return replace(result, outcome="spare", spares=spares, summary=summary)
    if radius.scope == "node" and len(free) + len(unknown) >= len(failed):
        summary = (
            f"A spare for {listed(failed)} must come from {domain}, which also has {listed([*free, *unknown])}; "
            "the scheduler did not say which are idle."
        )
        return replace(result, outcome="unknown", as_of=None, summary=summary)
    if radius.scope == "domain":
        why = f"no node of {domain} is a spare until its switch is repaired"
    elif not statuses:
        why = f"the job had every node of {domain}"
    else:
        others = ", ".join(f"{count} {name}" for name, count in sorted(Counter(statuses.values()).items()))
        why = f"{domain} has {'too few spares' if free else 'no healthy idle spare'}{when} (others: {others})"
        when = ""
    room = {name: sum(status(node) == "idle" for node in topology.domains[name]) for name in other_domains}
    target = min((name for name in room if room[name] >= len(radius.slice)), key=room.__getitem__, default=None)
    summary = f"The slice of {plural(len(radius.slice), 'node')} must move: {why}."
    if target:
        summary += f" {target} has room for it{when}."
    return replace(result, move_to=target, summary=summary)
