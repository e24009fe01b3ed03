"""Works out a Workload's admissions. Its status holds only the latest, so Events and the record supply the others."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from gpu_attribution.blueprint.schedulers.kueue.model import Admission, Ending, StatusNote
from gpu_attribution.blueprint.schedulers.kueue.workloads import KueueWorkload

# An Event is dated a moment after the condition that it announces.
_EVENT_DELAY = 10
_PREVIOUSLY = "Previously: "
_EVICTED_EVENT = "EvictedDueTo"


def admissions_of(
    workload: KueueWorkload, recorded: Sequence[Admission], events: Sequence[StatusNote]
) -> list[Admission]:
    """Oldest first. Those that were recorded keep their start, which is a part of their key."""
    known = {each.start: each for each in recorded if each.start}
    starts = _starts(workload, list(known), events)
    endings = _endings(workload, events)
    found = [each for each in recorded if not each.start]
    for start, following in zip_longest(starts, starts[1:]):
        admission = known.get(start) or _new(workload, start)
        if not (admission.ending and admission.ending.exact):
            own = (each for each in endings if start <= each.time and (following is None or each.time <= following))
            # An admission may follow an eviction within the second, and is not ended by it.
            ending = next((each for each in own if not (found and _repeats(found[-1].ending, each))), None)
            admission.ending = ending or admission.ending or _unseen_ending(workload, admission, following)
        found.append(admission)
    if ending := _ending_with_no_start(workload, found):
        found.append(_new(workload, None, ending))
    return sorted(found, key=lambda admission: admission.time)


def _new(workload: KueueWorkload, start: int | None, ending: Ending | None = None) -> Admission:
    return Admission(
        workload.namespace, workload.name, workload.uid, workload.owner, start, ending, slice_size=workload.slice_size
    )


def _repeats(before: Ending | None, ending: Ending) -> bool:
    if before is None or (before.what, before.reason) != (ending.what, ending.reason):
        return False
    return abs(ending.time - before.time) <= 1


def _starts(workload: KueueWorkload, recorded: list[int], events: Sequence[StatusNote]) -> list[int]:
    admitted = workload.conditions.get("Admitted")
    if admitted is None:
        return sorted(recorded)
    starts = {*recorded, admitted.time} if admitted.holds else set(recorded)
    # Events were listed after the Workload, and may be ahead of it.
    told = [each.time for each in events if each.reason == "Admitted" and each.time < admitted.time]
    released = _first_release(workload)
    for start in [*([released - (workload.past_seconds or 0)] if released else []), *told]:
        if all(abs(start - other) > _EVENT_DELAY for other in starts):
            starts.add(start)
    return sorted(starts)


def _first_release(workload: KueueWorkload) -> int | None:
    """When quota was given back, if that happened just once. The time accumulated is then that admission's."""
    admitted, requeued = workload.conditions["Admitted"], workload.holding("Requeued")
    if workload.past_seconds is None or sum(workload.evictions.values()) != 1:
        return None
    if not admitted.holds:
        return admitted.time
    # After other evictions, it is requeued only once a back-off or a stop is over.
    return requeued.time if requeued and requeued.reason in ("Preempted", "NodeFailures") else None


def _endings(workload: KueueWorkload, events: Sequence[StatusNote]) -> list[Ending]:
    stated = [
        Ending(condition.time, name, condition.reason, condition.message)
        for name in ("Evicted", "Finished")
        if (condition := workload.holding(name))
    ]
    told = [
        Ending(each.time, "Evicted", each.reason.removeprefix(_EVICTED_EVENT), each.message)
        for each in events
        if each.reason.startswith(_EVICTED_EVENT)
    ]
    return sorted([*stated, *told], key=lambda ending: ending.time)


def _unseen_ending(workload: KueueWorkload, admission: Admission, following: int | None) -> Ending | None:
    """For one that is over, although no condition or Event still says when."""
    admitted = workload.conditions.get("Admitted")
    if following is None and (admitted is None or admitted.holds):
        return None
    start, over = admission.time, following or (admitted.time if admitted else 0)
    reason, message = next(_earlier_eviction(workload, start, following), ("Unknown", ""))
    released = _first_release(workload) if admitted else None
    if released and start <= released <= over:
        return Ending(released, "Evicted", reason, message)
    # The earliest that it can have been: a later end would take in what other jobs then did on its nodes.
    return Ending(max(start, min(admission.seen, over)), "Evicted", reason, message, exact=False)


def _earlier_eviction(workload: KueueWorkload, start: int, following: int | None) -> Iterator[tuple[str, str]]:
    """A new reservation turns Evicted false. That keeps the message, but overwrites the reason and the time."""
    evicted = workload.conditions.get("Evicted")
    sole = next(iter(workload.evictions)) if len(workload.evictions) == 1 else None
    if evicted and evicted.message.startswith(_PREVIOUSLY) and start <= evicted.time <= (following or evicted.time):
        message = evicted.message.removeprefix(_PREVIOUSLY)
        yield "Preempted" if message.startswith("Preempted ") else sole or "Unknown", message
    if sole:
        yield sole, ""


def _ending_with_no_start(workload: KueueWorkload, found: Sequence[Admission]) -> Ending | None:
    admitted, evicted = workload.conditions.get("Admitted"), workload.holding("Evicted")
    # Quota that was reserved may be taken back too, before anything has run.
    ran = evicted and admitted and not admitted.holds and workload.past_seconds and admitted.time >= evicted.time
    if ran and evicted and all((each.end or 0) < evicted.time - _EVENT_DELAY for each in found):
        return Ending(evicted.time, "Evicted", evicted.reason, evicted.message)
    if not found and (finished := workload.holding("Finished")):
        return Ending(finished.time, "Finished", finished.reason, finished.message)
    return None
