"""Turns the candidates that still stand into a diagnosis."""

from collections.abc import Sequence
from dataclasses import replace

from gpu_attribution.engine.conclude import symptoms
from gpu_attribution.engine.conclude.confidence import rate_confidence
from gpu_attribution.engine.conclude.coverage import build_coverage
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.extract.reports import MENTION
from gpu_attribution.engine.model.definitions import WEIGHT_ORDER, Cause
from gpu_attribution.engine.model.diagnosis import (
    Action,
    Alternative,
    Confidence,
    Diagnosis,
    Finding,
    Origin,
    TerminalState,
    Workload,
)
from gpu_attribution.engine.model.events import Event, Occurrence, Source
from gpu_attribution.engine.model.sections import Gpu
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.engine.text.masking import mask
from gpu_attribution.engine.text.wording import listed, name_ranks, natural_order, printable, shorten, to_ranges

_MOST_ALTERNATIVES = 8
_OUTCOMES: dict[TerminalState, str] = {
    "pass": "succeeded",
    "fail": "failed",
    "cancelled": "was cancelled",
    "timeout": "timed out",
    "preempted": "was preempted",
    "running": "is running",
    "unknown": "",
}


def conclude(
    job: Timeline,
    ruleset: Ruleset,
    fired: Sequence[str],
    unknown_lines: Sequence[tuple[Source, Occurrence]],
    findings: Sequence[Finding],
) -> Diagnosis:
    roots = sorted(job.in_order(job.candidates), key=lambda event: _how_telling(job, event))
    cause = job.causes[_cause_of(job, roots)]
    ambiguous = cause.id == "ambiguous"
    coverage = build_coverage(job)
    confidence, reasons = rate_confidence(job, cause.id, roots, coverage, ruleset.platforms)
    blamed = {job.status(root).node if job.status(root).blames_node else None for root in roots}
    nodes = () if ambiguous and len(blamed) > 1 else tuple(sorted(filter(None, blamed), key=natural_order))
    ranks = () if ambiguous or cause.id == "none" else _ranks(job, roots)
    origin = _origin(job, roots[0]) if roots and not ambiguous and cause.id != "none" else None
    if origin and origin.rank not in ranks:
        origin = replace(origin, rank=ranks[0] if len(ranks) == 1 else None)
    workload, state = _describe(job, ruleset.platforms.scheduler_tags), _terminal_state(job, cause)
    actions = _actions(job, ruleset, cause, roots, confidence, workload)
    shown = symptoms.summarise(job, roots)
    if cause.id == "unknown":
        shown += symptoms.unrecognised(job, unknown_lines)
    title = headline(workload, state, cause, nodes, ranks)
    detail = "; or ".join(dict.fromkeys(_located(job, root) for root in roots[:3])) if ambiguous else ""
    detail = detail or (shorten(roots[0].summary, 200) if roots and cause.id != "none" else "")
    affected = {node for symptom in shown if symptom.role != "unrelated" for node in symptom.nodes}
    drains = any(action.kind == "drain_node" for action in actions)
    return Diagnosis(
        ruleset=ruleset.digest,
        workload=workload,
        terminal_state=state,
        sub_domain=cause.sub_domain,
        cause=cause.id,
        summary=printable(f"{title} ({detail})." if detail else f"{title}."),
        confidence=confidence,
        confidence_reasons=tuple(map(printable, reasons)),
        responsible_nodes=nodes,
        responsible_ranks=ranks,
        origin=origin,
        affected_nodes=() if cause.id == "none" else tuple(sorted(affected, key=natural_order)),
        symptoms=tuple(shown),
        alternatives=_alternatives(job, roots if ambiguous else [], cause.id),
        restart="other_nodes" if drains and cause.restart == "unknown" else cause.restart,
        actions=actions,
        findings=(*findings, *symptoms.findings(job)),
        coverage=coverage,
        rules_fired=tuple(fired),
    )


def headline(workload: Workload, state: TerminalState, cause: Cause, nodes: Sequence[str], ranks: Sequence[int]) -> str:
    subject = f"Job {workload.id}" if workload.id else "The job"
    if cause.id == "none" and (workload.state or "").upper() == "PENDING":
        return f"{subject} has not started"
    if cause.id == "none":
        return f"{subject} {_OUTCOMES[state]}" + (", and shows no failure" if state == "running" else "")
    place = f" on {listed(nodes)}" if nodes else f" on {name_ranks(to_ranges(ranks))}" if ranks else ""
    if cause.id == "unknown" and place:
        place = f"; it began{place}"
    if state == "unknown":
        return (f"{subject}: {cause.title}" if workload.id else cause.title[0].upper() + cause.title[1:]) + place
    return f"{subject} {_OUTCOMES[state]}: {cause.title}{place}"


def _how_telling(job: Timeline, root: Event) -> tuple[int, bool, bool]:
    """The root to quote first: the firmest, a log's line before a scheduler's record, one that says where."""
    status = job.status(root)
    return WEIGHT_ORDER[status.weight], root.source.format == "scheduler", root.from_job and not status.ranks


def _cause_of(job: Timeline, roots: Sequence[Event]) -> str:
    causes = {root.cause for root in roots if root.cause}
    if not causes:
        return "none" if job.scope.terminal_state in ("pass", "running") and not job.tagged("exit") else "unknown"
    return causes.pop() if len(causes) == 1 else "ambiguous"


