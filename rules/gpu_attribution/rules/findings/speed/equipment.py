"""Works out each node's GPUs, links and NCCL settings, from captures, NCCL's lines and the GPU model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

from gpu_attribution.engine import Diagnosis, Evidence, Timeline
from gpu_attribution.engine.correlate.ruleset import review
from gpu_attribution.engine.text.wording import natural_order, printable
from gpu_attribution.rules.findings.hardware.tool_outputs import ToolOutput, tool_outputs
from gpu_attribution.rules.findings.nodes import is_outside_allocation
from gpu_attribution.rules.findings.speed.nccl_log import index_notes
from gpu_attribution.rules.parsers.tools.capture_script import Capture
from gpu_attribution.rules.parsers.tools.ibstat import Port, Ports
from gpu_attribution.rules.parsers.tools.nvidia_smi import GpuQuery, NvlinkStatus, TopoMatrix

_WITH_NVLINK = re.compile(r"SXM|H100 80GB HBM3|\b(?:H200|G?B[23]00)\b(?! NVL\b)")
_IN_NVLINK_RACKS = re.compile(r"\bGB[23]00\b")
_WITHOUT_RDMA = re.compile(r"GeForce|\bRTX\b|\b(?:T4|A10G?|L4)\b")
_HOPPER_OR_LATER = re.compile(r"\b(?:H100|H200|H800|G?B[23]00)\b")
# This is half of what such nodes usually have, so that a slower fabric is not mistaken for a slow job.
_ASSUMED_GIGABITS = 200


@dataclass(frozen=True, kw_only=True)
class NcclSettings:
    variables: Mapping[str, str]
    # None if NCCL_TOPO_FILE is not set.
    topology_file_readable: bool | None
    # Whether the file that NCCL tries without that variable is readable.
    default_topology_readable: bool
    evidence: Evidence


@dataclass(kw_only=True)
class NodeFacts:
    """What is known of one node. A field is None if no capture shows it."""

    node: str | None
    gpu_model: str | None = None
    driver_version: str | None = None
    has_nvlink: bool | None = None
    nvlink_evidence: Evidence | None = None
    # Only the active ports are listed.
    rdma_ports: tuple[Port, ...] | None = None
    rdma_evidence: Evidence | None = None
    host: NcclSettings | None = None
    container: NcclSettings | None = None


def collect_node_facts(job: Timeline) -> list[NodeFacts]:
    """Later captures override earlier ones. All the captures whose node is unknown count as one node."""
    nodes: dict[str | None, NodeFacts] = {}
    for output in sorted(tool_outputs(job, object), key=lambda each: each.time or 0):
        if not is_outside_allocation(job, output.node):
            _update(nodes.setdefault(output.node, NodeFacts(node=output.node)), output)
    return sorted(nodes.values(), key=lambda facts: natural_order(facts.node or ""))


def _update(facts: NodeFacts, output: ToolOutput[object]) -> None:
    match output.content:
        case GpuQuery(driver_version=driver, gpus=gpus):
            facts.driver_version = driver or facts.driver_version
            facts.gpu_model = gpus[-1].values.get("model") or facts.gpu_model
        case NvlinkStatus(gpus=linked):
            facts.gpu_model = facts.gpu_model or linked[0].model
            active = next((gpu.slowest for gpu in linked if gpu.slowest), None)
            facts.has_nvlink, facts.nvlink_evidence = active is not None, output.quote(active or linked[0].heading)
        case TopoMatrix(links=links, rows=rows) if links:
            facts.has_nvlink = any(links.values())
            facts.nvlink_evidence = output.quote(rows[max(links, key=lambda pair: links[pair])[0]])
        case Ports(ports=ports):
            facts.rdma_ports = tuple(port for port in ports if port.active)
            facts.rdma_evidence = output.quote(max(facts.rdma_ports or ports, key=lambda port: port.rate).rate_line)
        case Capture(values=values, lines=lines) as capture if "topology_file" in values:
            settings = NcclSettings(
                variables=capture.variables,
                topology_file_readable={"readable": True, "unreadable": False}.get(values["topology_file"]),
                default_topology_readable=values.get("default_topology_file") == "readable",
                evidence=output.quote(lines.get("NCCL_TOPO_FILE") or lines["topology_file"]),
            )
            if values.get("place") == "container":
                facts.container = settings
            else:
                facts.host = settings


@review
def gpu_model_from_captures(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """Takes the job's GPU model from its captures, if nothing else names it and the captures agree."""
    models = {facts.gpu_model for facts in collect_node_facts(job) if facts.gpu_model}
    if diagnosis.workload.gpu_model or len(models) != 1:
        return diagnosis
    return replace(diagnosis, workload=replace(diagnosis.workload, gpu_model=printable(models.pop())))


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
        self.in_nvlink_racks = bool(_IN_NVLINK_RACKS.search(self.gpu_model))

    def nvlink(self, node: str | None) -> Presence:
        """Whether NVLink joins all of the node's GPUs."""
        nvswitch_lines = self._notes.find("nccl-nvswitch")
        fully_meshed = bool(nvswitch_lines or _WITH_NVLINK.search(self.gpu_model))
        # A job's nodes are alike, so the other nodes' captures stand in for a missing one.
        captures = [each for each in self._captured if each.node == node] or self._captured
        if informative := [each for each in captures if each.has_nvlink is not None]:
            # Bridges join PCIe cards in pairs, and NCCL then rightly uses shared memory between the pairs.
            bridged = not fully_meshed and self._uses_p2p(node)
            linked = all(each.has_nvlink for each in informative)
            return Presence(linked and not bridged, informative[0].nvlink_evidence)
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
