"""Whether a GPU was out of service: a fault that lasts until a reboot or a reset, and a job that finds no GPU."""

import re
from math import inf

from gpu_attribution.engine import Event, Timeline
from gpu_attribution.engine.correlate.timeline import may_be_equal
from gpu_attribution.engine.dating.kernel_times import boot_time, last_uptime
from gpu_attribution.engine.dating.years import BOOT
from gpu_attribution.engine.text.clock import DAY

# Collectors search a node's older logs for these signatures, which can begin a lasting fault, and for those with the
# tag `node-condition`, which end one.
CONDITION_SIGNATURES = ("xid", "gpu-off-the-bus", "gpu-init-failed", "gsp-boot-failed")

# For how many seconds a fault is assumed to last. The kernel does not log a reset, so a fault that a reset can clear
# expires. A GPU that has fallen off the bus cannot be reset.
_FAULT_DURATIONS = {"gpu.off_bus": inf, "gpu.firmware": DAY}
_NEEDS_RESET_DURATION = DAY
# Timestamps and uptimes may put one boot this far apart.
_BOOT_TIME_ERROR_SECONDS = 60
# A traceback's last source line is at most this far above its exception, with other ranks' lines between.
_MAX_LINES_ABOVE_EXCEPTION = 16

_NO_GPU_SIGNATURES = {
    "cuda-no-device",
    "framework-found-no-device",
    "no-devices-found",
    "cuda-wrong-device",
    "xla-wrong-device",
    "cuda-cannot-initialise",
    "driver-not-loaded",
    "gpu-needs-reset",
    "gpu-reading-errors",
}
# A lost GPU gives these errors at start-up. Once training runs, they can have any cause.
_UNUSABLE_GPU_SIGNATURES = {
    "cuda-unknown-error",
    "cuda-launch-failure",
    "cuda-other-error",
    "cuda-system-not-ready",
    "nccl-unhandled-cuda-error",
}
# These causes say only that something failed. A program words its own check for GPUs freely, so no signature can
# match it, and the message has to be searched.
_GENERIC_CAUSES = frozenset({"app.exception", "app.launch", "app.environment", "container.start", "unknown"})
_GPU = r"(?:\b(?:cuda|gpus?|nvml|nvidia|accelerators?)\b|cuda\.|cudaGetDevice|cuInit)"
_MISSING = (
    r"(?:not (?:be )?(?:available|found|detected|visible|present)|unavailable"
    r"|available\(\) (?:is|returned) false"
    r"|(?:found|got|have|has|detected|but) only|only \d+|(?:is|are) required|device.count|failed to initiali[sz]e"
    r"|initiali[sz]ation (?:failed|error)|(?:found|got|detected) \d+\b|unknown error|no such device|device error)"
)
_NO_GPU_MESSAGE = re.compile(
    rf"{_GPU}.{{0,120}}{_MISSING}|{_MISSING}.{{0,60}}{_GPU}"
    rf"|(?:\bno|not enough|insufficient|(?:cannot|could not|unable to|failed to) (?:find|detect|initiali[sz]e)"
    rf"|requires?|needs?) (?:[\w-]+ ){{0,3}}{_GPU}|Duplicate GPU detected|Unable to initialize backend .(?:cuda|gpu)",
    re.IGNORECASE,
)
# A program that prints one of these would have failed on healthy GPUs too.
_PROGRAM_MISTAKE = re.compile(
    r"forked subprocess|CUDA_VISIBLE_DEVICES is (?:empty|set to)|No module named|out of memory|not compiled"
)


def is_still_lost(job: Timeline, fault: Event) -> bool:
    """Whether a kernel's line shows a GPU out of service, which nothing had brought back when the job ended."""
    is_kernel_line = fault.source.log_class == "node" and not fault.from_metrics
    if not (is_kernel_line and "gpu" in fault.tags and job.is_node_fault(fault) and fault.signature.weight == "firm"):
        return False
    lasts = _FAULT_DURATIONS.get(fault.cause or "")
    if lasts is None and _driver_asked_for_reset(job, fault):
        lasts = _NEEDS_RESET_DURATION
    opens, closes = job.scope.window
    age = 0 if fault.last.estimate is None else opens - fault.last.estimate
    if lasts is None or age > lasts or (fault.first.earliest or 0) > closes:
        return False
    return not any(time is None or time <= closes for time in recovery_times(job, fault))