def _terminal_state(job: Timeline, cause: Cause) -> TerminalState:
    stated = job.scope.terminal_state
    if stated == "pass" and cause.id != "none":
        return "fail"
    if stated != "unknown":
        return stated
    # A node's log shows a fault, but not what became of a job.
    seen_by_job = any(event.source.log_class != "node" for event in job.related)
    return cause.terminal_state if seen_by_job else "unknown"


def _ranks(job: Timeline, roots: Sequence[Event]) -> tuple[int, ...]:
    named = [root for root in roots if job.status(root).ranks]
    ranks = {rank for root in named if job.weight(root) == job.weight(named[0]) for rank in job.status(root).ranks}
    world = job.placement.world_size
    return () if world and len(ranks) >= world > 1 else tuple(sorted(ranks))


def _origin(job: Timeline, event: Event) -> Origin:
    status, fields = job.status(event), event.fields
    gpu = None
    if (event.device or "gpu_uuid" in fields) and "gpu" in event.tags:
        same_gpu = (fact for fact in job.facts if (fact.node, fact.device) == (event.node, event.device))
        known = _merged([*(same_gpu if event.device else ()), event])
        gpu = Gpu(pci_address=event.device, uuid=known.get("gpu_uuid"), serial=known.get("gpu_serial"))
    link = event.number("link")
    return Origin(
        node=status.node,
        rank=status.ranks[0] if status.ranks else None,
        gpu=gpu,
        link=link if link is not None and link >= 0 else None,
        port=fields.get("port"),
        switch=fields.get("switch"),
        time=to_datetime(symptoms.time_of_root(job, event)),
    )


def _describe(job: Timeline, scheduler_tags: frozenset[str]) -> Workload:
    """The workload, with what only the logs say about it."""
    workload, stated = job.workload, _merged(job.facts)
    own = [event for event in job.related if event.from_job]
    ids = {event.fields["job"] for event in own if "job" in event.fields}
    return replace(
        workload,
        id=workload.id or (ids.pop() if len(ids) == 1 else None),
        name=workload.name and mask(workload.name),
        gpu_count=workload.gpu_count or job.placement.stated_world_size,
        gpu_model=workload.gpu_model or stated.get("gpu_model"),
        driver_version=workload.driver_version or stated.get("driver_version"),
        nccl_version=workload.nccl_version or stated.get("nccl_version"),
        scheduler=workload.scheduler or next((tag for e in own for tag in e.tags if tag in scheduler_tags), None),
    )


def _merged(facts: Sequence[Event]) -> dict[str, str]:
    return {name: printable(value) for fact in facts for name, value in fact.fields.items()}


def _located(job: Timeline, event: Event) -> str:
    node = job.status(event).node
    return shorten(event.summary, 100) + (f" on {node}" if node else "")


def _kept_as_alternatives(job: Timeline) -> list[Event]:
    return [event for event in job.remarked if (ruling := job.status(event).decided_by) and ruling.alternative]


def _alternatives(job: Timeline, tied: Sequence[Event], verdict: str) -> tuple[Alternative, ...]:
    chosen: dict[tuple[str | None, str | None], Alternative] = {}
    for event in (*tied, *job.in_order(_kept_as_alternatives(job))):
        place = event.node if job.is_node_fault(event) else None
        if len(chosen) >= max(_MOST_ALTERNATIVES, len(tied)):
            break
        if event.cause and (event.cause != verdict or place) and (event.cause, place) not in chosen:
            reason = printable(f"{shorten(event.summary, 200)}: {symptoms.decision(job, event)[1]}")
            chosen[event.cause, place] = Alternative(cause=event.cause, origin=_origin(job, event), reason=reason)
    return tuple(chosen.values())


def _actions(
    job: Timeline, ruleset: Ruleset, cause: Cause, roots: Sequence[Event], confidence: Confidence, workload: Workload
) -> tuple[Action, ...]:
    def advise(kind: str, node: str | None, reason: str, label: str = "") -> Action:
        return ruleset.advisor(kind, node, printable(reason), label, confidence, workload)

    drains: dict[str | None, Action] = {}
    for root in roots:
        status = job.status(root)
        if status.drain and status.node not in drains:
            label = root.fields.get("label") or job.causes[root.cause or cause.id].title
            drains[status.node] = advise("drain_node", status.node, root.summary, label)
    if len(drains) > 1:
        drains.pop(None, None)
    actions = [drains[node] for node in sorted(drains, key=lambda node: natural_order(node or ""))]
    if cause.id != "none":
        actions.append(advise(cause.action, None, cause.advice))
    if not drains and (not roots or cause.sub_domain != "application" or confidence != "high"):
        asked = {*job.related, *job.ever_tagged(MENTION), *_kept_as_alternatives(job)}
        rulings = [ruling for event in job.remarked if event in asked for ruling in job.status(event).rulings]
        leads = {ruling.lead: ruling.reason for ruling in rulings if ruling.lead}
        actions += [advise("collect_evidence", node, reason) for node, reason in sorted(leads.items())]
        actions += [advise("collect_evidence", None, ruling.reason) for ruling in rulings if ruling.collect][:1]
    return tuple(actions)
