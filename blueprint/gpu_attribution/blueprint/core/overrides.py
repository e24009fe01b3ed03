"""Lays an operator's verdict over a diagnosis. What was observed stays; what was concluded gives way."""

from dataclasses import replace

from gpu_attribution.blueprint.core.corrections import Correction, Verdict
from gpu_attribution.engine import Diagnosis, Symptom
from gpu_attribution.engine.model.diagnosis import Alternative, Origin
from gpu_attribution.engine.text.wording import shorten


def governed(diagnosis: Diagnosis, correction: Correction | None) -> Diagnosis:
    """The very same object, unless an operator says otherwise than it does."""
    said = Verdict.of(diagnosis)
    if correction is None or (ruling := correction.ruling) is None or ruling.is_borne_out_by(said):
        return diagnosis
    own, racks = ruling.verdict, diagnosis.racks
    if racks and (family_of(said.cause), said.nodes, said.drains) != (family_of(own.cause), own.nodes, own.drains):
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


def family_of(cause: str) -> str:
    return cause.partition(".")[0]


def _origin(origin: Origin | None, said: Verdict, own: Verdict) -> Origin | None:
    node, rank = own.nodes[0] if len(own.nodes) == 1 else None, own.ranks[0] if len(own.ranks) == 1 else None
    if origin and family_of(said.cause) == family_of(own.cause):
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
    is_the_programs = family_of(said.cause) == "app" and not symptom.name.startswith("xid-")
    if on_the_blamed and is_the_programs:
        reason = f"the engine's root cause; {author} put it down to the node"
        return replace(symptom, role="downstream", rule="operator", reason=reason)
    if on_the_blamed or (family_of(said.cause) == family_of(own.cause) and cleared.isdisjoint(symptom.nodes)):
        return symptom
    return replace(symptom, role="unrelated", rule="operator", reason=f"the engine's root cause, overruled by {author}")
