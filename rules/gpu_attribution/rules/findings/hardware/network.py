"""Finds the RDMA ports that are down or slow, among those that are meant to carry a job's traffic."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from gpu_attribution.engine import Diagnosis, Finding, Timeline
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.text.wording import listed
from gpu_attribution.rules.findings.hardware.problems import Flaw, flaw, gathered
from gpu_attribution.rules.findings.hardware.readings import Reading, readings
from gpu_attribution.rules.parsers.tools.ibstat import Port, Ports

# Some servers give all their cards one GUID.
_MOST_PORTS_OF_A_CARD = 2


@check
def ib_port_down(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """A port that is down or slow where most cards of its kind, or the same port on most nodes, are not.

    Management ports, spare ports of a card and those that NCCL_IB_HCA leaves out do not count.
    """
    yield from gathered(
        "perf.ib_port_down",
        (each for reading, weak in weak_ports(job) for each in _flaws(job, reading, weak)),
        fix="Have the cable, its transceivers and the switch port checked. Ignore this if it is so by design.",
        confirm="`ibstat` shows it Active at its siblings' rate, and all_reduce_perf there matches a good run.",
    )


def _flaws(job: Timeline, reading: Reading[Ports], weak: dict[Port, float]) -> Iterator[Flaw]:
    if down := [port for port in weak if not port.active]:
        states = listed([f"{port.name} is {port.state} ({port.physical_state})" for port in down], 4)
        lines = [down[0].lines[0], *(port.lines[1] for port in down)]
        yield flaw(job, reading, f"{states}, while sibling ports are active at {weak[down[0]]:g} Gb/s", lines)
    for port in (port for port in weak if port.active):
        sentence = f"{port.name} runs at {port.rate:g} Gb/s, while sibling ports run at {weak[port]:g}"
        yield flaw(job, reading, sentence, port.lines[::2])


def weak_ports(job: Timeline) -> Iterator[tuple[Reading[Ports], dict[Port, float]]]:
    """Every reading, with its ports that fall short and the rate that each is due."""
    found = readings(job, Ports)
    rates: defaultdict[tuple[str, str], dict[object, float]] = defaultdict(dict)
    for reading in found:
        for port in reading.content.ports:
            rates[port.name, port.model][reading.speaker] = _rate(port)
    across = {key: Counter(by_node.values()) for key, by_node in rates.items()}
    usual = {key: _of_most(nodes) for key, nodes in across.items()}
    for reading in found:
        ports, weak = reading.content.ports, {}
        chosen = reading.capture.variables.get("NCCL_IB_HCA", "") if reading.capture else ""
        by_siblings = {port.name: rate for kind in _kinds(ports) for port, rate in _below_siblings(kind)}
        fastest = max(map(_rate, ports))
        for port in (port for port in ports if _is_chosen(port, chosen)):
            nodes, due = across[port.name, port.model], by_siblings.get(port.name) or usual[port.name, port.model]
            management = port.layer == "Ethernet" and due < fastest
            # A storage port is slower on every node. A port that is down on all may be a switch that is.
            by_design = port.active and nodes[port.rate] == nodes.total() > 1
            if _rate(port) < due and not (management or by_design):
                weak[port] = due
        yield reading, weak


def _kinds(ports: Sequence[Port]) -> list[list[list[Port]]]:
    """The cards that are alike, each as its ports."""
    sizes = Counter(port.card for port in ports)
    cards: defaultdict[str, list[Port]] = defaultdict(list)
    for port in ports:
        cards[port.card if sizes[port.card] <= _MOST_PORTS_OF_A_CARD else port.name].append(port)
    kinds: defaultdict[object, list[list[Port]]] = defaultdict(list)
    for card in cards.values():
        kinds[card[0].model, *sorted(port.layer for port in card)].append(card)
    return list(kinds.values())


def _below_siblings(cards: list[list[Port]]) -> Iterator[tuple[Port, float]]:
    active = [port for card in cards for port in card if port.active]
    rate = _of_most(Counter(port.rate for port in active))
    in_use = _of_most(Counter(sum(port.active for port in card) for card in cards))
    fabrics = {port.subnet_manager for port in active if port.rate >= rate}
    for card in cards:
        if sum(port.active for port in card) < in_use:
            yield from ((port, rate) for port in card if not port.active)
        yield from (
            (port, rate) for port in card if port.active and port.rate < rate and port.subnet_manager in fabrics
        )


def _of_most(counts: Counter[float] | Counter[int]) -> float:
    """The most that more than half reach."""
    values = sorted(counts.elements())
    return values[(len(values) - 1) // 2] if values else 0


def _rate(port: Port) -> float:
    return port.rate if port.active else 0


def _is_chosen(port: Port, setting: str) -> bool:
    """NCCL_IB_HCA lists prefixes, or after `=` whole names, each with an optional port. `^` leaves them out."""
    excludes, exact = setting.startswith("^"), setting.removeprefix("^").startswith("=")
    adapter, number = port.name.rsplit(":", 1)
    entries = [(*entry.split(":"), "")[:2] for entry in setting.lstrip("^=").split(",") if entry]
    named = any((adapter == name if exact else adapter.startswith(name)) and at in ("", number) for name, at in entries)
    return not entries or named != excludes
