"""The one way through the engine: extract, correlate, conclude."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC

from gpu_attribution.engine.conclude.verdict import conclude
from gpu_attribution.engine.correlate.placement import place, place_artifacts
from gpu_attribution.engine.correlate.ruleset import Rule, Ruleset
from gpu_attribution.engine.correlate.rulings import Ruling
from gpu_attribution.engine.correlate.scoping import leave_out_other_jobs, narrow_to_attempt, read_controller_log
from gpu_attribution.engine.correlate.timeline import Timeline, in_window
from gpu_attribution.engine.dating.correction import apply_reading
from gpu_attribution.engine.dating.kernel_times import date_by_uptime, date_continuation_lines
from gpu_attribution.engine.dating.readings import TimeReading, plausible_readings
from gpu_attribution.engine.dating.skew import correct_node_logs, find_skews
from gpu_attribution.engine.dating.skewed_ranks import correct_job_logs, find_skewed_ranks
from gpu_attribution.engine.dating.verdicts import (
    blamed_nodes,
    depends_on_a_clock,
    inferred_zone_findings,
    report_disagreement,
)
from gpu_attribution.engine.errors import RuleError
from gpu_attribution.engine.extract.logs import Extraction, Extractor
from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.engine.model.diagnosis import Diagnosis, Finding
from gpu_attribution.engine.model.events import Event, Occurrence, Source
from gpu_attribution.engine.model.inputs import Observation, SchedulerRecord, Scope, Tuning
from gpu_attribution.engine.text.clock import Clock
from gpu_attribution.engine.text.prefix import Prefixes

SCHEDULER_RECORD = Signature(id="scheduler-record", pattern="", role="fact", tags=("record",))


@dataclass(frozen=True)
class Analysis:
    diagnosis: Diagnosis
    timeline: Timeline


def analyse(
    scope: Scope,
    observations: Iterable[Observation],
    ruleset: Ruleset,
    *,
    tuning: Tuning | None = None,
    shares: Sequence[Iterator[Observation]] = (),
) -> Analysis:
    found = Extractor(ruleset, scope, tuning).extract(observations, shares)
    readings = plausible_readings(scope, found)
    prefixes = Prefixes(ruleset, Clock(UTC))

    def under(reading: TimeReading, rules: Sequence[Rule] = ruleset.rules) -> Analysis:
        dated = apply_reading(found, scope, reading, prefixes, copy=len(readings) > 1)
        return _correlate(reading.scope, dated, ruleset, rules, inferred_zone_findings(scope, reading))

    analyses = list(map(under, readings))
    # A node is blamed only if every plausible reading of the times blames it.
    certain = frozenset.intersection(*(blamed_nodes(each.diagnosis) for each in analyses))
    shown = next((each for each in analyses if blamed_nodes(each.diagnosis) == certain), None)
    shown = shown or under(readings[0], (depends_on_a_clock, *ruleset.rules))
    diagnosis = report_disagreement(shown.diagnosis, readings, [each.diagnosis for each in analyses])
    return Analysis(diagnosis, shown.timeline)


def _correlate(
    scope: Scope, found: Extraction, ruleset: Ruleset, rules: Sequence[Rule], of_clocks: Sequence[Finding]
) -> Analysis:
    scope, findings = narrow_to_attempt(read_controller_log(leave_out_other_jobs(scope, found), found), found)
    current = [event for event in found.events if in_window(event.first, scope) or in_window(event.last, scope)]
    placement = place(scope.workload, found.sources, found.events, current)
    place_artifacts(scope.workload, found.artifacts, found.sources)
    logged = date_by_uptime(scope, found.sources, date_continuation_lines(found.events))
    events = [*logged, *map(_as_fact, scope.records)]
    timeline = Timeline(scope, ruleset.causes, found.sources, events, found.progress, placement, found.artifacts)
    if skews := find_skewed_ranks(timeline):
        events = correct_job_logs(timeline, events, skews)
    if skews := skews or find_skews(timeline):
        events = correct_node_logs(timeline, events, skews)
        timeline = Timeline(
            scope, ruleset.causes, found.sources, events, found.progress, placement, found.artifacts, skews
        )
    fired = [rule.name for rule in rules if _run(rule, timeline)]
    diagnosis = conclude(timeline, ruleset, fired, found.unknown_lines, [*findings, *of_clocks])
    for review in ruleset.reviews:
        diagnosis = review.function(timeline, diagnosis)
    return Analysis(diagnosis, timeline)


def _run(rule: Rule, timeline: Timeline) -> bool:
    try:
        rulings = list(rule.function(timeline))
        for ruling in rulings:
            if not isinstance(ruling, Ruling):
                raise TypeError(f"it returned {type(ruling).__name__}, not a ruling")
            if ruling.standing == "candidate" and ruling.event.cause not in timeline.causes:
                raise ValueError(f"{ruling.event.name} has no known cause ({ruling.event.cause})")
            ruling.rule = rule.name
    except Exception as error:
        code = inspect.unwrap(rule.function).__code__
        place = f"{code.co_filename}:{code.co_firstlineno}"
        raise RuleError(f"{place}: rule {rule.name} failed: {type(error).__name__}: {error}") from error
    if rulings:
        timeline.apply(rulings)
    return bool(rulings)


def _as_fact(record: SchedulerRecord) -> Event:
    evidence = record.evidence
    time = evidence.time.timestamp() if evidence.time else None
    at = Occurrence(evidence.line or 0, evidence.text.encode(errors="replace"), time, time, time)
    stated = {"state": record.state, "exit_code": record.exit_code, "signal": record.signal}
    return Event(
        signature=SCHEDULER_RECORD,
        source=Source(name=evidence.source, log=evidence.source, format="scheduler", log_class="controller"),
        first=at,
        last=at,
        fields={name: str(value) for name, value in stated.items() if value is not None},
        node=record.failed_node,
    )
