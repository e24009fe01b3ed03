"""Finds the ports whose signs of congestion climb, in metrics or between two captures of their counters."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from gpu_attribution.engine import Diagnosis, Finding, Timeline
from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.model.artifacts import PrintoutLine
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.findings.hardware.problems import Flaw, flaw, gathered
from gpu_attribution.rules.findings.hardware.readings import Reading, readings
from gpu_attribution.rules.parsers.tools.port_counters import SIGNS, PortCounters, Sign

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
