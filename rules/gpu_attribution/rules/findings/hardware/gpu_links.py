"""Finds GPUs whose NVLinks, or whose path to a NIC, are worse than those of the node's other GPUs."""

import re
from collections.abc import Collection, Iterator, Sequence

from gpu_attribution.engine import Diagnosis, Finding, Timeline
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.model.artifacts import PrintoutLine
from gpu_attribution.rules.findings.hardware.problems import combine_problems, make_problem, name_gpus
from gpu_attribution.rules.findings.hardware.tool_outputs import tool_outputs
from gpu_attribution.rules.parsers.tools.nvidia_smi import GpuLinks, GpuQuery, NvlinkStatus, TopoMatrix

# These models are built into an NVLink mesh. A PCIe card has links only where a bridge is fitted.
_MESHED_MODEL = re.compile(r"(?!.*(?:PCIe|PCIE|NVL|GH200)).*(?:SXM|HBM|\bH[128]00\b|\bH20\b|\bG?B[123]00\b)")
# These use every link that they have, whereas the export models leave some off.
_MODEL_USING_ALL_LINKS = re.compile(r"\b(?:A100|H[12]00|G?B[23]00)\b")
# A virtual machine with fewer GPUs than a board has may be cut off from the mesh by design.
_MIN_GPUS_PER_BOARD = 4
_MIN_RELATIVE_SPEED = 0.9
# The links that NVSwitches give every pair of GPUs: on the export models, on A100, and from H100 onwards.
_NVSWITCH_LINKS = (8, 12, 18)
_GPUS_PER_NVSWITCH_BOARD = 8
# With fewer links than this, pairs differ by design, as in a V100 cube mesh.
_MIN_LINKS_IN_EVEN_MESH = 4
# On these PCIe paths, traffic does not pass through the CPU.
_NEAR_PATHS = ("PIX", "PXB")
# Some boards have one NIC for every two GPUs, so a distant NIC is a problem only if most GPUs have a near one.
_MIN_SHARE_NEAR_A_NIC = 0.75

# A sentence for the finding, and the lines to quote.
_Description = tuple[str, list[PrintoutLine]]


