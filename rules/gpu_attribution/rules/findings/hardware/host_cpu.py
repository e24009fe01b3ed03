"""Findings on the host's processors."""

from collections.abc import Iterator

from gpu_attribution.engine import Diagnosis, Finding, Timeline
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.text.wording import listed, plural
from gpu_attribution.rules.findings.hardware.problems import Flaw, flaw, gathered
from gpu_attribution.rules.findings.hardware.tool_outputs import Reading, readings
from gpu_attribution.rules.parsers.tools.capture_script import Capture
from gpu_attribution.rules.parsers.tools.nvidia_smi import GpuQuery
from gpu_attribution.rules.parsers.tools.perf_report import Profile
from gpu_attribution.rules.parsers.tools.turbostat import Interval

# In percent of all cycles. No threshold is published.
_SMMU_SHARE, _HEAVY_INPUT_OUTPUT = 5, 5
# In percent of one core.
_SERVICE_LOAD = 50


@check
def smmu_command_queue(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """5% or more of a host's own cycles are in the SMMU's command queue, unless it is bare metal or busy with I/O."""
    flaws = []
    for reading in readings(job, Profile):
        profile = reading.content
        virtual = profile.smmu_share >= _SMMU_SHARE and _is_virtualised(job, reading)
        if virtual or (virtual is None and profile.input_output_share < _HEAVY_INPUT_OUTPUT):
            sentence = f"{profile.smmu_share:.0f}% of the cycles go to the SMMU's command queue"
            sentence += ", under virtualisation" if virtual else "; nothing here shows whether the host is virtualised"
            flaws.append(flaw(job, reading, sentence, profile.smmu_lines))
    yield from gathered(
        "perf.smmu_command_queue",
        flaws,
        fix="If the job is in a virtual machine, enable CMDQV (VCMDQ) on the host and expose it to the guest.",
        confirm="Run `perf record -a` on the host under the same job: arm_smmu_cmdq_issue_cmdlist should all but "
        "vanish, and the step time fall.",
    )


def _is_virtualised(job: Timeline, reading: Reading[Profile]) -> bool | None:
    modes = {
        gpu.values.get("virtualisation", "N/A")
        for query in readings(job, GpuQuery)
        if query.speaker == reading.speaker
        for gpu in query.content.gpus
    } - {"N/A"}
    said = {
        each.content.values.get("virtual_machine") for each in readings(job, Capture) if each.speaker == reading.speaker
    }
    if reading.content.runs_guests or modes - {"None"} or "yes" in said:
        return True
    return False if modes or "no" in said else None


@check
def cpu_idle_states(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """Idle cores are held in C1 while busy ones stay at their base clock, or host services load the job's cores."""
    held, shared = list(_turbo_lost(job)), list(_services_on_the_jobs_cores(job))
    remedies = [
        (
            "Allow deep idle states (C6) in the BIOS, and lift any max_cstate limit or tuned latency profile.",
            "Under the job, `turbostat` shows idle cores in a deep state and busy ones well above TSC_MHz.",
        )
    ] * bool(held) + [
        (
            "Keep host services to cores of their own, with a cpuset (systemd's AllowedCPUs, Slurm's CpuSpecList).",
            "A new capture lists no busy service on the job's cores, and the step time falls.",
        )
    ] * bool(shared)
    yield from gathered(
        "perf.cpu_idle_states",
        held + shared,
        fix=" ".join(fix for fix, _ in remedies),
        confirm=" ".join(confirm for _, confirm in remedies),
    )


def _turbo_lost(job: Timeline) -> Iterator[Flaw]:
    runs: dict[object, list[Reading[Interval]]] = {}
    for reading in readings(job, Interval):
        if reading.content.telling:
            runs.setdefault((reading.speaker, reading.printout.log), []).append(reading)
    for intervals in runs.values():
        lost = [each for each in intervals if each.content.turbo_lost]
        if 2 * len(lost) > len(intervals):
            seen = lost[-1].content
            sentence = f"busy cores run at {seen.busy_mhz:,.0f} MHz (base clock {seen.base_mhz:,.0f}) and not in turbo"
            yield flaw(job, lost[-1], f"{sentence}, with {plural(seen.idle_cores, 'idle core')} held in C1", seen.lines)


def _services_on_the_jobs_cores(job: Timeline) -> Iterator[Flaw]:
    for reading in readings(job, Capture):
        capture = reading.content
        services = sorted((each for each in capture.services if capture.runs_job_on(each.cpu)), key=lambda e: -e.load)
        if (load := sum(each.load for each in services)) >= _SERVICE_LOAD:
            names = listed(list(dict.fromkeys(each.name for each in services)))
            lines = [capture.lines["job_cpus"], *(each.line for each in services)]
            yield flaw(job, reading, f"host services ({names}) take {load / 100:.1f} of the job's cores", lines)
