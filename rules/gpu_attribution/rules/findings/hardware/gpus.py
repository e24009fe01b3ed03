"""Finds GPUs that are throttled, that need service, or whose NVLinks or path to a NIC are worse than their peers'."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from gpu_attribution.engine import Diagnosis, Event, Finding, Timeline
from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.ruleset import check, review
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.engine.model.artifacts import PrintoutLine
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.text.wording import listed
from gpu_attribution.rules.findings.hardware.causes import without_generic_findings
from gpu_attribution.rules.findings.hardware.problems import NodeProblem, combine_problems, make_problem
from gpu_attribution.rules.findings.hardware.tool_outputs import tool_outputs
from gpu_attribution.rules.findings.nodes import is_outside_allocation
from gpu_attribution.rules.parsers.tools.nvidia_smi import GpuLinks, GpuQuery, GpuState, NvlinkStatus, TopoMatrix

# These begin the finding's sentence, as in "heat slowed GPU 3".
_POWER_BRAKE, _HEAT, _NO_REASON = "the power brake slowed", "heat slowed", "the hardware, giving no reason, slowed"
_ALERTS_BY_REASON = {_POWER_BRAKE: ["power_brake"], _HEAT: ["thermal", "soft_thermal"], _NO_REASON: ["slowdown"]}
_REASON_BY_EVENT = {
    "gpu-power-braking": _POWER_BRAKE,
    "gpu-power-brake": _POWER_BRAKE,
    "gpu-thermal-throttling": _HEAT,
    "gpu-time-too-hot": _HEAT,
    "gpu-too-hot": _HEAT,
}
_FIX_BY_REASON = {
    _POWER_BRAKE: "Have the node's power supplies, their cables and the rack's feed checked.",
    _HEAT: "Have the node's cooling checked: fans, airflow or coolant, and the GPU's heat sink.",
}
_CONFIRM_SLOWDOWN = (
    "Under load, `nvidia-smi -q -d PERFORMANCE,CLOCK` shows no slowdown as Active, and SM clocks like the others'."
)
_RESET = "Reset the GPU (`nvidia-smi -r`) or reboot the node, once no job is on it."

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


@review
def gpu_throttled(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """Reports thermal and power-brake slowdowns from captures, metrics and health checks as one finding.

    An ordinary power cap is not reported.
    """
    events = [event for event in job.of_kind(lambda event: event.name in _REASON_BY_EVENT) if _hit_the_job(job, event)]
    slowdowns = [*_slowdowns_in_captures(job), *_slowdowns_in_events(job, events)]
    if not slowdowns:
        return diagnosis
    reasons = {reason for reason, _ in slowdowns}
    fixes = [fix for reason, fix in _FIX_BY_REASON.items() if reason in reasons]
    explained = combine_problems(
        "perf.gpu_throttled",
        (problem for reason, problem in slowdowns if reason != _NO_REASON),
        fix=" ".join([*fixes, "Until then, run elsewhere: every rank waits for the slowest GPU."]),
        confirm=_CONFIRM_SLOWDOWN,
    )
    unexplained = combine_problems(
        "gpu.slowdown",
        (problem for reason, problem in slowdowns if reason == _NO_REASON),
        fix="If it lasts, have the node's power and cooling checked. It also shows briefly as clocks change.",
        confirm=_CONFIRM_SLOWDOWN,
    )
    findings = (*without_generic_findings(diagnosis, events), *explained, *unexplained)
    return replace(diagnosis, findings=findings, rules_fired=(*diagnosis.rules_fired, "gpu_throttled"))


def _slowdowns_in_captures(job: Timeline) -> Iterator[tuple[str, NodeProblem]]:
    for output in tool_outputs(job, GpuQuery):
        for reason, keys in _ALERTS_BY_REASON.items():
            slowed = [gpu for gpu in output.content.gpus if gpu.alerts.keys() & keys]
            if reason == _NO_REASON:
                slowed = [gpu for gpu in slowed if not gpu.alerts.keys() & {"power_brake", "thermal"}]
            if slowed:
                sentence = f"{reason} {_name_slowed_gpus(slowed, output.content)}{_describe_clock(slowed[0])}"
                lines = [gpu.alerts[key] for gpu in slowed for key in keys if key in gpu.alerts]
                yield reason, make_problem(job, output, sentence, lines)


def _name_slowed_gpus(slowed: Sequence[GpuState], query: GpuQuery) -> str:
    if len(slowed) == len(query.gpus) > 1:
        return f"all {len(slowed)} GPUs"
    return _name_gpus([gpu.address for gpu in slowed if gpu.address]) if slowed[-1].address else "a GPU"


def _describe_clock(gpu: GpuState) -> str:
    now, limit = gpu.values.get("clock", ""), gpu.values.get("max_clock", "")
    return f" to {now.removesuffix(' MHz')} of {limit}" if now.endswith("MHz") and limit.endswith("MHz") else ""


def _slowdowns_in_events(job: Timeline, events: Sequence[Event]) -> Iterator[tuple[str, NodeProblem]]:
    groups = group_by(job.in_order(events), lambda event: (event.node, _REASON_BY_EVENT[event.name]))
    for (node, reason), group in groups.items():
        names = sorted({event.fields["gpu"] for event in group if "gpu" in event.fields})
        evidence = tuple(quote(event.source, event.first) for event in group[:2])
        sentence = f"{reason} {_name_gpus(names) if names else 'a GPU'}"
        yield reason, NodeProblem(sentence=sentence, node=node, evidence=evidence, log=group[0].source.name)


def _hit_the_job(job: Timeline, event: Event) -> bool:
    """Whether the slowdown was on one of the job's own GPUs, at some time while the job ran."""
    on_another_jobs_gpu = event.from_metrics and "job" in event.fields
    if on_another_jobs_gpu or is_outside_allocation(job, event.node):
        return False
    if job.workload.end and (event.first.earliest or 0) >= job.workload.end.timestamp():
        return False
    lasted_into_job = "until" in event.fields and float(event.fields["until"]) >= job.scope.window[0]
    return lasted_into_job or any(in_window(at, job.scope) for at in event.occurrences)


