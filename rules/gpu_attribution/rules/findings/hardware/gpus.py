"""GPUs that heat or the power supply slows down, by `nvidia-smi -q`, by metrics and by health checks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpu_attribution.engine import Diagnosis, Event, Finding, Timeline
from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.ruleset import check, review
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.rules.findings.hardware.problems import Flaw, findings_without, flaw, gathered, name_gpus
from gpu_attribution.rules.findings.hardware.tool_outputs import readings
from gpu_attribution.rules.parsers.tools.nvidia_smi import GpuQuery, GpuState

_BRAKE, _HEAT, _UNSAID = "the power brake slowed", "heat slowed", "the hardware, giving no reason, slowed"
_EVENTS = {
    "gpu-power-braking": _BRAKE,
    "gpu-power-brake": _BRAKE,
    "gpu-thermal-throttling": _HEAT,
    "gpu-time-too-hot": _HEAT,
    "gpu-too-hot": _HEAT,
}
_FIXES = {
    _BRAKE: "Have the node's power supplies, their cables and the rack's feed checked.",
    _HEAT: "Have the node's cooling checked: fans, airflow or coolant, and the GPU's heat sink.",
}
_CONFIRM = (
    "Under load, `nvidia-smi -q -d PERFORMANCE,CLOCK` shows no slowdown as Active, and SM clocks like the others'."
)


@review
def gpu_throttled(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """A thermal or power-brake slowdown is one finding, wherever it shows. An ordinary power cap is none."""
    events = [event for event in job.of_kind(lambda event: event.name in _EVENTS) if _is_the_jobs(job, event)]
    flaws = [*_in_captures(job), *_in_events(job, events)]
    fixes = [fix for reason, fix in _FIXES.items() if any(reason == each for each, _ in flaws)]
    found = (
        *gathered(
            "perf.gpu_throttled",
            (each for reason, each in flaws if reason != _UNSAID),
            fix=" ".join([*fixes, "Until then, run elsewhere: every rank waits for the slowest GPU."]),
            confirm=_CONFIRM,
        ),
        *gathered(
            "gpu.slowdown",
            (each for reason, each in flaws if reason == _UNSAID),
            fix="If it lasts, have the node's power and cooling checked. It also shows briefly as clocks change.",
            confirm=_CONFIRM,
        ),
    )
    if not found:
        return diagnosis
    others = findings_without(diagnosis, events)
    return replace(diagnosis, findings=(*others, *found), rules_fired=(*diagnosis.rules_fired, "gpu_throttled"))


def _in_captures(job: Timeline) -> Iterator[tuple[str, Flaw]]:
    for reading in readings(job, GpuQuery):
        everyone = reading.content.gpus
        for reason, keys in ((_BRAKE, ["power_brake"]), (_HEAT, ["thermal", "soft_thermal"]), (_UNSAID, ["slowdown"])):
            gpus = [gpu for gpu in everyone if any(map(gpu.shows, keys))]
            if reason == _UNSAID:
                gpus = [gpu for gpu in gpus if not (gpu.shows("power_brake") or gpu.shows("thermal"))]
            if gpus:
                lines = [gpu.lines[key] for gpu in gpus for key in keys if gpu.shows(key)]
                yield reason, flaw(job, reading, f"{reason} {_which(gpus, everyone)}{_clock(gpus[0])}", lines)


def _which(gpus: Sequence[GpuState], everyone: Sequence[GpuState]) -> str:
    if len(gpus) == len(everyone) > 1:
        return f"all {len(gpus)} GPUs"
    return name_gpus([gpu.address for gpu in gpus if gpu.address]) if gpus[-1].address else "a GPU"


def _clock(gpu: GpuState) -> str:
    now, top = gpu.values.get("clock", ""), gpu.values.get("top_clock", "")
    return f" to {now.removesuffix(' MHz')} of {top}" if now.endswith("MHz") and top.endswith("MHz") else ""


def _in_events(job: Timeline, events: Sequence[Event]) -> Iterator[tuple[str, Flaw]]:
    groups: dict[tuple[str | None, str], list[Event]] = {}
    for event in job.in_order(events):
        groups.setdefault((event.node, _EVENTS[event.name]), []).append(event)
    for (node, reason), members in groups.items():
        names = sorted({event.fields["gpu"] for event in members if "gpu" in event.fields})
        evidence = tuple(quote(event.source, event.first) for event in members[:2])
        sentence = f"{reason} {name_gpus(names) if names else 'a GPU'}"
        yield reason, Flaw(sentence=sentence, node=node, evidence=evidence, place=members[0].source.name)


def _is_the_jobs(job: Timeline, event: Event) -> bool:
    """On its nodes, not on a neighbour's GPU, and at some time while it ran."""
    elsewhere = job.workload.nodes and event.node and not job.hosts.allocated(event.node)
    neighbours = event.from_metrics and "job" in event.fields
    end = job.workload.end.timestamp() if job.workload.end else float("inf")
    lasted = "until" in event.fields and float(event.fields["until"]) >= job.scope.window[0]
    during = lasted or any(in_window(at, job.scope) for at in event.occurrences)
    return during and (event.first.earliest or 0) < end and not (elsewhere or neighbours)


_RESET = "Reset the GPU (`nvidia-smi -r`) or reboot the node, once no job is on it."


@check
def gpu_needs_service(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """In `nvidia-smi -q`, a pending row remap needs a reset, and only a failed one a new GPU."""
    failed: list[Flaw] = []
    pending: list[Flaw] = []
    resets: list[Flaw] = []
    for reading in readings(job, GpuQuery):
        for gpu in reading.content.gpus:
            name = f"GPU {gpu.address}" if gpu.address else "a GPU"
            if line := gpu.lines.get("remap_failed"):
                failed.append(flaw(job, reading, f"{name} could not remap a bad memory row", [line]))
            elif line := gpu.lines.get("remap_pending"):
                sentence = f"{name} needs a reset to take bad memory out of use{_rows(gpu)}"
                pending.append(flaw(job, reading, sentence, [line]))
            elif line := gpu.lines.get("recovery") or gpu.lines.get("reset"):
                resets.append(flaw(job, reading, f"the driver asks for {name} to be reset", [line]))
    yield from gathered(
        "gpu.row_remap_failed",
        failed,
        fix="Take the node out of service, and have the GPU tested for replacement: a reset does not mend this.",
        confirm="`nvidia-smi -q -d ROW_REMAPPER` still shows `Remapping Failure Occurred: Yes` after a reset.",
    )
    yield from gathered(
        "gpu.row_remap_pending",
        pending,
        fix=f"{_RESET} It need not be replaced.",
        confirm="`nvidia-smi -q -d ROW_REMAPPER,PAGE_RETIREMENT` then shows nothing pending, and no remapping failure.",
    )
    yield from gathered("gpu.reset_pending", resets, fix=_RESET, confirm="`nvidia-smi -q` then asks for no reset.")


def _rows(gpu: GpuState) -> str:
    rows = gpu.values.get("rows_remapped", "")
    return f" (rows remapped for uncorrectable errors: {rows})" if rows.isdecimal() else ""
