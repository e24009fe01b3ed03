"""Works out a Workload's admissions. Its status holds only the latest, so Events and stored records supply the rest."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from gpu_attribution.blueprint.schedulers.kueue.model import Admission, Ending, StatusNote
from gpu_attribution.blueprint.schedulers.kueue.workloads import KueueWorkload

# An Event is dated a moment after the condition that it announces.
_EVENT_DELAY_SECONDS = 10
_PREVIOUSLY = "Previously: "
_EVICTED_EVENT = "EvictedDueTo"


def admissions_of(
    workload: KueueWorkload, recorded: Sequence[Admission], events: Sequence[StatusNote]
) -> list[Admission]:
    """The admissions, oldest first. Recorded ones keep their start, which is part of their key in the store."""
    known = {each.start: each for each in recorded if each.start}
    starts = _find_starts(workload, list(known), events)
    endings = _find_endings(workload, events)
    found = [each for each in recorded if not each.start]
    for start, next_start in zip_longest(starts, starts[1:]):
        admission = known.get(start) or _new_admission(workload, start)
        if not (admission.ending and admission.ending.exact):
            own = (each for each in endings if start <= each.time and (next_start is None or each.time <= next_start))
            # An admission may start in the same second as the previous one's eviction, which must not end it too.
            ending = next((each for each in own if not (found and _is_same_ending(found[-1].ending, each))), None)
            admission.ending = ending or admission.ending or _infer_ending(workload, admission, next_start)
        found.append(admission)
    if ending := _ending_with_no_start(workload, found):
        found.append(_new_admission(workload, None, ending))
    return sorted(found, key=lambda admission: admission.time)


def _new_admission(workload: KueueWorkload, start: int | None, ending: Ending | None = None) -> Admission:
    return Admission(
        workload.namespace, workload.name, workload.uid, workload.owner, start, ending, slice_size=workload.slice_size
    )


def _is_same_ending(before: Ending | None, ending: Ending) -> bool:
    if before is None or (before.what, before.reason) != (ending.what, ending.reason):
        return False
    return abs(ending.time - before.time) <= 1


def _find_starts(workload: KueueWorkload, recorded: list[int], events: Sequence[StatusNote]) -> list[int]:
    admitted = workload.conditions.get("Admitted")
    if admitted is None:
        return sorted(recorded)
    starts = {*recorded, admitted.time} if admitted.is_true else set(recorded)
    # Events were listed after the Workload was read, so they may show a newer admission than it does.
    from_events = [each.time for each in events if each.reason == "Admitted" and each.time < admitted.time]
    released = _first_release(workload)
    inferred = [released - (workload.past_seconds or 0)] if released else []
    for start in [*inferred, *from_events]:
        if all(abs(start - other) > _EVENT_DELAY_SECONDS for other in starts):
            starts.add(start)
    return sorted(starts)


def _first_release(workload: KueueWorkload) -> int | None:
    """When the quota was released, if that happened just once. `past_seconds` is then that admission's length."""
    admitted, requeued = workload.conditions["Admitted"], workload.true_condition("Requeued")
    if workload.past_seconds is None or sum(workload.evictions.values()) != 1:
        return None
    if not admitted.is_true:
        return admitted.time
    # After an eviction for any other reason, the Workload is requeued only once a back-off or a stop is over.
    return requeued.time if requeued and requeued.reason in ("Preempted", "NodeFailures") else None


def _find_endings(workload: KueueWorkload, events: Sequence[StatusNote]) -> list[Ending]:
    stated = [
        Ending(condition.time, name, condition.reason, condition.message)
        for name in ("Evicted", "Finished")
        if (condition := workload.true_condition(name))
    ]
    from_events = [
        Ending(each.time, "Evicted", each.reason.removeprefix(_EVICTED_EVENT), each.message)
        for each in events
        if each.reason.startswith(_EVICTED_EVENT)
    ]
    return sorted([*stated, *from_events], key=lambda ending: ending.time)


def _infer_ending(workload: KueueWorkload, admission: Admission, next_start: int | None) -> Ending | None:
    """The ending of an admission that is over, when no condition or Event still says when it ended."""
    admitted = workload.conditions.get("Admitted")
    if next_start is None and (admitted is None or admitted.is_true):
        return None
    start, over = admission.time, next_start or (admitted.time if admitted else 0)
    reason, message = next(_earlier_eviction_reasons(workload, start, next_start), ("Unknown", ""))
    released = _first_release(workload) if admitted else None
    if released and start <= released <= over:
        return Ending(released, "Evicted", reason, message)
    # The earliest possible end is used, since a later one would take in what other jobs then did on the nodes.
    return Ending(max(start, min(admission.seen, over)), "Evicted", reason, message, exact=False)


def _earlier_eviction_reasons(workload: KueueWorkload, start: int, next_start: int | None) -> Iterator[tuple[str, str]]:
    """A new reservation sets Evicted to false, which keeps its message but overwrites its reason and time."""
    evicted = workload.conditions.get("Evicted")
    only_reason = next(iter(workload.evictions)) if len(workload.evictions) == 1 else None
    if evicted and evicted.message.startswith(_PREVIOUSLY) and start <= evicted.time <= (next_start or evicted.time):
        message = evicted.message.removeprefix(_PREVIOUSLY)
        yield "Preempted" if message.startswith("Preempted ") else only_reason or "Unknown", message
    if only_reason:
        yield only_reason, ""


def _ending_with_no_start(workload: KueueWorkload, found: Sequence[Admission]) -> Ending | None:
    admitted, evicted = workload.conditions.get("Admitted"), workload.true_condition("Evicted")
    # Reserved quota can also be evicted before anything has run, and that is no attempt.
    ran = evicted and admitted and not admitted.is_true and workload.past_seconds and admitted.time >= evicted.time
    if ran and evicted and all((each.end or 0) < evicted.time - _EVENT_DELAY_SECONDS for each in found):
        return Ending(evicted.time, "Evicted", evicted.reason, evicted.message)
    if not found and (finished := workload.true_condition("Finished")):
        return Ending(finished.time, "Finished", finished.reason, finished.message)
    return None
