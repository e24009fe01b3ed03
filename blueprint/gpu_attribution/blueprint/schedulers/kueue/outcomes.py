"""Says how an admission ended, in the words that a job's state has everywhere else."""

import re

from gpu_attribution.blueprint.schedulers.kueue.model import Admission, Ending

SUCCEEDED = "SUCCEEDED"

_OF_EVICTION = {
    "Preempted": "PREEMPTED",
    "Deactivated": "CANCELLED",
    "DeactivatedDueToMaximumExecutionTimeExceeded": "DEADLINE",
    "DeactivatedDueToRequeuingLimitExceeded": "FAILED",
    "NodeFailures": "FAILED",
    "PodsReadyTimeout": "FAILED",
}
_OF_FINISH = {"Succeeded": SUCCEEDED, "OwnerNotFound": "CANCELLED", "OutOfSync": "EVICTED"}
_OF_VANISHING = {"Succeeded": SUCCEEDED, "Failed": "FAILED", "Deleted": "CANCELLED"}
# A group of pods finishes as Succeeded even if none of them did.
_GROUP_RESULT = re.compile(r"Pods succeeded: (\d+)/(\d+)")
# As an owner's conditions, and as the reasons of its Events.
_SUCCESSES = {"Complete=True", "Completed=True", "Succeeded=True", "Completed", "AllJobsCompleted"}
_FAILURES = {"Failed=True", "BackoffLimitExceeded", "DeadlineExceeded", "FailedJobs", "ReachedMaxRestarts"}
# Well within the hour for which Events are kept.
_EVENTS_ARE_WHOLE = 1800


def state_of(admission: Admission) -> str:
    ending = admission.ending
    if ending is None:
        return "RUNNING" if admission.start else "PENDING"
    if ending.what == "Evicted":
        return _OF_EVICTION.get(ending.reason, "EVICTED")
    if ending.what == "Vanished":
        state = _OF_VANISHING.get(ending.reason, "DELETED")
    elif (group := _GROUP_RESULT.match(ending.message)) and group[1] != group[2]:
        state = "FAILED"
    else:
        state = _OF_FINISH.get(ending.reason, "FAILED" if ending.reason.startswith("Failed") else "ENDED")
    timed_out = any(note.reason == "DeadlineExceeded" for note in admission.notes)
    return "DEADLINE" if state == "FAILED" and timed_out else state


def ending_of_vanished(admission: Admission, last_seen: int, now: int) -> Ending:
    """The Workload was deleted, or finished and expired, between two looks."""
    own = [note for note in admission.notes if note.subject == f"{admission.owner.kind}/{admission.owner.name}"]
    for reason, signs in (("Succeeded", _SUCCESSES), ("Failed", _FAILURES)):
        if note := next((note for note in own if signs & {note.what, note.reason}), None):
            return Ending(note.time, "Vanished", reason, note.message)
    pods = admission.pods.values()
    # A group of pods that has failed waits for replacements until it is deleted.
    if all(pod.finished for pod in pods) and any(run.exit_code for pod in pods for run in pod.runs):
        return Ending(max(pod.finished or 0 for pod in pods), "Vanished", "Failed", "its pods had failed")
    stops = [pod.stopped for pod in pods if pod.stopped and pod.stopped >= last_seen]
    finished = any(note.reason == "FinishedWorkload" for note in own)
    if stops and not (finished or admission.gaps) and now - last_seen < _EVENTS_ARE_WHOLE:
        return Ending(min(stops), "Vanished", "Deleted", "it was deleted while its pods ran")
    return Ending(max(admission.time, last_seen), "Vanished", "Unknown", exact=False)
