"""Reads a pod and its rank, and merges what it shows now with what was recorded of it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from gpu_attribution.blueprint.schedulers.kueue import api as kube
from gpu_attribution.blueprint.schedulers.kueue.api import KubeObject, clean_word, dig, gpus_of, parse_time
from gpu_attribution.blueprint.schedulers.kueue.model import ContainerRun, PodRecord, StatusNote
from gpu_attribution.engine.model.grouping import group_by

_MAX_RUNS = 40
_MAX_NOTES = 40
_ROUTINE_WAITS = ("", "ContainerCreating", "PodInitializing")
_NOTABLE_EVENTS = ("Preempted", "Preempting", "Evicted", "TaintManagerEviction")
# With these reasons, the control plane marked the pod as failed because its kubelet no longer could.
_CONTROL_PLANE_FAILURES = ("DeletionByPodGC", "NodeLost")
_COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
# These launchers start the ranks themselves, and may number them in the order in which they arrive.
_LAUNCHER = re.compile(r"\b(?:torchrun|torch\.distributed\.(?:run|launch)|deepspeed|accelerate|mpirun|mpiexec)\b")


def read_pod(resource: KubeObject, kind: str, pod_sets: Sequence[tuple[int, int]]) -> PodRecord:
    metadata, status, conditions = resource["metadata"], resource.get("status") or {}, kube.conditions_of(resource)
    scheduled, deadline = conditions.get("PodScheduled"), parse_time(metadata.get("deletionTimestamp"))
    # A plain pod is created long before it is admitted, so the time of scheduling is preferred.
    began = scheduled.time if scheduled else parse_time(status.get("startTime") or metadata["creationTimestamp"])
    pod = PodRecord(
        name=metadata["name"],
        uid=metadata["uid"],
        node=dig(resource, "spec", "nodeName") or None,
        began=began or 0,
        gpus=kube.pod_gpus(resource),
        index=_completion_index(resource),
        rank=_global_rank(resource, kind, pod_sets),
        deleted=deadline and deadline - metadata.get("deletionGracePeriodSeconds", 0),
    )
    subject, waits = f"Pod/{pod.name}", []
    for role, container in _container_statuses(resource, pod.gpus):
        runs = list(_container_runs(role, container))
        pod.runs += runs
        if runs:
            # While a container waits to be restarted, its current log is that of its last instance.
            pod.logs[runs[0].container] = len(runs) > 1
        reason, message = kube.reason_and_message(dig(container, "state", "waiting"))
        if reason not in _ROUTINE_WAITS:
            waits.append((reason, message))
    # Neither a wait nor the pod's own reason has a time, so they get the latest time that is known.
    latest = max([pod.began, *(time for run in pod.runs for time in (run.started, run.finished) if time)])
    pod.waiting = [StatusNote(latest, subject, "Waiting", *wait) for wait in waits]
    if (target := conditions.get("DisruptionTarget")) and target.is_true:
        pod.notes.append(target.as_note(subject))
    time = max([latest, *(each.time for each in conditions.values())])
    if clean_word(status.get("reason")):
        pod.notes.append(StatusNote(time, subject, "Status", *kube.reason_and_message(status)))
    if status.get("phase") == "Failed" and not any(note.reason in _CONTROL_PLANE_FAILURES for note in pod.notes):
        pod.failed = time
    return pod


def merge_pod(before: PodRecord | None, now: PodRecord) -> PodRecord:
    """Adds what was recorded before, since a status holds only a container's last two instances."""
    if before is None:
        return now
    runs = {(run.container, run.number): run for run in (*before.runs, *now.runs)}
    return replace(
        now,
        rank=before.rank if now.rank is None else now.rank,
        runs=sorted(runs.values(), key=lambda run: (run.number, run.container))[-_MAX_RUNS:],
        notes=drop_repeats([*before.notes, *now.notes], _MAX_NOTES),
        started=before.started,
        stopped=before.stopped,
    )


