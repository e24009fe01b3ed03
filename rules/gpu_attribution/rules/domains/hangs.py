"""Rules that find, from watchdogs' lines, the rank that the others were waiting for. `dumps` does it from dumps."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, derived, doubtful, downstream, noted, rule, upheld
from gpu_attribution.engine.text.wording import name_ranks, to_ranges
from gpu_attribution.rules.correlation.common import follows_kill, parse_ranks, ranks_of

# Silence points at ranks only if they are at most this share of all, or the larger share if they are on one node.
_MAX_SILENT_SHARE = 0.1
_MAX_SILENT_SHARE_ON_ONE_NODE = 0.25
# What a GPU kernel prints is buffered, and may reach the log this long after the error that it led to.
_MAX_FLUSH_SECONDS = 30
_POINT_TO_POINT = ("SEND", "RECV", "COALESCED")
_LAUNCH_FAILURES = ("cuda-launch-failure", "fused-kernel-launch-failure")
_DEFAULT_GROUP = "0"
_NEVER_JOINED = "never joined the collective that the others timed out in"


@rule(Phase.DOWNSTREAM)
def absent_ranks_named(job: Timeline) -> Iterator[Ruling]:
    """A barrier that names the ranks it waited for points at them, not at the rank that printed the line."""
    for event in job.candidates:
        if "names-absent" in event.tags:
            absent = parse_ranks(event.fields.get("absent", ""))
            yield upheld(event, "the line names the ranks that were missing", ranks=absent)
        elif "symmetric" in event.tags:
            yield upheld(event, "each rank reports the mismatch, whichever of them is wrong", ranks=())


@rule(Phase.DOWNSTREAM)
def kernel_gave_up_waiting(job: Timeline) -> Iterator[Ruling]:
    """A GPU kernel that times out waiting for other ranks traps, which CUDA reports as a launch failure."""
    traps = job.in_order(job.tagged("kernel-trap"))
    if not traps:
        return
    for event in job.candidates:
        if event.name in _LAUNCH_FAILURES and (job.gap(event, traps[0]) or 0) <= _MAX_FLUSH_SECONDS:
            yield downstream(event, "the kernel had timed out, and ended itself", of=traps[0])


@rule(Phase.DOWNSTREAM)
def ranks_wait_in_different_collectives(job: Timeline) -> Iterator[Ruling]:
    """Ranks of one group that time out at the same sequence number, but in different operations, have diverged.

    If the watchdogs print no sequence number, different operations count too, with low confidence.
    """
    if job.tagged("from-dumps"):
        return
    by_sequence: defaultdict[str, list[Event]] = defaultdict(list)
    for event in _timeouts(job):
        in_default_group = event.rank in (None, event.number("group_rank"))
        if "operation" in event.fields and in_default_group and event.fields["operation"] not in _POINT_TO_POINT:
            by_sequence[event.fields.get("sequence", "")].append(event)
    for sequence, events in by_sequence.items():
        calls = Counter(map(_describe_call, events))
        # If a group rank repeats, the lines come from several groups, whose calls may differ.
        if len(calls) < 2 or len({event.fields.get("group_rank") for event in events}) < len(events):
            continue
        (usual, usual_count), (_, next_count) = calls.most_common(2)
        minority = [event.rank for event in events if _describe_call(event) != usual and event.rank is not None]
        place = f"at collective {sequence}, " if sequence else ""
        yield derived(
            events[0],
            "the watchdogs show different calls" + (" at one sequence number" if sequence else ""),
            name="watchdogs-disagree",
            cause="app.collective_mismatch",
            summary=f"{place}ranks wait in {' and '.join(sorted(calls)[:3])}",
            # Old watchdogs print no sequence number, so one rank may only be further behind.
            weight="vague" if sequence else "weak",
            ranks=minority if usual_count > next_count else (),
        )
        return


def _describe_call(event: Event) -> str:
    operation = event.fields["operation"]
    if operation == "ALLREDUCE" and "size" in event.fields:
        return f"{operation} of {event.fields['size']}"
    return operation


class _WorkCount(NamedTuple):
    """How many collectives of one group a rank's watchdog has seen enqueued and completed."""

    event: Event
    enqueued: int
    completed: int

    @property
    def is_waiting(self) -> bool:
        return self.enqueued > self.completed


_CountsByRank = dict[int, _WorkCount]


@rule(Phase.DOWNSTREAM)
def behind_in_work_counts(job: Timeline) -> Iterator[Ruling]:
    """Without dumps, the watchdogs' counts of enqueued and completed work show who never entered a collective."""
    groups = [] if _is_awaited_rank_known(job) else _work_counts_by_group(job)
    if not groups:
        return
    timeouts = _timeouts(job)
    idle = _never_entered(groups, ranks_of(timeouts))
    counts = [count for group in groups for count in group.values()]
    if behind := idle or _fell_behind(groups):
        count = behind[min(behind)]
        problem = _NEVER_JOINED if idle else "fell behind on its GPU"
        reason = f"its watchdog shows {count.enqueued} enqueued and {count.completed} completed, behind its peers"
        yield _derive_hang(job, timeouts[0] if timeouts else count.event, sorted(behind), problem, reason, ("awaited",))
    elif all(count.completed == -1 for count in counts):
        sentence = "No collective ever finished in the groups that report: suspect the network's set-up or the launch."
        yield noted(counts[0].event, sentence, finding="job.stalled_at_start")


