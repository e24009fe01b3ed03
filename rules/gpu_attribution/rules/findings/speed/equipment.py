"""Works out whether a job's nodes have NVLink and RDMA, and how fast, from captures, NCCL's lines and the GPU model."""

import re
from statistics import median
from typing import NamedTuple

from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Diagnosis
from gpu_attribution.engine.model.sections import Evidence
from gpu_attribution.rules.findings.hardware.node_facts import collect_node_facts
from gpu_attribution.rules.findings.speed.nccl_log import index_notes

_WITH_NVLINK = re.compile(r"SXM|H100 80GB HBM3|\b(?:H200|G?B[23]00)\b(?! NVL\b)")
_IN_NVLINK_RACKS = re.compile(r"\bGB[23]00\b")
_WITHOUT_RDMA = re.compile(r"GeForce|\bRTX\b|\b(?:T4|A10G?|L4)\b")
_HOPPER_OR_LATER = re.compile(r"\b(?:H100|H200|H800|G?B[23]00)\b")
# This is half of what such nodes usually have, so that a slower fabric is not mistaken for a slow job.
_ASSUMED_GIGABITS = 200


class Presence(NamedTuple):
    # None if nothing shows whether the hardware is there.
    present: bool | None
    evidence: Evidence | None = None


class Fabric(NamedTuple):
    """The number and the rate of the RDMA ports that NCCL uses on one node."""

    ports: int | None
    gigabits: float
    # None if the rate is only assumed.
    evidence: Evidence | None


class Equipment:
    def __init__(self, job: Timeline, diagnosis: Diagnosis) -> None:
        self._notes = index_notes(job)
        self._captured = collect_node_facts(job)
        models = (diagnosis.workload.gpu_model, *(each.gpu_model for each in self._captured))
        self.gpu_model = next(filter(None, models), "")

    @property
    def in_nvlink_racks(self) -> bool:
        return bool(_IN_NVLINK_RACKS.search(self.gpu_model))

    def nvlink(self, node: str | None) -> Presence:
        """Whether NVLink joins all of the node's GPUs."""
        nvswitch_lines = self._notes.find("nccl-nvswitch")
        fully_meshed = bool(nvswitch_lines or _WITH_NVLINK.search(self.gpu_model))
        # A job's nodes are alike, so the other nodes' captures stand in for a missing one.
        captures = [each for each in self._captured if each.node == node] or self._captured
        if informative := [each for each in captures if each.has_nvlink is not None]:
            # Bridges join PCIe cards in pairs, and NCCL then rightly uses shared memory between the pairs.
            bridged = not fully_meshed and self._uses_p2p(node)
            return Presence(
                all(each.has_nvlink for each in informative) and not bridged, informative[0].nvlink_evidence
            )
        return Presence(fully_meshed or None, nvswitch_lines[0].evidence if nvswitch_lines else None)

    def rdma(self) -> Presence:
        if with_ports := [each for each in self._captured if each.rdma_ports]:
            return Presence(True, with_ports[0].rdma_evidence)
        if devices := self._notes.find("nccl-rdma-devices"):
            return Presence(True, devices[0].evidence)
        lacking = any(each.rdma_ports is not None for each in self._captured) or _WITHOUT_RDMA.search(self.gpu_model)
        return Presence(False if lacking else None)

    def fabric(self) -> Fabric | None:
        lines = self._notes.find("nccl-rdma-devices")
        used = min((re.findall(r"\[\d+\]([^\s/]+)", line.fields["devices"]) for line in lines), key=len, default=[])
        for captured in self._captured:
            ports = [port for port in captured.rdma_ports or () if port.name in used] or captured.rdma_ports
            if ports:
                rate = median(port.rate for port in ports)
                count = sum(port.rate >= rate for port in ports)
                return Fabric(min(count, len(used) or count), rate, captured.rdma_evidence)
        if speeds := self._notes.find("nccl-rdma-speed"):
            slowest = min(speeds, key=lambda line: int(line.fields["megabits"]))
            return Fabric(len(used) or None, int(slowest.fields["megabits"]) / 1000, slowest.evidence)
        return Fabric(len(used) or None, _ASSUMED_GIGABITS, None) if _HOPPER_OR_LATER.search(self.gpu_model) else None

    def _uses_p2p(self, node: str | None) -> bool:
        notes = self._notes
        return "nccl-via-p2p" in notes.truncated or any(line.node == node for line in notes.find("nccl-via-p2p"))