def _driver_asked_for_reset(job: Timeline, fault: Event) -> bool:
    return any(
        request.last.line >= fault.first.line
        and (request.source, request.node, request.device) == (fault.source, fault.node, fault.device)
        for request in job.ever_tagged("needs-reset")
    )


def recovery_times(job: Timeline, fault: Event) -> list[float | None]:
    """When the node booted or reset the GPU after the fault. A time is None if only the order of lines shows it."""
    node = job.node_of(fault)
    logs_with_fault = {event.source.log for event in job.of_kind(lambda event: event.cause == fault.cause)}
    times: list[float | None] = []
    for fact in job.facts:
        is_boot = BOOT in fact.tags
        is_reset = "gpu-reset" in fact.tags and may_be_equal(fact.device, fault.device)
        if not (is_boot or is_reset) or fact.source.log_class == "job" or job.node_of(fact) != node:
            continue
        same_log = fact.source.log == fault.source.log
        for at in fact.occurrences:
            if at.estimate is not None and fault.last.estimate is not None and at.estimate > fault.last.estimate:
                times.append(at.estimate)
            elif same_log and (fact.source.part, at.line) > (fault.source.part, fault.last.line):
                # A node may boot with its clock unset, and then writes a time that is before the fault.
                times.append(None)
        # A log without dates that holds a boot, but not the fault, is from a later boot.
        if is_boot and fact.last.estimate is None and fact.source.log not in logs_with_fault:
            times.append(None)
    return times + _boots_shown_by_uptime(job, fault, node)


def _boots_shown_by_uptime(job: Timeline, fault: Event, node: str | None) -> list[float | None]:
    at = fault.last
    times: list[float | None] = []
    for source in job.sources:
        covers_node = source is fault.source or (node is not None and (source.node == node or node in source.hosts))
        last = last_uptime(source, node, job.hosts) if covers_node else None
        if last is None:
            continue
        boot = boot_time(last)
        uptime_went_back = (last.uptime or 0) < (at.uptime or 0) - _BOOT_TIME_ERROR_SECONDS
        if boot is not None and at.time is not None:
            if boot > at.time + _BOOT_TIME_ERROR_SECONDS:
                times.append(boot)
        elif source is fault.source and last.line > at.line and uptime_went_back:
            times.append(None)
    return times


def cannot_find_a_gpu(job: Timeline, error: Event) -> bool:
    """Whether the job's error says that a GPU is missing."""
    if not (error.from_job and error.cause) or _PROGRAM_MISTAKE.search(error.last.text):
        return False
    if error.name in _NO_GPU_SIGNATURES:
        return True
    if job.progress or error.cause not in _GENERIC_CAUSES or error.name in _UNUSABLE_GPU_SIGNATURES:
        return False
    if _NO_GPU_MESSAGE.search(error.last.text):
        return True
    gpu_assertions = (fact for fact in job.facts if "asks-for-a-gpu" in fact.tags and fact.source is error.source)
    lines_above = (error.last.line - fact.last.line for fact in gpu_assertions)
    return b"AssertionError" in error.last.raw and any(0 < lines <= _MAX_LINES_ABOVE_EXCEPTION for lines in lines_above)


def cannot_use_a_gpu(job: Timeline, error: Event) -> bool:
    """Whether the job's error is one that a lost GPU gives: the GPU is missing, or fails before the first step."""
    if not error.from_job:
        return False
    if job.has_kind(error, "gpu_lost") or cannot_find_a_gpu(job, error):
        return True
    return not job.progress and (error.name in _UNUSABLE_GPU_SIGNATURES or job.component_of(error) == "gpu")
