"""Finds GPUs that are throttled, or that need a reset or replacement."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpu_attribution.engine import Diagnosis, Event, Finding, Timeline
from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.ruleset import check, review
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.rules.findings.hardware.problems import (
    NodeProblem,
    combine_problems,
    make_problem,
    name_gpus,
    without_generic_findings,
)
from gpu_attribution.rules.findings.hardware.tool_outputs import tool_outputs
from gpu_attribution.rules.findings.nodes import is_outside_allocation
from gpu_attribution.rules.parsers.tools.nvidia_smi import GpuQuery, GpuState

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
    return name_gpus([gpu.address for gpu in slowed if gpu.address]) if slowed[-1].address else "a GPU"


def _describe_clock(gpu: GpuState) -> str:
    now, limit = gpu.values.get("clock", ""), gpu.values.get("max_clock", "")
    return f" to {now.removesuffix(' MHz')} of {limit}" if now.endswith("MHz") and limit.endswith("MHz") else ""


def _slowdowns_in_events(job: Timeline, events: Sequence[Event]) -> Iterator[tuple[str, NodeProblem]]:
    groups = group_by(job.in_order(events), lambda event: (event.node, _REASON_BY_EVENT[event.name]))
    for (node, reason), group in groups.items():
        names = sorted({event.fields["gpu"] for event in group if "gpu" in event.fields})
        evidence = tuple(quote(event.source, event.first) for event in group[:2])
        sentence = f"{reason} {name_gpus(names) if names else 'a GPU'}"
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
