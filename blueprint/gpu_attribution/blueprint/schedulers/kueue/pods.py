"""Reads a pod, and adds what it shows now to what it showed before."""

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
from gpu_attribution.blueprint.schedulers.kueue.ranks import index_of, rank_of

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
