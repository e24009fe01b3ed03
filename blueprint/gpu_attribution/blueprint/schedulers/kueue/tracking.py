"""Brings the record of a Workload's admissions up to date with what the cluster shows now."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, zip_longest

from gpu_attribution.blueprint.schedulers.kueue import workloads
from gpu_attribution.blueprint.schedulers.kueue.api import Condition
from gpu_attribution.blueprint.schedulers.kueue.attempts import SUCCEEDED, ending_of_vanished, state_of
from gpu_attribution.blueprint.schedulers.kueue.model import Admission, Ending, PodRecord, StatusNote
from gpu_attribution.blueprint.schedulers.kueue.pods import add_events, drop_repeats, merge_pod, read_pod
from gpu_attribution.blueprint.schedulers.kueue.snapshot import ClusterSnapshot
from gpu_attribution.blueprint.schedulers.kueue.workloads import KueueWorkload, Selector, may_own

# An Event is dated a moment after the condition that it announces.
_EVENT_DELAY_SECONDS = 10
_PREVIOUSLY = "Previously: "
_EVICTED_EVENT = "EvictedDueTo"
# How long an admission is still tracked after its end: pods stop slowly, and a silent node is noticed late.
_AFTERMATH_SECONDS = 600
_CLOCK_SLACK_SECONDS = 2
_MAX_NOTES = 10_000
_REMOVAL_EVENTS = ("Shutdown", "RemovingNode", "DeletingNode")
_NODE_EVENTS = ("NodeNotReady", "NodeReady", "NodeNotSchedulable", *_REMOVAL_EVENTS)
# Kubelets report every 10 seconds and are checked every 5, so one outage is noticed over about this long.
_SAME_OUTAGE_SECONDS = 20


def track(
    snapshot: ClusterSnapshot, workload: KueueWorkload | None, recorded: Sequence[Admission], now: int, *, asked: bool
) -> list[Admission]:
    """Returns the updated admissions. `workload` is None if it is gone.

    Unless a user `asked` for the job, one that is running well costs no request of its own.
    """
    snapshot.gaps = {}
    events = snapshot.events()
    found = _find_admissions(workload, recorded, events.get(workload.uid, ())) if workload else list(recorded)
    if not found:
        return []
    owner = found[0].owner
    just_ended = (each for each in found if each.end is not None and not is_settled(each))
    in_detail = asked or workload is None or any(state_of(each) != SUCCEEDED for each in just_ended)
    resource = snapshot.owner(owner) if in_detail or owner.kind == "RayJob" else None
    pods = _list_pods(snapshot, found, workload, workloads.pod_selectors(owner, resource))
    uids = {found[0].workload_uid} if owner.kind == "Pod" else {found[0].workload_uid, owner.uid}
    notes = [note for uid in uids for note in events.get(uid, ())]
    if resource:
        notes += workloads.owner_notes(owner, resource)

    for admission, next_admission in zip_longest(found, found[1:]):
        until = next_admission.time if next_admission else None
        if workload:
            _copy_workload_fields(admission, workload, is_latest=next_admission is None)
        if pods is not None:
            _update_pods(admission, pods, until, now)
        for pod in admission.pods.values():
            add_events(pod, events.get(pod.uid, ()))
        node_notes = _node_notes(snapshot, admission, with_conditions=in_detail)
        _add_notes(admission, [*notes, *node_notes], until)
        admission.gaps = dict(snapshot.gaps)
        if workload is None and admission.ending is None:
            admission.ending = ending_of_vanished(admission, admission.seen, now)
        admission.first_seen, admission.seen = admission.first_seen or now, now
    return found


def is_settled(admission: Admission) -> bool:
    """Whether another look could add nothing."""
    if admission.end is None or any(admission.gaps.values()):
        return False
    return admission.seen > admission.end + _AFTERMATH_SECONDS


def _find_admissions(
    workload: KueueWorkload, recorded: Sequence[Admission], events: Sequence[StatusNote]
) -> list[Admission]:
    """Works out a Workload's admissions, oldest first.

    Its status holds only the latest, so Events and the stored record supply the rest. Recorded ones keep their start,
    which is part of their key in the store.
    """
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
    stated = filter(None, map(workload.ending, ("Evicted", "Finished")))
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
    admitted, evicted = workload.conditions.get("Admitted"), workload.ending("Evicted")
    # Reserved quota can also be evicted before anything has run, and that is no attempt.
    ran = evicted and admitted and not admitted.is_true and workload.past_seconds and admitted.time >= evicted.time
    if ran and evicted and all((each.end or 0) < evicted.time - _EVENT_DELAY_SECONDS for each in found):
        return evicted
    return None if found else workload.ending("Finished")


def _list_pods(
    snapshot: ClusterSnapshot, found: Sequence[Admission], workload: KueueWorkload | None, selectors: Sequence[Selector]
) -> list[PodRecord] | None:
    """The job's pods. None if they could not be listed, which does not mean that they are gone."""
    owner, lists = found[0].owner, list(map(snapshot.pods, selectors))
    if any(each is None for each in lists):
        return None
    pod_sets = workload.pod_sets if workload else ()
    resources = chain.from_iterable(each or () for each in lists)
    pods = [read_pod(resource, owner.kind, pod_sets) for resource in resources if may_own(owner, resource)]
    # Once the Workload is gone, a new pod belongs to a later job of the same name.
    known = {uid for admission in found for uid in admission.pods}
    return [pod for pod in pods if workload or pod.uid in known]


