"""Lists every event with each ruling on it, for `--explain`."""

from dataclasses import dataclass

from gpu_attribution.engine.conclude.symptoms import ROLES, deciding_rule, quote
from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Role
from gpu_attribution.engine.model.sections import Evidence
from gpu_attribution.engine.text.wording import printable


@dataclass(frozen=True, kw_only=True)
class OtherRuling:
    rule: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class ExplainedEvent:
    name: str
    role: Role
    cause: str | None
    node: str | None
    rank: int | None
    count: int
    rule: str
    reason: str
    other_rulings: tuple[OtherRuling, ...]
    evidence: Evidence


def explain(job: Timeline) -> list[ExplainedEvent]:
    explained = []
    for event in job.in_order(job.events):
        status = job.status(event)
        rule, reason = deciding_rule(job, event)
        others = [ruling for ruling in status.rulings if ruling is not status.decided_by]
        explained.append(
            ExplainedEvent(
                name=event.name,
                role=ROLES[status.standing],
                cause=event.cause,
                node=status.node,
                rank=event.rank,
                count=event.count,
                rule=rule,
                reason=printable(reason),
                other_rulings=tuple(OtherRuling(rule=each.rule, reason=printable(each.reason)) for each in others),
                evidence=quote(event.source, job.onset(event)),
            )
        )
    return explained