@check
def nvlink_degraded(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """Reports a GPU with fewer or slower NVLinks than the node's other GPUs.

    PCIe cards without a bridge, and GPUs in MIG mode, have no links by design and are left out.
    """
    mig_uuids, skip_matrix = set(), set()
    for query in tool_outputs(job, GpuQuery):
        for gpu in query.content.gpus:
            if gpu.values.get("mig") == "Enabled":
                mig_uuids.add(gpu.values.get("uuid", ""))
                skip_matrix.add(query.node_key)
    problems = []
    for status in tool_outputs(job, NvlinkStatus):
        for description in _degraded_in_status(status.content, mig_uuids):
            problems.append(make_problem(job, status, *description))
            skip_matrix.add(status.node_key)
    for matrix in tool_outputs(job, TopoMatrix):
        if matrix.node_key not in skip_matrix:
            problems += [make_problem(job, matrix, *each) for each in _degraded_in_matrix(matrix.content)]
    yield from combine_problems(
        "perf.nvlink_degraded",
        problems,
        fix="With no job on the node, reset its GPUs and restart Fabric Manager. If that fails, have it serviced.",
        confirm="`nvidia-smi nvlink --status` shows the same links at the same speed on every GPU.",
    )


def _degraded_in_status(status: NvlinkStatus, mig_uuids: Collection[str]) -> Iterator[_Description]:
    by_problem: dict[str, list[tuple[GpuLinks, PrintoutLine | None]]] = {}
    for gpu in status.gpus:
        if gpu.uuid in mig_uuids:
            continue
        siblings = [each for each in status.gpus if each.model == gpu.model]
        fastest = max((speed for each in siblings for speed in each.speeds), default=0)
        if missing := _describe_missing_links(gpu, siblings):
            by_problem.setdefault(missing, []).append((gpu, next(iter(gpu.inactive), None)))
        elif gpu.speeds and min(gpu.speeds) < _MIN_RELATIVE_SPEED * fastest:
            slow = f"a link runs at {min(gpu.speeds):g} GB/s, where others run at {fastest:g}"
            by_problem.setdefault(slow, []).append((gpu, gpu.slowest))
    for problem, group in by_problem.items():
        first, line = group[0]
        lines = [first.heading, line] if line else [first.heading]
        yield f"{name_gpus([gpu.index for gpu, _ in group])}: {problem}", lines


def _describe_missing_links(gpu: GpuLinks, siblings: Sequence[GpuLinks]) -> str | None:
    active, most_active = len(gpu.speeds), max(len(each.speeds) for each in siblings)
    meshed, whole_board = _MESHED_MODEL.match(gpu.model), len(siblings) >= _MIN_GPUS_PER_BOARD
    if not active:
        part_of_a_board = most_active or whole_board or gpu.index >= len(siblings)
        return "every NVLink is inactive" if meshed and part_of_a_board else None
    # If the last GPU lists fewer links and no inactive one, the output may only have been cut short.
    if active < most_active and (gpu.inactive or gpu is not siblings[-1]):
        return f"{active} NVLinks are active, where other GPUs have {most_active}"
    if gpu.inactive and meshed and whole_board and _MODEL_USING_ALL_LINKS.search(gpu.model):
        return f"{active} of {active + len(gpu.inactive)} NVLinks are active"
    return None


def _degraded_in_matrix(matrix: TopoMatrix) -> Iterator[_Description]:
    links, rows = matrix.links, matrix.rows
    best, worst = max(links.values(), default=0), min(links.values(), default=0)
    best_is_usual = 2 * sum(count == best for count in links.values()) >= len(links)
    has_nvswitch_links = best >= _NVSWITCH_LINKS[0]
    if worst:
        meshed = has_nvswitch_links or (best_is_usual and best >= _MIN_LINKS_IN_EVEN_MESH)
    else:  # bridged PCIe cards are linked in small groups, and not at all between the groups
        meshed = has_nvswitch_links and best_is_usual
    if worst < best and meshed:
        weak = [gpu for gpu in rows if all(count < best for pair, count in links.items() if gpu in pair)]
        gpus = weak or list(min(links, key=links.__getitem__))
        have = f"only {worst} NVLinks" if worst else "no NVLink"
        sentence = f"{name_gpus(gpus)}: {have} to {'other GPUs' if weak else 'each other'}"
        yield f"{sentence}, where other pairs have {best}", [rows[gpu] for gpu in gpus]
    elif worst == best and has_nvswitch_links and len(rows) >= _GPUS_PER_NVSWITCH_BOARD:
        expected = next((count for count in _NVSWITCH_LINKS if count >= best), best)
        if best < expected:
            yield f"every pair of GPUs has {best} NVLinks, where NVSwitches give {expected}", list(rows.values())[:1]


@check
def gpu_far_from_nic(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """Reports a GPU that has no NIC on its own PCIe switch in `nvidia-smi topo -m`, when three quarters of the node's
    GPUs have one."""
    problems = []
    for matrix in tool_outputs(job, TopoMatrix):
        paths = matrix.content.nic_paths
        far = [gpu for gpu, path in paths.items() if path not in _NEAR_PATHS]
        if far and len(paths) - len(far) >= _MIN_SHARE_NEAR_A_NIC * len(paths):
            sentence = f"the nearest NIC is across {paths[far[0]]}, where other GPUs share a PCIe switch with one"
            lines = [matrix.content.rows[gpu] for gpu in far]
            problems.append(make_problem(job, matrix, f"{name_gpus(far)}: {sentence}", lines))
    yield from combine_problems(
        "perf.gpu_nic_distance",
        problems,
        fix="Look for a NIC that has dropped off the bus (`lspci`, `ibstat`), or that the container is not given.",
        confirm="In the container, `nvidia-smi topo -m` shows PIX or PXB between every GPU and a NIC.",
    )
