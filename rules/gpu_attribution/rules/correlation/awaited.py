"""Joins the rank that all were waiting for with what its own node shows."""

from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, downstream, rule
from gpu_attribution.engine.conclude.coverage import build_coverage, has_kernel_log
from gpu_attribution.engine.text.wording import listed, natural_order
from gpu_attribution.rules.correlation.ranking import NOT_THE_CAUSE, is_a_bug
from gpu_attribution.rules.correlation.signs import AWAITED, FROM_DUMPS, set_aside

# What a rank may print when the collective that it waits in fails.
_FALLOUT = ("app.exception", "app.crash", "app.launch", "unknown")


@rule(Phase.DEPTH)
def fault_beneath_the_awaited(job: Timeline) -> Iterator[Ruling]:
    """Where the evidence shows which node the others waited for, a fault on that node outranks one elsewhere,
    and a fault elsewhere that jobs often survive is not the cause."""
    nodes = {event.node for event in job.tagged(AWAITED)}
    if not nodes or None in nodes:
        return
    faults = [event for event in job.candidates if job.is_node_fault(event) and event.node]
    beneath = any(event.node in nodes and job.weight(event) == "firm" for event in faults)
    reason = f"the others were waiting for {listed(sorted(filter(None, nodes), key=natural_order))}"
    for event in (event for event in faults if event.node not in nodes):
        # One end of a link may report what broke at the other; the rules for links weigh that.
        firm, of_a_link = job.weight(event) == "firm", (event.cause or "").startswith("nvlink.")
        if not firm or (beneath and not of_a_link):
            yield set_aside(job, event, f"{reason}, and not for {event.node}", NOT_THE_CAUSE, alternative=True)
        elif not beneath:
            yield doubtful(event, f"{reason}, which shows no fault")


@rule(Phase.DEPTH)
def errors_of_ranks_in_the_dumps(job: Timeline) -> Iterator[Ruling]:
    """A rank that the dumps show waiting failed of that. A rank that left the common order of collectives,
    and has an error of its own, was cleaning up after that error."""
    shown = job.tagged(FROM_DUMPS)
    roots = [event for event in shown if event.cause not in (None, "unknown") and job.weight(event) != "weak"]
    if not roots:
        return
    waiting = {rank for event in shown if not event.cause for rank in job.status(event).ranks}
    named = {rank for event in roots for rank in job.status(event).ranks}
    for event in (event for event in job.candidates if event.from_job and FROM_DUMPS not in event.tags):
        ranks = set(job.status(event).ranks)
        if ranks and ranks <= waiting and _may_be_fallout(job, event) and not job.precedes(event, roots[0]):
            yield downstream(event, "the dumps show this rank waiting for another", of=roots[0])
        elif ranks & named and roots[0].cause == "app.collective_mismatch" and _is_its_own(job, event):
            reason = f"the rank had failed, and may have been cleaning up: {event.summary}"
            yield from (downstream(root, reason, of=event, alternative=True) for root in roots)


@rule(Phase.ORDER)
def nothing_beneath_was_read(job: Timeline) -> Iterator[Ruling]:
    """A hang is the program's only if the node shows no fault, so without its kernel log the verdict is less sure."""
    hangs = [event for event in job.candidates if event.cause == "app.hang" and AWAITED in event.tags]
    coverage = build_coverage(job) if hangs else ()
    for event in (event for event in hangs if not has_kernel_log(coverage, event.node)):
        yield doubtful(
            event,
            "a node fault can produce this, and the node's kernel log was not read up to the failure",
            kind="coverage",
        )


def _may_be_fallout(job: Timeline, event: Event) -> bool:
    return event.cause in _FALLOUT and job.weight(event) != "firm" and not is_a_bug(job, event)


def _is_its_own(job: Timeline, event: Event) -> bool:
    return job.weight(event) != "weak" and event.cause not in (
        "app.collective_mismatch",
        "app.hang",
        "app.crash",
        "unknown",
    )
