"""Brings the record of a Workload's admissions up to date with what the cluster shows now."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest

from gpu_attribution.blueprint.schedulers.kueue import owners
from gpu_attribution.blueprint.schedulers.kueue.history import admissions_of
from gpu_attribution.blueprint.schedulers.kueue.model import Admission, PodRecord, StatusNote
from gpu_attribution.blueprint.schedulers.kueue.objects import Condition
from gpu_attribution.blueprint.schedulers.kueue.outcomes import SUCCEEDED, ending_of_vanished, state_of
from gpu_attribution.blueprint.schedulers.kueue.owners import Selector, may_own
from gpu_attribution.blueprint.schedulers.kueue.pods import add_events, merged, read_pod, thinned
from gpu_attribution.blueprint.schedulers.kueue.snapshot import ClusterSnapshot
from gpu_attribution.blueprint.schedulers.kueue.workloads import KueueWorkload, named_unhealthy

# Pods take a while to stop, and Kubernetes to notice a silent node.
_AFTERMATH = 600
_CLOCK_SLACK = 2
_MOST_NOTES = 10_000
_LEAVING = ("Shutdown", "RemovingNode", "DeletingNode")
_NODE_EVENTS = ("NodeNotReady", "NodeReady", "NodeNotSchedulable", *_LEAVING)
# Kubelets report every 10 seconds and are checked every 5, so one outage is noticed over about this long.
_TOGETHER = 20


def track(
    survey: ClusterSnapshot, workload: KueueWorkload | None, recorded: Sequence[Admission], now: int, *, asked: bool
) -> list[Admission]:
    """`workload` is None once it is gone. Unless someone `asked`, a job that is doing well costs no read of its own."""
    survey.gaps = {}
    events = survey.events()
    found = admissions_of(workload, recorded, events.get(workload.uid, ())) if workload else list(recorded)
    if not found:
        return []
    owner = found[0].owner
    in_detail = asked or workload is None or any(map(_is_a_recent_failure, found))
    thing = survey.owner(owner) if in_detail or owner.kind == "RayJob" else None
    pods = _pods(survey, found, workload, owners.selectors_of(owner, thing))
    uids = {found[0].workload_uid} if owner.kind == "Pod" else {found[0].workload_uid, owner.uid}
    notes = [note for uid in uids for note in events.get(uid, ())]
    notes += owners.notes_of(owner, thing) if thing else ()

    for admission, following in zip_longest(found, found[1:]):
        until = following.time if following else None
        if workload:
            _describe(admission, workload, is_latest=following is None)
        if pods is not None:
            _place(admission, pods, until, now)
        for pod in admission.pods.values():
            add_events(pod, events.get(pod.uid, ()))
        of_nodes = _node_notes(survey, admission, with_conditions=in_detail)
        _add_notes(admission, [*notes, *of_nodes], until)
        admission.gaps = dict(survey.gaps)
        if workload is None and admission.ending is None:
            admission.ending = ending_of_vanished(admission, admission.seen, now)
        admission.first_seen, admission.seen = admission.first_seen or now, now
    return found


def is_settled(admission: Admission) -> bool:
    """Whether another look could add nothing."""
    return (
        admission.end is not None and admission.seen > admission.end + _AFTERMATH and not any(admission.gaps.values())
    )


def _is_a_recent_failure(admission: Admission) -> bool:
    return admission.end is not None and not is_settled(admission) and state_of(admission) != SUCCEEDED


def _pods(
    survey: ClusterSnapshot, found: Sequence[Admission], workload: KueueWorkload | None, selectors: Sequence[Selector]
) -> list[PodRecord] | None:
    """None if they could not be listed, which does not mean that they are gone."""
    owner, lists = found[0].owner, list(map(survey.pods, selectors))
    if any(each is None for each in lists):
        return None
    pod_sets = workload.pod_sets if workload else ()
    pods = [read_pod(thing, owner.kind, pod_sets) for each in lists for thing in each or () if may_own(owner, thing)]
    # With the Workload gone, a pod that is new is of a later job with the same name.
    known = {uid for admission in found for uid in admission.pods}
    return [pod for pod in pods if workload or pod.uid in known]


def _describe(admission: Admission, workload: KueueWorkload, *, is_latest: bool) -> None:
    admission.queue, admission.priority_class = workload.queue, workload.priority_class
    admission.gpus = admission.gpus or sum(count * gpus for count, gpus in workload.pod_sets)
    admission.evictions = sum(workload.evictions.values())
    admitted, ending = workload.holding("Admitted"), admission.ending
    # After an eviction, the assignment is cleared, or is that of the next admission.
    current = workload.nodes if is_latest and admitted and admitted.time == admission.start else ()
    named = named_unhealthy(ending.message) if ending and ending.reason == "NodeFailures" else ()
    admission.assigned = list(dict.fromkeys([*admission.assigned, *current, *named]))


def _began_in(admission: Admission, pod: PodRecord) -> bool:
    return admission.start is not None and admission.start - _CLOCK_SLACK <= pod.began <= (admission.end or pod.began)


def _place(admission: Admission, pods: Sequence[PodRecord], until: int | None, now: int) -> None:
    own = (pod for pod in pods if pod.uid in admission.pods or _began_in(admission, pod))
    present = {pod.uid: merged(admission.pods.get(pod.uid), pod) for pod in own}
    for pod in admission.pods.values():
        if pod.uid not in present:
            pod.gone = pod.gone or (admission.seen, now)
    admission.pods |= present
    # Pods are listed after Workloads, so an earlier look may have taken the next admission's for this one's.
    if until:
        admission.pods = {uid: pod for uid, pod in admission.pods.items() if pod.began < until - _CLOCK_SLACK}


def _node_notes(survey: ClusterSnapshot, admission: Admission, *, with_conditions: bool) -> list[StatusNote]:
    if not (nodes := admission.nodes):
        return []
    events = survey.node_events()
    notes = [e for node in nodes for e in events.get(node, ()) if e.what == "Warning" or e.reason in _NODE_EVENTS]
    notes += list(_silent_together(notes, events))
    if not with_conditions:
        return notes
    admission.unreachable = []
    for node, conditions in survey.nodes(nodes).items():
        if conditions is None or ("Ready" in conditions and conditions["Ready"].status == "Unknown"):
            admission.unreachable.append(node)
        for each in filter(_is_notable, (conditions or {}).values()):
            notes.append(StatusNote(each.time, f"Node/{node}", f"{each.type}={each.status}", each.reason, each.message))
    return notes


def _silent_together(own: Sequence[StatusNote], events: Mapping[str, Sequence[StatusNote]]) -> Iterator[StatusNote]:
    """How many of the cluster's nodes went with each of the job's. Those that an autoscaler took do not count."""
    if not (losses := [note for note in own if note.reason == "NodeNotReady"]):
        return
    staying = (notes for notes in events.values() if not any(note.reason in _LEAVING for note in notes))
    silences = sorted((note.time, note.subject) for notes in staying for note in notes if note.reason == "NodeNotReady")
    for loss in losses:
        first, last = (bisect_left(silences, (time,)) for time in (loss.time - _TOGETHER, loss.time + _TOGETHER + 1))
        if (count := len({loss.subject, *(node for _, node in silences[first:last])})) > 1:
            yield StatusNote(loss.time, loss.subject, "Silent", "Together", f"{count} of the cluster's nodes")


def _is_notable(condition: Condition) -> bool:
    """Most conditions name a problem; those named for readiness are one when false."""
    if condition.type == "Ready":
        return True
    return condition.status == ("False" if condition.type.endswith(("Ready", "Healthy")) else "True")


def _add_notes(admission: Admission, notes: Iterable[StatusNote], until: int | None) -> None:
    opens, closes = admission.time, admission.end + _AFTERMATH if admission.end else None
    own = (
        note
        for note in (*admission.notes, *notes)
        if opens <= note.time <= (closes or note.time) and (until is None or note.time < until)
    )
    admission.notes = thinned(own, _MOST_NOTES)
