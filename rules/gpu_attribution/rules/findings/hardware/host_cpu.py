"""Finds host CPU problems that slow a job: SMMU overhead, lost turbo, and services on the job's cores."""

from collections.abc import Iterator

from gpu_attribution.engine import Diagnosis, Finding, Timeline
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.text.wording import listed, plural
from gpu_attribution.rules.findings.hardware.problems import NodeProblem, combine_problems, make_problem
from gpu_attribution.rules.findings.hardware.tool_outputs import ToolOutput, tool_outputs
from gpu_attribution.rules.parsers.tools.capture_script import Capture
from gpu_attribution.rules.parsers.tools.nvidia_smi import GpuQuery
from gpu_attribution.rules.parsers.tools.perf_report import CpuProfile
from gpu_attribution.rules.parsers.tools.turbostat import TurbostatInterval

# Both are in percent of all cycles. No threshold for either is published.
_MIN_SMMU_PERCENT, _MIN_HEAVY_IO_PERCENT = 5, 5
_MIN_SERVICE_PERCENT_OF_A_CORE = 50


@check
def smmu_command_queue(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """Reports a host that spends 5% or more of its cycles in the SMMU's command queue, unless it is bare metal or
    busy with I/O."""
    problems = []
    for output in tool_outputs(job, CpuProfile):
        profile = output.content
        if profile.smmu_percent < _MIN_SMMU_PERCENT:
            continue
        virtual = _is_virtualised(job, output)
        if virtual or (virtual is None and profile.io_percent < _MIN_HEAVY_IO_PERCENT):
            sentence = f"{profile.smmu_percent:.0f}% of the cycles go to the SMMU's command queue"
            sentence += ", under virtualisation" if virtual else "; nothing here shows whether the host is virtualised"
            problems.append(make_problem(job, output, sentence, profile.smmu_lines))
    yield from combine_problems(
        "perf.smmu_command_queue",
        problems,
        fix="If the job is in a virtual machine, enable CMDQV (VCMDQ) on the host and expose it to the guest.",
        confirm="Run `perf record -a` on the host under the same job: arm_smmu_cmdq_issue_cmdlist should all but "
        "vanish, and the step time fall.",
    )


def _is_virtualised(job: Timeline, profile: ToolOutput[CpuProfile]) -> bool | None:
    """Asks the profile itself, `nvidia-smi -q` and the capture script. Returns None if none of them says."""
    queries = [each.content for each in tool_outputs(job, GpuQuery) if each.node_key == profile.node_key]
    captures = [each.content for each in tool_outputs(job, Capture) if each.node_key == profile.node_key]
    gpu_modes = {gpu.values.get("virtualisation", "N/A") for query in queries for gpu in query.gpus} - {"N/A"}
    script_answers = {capture.values.get("virtual_machine") for capture in captures}
    if profile.content.runs_guests or gpu_modes - {"None"} or "yes" in script_answers:
        return True
    return False if gpu_modes or "no" in script_answers else None


@check
def cpu_idle_states(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """Reports idle cores that are held in C1 while busy ones stay at their base clock, and host services that load
    the job's cores."""
    lost_turbo, busy_services = list(_find_lost_turbo(job)), list(_find_busy_services(job))
    fixes, confirms = [], []
    if lost_turbo:
        fixes.append("Allow deep idle states (C6) in the BIOS, and lift any max_cstate limit or tuned latency profile.")
        confirms.append("Under the job, `turbostat` shows idle cores in a deep state and busy ones well above TSC_MHz.")
    if busy_services:
        fixes.append(
            "Keep host services to cores of their own, with a cpuset (systemd's AllowedCPUs, Slurm's CpuSpecList)."
        )
        confirms.append("A new capture lists no busy service on the job's cores, and the step time falls.")
    yield from combine_problems(
        "perf.cpu_idle_states", lost_turbo + busy_services, fix=" ".join(fixes), confirm=" ".join(confirms)
    )


def _find_lost_turbo(job: Timeline) -> Iterator[NodeProblem]:
    usable = (each for each in tool_outputs(job, TurbostatInterval) if each.content.has_busy_and_idle_cores)
    for intervals in group_by(usable, lambda each: (each.node_key, each.printout.log)).values():
        lost = [each for each in intervals if each.content.turbo_lost]
        if 2 * len(lost) > len(intervals):
            last = lost[-1].content
            sentence = (
                f"busy cores run at {last.busy_mhz:,.0f} MHz (base clock {last.base_mhz:,.0f}) and not in turbo, "
                f"with {plural(last.cores_held_in_c1, 'idle core')} held in C1"
            )
            yield make_problem(job, lost[-1], sentence, last.lines)


def _find_busy_services(job: Timeline) -> Iterator[NodeProblem]:
    for output in tool_outputs(job, Capture):
        capture = output.content
        services = [each for each in capture.services if capture.runs_job_on(each.cpu)]
        services.sort(key=lambda each: -each.load)
        load = sum(each.load for each in services)
        if load >= _MIN_SERVICE_PERCENT_OF_A_CORE:
            names = listed(list(dict.fromkeys(each.name for each in services)))
            lines = [capture.lines["job_cpus"], *(each.line for each in services)]
            yield make_problem(job, output, f"host services ({names}) take {load / 100:.1f} of the job's cores", lines)
