"""Downstream: a reporter is usually a victim."""

from collections.abc import Iterator
from functools import cache

from gpu_attribution.engine import Phase, Ruling, Timeline, downstream, located, noted, rule, unrelated

_REASONS = {
    "timeout": "a rank that times out is waiting for another",
    "peer": "the reporter lost a peer, and is a victim",
    "exit": "a launcher reports that a worker ended, not why",
    "stop": "this is the job being stopped",
}


@rule(Phase.DOWNSTREAM)
def raised_while_failing(job: Timeline) -> Iterator[Ruling]:
    """An exception that a rank raises after it has lost a peer is its clean-up going wrong."""
    raised = [event for event in job.candidates if event.cause in ("app.exception", "app.crash")]
    losses = (event for event in job.tagged("peer", "local") if event.rank is not None and not event.cause)
    first_loss = {event.rank: event for event in reversed(job.in_order(losses))} if raised else {}
    for event in raised:
        if (loss := first_loss.get(event.rank)) and job.logged_before(loss, event):
            yield downstream(event, f"rank {event.rank} had already reported: {loss.summary}", of=loss)


@rule(Phase.DOWNSTREAM)
def error_of_another_rank(job: Timeline) -> Iterator[Ruling]:
    """When a distributed checkpoint fails, every rank prints the errors of those that failed, and names them."""
    relays = {(event.source, event.rank, event.task): event for event in job.tagged("relays")}
    for event in job.candidates if relays else ():
        if relay := relays.get((event.source, event.rank, event.task)):
            failed = [int(rank) for rank in relay.fields["failed"].split(",") if rank.strip().isdecimal()]
            if event is relay or job.logged_before(relay, event):
                yield located(event, "the line above it names the ranks that failed", ranks=failed)


@rule(Phase.DOWNSTREAM)
def never_a_cause(job: Timeline) -> Iterator[Ruling]:
    """NCCL timeouts, closed connections, signals and launcher summaries stay as evidence, and are never a cause."""
    return (
        Ruling(event, _reason(event.tags), "downstream")
        for event in job.consequences
        if job.status(event).decided_by is None
    )


@cache
def _reason(tags: tuple[str, ...]) -> str:
    return next((_REASONS[tag] for tag in tags if tag in _REASONS), "it reports a failure, not its cause")


@rule(Phase.DOWNSTREAM)
def harmless_lines(job: Timeline) -> Iterator[Ruling]:
    """Corrected, non-fatal and unlisted errors end no job. Some are worth knowing."""
    for event in job.of_kind(lambda event: event.signature.role == "context"):
        finding, ruling = event.signature.finding, job.status(event).decided_by
        if ruling is None:
            yield unrelated(event, "not known to end a job", finding=finding)
        elif finding and ruling.standing == "downstream" and not (ruling.follows and job.is_node_fault(ruling.follows)):
            yield noted(event, event.summary, finding=finding)