@check
def gpu_needs_service(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """Reports what `nvidia-smi -q` says that a GPU needs: a reset for a pending row remap, or replacement for a
    failed one."""
    failed, pending, resets = [], [], []
    for output in tool_outputs(job, GpuQuery):
        for gpu in output.content.gpus:
            name = f"GPU {gpu.address}" if gpu.address else "a GPU"
            if line := gpu.alerts.get("remap_failed"):
                failed.append(make_problem(job, output, f"{name} could not remap a bad memory row", [line]))
            elif line := gpu.alerts.get("remap_pending"):
                rows = gpu.values.get("rows_remapped", "")
                detail = f" (rows remapped for uncorrectable errors: {rows})" if rows.isdecimal() else ""
                sentence = f"{name} needs a reset to take bad memory out of use{detail}"
                pending.append(make_problem(job, output, sentence, [line]))
            elif line := gpu.alerts.get("recovery") or gpu.alerts.get("reset"):
                resets.append(make_problem(job, output, f"the driver asks for {name} to be reset", [line]))
    yield from combine_problems(
        "gpu.row_remap_failed",
        failed,
        fix="Take the node out of service, and have the GPU tested for replacement: a reset does not fix this.",
        confirm="`nvidia-smi -q -d ROW_REMAPPER` still shows `Remapping Failure Occurred: Yes` after a reset.",
    )
    yield from combine_problems(
        "gpu.row_remap_pending",
        pending,
        fix=f"{_RESET} It need not be replaced.",
        confirm="`nvidia-smi -q -d ROW_REMAPPER,PAGE_RETIREMENT` then shows nothing pending, and no remapping failure.",
    )
    yield from combine_problems(
        "gpu.reset_pending", resets, fix=_RESET, confirm="`nvidia-smi -q` then asks for no reset."
    )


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
        yield f"{_name_gpus([gpu.index for gpu, _ in group])}: {problem}", lines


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
        sentence = f"{_name_gpus(gpus)}: {have} to {'other GPUs' if weak else 'each other'}"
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
            problems.append(make_problem(job, matrix, f"{_name_gpus(far)}: {sentence}", lines))
    yield from combine_problems(
        "perf.gpu_nic_distance",
        problems,
        fix="Look for a NIC that has dropped off the bus (`lspci`, `ibstat`), or that the container is not given.",
        confirm="In the container, `nvidia-smi topo -m` shows PIX or PXB between every GPU and a NIC.",
    )


def _name_gpus(names: Sequence[str] | Sequence[int]) -> str:
    return f"GPU{'s' if len(names) > 1 else ''} {listed(list(map(str, names)), 4)}"
