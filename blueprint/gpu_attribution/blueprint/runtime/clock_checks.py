"""What `attribution check` says of the clocks and zones of the nodes' logs."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from gpu_attribution.blueprint.collectors.runner import collect
from gpu_attribution.blueprint.collectors.search_patterns import launch_pattern
from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.connectors import Attempt, Request
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.evidence import excerpts
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.text.clock import Clock, parse_zone
from gpu_attribution.engine.text.prefix import Prefixes
from gpu_attribution.engine.text.wording import duration, listed, natural_order, plural, printable

_JOBS_TRIED, _MOST_NODES = 5, 256
# Seconds. A line takes a moment to reach a log on another host.
_TOLERANCE = 120
# Zones differ by whole quarters of an hour.
_ZONE_STEP, _SMALLEST_ZONE_GAP = 900, 1800


class Offset(NamedTuple):
    log: str
    # By how many seconds the log's dates are ahead.
    seconds: float


def check_clocks(pipeline: Pipeline, name: str, recent: Sequence[Attempt]) -> Iterator[Check]:
    """For a collector that has `clock_offsets(request)`, which gives a log's name and an offset for each log."""
    collector, patience = pipeline.collectors[name]
    ran = [each for each in recent if each.workload.start and each.workload.nodes]
    if not (ran and (measure := getattr(collector, "clock_offsets", None))):
        return
    nodes = tuple(dict.fromkeys(node for each in ran for node in each.workload.nodes))[:_MOST_NODES]
    now, zone = datetime.now(UTC), pipeline.config.zone()
    attempt = replace(ran[0], workload=replace(ran[0].workload, nodes=nodes))
    request = Request(attempt=attempt, start=now, end=now, timezone=zone, deadline=time.monotonic() + patience.timeout)
    offsets = [Offset(*each) for each in measure(request)]
    for each in ran[:_JOBS_TRIED]:
        offsets += _from_launches(pipeline, name, each)
    yield from _judged(f"{name} clocks", offsets, zone)


def _from_launches(pipeline: Pipeline, name: str, attempt: Attempt) -> Iterator[Offset]:
    """slurmd logs a job's steps while the job runs, so a line that is dated outside that time shows its clock."""
    workload, zone = attempt.workload, pipeline.config.zone()
    if not (workload.start and workload.end and (pattern := launch_pattern(attempt))):
        return
    start, end = workload.start.timestamp(), workload.end.timestamp()
    launch = re.compile(pattern.encode())
    few = replace(attempt, workload=replace(workload, nodes=workload.nodes[:16]))
    if measure := getattr(pipeline.collectors[name][0], "launch_offsets", None):
        deadline = time.monotonic() + pipeline.collectors[name][1].timeout
        request = Request(attempt=few, start=workload.start, end=workload.end, timezone=zone, deadline=deadline)
        yield from (Offset(*each) for each in measure(request))
        return
    for piece in collect({name: pipeline.collectors[name]}, few, zone).items:
        prefixes = Prefixes(pipeline.ruleset, Clock(parse_zone(piece.header.timezone or zone), start))
        for block in excerpts.read_masked(piece, Source(name="", log="")) if piece.header.node else ():
            if found := launch.search(block):
                dated = prefixes.time_of(block[block.rfind(b"\n", 0, found.start()) + 1 : found.end()])
                if dated and not start <= dated <= end:
                    yield Offset(piece.header.source, dated - start)
                break


def _judged(subject: str, offsets: Iterable[Offset], zone: str) -> Iterator[Check]:
    worst = {each.log: each.seconds for each in sorted(offsets, key=lambda each: abs(each.seconds))}
    wrong = {log: worst[log] for log in sorted(worst, key=natural_order) if abs(worst[log]) > _TOLERANCE}
    if worst and not wrong:
        yield Check(subject, "ok", f"the dates in {plural(len(worst), 'log')} agree with the scheduler's")
    if zoned := {log: seconds for log, seconds in wrong.items() if _is_a_zone(seconds)}:
        fix = f"Set `timezone` (now {zone}) to the zone of the nodes' logs, or have them logged with an offset."
        yield Check(subject, "warning", f"in another time zone than the scheduler's: {_listing(zoned)}", fix)
    if skewed := {log: seconds for log, seconds in wrong.items() if not _is_a_zone(seconds)}:
        fix = "Synchronise those nodes' clocks (NTP). A log that is behind may also just arrive that late."
        yield Check(subject, "warning", f"on a clock that disagrees with the scheduler's: {_listing(skewed)}", fix)


def _is_a_zone(seconds: float) -> bool:
    whole = round(seconds / _ZONE_STEP) * _ZONE_STEP
    return abs(whole) >= _SMALLEST_ZONE_GAP and abs(seconds - whole) <= _TOLERANCE


def _listing(offsets: dict[str, float]) -> str:
    return listed(
        [f"{printable(log)} is {duration(abs(s))} {'ahead' if s > 0 else 'behind'}" for log, s in offsets.items()], 8
    )
