"""Node conditions: faults that last until the node boots or resets the GPU."""

from math import inf

from gpu_attribution.engine import Event, Timeline
from gpu_attribution.engine.dating.kernel_times import boot_time, last_uptime
from gpu_attribution.engine.dating.years import BOOT
from gpu_attribution.engine.model.events import Occurrence
from gpu_attribution.engine.text.clock import DAY

GPU_RESET = "gpu-reset"
# For how long a fault is taken to last. The kernel logs no reset, and only a GPU that is on the bus can have one.
_LASTS = {"gpu.off_bus": inf, "gpu.firmware": DAY}
_NEEDS_RESET_FOR = DAY
# Stamps and uptimes put one boot this far apart.
_BOOTING = 60


def node_of(job: Timeline, event: Event) -> str | None:
    return event.node or job.placement.node_of(None)[0]


def is_still_lost(job: Timeline, fault: Event) -> bool:
    """Whether a kernel's line shows a GPU out of service, which nothing had brought back when the job ended."""
    if fault.source.log_class != "node" or "gpu" not in fault.tags or fault.from_metrics:
        return False
    if not job.is_node_fault(fault) or fault.signature.weight != "firm":
        return False
    if (lasts := _LASTS.get(fault.cause or "")) is None:
        asked = (each for each in job.ever_tagged("needs-reset") if each.last.line >= fault.first.line)
        same_gpu = any(
            (each.source, each.node, each.device) == (fault.source, fault.node, fault.device) for each in asked
        )
        lasts = _NEEDS_RESET_FOR if same_gpu else -inf
    opens, closes = job.scope.window
    time = fault.last.estimate
    age = max(0, opens - time) if time is not None else 0
    if age > lasts or (fault.first.earliest or 0) > closes:
        return False
    return not any(back is None or back <= closes for back in recoveries(job, fault))


def recoveries(job: Timeline, fault: Event) -> list[float | None]:
    """When the node booted or reset the GPU after the fault; None where only the order of lines shows that it did."""
    node, at = node_of(job, fault), fault.last
    signs = [
        fact
        for fact in job.facts
        if (BOOT in fact.tags or GPU_RESET in fact.tags)
        and fact.source.log_class != "job"
        and node_of(job, fact) == node
        and (BOOT in fact.tags or None in (fact.device, fault.device) or fact.device == fault.device)
    ]
    times = [_time_of(each, at) for sign in signs for each in sign.occurrences if _follows(sign, each, fault)]
    # A log without dates that holds a boot, and not the fault, is of a later boot.
    showing = {event.source.log for event in job.of_kind(lambda event: event.cause == fault.cause)}
    times += [
        None for sign in signs if BOOT in sign.tags and sign.last.estimate is None and sign.source.log not in showing
    ]
    for source in job.sources:
        is_its_own = source is fault.source or (node is not None and (source.node == node or node in source.hosts))
        if is_its_own and (last := last_uptime(source, node, job.hosts)):
            if (boot := boot_time(last)) is not None and at.time is not None:
                times += [boot] if boot > at.time + _BOOTING else []
            elif source is fault.source and last.line > at.line and (last.uptime or 0) < (at.uptime or 0) - _BOOTING:
                times.append(None)
    return times


def _follows(sign: Event, at: Occurrence, fault: Event) -> bool:
    if sign.source.log == fault.source.log:
        return (sign.source.part, at.line) > (fault.source.part, fault.last.line) or _is_later(at, fault.last)
    return _is_later(at, fault.last)


def _is_later(at: Occurrence, fault: Occurrence) -> bool:
    return at.estimate is not None and fault.estimate is not None and at.estimate > fault.estimate


def _time_of(at: Occurrence, fault: Occurrence) -> float | None:
    """A node may boot with its clock unset, and then writes a time that is before the fault."""
    return at.estimate if _is_later(at, fault) else None
