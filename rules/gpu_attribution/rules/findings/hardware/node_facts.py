"""Collects what captures show of each node's GPUs, links and NCCL settings, for the checks on a job's speed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpu_attribution.engine import Diagnosis, Evidence, Timeline
from gpu_attribution.engine.correlate.ruleset import review
from gpu_attribution.engine.text.wording import natural_order, printable
from gpu_attribution.rules.findings.hardware.tool_outputs import ToolOutput, tool_outputs
from gpu_attribution.rules.findings.nodes import is_outside_allocation
from gpu_attribution.rules.parsers.tools.capture_script import Capture
from gpu_attribution.rules.parsers.tools.ibstat import Port, Ports
from gpu_attribution.rules.parsers.tools.nvidia_smi import GpuQuery, NvlinkStatus, TopoMatrix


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
