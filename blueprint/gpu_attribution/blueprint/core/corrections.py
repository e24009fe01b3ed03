"""An operator's word on an attempt's verdict."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from gpu_attribution.engine import Diagnosis, Symptom
from gpu_attribution.engine.model.diagnosis import (
    Action,
    Alternative,
    Confidence,
    Origin,
    Restart,
    SubDomain,
    TerminalState,
)
from gpu_attribution.engine.text.wording import listed, name_ranks, natural_order, printable, shorten, to_ranges

CorrectionKind = Literal["confirmed", "corrected", "withdrawn"]
# Nodes that are too many to drain are escalated, and are no less at fault for that.
DRAINS = ("drain_node", "escalate")


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What two diagnoses must share to say the same."""

    cause: str
    nodes: tuple[str, ...]
    ranks: tuple[int, ...]
    # The nodes to drain. An ambiguous verdict has some, though it names none as responsible.
    drains: tuple[str, ...]

    @classmethod
    def of(cls, diagnosis: Diagnosis) -> Self:
        drains = {action.node for action in diagnosis.actions if action.kind in DRAINS and action.node}
        return cls(
            cause=diagnosis.cause,
            nodes=diagnosis.responsible_nodes,
            ranks=diagnosis.responsible_ranks,
            drains=tuple(sorted(drains, key=natural_order)),
        )

    def __str__(self) -> str:
        text = f"{self.cause} on {listed(self.nodes)}" if self.nodes else self.cause
        text += f", {name_ranks(to_ranges(self.ranks))}" if self.ranks else ""
        if self.drains == self.nodes:
            return text
        return f"{text}, drain {listed(self.drains)}" if self.drains else f"{text}, no drain"


@dataclass(frozen=True, kw_only=True)
class OperatorVerdict:
    """A verdict with all that follows from it, as of the day it was given: reading it needs no ruleset."""

    verdict: Verdict
    # Whether the operator spoke of ranks at all.
    ranks_stated: bool
    terminal_state: TerminalState
    sub_domain: SubDomain
    headline: str
    restart: Restart
    actions: tuple[Action, ...]

    def is_borne_out_by(self, verdict: Verdict) -> bool:
        own = self.verdict
        same_ranks = verdict.ranks == own.ranks or not self.ranks_stated
        # Who is to be drained follows from the cause and the nodes, unless it is one whom they do not name.
        same_drains = {*verdict.drains, *verdict.nodes} == {*own.drains, *own.nodes}
        return (verdict.cause, verdict.nodes) == (own.cause, own.nodes) and same_ranks and same_drains


@dataclass(frozen=True, kw_only=True)
class Correction:
    """One entry of the record: a confirmation, a correction, or the withdrawal of either."""

    id: str
    kind: CorrectionKind
    created_at: datetime
    author: str
    reason: str | None
    ticket: str | None
    cluster: str | None
    job_id: str | None
    attempt: int | None
    # The diagnosis that the author had before them, which may since have been pruned, and what the engine said in it.
    diagnosis_id: str
    engine_said: Verdict
    # None in a withdrawal, which names the entry that it takes back instead.
    ruling: OperatorVerdict | None
    withdraws: str | None

    @property
    def signed(self) -> str:
        """Such as "corrected by ana, OPS-7: the cable was loose"."""
        who = ", ".join(filter(None, (self.author, self.ticket)))
        return f"{self.kind} by {who}" + (f": {self.reason}" if self.reason else "")


@dataclass(frozen=True, kw_only=True)
class Entry(Correction):
    """With what has become of it."""

    status: Literal["governs", "superseded", "withdrawn", "withdrawal"]


@dataclass(frozen=True, kw_only=True)
class EngineVerdict:
    """What the stored diagnosis itself says. It has no actions, so that no script can take them for advice."""

    overruled: bool
    cause: str
    sub_domain: SubDomain
    confidence: Confidence
    summary: str
    responsible_nodes: tuple[str, ...]
    responsible_ranks: tuple[int, ...]

    @classmethod
    def of(cls, diagnosis: Diagnosis, *, overruled: bool) -> Self:
        names = ("cause", "sub_domain", "confidence", "summary", "responsible_nodes", "responsible_ranks")
        return cls(overruled=overruled, **{name: getattr(diagnosis, name) for name in names})


