"""Reads a pod, and adds what it shows now to what it showed before."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from gpu_attribution.blueprint.schedulers.kueue.model import ContainerRun, PodRecord, StatusNote
from gpu_attribution.blueprint.schedulers.kueue.objects import (
    KubeObject,
    clean_message,
    clean_word,
    conditions_of,
    dig,
    gpus_of,
    parse_time,
)

_MOST_RUNS = 40
_MOST_NOTES = 40
_ROUTINE_WAITS = ("", "ContainerCreating", "PodInitializing")
_NOTABLE_EVENTS = ("Preempted", "Preempting", "Evicted", "TaintManagerEviction")
# With these, the control plane failed the pod because its kubelet no longer could.
_FAILED_FROM_AFAR = ("DeletionByPodGC", "NodeLost")


def read_pod(thing: KubeObject, kind: str, pod_sets: Sequence[tuple[int, int]]) -> PodRecord:
    metadata, status, conditions = thing["metadata"], thing.get("status") or {}, conditions_of(thing)
    scheduled, deadline = conditions.get("PodScheduled"), parse_time(metadata.get("deletionTimestamp"))
    pod = PodRecord(
        name=metadata["name"],
        uid=metadata["uid"],
        node=dig(thing, "spec", "nodeName") or None,
        # A plain pod is created long before it is admitted.
        began=scheduled.time
        if scheduled
        else parse_time(status.get("startTime") or metadata["creationTimestamp"]) or 0,
        gpus=sum(map(gpus_of, dig(thing, "spec", "containers") or ())),
        index=index_of(thing),
        rank=rank_of(thing, kind, pod_sets),
        deleted=deadline and deadline - metadata.get("deletionGracePeriodSeconds", 0),
    )
    subject, waits = f"Pod/{pod.name}", []
    for role, container in _statuses(thing, pod.gpus):
        runs = list(_runs(role, container))
        pod.runs += runs
        if runs:
            # While a container waits to be restarted, its current log is that of its last instance.
            pod.logs[runs[0].container] = len(runs) > 1
        if (reason := clean_word(dig(container, "state", "waiting", "reason"))) not in _ROUTINE_WAITS:
            waits.append((reason, clean_message(dig(container, "state", "waiting", "message"))))
    # Neither a wait nor the pod's own reason is dated.
    latest = max([pod.began, *(time for run in pod.runs for time in (run.started, run.finished) if time)])
    pod.waiting = [StatusNote(latest, subject, "Waiting", *wait) for wait in waits]
    if (disrupted := conditions.get("DisruptionTarget")) and disrupted.holds:
        pod.notes.append(
            StatusNote(disrupted.time, subject, "DisruptionTarget=True", disrupted.reason, disrupted.message)
        )
    time = max([latest, *(each.time for each in conditions.values())])
    if reason := clean_word(status.get("reason")):
        pod.notes.append(StatusNote(time, subject, "Status", reason, clean_message(status.get("message"))))
    if status.get("phase") == "Failed" and not any(note.reason in _FAILED_FROM_AFAR for note in pod.notes):
        pod.failed = time
    return pod


def merged(before: PodRecord | None, now: PodRecord) -> PodRecord:
    """A status holds only a container's last two instances."""
    if before is None:
        return now
    runs = {(run.container, run.number): run for run in (*before.runs, *now.runs)}
    return replace(
        now,
        rank=before.rank if now.rank is None else now.rank,
        runs=sorted(runs.values(), key=lambda run: (run.number, run.container))[-_MOST_RUNS:],
        notes=thinned([*before.notes, *now.notes], _MOST_NOTES),
        started=before.started,
        stopped=before.stopped,
    )


def add_events(pod: PodRecord, events: Sequence[StatusNote]) -> None:
    def latest(known: int | None, reason: str) -> int | None:
        return max(filter(None, (known, *(each.time for each in events if each.reason == reason))), default=None)

    pod.started, pod.stopped = latest(pod.started, "Started"), latest(pod.stopped, "Killing")
    notable = (each for each in events if each.what == "Warning" or each.reason in _NOTABLE_EVENTS)
    pod.notes = thinned([*pod.notes, *notable], _MOST_NOTES)


def thinned(notes: Iterable[StatusNote], most: int) -> list[StatusNote]:
    """The first and the last of each that repeats; of too many, the latest."""
    first: dict[object, StatusNote] = {}
    last: dict[object, StatusNote] = {}
    for note in sorted(notes):
        first.setdefault(note[1:], note)
        last[note[1:]] = note
    return sorted({*first.values(), *last.values()})[-most:]


def _statuses(thing: KubeObject, gpus: int) -> Iterator[tuple[str, KubeObject]]:
    spec = thing.get("spec") or {}
    sidecars = {each["name"] for each in spec.get("initContainers") or () if each.get("restartPolicy") == "Always"}
    sidecars |= {each["name"] for each in spec.get("containers") or () if gpus and not gpus_of(each)}
    for role, key in (("init", "initContainerStatuses"), ("container", "containerStatuses")):
        for container in dig(thing, "status", key) or ():
            yield "sidecar" if container["name"] in sidecars else role, container


def _runs(role: str, container: KubeObject) -> Iterator[ContainerRun]:
    name, restarts = clean_word(container["name"]), container.get("restartCount", 0)
    current = dig(container, "state", "terminated") or dig(container, "state", "running")
    earlier = dig(container, "lastState", "terminated")
    for number, state in ((restarts - 1 if current else restarts, earlier), (restarts, current)):
        if state:
            started, finished = parse_time(state.get("startedAt")), parse_time(state.get("finishedAt"))
            reason, message = clean_word(state.get("reason")), clean_message(state.get("message"))
            yield ContainerRun(name, role, number, started, finished, state.get("exitCode"), reason, message)


_COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
# These start the ranks, and may number them in the order in which they arrive.
_LAUNCHER = re.compile(r"\b(?:torchrun|torch\.distributed\.(?:run|launch)|deepspeed|accelerate|mpirun|mpiexec)\b")


def index_of(pod: KubeObject) -> int | None:
    metadata = pod["metadata"]
    return _number(dig(metadata, "annotations", _COMPLETION_INDEX) or dig(metadata, "labels", _COMPLETION_INDEX))


def rank_of(pod: KubeObject, kind: str, pod_sets: Sequence[tuple[int, int]]) -> int | None:
    workers = [each for each in dig(pod, "spec", "containers") or () if gpus_of(each)]
    with_gpus = [(count, gpus) for count, gpus in pod_sets if gpus]
    if len(workers) != 1 or gpus_of(workers[0]) != 1 or any(gpus != 1 for _, gpus in with_gpus):
        return None
    [worker] = workers
    if _LAUNCHER.search(" ".join([*(worker.get("command") or ()), *(worker.get("args") or ())])):
        return None
    variables = {each["name"]: each.get("value") for each in worker.get("env") or ()}
    if kind == "PyTorchJob":
        rank = _number(variables.get("RANK"))
    elif kind in ("Job", "JobSet", "TrainJob") and not any(name.startswith("PET_") for name in variables):
        # Each Job of a set counts from 0.
        replicas = dig(pod, "metadata", "labels", "jobset.sigs.k8s.io/replicatedjob-replicas")
        rank = index_of(pod) if len(with_gpus) == 1 and replicas in (None, "1") else None
    else:
        return None
    # Beyond the number of pods, an index counts the items of a queue.
    return rank if rank is not None and rank < sum(count for count, _ in with_gpus) else None


def _number(text: object) -> int | None:
    return int(text) if isinstance(text, str) and re.fullmatch(r"[0-9]{1,9}", text) else None
