"""Scope rules for shared nodes, where other jobs and daemons fail too."""

from collections import defaultdict
from collections.abc import Iterator
from signal import SIGKILL, SIGSEGV

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, unrelated
from gpu_attribution.engine.correlate.ruleset import rule_with_cases
from gpu_attribution.engine.correlate.timeline import cached_between_rulings
from gpu_attribution.engine.text.wording import listed
from gpu_attribution.rules.correlation.common import OUT_OF_SCOPE, dismiss, pod_of, without_blame

# The format of the source that holds Kubernetes' own record of a job. A log that imitates the record has another.
KUBERNETES = "kubernetes"


@rule_with_cases(Phase.SCOPE)
def fault_of_a_neighbour(job: Timeline) -> list[Event]:
    """A line that the job did not print may be about another job, pod, program, GPU or process on the same node."""
    return job.related_of_kind(lambda event: not event.from_job)


@fault_of_a_neighbour.case
def names_another_job(job: Timeline, event: Event) -> Iterator[Ruling]:
    """A scheduler's line, or an OOM kill in a cgroup, that names another job belongs to that job."""
    named = _jobs_named(event)
    if event.source.log_class == "job" or not named or not named.isdisjoint(job.job_ids):
        return
    # An array task runs under a second id, which only some records give.
    may_be_second_id = all("_" in own for own in job.job_ids) and not any("_" in name for name in named)
    if may_be_second_id and event.source.log_class == "node":
        yield doubtful(event, f"nothing ties job {min(named)} to this job", kind="place")
    else:
        yield dismiss(job, event, f"it is about job {event.fields.get('job') or min(named)}", OUT_OF_SCOPE)


@fault_of_a_neighbour.case
def another_program(job: Timeline, event: Event) -> Iterator[Ruling]:
    """A program's error in a system log may be anyone's. It counts only if the job left no log, and blames no node.

    The exception is a node's fault from the daemon that its signature names, such as the container runtime.
    """
    if event.signature.log != "job" or "record" in event.tags or event.name == "exit-code":
        return
    is_tied = event.signature.writer if job.is_node_fault(event) else _jobs_named(event)
    if is_tied:
        return
    if job.has_job_log:
        yield unrelated(event, "some program on the node logged it, and nothing ties that to the job")
    elif event.cause:
        reason = "nothing ties the program that logged it to the job"
        yield without_blame(event, reason)
        yield doubtful(event, reason, kind="place", weight="weak")


@fault_of_a_neighbour.case
def another_gpu(job: Timeline, event: Event) -> Iterator[Ruling]:
    """If NCCL listed all the job's GPUs on a node, a fault of any other GPU there is a neighbour's."""
    if "gpu" not in event.tags or not event.node or not event.device:
        return
    gpus = _gpus_by_node(job).get(event.node)
    if gpus and len(gpus) == job.workload.gpus_per_node and event.device not in gpus:
        yield dismiss(job, event, f"the job's GPUs on that node are {listed(sorted(gpus), 8)}", OUT_OF_SCOPE)


@fault_of_a_neighbour.case
def another_process(job: Timeline, event: Event) -> Iterator[Ruling]:
    """A fault that ends one process is the job's if the pid is the job's, or if its log shows the same failure.

    A different pid alone proves nothing, because a container has its own pids.
    """
    if not job.has_job_log or not may_be_another_process(job, event):
        return
    if event.pid and event.node and _job_processes(job).pids[event.node]:
        yield dismiss(job, event, f"pid {event.pid} is not one of the job's processes there", OUT_OF_SCOPE)
    elif not job.is_node_fault(event):
        yield doubtful(event, "the job's log does not show this process failing", weight="weak")


def may_be_another_process(job: Timeline, event: Event) -> bool:
    """Whether the event is a candidate that ended one process, and nothing shows that process to be the job's."""
    return "per-process" in event.tags and job.is_candidate(event) and not _job_processes(job).includes(event)


class _JobProcesses:
    """What the job's own log and its scheduler show of its processes: their pids and pods, and how they failed."""

    def __init__(self, job: Timeline) -> None:
        self.pids: defaultdict[str | None, set[int]] = defaultdict(set)
        self._nodes_by_failure: defaultdict[str, set[str | None]] = defaultdict(set)
        for event in job.related + job.facts:
            if event.from_job or event.source.log_class == "controller":
                self.pids[event.node].update(filter(None, (event.pid, event.number("killed_pid"))))
                for failure in _failures_shown(event):
                    self._nodes_by_failure[failure].add(event.node)
        self._all_pids = set().union(*self.pids.values())
        # A process in the job's pod may be a sidecar's, so the pod counts only if the job has no log to go by.
        self._pods: set[str] = set()
        if not job.has_job_log:
            self._pods = {pod_of(pod) for pods in kubernetes_records(job)["pod-on-node"].values() for pod in pods}

    def includes(self, fault: Event) -> bool:
        """Whether the process that a fault ended is the job's. A line that names no node may be from any of them."""
        nodes = self._nodes_by_failure["gpu" if "gpu" in fault.tags else fault.cause or ""]
        if pod_of(fault) in self._pods:
            return True
        if fault.node is None:
            return fault.pid in self._all_pids or bool(nodes)
        return any(fault.pid in self.pids[node] or node in nodes for node in (fault.node, None))


_job_processes = cached_between_rulings(_JobProcesses)


def _failures_shown(event: Event) -> Iterator[str]:
    """The kinds of process fault that a line of the job agrees with: a cause, or "gpu" for any GPU error."""
    signal = event.number("signal") if "exit" in event.tags or "record" in event.tags else None
    if "own-gpu" in event.tags or (event.cause and "gpu" in event.tags and event.cause != "app.gpu_oom"):
        yield "gpu"
    if signal == SIGKILL or "sigkill" in event.tags or event.cause == "app.host_oom":
        yield "app.host_oom"
    if signal == SIGSEGV or "crash" in event.tags:
        yield "app.crash"


def _jobs_named(event: Event) -> set[str]:
    names = {name for field in ("job", "raw_job") if (name := event.fields.get(field))}
    return names | {name.partition("_")[0] for name in names}


@cached_between_rulings
def _gpus_by_node(job: Timeline) -> dict[str | None, set[str]]:
    gpus: dict[str | None, set[str]] = {}
    for fact in job.facts:
        if fact.device and "bus_id" in fact.fields:
            gpus.setdefault(fact.node, set()).add(fact.device)
    return gpus


@cached_between_rulings
def kubernetes_records(job: Timeline) -> defaultdict[str, dict[str | None, list[Event]]]:
    """The events of Kubernetes' own record by tag and then by node, including those after the job's window."""
    records: defaultdict[str, dict[str | None, list[Event]]] = defaultdict(dict)
    facts = [fact for fact in job.facts if fact.source.format == KUBERNETES]
    for event in job.of_kind(lambda event: event.source.format == KUBERNETES) + facts:
        for tag in event.tags:
            records[tag].setdefault(event.node, []).append(event)
    return records
