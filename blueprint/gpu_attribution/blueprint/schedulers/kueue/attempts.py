"""Turns a job's admissions into attempts: their state, their pods, and which of their evidence is already gone."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import partial

from gpu_attribution.blueprint.core import connectors
from gpu_attribution.blueprint.core.settings.backends import KUEUE
from gpu_attribution.blueprint.schedulers.kueue.model import Admission, Ending, PodRecord
from gpu_attribution.blueprint.schedulers.kueue.record_text import format_record
from gpu_attribution.blueprint.schedulers.kueue.workloads import POD_KEYS
from gpu_attribution.engine import Coverage, Workload
from gpu_attribution.engine.model.diagnosis import CoverageStatus
from gpu_attribution.engine.text.wording import plural

SUCCEEDED = "SUCCEEDED"

_STATE_BY_EVICTION = {
    "Preempted": "PREEMPTED",
    "Deactivated": "CANCELLED",
    "DeactivatedDueToMaximumExecutionTimeExceeded": "DEADLINE",
    "DeactivatedDueToRequeuingLimitExceeded": "FAILED",
    "NodeFailures": "FAILED",
    "PodsReadyTimeout": "FAILED",
}
_STATE_BY_FINISH = {"Succeeded": SUCCEEDED, "OwnerNotFound": "CANCELLED", "OutOfSync": "EVICTED"}
_STATE_BY_VANISHING = {"Succeeded": SUCCEEDED, "Failed": "FAILED", "Deleted": "CANCELLED"}
# A group of pods finishes as Succeeded even if none of them did.
_GROUP_RESULT = re.compile(r"Pods succeeded: (\d+)/(\d+)")
# How an owner shows success and failure: in its conditions, or in the reasons of its Events.
_SUCCESSES = {"Complete=True", "Completed=True", "Succeeded=True", "Completed", "AllJobsCompleted"}
_FAILURES = {"Failed=True", "BackoffLimitExceeded", "DeadlineExceeded", "FailedJobs", "ReachedMaxRestarts"}
# Events this recent have surely not expired, since they are kept for an hour.
_EVENTS_COMPLETE_SECONDS = 1800
# The default of the API server's --event-ttl.
_EVENT_TTL_SECONDS = 3600
_note = partial(Coverage, collector=KUEUE)


def to_attempt(admissions: Sequence[Admission], index: int, cluster: str, *, ask_kubelets: bool) -> connectors.Attempt:
    admission, state = admissions[index], state_of(admissions[index])
    starts = [_to_datetime(each.start) for each in admissions]
    # A job that succeeded may have replaced failed pods, whose logs would make it look like a failure.
    pods = [pod for pod in admission.pods.values() if pod.node and (state != SUCCEEDED or _succeeded(pod))]
    workload = Workload(
        # The id uses the owner's name, whichever name the job was asked for by.
        id=f"{admission.namespace}/{admission.owner.name}",
        attempt=index + 1,
        cluster=cluster,
        scheduler=KUEUE,
        name=admission.owner.name,
        account=admission.namespace,
        partition=admission.queue,
        state=state,
        start=starts[index],
        end=_to_datetime(admission.end),
        nodes=tuple(admission.nodes),
        gpus_per_node=_gpus_per_node(admission),
        gpu_count=admission.gpus or None,
    )
    return connectors.Attempt(
        workload=workload,
        next_start=next(filter(None, starts[index + 1 :]), None),
        all_starts=tuple(filter(None, starts)),
        placeholders={"raw_job_id": admission.workload},
        records={"kubernetes": format_record(admission)},
        coverage=() if state == "PENDING" else tuple(_coverage(admissions, admission, state)),
        pods=tuple(_to_pod(admission, pod, ask_kubelets, state) for pod in sorted(pods, key=_failure_order)),
        segment=_slice_in_nodes(admission),
    )


def state_of(admission: Admission) -> str:
    """The job state for how an admission ended, in the words that are used for every scheduler."""
    ending = admission.ending
    if ending is None:
        return "RUNNING" if admission.start else "PENDING"
    if ending.what == "Evicted":
        return _STATE_BY_EVICTION.get(ending.reason, "EVICTED")
    if ending.what == "Vanished":
        state = _STATE_BY_VANISHING.get(ending.reason, "DELETED")
    elif (group := _GROUP_RESULT.match(ending.message)) and group[1] != group[2]:
        state = "FAILED"
    else:
        state = _STATE_BY_FINISH.get(ending.reason, "FAILED" if ending.reason.startswith("Failed") else "ENDED")
    timed_out = any(note.reason == "DeadlineExceeded" for note in admission.notes)
    return "DEADLINE" if state == "FAILED" and timed_out else state


def ending_of_vanished(admission: Admission, last_seen: int, now: int) -> Ending:
    """Infers the ending of a Workload that was deleted, or that finished and expired, between two looks."""
    own = [note for note in admission.notes if note.subject == f"{admission.owner.kind}/{admission.owner.name}"]
    for reason, markers in (("Succeeded", _SUCCESSES), ("Failed", _FAILURES)):
        if note := next((note for note in own if markers & {note.what, note.reason}), None):
            return Ending(note.time, "Vanished", reason, note.message)
    pods = admission.pods.values()
    # A group of pods that has failed waits for replacements until it is deleted.
    if all(pod.finished for pod in pods) and any(run.exit_code for pod in pods for run in pod.runs):
        return Ending(max(pod.finished or 0 for pod in pods), "Vanished", "Failed", "its pods had failed")
    stops = [pod.stopped for pod in pods if pod.stopped and pod.stopped >= last_seen]
    finished = any(note.reason == "FinishedWorkload" for note in own)
    if stops and not (finished or admission.gaps) and now - last_seen < _EVENTS_COMPLETE_SECONDS:
        return Ending(min(stops), "Vanished", "Deleted", "it was deleted while its pods ran")
    return Ending(max(admission.time, last_seen), "Vanished", "Unknown", exact=False)


def _slice_in_nodes(admission: Admission) -> int | None:
    """The slice size in nodes. Kueue counts it in pods, several of which may share a node."""
    sharing = Counter(pod.node for pod in admission.pods.values() if pod.node and pod.gpus and not pod.gone)
    return admission.slice_size and max(1, admission.slice_size // max(sharing.values(), default=1))


def _to_datetime(time: int | None) -> datetime | None:
    return None if time is None else datetime.fromtimestamp(time, UTC)


def _succeeded(pod: PodRecord) -> bool:
    return not pod.gone and not any(run.exit_code for run in {run.container: run for run in pod.runs}.values())


def _failure_order(pod: PodRecord) -> tuple[bool, int, int, str]:
    """A sort key that puts the pods that failed first at the front."""
    failures = [run.finished for run in pod.runs if run.exit_code and run.finished]
    return not failures, min(failures, default=0), pod.index or 0, pod.name


def _to_pod(admission: Admission, pod: PodRecord, ask_kubelets: bool, state: str) -> connectors.Pod:
    missing = None
    if pod.gone:
        missing = "deleted"
    elif pod.node in admission.unreachable:
        missing = "on a node that is gone or silent"
    elif not ask_kubelets:
        missing = "not asked for (kueue.pod_logs)"
    logs = []
    for container, has_previous in pod.logs.items():
        runs = [run for run in pod.runs if run.container == container][::-1]
        wanted = runs[: 2 if has_previous and state != SUCCEEDED else 1]
        logs += [connectors.PodLog(container, age > 0, _to_datetime(run.started)) for age, run in enumerate(wanted)]
    began = datetime.fromtimestamp(pod.began, UTC)
    return connectors.Pod(pod.name, pod.node or "", began, pod.rank, tuple(logs), missing)


def _gpus_per_node(admission: Admission) -> int | None:
    gpus: Counter[str | None] = Counter()
    for pod in admission.pods.values():
        gpus[pod.node] += pod.gpus
    if gpus.total() > admission.gpus:  # pods that replaced others have been counted twice
        return None
    counts = set(gpus.values())
    return (counts.pop() or None) if len(counts) == 1 else None


def _coverage(admissions: Sequence[Admission], admission: Admission, state: str) -> Iterator[Coverage]:
    gone = [] if state == SUCCEEDED else list(_describe_losses(admission))
    status: CoverageStatus = "partial" if gone or admission.gaps else "ok"
    if any(admission.gaps.values()):  # a temporary failure, so the job is diagnosed again
        status = "error"
    yield _note(status=status, error="; ".join([*admission.gaps, *gone]) or None)
    evicted = sum(bool(each.ending and each.ending.what == "Evicted") for each in admissions)
    if (unrecorded := admissions[-1].evictions - evicted) > 0:
        error = f"Kueue counts {plural(unrecorded, 'eviction')} with no record left; attempts are numbered without them"
        yield _note(status="empty", source="earlier attempts", error=error)
    if state != SUCCEEDED and admission.end and admission.first_seen > admission.end + _EVENT_TTL_SECONDS:
        error = "Events last an hour by default, and this attempt was first looked at later than that"
        yield _note(status="empty", source="events", error=error)


def _describe_losses(admission: Admission) -> Iterator[str]:
    ending = admission.ending
    if admission.start is None:
        if ending and ending.what == "Evicted":
            yield "its start, pods and nodes were cleared by the eviction before `attribution sweep` recorded them"
    elif admission.owner.kind not in POD_KEYS:
        yield f"the pods of a {admission.owner.kind} are not looked for"
    elif ending and not admission.pods and not admission.gaps:
        lost = "logs" if admission.assigned else "logs and placement"
        yield f"no pod is left: any were deleted, with their {lost}, before `attribution sweep --watch` recorded them"
    if ending and not ending.exact:
        how = "how and when" if ending.reason == "Unknown" else "when"
        yield f"Kubernetes no longer says {how} it ended, so its end is when it was last seen running"
