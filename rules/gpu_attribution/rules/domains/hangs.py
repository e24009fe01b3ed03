"""Rules that find, from the ranks' lines, the rank that the others were waiting for. `dumps` does it from dumps."""

from collections.abc import Collection, Iterator
from math import inf

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, derived, doubtful, downstream, noted, rule, upheld
from gpu_attribution.engine.correlate.tolerances import REPORTING_DELAY
from gpu_attribution.engine.text.wording import name_ranks, to_ranges
from gpu_attribution.rules.correlation.common import timeout_of
from gpu_attribution.rules.correlation.downstream import is_failure_explained
from gpu_attribution.rules.correlation.endings import endings
from gpu_attribution.rules.correlation.failure_window import failure_window
from gpu_attribution.rules.domains.watchdogs import CountsByRank, do_dumps_show_a_cause, listed_ranks, watchdogs

# Silence points at ranks only if they are at most this share of all, or the larger share if they are on one node.
_MAX_SILENT_SHARE = 0.1
_MAX_SILENT_SHARE_ON_ONE_NODE = 0.25
# A rank that waits says so within this time of the first. If the silent ranks had that long, more of them may be named.
_MAX_REPORTING_SPREAD_SECONDS = 20
_USUAL_RANKS_PER_NODE = 8
# What a GPU kernel prints is buffered, and may reach the log this long after the error that it led to.
_MAX_FLUSH_SECONDS = 30
_LAUNCH_FAILURES = ("cuda-launch-failure", "fused-kernel-launch-failure")
_NEVER_JOINED = "never joined the collective that the others timed out in"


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
def rank_that_did_not_wait(job: Timeline) -> Iterator[Ruling]:
    """Ranks that time out or lose a peer are waiting, so the failure began at the few that are not.

    The evidence, best first: a line that lists the absent ranks, the watchdogs' counts of work, and silence.
    """
    absent = {event: _absent_ranks(job, event) for event in job.candidates if "names-absent" in event.tags}
    is_known = any(absent.values()) or do_dumps_show_a_cause(job) or bool(job.tagged("awaited"))
    if not is_known and (found := _by_work_counts(job) or _by_silence(job)):
        is_known = True
        yield from _late_errors(job, found[0].ranks or ()) or found
    for event, ranks in absent.items():
        if ranks:
            node = job.placement.common_node(ranks)
            yield upheld(event, "the line names the ranks that were missing", ranks=ranks, node=node)
        else:
            reason = "the ranks that it names are numbered within a group, or were waiting too"
            yield downstream(event, reason) if is_known else upheld(event, reason, ranks=())
    counts = [count for group in watchdogs(job).counts for count in group.values()]
    if counts and not is_known and all(count.completed == -1 for count in counts):
        sentence = "No collective ever finished in the groups that report: suspect the network's set-up or the launch."
        yield noted(counts[0].event, sentence, finding="job.stalled_at_start")


def _absent_ranks(job: Timeline, event: Event) -> list[int]:
    """The ranks that a line lists, without those that timed out themselves. Empty if its numbers may not be global."""
    if watchdogs(job).have_subgroups:
        return []
    waits = endings(job).waits
    return [rank for rank in listed_ranks(event, "absent") if rank not in waits or "peer" in waits[rank].tags]


def _late_errors(job: Timeline, ranks: Collection[int]) -> list[Ruling]:
    """A rank that raises may block in its clean-up, so that its traceback comes only after the others' timeouts."""
    stop = failure_window(job).first_stop
    raised = (ending.event for ending in map(endings(job).of, ranks) if ending.kind == "raised")
    # A line that comes so late is not enough to blame a node.
    errors = (event for event in raised if event and event.cause and not job.blames_or_drains(event))
    reason = "the others were waiting for this rank, and its error says why"
    late = (event for event in errors if not job.is_candidate(event))
    return [upheld(event, reason) for event in late if not (stop and job.precedes(stop, event))]


# The watchdogs' counts


def _by_work_counts(job: Timeline) -> list[Ruling]:
    groups, timeouts = watchdogs(job).counts, watchdogs(job).timeouts
    idle = _never_entered(job, groups)
    behind = idle or _fell_behind(groups)
    if not behind:
        return []
    count = behind[min(behind)]
    problem = _NEVER_JOINED if idle else "fell behind on its GPU"
    reason = f"its watchdog shows {count.enqueued} enqueued and {count.completed} completed, behind its peers"
    return [_derive(job, timeouts[0] if timeouts else count.event, behind, problem, reason, tags=("awaited",))]


def _never_entered(job: Timeline, groups: list[CountsByRank]) -> CountsByRank:
    """The ranks that have not enqueued the collective that their peers wait in, and that wait in no other group."""
    waiting = {rank for group in groups for rank, count in group.items() if count.is_waiting}
    idle: CountsByRank = {}
    for group in groups:
        completed = min((count.completed for count in group.values() if count.is_waiting), default=None)
        if completed is not None:
            idle |= {rank: count for rank, count in group.items() if count.enqueued <= completed}
    idle = {rank: count for rank, count in idle.items() if rank not in waiting and not _timed_out(job, rank)}
    return idle if len(idle) <= len(waiting) else {}


def _timed_out(job: Timeline, rank: int) -> bool:
    """Whether the rank timed out, in a wait that began before the others had given up."""
    wait, timeouts = endings(job).waits.get(rank), watchdogs(job).timeouts
    if not (wait and timeouts and "timeout" in wait.tags):
        return False
    return (job.gap(timeouts[0], wait) or 0) <= (timeout_of(wait) or inf)


