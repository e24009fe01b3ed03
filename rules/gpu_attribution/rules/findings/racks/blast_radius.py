"""How far a fault reaches in its NVLink domain."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC

from gpu_attribution.engine import Diagnosis, Event, Phase, Ruling, Timeline, downstream, rule
from gpu_attribution.engine.correlate.ruleset import review
from gpu_attribution.engine.correlate.tolerances import REPORTING_DELAY
from gpu_attribution.engine.model.sections import BlastRadius, Racks, Replacement
from gpu_attribution.engine.text.wording import listed, plural
from gpu_attribution.rules.correlation.bursts import BURST_SILENCE
from gpu_attribution.rules.findings.racks.domains import slices_of, topology_of
from gpu_attribution.rules.parsers.topology.model import Topology

_MOST_DOMAINS = 16


@rule(Phase.DEPTH)
def rack_echoes(job: Timeline) -> Iterator[Ruling]:
    """When a GPU fails, its peers in the NVLink domain log non-fatal link errors, which say nothing against them.

    An error that gives a physical or local reason, came earlier, or is in another domain still stands.
    """
    faults = job.in_order(
        event
        for event in job.candidates
        if event.node and (event.cause or "").startswith("gpu.") and job.weight(event) == "firm"
    )
    if not faults:
        return
    topology = topology_of(job) or Topology()
    for event in job.candidates:
        if "nvlink" not in event.tags or job.weight(event) != "weak":
            continue
        if event.fields.get("origin") in ("physical", "local"):
            continue
        if fault := next((each for each in faults if _could_echo(job, topology, each, event)), None):
            yield downstream(event, f"it echoes the loss of a GPU on {fault.node}, across NVLink", of=fault)


def _could_echo(job: Timeline, topology: Topology, fault: Event, event: Event) -> bool:
    domains = {topology.domain_of(each.node or "") for each in (fault, event)} - {None}
    after, before = job.gap(fault, event), job.gap(event, fault)
    if event.node in (None, fault.node) or len(domains) > 1 or after is None or before is None:
        return False
    return after <= BURST_SILENCE and before <= REPORTING_DELAY


@review
def blast_radius(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """A fault stops the job's slice of its NVLink domain, which needs a healthy idle spare there, or must move.

    A fault in the shared fabric reaches the whole domain.
    """
    if not (topology := topology_of(job)):
        return diagnosis
    drained = [action.node for action in diagnosis.actions if action.kind == "drain_node"]
    lost = _spelled(topology, (*diagnosis.responsible_nodes, *drained))
    echoes = _spelled(topology, (event.node for event in _echoed(job))) - lost
    struck = lost or _behind_a_failed_switch(job, diagnosis, topology)
    domains = [name for name, nodes in topology.domains.items() if len(nodes) > 1 and not struck.isdisjoint(nodes)]
    if not domains:
        return diagnosis
    slices, unfit = slices_of(job, topology), lost | _showed_a_fault(job, diagnosis, topology)
    radii = []
    for name in domains[:_MOST_DOMAINS]:
        nodes, own = topology.domains[name], slices.get(name, ())
        radius = BlastRadius(
            domain=name,
            scope="node" if lost else "domain",
            failed=tuple(node for node in nodes if node in lost),
            slice=own,
            echoes=tuple(node for node in nodes if node in echoes),
            neighbours=tuple(node for node in nodes if node not in own and node not in lost) if own else (),
            summary="",
        )
        radii.append(replace(radius, summary=_described(radius, len(nodes), job, diagnosis)))
    # With no list of the job's nodes, nothing tells a spare from one of its own.
    elsewhere = [name for name in topology.domains if name not in slices and name not in domains]
    replacements = []
    for radius in (each for each in radii if each.slice):
        replacements.append(found := replacement(radius, topology, unfit, elsewhere, job.workload.partition))
        elsewhere = [name for name in elsewhere if name != found.move_to]
    racks = diagnosis.racks or Racks(source=topology.source)
    return replace(
        diagnosis,
        racks=replace(racks, blast_radius=tuple(radii), replacements=tuple(replacements)),
        rules_fired=(*diagnosis.rules_fired, "blast_radius"),
    )


def _echoed(job: Timeline) -> set[Event]:
    """The NVLink errors that a rule traced to a fault, and not merely to the job's end."""
    errors = ((event, job.status(event).decided_by) for event in job.consequences if "nvlink" in event.tags)
    return {event for event, ruling in errors if ruling and ruling.follows and job.is_node_fault(ruling.follows)}


