"""A GPU that was lost before the job is still lost during it."""

import re
from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, downstream, noted, rule, upheld
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.correlation.conditions import is_still_lost, node_of
from gpu_attribution.rules.correlation.launchers import failed_workers
from gpu_attribution.rules.correlation.ranking import is_a_bug
from gpu_attribution.rules.correlation.scope import OUT_OF_SCOPE
from gpu_attribution.rules.correlation.signs import signal_of

# The signatures whose lines begin such a condition, and those that end it. Collectors search older logs for these.
CONDITION_SIGNATURES = (
    *("xid", "gpu-off-the-bus", "gpu-init-failed", "gsp-boot-failed"),
    *(
        "kernel-started",
        "gpu-driver-started",
        "gpu-was-reset",
        "gpu-reset-asked",
        "gpu-found-on-the-bus",
        "gpu-recovered",
        "node-going-down",
    ),
)

_CANNOT_FIND = frozenset(
    {
        *("cuda-no-device", "framework-found-no-device", "no-devices-found", "cuda-wrong-device", "xla-wrong-device"),
        *("cuda-cannot-initialise", "driver-not-loaded", "gpu-needs-reset", "gpu-reading-errors"),
    }
)
# Errors that a lost GPU gives at start-up, and that anything may give later.
_CANNOT_USE = frozenset(
    {
        "cuda-unknown-error",
        "cuda-launch-failure",
        "cuda-other-error",
        "cuda-system-not-ready",
        "nccl-unhandled-cuda-error",
    }
)
# Causes that say no more than that something failed, so that the message must tell.
_UNSPECIFIC = frozenset({"app.exception", "app.launch", "app.environment", "container.start", "unknown"})
_GPU = r"(?:\b(?:cuda|gpus?|nvml|nvidia|accelerators?)\b|cuda\.|cudaGetDevice|cuInit)"
_LACKING = (
    r"(?:not (?:be )?(?:available|found|detected|visible|present)|unavailable"
    r"|available\(\) (?:is|returned) false"
    r"|(?:found|got|have|has|detected|but) only|only \d+|(?:is|are) required|device.count|failed to initiali[sz]e"
    r"|initiali[sz]ation (?:failed|error)|(?:found|got|detected) \d+\b|unknown error|no such device|device error)"
)
_SAYS_SO = re.compile(
    rf"{_GPU}.{{0,120}}{_LACKING}|{_LACKING}.{{0,60}}{_GPU}"
    rf"|(?:\bno|not enough|insufficient|(?:cannot|could not|unable to|failed to) (?:find|detect|initiali[sz]e)"
    rf"|requires?|needs?) (?:[\w-]+ ){{0,3}}{_GPU}|Duplicate GPU detected|Unable to initialize backend .(?:cuda|gpu)",
    re.IGNORECASE,
)
# What the program did itself, whatever state the GPUs are in.
_OWN_DOING = re.compile(
    r"forked subprocess|CUDA_VISIBLE_DEVICES is (?:empty|set to)|No module named|out of memory|not compiled"
)
# A traceback's last source line is at most this far above its exception, with other ranks' lines between.
_LINES_ABOVE = 16
# A program that only prints why it gives up does so among the log's last lines.
_LAST_LINES = 100


def lacked_gpus(job: Timeline) -> bool:
    """Whether the job failed because it could not find or use its GPUs."""
    return bool(_fatal_lack(job))


@rule(Phase.ORDER)
def lost_before_the_job(job: Timeline) -> Iterator[Ruling]:
    """A GPU that was lost earlier, on a node that has not booted or reset it since, ends a job that finds no GPU there.

    If the job failed of something else, or on other nodes too, the loss is a finding.
    """
    kernels = job.of_kind(lambda event: event.source.log_class == "node" and event.cause and "gpu" in event.tags)
    lost = [event for event in job.in_order(kernels) if _was_passed_over(job, event) and is_still_lost(job, event)]
    errors = _fatal_lack(job) if lost else []
    causes = _causes(job, lost, errors) if errors else []
    for fault in lost:
        if fault in causes:
            reason = f"the job could not use its GPUs there, and {_since(job, fault)}"
            yield upheld(fault, reason, weight="firm", node=node_of(job, fault))
            if not _nodes_of(job, errors):
                yield doubtful(fault, "the job's log does not say which node lacked a GPU", kind="place")
        elif not in_window(fault.last, job.scope):
            yield noted(fault, f"{fault.summary}: {_since(job, fault)}", finding=OUT_OF_SCOPE)
    if causes:
        yield from (downstream(root, "a node had lost a GPU before", of=causes[0]) for root in job.candidates)


