"""The rulings that rules return. A rule never edits an event: it says what role the event has, and why."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from gpu_attribution.engine.model.definitions import Signature, Weight
from gpu_attribution.engine.model.events import Event

Standing = Literal["candidate", "downstream", "unrelated"]
# What a doubt is about: when the fault happened, where, whether it ended the job, or what was not read.
DoubtKind = Literal["time", "place", "cause", "coverage"]


@dataclass(slots=True)
class Ruling:
    """One rule's decision about one event. Build it with the functions below.

    A field that is None leaves that part of the event's status as it was.
    """

    event: Event
    reason: str
    standing: Standing | None = None
    weight: Weight | None = None
    doubt: DoubtKind | None = None
    alternative: bool = False
    finding: str | None = None
    lead: str | None = None
    collect: bool = False
    follows: Event | None = None
    node: str | None = None
    ranks: tuple[int, ...] | None = None
    blames_node: bool | None = None
    drain: bool | None = None
    # The name of the rule that returned it. The engine fills it in.
    rule: str = ""


def unrelated(event: Event, reason: str, *, finding: str | None = None, alternative: bool = False) -> Ruling:
    """The event did not end the job. It may still be a `finding`, or an `alternative` to the verdict."""
    return Ruling(event, reason, "unrelated", finding=finding, alternative=alternative)


def downstream(event: Event, reason: str, *, of: Event | None = None, alternative: bool = False) -> Ruling:
    """The event is a consequence of the failure."""
    return Ruling(event, reason, "downstream", follows=of, alternative=alternative)


def upheld(
    event: Event,
    reason: str,
    *,
    weight: Weight | None = None,
    node: str | None = None,
    ranks: Iterable[int] | None = None,
    blames_node: bool | None = None,
    drain: bool | None = None,
) -> Ruling:
    """The event is a candidate for the root cause; the keyword arguments override what its line says."""
    named = None if ranks is None else tuple(sorted(ranks))
    return Ruling(event, reason, "candidate", weight, node=node, ranks=named, blames_node=blames_node, drain=drain)


def doubtful(event: Event, reason: str, *, kind: DoubtKind = "cause", weight: Weight | None = None) -> Ruling:
    """The event still counts, but a verdict that rests on it loses one level of confidence for each kind of doubt."""
    return Ruling(event, reason, weight=weight, doubt=kind)


def located(event: Event, reason: str, *, node: str | None = None, ranks: Iterable[int] | None = None) -> Ruling:
    """Say where the event happened, if its line does not. Its role stays as it is."""
    return Ruling(event, reason, node=node, ranks=None if ranks is None else tuple(sorted(ranks)))


def noted(event: Event, sentence: str, *, finding: str, lead: str | None = None, collect: bool = False) -> Ruling:
    """Add a finding, whatever the event's role. `lead` names a node to look at, without blaming it.

    With `collect`, the sentence says what evidence to collect, and becomes an action too.
    """
    return Ruling(event, sentence, finding=finding, lead=lead, collect=collect)


def derived(
    basis: Event,
    reason: str,
    *,
    name: str,
    cause: str,
    summary: str,
    weight: Weight = "firm",
    node: str | None = None,
    ranks: Iterable[int] = (),
    tags: tuple[str, ...] = (),
    lag: float = 0,
    fields: Mapping[str, str] | None = None,
    blames_node: bool | None = None,
    drain: bool | None = None,
) -> Ruling:
    """Add a candidate that no single line states. It takes the time and the evidence of `basis`."""
    signature = Signature(
        id=name,
        pattern="",
        role="cause",
        cause=cause,
        summary=summary.replace("{", "{{").replace("}", "}}"),
        weight=weight,
        log=basis.signature.log,
        tags=tags,
        lag=lag,
        blames_node=blames_node,
        drain=drain,
    )
    event = replace(basis, signature=signature, fields=fields or {}, node=node, node_assumed=False, count=1)
    event.rank = event.task = event.pid = event.device = None
    return upheld(event, reason, ranks=ranks or None)
