"""Formats an admission as the text that the engine reads, with a dated line for each thing that happened.

    TIME kubernetes KIND/NAME [node=N] [rank=R] [job=present|absent|unknown] [then=started] WHAT REASON: MESSAGE
    TIME kubernetes Pod/NAME node=N uid=UID [until=TIME] Placed -:

The signatures in the rules' kueue.toml say what each line means. Only MESSAGE is free text.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpu_attribution.blueprint.schedulers.kueue.api import clean_word
from gpu_attribution.blueprint.schedulers.kueue.model import Admission, ContainerRun, PodRecord, StatusNote
from gpu_attribution.engine.text.clock import iso_time

# A container's start and the Event that reports it may be dated a moment apart.
_SAME_MOMENT_SECONDS = 2


def format_record(admission: Admission) -> str:
    subject, ending = f"Workload/{admission.workload}", admission.ending
    notes = list(_restart_notes(admission))
    if ending:
        notes.append(StatusNote(ending.time, subject, ending.what, ending.reason, ending.message))
    on_node = defaultdict(list)
    for pod in admission.pods.values():
        on_node[pod.node].append(pod)
        notes += _pod_notes(admission, pod)
    unknown = _nodes_without_known_pod(admission)
    for note in admission.notes:
        kind, _, node = note.subject.partition("/")
        if kind == "Node":
            job = "present" if _had_work_on_node(admission, on_node[node], note.time) else "absent"
            job = "unknown" if job == "present" and node in unknown else job
            note = note._replace(subject=f"{note.subject} node={node} job={job}")
        notes.append(note)
    for node in unknown:
        notes.append(StatusNote(admission.time, f"Node/{node} node={node} job=unknown", "Assigned", "", ""))
    owner = admission.owner
    about = f"Kubernetes record of {subject} ({admission.workload_uid}) for {owner.kind}/{owner.name}"
    about += f", priority class {admission.priority_class}" if admission.priority_class else ""
    return "".join(f"{line}\n" for line in (about, *map(_format_line, sorted(notes))))


def _format_line(note: StatusNote) -> str:
    time, reason = iso_time(note.time), note.reason or "-"
    return f"{time} kubernetes {note.subject} {note.what} {reason}: {note.message}".rstrip()


def _last_stop(pod: PodRecord) -> int | None:
    return pod.stopped if pod.stopped and pod.stopped >= (pod.started or 0) else None


def _nodes_without_known_pod(admission: Admission) -> set[str]:
    """The assigned nodes with no recorded pod. If other pods are known, theirs left earlier, at an unknown time."""
    known = {pod.node for pod in admission.pods.values() if pod.node}
    # Kueue evicts a job only for a node that the job still needed.
    return set(admission.assigned).difference(known, admission.unhealthy_nodes) if known else set()


def _pod_notes(admission: Admission, pod: PodRecord) -> Iterator[StatusNote]:
    subject = f"Pod/{pod.name}"
    if pod.node:
        subject += f" node={pod.node}"
        left = pod.finished or _last_stop(pod) or (pod.gone and pod.gone[1])
        placement = f"{subject} uid={clean_word(pod.uid)}" + (f" until={iso_time(left)}" if left else "")
        yield StatusNote(max(pod.began, admission.time), placement, "Placed", "", "")
    if pod.rank is not None:
        subject += f" rank={pod.rank}"
    last_start = max(filter(None, (pod.started, *(run.started for run in pod.runs))), default=0)
    for note in (*pod.notes, *pod.waiting):
        if note.what == "Waiting":
            recovered = last_start > note.time + _SAME_MOMENT_SECONDS
        else:
            recovered = note.what == "Warning" and last_start >= note.time
        yield note._replace(subject=f"{subject} then=started" if recovered else subject)
    for run in pod.runs:
        if run.exit_code:
            time = run.finished or admission.end or run.started or pod.began
            what = "Stopped" if _was_stopped(admission, pod, run) else "Exited"
            text = f"{run.role} {run.container}, exit code {run.exit_code}"
            yield StatusNote(time, subject, what, run.reason, f"{text}, {run.message}" if run.message else text)


def _was_stopped(admission: Admission, pod: PodRecord, run: ContainerRun) -> bool:
    """Whether something other than its own process ended the container."""
    if run.observed_end is None:
        return True
    stop_requests = (pod.deleted, pod.stopped, admission.end and admission.end + 1)
    return any(request and (run.started or 0) <= request <= run.observed_end for request in stop_requests)


def _had_work_on_node(admission: Admission, pods: Sequence[PodRecord], time: int) -> bool:
    """Whether the job still had work on a node. Nodes are shut down and rebooted soon after their pods have left."""
    ended = admission.end is not None and time > admission.end
    if not pods:
        return not ended
    for pod in pods:
        # If the kubelet stopped a pod or saw it end, the node was alive for as long as the pod needed it.
        done = min(filter(None, (pod.finished, _last_stop(pod))), default=None)
        last_seen, missed = pod.gone or (time, time)
        if pod.began <= time <= (last_seen if ended else missed) and (done is None or done > time):
            return True
    return False


def _restart_notes(admission: Admission) -> Iterator[StatusNote]:
    """Notes when the job restarted: if all of its last containers started after an earlier one had ended."""
    spans = []
    for pod in admission.pods.values():
        for run in pod.runs:
            if run.started and run.role == "container":
                end = min(filter(None, (run.finished, pod.deleted, pod.gone and pod.gone[0])), default=None)
                spans.append((run.started, end))
    last_start = max((start for start, _ in spans), default=0)
    restart = min((start for start, end in spans if end is None or end >= last_start), default=0)
    if any(end is not None and end <= restart for _, end in spans):
        subject = f"Workload/{admission.workload}"
        yield StatusNote(restart, subject, "Restarted", "", "every container had been started anew")
