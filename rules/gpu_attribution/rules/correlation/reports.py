"""What lines that are no reports count for. Extraction tells them apart; see engine/extract/reports.py."""

from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, downstream, noted, rule, unrelated
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.engine.extract.reports import MENTION, UNCLEAR
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.rules.correlation.signs import is_uncaught

MENTIONED = "lead.mention"


@rule(Phase.RECOVERY)
def unclear_wording(job: Timeline) -> Iterator[Ruling]:
    """An error's words in a sentence that no emitter is known to print count only if the job reports nothing else."""
    unclear = [event for event in job.tagged(UNCLEAR) if event.cause]
    if not unclear:
        return
    reported = {
        event.cause
        for event in job.candidates
        if UNCLEAR not in event.tags and event.from_job and (job.weight(event) != "weak" or is_uncaught(event))
    }
    for event in (event for event in unclear if job.status(event).standing == "candidate"):
        if reported and event.cause not in reported:
            yield unrelated(event, "the line may only mention it, and another line reports a failure", alternative=True)
        elif not reported:
            yield doubtful(event, "the root line is not worded as its emitter is known to word it")


@rule(Phase.ORDER)
def mentioned_fault(job: Timeline) -> Iterator[Ruling]:
    """A line that only mentions a fault counts where that node's own evidence shows it. Otherwise it is a lead."""
    mentions = [event for event in job.ever_tagged(MENTION) if _is_in_scope(job, event)]
    if not mentions:
        return
    shown = {(event.cause or "", event.node): event for event in job.candidates if not event.from_job}
    for event in mentions:
        cause = job.causes[(event.signature.mentioned and event.signature.mentioned.cause) or "unknown"]
        fault = shown.get((cause.id, event.node))
        if fault and event.node and event.from_job:
            yield downstream(event, "the node's own evidence shows the fault that this line mentions", of=fault)
        elif _is_worth_a_look(job, event, cause):
            sentence = f"{event.source.name} mentions this fault, but does not report it: {event.fields['fault']}"
            # Where the mention is in a system log, that log has been read, and there is nothing more to collect.
            lead = event.node if cause.blames_node and event.from_job else None
            yield noted(event, sentence, finding=MENTIONED, lead=lead)


def _is_in_scope(job: Timeline, event: Event) -> bool:
    is_ours = event.node is None or not job.workload.nodes or job.hosts.allocated(event.node)
    return bool(is_ours) and (in_window(event.first, job.scope) or in_window(event.last, job.scope))


def _is_worth_a_look(job: Timeline, event: Event, cause: Cause) -> bool:
    """Only near the ending of a job that failed: if nothing explains that, or a node's fault could lie beneath."""
    if job.scope.terminal_state in ("pass", "running") or job.progress_after(event):
        return False
    # A boot's line is a fault only by its time in a system log. Programs print the same words to give the OS's version.
    if event.signature.mentioned and "needs-window" in event.signature.mentioned.tags:
        return False
    return all(
        cause.blames_node and job.reaches(cause.id, root) and not job.is_node_fault(root) for root in job.candidates
    )
