"""The depth phase: a fault explains the errors that it can physically produce, where and when it happened."""

from collections import defaultdict
from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, downstream, rule
from gpu_attribution.engine.text.wording import listed, natural_order
from gpu_attribution.rules.correlation.common import NOT_THE_CAUSE, dismiss, is_uncaught
from gpu_attribution.rules.correlation.failure_window import failure_window
from gpu_attribution.rules.correlation.ranking import (
    can_produce,
    is_deeper_fault,
    is_self_explanatory,
    loses_to_awaited_node,
)

# The earliest faults of one cause in one place explain whatever later ones would, so only this many are tried.
_MAX_FAULTS_TRIED = 32
_FaultsByPlace = dict[tuple[str | None, tuple[object, ...]], list[Event]]


@rule(Phase.DEPTH)
def fault_beneath_the_awaited(job: Timeline) -> Iterator[Ruling]:
    """If the evidence shows which node the others waited for, a fault on that node outranks a fault elsewhere.

    A fault elsewhere that jobs often survive is not the cause.
    """
    nodes = {event.node for event in job.tagged("awaited")}
    if not nodes or None in nodes:
        return
    faults = [event for event in job.candidates if job.is_node_fault(event) and event.node]
    has_firm_fault = any(event.node in nodes and job.weight(event) == "firm" for event in faults)
    reason = f"the others were waiting for {listed(sorted(filter(None, nodes), key=natural_order))}"
    for event in faults:
        if event.node in nodes:
            continue
        if loses_to_awaited_node(job, event, has_firm_fault=has_firm_fault):
            yield dismiss(job, event, f"{reason}, and not for {event.node}", NOT_THE_CAUSE, alternative=True)
        elif not has_firm_fault:
            yield doubtful(event, f"{reason}, which shows no fault")


@rule(Phase.DEPTH)
def nothing_followed_from_it(job: Timeline) -> Iterator[Ruling]:
    """A cause must account for the ending. If the job's first failure is an exception that says what went wrong, a
    fault in a system log that can produce none of the job's errors is only a finding."""
    faults = [event for event in job.candidates if event.source.log_class == "node"][:_MAX_FAULTS_TRIED]
    has_exception = faults and any(event.traceback or is_uncaught(event) for event in job.related if event.cause)
    signs = job.in_order(failure_window(job).signs) if has_exception else []
    if not signs or not is_self_explanatory(job, signs[0]):
        return
    errors = list({(each.name, each.node): each for each in reversed(signs)}.values())
    followed = {ruling.follows for sign in errors if (ruling := job.status(sign).decided_by)}
    accounted = [
        each for each in faults if each in followed or any(_accounts_for(job, each, error) for error in errors)
    ]
    for fault in faults:
        # No job outlives the loss of its GPU or its node.
        is_fatal = job.has_kind(fault, "gpu_lost") or job.has_kind(fault, "node_lost")
        if not is_fatal and not any(each is fault or job.explains(fault, each) for each in accounted):
            reason = f"it cannot produce the error that ended the job: {signs[0].summary}"
            yield dismiss(job, fault, reason, NOT_THE_CAUSE, alternative=True)


def _accounts_for(job: Timeline, fault: Event, error: Event) -> bool:
    return fault.cause == error.cause or can_produce(job, fault, error)


@rule(Phase.DEPTH)
def explained_by_a_deeper_fault(job: Timeline) -> Iterator[Ruling]:
    """A memory fault explains that GPU's CUDA error, and a lost node explains its peers' retries.

    causes.toml says what each cause explains, and how far it reaches.
    """
    candidates = job.in_order(job.candidates)
    causes = sorted({event.cause for event in candidates if event.cause})
    # Candidates are indexed by cause and place, so that thousands of ranks are not compared in pairs.
    by_place: _FaultsByPlace = defaultdict(list)
    for event in candidates:
        for place in ((), ("node", event.node), ("rank", event.rank)):
            by_place[event.cause, place].append(event)
    explained_by: dict[Event, Event] = {}
    for effect in candidates:
        for fault in _faults_near(job, effect, causes, by_place):
            if is_deeper_fault(job, fault, effect) and not _would_form_a_cycle(explained_by, fault, effect):
                explained_by[effect] = fault
                where = f" on {fault.node}" if fault.node else ""
                yield downstream(effect, f"explained by {job.causes[fault.cause or ''].title}{where}", of=fault)
                break


def _faults_near(job: Timeline, effect: Event, causes: list[str], by_place: _FaultsByPlace) -> Iterator[Event]:
    """For each cause that can produce the effect: its first faults anywhere, then on the same node and rank."""
    nearby = [("node", effect.node), ("node", None), ("rank", effect.rank)]
    for cause in causes:
        if reaches := job.reaches(cause, effect):
            places = [()] if reaches == ["job"] else [(), *nearby]
            for place in places:
                yield from by_place.get((cause, place), [])[:_MAX_FAULTS_TRIED]


def _would_form_a_cycle(explained_by: dict[Event, Event], fault: Event | None, effect: Event) -> bool:
    while fault is not None and fault is not effect:
        fault = explained_by.get(fault)
    return fault is effect