def add_events(pod: PodRecord, events: Sequence[StatusNote]) -> None:
    def latest(known: int | None, reason: str) -> int | None:
        return max(filter(None, (known, *(each.time for each in events if each.reason == reason))), default=None)

    pod.started, pod.stopped = latest(pod.started, "Started"), latest(pod.stopped, "Killing")
    notable = (each for each in events if each.what == "Warning" or each.reason in _NOTABLE_EVENTS)
    pod.notes = drop_repeats([*pod.notes, *notable], _MAX_NOTES)


def drop_repeats(notes: Iterable[StatusNote], limit: int) -> list[StatusNote]:
    """Keeps the first and the last of each note that repeats, and then only the latest `limit` notes."""
    repeats = group_by(sorted(notes), lambda note: note[1:]).values()
    return sorted({note for same in repeats for note in (same[0], same[-1])})[-limit:]


def _container_statuses(resource: KubeObject, gpus: int) -> Iterator[tuple[str, KubeObject]]:
    """Yields each container's role and status. In a GPU pod, a container without GPUs counts as a sidecar."""
    spec = resource.get("spec") or {}
    sidecars = {each["name"] for each in spec.get("initContainers") or () if each.get("restartPolicy") == "Always"}
    sidecars |= {each["name"] for each in spec.get("containers") or () if gpus and not gpus_of(each)}
    for role, key in (("init", "initContainerStatuses"), ("container", "containerStatuses")):
        for container in dig(resource, "status", key) or ():
            yield "sidecar" if container["name"] in sidecars else role, container


def _container_runs(role: str, container: KubeObject) -> Iterator[ContainerRun]:
    name, restarts = clean_word(container["name"]), container.get("restartCount", 0)
    current = dig(container, "state", "terminated") or dig(container, "state", "running")
    earlier = dig(container, "lastState", "terminated")
    for number, state in ((restarts - 1 if current else restarts, earlier), (restarts, current)):
        if state:
            started, finished = parse_time(state.get("startedAt")), parse_time(state.get("finishedAt"))
            reason, message = kube.reason_and_message(state)
            yield ContainerRun(name, role, number, started, finished, state.get("exitCode"), reason, message)


def _completion_index(pod: KubeObject) -> int | None:
    metadata = pod["metadata"]
    return _parse_number(dig(metadata, "annotations", _COMPLETION_INDEX) or dig(metadata, "labels", _COMPLETION_INDEX))


def _global_rank(pod: KubeObject, kind: str, pod_sets: Sequence[tuple[int, int]]) -> int | None:
    """The pod's global rank; None unless the pod is exactly one rank and its own number is that rank."""
    workers = [each for each in dig(pod, "spec", "containers") or () if gpus_of(each)]
    with_gpus = [(count, gpus) for count, gpus in pod_sets if gpus]
    if len(workers) != 1 or gpus_of(workers[0]) != 1 or any(gpus != 1 for _, gpus in with_gpus):
        return None
    [worker] = workers
    if _LAUNCHER.search(" ".join([*(worker.get("command") or ()), *(worker.get("args") or ())])):
        return None
    variables = {each["name"]: each.get("value") for each in worker.get("env") or ()}
    if kind == "PyTorchJob":
        rank = _parse_number(variables.get("RANK"))
    elif kind in ("Job", "JobSet", "TrainJob") and not any(name.startswith("PET_") for name in variables):
        # Each Job of a set counts from 0.
        replicas = dig(pod, "metadata", "labels", "jobset.sigs.k8s.io/replicatedjob-replicas")
        rank = _completion_index(pod) if len(with_gpus) == 1 and replicas in (None, "1") else None
    else:
        return None
    # An index beyond the number of pods counts the items of a work queue, and is no rank.
    return rank if rank is not None and rank < sum(count for count, _ in with_gpus) else None


def _parse_number(text: object) -> int | None:
    return int(text) if isinstance(text, str) and re.fullmatch(r"[0-9]{1,9}", text) else None
