"""Downstream: the ranks that time out are waiting for one that does not."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, derived, doubtful, downstream, noted, rule, upheld
from gpu_attribution.engine.text.wording import name_ranks, to_ranges
from gpu_attribution.rules.correlation.signs import AWAITED, FROM_DUMPS, follows_kill
from gpu_attribution.rules.domains.work_counts import counts_by_group, fell_behind, never_entered

# "Nearly all": at most this share of the ranks is silent, or this larger share if they are all on one node.
_FEW = 0.1
_ONE_NODE = 0.25
_POINT_TO_POINT = ("SEND", "RECV", "COALESCED")
_LAUNCH_FAILURES = ("cuda-launch-failure", "fused-kernel-launch-failure")
# What a kernel prints is buffered, and may reach the log after the error that it led to.
_FLUSHED_WITHIN = 30


@rule(Phase.DOWNSTREAM)
def absent_ranks_named(job: Timeline) -> Iterator[Ruling]:
    """A barrier that names the ranks it waited for points at them, not at the rank that printed the line."""
    for event in job.candidates:
        if "names-absent" in event.tags:
            absent = [int(rank) for rank in event.fields.get("absent", "").split(",") if rank.strip().isdecimal()]
            yield upheld(event, "the line names the ranks that were missing", ranks=absent)
        elif "symmetric" in event.tags:
            yield upheld(event, "each rank reports the mismatch, whichever of them is wrong", ranks=())


@rule(Phase.DOWNSTREAM)
def kernel_gave_up_waiting(job: Timeline) -> Iterator[Ruling]:
    """A kernel that times out waiting for other ranks traps, which CUDA reports as a launch failure."""
    for timeout in job.in_order(job.tagged("traps"))[:1]:
        for event in job.candidates:
            if event.name in _LAUNCH_FAILURES and (job.gap(event, timeout) or 0) <= _FLUSHED_WITHIN:
                yield downstream(event, "the kernel had timed out, and ended itself", of=timeout)


@rule(Phase.DOWNSTREAM)
def ranks_wait_in_different_collectives(job: Timeline) -> Iterator[Ruling]:
    """Ranks of one group that time out at the same sequence number, but in different operations, have diverged.

    Where the watchdogs print no sequence number, different operations count too, with low confidence.
    """
    by_sequence: defaultdict[str, list[Event]] = defaultdict(list)
    for event in () if job.tagged(FROM_DUMPS) else _timeouts(job):
        in_default_group = event.rank in (None, event.number("group_rank"))
        if "operation" in event.fields and in_default_group and event.fields["operation"] not in _POINT_TO_POINT:
            by_sequence[event.fields.get("sequence", "")].append(event)
    for sequence, events in by_sequence.items():
        calls = Counter(map(_call, events))
        if len(calls) < 2 or len({event.fields.get("group_rank") for event in events}) < len(events):
            continue
        (usual, most), (_, next_most) = calls.most_common(2)
        odd = [event.rank for event in events if _call(event) != usual and event.rank is not None]
        place = f"at collective {sequence}, " if sequence else ""
        yield derived(
            events[0],
            "the watchdogs show different calls" + (" at one sequence number" if sequence else ""),
            name="watchdogs-disagree",
            cause="app.collective_mismatch",
            summary=f"{place}ranks wait in {' and '.join(sorted(calls)[:3])}",
            # Old watchdogs print no sequence number, so one rank may only be further behind.
            weight="vague" if sequence else "weak",
            ranks=odd if most > next_most else (),
        )
        return


def _call(event: Event) -> str:
    operation = event.fields["operation"]
    return (
        f"{operation} of {event.fields['size']}" if operation == "ALLREDUCE" and "size" in event.fields else operation
    )


@rule(Phase.DOWNSTREAM)
def behind_in_work_counts(job: Timeline) -> Iterator[Ruling]:
    """Without dumps, the watchdogs' counts of enqueued and completed work show who never entered a collective."""
    if _is_settled(job) or not (groups := counts_by_group(job)):
        return
    timeouts = _timeouts(job)
    idle = never_entered(groups, {event.rank for event in timeouts if event.rank is not None})
    if behind := idle or dict(fell_behind(groups)):
        count = behind[min(behind)]
        problem = "never joined the collective that the others timed out in" if idle else "fell behind on its GPU"
        reason = f"its watchdog shows {count.enqueued} enqueued and {count.completed} completed, behind its peers"
        yield _hang(job, next(iter(timeouts), count.event), sorted(behind), problem, reason, (AWAITED,))
    elif all(count.completed == -1 for counts in groups.values() for count in counts.values()):
        first = next(iter(next(iter(groups.values())).values())).event
        sentence = "No collective ever finished in the groups that report: suspect the network's set-up or the launch."
        yield noted(first, sentence, finding="job.stalled_at_start")


@rule(Phase.DOWNSTREAM)
def silent_rank(job: Timeline) -> Iterator[Ruling]:
    """When the world size is known and nearly all ranks time out, those that do not are the ones being waited for."""
    timeouts, world = _timeouts(job), job.placement.world_size
    if not timeouts or not world or _is_settled(job):
        return
    waiting = {event.rank for event in timeouts if event.rank is not None}
    # Without a global prefix, ranks within a group that is nearly as large as the world are global ranks.
    waiting = waiting or {rank for event in timeouts if (rank := event.number("group_rank")) is not None}
    if not waiting or max(waiting) >= world:
        return
    waiting |= {
        event.rank for event in job.tagged("peer") if event.rank is not None and b"TCPStore" not in event.first.raw
    }
    waiting |= {rank for event in job.tagged(FROM_DUMPS) if not event.cause for rank in job.status(event).ranks}
    others = (event for event in job.tagged("work-counts") if event.rank is not None and event.rank not in waiting)
    waiting |= {event.rank or 0 for event in others if event.fields["enqueued"] != event.fields["completed"]}
    if len(waiting) < world * (1 - _ONE_NODE) and len(waiting) < world - 1:
        return
    silent = sorted(set(range(world)) - waiting)
    nodes = {job.placement.node_of(rank)[0] for rank in silent}
    if silent and (len(silent) <= max(1, _FEW * world) or (len(nodes) == 1 and None not in nodes)):
        reason = f"{len(waiting):,} of {world:,} ranks wait, and the rest are silent"
        hang = _hang(job, timeouts[0], silent, "never joined the collective that the others timed out in", reason)
        yield hang
        yield doubtful(
            hang.event, f"only silence points at {name_ranks(to_ranges(silent))}: check that no output is missing"
        )


def _timeouts(job: Timeline) -> list[Event]:
    timeouts = job.in_order(job.tagged("timeout"))
    return [event for event in timeouts if not follows_kill(job, event)] if job.ever_tagged("kill") else timeouts


def _is_settled(job: Timeline) -> bool:
    """Whether better evidence than a watchdog's line says who was waited for."""
    return bool(job.tagged("names-absent", AWAITED)) or any(
        event.cause not in (None, "unknown") for event in job.tagged(FROM_DUMPS)
    )


def _hang(
    job: Timeline, timeout: Event, ranks: list[int], problem: str, reason: str, tags: tuple[str, ...] = ()
) -> Ruling:
    nodes = {job.placement.node_of(rank)[0] for rank in ranks}
    return derived(
        timeout,
        reason,
        name="silent-rank",
        cause="app.hang",
        summary=f"{name_ranks(to_ranges(ranks))} {problem}",
        tags=tags,
        weight="vague",
        node=nodes.pop() if len(nodes) == 1 else None,
        ranks=ranks,
    )
