"""Scope on a shared node: other jobs and daemons fail too."""

from collections import defaultdict
from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, rule, unrelated, upheld
from gpu_attribution.engine.text.wording import listed
from gpu_attribution.rules.correlation.ranking import failed_before, stall_before
from gpu_attribution.rules.correlation.scope import OUT_OF_SCOPE
from gpu_attribution.rules.correlation.signs import SIGKILL, recorded, set_aside, signal_of, standing_kills


@rule(Phase.SCOPE)
def names_another_job(job: Timeline) -> Iterator[Ruling]:
    """A scheduler's line, or an OOM kill in a cgroup, that names another job is that job's."""
    for event in job.related_of_kind(_is_outside_the_jobs_log):
        if not (named := _jobs_named(event)) or not named.isdisjoint(job.job_ids):
            continue
        # An array task runs under a second id, which only some records give.
        may_be_alias = all("_" in own for own in job.job_ids) and not any("_" in name for name in named)
        if may_be_alias and event.source.log_class == "node":
            yield doubtful(event, f"nothing ties job {min(named)} to this job", kind="place")
        else:
            yield set_aside(job, event, f"it is about job {event.fields.get('job') or min(named)}", OUT_OF_SCOPE)


def _is_outside_the_jobs_log(event: Event) -> bool:
    return event.source.log_class != "job"


def _jobs_named(event: Event) -> set[str]:
    names = {name for field in ("job", "raw_job") if (name := event.fields.get(field))}
    return names | {name.partition("_")[0] for name in names}


@rule(Phase.SCOPE)
def names_another_pod(job: Timeline) -> Iterator[Ruling]:
    """An OOM kill in the cgroup of a pod that is none of the job's on that node is a neighbour's."""
    stays = recorded(job, "stay")
    for event in job.candidates:
        if (pod := _pod_of(event)) and event.node in stays and pod not in map(_pod_of, stays[event.node]):
            yield unrelated(event, "it happened in a pod that is not the job's")


def _pod_of(event: Event) -> str:
    """systemd's cgroups spell a UID with underscores."""
    return event.fields.get("pod", "").replace("_", "-")


@rule(Phase.SCOPE)
def another_program(job: Timeline) -> Iterator[Ruling]:
    """A program's error in a system log may be anyone's. It counts only where the job left no log, and blames no node.

    The exception is a node's fault from the daemon that its signature names, such as the container runtime.
    """
    for event in job.related_of_kind(_is_outside_the_jobs_log):
        if event.signature.log != "job" or "record" in event.tags or event.name == "exit-code":
            continue
        if event.signature.writer and (_jobs_named(event) or job.is_node_fault(event)):
            continue
        if _jobs_named(event) and not job.is_node_fault(event):
            continue
        if job.has_job_log:
            reason = "some program on the node logged it, and nothing ties that to the job"
            yield unrelated(event, reason)
        elif event.cause:
            reason = "nothing ties the program that logged it to the job"
            yield upheld(event, reason, blames_node=False, drain=False)
            yield doubtful(event, reason, kind="place", weight="weak")


@rule(Phase.SCOPE)
def another_gpu(job: Timeline) -> Iterator[Ruling]:
    """Where NCCL listed all the job's GPUs on a node, a fault of any other GPU there is a neighbour's."""
    used: defaultdict[str | None, set[str]] = defaultdict(set)
    for fact in job.facts:
        if fact.device and "bus_id" in fact.fields:
            used[fact.node].add(fact.device)
    for event in job.tagged("gpu"):
        gpus = used.get(event.node) if event.node else None
        if not gpus or len(gpus) != job.workload.gpus_per_node or event.from_job:
            continue
        if event.device and event.device not in gpus:
            yield set_aside(job, event, f"the job's GPUs on that node are {listed(sorted(gpus), 8)}", OUT_OF_SCOPE)


@rule(Phase.SCOPE)
def another_process(job: Timeline) -> Iterator[Ruling]:
    """A fault that ends one process is the job's if the pid is, or if the job's log shows the same failure.

    A different pid proves nothing alone, because containers number their processes anew.
    """
    for fault, pids_are_known in _untied(job) if job.has_job_log else ():
        if fault.pid and fault.node and pids_are_known:
            yield set_aside(job, fault, f"pid {fault.pid} is not one of the job's processes there", OUT_OF_SCOPE)
        elif not job.is_node_fault(fault):
            yield doubtful(fault, "the job's log does not show this process failing", weight="weak")


@rule(Phase.TEARDOWN)
def another_process_before_a_kill(job: Timeline) -> Iterator[Ruling]:
    """A fault that ends one process, which nothing ties to the job, does not outweigh a scheduler's kill."""
    kill = next((kill for kill in standing_kills(job) if "step" not in kill.tags), None)
    if kill is None or stall_before(job, kill):
        return
    if any(failed_before(job, event, kill) for event in job.tagged("timeout", "exit")):
        return
    for fault, _ in _untied(job):
        if not job.precedes(kill, fault):
            reason = "nothing ties its process to the job, which the scheduler stopped"
            yield set_aside(job, fault, reason, OUT_OF_SCOPE)


def _untied(job: Timeline) -> Iterator[tuple[Event, bool]]:
    """The faults of one process that nothing shows to be the job's, and whether any of its pids there are known."""
    faults = [event for event in job.candidates if "per-process" in event.tags]
    if not faults:
        return
    pods = {_pod_of(stay) for stays in recorded(job, "stay").values() for stay in stays}
    pids: defaultdict[str | None, set[int]] = defaultdict(set)
    signs: defaultdict[str, set[str | None]] = defaultdict(set)
    for event in (*job.related, *job.facts):
        if event.from_job or event.source.log_class == "controller":
            pids[event.node].update(filter(None, (event.pid, event.number("killed_pid"))))
            for kind in _kinds_shown(event):
                signs[kind].add(event.node)
    for fault in faults:
        here = set().union(*pids.values()) if fault.node is None else pids[fault.node]
        shown_on = signs["gpu" if "gpu" in fault.tags else fault.cause or ""]
        if fault.pid in here | pids[None] or {fault.node, None} & shown_on or (fault.node is None and shown_on):
            continue
        # Where there is a log, it tells whether the job missed the process, which may have been a sidecar's.
        if job.has_job_log or _pod_of(fault) not in pods:
            yield fault, bool(here)


def _kinds_shown(event: Event) -> Iterator[str]:
    signal = signal_of(event) if {"exit", "record"} & set(event.tags) else None
    if "local" in event.tags or (event.cause and "gpu" in event.tags and event.cause != "app.gpu_oom"):
        yield "gpu"
    if signal == SIGKILL or "sigkill" in event.tags or event.cause == "app.host_oom":
        yield "app.host_oom"
    if "crash" in event.tags or signal == 11:
        yield "app.crash"
