"""Finds, from the ranks' own lines, the minority that made another collective call than the rest."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, derived, downstream, rule, upheld
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.text.wording import name_ranks, to_ranges
from gpu_attribution.rules.correlation.common import follows_kill
from gpu_attribution.rules.correlation.endings import endings
from gpu_attribution.rules.domains.dumps.waits import MISMATCH, find_minority
from gpu_attribution.rules.domains.watchdogs import DEFAULT_GROUP, do_dumps_show_a_cause, listed_ranks, watchdogs

_POINT_TO_POINT = ("SEND", "RECV", "COALESCED")
_SAME_SIZE_EVERYWHERE = ("ALLREDUCE", "BROADCAST", "REDUCE", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
_FINGERPRINT_KEY = re.compile(r"(?:^|, )[A-Za-z]+=")
_SET_UP_TIMEOUT = "communicator-set-up-timeout"
_MAX_SIDES_SHOWN = 3
# An error of one of these causes does not explain why a rank left the common order of collectives.
_CAUSES_AFTER_MISMATCH = (MISMATCH, "app.hang", "app.crash", "unknown")


class _Call(NamedTuple):
    """What one member of a group called. `rank` is its global rank, if that is known."""

    member: int
    rank: int | None
    operation: str
    event: Event


# The calls that should be equal, by their group and sequence number. Either is empty if the lines do not give it.
_CallsByPlace = Mapping[tuple[str, str], Sequence[_Call]]


@rule(Phase.DOWNSTREAM)
def ranks_made_different_calls(job: Timeline) -> Iterator[Ruling]:
    """If a group's ranks made different calls at one sequence number, the minority is at fault, whoever reports it.

    A rank that left the common order of calls, and has an error of its own, was cleaning up after that error.
    """
    reports = [event for event in job.candidates if "symmetric" in event.tags]
    from_dumps = [event for event in job.tagged("from-dumps") if event.cause == MISMATCH]
    mismatches = {event: job.status(event).ranks for event in from_dumps if job.weight(event) != "weak"}
    if not do_dumps_show_a_cause(job) and (found := _find_mismatch(job, is_reported=bool(reports))):
        mismatches[found.event] = found.ranks or ()
        yield found
    named = next((event for event, ranks in mismatches.items() if ranks), None)
    for event in reports:
        reason = "each rank reports the mismatch, whichever of them is wrong"
        yield downstream(event, reason, of=named) if named else upheld(event, reason, ranks=())
    for mismatch, ranks in mismatches.items():
        if error := _own_error(job, mismatch, set(ranks)):
            reason = f"the rank had failed, and may have been cleaning up: {error.summary}"
            yield downstream(mismatch, reason, of=error, alternative=True)


def _own_error(job: Timeline, mismatch: Event, ranks: set[int]) -> Event | None:
    """An error of one of the ranks, unless it came after the rank had reported that its collective failed."""
    failed_calls = endings(job).communication_errors
    for event in job.candidates if ranks else ():
        if event.rank not in ranks or event.cause in _CAUSES_AFTER_MISMATCH or job.weight(event) == "weak":
            continue
        call = failed_calls.get(event.rank or 0)
        if event.from_job and not (call and job.logged_before(call, event)):
            return event
    return None


def _find_mismatch(job: Timeline, *, is_reported: bool) -> Ruling | None:
    """The first mismatch that names a rank, or else the first of any kind, if no line has reported one already."""
    found = []
    for calls in (_fingerprints(job), _failed_calls(job), _desync_snapshot(job), _new_and_running_groups(job)):
        # In a tie within a group, the other groups' calls at the same sequence number show which one is usual.
        usual: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for (_, sequence), of_place in calls.items():
            usual[sequence].update(call.operation for call in of_place)
        for (group, sequence), of_place in calls.items():
            sides = group_by(of_place, lambda call: call.operation)
            if len(sides) > 1:
                found.append(_derive_mismatch(job, sides, group, sequence, usual[sequence], is_reported=is_reported))
    return next((each for each in found if each.ranks), None if is_reported else next(iter(found), None))


def _derive_mismatch(
    job: Timeline, sides: dict[str, list[_Call]], group: str, sequence: str, usual: Counter[str], *, is_reported: bool
) -> Ruling:
    minority = find_minority(sides, usual)
    # If most members of the default group printed nothing, the few that did may all be in the minority.
    is_outvoted = 2 * max(map(len, sides.values())) >= (job.placement.known_ranks if group == DEFAULT_GROUP else 0)
    ranks = [call.rank for call in minority if call.rank is not None] if is_outvoted else []
    largest = sorted(sides.items(), key=lambda side: (-len(side[1]), side[0]))[:_MAX_SIDES_SHOWN]
    calls = " and ".join(f"{_name_callers(callers)} called {operation}" for operation, callers in largest)
    return derived(
        (minority or largest[0][1])[0].event,
        "the ranks' lines show different calls" + (" at one sequence number" if sequence else ""),
        name="calls-differ",
        cause=MISMATCH,
        summary=f"at collective {sequence}, {calls}" if sequence else calls,
        # Without a sequence number, which old watchdogs do not print, one rank may only be further behind.
        weight="firm" if is_reported else "vague" if sequence else "weak",
        node=job.placement.common_node(ranks),
        ranks=ranks,
        tags=("symmetric",),
    )


def _name_callers(calls: Sequence[_Call]) -> str:
    ranks = [call.rank for call in calls if call.rank is not None]
    if len(ranks) == len(calls):
        return name_ranks(to_ranges(ranks))
    return f"{name_ranks(to_ranges(call.member for call in calls))} of a group"


def _failed_calls(job: Timeline) -> _CallsByPlace:
    """The collectives that watchdogs saw time out or fail."""
    places: defaultdict[tuple[str, str], list[_Call]] = defaultdict(list)
    lines = [event for event in job.tagged("timeout", "peer") if "operation" in event.fields]
    if len(set(map(_describe_call, lines))) < 2:
        return {}
    # A watchdog repeats its line without the rank's label as it ends the process.
    labelled = [event for event in lines if endings(job).rank_of(event) is not None]
    for event in job.in_order(labelled or lines):
        member, group = event.number("group_rank"), watchdogs(job).group_of(event)
        if member is None or group is None or event.fields["operation"] in _POINT_TO_POINT or follows_kill(job, event):
            continue
        call = _Call(member, endings(job).rank_of(event), _describe_call(event), event)
        places[group, event.fields.get("sequence", "")].append(call)
    return {place: calls for place, calls in places.items() if _is_one_group(calls)}


def _is_one_group(calls: Sequence[_Call]) -> bool:
    """If a member's number repeats, the lines come from several groups, whose calls may differ."""
    return len({call.member for call in calls}) == len(calls)


