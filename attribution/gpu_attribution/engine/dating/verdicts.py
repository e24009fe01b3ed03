"""Says how times were read, and what to do where the plausible readings give different verdicts."""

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

_WHAT_DECIDES: dict[Question, str] = {
    "zone": "the zone of the times that state none, on which the evidence conflicts: "
    "set --timezone, or `timezone` in job.toml",
    "year": "the year of a system log that writes none: "
    "save it with years (journalctl -o short-iso), or without its older lines",
    "hour": "which pass of the hour that repeats when summer time ends is meant: save the logs with offsets "
    "(journalctl -o short-iso), and give `start` and `end` in job.toml with theirs",
}


def blamed_nodes(diagnosis: Diagnosis) -> frozenset[str | None]:
    drained = (action.node for action in diagnosis.actions if action.kind == "drain_node")
    return frozenset((*diagnosis.responsible_nodes, *drained))


@rule(Phase.SCOPE)
def depends_on_a_clock(job: Timeline) -> Iterator[Ruling]:
    """Where each plausible reading of the times blames another node, no system log's fault counts."""
    for event in job.candidates:
        if event.source.log_class != "job" and "record" not in event.tags and job.status(event).blames_node:
            yield unrelated(event, "whether it falls in the job's time depends on how the logs' times are read")


def report_disagreement(shown: Diagnosis, readings: Sequence[TimeReading], diagnoses: Sequence[Diagnosis]) -> Diagnosis:
    """`shown` blames no node that any of the `diagnoses`, one for each reading, spares."""
    others = [each for each in diagnoses if (each.cause, blamed_nodes(each)) != (shown.cause, blamed_nodes(shown))]
    if not others:
        return shown
    verdicts = [(each.cause, blamed_nodes(each)) for each in diagnoses]
    rival = next(reading for reading, verdict in zip(readings, verdicts, strict=True) if verdict != verdicts[0])
    decides = next(
        text for question, text in _WHAT_DECIDES.items() if rival.answers[question] != readings[0].answers[question]
    )
    sentence = f"The verdict depends on {decides}."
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
    """A finding, if any times are read in another zone than the default."""
    by_offset: dict[int, list[str]] = {}
    default = offset_at(scanned.timezone, reading.near)
    was, now = (
        scanned.workload.end or scanned.workload.start,
        reading.scope.workload.end or reading.scope.workload.start,
    )
    if was and now and was != now and not scanned.timezone_stated:
        by_offset[default + int((was - now).total_seconds())] = ["the scheduler's record"]
    for source, clock in reading.clocks.items():
        offset = offset_at(clock.zone, reading.near)
        if offset != default and not source.zone_stated and not all(stamp.has_zone for stamp in source.stamps):
            by_offset.setdefault(offset, []).append(source.name)
    parts = [f"{listed(names)} in {fixed_zone(offset)}" for offset, names in by_offset.items()]
    summary = f"The evidence shows the zone of times that state none: {'; '.join(parts)}. --timezone overrides that."
    return [Finding(id="clock.zone_inferred", summary=printable(summary))] if parts else []