def _copy_workload_fields(admission: Admission, workload: KueueWorkload, *, is_latest: bool) -> None:
    admission.queue, admission.priority_class = workload.queue, workload.priority_class
    admission.gpus = admission.gpus or sum(count * gpus for count, gpus in workload.pod_sets)
    admission.evictions = sum(workload.evictions.values())
    admitted = workload.true_condition("Admitted")
    # After an eviction, the assignment is cleared, or is that of the next admission.
    current = workload.nodes if is_latest and admitted and admitted.time == admission.start else ()
    admission.assigned = list(dict.fromkeys([*admission.assigned, *current, *admission.unhealthy_nodes]))


def _began_in(admission: Admission, pod: PodRecord) -> bool:
    if admission.start is None:
        return False
    return admission.start - _CLOCK_SLACK_SECONDS <= pod.began <= (admission.end or pod.began)


def _update_pods(admission: Admission, pods: Sequence[PodRecord], until: int | None, now: int) -> None:
    own = (pod for pod in pods if pod.uid in admission.pods or _began_in(admission, pod))
    present = {pod.uid: merge_pod(admission.pods.get(pod.uid), pod) for pod in own}
    for pod in admission.pods.values():
        if pod.uid not in present:
            pod.gone = pod.gone or (admission.seen, now)
    admission.pods |= present
    # Pods are listed after Workloads, so an earlier look may have recorded the next admission's pods in this one.
    if until:
        admission.pods = {uid: pod for uid, pod in admission.pods.items() if pod.began < until - _CLOCK_SLACK_SECONDS}


def _node_notes(snapshot: ClusterSnapshot, admission: Admission, *, with_conditions: bool) -> list[StatusNote]:
    nodes = admission.nodes
    if not nodes:
        return []
    events = snapshot.node_events()
    all_events = chain.from_iterable(events.get(node, ()) for node in nodes)
    notes = [event for event in all_events if event.what == "Warning" or event.reason in _NODE_EVENTS]
    notes += list(_shared_outage_notes(notes, events))
    if not with_conditions:
        return notes
    admission.unreachable = []
    for node, conditions in snapshot.nodes(nodes).items():
        if conditions is None or ("Ready" in conditions and conditions["Ready"].status == "Unknown"):
            admission.unreachable.append(node)
        notes += [each.as_note(f"Node/{node}") for each in (conditions or {}).values() if _is_notable(each)]
    return notes


def _shared_outage_notes(own: Sequence[StatusNote], events: Mapping[str, Sequence[StatusNote]]) -> Iterator[StatusNote]:
    """Notes how many of the cluster's nodes went silent with each of the job's, apart from autoscaled ones."""
    losses = [note for note in own if note.reason == "NodeNotReady"]
    if not losses:
        return
    staying = (notes for notes in events.values() if not any(note.reason in _REMOVAL_EVENTS for note in notes))
    silences = sorted((note.time, note.subject) for notes in staying for note in notes if note.reason == "NodeNotReady")
    for loss in losses:
        first = bisect_left(silences, (loss.time - _SAME_OUTAGE_SECONDS,))
        last = bisect_left(silences, (loss.time + _SAME_OUTAGE_SECONDS + 1,))
        count = len({loss.subject, *(node for _, node in silences[first:last])})
        if count > 1:
            yield StatusNote(loss.time, loss.subject, "Silent", "Together", f"{count} of the cluster's nodes")


def _is_notable(condition: Condition) -> bool:
    """Most conditions name a problem, and matter when true. Those that name readiness matter when false."""
    if condition.type == "Ready":
        return True
    return condition.status == ("False" if condition.type.endswith(("Ready", "Healthy")) else "True")


def _add_notes(admission: Admission, notes: Iterable[StatusNote], until: int | None) -> None:
    opens, closes = admission.time, admission.end + _AFTERMATH_SECONDS if admission.end else None
    recent = (note for note in (*admission.notes, *notes) if opens <= note.time <= (closes or note.time))
    own = (note for note in recent if until is None or note.time < until)
    admission.notes = drop_repeats(own, _MAX_NOTES)
