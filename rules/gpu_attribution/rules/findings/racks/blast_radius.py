"""Works out which nodes of an NVLink domain a fault affects, and which spare could replace the failed node.

An *echo* is a non-fatal NVLink error that a healthy node logs because a GPU elsewhere in its domain has failed.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import UTC

from gpu_attribution.engine import Diagnosis, Event, Phase, Ruling, Timeline, downstream, rule
from gpu_attribution.engine.correlate.ruleset import review
from gpu_attribution.engine.correlate.tolerances import REPORTING_DELAY
from gpu_attribution.engine.model.sections import BlastRadius, Racks, Replacement
from gpu_attribution.engine.text.wording import listed, plural
from gpu_attribution.rules.correlation.bursts import BURST_SILENCE
from gpu_attribution.rules.correlation.common import component_of
from gpu_attribution.rules.findings.racks.domains import find_topology, job_slices
from gpu_attribution.rules.parsers.topology.model import Topology

_MAX_DOMAINS = 16


@rule(Phase.DEPTH)
def rack_echoes(job: Timeline) -> Iterator[Ruling]:
    """When a GPU fails, its peers in the NVLink domain log non-fatal link errors, which are no fault of theirs.

    An error stays a candidate if it gives a physical or local reason, came earlier, or is in another domain.
    """
    gpu_faults = job.in_order(
        each for each in job.candidates if each.node and component_of(job, each) == "gpu" and job.weight(each) == "firm"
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
    radius: BlastRadius,
    topology: Topology,
    faulty: Collection[str],
    other_domains: Sequence[str],
    partition: str | None,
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
