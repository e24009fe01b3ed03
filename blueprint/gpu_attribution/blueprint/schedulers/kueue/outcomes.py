"""Maps how an admission ended to a job state, in the words that are used for every scheduler."""

import re

from gpu_attribution.blueprint.schedulers.kueue.model import Admission, Ending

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


def state_of(admission: Admission) -> str:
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