def _fell_behind(groups: list[CountsByRank]) -> CountsByRank:
    """The ranks that have not seen collectives finish which their peers finished, and could finish only with them."""
    found: CountsByRank = {}
    for group in groups:
        furthest = max(count.completed for count in group.values())
        waiting = {rank: count for rank, count in group.items() if count.is_waiting}
        behind = {rank: count for rank, count in waiting.items() if count.completed + 1 < furthest <= count.enqueued}
        if 2 * len(behind) <= len(group):
            found |= behind
    return found


# Silence


def _by_silence(job: Timeline) -> list[Ruling]:
    """If the others timed out, the silent ranks hang. If the others first lost a peer, the silent ranks are gone."""
    first, world = _first_wait(job), job.placement.known_ranks
    waiting = _waiting_ranks(job) if first else set()
    if not first or not waiting or max(waiting) >= world or 2 * len(waiting) < world:
        return []
    ends = endings(job)
    others = {rank: ends.of(rank).kind for rank in range(world) if rank not in waiting}
    # A rank that was aborted, and of whose watchdog no line is seen, waited too: only its output is missing.
    silent = [rank for rank, kind in others.items() if kind != "aborted" or rank in ends.watchdog_lines]
    if "peer" in first.tags:
        # A rank that its launcher had to stop was still there.
        silent = [rank for rank in silent if others[rank] != "stopped"] or silent
    if not silent or "signalled" in others.values() or not _is_silence_telling(job, silent, first):
        return []
    reason = f"{world - len(silent):,} of {world:,} ranks wait, and the rest do not"
    if "peer" not in first.tags:
        hang = _derive(job, first, silent, _NEVER_JOINED, reason)
        doubt = f"only silence points at {name_ranks(to_ranges(silent))}: check that no output is missing"
        return [hang, doubtful(hang.event, doubt)]
    if is_failure_explained(job):
        return []
    has_finished = all(others[rank] == "finished" for rank in silent)
    problem = "finished before the other ranks did" if has_finished else "left the job without an error message"
    return [_derive(job, first, silent, problem, reason, is_gone=True)]


def _first_wait(job: Timeline) -> Event | None:
    """The first timeout, unless a peer was lost well before it, and before the job was being stopped."""
    waits = job.in_order(endings(job).waits.values())
    timeout = next(iter(watchdogs(job).timeouts), None)
    if not waits or "peer" not in waits[0].tags:
        return timeout or next(iter(waits), None)
    loss, stop = waits[0], failure_window(job).first_stop
    # A rank that times out closes its connections, and a transport's error may follow from a stall too.
    follows_stall = timeout and (loss.cause or (job.gap(loss, timeout) or 0) <= REPORTING_DELAY)
    return timeout if follows_stall or (stop and job.precedes(stop, loss)) else loss


def _waiting_ranks(job: Timeline) -> set[int]:
    """The ranks that timed out or lost a peer, or whose dumps or work counts show them waiting.

    A rank that only observed a dump signal was not waiting: a thread of its own prints that, whatever the rank does.
    """
    waiting = set(endings(job).waits)
    # If no line gives a global rank, the ranks of a group that is nearly as large as the world are global ranks.
    members = (event.number("group_rank") for event in watchdogs(job).timeouts)
    waiting = waiting or {member for member in members if member is not None}
    if not waiting:
        return waiting
    waiting.update(rank for group in watchdogs(job).counts for rank, count in group.items() if count.is_waiting)
    return waiting.union(*(job.status(event).ranks for event in job.tagged("from-dumps") if not event.cause))


def _is_silence_telling(job: Timeline, silent: Collection[int], first: Event) -> bool:
    """Whether so few ranks are silent, or their silence is so certain, that they cannot have been waiting too."""
    ends, placement = endings(job), job.placement
    are_on_one_node = placement.common_node(silent) is not None
    limit = placement.known_ranks * (_MAX_SILENT_SHARE_ON_ONE_NODE if are_on_one_node else _MAX_SILENT_SHARE)
    if placement.world_size and len(silent) <= max(1, limit):
        return True
    had_time = _seconds_until_stopped(job, first) >= _MAX_REPORTING_SPREAD_SECONDS
    if not had_time or len(silent) > max(_USUAL_RANKS_PER_NODE, limit) or not ends.heard_from.issuperset(silent):
        return False
    # Ranks stop for one reason: they are all alive and busy, or they froze or died together with their node.
    alive = sum(rank in ends.watchdog_lines for rank in silent)
    return alive == len(silent) or (not alive and (are_on_one_node or len(silent) == 1))


def _seconds_until_stopped(job: Timeline, event: Event) -> float:
    """For how long the ranks could still log after the event."""
    window = failure_window(job)
    if stops := [stop for stop in (window.first_stop, *window.kills[:1]) if stop]:
        return min(job.gap(event, stop) or 0 for stop in stops)
    return (window.log_end or 0) - (job.onset(event).latest or inf)


def _derive(
    job: Timeline,
    basis: Event,
    ranks: Collection[int],
    problem: str,
    reason: str,
    *,
    tags: tuple[str, ...] = (),
    is_gone: bool = False,
) -> Ruling:
    return derived(
        basis,
        reason,
        name="worker-left" if is_gone else "silent-rank",
        cause="unknown" if is_gone else "app.hang",
        summary=f"{name_ranks(to_ranges(ranks))} {problem}",
        tags=tags,
        weight="weak" if is_gone else "vague",
        node=job.placement.common_node(ranks),
        ranks=ranks,
    )
