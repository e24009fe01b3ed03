"""Finds a spare for a lost node in its own domain, or says that the slice must move."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC

from gpu_attribution.engine.model.sections.racks import BlastRadius, Replacement
from gpu_attribution.engine.text.wording import listed, plural
from gpu_attribution.rules.parsers.topology.model import Topology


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
