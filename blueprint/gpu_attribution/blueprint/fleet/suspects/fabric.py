"""RDMA errors that concentrate on one host port, switch port or switch.

An error names two ends, and its reporter is usually the victim. A job counts against the ends that most of its errors
have in common; with one error, that is both, and other jobs must tell them apart.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from gpu_attribution.blueprint.fleet.suspects import wording
from gpu_attribution.blueprint.fleet.suspects.cabling import Cabling
from gpu_attribution.blueprint.fleet.suspects.model import Detection, Suspect
from gpu_attribution.blueprint.fleet.suspects.network_errors import End, Trouble, troubles_in
from gpu_attribution.blueprint.fleet.suspects.outliers import FIRST_MINUTES, NAMED, Outlier, UnitFailure, find_outliers
from gpu_attribution.blueprint.fleet.suspects.rates import PeerRates, exposure_of
from gpu_attribution.blueprint.fleet.suspects.records import ClusterRecords
from gpu_attribution.blueprint.store.history.reading import Usage
from gpu_attribution.engine.text.wording import listed, natural_order

# A switch is dearer to take out than a node, and a few chance errors add up on one.
_CAUTION_FOR_SWITCHES = 10


def suspect_fabric_in(records: ClusterRecords, cabling: Cabling) -> Iterator[Detection]:
    troubles = {trouble.first.attempt_id: trouble for trouble in troubles_in(records, cabling)}
    hosts = {node: Usage(use.jobs, use.networked_seconds) for node, use in records.nodes.items()}
    for switch in _switches(records, cabling, list(troubles.values()), hosts) if troubles else ():
        yield switch
        # An error that names no adapter cannot be tied to a switch, and may well be this one's.
        cabled = {End(node, None) for node in switch.suspect.nodes}
        vague = [key for key, each in troubles.items() if any(not cabled.isdisjoint(error) for error in each.errors)]
        for attempt in (*switch.attempts, *vague):
            troubles.pop(attempt, None)
    # An unknown address is given the benefit of the busiest node's exposure.
    busiest = max(hosts.values(), key=lambda use: use.seconds, default=Usage())
    signs, rates, uses = _signs(list(troubles.values()), lambda end: end.host, hosts, busiest)
    exposure = {unit: exposure_of(use) for unit, use in uses.items()}
    for found in find_outliers(signs, exposure, len(hosts)):
        host = found.units[0]
        # A port that goes by both a name and an unknown address has its errors split, and its neighbour has them all.
        unknown = Counter(unit for sign in found.signs for unit in sign.units if unit not in hosts and unit != host)
        for address, _ in unknown.most_common(1):
            rest = [sign._replace(units=(host,)) for sign in found.signs if address not in sign.units]
            if not any(find_outliers(rest, exposure, len(hosts))):
                found = found._replace(units=tuple(dict.fromkeys((*found.units, address))))
        ports = Counter(
            port
            for sign in found.signs
            for port in {end.port for error in troubles[sign.attempt].errors for end in error if end.host == host}
        )
        yield _host_port(records, cabling, found, ports, rates.expected(host, uses[host]))


def _common(trouble: Trouble, unit_of: Callable[[End], str | None]) -> tuple[str, ...]:
    """All that are in most of the errors: a victim that loses its peers on both sides may well be in the most."""
    counts = Counter(unit for error in trouble.errors for unit in set(map(unit_of, error)) if unit)
    half = len(trouble.errors) / 2
    found = [unit for unit in counts if counts[unit] > half] or [unit for unit in counts if counts[unit] == half]
    return tuple(sorted(found))


def _signs(
    troubles: Sequence[Trouble],
    unit_of: Callable[[End], str | None],
    known: Mapping[str, Usage],
    otherwise: Usage,
    of_switches: bool = False,
) -> tuple[list[UnitFailure], PeerRates, dict[str, Usage]]:
    named = [
        (each, units, bool(each.failure and each.failure.onset - each.failure.started < FIRST_MINUTES))
        for each in troubles
        if (units := _common(each, unit_of))
    ]
    rates = PeerRates(((units, early) for _, units, early in named), known)
    uses = {unit: known.get(unit, otherwise) for _, units, _ in named for unit in units}
    signs = []
    for trouble, units, early in named:
        first, family = trouble.first, trouble.failure.family if trouble.failure else str(trouble.first.attempt_id)
        rate = min(rates.rate(unit, uses[unit], early) for unit in units)
        user = (f"user {first.user_name}",) if first.kind == "rdma" else ()
        sources = (*user, *(_common(trouble, lambda end: end.host) if of_switches else ()))
        signs.append(UnitFailure(first.attempt_id, first.time, first.user_name, family, units, NAMED, rate, sources))
    return signs, rates, uses


def _switches(
    records: ClusterRecords, cabling: Cabling, troubles: list[Trouble], hosts: Mapping[str, Usage]
) -> Iterator[Detection]:
    """No host counts more than twice, so that one bad cable does not condemn its switch."""
    nodes: defaultdict[str, list[str]] = defaultdict(list)
    for cable in cabling.cables:
        nodes[cable.switch].append(cable.node)
    known = {
        switch: Usage(
            *map(sum, zip(*([x / len(cabling.of_node[n]) for x in hosts.get(n, Usage())] for n in own), strict=True))
        )
        for switch, own in nodes.items()
    }

    def switch_of(end: End) -> str | None:
        return cable.switch if (cable := cabling.at(end.host, end.port)) else None

    signs, rates, uses = _signs(troubles, switch_of, known, Usage(), of_switches=True)
    exposure = {unit: exposure_of(use) for unit, use in uses.items()}
    for found in find_outliers(signs, exposure, _CAUTION_FOR_SWITCHES * max(len(hosts), 1000)):
        switch, decided = found.units[0], len(found.units) == 1
        expected = rates.expected(switch, uses[switch])
        suspect = Suspect(
            kind="switch",
            cluster=records.cluster or None,
            name=" or ".join(found.units),
            nodes=tuple(sorted({node for each in found.units for node in nodes[each]}, key=natural_order)),
            reason=f"{wording.against_peers(found, 'RDMA failure', expected)}, on several of its ports",
            advice="Check the switch and its uplinks; its nodes are not at fault.",
            switch=switch if decided else None,
            **wording.figures(found, expected),
        )
        yield Detection(suspect, wording.attempts_of(found), decided)


def _host_port(
    records: ClusterRecords, cabling: Cabling, found: Outlier, ports: Counter[str | None], expected: float
) -> Detection:
    host, decided = found.units[0], len(found.units) == 1
    named = sorted(((count, port) for port, count in ports.items() if port), reverse=True)
    # One port has several names: the cabling's, the adapter's such as mlx5_0, and the kernel's such as ib0.
    cabled = [each for each in named if each[1] in cabling.of_node.get(host, ())]
    named = cabled or [each for each in named if "_" in each[1]] or named
    port = named[0][1] if decided and named and 3 * named[0][0] >= 2 * sum(count for count, _ in named) else None
    cable = cabling.at(host, port) if decided else None
    name = " ".join(filter(None, (host, port))) if decided else f"one of {listed(sorted(found.units), 6)}"
    advice = "Check the cable and both its ends."
    if not decided:
        advice = "Read the error counters at each end, or split them between jobs."
    elif host not in records.nodes:
        advice = "Find the node that has this address, and check its cable; a cabling file can list addresses."
    suspect = Suspect(
        kind="switch_port" if cable else "host_port",
        cluster=records.cluster or None,
        name=f"{cable.switch} port {cable.switch_port or '?'}, to {name}" if cable else name,
        nodes=tuple(sorted((each for each in found.units if each in records.nodes), key=natural_order)),
        reason=wording.against_peers(found, "RDMA failure", expected),
        advice=advice,
        port=port or (cable.port if cable else None) or None,
        switch=cable.switch if cable else None,
        switch_port=(cable.switch_port or None) if cable else None,
        **wording.figures(found, expected),
    )
    return Detection(suspect, wording.attempts_of(found), decided)
