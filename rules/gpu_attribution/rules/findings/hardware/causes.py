"""Decides whether a fault that a capture shows is the cause of a job's failure, and whether to drain its node."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from gpu_attribution.engine import Diagnosis, Event, Finding, Phase, Ruling, Timeline, doubtful, rule, upheld
from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.ruleset import review
from gpu_attribution.engine.correlate.tolerances import MAX_ZONE_DIFFERENCE
from gpu_attribution.engine.extract.printouts import CAPTURES
from gpu_attribution.engine.model.artifacts import PrintoutLine
from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.rules.correlation.failure_window import Span, failure_window
from gpu_attribution.rules.findings.hardware.network import find_degraded_ports
from gpu_attribution.rules.findings.hardware.problems import CAPTURE_SLACK_SECONDS, describe_time_outside_job
from gpu_attribution.rules.findings.hardware.tool_outputs import ToolOutput, tool_outputs
from gpu_attribution.rules.findings.nodes import is_outside_allocation
from gpu_attribution.rules.parsers.tools.nvidia_smi import GpuQuery, GpuState

_CAPTURED_TAG = "captured"

# A capture that was taken up to this long before a failure may show what led to it.
_MAX_SECONDS_BEFORE_FAILURE = 120


def _signature(name: str, cause: str, summary: str, *tags: str) -> Signature:
    """The weight is weak, because jobs often survive each of these faults."""
    tags = (*tags, "shared", _CAPTURED_TAG)
    return Signature(
        id=name, pattern="", role="cause", cause=cause, weight="weak", summary=summary, log="node", tags=tags
    )


# These are keyed by the alert in `nvidia-smi -q`. Only the first that a capture shows becomes an event.
_GPU_FAULTS = {
    "remap_failed": _signature("captured-remap-failure", "gpu.memory", "{gpu} could not remap a memory row", "gpu"),
    "power_brake": _signature("captured-power-brake", "gpu.power", "the power supply is braking {gpu}", "gpu"),
    "thermal": _signature("captured-overheating", "gpu.thermal", "heat is slowing {gpu} down", "gpu"),
}
_PORT_DOWN = replace(
    _signature("captured-port-down", "network.link", "the port {port} is not active"), blames_node=False
)


@rule(Phase.DOWNSTREAM)
def fault_in_a_capture(job: Timeline) -> Iterator[Ruling]:
    """A power brake, overheating, a failed row remap or a dead port in a capture is the cause only if there is no
    firmer one.

    The node is drained only if the capture is from one of the job's nodes, at the time of the failure. A dead port
    never drains a node.
    """
    faults = [*_gpu_faults(job), *_dead_ports(job)]
    if not faults:
        return
    if _has_only_captures(job):
        for _, event in faults:
            yield upheld(event, "only captures were given, with no log of a job", drain=False)
            yield doubtful(event, "a capture shows a node's state, but not that this made a job fail")
        return
    signs = failure_window(job).signs
    succeeded = any(event.cause == "none" for event in job.candidates)
    if succeeded or not (signs or job.scope.terminal_state in ("fail", "timeout")):
        return
    failure = failure_window(job).span
    for output, event in faults:
        if _is_unrelated_to_failure(job, output, failure):
            continue
        if signs and failure and output.time and output.node and job.hosts.allocated(output.node):
            yield upheld(event, "it was captured on one of the job's nodes as the job failed")
        elif all(each.cause == "unknown" for each in job.candidates):
            yield upheld(event, "nothing else explains the failure", blames_node=False, drain=False)
            yield doubtful(event, "nothing ties the capture to the failure's time and nodes")


@review
def capture_told_once(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """A fault in a capture that was not the cause is reported only once, by the specific finding that has a fix."""
    return replace(diagnosis, findings=without_generic_findings(diagnosis, job.ever_tagged(_CAPTURED_TAG)))


def without_generic_findings(diagnosis: Diagnosis, events: Iterable[Event]) -> tuple[Finding, ...]:
    """The diagnosis's findings, less the generic `fault.*` ones on these events, which a specific finding replaces."""
    replaced = {quote(event.source, event.first) for event in events}
    return tuple(
        finding
        for finding in diagnosis.findings
        if not (finding.id.startswith("fault.") and finding.evidence and replaced.issuperset(finding.evidence))
    )


def _has_only_captures(job: Timeline) -> bool:
    with_captures = {output.printout.log for output in tool_outputs(job, object)}
    job_logs = [source for source in job.sources if source.log_class == "job" and source not in with_captures]
    has_job_output = job.progress or job.candidates or any(event.from_job for event in job.related)
    return job.scope.terminal_state == "unknown" and not (job_logs or has_job_output or job.workload.start)


def _is_unrelated_to_failure(job: Timeline, output: ToolOutput[Any], failure: Span | None) -> bool:
    """Whether the capture is known to be from another node, or from another time."""
    printout, time = output.printout, output.time
    trained_on = any(mark.source is printout.log and mark.at.line > printout.last_line for mark in job.progress)
    if trained_on or is_outside_allocation(job, output.node) or describe_time_outside_job(job, time):
        return True
    if time is None or failure is None:
        return False
    if job.workload.start is None:
        return not failure[0] - MAX_ZONE_DIFFERENCE <= time <= failure[1] + MAX_ZONE_DIFFERENCE
    end = job.workload.end.timestamp() if job.workload.end else failure[1] + CAPTURE_SLACK_SECONDS
    return not failure[0] - _MAX_SECONDS_BEFORE_FAILURE <= time <= end + CAPTURE_SLACK_SECONDS


def _gpu_faults(job: Timeline) -> Iterator[tuple[ToolOutput[Any], Event]]:
    for output in tool_outputs(job, GpuQuery):
        for key, signature in _GPU_FAULTS.items():
            if gpus := [gpu for gpu in output.content.gpus if key in gpu.alerts]:
                event = _make_event(output, signature, [gpu.alerts[key] for gpu in gpus], _gpu_fields(gpus))
                event.device = gpus[0].address if len(gpus) == 1 else None
                yield output, event
                break


def _dead_ports(job: Timeline) -> Iterator[tuple[ToolOutput[Any], Event]]:
    for output, degraded in find_degraded_ports(job):
        ports = output.content.ports
        suspects = degraded if any(port.active for port in ports) else ports
        if down := [port for port in suspects if not port.active]:
            yield output, _make_event(output, _PORT_DOWN, [port.state_line for port in down], {"port": down[0].name})


def _make_event(
    output: ToolOutput[Any], signature: Signature, lines: list[PrintoutLine], fields: dict[str, str]
) -> Event:
    # A capture is evidence about a node, even when it was printed into a job's log.
    source = replace(output.printout.log, format=CAPTURES, log_class="node")
    first, last = output.occurrence(lines[0]), output.occurrence(lines[-1])
    return Event(signature, source, first, last, fields, len(lines), node=output.node)


def _gpu_fields(gpus: list[GpuState]) -> dict[str, str]:
    if len(gpus) > 1:
        return {"gpu": f"{len(gpus)} GPUs"}
    [gpu] = gpus
    identity = {f"gpu_{key}": gpu.values[key] for key in ("uuid", "serial") if gpu.values.get(key, "N/A") != "N/A"}
    return {"gpu": f"GPU {gpu.address}" if gpu.address else "a GPU", **identity}
