"""Findings on how a node's GPUs are connected."""

from collections.abc import Iterator

from gpu_attribution.engine import Diagnosis, Finding, Timeline
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.rules.findings.hardware.flaws import flaw, gathered
from gpu_attribution.rules.findings.hardware.gpu_query import GpuQuery
from gpu_attribution.rules.findings.hardware.nvlink_status import NvlinkStatus, weak_links
from gpu_attribution.rules.findings.hardware.readings import readings
from gpu_attribution.rules.findings.hardware.topology import TopoMatrix, far_from_nics, weak_pairs


@check
def nvlink_degraded(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """A GPU has fewer or slower NVLinks than its siblings. PCIe cards without a bridge, and GPUs in MIG mode, may."""
    in_mig = [
        (each.speaker, gpu.values.get("uuid", ""))
        for each in readings(job, GpuQuery)
        for gpu in each.content.gpus
        if gpu.values.get("mig") == "Enabled"
    ]
    told, uuids = {speaker for speaker, _ in in_mig}, {uuid for _, uuid in in_mig}
    flaws = []
    for status in readings(job, NvlinkStatus):
        for weak in weak_links(status.content, uuids):
            flaws.append(flaw(job, status, *weak))
            told.add(status.speaker)
    for matrix in (each for each in readings(job, TopoMatrix) if each.speaker not in told):
        flaws += [flaw(job, matrix, *weak) for weak in weak_pairs(matrix.content)]
    yield from gathered(
        "perf.nvlink_degraded",
        flaws,
        fix="With no job on the node, reset its GPUs and restart Fabric Manager. If that fails, have it serviced.",
        confirm="`nvidia-smi nvlink --status` shows the same links at the same speed on every GPU.",
    )


@check
def gpu_far_from_nic(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """In `nvidia-smi topo -m`, a GPU lacks the NIC on its own PCIe switch that three quarters of the GPUs have."""
    yield from gathered(
        "perf.gpu_nic_distance",
        (flaw(job, each, *far) for each in readings(job, TopoMatrix) for far in far_from_nics(each.content)),
        fix="Look for a NIC that has dropped off the bus (`lspci`, `ibstat`), or that the container is not given.",
        confirm="In the container, `nvidia-smi topo -m` shows PIX or PXB between every GPU and a NIC.",
    )
