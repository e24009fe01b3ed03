"""Turns a job's admissions into attempts, each saying what of it is already gone."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import partial

from gpu_attribution.blueprint.core import connectors
from gpu_attribution.blueprint.core.settings.backends import KUEUE
from gpu_attribution.blueprint.schedulers.kueue.model import Admission, PodRecord
from gpu_attribution.blueprint.schedulers.kueue.outcomes import SUCCEEDED, state_of
from gpu_attribution.blueprint.schedulers.kueue.owners import POD_KEYS
from gpu_attribution.blueprint.schedulers.kueue.record_text import record_of
from gpu_attribution.engine import Coverage, Workload
from gpu_attribution.engine.text.wording import plural

RECORD = "kubernetes"

# The default of the API server's --event-ttl.
_EVENTS_KEPT = 3600
_note = partial(Coverage, collector=KUEUE)


def as_attempt(admissions: Sequence[Admission], index: int, cluster: str, *, ask_kubelets: bool) -> connectors.Attempt:
    admission, state = admissions[index], state_of(admissions[index])
    starts = [_moment(each.start) for each in admissions]
    # The pods that a job outlived would make its success look like a failure.
    pods = [pod for pod in admission.pods.values() if pod.node and (state != SUCCEEDED or _did_well(pod))]
    workload = Workload(
        # By its owner's name, whichever name it was asked for by.
        id=f"{admission.namespace}/{admission.owner.name}",
        attempt=index + 1,
        cluster=cluster,
        scheduler=KUEUE,
        name=admission.owner.name,
        account=admission.namespace,
        partition=admission.queue,
        state=state,
        start=starts[index],
        end=_moment(admission.end),
        nodes=tuple(admission.nodes),
        gpus_per_node=_gpus_per_node(admission),
        gpu_count=admission.gpus or None,
    )
    return connectors.Attempt(
        workload=workload,
        next_start=next(filter(None, starts[index + 1 :]), None),
        all_starts=tuple(filter(None, starts)),
        placeholders={"raw_job_id": admission.workload},
        records={RECORD: record_of(admission)},
        coverage=() if state == "PENDING" else tuple(_coverage(admissions, admission, state)),
        pods=tuple(_as_pod(admission, pod, ask_kubelets, state) for pod in sorted(pods, key=_most_telling)),
        segment=_slice_in_nodes(admission),
    )


def _slice_in_nodes(admission: Admission) -> int | None:
    """Kueue counts a slice in pods, several of which may share a node."""
    sharing = Counter(pod.node for pod in admission.pods.values() if pod.node and pod.gpus and not pod.gone)
    return admission.slice_size and max(1, admission.slice_size // max(sharing.values(), default=1))


def _moment(time: int | None) -> datetime | None:
    return None if time is None else datetime.fromtimestamp(time, UTC)


def _did_well(pod: PodRecord) -> bool:
    return not pod.gone and not any(run.exit_code for run in {run.container: run for run in pod.runs}.values())


def _most_telling(pod: PodRecord) -> tuple[bool, int, int, str]:
    """Those that failed first come first."""
    failures = [run.finished for run in pod.runs if run.exit_code and run.finished]
    return not failures, min(failures, default=0), pod.index or 0, pod.name


def _as_pod(admission: Admission, pod: PodRecord, ask_kubelets: bool, state: str) -> connectors.Pod:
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
        logs += [connectors.PodLog(container, age > 0, _moment(run.started)) for age, run in enumerate(wanted)]
    began = datetime.fromtimestamp(pod.began, UTC)
    return connectors.Pod(pod.name, pod.node or "", began, pod.rank, tuple(logs), missing)


def _gpus_per_node(admission: Admission) -> int | None:
    held: Counter[str | None] = Counter()
    for pod in admission.pods.values():
        held[pod.node] += pod.gpus
    # Pods that replaced others would be counted twice.
    counts = set(held.values()) if held.total() <= admission.gpus else set()
    return counts.pop() or None if len(counts) == 1 else None


def _coverage(admissions: Sequence[Admission], admission: Admission, state: str) -> Iterator[Coverage]:
    gone = [] if state == SUCCEEDED else list(_what_is_gone(admission))
    passing = any(admission.gaps.values())
    yield _note(
        status="error" if passing else "partial" if gone or admission.gaps else "ok",
        error="; ".join([*admission.gaps, *gone]) or None,
    )
    evicted = sum(bool(each.ending and each.ending.what == "Evicted") for each in admissions)
    if (unrecorded := admissions[-1].evictions - evicted) > 0:
        error = f"Kueue counts {plural(unrecorded, 'eviction')} with no record left; attempts are numbered without them"
        yield _note(status="empty", source="earlier attempts", error=error)
    if state != SUCCEEDED and admission.end and admission.first_seen > admission.end + _EVENTS_KEPT:
        error = "Events last an hour by default, and this attempt was first looked at later than that"
        yield _note(status="empty", source="events", error=error)


def _what_is_gone(admission: Admission) -> Iterator[str]:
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