def apply_correction(diagnosis: Diagnosis, correction: Correction | None) -> Diagnosis:
    """The very same object, unless an operator says otherwise than it does."""
    said = Verdict.of(diagnosis)
    if correction is None or (ruling := correction.ruling) is None or ruling.is_borne_out_by(said):
        return diagnosis
    own, racks = ruling.verdict, diagnosis.racks
    if racks and (cause_family(said.cause), said.nodes, said.drains) != (
        cause_family(own.cause),
        own.nodes,
        own.drains,
    ):
        racks = replace(racks, blast_radius=(), replacements=())
    return replace(
        diagnosis,
        terminal_state=ruling.terminal_state,
        sub_domain=ruling.sub_domain,
        cause=own.cause,
        summary=f"{ruling.headline} ({shorten(correction.signed, 300)}).",
        confidence="low" if own.cause in ("unknown", "ambiguous") else "high",
        confidence_reasons=(),
        responsible_nodes=own.nodes,
        responsible_ranks=own.ranks,
        origin=_origin(diagnosis.origin, said, own),
        affected_nodes=() if own.cause == "none" else diagnosis.affected_nodes,
        symptoms=tuple(_recast(each, said, own, correction.author) for each in diagnosis.symptoms),
        alternatives=(Alternative(cause=said.cause, origin=None, reason=f"overruled; the engine said {said}"),),
        restart=ruling.restart,
        actions=ruling.actions,
        racks=racks,
    )


def cause_family(cause: str) -> str:
    return cause.partition(".")[0]


def _origin(origin: Origin | None, said: Verdict, own: Verdict) -> Origin | None:
    node, rank = own.nodes[0] if len(own.nodes) == 1 else None, own.ranks[0] if len(own.ranks) == 1 else None
    if origin and cause_family(said.cause) == cause_family(own.cause):
        same_place = origin.node in own.nodes if said.nodes or own.nodes else said.ranks == own.ranks
        if same_place:
            return replace(origin, rank=origin.rank if origin.rank in own.ranks else rank)
    return Origin(node=node, rank=rank) if node or rank is not None else None


def _recast(symptom: Symptom, said: Verdict, own: Verdict, author: str) -> Symptom:
    """A root that stayed one would still count against its node among the suspects."""
    if symptom.role != "root":
        return symptom
    cleared = {*said.nodes, *said.drains}.difference(own.nodes, own.drains)
    on_the_blamed = bool(symptom.nodes) and set(symptom.nodes) <= {*own.nodes, *own.drains}
    is_the_programs = cause_family(said.cause) == "app" and not symptom.name.startswith("xid-")
    if on_the_blamed and is_the_programs:
        reason = f"the engine's root cause; {author} put it down to the node"
        return replace(symptom, role="downstream", rule="operator", reason=reason)
    if on_the_blamed or (cause_family(said.cause) == cause_family(own.cause) and cleared.isdisjoint(symptom.nodes)):
        return symptom
    return replace(symptom, role="unrelated", rule="operator", reason=f"the engine's root cause, overruled by {author}")


_ONE_LINE = AfterValidator(lambda text: printable(" ".join(text.split())))
Author = Annotated[str, Field(min_length=1, max_length=200), _ONE_LINE]
Reason = Annotated[str, Field(min_length=1, max_length=2000), _ONE_LINE]


class Signed(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True)

    author: Annotated[Author | None, Field(description="Needed unless the caller is known by name.")] = None
    reason: Reason | None = None
    ticket: Annotated[Author | None, Field(examples=["OPS-1234"])] = None

    def by(self, name: str | None) -> Self:
        """A caller who is known by name cannot sign as another."""
        return self.model_copy(update={"author": printable(name)}) if name else self