def _describe_call(event: Event) -> str:
    operation = event.fields["operation"]
    if operation in _SAME_SIZE_EVERYWHERE and "size" in event.fields:
        return f"{operation} of {event.fields['size']}"
    return operation


def _fingerprints(job: Timeline) -> _CallsByPlace:
    """Under TORCH_DISTRIBUTED_DEBUG=DETAIL, each rank prints its own call and that of one member that differs."""
    lines = [event for event in job.tagged("symmetric") if "other_call" in event.fields]
    own = [_fingerprint(each, "group_rank", "call", endings(job).rank_of(each)) for each in job.in_order(lines)]
    if not own or not _is_one_group(own):
        return {}
    is_default_group = all(call.rank == call.member for call in own) and not watchdogs(job).have_subgroups
    calls = {call.member: call for call in own}
    for event in lines:
        rank = event.number("other_rank") if is_default_group else None
        other = _fingerprint(event, "other_rank", "other_call", rank)
        calls.setdefault(other.member, other)
    return {(DEFAULT_GROUP if is_default_group else "", ""): list(calls.values())}


def _fingerprint(event: Event, member: str, call: str, rank: int | None) -> _Call:
    """`SequenceNumber=11, OpType=ALLREDUCE, TensorShape=[16]` is worded as `#11 ALLREDUCE [16]`."""
    operation = _FINGERPRINT_KEY.sub(" ", event.fields[call].replace("SequenceNumber=", "#")).strip()
    return _Call(event.number(member) or 0, rank, operation, event)


def _desync_snapshot(job: Timeline) -> _CallsByPlace:
    """Under TORCH_NCCL_DESYNC_DEBUG, a rank that times out lists the call that each member of its group has started."""
    places: defaultdict[tuple[str, str], list[_Call]] = defaultdict(list)
    lines = {(each.fields["sequence"], each.fields["started"]): each for each in job.tagged("names-started")}
    if not lines or watchdogs(job).have_subgroups:
        return {}
    for (sequence, _), event in lines.items():
        if event.fields["operation"] not in _POINT_TO_POINT:
            ranks = listed_ranks(event, "started")
            places["", sequence] += (_Call(rank, rank, event.fields["operation"], event) for rank in ranks)
    return {place: calls for place, calls in places.items() if _is_one_group(calls)}


def _new_and_running_groups(job: Timeline) -> _CallsByPlace:
    """If every rank timed out, those that waited to set up a group called one that the others did not."""
    if not any(event.name == _SET_UP_TIMEOUT for event in watchdogs(job).timeouts):
        return {}
    calls = [
        _Call(rank, rank, "a new group" if wait.name == _SET_UP_TIMEOUT else "a group already in use", wait)
        for rank, wait in endings(job).waits.items()
        if wait.name == _SET_UP_TIMEOUT or "sequence" in wait.fields
    ]
    return {(DEFAULT_GROUP, ""): calls} if len(calls) == job.placement.world_size else {}
