"""What `nvidia-smi -q` says that a GPU needs: a reset, or to be replaced."""

from collections.abc import Iterator

from gpu_attribution.engine import Diagnosis, Finding, Timeline
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.rules.findings.hardware.problems import Flaw, flaw, gathered
from gpu_attribution.rules.findings.hardware.readings import readings
from gpu_attribution.rules.parsers.tools.nvidia_smi import GpuQuery, GpuState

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