def _fatal_lack(job: Timeline) -> list[Event]:
    """The lines in which the job lacks a GPU, unless it failed of something else."""
    errors = [event for event in job.related if _lacks_a_gpu(job, event)]
    lacking = set(errors)
    if not all(root in lacking or _is_left_waiting(root) for root in job.candidates):
        return []
    # PyTorch only warns that CUDA did not start, and the program may then die of a mistake of its own.
    mistakes = (each for each in job.consequences if each.from_job and each.cause and each not in lacking)
    if all("Warning: " in error.last.text for error in errors) and any(
        is_a_bug(job, each) or each.cause == "app.environment" for each in mistakes
    ):
        return []
    if errors or job.progress or job.scope.terminal_state not in ("fail", "unknown"):
        return errors
    said = (fact for fact in job.facts if "found-no-gpu" in fact.tags and fact.from_job)
    return [fact for fact in said if fact.source.lines_read - fact.last.line <= _LAST_LINES]


def _is_left_waiting(error: Event) -> bool:
    """Whether a rank that never joins is enough to bring this about."""
    return error.cause in ("app.hang", "unknown") or error.name.startswith("rendezvous-")


def _was_passed_over(job: Timeline, fault: Event) -> bool:
    """Whether the fault was set aside for its age alone."""
    ruling = job.status(fault).decided_by
    by_age = ("outside_the_window", "far_from_the_jobs_log", "older_than_the_job")
    times = [source.last_time for source in job.sources if source.log_class == "job" and source.last_time]
    is_later = not job.workload.start and times and (fault.first.time or 0) > max(times)
    return ruling is not None and ruling.rule in by_age and not is_later


def _causes(job: Timeline, lost: list[Event], errors: list[Event]) -> list[Event]:
    allocation = job.workload.nodes
    faults = [fault for fault in lost if not allocation or node_of(job, fault) in allocation]
    failed = _nodes_of(job, errors)
    faults = [fault for fault in faults if not failed or node_of(job, fault) in failed]
    # What fails on healthy nodes too is the job's own mistake.
    if not faults or not failed <= {node_of(job, fault) for fault in faults}:
        return []
    if any(error.cause == "gpu.memory" for error in errors):
        faults = [fault for fault in faults if fault.cause == "gpu.memory"]
    # One cause is named: the loss that came last, as earlier ones did not keep jobs off the node.
    off_the_bus = [fault for fault in faults if fault.cause == "gpu.off_bus"]
    return off_the_bus or [fault for fault in faults if fault.cause == faults[-1].cause]


def _nodes_of(job: Timeline, errors: list[Event]) -> set[str]:
    """Where errors were raised: by their own lines, else by where the launcher saw tasks fail."""
    if nodes := {error.node for error in errors if error.node}:
        return nodes
    # Tasks on other nodes may have failed of waiting for it. If none says so, they failed as it did.
    waited = job.tagged("timeout", "peer") or any(map(_is_left_waiting, job.related))
    exits = [] if waited else [event for event in job.tagged("task") if signal_of(event) is None]
    return {event.node for event in (*failed_workers(job), *exits) if event.node}


def cannot_find_a_gpu(job: Timeline, error: Event) -> bool:
    if not (error.from_job and error.cause) or _OWN_DOING.search(text := error.last.text):
        return False
    if error.name in _CANNOT_FIND:
        return True
    return (
        not job.progress
        and error.cause in _UNSPECIFIC
        and error.name not in _CANNOT_USE
        and bool(_SAYS_SO.search(text) or _asserted_a_gpu(job, error))
    )


def _lacks_a_gpu(job: Timeline, error: Event) -> bool:
    cannot_use = not job.progress and (error.name in _CANNOT_USE or (error.cause or "").startswith("gpu."))
    return cannot_find_a_gpu(job, error) or (error.from_job and (cannot_use or error.cause == "gpu.off_bus"))


def _asserted_a_gpu(job: Timeline, error: Event) -> bool:
    asked = (fact for fact in job.facts if "asks-for-a-gpu" in fact.tags and fact.source is error.source)
    return b"AssertionError" in error.last.raw and any(
        0 < error.last.line - fact.last.line <= _LINES_ABOVE for fact in asked
    )


def _since(job: Timeline, fault: Event) -> str:
    start, time = job.workload.start, fault.last.estimate
    before = f"{duration(start.timestamp() - time)} " if start and time is not None else ""
    return f"it was logged {before}before the job started, and no log shows a boot or a reset since"
