"""Writes an admission as the text that the engine is given, a dated line for each thing that happened.

    TIME kubernetes KIND/NAME [node=N] [rank=R] [job=present|absent|unknown] [then=started] WHAT REASON: MESSAGE
    TIME kubernetes Pod/NAME node=N uid=UID [until=TIME] Placed -:

What a line means is for the signatures in the rules' kueue.toml to say. Only MESSAGE is free text.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from gpu_attribution.blueprint.schedulers.kueue.model import Admission, ContainerRun, PodRecord, StatusNote
from gpu_attribution.blueprint.schedulers.kueue.objects import clean_word
from gpu_attribution.blueprint.schedulers.kueue.workloads import named_unhealthy

# A container's start and the Event that tells of it may be dated a moment apart.
_SAME_MOMENT = 2


def record_of(admission: Admission) -> str:
    subject, ending = f"Workload/{admission.workload}", admission.ending
    notes = list(_restart(admission))
    if ending:
        notes.append(StatusNote(ending.time, subject, ending.what, ending.reason, ending.message))
    on_node = defaultdict(list)
    for pod in admission.pods.values():
        on_node[pod.node].append(pod)
        notes += (*_stay(admission, pod), *_of_pod(admission, pod))
    unknown = _without_a_known_pod(admission)
    for note in admission.notes:
        kind, _, node = note.subject.partition("/")
        if kind == "Node":
            job = "present" if _was_there(admission, on_node[node], note.time) else "absent"
            job = "unknown" if job == "present" and node in unknown else job
            note = note._replace(subject=f"{note.subject} node={node} job={job}")
        notes.append(note)
    notes += (
        StatusNote(admission.time, f"Node/{node} node={node} job=unknown", "Assigned", "", "") for node in unknown
    )
    owner = admission.owner
    about = f"Kubernetes record of {subject} ({admission.workload_uid}) for {owner.kind}/{owner.name}"
    about += f", priority class {admission.priority_class}" if admission.priority_class else ""
    return "".join(f"{line}\n" for line in (about, *map(_line, sorted(notes))))


def _line(note: StatusNote) -> str:
    return f"{_stamp(note.time)} kubernetes {note.subject} {note.what} {note.reason or '-'}: {note.message}".rstrip()


def _stamp(time: int) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _stay(admission: Admission, pod: PodRecord) -> Iterator[StatusNote]:
    if pod.node:
        left = pod.finished or _last_stop(pod) or (pod.gone and pod.gone[1])
        subject = f"Pod/{pod.name} node={pod.node} uid={clean_word(pod.uid)}" + (
            f" until={_stamp(left)}" if left else ""
        )
        yield StatusNote(max(pod.began, admission.time), subject, "Placed", "", "")


def _last_stop(pod: PodRecord) -> int | None:
    return pod.stopped if pod.stopped and pod.stopped >= (pod.started or 0) else None


def _without_a_known_pod(admission: Admission) -> set[str]:
    """Where other pods are known, a node's own left before them, at a time that nothing tells."""
    known, ending = {pod.node for pod in admission.pods.values() if pod.node}, admission.ending
    # Kueue evicts only for a node that the job still needed.
    needed = named_unhealthy(ending.message) if ending and ending.reason == "NodeFailures" else ()
    return set(admission.assigned).difference(known, needed) if known else set()


def _of_pod(admission: Admission, pod: PodRecord) -> Iterator[StatusNote]:
    subject = f"Pod/{pod.name}" + f" node={pod.node}" * bool(pod.node) + f" rank={pod.rank}" * (pod.rank is not None)
    last_start = max(filter(None, (pod.started, *(run.started for run in pod.runs))), default=0)
    for note in (*pod.notes, *pod.waiting):
        got_over = last_start > note.time + _SAME_MOMENT if note.what == "Waiting" else last_start >= note.time
        yield note._replace(subject=subject + " then=started" * (got_over and note.what in ("Waiting", "Warning")))
    for run in pod.runs:
        if run.exit_code:
            time = run.finished or admission.end or run.started or pod.began
            text = f"{run.role} {run.container}, exit code {run.exit_code}" + f", {run.message}" * bool(run.message)
            yield StatusNote(
                time, subject, "Stopped" if _was_stopped(admission, pod, run) else "Exited", run.reason, text
            )


def _was_stopped(admission: Admission, pod: PodRecord, run: ContainerRun) -> bool:
    """Whether something other than its own process ended it."""
    if run.witnessed_end is None:
        return True
    orders = (pod.deleted, pod.stopped, admission.end and admission.end + 1)
    return any(order and (run.started or 0) <= order <= run.witnessed_end for order in orders)


def _was_there(admission: Admission, pods: Sequence[PodRecord], time: int) -> bool:
    """Whether the job still had work on a node. Nodes are shut down and rebooted soon after their pods have left."""
    ended = admission.end is not None and time > admission.end
    if not pods:
        return not ended
    for pod in pods:
        # A kubelet that stopped a pod, or saw it end, was alive until the pod was done with it.
        done = min(filter(None, (pod.finished, _last_stop(pod))), default=None)
        last_seen, missed = pod.gone or (time, time)
        if pod.began <= time <= (last_seen if ended else missed) and (done is None or done > time):
            return True
    return False


def _restart(admission: Admission) -> Iterator[StatusNote]:
    """When the job began anew, if all of its last containers started after one before them had ended."""
    spans = [
        (run.started, min(filter(None, (run.finished, pod.deleted, pod.gone and pod.gone[0])), default=None))
        for pod in admission.pods.values()
        for run in pod.runs
        if run.started and run.role == "container"
    ]
    last_start = max((start for start, _ in spans), default=0)
    anew = min((start for start, end in spans if end is None or end >= last_start), default=0)
    if any(end is not None and end <= anew for _, end in spans):
        yield StatusNote(
            anew, f"Workload/{admission.workload}", "Restarted", "", "every container had been started anew"
        )
