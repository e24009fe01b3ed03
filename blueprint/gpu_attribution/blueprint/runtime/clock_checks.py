"""The part of `attribution check` that compares the clocks and time zones of node logs with the scheduler's."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from gpu_attribution.blueprint.collectors.runner import collect
from gpu_attribution.blueprint.collectors.search_patterns import launch_pattern
from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.connectors import Attempt, Request, with_nodes
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.evidence import excerpts
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.text.clock import Clock, parse_zone
from gpu_attribution.engine.text.prefix import Prefixes
from gpu_attribution.engine.text.wording import duration, listed, natural_order, plural, printable

_MAX_JOBS = 5
_MAX_NODES = 256
_MAX_LAUNCH_NODES = 16
# A line takes a moment to reach a log on another host.
_TOLERANCE_SECONDS = 120
# Zones differ by whole quarters of an hour.
_ZONE_STEP_SECONDS = 900
_MIN_ZONE_GAP_SECONDS = 1800

# A log's name, and by how many seconds its dates are ahead.
_Offset = tuple[str, float]


def check_clocks(pipeline: Pipeline, name: str, recent: Sequence[Attempt]) -> Iterator[Check]:
    """Checks a collector that has `clock_offsets(request)`, which yields each log's name and offset."""
    collector, settings = pipeline.collectors[name]
    ran = [each for each in recent if each.workload.start and each.workload.nodes]
    measure = getattr(collector, "clock_offsets", None)
    if not (ran and measure):
        return
    nodes = tuple(dict.fromkeys(node for each in ran for node in each.workload.nodes))[:_MAX_NODES]
    now, zone = datetime.now(UTC), pipeline.config.zone()
    attempt = with_nodes(ran[0], nodes)
    request = Request(attempt=attempt, start=now, end=now, timezone=zone, deadline=time.monotonic() + settings.timeout)
    offsets = list(measure(request))
    for each in ran[:_MAX_JOBS]:
        offsets += _launch_offsets(pipeline, name, each)
    yield from _report(f"{name} clocks", offsets, zone)


def _launch_offsets(pipeline: Pipeline, name: str, attempt: Attempt) -> Iterator[_Offset]:
    """slurmd logs a job's steps while the job runs, so such a line dated outside that time shows a wrong clock."""
    workload, zone = attempt.workload, pipeline.config.zone()
    pattern = launch_pattern(attempt)
    if not (workload.start and workload.end and pattern):
        return
    start, end = workload.start.timestamp(), workload.end.timestamp()
    launch = re.compile(pattern.encode())
    few = with_nodes(attempt, workload.nodes[:_MAX_LAUNCH_NODES])
    collector, settings = pipeline.collectors[name]
    if measure := getattr(collector, "launch_offsets", None):
        deadline = time.monotonic() + settings.timeout
        request = Request(attempt=few, start=workload.start, end=workload.end, timezone=zone, deadline=deadline)
        yield from measure(request)
        return
    for item in collect({name: pipeline.collectors[name]}, few, zone).items:
        if not item.header.node:
            continue
        prefixes = Prefixes(pipeline.ruleset, Clock(parse_zone(item.header.timezone or zone), start))
        for block in excerpts.read_masked(item, Source(name="", log="")):
            if found := launch.search(block):
                dated = prefixes.time_of(block[block.rfind(b"\n", 0, found.start()) + 1 : found.end()])
                if dated and not start <= dated <= end:
                    yield item.header.source, dated - start
                break


def _report(subject: str, offsets: Iterable[_Offset], zone: str) -> Iterator[Check]:
    worst = dict(sorted(offsets, key=lambda offset: abs(offset[1])))
    wrong = {log: worst[log] for log in sorted(worst, key=natural_order) if abs(worst[log]) > _TOLERANCE_SECONDS}
    if worst and not wrong:
        yield Check(subject, "ok", f"the dates in {plural(len(worst), 'log')} agree with the scheduler's")
    if zoned := {log: seconds for log, seconds in wrong.items() if _is_zone_difference(seconds)}:
        fix = f"Set `timezone` (now {zone}) to the zone of the nodes' logs, or have them logged with an offset."
        yield Check(subject, "warning", f"in another time zone than the scheduler's: {_describe(zoned)}", fix)
    if skewed := {log: seconds for log, seconds in wrong.items() if not _is_zone_difference(seconds)}:
        fix = "Synchronise those nodes' clocks (NTP). A log that is behind may also just arrive that late."
        yield Check(subject, "warning", f"on a clock that disagrees with the scheduler's: {_describe(skewed)}", fix)


def _is_zone_difference(seconds: float) -> bool:
    whole = round(seconds / _ZONE_STEP_SECONDS) * _ZONE_STEP_SECONDS
    return abs(whole) >= _MIN_ZONE_GAP_SECONDS and abs(seconds - whole) <= _TOLERANCE_SECONDS


def _describe(offsets: dict[str, float]) -> str:
    phrases = []
    for log, seconds in offsets.items():
        phrases.append(f"{printable(log)} is {duration(abs(seconds))} {'ahead' if seconds > 0 else 'behind'}")
    return listed(phrases, 8)
