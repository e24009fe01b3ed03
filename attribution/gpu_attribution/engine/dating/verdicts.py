"""Tells the user how times were read, and what to do if the plausible readings give different verdicts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpu_attribution.engine.correlate.ruleset import Phase, rule
from gpu_attribution.engine.correlate.rulings import Ruling, unrelated
from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.dating.readings import Question, TimeReading
from gpu_attribution.engine.model.diagnosis import Action, Alternative, Diagnosis, Finding
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.clock import fixed_zone, offset_at
from gpu_attribution.engine.text.wording import listed, natural_order, printable

CLOCK_UNDECIDED = "clock.undecided"

_OPEN_QUESTIONS: dict[Question, str] = {
    "zone": "the time zone of timestamps that have none, and the evidence about it conflicts: "
    "set --timezone, or `timezone` in job.toml",
    "year": "the year of a system log whose dates have none: "
    "save it with years (journalctl -o short-iso), or without its older lines",
    "hour": "times in the hour that occurs twice when summer time ends: save the logs with UTC offsets "
    "(journalctl -o short-iso), and write `start` and `end` in job.toml with offsets too",
}


def blamed_nodes(diagnosis: Diagnosis) -> frozenset[str | None]:
    return frozenset((*diagnosis.responsible_nodes, *(action.node for action in diagnosis.drains)))


@rule(Phase.SCOPE)
def depends_on_a_clock(job: Timeline) -> Iterator[Ruling]:
    """If the plausible readings of the times each blame a different node, no fault in a system log counts."""
    for event in job.candidates:
        if event.source.log_class != "job" and "record" not in event.tags and job.status(event).blames_node:
            yield unrelated(event, "whether it happened during the job depends on how the logs' times are read")


def report_disagreement(shown: Diagnosis, readings: Sequence[TimeReading], diagnoses: Sequence[Diagnosis]) -> Diagnosis:
    """Adds the other readings' verdicts to `shown`, lowers its confidence, and says what would settle the question.

    `diagnoses` has one for each reading. `shown` blames only the nodes that all of them blame.
    """
    others = [each for each in diagnoses if (each.cause, blamed_nodes(each)) != (shown.cause, blamed_nodes(shown))]
    if not others:
        return shown
    verdicts = [(each.cause, blamed_nodes(each)) for each in diagnoses]
    rival = next(reading for reading, verdict in zip(readings, verdicts, strict=True) if verdict != verdicts[0])
    question = next(each for each in _OPEN_QUESTIONS if rival.answers[each] != readings[0].answers[each])
    sentence = f"The verdict depends on {_OPEN_QUESTIONS[question]}."
    nodes = {node for each in others for node in blamed_nodes(each) - blamed_nodes(shown) if node}
    roots = [symptom for each in others for symptom in each.symptoms[:1] if symptom.role == "root"]
    finding = Finding(
        id=CLOCK_UNDECIDED,
        summary=sentence,
        nodes=tuple(sorted(nodes, key=natural_order)),
        evidence=tuple({quote.text: quote for root in roots for quote in root.evidence[:1]}.values()),
    )
    alternatives = {
        (each.cause, blamed_nodes(each)): Alternative(
            cause=each.cause, origin=each.origin, reason=f"with the times read another way: {each.summary}"
        )
        for each in others
        if each.cause != "unknown"
    }
    ask = Action(kind="collect_evidence", node=None, reason=sentence, confidence="low", command=None)
    return replace(
        shown,
        confidence="low",
        confidence_reasons=(*shown.confidence_reasons, "the verdict depends on how the logs' times are read"),
        alternatives=(*alternatives.values(), *shown.alternatives),
        actions=(ask, *(replace(action, confidence="low") for action in shown.actions)),
        findings=(finding, *(each for each in shown.findings if each.id != CLOCK_UNDECIDED)),
    )


def inferred_zone_findings(scanned: Scope, reading: TimeReading) -> list[Finding]:
    """One finding if any times are read in another zone than the default, and otherwise none."""
    by_offset: dict[int, list[str]] = {}
    default = offset_at(scanned.timezone, reading.near)
    before, after = (scope.workload.end or scope.workload.start for scope in (scanned, reading.scope))
    if before and after and before != after and not scanned.timezone_stated:
        by_offset[default + int((before - after).total_seconds())] = ["the scheduler's record"]
    for source, clock in reading.clocks.items():
        offset = offset_at(clock.zone, reading.near)
        if offset != default and not source.zone_stated and not all(stamp.has_zone for stamp in source.stamps):
            by_offset.setdefault(offset, []).append(source.name)
    parts = [f"{listed(names)} in {fixed_zone(offset)}" for offset, names in by_offset.items()]
    summary = f"Some timestamps have no zone, so it was inferred: {'; '.join(parts)}. --timezone overrides that."
    return [Finding(id="clock.zone_inferred", summary=printable(summary))] if parts else []
