"""Finds RDMA ports that are down, slow or congested."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from gpu_attribution.engine import Diagnosis, Finding, Timeline
from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.model.artifacts import PrintoutLine
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.text.wording import duration, listed
from gpu_attribution.rules.findings.hardware.problems import NodeProblem, combine_problems, make_problem
from gpu_attribution.rules.findings.hardware.tool_outputs import ToolOutput, tool_outputs
from gpu_attribution.rules.findings.nodes import is_outside_allocation
from gpu_attribution.rules.parsers.tools.ibstat import Port, Ports
from gpu_attribution.rules.parsers.tools.port_counters import CONGESTION_COUNTERS, CongestionCounter, PortCounters

# Some servers give all their cards one GUID, so a "card" with more ports than this is taken as separate cards.
_MAX_PORTS_PER_CARD = 2
# A shorter burst in a metric is averaged over this long.
_MIN_METRIC_SECONDS = 300
_MIN_SECONDS_BETWEEN_CAPTURES = 10
# Undated captures are taken to be the job's length apart, or this far apart if that is unknown too.
_ASSUMED_SECONDS_BETWEEN_CAPTURES = 3600
_ETHTOOL_COMMAND = re.compile(r"ethtool +(?:-S|--statistics) +([\w.-]+)")


@check
def ib_port_down(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """Reports a port that is down or slow, when most cards of its kind, or the same port on most nodes, are not.

    Management ports, a card's spare ports and those that NCCL_IB_HCA leaves out do not count.
    """
    problems = []
    for output, expected in find_degraded_ports(job):
        if down := [port for port in expected if not port.active]:
            states = listed([f"{port.name} is {port.state} ({port.physical_state})" for port in down], 4)
            sentence = f"{states}, while sibling ports are active at {expected[down[0]]:g} Gb/s"
            problems.append(make_problem(job, output, sentence, [down[0].heading, *(port.state_line for port in down)]))
        for port, rate in expected.items():
            if port.active:
                sentence = f"{port.name} runs at {port.rate:g} Gb/s, while sibling ports run at {rate:g}"
                problems.append(make_problem(job, output, sentence, [port.heading, port.rate_line]))
    yield from combine_problems(
        "perf.ib_port_down",
        problems,
        fix="Have the cable, its transceivers and the switch port checked. Ignore this if it is so by design.",
        confirm="`ibstat` shows it Active at its siblings' rate, and all_reduce_perf there matches a good run.",
    )


def find_degraded_ports(job: Timeline) -> Iterator[tuple[ToolOutput[Ports], dict[Port, float]]]:
    """Yields every `ibstat` output with its ports that are down or slow, each mapped to the rate expected of it."""
    outputs = tool_outputs(job, Ports)
    rates: defaultdict[tuple[str, str], dict[object, float]] = defaultdict(dict)
    for output in outputs:
        for port in output.content.ports:
            rates[port.name, port.model][output.node_key] = _working_rate(port)
    nodes_by_rate = {key: Counter(by_node.values()) for key, by_node in rates.items()}
    usual_rates = {key: median_low(by_node.values()) for key, by_node in rates.items()}
    for output in outputs:
        ports, degraded = output.content.ports, {}
        nccl_ib_hca = output.capture.variables.get("NCCL_IB_HCA", "") if output.capture else ""
        sibling_rates = {port.name: rate for cards in _alike_cards(ports) for port, rate in _below_siblings(cards)}
        fastest = max(map(_working_rate, ports))
        for port in ports:
            nodes = nodes_by_rate[port.name, port.model]
            expected = sibling_rates.get(port.name) or usual_rates[port.name, port.model]
            is_management = port.layer == "Ethernet" and expected < fastest
            # A port that is slow on every node is a storage port. One that is down on all may have a dead switch.
            by_design = port.active and nodes[port.rate] == nodes.total() > 1
            if _working_rate(port) < expected and not (is_management or by_design) and _nccl_may_use(port, nccl_ib_hca):
                degraded[port] = expected
        yield output, degraded


def _alike_cards(ports: Sequence[Port]) -> list[list[list[Port]]]:
    """Groups ports into cards, and cards by their model and link layers."""
    sizes = Counter(port.card for port in ports)
    cards = group_by(ports, lambda port: port.card if sizes[port.card] <= _MAX_PORTS_PER_CARD else port.name)
    kinds = group_by(cards.values(), lambda card: (card[0].model, *sorted(port.layer for port in card)))
    return list(kinds.values())


def _below_siblings(cards: list[list[Port]]) -> Iterator[tuple[Port, float]]:
    """Yields the ports that do worse than most of these cards' ports, with the usual rate."""
    active = [port for card in cards for port in card if port.active]
    usual_rate = median_low([port.rate for port in active] or [0])
    usual_active = median_low(sum(port.active for port in card) for card in cards)
    fabrics = {port.subnet_manager for port in active if port.rate >= usual_rate}
    for card in cards:
        lacks_a_port = sum(port.active for port in card) < usual_active
        for port in card:
            is_slow = port.active and port.rate < usual_rate and port.subnet_manager in fabrics
            if is_slow or (lacks_a_port and not port.active):
                yield port, usual_rate


def _working_rate(port: Port) -> float:
    return port.rate if port.active else 0


