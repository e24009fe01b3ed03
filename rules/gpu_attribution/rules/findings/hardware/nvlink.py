"""Findings on how a node's GPUs are connected."""

import re
from collections.abc import Collection, Iterator, Sequence

from gpu_attribution.engine import Diagnosis, Finding, Timeline
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.model.artifacts import PrintoutLine
from gpu_attribution.rules.findings.hardware.problems import flaw, gathered, name_gpus
from gpu_attribution.rules.findings.hardware.tool_outputs import readings
from gpu_attribution.rules.parsers.tools.nvidia_smi import PCIE_PATHS, GpuLinks, GpuQuery, NvlinkStatus, TopoMatrix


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


# Modules that are built into a mesh. A PCIe card has links only where a bridge is fitted.
_MESHED = re.compile(r"(?!.*(?:PCIe|PCIE|NVL|GH200)).*(?:SXM|HBM|\bH[128]00\b|\bH20\b|\bG?B[123]00\b)")
# Those of them that use every link they have. The export models leave some off.
_USES_ALL = re.compile(r"\b(?:A100|H[12]00|G?B[23]00)\b")
# A virtual machine with fewer GPUs than a board has may be cut off from the mesh.
_WHOLE_BOARD = 4
_SLOWER = 0.9


def weak_links(status: NvlinkStatus, partitioned: Collection[str]) -> Iterator[tuple[str, list[PrintoutLine]]]:
    """`partitioned` are the UUIDs of GPUs in MIG mode, which turns NVLink off."""
    found: dict[str, list[tuple[GpuLinks, PrintoutLine | None]]] = {}
    for gpu in (gpu for gpu in status.gpus if gpu.uuid not in partitioned):
        siblings = [each for each in status.gpus if each.model == gpu.model]
        fastest = max((speed for each in siblings for speed in each.speeds), default=0)
        if lack := _lack(gpu, siblings):
            found.setdefault(lack, []).append((gpu, next(iter(gpu.inactive), None)))
        elif gpu.speeds and min(gpu.speeds) < _SLOWER * fastest:
            slow = f"a link runs at {min(gpu.speeds):g} GB/s, where others run at {fastest:g}"
            found.setdefault(slow, []).append((gpu, gpu.slowest))
    for what, members in found.items():
        gpu, line = members[0]
        yield f"{name_gpus([str(gpu.index) for gpu, _ in members])}: {what}", [gpu.line, *filter(None, [line])]


def _lack(gpu: GpuLinks, siblings: Sequence[GpuLinks]) -> str | None:
    most, meshed = max(len(each.speeds) for each in siblings), _MESHED.match(gpu.model)
    if not gpu.speeds:
        one_of_a_board = most or len(siblings) >= _WHOLE_BOARD or gpu.index >= len(siblings)
        return "every NVLink is inactive" if meshed and one_of_a_board else None
    # The last GPU's list may only have been cut short.
    if len(gpu.speeds) < most and (gpu.inactive or gpu is not siblings[-1]):
        return f"{len(gpu.speeds)} NVLinks are active, where other GPUs have {most}"
    if gpu.inactive and meshed and _USES_ALL.search(gpu.model) and len(siblings) >= _WHOLE_BOARD:
        return f"{len(gpu.speeds)} of {len(gpu.speeds) + len(gpu.inactive)} NVLinks are active"
    return None


# What every pair has through NVSwitches: the export models, A100, and H100 onwards.
_SWITCHED = (8, 12, 18)
# Below this, pairs differ by design, as in a V100 cube mesh.
_EVEN_MESH = 4
_SWITCHED_BOARD = 8
# Some boards have one NIC for every two GPUs.
_MOST_SIBLINGS = 0.75


def weak_pairs(topology: TopoMatrix) -> Iterator[tuple[str, list[PrintoutLine]]]:
    links, rows = topology.links, topology.rows
    best, worst = max(links.values(), default=0), min(links.values(), default=0)
    usual = 2 * sum(count == best for count in links.values()) >= len(links)
    # Bridged PCIe cards are linked in small groups, and not at all between them.
    meshed = (usual and best >= (_EVEN_MESH if worst else _SWITCHED[0])) or (worst and best >= _SWITCHED[0])
    if worst < best and meshed:
        weak = [gpu for gpu in rows if all(count < best for pair, count in links.items() if gpu in pair)]
        pair = min(links, key=lambda pair: links[pair])
        gpus = weak or list(pair)
        have = f"only {worst} NVLinks" if worst else "no NVLink"
        sentence = f"{name_gpus(list(map(str, gpus)))}: {have} to {'other GPUs' if weak else 'each other'}"
        yield f"{sentence}, where other pairs have {best}", [rows[gpu] for gpu in gpus]
    elif (
        len(rows) >= _SWITCHED_BOARD and worst == best and best not in _SWITCHED and _SWITCHED[0] < best < _SWITCHED[-1]
    ):
        due = min(count for count in _SWITCHED if count > best)
        yield f"every pair of GPUs has {best} NVLinks, where NVSwitches give {due}", list(rows.values())[:1]


def far_from_nics(topology: TopoMatrix) -> Iterator[tuple[str, list[PrintoutLine]]]:
    far = [gpu for gpu, path in topology.nics.items() if path not in PCIE_PATHS[:2]]
    if far and len(topology.nics) - len(far) >= _MOST_SIBLINGS * len(topology.nics):
        sentence = f"the nearest NIC is across {topology.nics[far[0]]}, where other GPUs share a PCIe switch with one"
        yield f"{name_gpus(list(map(str, far)))}: {sentence}", [topology.rows[gpu] for gpu in far]
