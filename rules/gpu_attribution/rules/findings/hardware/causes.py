"""When what a capture shows is the cause of a failure, and when its node is at fault."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpu_attribution.engine import Diagnosis, Event, Phase, Ruling, Timeline, doubtful, rule, upheld
from gpu_attribution.engine.correlate.ruleset import review
from gpu_attribution.engine.extract.printouts import CAPTURES
from gpu_attribution.engine.model.artifacts import PrintoutLine
from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.rules.correlation.failure_window import Span, failure_window
from gpu_attribution.rules.findings.hardware.network import weak_ports
from gpu_attribution.rules.findings.hardware.problems import NEAR_THE_JOB, away_from_job, findings_without
from gpu_attribution.rules.findings.hardware.tool_outputs import Reading, is_foreign, readings
from gpu_attribution.rules.parsers.tools.nvidia_smi import GpuQuery, GpuState

_FROM_CAPTURE = "captured"

# How long before a failure a capture may show what led to it.
_LEAD = 120
_WIDEST_ZONE_GAP = 26 * 3600


def _fault(name: str, cause: str, summary: str, *tags: str) -> Signature:
    """Jobs survive all of these."""
    tags = (*tags, "shared", _FROM_CAPTURE)
    return Signature(
        id=name, pattern="", role="cause", cause=cause, weight="weak", summary=summary, log="node", tags=tags
    )


# The first that a capture shows stands for it.
_GPU_FAULTS = {
    "remap_failed": _fault("captured-remap-failure", "gpu.memory", "{gpu} could not remap a memory row", "gpu"),
    "power_brake": _fault("captured-power-brake", "gpu.power", "the power supply is braking {gpu}", "gpu"),
    "thermal": _fault("captured-overheating", "gpu.thermal", "heat is slowing {gpu} down", "gpu"),
}
_PORT_DOWN = replace(_fault("captured-port-down", "network.link", "the port {port} is not active"), blames_node=False)


@rule(Phase.DOWNSTREAM)
def fault_in_a_capture(job: Timeline) -> Iterator[Ruling]:
    """A power brake, overheating, a failed remap or a dead port in a capture is a cause only if no firm one stands.

    Its node is drained only if the capture is dated at the failure, on a node of the job that is known.
    No node is drained for a port.
    """
    faulty = [*_in_gpus(job), *_in_ports(job)]
    if not faulty:
        return
    if _has_no_job(job):
        for _, event in faulty:
            yield upheld(event, "nothing else is there to explain", drain=False)
            yield doubtful(event, "a capture shows a node's state, and not that a job failed of it")
        return
    signs = failure_window(job).signs
    succeeded = any(event.cause == "none" for event in job.candidates)
    if succeeded or not (signs or job.scope.terminal_state in ("fail", "timeout")):
        return
    failure = failure_window(job).span
    for reading, event in faulty:
        if _is_of_another_time_or_place(job, reading, failure):
            continue
        if signs and failure and reading.time and reading.node and job.hosts.allocated(reading.node):
            yield upheld(event, "it was captured on one of the job's nodes as the job failed")
        elif all(each.cause == "unknown" for each in job.candidates):
            yield upheld(event, "nothing else explains the failure", blames_node=False, drain=False)
            yield doubtful(event, "nothing ties the capture to the failure's time and nodes")


@review
def capture_told_once(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """A fault in a capture that was not the cause is told by its own finding alone, which has a fix."""
    captured = job.ever_tagged(_FROM_CAPTURE)
    return replace(diagnosis, findings=findings_without(diagnosis, captured))


def _has_no_job(job: Timeline) -> bool:
    only_captures = {each.printout.log for each in readings(job, object)}
    logs = [source for source in job.sources if source.log_class == "job" and source not in only_captures]
    spoke = job.progress or job.candidates or any(event.from_job for event in job.related)
    return job.scope.terminal_state == "unknown" and not (logs or spoke or job.workload.start)


def _is_of_another_time_or_place(job: Timeline, reading: Reading[Any], failure: Span | None) -> bool:
    printout, time = reading.printout, reading.time
    trained_on = any(mark.source is printout.log and mark.at.line > printout.last_line for mark in job.progress)
    if trained_on or is_foreign(job, reading) or away_from_job(job, time):
        return True
    if time is None or failure is None:
        return False
    if job.workload.start is None:
        return not failure[0] - _WIDEST_ZONE_GAP <= time <= failure[1] + _WIDEST_ZONE_GAP
    end = job.workload.end.timestamp() if job.workload.end else failure[1] + NEAR_THE_JOB
    return not failure[0] - _LEAD <= time <= end + NEAR_THE_JOB


def _in_gpus(job: Timeline) -> Iterator[tuple[Reading[Any], Event]]:
    for reading in readings(job, GpuQuery):
        for key, signature in _GPU_FAULTS.items():
            if gpus := [gpu for gpu in reading.content.gpus if gpu.shows(key)]:
                event = _event(reading, signature, [gpu.lines[key] for gpu in gpus], _fields(gpus))
                event.device = gpus[0].address if len(gpus) == 1 else None
                yield reading, event
                break


def _in_ports(job: Timeline) -> Iterator[tuple[Reading[Any], Event]]:
    for reading, weak in weak_ports(job):
        ports = reading.content.ports
        suspects = weak if any(port.active for port in ports) else ports
        if down := [port for port in suspects if not port.active]:
            yield reading, _event(reading, _PORT_DOWN, [port.lines[1] for port in down], {"port": down[0].name})


def _event(reading: Reading[Any], signature: Signature, lines: list[PrintoutLine], fields: dict[str, str]) -> Event:
    # Even in a job's log, it speaks for a node.
    source = replace(reading.printout.log, format=CAPTURES, log_class="node")
    return Event(signature, source, reading.at(lines[0]), reading.at(lines[-1]), fields, len(lines), node=reading.node)


def _fields(gpus: list[GpuState]) -> dict[str, str]:
    if len(gpus) > 1:
        return {"gpu": f"{len(gpus)} GPUs"}
    known = {f"gpu_{key}": value for key in ("uuid", "serial") if (value := gpus[0].values.get(key, "N/A")) != "N/A"}
    return {"gpu": f"GPU {gpus[0].address}" if gpus[0].address else "a GPU", **known}
