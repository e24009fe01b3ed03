"""Reads what diagnostic tools print, and says what in it makes a job slow."""

from gpu_attribution.rules.findings.hardware import (
    capture,
    gpu_query,
    ibstat,
    nvlink_status,
    perf_report,
    port_counters,
    topology,
    turbostat,
)
from gpu_attribution.rules.findings.hardware.congestion import fabric_congestion
from gpu_attribution.rules.findings.hardware.gpu_memory import gpu_needs_service
from gpu_attribution.rules.findings.hardware.host_cpu import cpu_idle_states, smmu_command_queue
from gpu_attribution.rules.findings.hardware.links import gpu_far_from_nic, nvlink_degraded
from gpu_attribution.rules.findings.hardware.nodes import gpu_model_from_captures
from gpu_attribution.rules.findings.hardware.ports import ib_port_down
from gpu_attribution.rules.findings.hardware.throttling import gpu_throttled
from gpu_attribution.rules.findings.hardware.verdicts import capture_told_once, fault_in_a_capture
from gpu_attribution.rules.parts import Part

_FORMATS = (capture, gpu_query, nvlink_status, topology, ibstat, port_counters, turbostat, perf_report)

PARTS: tuple[Part, ...] = (
    *(module.READER for module in _FORMATS),
    fault_in_a_capture,
    capture_told_once,
    gpu_model_from_captures,
    gpu_throttled,
    gpu_needs_service,
    nvlink_degraded,
    gpu_far_from_nic,
    ib_port_down,
    fabric_congestion,
    smmu_command_queue,
    cpu_idle_states,
)
