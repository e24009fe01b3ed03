"""Holds a diagnosis that read supplied files against the one that read only the service's own evidence.

Anyone can write an Xid into a file. So supplied files may explain a failure or clear a node, but never accuse one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

from gpu_attribution.blueprint.evidence.supplies import SUPPLIED, is_supplied
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.model.diagnosis import Alternative, Finding, Origin, Symptom
from gpu_attribution.engine.model.sections.evidence import Gpu
from gpu_attribution.engine.text.wording import listed

UNCONFIRMED = "supplied.unconfirmed"
CHANGED_VERDICT = "supplied.changed_verdict"

_MOST_QUOTED = 6


def limit_trust(joined: Diagnosis, own: Diagnosis, causes: Mapping[str, Cause]) -> Diagnosis:
    if _accuses(joined, causes) and not _is_confirmed(joined, own):
        return _unconfirmed(joined, own, causes)
    kept = replace(
        joined,
        # History and the fleet's figures are made from these.
        device_events=own.device_events,
        workload=replace(own.workload, nccl_version=joined.workload.nccl_version),
        affected_nodes=tuple(node for node in joined.affected_nodes if node in own.workload.nodes),
        coverage=tuple(
            next((each for each in own.coverage if each.collector == "kernel_logs"), entry)
            if entry.collector == "kernel_logs"
            else entry
            for entry in joined.coverage
        ),
    )
    if _blamed(joined):
        kept = replace(kept, origin=joined.origin and replace(joined.origin, gpu=_known_gpu(joined, own)))
    if causes[joined.cause].may_be_shared and not joined.responsible_nodes:
        known = {node for each in own.symptoms if each.role == "root" for node in each.nodes}
        kept = replace(kept, symptoms=tuple(_only_on(known, each) for each in kept.symptoms))
    if own.cause != "unknown" and (joined.cause, _blamed(joined)) != (own.cause, _blamed(own)):
        summary = f"Without the files that were supplied, the verdict is: {_verdict(own, causes)}."
        trace = Finding(id=CHANGED_VERDICT, summary=summary, nodes=tuple(sorted(filter(None, _blamed(own)))))
        kept = replace(kept, findings=(trace, *kept.findings))
    return kept


def _blamed(diagnosis: Diagnosis) -> set[str | None]:
    advised = (each.node for each in diagnosis.actions if each.kind in ("drain_node", "escalate"))
    return {*diagnosis.responsible_nodes, *advised}


def _accuses(diagnosis: Diagnosis, causes: Mapping[str, Cause]) -> bool:
    switch = diagnosis.origin and diagnosis.origin.switch
    return bool(_blamed(diagnosis) or switch or causes[diagnosis.cause].blames_node)


def _is_confirmed(joined: Diagnosis, own: Diagnosis) -> bool:
    """The same fault of the same device; or one of those that the service's evidence could not choose between."""
    if not _blamed(joined) <= _blamed(own):
        return False
    if joined.cause == own.cause == "ambiguous":
        return True
    return _fault(joined) in map(_fault, _candidates(own))


def _candidates(diagnosis: Diagnosis) -> Sequence[Diagnosis | Alternative]:
    return diagnosis.alternatives if diagnosis.cause == "ambiguous" else [diagnosis]


def _fault(verdict: Diagnosis | Alternative) -> tuple[object, ...]:
    origin = verdict.origin or Origin()
    return verdict.cause, origin.node, origin.switch, origin.gpu and origin.gpu.pci_address, origin.port


def _unconfirmed(joined: Diagnosis, own: Diagnosis, causes: Mapping[str, Cause]) -> Diagnosis:
    roots = (quote for each in joined.symptoms if each.role == "root" for quote in each.evidence)
    finding = Finding(
        id=UNCONFIRMED,
        summary=f"The files that were supplied point to {_verdict(joined, causes)}. The service's own evidence does "
        "not show that, so it is not the verdict.",
        evidence=tuple(quote for quote in roots if is_supplied(quote.source))[:_MOST_QUOTED],
        confirm="An operator can look at the node, and correct the verdict.",
    )
    read = [each for each in joined.coverage if each.collector == SUPPLIED]
    return replace(own, findings=(finding, *own.findings), coverage=(*own.coverage, *read))


def _known_gpu(joined: Diagnosis, own: Diagnosis) -> Gpu | None:
    """History follows a GPU by its UUID, so that must not come from a supplied file."""
    origins = (each.origin for each in _candidates(own) if _fault(each) == _fault(joined))
    return next((origin.gpu for origin in origins if origin), None)


def _only_on(nodes: set[str], symptom: Symptom) -> Symptom:
    """History holds it against a node when unexplained failures keep beginning there."""
    if symptom.role != "root":
        return symptom
    times = {node: time for node, time in zip_longest(symptom.nodes, symptom.node_times) if node in nodes}
    return replace(symptom, nodes=tuple(times), node_times=tuple(times.values()))


def _verdict(diagnosis: Diagnosis, causes: Mapping[str, Cause]) -> str:
    nodes = sorted(filter(None, _blamed(diagnosis)))
    return causes[diagnosis.cause].title + (f" on {listed(nodes)}" if nodes else "")
