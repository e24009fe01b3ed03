"""Whether the job's nodes have NVLink and RDMA, and how fast, from captures, NCCL's own lines and the GPU model."""

import re
from statistics import median
from typing import NamedTuple

from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Diagnosis
from gpu_attribution.engine.model.sections import Evidence
from gpu_attribution.rules.findings.hardware.node_facts import NodeFacts, collect_node_facts
from gpu_attribution.rules.findings.speed.nccl_log import notes_of

_WITH_NVLINK = re.compile(r"SXM|H100 80GB HBM3|\b(?:H200|G?B[23]00)\b(?! NVL\b)")
_IN_NVLINK_RACKS = re.compile(r"\bGB[23]00\b")
_WITHOUT_RDMA = re.compile(r"GeForce|\bRTX\b|\b(?:T4|A10G?|L4)\b")
_HOPPER_OR_LATER = re.compile(r"\b(?:H100|H200|H800|G?B[23]00)\b")
# Half of what such nodes are usually built with, so that a slower fabric is not taken for a slow job.
_LEAST_GIGABITS = 200


class Presence(NamedTuple):
    # None if nothing says.
    present: bool | None
    evidence: Evidence | None = None


class Fabric(NamedTuple):
    ports: int | None
    gigabits: float
    # None if the rate is only assumed.
    evidence: Evidence | None


class Equipment:
    def __init__(self, job: Timeline, diagnosis: Diagnosis) -> None:
        self._notes = notes_of(job)
        self._captured = collect_node_facts(job)
        models = (diagnosis.workload.gpu_model, *(each.gpu_model for each in self._captured))
        self.gpu_model = next(filter(None, models), "")

    @property
    def in_nvlink_racks(self) -> bool:
        return bool(_IN_NVLINK_RACKS.search(self.gpu_model))

    def nvlink(self, node: str | None) -> Presence:
        """Whether all of a node's GPUs are joined by it."""
        switched = [said.evidence for said in self._notes.of("nccl-nvswitch")[:1]]
        throughout = bool(switched or _WITH_NVLINK.search(self.gpu_model))
        if said := [each for each in self._about(node) if each.has_nvlink is not None]:
            # Bridges join PCIe cards in pairs, and NCCL then rightly takes shared memory from pair to pair.
            bridged = not throughout and self._uses_p2p(node)
            return Presence(all(each.has_nvlink for each in said) and not bridged, said[0].nvlink_evidence)
        return Presence(throughout or None, *switched)

    def rdma(self) -> Presence:
        if having := [each for each in self._captured if each.rdma_ports]:
            return Presence(True, having[0].rdma_evidence)
        if found := self._notes.of("nccl-rdma-devices"):
            return Presence(True, found[0].evidence)
        lacking = any(each.rdma_ports is not None for each in self._captured) or _WITHOUT_RDMA.search(self.gpu_model)
        return Presence(False if lacking else None)

    def fabric(self) -> Fabric | None:
        """The RDMA ports of a node that NCCL uses."""
        listings = [
            re.findall(r"\[\d+\]([^\s/]+)", said.fields["devices"]) for said in self._notes.of("nccl-rdma-devices")
        ]
        used = min(listings, key=len, default=[])
        for captured in self._captured:
            ports = [port for port in captured.rdma_ports or () if port.name in used] or captured.rdma_ports
            if ports:
                rate = median(port.rate for port in ports)
                count = sum(port.rate >= rate for port in ports)
                return Fabric(min(count, len(used) or count), rate, captured.rdma_evidence)
        if speeds := self._notes.of("nccl-rdma-speed"):
            slowest = min(speeds, key=lambda said: int(said.fields["megabits"]))
            return Fabric(len(used) or None, int(slowest.fields["megabits"]) / 1000, slowest.evidence)
        return Fabric(len(used) or None, _LEAST_GIGABITS, None) if _HOPPER_OR_LATER.search(self.gpu_model) else None

    def _uses_p2p(self, node: str | None) -> bool:
        return "nccl-via-p2p" in self._notes.cut or any(said.node == node for said in self._notes.of("nccl-via-p2p"))

    def _about(self, node: str | None) -> list[NodeFacts]:
        """The node's own capture; else the others', as a job's nodes are alike."""
        return [each for each in self._captured if each.node == node] or self._captured
