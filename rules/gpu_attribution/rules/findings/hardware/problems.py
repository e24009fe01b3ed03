"""Gathers what is wrong on many nodes into one finding."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_attribution.engine import Diagnosis, Event, Evidence, Finding, Timeline
from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.model.artifacts import PrintoutLine
from gpu_attribution.engine.text.wording import duration, listed, natural_order, printable, shorten
from gpu_attribution.rules.correlation.common import OUT_OF_SCOPE
from gpu_attribution.rules.findings.hardware.tool_outputs import Reading, is_foreign

# A capture by a prolog, an epilog or a quick operator still shows the node as the job had it.
NEAR_THE_JOB = 900

_QUOTES, _QUOTES_OF_ONE, _SENTENCES = 6, 3, 3


@dataclass(frozen=True, kw_only=True)
class Flaw:
    sentence: str
    node: str | None
    evidence: tuple[Evidence, ...]
    # Stands for the node where that is not known.
    place: str = ""
    when: str = ""
    foreign: bool = False


def flaw(job: Timeline, reading: Reading[Any], sentence: str, lines: Iterable[PrintoutLine]) -> Flaw:
    printout = reading.printout
    return Flaw(
        sentence=sentence,
        node=reading.node,
        evidence=tuple(map(reading.quote, list(lines)[:_QUOTES_OF_ONE])),
        place=printout.log.name + ("" if printout.task is None else f", task {printout.task}"),
        when=away_from_job(job, reading.time),
        foreign=is_foreign(job, reading),
    )


def away_from_job(job: Timeline, time: float | None) -> str:
    """Empty, unless the time is known to be well outside the job's."""
    opens, closes = job.scope.window
    if time is not None and time < opens - NEAR_THE_JOB:
        return f"{duration(opens - time)} before the job started"
    if time is not None and time > closes + NEAR_THE_JOB:
        return f"{duration(time - closes)} after the job ended"
    return ""


def gathered(name: str, flaws: Iterable[Flaw], *, fix: str, confirm: str) -> Iterator[Finding]:
    """One finding for the job's nodes, and one that is out of scope for any others."""
    ordered = sorted(flaws, key=lambda each: (bool(each.when), not each.node, natural_order(each.node or each.place)))
    for foreign in (False, True):
        if members := [each for each in ordered if each.foreign == foreign]:
            yield Finding(
                id=OUT_OF_SCOPE if foreign else name,
                summary=printable(_summary(members) + (" The job did not run there." if foreign else "")),
                nodes=tuple(dict.fromkeys(each.node for each in members if each.node)),
                evidence=tuple(dict.fromkeys(line for each in members[:_QUOTES] for line in each.evidence))[:_QUOTES],
                fix=fix,
                confirm=confirm,
            )


def _summary(flaws: Sequence[Flaw]) -> str:
    alike: dict[tuple[str, bool], list[Flaw]] = {}
    for each in flaws:
        alike.setdefault((each.sentence, bool(each.node)), []).append(each)
    groups, sentences = list(alike.values()), []
    for first, *others in groups[:_SENTENCES]:
        places = listed(list(dict.fromkeys(each.node or each.place for each in (first, *others))))
        when = f" (captured {first.when})" if first.when else ""
        sentences.append(
            f"{'On' if first.node else 'In'} {shorten(places, 200)}, {shorten(first.sentence, 400)}{when}."
        )
    if rest := [each.node or each.place for group in groups[_SENTENCES:] for each in group]:
        sentences.append(f"There is more of the kind on {shorten(listed(list(dict.fromkeys(rest))), 200)}.")
    return " ".join(sentences)


def findings_without(diagnosis: Diagnosis, events: Iterable[Event]) -> tuple[Finding, ...]:
    """The general rules note a fault that did not end the job. Where a check says more of it, their note goes."""
    told = {quote(event.source, event.first) for event in events}
    return tuple(
        each
        for each in diagnosis.findings
        if not (each.id.startswith("fault.") and each.evidence and told >= {*each.evidence})
    )


def name_gpus(names: Sequence[str]) -> str:
    return f"GPU{'s' if len(names) > 1 else ''} {listed(names, 4)}"