def _spelled(topology: Topology, nodes: Iterable[str | None]) -> set[str]:
    return {name for node in nodes if node and (name := topology.own_name(node))}


def _behind_a_failed_switch(job: Timeline, diagnosis: Diagnosis, topology: Topology) -> set[str]:
    """One switch serves one domain, so the nodes that lost the link must all be in the same."""
    if diagnosis.cause != "nvlink.switch":
        return set()
    link = diagnosis.origin and diagnosis.origin.link
    witnesses = [event.node for event in job.tagged("link-down") if event.number("link") == link]
    nodes = _spelled(topology, witnesses or job.workload.nodes)
    return nodes if len({topology.domain_of(node) for node in nodes}) == 1 else set()


def _showed_a_fault(job: Timeline, diagnosis: Diagnosis, topology: Topology) -> set[str]:
    """Whether or not it touched this job. An echo of another node's fault is none."""
    echoes = _echoed(job)
    faulty = [event.node for event in job.of_kind(job.is_node_fault) if event not in echoes]
    return _spelled(topology, (*faulty, *(node for finding in diagnosis.findings for node in finding.nodes)))


def _described(radius: BlastRadius, size: int, job: Timeline, diagnosis: Diagnosis) -> str:
    if radius.scope == "domain":
        others = f", {len(radius.neighbours)} of them outside this job" if radius.neighbours else ""
        return f"All {size} nodes of {radius.domain} share the failed switch{others}."
    place = f"{listed(radius.failed)} {'is' if len(radius.failed) == 1 else 'are'} in {radius.domain}"
    if diagnosis.cause == "ambiguous":
        place = f"{listed(radius.failed)}, which may be at fault, {place.removeprefix(listed(radius.failed)).strip()}"
    if not radius.slice:
        sentence = f"{place}, an NVLink domain of {size} nodes."
    else:
        gpus = job.workload.gpus_per_node
        share = f"{len(radius.slice)} of {size} nodes" + (f" ({len(radius.slice) * gpus} GPUs)" if gpus else "")
        rest = len(job.workload.nodes) - len(radius.slice)
        sentence = f"{place}, where the job had {share}" + (
            f"; {plural(rest, 'more node')} ran elsewhere." if rest else "."
        )
    if radius.echoes:
        sentence += f" The NVLink errors on {listed(radius.echoes)} are its echoes, and no fault of theirs."
    return sentence


def replacement(
    radius: BlastRadius, topology: Topology, unfit: Collection[str], elsewhere: Sequence[str], partition: str | None
) -> Replacement:
    """`unfit` nodes showed a fault, and `elsewhere` are the domains that a slice may move to."""

    def obstacle(node: str) -> str | None:
        state = topology.state_of(node)
        if node in unfit or node in topology.suspects:
            return "faulty" if node in unfit else "suspect"
        if not state.serves(partition):
            return "in another partition"
        return None if state.state == "idle" else state.state

    domain, failed = radius.domain, radius.failed
    obstacles = {node: obstacle(node) for node in radius.neighbours}
    free = [node for node, why in obstacles.items() if why is None]
    unknown = [node for node, why in obstacles.items() if why == "unknown"]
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
    elif not obstacles:
        why = f"the job had every node of {domain}"
    else:
        counts = Counter(why or "idle" for why in obstacles.values())
        others = ", ".join(f"{count} {why}" for why, count in sorted(counts.items()))
        why = f"{domain} has {'too few spares' if free else 'no healthy idle spare'}{when} (others: {others})"
        when = ""
    room = {name: sum(obstacle(node) is None for node in topology.domains[name]) for name in elsewhere}
    target = min((name for name in room if room[name] >= len(radius.slice)), key=room.__getitem__, default=None)
    summary = f"The slice of {plural(len(radius.slice), 'node')} must move: {why}."
    if target:
        summary += f" {target} has room for it{when}."
    return replace(result, move_to=target, summary=summary)