def _work_counts_by_group(job: Timeline) -> list[_CountsByRank]:
    """Each rank's latest counts. They can be compared only within one process group."""
    groups: defaultdict[str, _CountsByRank] = defaultdict(dict)
    for event in job.in_order(job.tagged("work-counts")):
        group = event.fields.get("group", _DEFAULT_GROUP)
        rank = event.number("group_rank") if event.rank is None and group == _DEFAULT_GROUP else event.rank
        enqueued, completed = event.number("enqueued"), event.number("completed")
        if rank is not None and enqueued is not None and completed is not None:
            groups[group][rank] = _WorkCount(event, enqueued, completed)
    return list(groups.values())


def _never_entered(groups: list[_CountsByRank], timed_out: set[int]) -> _CountsByRank:
    """The ranks that have not enqueued the collective that their peers wait in, and that wait in no other group."""
    waiting = {rank for group in groups for rank, count in group.items() if count.is_waiting}
    idle: _CountsByRank = {}
    for group in groups:
        completed = min((count.completed for count in group.values() if count.is_waiting), default=None)
        if completed is not None:
            idle |= {rank: count for rank, count in group.items() if count.enqueued <= completed}
    idle = {rank: count for rank, count in idle.items() if rank not in waiting and rank not in timed_out}
    return idle if len(idle) <= len(waiting) else {}


def _fell_behind(groups: list[_CountsByRank]) -> _CountsByRank:
    """The ranks that have not seen collectives finish which their peers finished, and could finish only with them."""
    found: _CountsByRank = {}
    for group in groups:
        furthest = max(count.completed for count in group.values())
        waiting = {rank: count for rank, count in group.items() if count.is_waiting}
        behind = {rank: count for rank, count in waiting.items() if count.completed + 1 < furthest <= count.enqueued}
        if 2 * len(behind) <= len(group):
            found |= behind
    return found


@rule(Phase.DOWNSTREAM)
def silent_rank(job: Timeline) -> Iterator[Ruling]:
    """If the world size is known and nearly all ranks time out, they are waiting for the ranks that do not."""
    timeouts, world = _timeouts(job), job.placement.world_size
    if not timeouts or not world or _is_awaited_rank_known(job):
        return
    waiting = ranks_of(timeouts)
    # If no line gives a global rank, the ranks of a group that is nearly as large as the world are global ranks.
    waiting = waiting or {rank for event in timeouts if (rank := event.number("group_rank")) is not None}
    if not waiting or max(waiting) >= world:
        return
    waiting.update(_other_waiting_ranks(job))
    if len(waiting) < world * (1 - _MAX_SILENT_SHARE_ON_ONE_NODE) and len(waiting) < world - 1:
        return
    silent = sorted(set(range(world)) - waiting)
    nodes = {job.placement.node_of(rank)[0] for rank in silent}
    if silent and (len(silent) <= max(1, _MAX_SILENT_SHARE * world) or (len(nodes) == 1 and None not in nodes)):
        reason = f"{len(waiting):,} of {world:,} ranks wait, and the rest are silent"
        hang = _derive_hang(job, timeouts[0], silent, _NEVER_JOINED, reason)
        yield hang
        doubt = f"only silence points at {name_ranks(to_ranges(silent))}: check that no output is missing"
        yield doubtful(hang.event, doubt)


def _other_waiting_ranks(job: Timeline) -> set[int]:
    """The ranks that lost a peer, or whose dumps or work counts show them waiting."""
    # A background thread reports the loss of the TCPStore, also on a rank that is stuck.
    lost_a_peer = ranks_of(event for event in job.tagged("peer") if b"TCPStore" not in event.first.raw)
    unfinished = (each for each in job.tagged("work-counts") if each.fields["enqueued"] != each.fields["completed"])
    in_dumps = {rank for event in job.tagged("from-dumps") if not event.cause for rank in job.status(event).ranks}
    return lost_a_peer | ranks_of(unfinished) | in_dumps


def _timeouts(job: Timeline) -> list[Event]:
    """The timeouts that no kill brought about, earliest first."""
    timeouts = job.in_order(job.tagged("timeout"))
    return [event for event in timeouts if not follows_kill(job, event)] if job.ever_tagged("kill") else timeouts


def _is_awaited_rank_known(job: Timeline) -> bool:
    """Whether better evidence than a watchdog's line already says who was waited for."""
    dumps_show_a_cause = any(event.cause not in (None, "unknown") for event in job.tagged("from-dumps"))
    return dumps_show_a_cause or bool(job.tagged("names-absent", "awaited"))


def _derive_hang(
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