def _nccl_may_use(port: Port, nccl_ib_hca: str) -> bool:
    """NCCL_IB_HCA lists prefixes, or after `=` whole names, each with an optional port. `^` excludes those listed."""
    excludes, exact = nccl_ib_hca.startswith("^"), nccl_ib_hca.removeprefix("^").startswith("=")
    adapter, number = port.name.rsplit(":", 1)
    entries = [(*entry.split(":"), "")[:2] for entry in nccl_ib_hca.lstrip("^=").split(",") if entry]
    named = any((adapter == name if exact else adapter.startswith(name)) and at in ("", number) for name, at in entries)
    return not entries or named != excludes


class _CounterRise(NamedTuple):
    port: str
    # The rate of the rise, as a multiple of the counter's threshold.
    severity: float
    problem: NodeProblem


class _CounterSample(NamedTuple):
    value: int
    line: PrintoutLine
    output: ToolOutput[PortCounters]


@check
def fabric_congestion(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """Reports ports on which pause frames, congestion notifications, retransmissions or waits to send rise fast, in
    metrics or between two captures."""
    by_node = group_by((*_rises_in_metrics(job), *_rises_in_captures(job)), lambda rise: rise.problem.place)
    yield from combine_problems(
        "perf.fabric_congestion",
        map(_worst_rise, by_node.values()),
        fix="These nodes show the congestion, but do not cause it. Have the switches checked for a slow or shared "
        "uplink, and for PFC, ECN and adaptive routing settings; keep the job within fewer switches.",
        confirm="On a quiet part of the fabric these counters stay nearly flat, and the step time falls.",
    )


def _worst_rise(rises: list[_CounterRise]) -> NodeProblem:
    worst = max(rises, key=lambda rise: rise.severity).problem
    if others := len({rise.port for rise in rises}) - 1:
        return replace(worst, sentence=f"{worst.sentence}, and counters rise on {others} more of its ports")
    return worst


def _describe_rise(counter: CongestionCounter, port: str, rise: float, seconds: float | None) -> str:
    pace = f"in {duration(seconds)} ({rise / seconds:,.0f} a second)" if seconds else "between two undated captures"
    return f"port {port} counted {rise:,.0f} {counter.noun} {pace}"


def _rises_in_metrics(job: Timeline) -> Iterator[_CounterRise]:
    counters = {counter.metric: counter for counter in CONGESTION_COUNTERS}
    for event in job.in_order(job.of_kind(lambda event: event.name in counters)):
        start, end = event.first.earliest or 0, event.last.latest or 0
        counter, port, rise = counters[event.name], event.fields.get("port", "?"), float(event.fields["rise"])
        severity = rise / max(end - start, _MIN_METRIC_SECONDS) / counter.min_per_second
        if severity >= 1 and not is_outside_allocation(job, event.node) and _is_mostly_in_job(job, start, end):
            sentence, evidence = _describe_rise(counter, port, rise, end - start), (quote(event.source, event.first),)
            problem = NodeProblem(sentence=sentence, node=event.node, evidence=evidence, log=event.source.name)
            yield _CounterRise(port, severity, problem)


def _rises_in_captures(job: Timeline) -> Iterator[_CounterRise]:
    workload, assumed_seconds = job.workload, float(_ASSUMED_SECONDS_BETWEEN_CAPTURES)
    if workload.start and workload.end:
        assumed_seconds = (workload.end - workload.start).total_seconds()
    for port, name, samples in _captured_counters(job):
        counter = next(each for each in CONGESTION_COUNTERS if re.fullmatch(each.name_pattern, name))
        dated = all(sample.output.time for sample in samples)
        if dated:
            samples.sort(key=lambda sample: sample.output.time or 0)
        elif len({sample.output.printout.log for sample in samples}) > 1:
            samples.sort(key=lambda sample: sample.value)
        for before, after in pairwise(samples):
            start, end, rise = before.output.time or 0, after.output.time or 0, after.value - before.value
            per_second = rise / max(end - start if dated else assumed_seconds, _MIN_SECONDS_BETWEEN_CAPTURES)
            if per_second >= counter.min_per_second and (not dated or _is_mostly_in_job(job, start, end)):
                sentence = _describe_rise(counter, port, rise, end - start if dated else None)
                evidence = tuple(sample.output.quote(sample.line) for sample in (before, after))
                problem = replace(make_problem(job, after.output, sentence, ()), evidence=evidence)
                yield _CounterRise(port, per_second / counter.min_per_second, problem)


def _captured_counters(job: Timeline) -> Iterator[tuple[str, str, list[_CounterSample]]]:
    """Yields a port, a counter's name and its samples, where those are known to be from one port of one node."""
    series: defaultdict[tuple[object, str, str], list[_CounterSample]] = defaultdict(list)
    for output in tool_outputs(job, PortCounters):
        ethtool_ports = _ETHTOOL_COMMAND.findall(" ".join(output.printout.above[-1:]))
        for (port, name), (value, line) in output.content.counts.items():
            if port or ethtool_ports:
                series[output.node_key, port or ethtool_ports[0], name].append(_CounterSample(value, line, output))
    for (_, port, name), samples in series.items():
        first, last = samples[0].output, samples[-1].output
        # Unlabelled lines of an unknown node may be from several nodes, unless they are just two, taken a while apart.
        apart = first.time and last.time and last.time - first.time >= _MIN_SECONDS_BETWEEN_CAPTURES
        if first.node or first.printout.label or (len(samples) == 2 and apart):
            yield port, name, samples


def _is_mostly_in_job(job: Timeline, start: float, end: float) -> bool:
    job_start, job_end = job.scope.window
    overlap = min(end, job_end) - max(start, job_start)
    return 2 * overlap >= end - start > 0
