"""Downstream: a launcher's summary is never a cause, but it may supply a rank and a signal."""

from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, derived, downstream, rule, upheld
from gpu_attribution.rules.correlation.signs import SIGABRT, SIGKILL, follows_kill, signal_of

_CRASH_SIGNALS = (4, 7, 8, 11)
_SENT_BY_LAUNCHERS = (1, 2, 9, 15)


@rule(Phase.DOWNSTREAM)
def worker_died_of_a_signal(job: Timeline) -> Iterator[Ruling]:
    """A worker that died of SIGSEGV or the like crashed. SIGKILL alone shows where the failure began, but not why."""
    # A summary's other entries are workers that the launcher stopped, unless no report of the first is left.
    reports = job.tagged("exit")
    reports += (
        [] if any(map(signal_of, reports)) or any("summary" in e.tags for e in reports) else job.tagged("summary")
    )
    exits = job.in_order(event for event in reports if not follows_kill(job, event))
    first_timeout = job.in_order(job.tagged("timeout"))[:1]
    first_stop = job.in_order(event for event in job.tagged("exit", "stop") if "slurm" in event.tags)[:1]
    for event in exits:
        signal = signal_of(event)
        if signal not in (*_CRASH_SIGNALS, SIGABRT, SIGKILL) or "ended" not in event.fields:
            continue
        # After one task has failed, or a collective has timed out, the others are killed or abort.
        if any(
            job.precedes(earlier, event) for earlier in first_timeout + (first_stop if "task" in event.tags else [])
        ):
            continue
        rank = rank_of(job, event)
        who = "a worker" if rank is None else f"rank {rank}"
        killed = signal == SIGKILL
        yield derived(
            event,
            "nothing says who sent the signal" if killed else "a launcher does not send this signal",
            name="worker-killed" if killed else "worker-crashed",
            cause="unknown" if killed else "app.crash",
            summary=f"{who} {event.fields['ended']}",
            weight="weak" if signal == SIGABRT else "vague",
            node=event.node,
            ranks=() if rank is None else (rank,),
            tags=("died", "abort") if signal == SIGABRT else ("died",),
        )


def rank_of(job: Timeline, event: Event) -> int | None:
    """The global rank that a launcher's line is about. An srun task is a rank only where srun started the ranks."""
    if event.rank is not None:
        return event.rank
    if len(job.workload.nodes) == 1 and "local_rank" in event.fields:
        return event.number("local_rank")
    return event.task if "task" in event.tags and job.placement.tasks_are_ranks else None


def failed_workers(job: Timeline) -> list[Event]:
    """The launcher's reports of workers that failed by themselves: not killed by it, and not a peer's victim."""
    victims = {event.rank for event in job.tagged("timeout", "peer")} - {None}
    reports = job.tagged("summary") or job.in_order(job.tagged("task"))[:1]
    return [
        event for event in reports if signal_of(event) not in _SENT_BY_LAUNCHERS and rank_of(job, event) not in victims
    ]


@rule(Phase.DOWNSTREAM)
def abort_after_an_error(job: Timeline) -> Iterator[Ruling]:
    """PyTorch aborts a process whose collective failed, so an abort is a crash only on a rank with no such error."""
    aborts = [event for event in job.candidates if "abort" in event.tags]
    if not (aborts and (errors := job.tagged("timeout", "watchdog", "peer", "local"))):
        return
    reporters = {event.rank for event in errors} - {None}
    bystanders = bool(reporters) and not job.tagged("timeout", "watchdog", "local")
    for event in aborts:
        ranks = job.status(event).ranks
        if bystanders and ranks and reporters.isdisjoint(ranks):
            yield upheld(event, "the other ranks lost this one, which reported nothing itself")
        else:
            yield downstream(event, "the process was aborted after a communication error", of=errors[0])


@rule(Phase.DOWNSTREAM)
def worker_left_without_a_word(job: Timeline) -> Iterator[Ruling]:
    """When other ranks lose a peer and just one worker ended by itself, the failure began there, whatever it was."""
    explained = any(not event.from_metrics or job.weight(event) != "weak" for event in job.candidates)
    if explained or not any(event.rank is not None for event in job.tagged("peer")):
        return
    failed = [event for event in failed_workers(job) if not follows_kill(job, event)]
    if len(ranks := {rank_of(job, event) for event in failed}) == 1 and (rank := ranks.pop()) is not None:
        yield derived(
            failed[0],
            "every other worker that failed had lost a peer",
            name="worker-left",
            cause="unknown",
            summary=f"rank {rank} ended without an error message",
            weight="weak",
            node=failed[0].node,
            ranks=(rank,),
        )
