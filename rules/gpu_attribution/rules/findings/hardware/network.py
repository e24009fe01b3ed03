"""Finds the RDMA ports that are down or slow, among those that are meant to carry a job's traffic."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from gpu_attribution.engine import Diagnosis, Finding, Timeline
from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.model.artifacts import PrintoutLine
from gpu_attribution.engine.text.wording import duration, listed
from gpu_attribution.rules.findings.hardware.problems import Flaw, flaw, gathered
from gpu_attribution.rules.findings.hardware.tool_outputs import Reading, readings
from gpu_attribution.rules.parsers.tools.ibstat import Port, Ports
from gpu_attribution.rules.parsers.tools.port_counters import SIGNS, PortCounters, Sign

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


# A shorter burst in a series is judged as if it were spread over this long.
_SUSTAINED = 300
_SHORTEST_CAPTURE = 10
# How far apart undated captures are taken to be, if the job's length is not known either.
_ASSUMED = 3600
_ETHTOOL = re.compile(r"ethtool +(?:-S|--statistics) +([\w.-]+)")


class _Climb(NamedTuple):
    sign: Sign
    port: str
    rate: float
    flaw: Flaw


class _Count(NamedTuple):
    value: int
    line: PrintoutLine
    reading: Reading[PortCounters]


@check
def fabric_congestion(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """Pause frames, congestion notifications, retransmissions or waits to send climb fast on the job's ports."""
    nodes: defaultdict[str, list[_Climb]] = defaultdict(list)
    for climb in (*_in_metrics(job), *_in_captures(job)):
        if climb.rate >= climb.sign.rate:
            nodes[climb.flaw.node or climb.flaw.place].append(climb)
    yield from gathered(
        "perf.fabric_congestion",
        map(_worst, nodes.values()),
        fix="The nodes are where it shows, not its cause. Have the switches checked for a slow or shared uplink, "
        "and for PFC, ECN and adaptive routing settings; keep the job within fewer switches.",
        confirm="On a quiet part of the fabric these counters stay nearly flat, and the step time falls.",
    )


def _worst(climbs: list[_Climb]) -> Flaw:
    worst = max(climbs, key=lambda climb: climb.rate / climb.sign.rate)
    others = len({climb.port for climb in climbs}) - 1
    return replace(
        worst.flaw, sentence=worst.flaw.sentence + (f", and {others} more of its ports climb" if others else "")
    )


def _sentence(sign: Sign, port: str, rise: float, seconds: float | None) -> str:
    pace = f"in {duration(seconds)} ({rise / seconds:,.0f} a second)" if seconds else "between two undated captures"
    return f"port {port} counted {rise:,.0f} {sign.noun} {pace}"


def _in_metrics(job: Timeline) -> Iterator[_Climb]:
    signs = {sign.metric: sign for sign in SIGNS}
    for event in job.in_order(job.of_kind(lambda event: event.name in signs)):
        began, ended = event.first.earliest or 0, event.last.latest or 0
        elsewhere = job.workload.nodes and event.node and not job.hosts.allocated(event.node)
        if not elsewhere and _mostly_in_the_job(job, began, ended):
            sign, port, rise = signs[event.name], event.fields.get("port", "?"), float(event.fields["rise"])
            sentence, evidence = _sentence(sign, port, rise, ended - began), (quote(event.source, event.first),)
            found = Flaw(sentence=sentence, node=event.node, evidence=evidence, place=event.source.name)
            yield _Climb(sign, port, rise / max(ended - began, _SUSTAINED), found)


def _in_captures(job: Timeline) -> Iterator[_Climb]:
    start, end = job.workload.start, job.workload.end
    assumed = (end - start).total_seconds() if start and end else _ASSUMED
    for (port, name), counts in _tracks(job):
        sign = next(sign for sign in SIGNS if re.fullmatch(sign.counters, name))
        dated = all(count.reading.time for count in counts)
        if dated:
            counts.sort(key=lambda count: count.reading.time or 0)
        elif len({count.reading.printout.log for count in counts}) > 1:
            counts.sort(key=lambda count: count.value)
        for before, after in pairwise(counts):
            began, ended, rise = before.reading.time or 0, after.reading.time or 0, after.value - before.value
            rate = rise / max(ended - began if dated else assumed, _SHORTEST_CAPTURE)
            if rate >= sign.rate and (not dated or _mostly_in_the_job(job, began, ended)):
                found = flaw(job, after.reading, _sentence(sign, port, rise, ended - began if dated else None), ())
                evidence = tuple(count.reading.quote(count.line) for count in (before, after))
                yield _Climb(sign, port, rate, replace(found, evidence=evidence))


def _tracks(job: Timeline) -> Iterator[tuple[tuple[str, str], list[_Count]]]:
    """Counts are compared only where they are known to be of one port of one node."""
    tracks: defaultdict[tuple[object, str, str], list[_Count]] = defaultdict(list)
    for reading in readings(job, PortCounters):
        asked = _ETHTOOL.findall(" ".join(reading.printout.above[-1:]))
        for (port, name), (value, line) in reading.content.counts.items():
            if port or asked:
                tracks[reading.speaker, port or asked[0], name].append(_Count(value, line, reading))
    return (((port, name), counts) for (_, port, name), counts in tracks.items() if _are_one_nodes(counts))


def _are_one_nodes(counts: list[_Count]) -> bool:
    """Unlabelled lines of no known node may be several nodes', unless they are two that were taken a while apart."""
    first, last = counts[0].reading, counts[-1].reading
    apart = first.time and last.time and last.time - first.time >= _SHORTEST_CAPTURE
    return bool(first.node or first.printout.label or (len(counts) == 2 and apart))


def _mostly_in_the_job(job: Timeline, began: float, ended: float) -> bool:
    opens, closes = job.scope.window
    return 2 * (min(ended, closes) - max(began, opens)) >= ended - began > 0
