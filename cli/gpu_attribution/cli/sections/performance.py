"""How fast the job ran, and how that compares with a good run."""

from collections.abc import Iterator

from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.model.sections.performance import Comparison, Performance
from gpu_attribution.rules.findings.speed.baseline import describe_gap
from gpu_attribution.rules.findings.speed.formatting import describe_test, format_bandwidth, format_seconds


def sentences(diagnosis: Diagnosis, cause: Cause) -> dict[str, list[str]]:
    # Why a job failed comes first: its speed is told only where that may be the question.
    asked = cause.id in ("none", "unknown") or cause.kind == "time_limit" or diagnosis.baseline
    slow = any(finding.id.startswith("perf.") for finding in diagnosis.findings)
    return {
        "Speed": list(_speed(diagnosis.performance)) if diagnosis.performance and (asked or slow) else [],
        "Baseline": list(_comparison(diagnosis.baseline)) if diagnosis.baseline else [],
    }


def _speed(performance: Performance) -> Iterator[str]:
    if performance.step_seconds:
        steps = f"steps {performance.first_step:,} to {performance.last_step:,}"
        yield f"{format_seconds(performance.step_seconds)} a step (the median of {steps})"
    for each in performance.largest_messages():
        test = describe_test(each.collective, each.ranks, each.message_bytes)
        yield f"{format_bandwidth(each.gigabytes_per_second)} of bus bandwidth: {test}"
    if performance.nccl and (paths := performance.nccl.transports or performance.nccl.networks):
        yield f"NCCL used {', '.join(paths)}"
    if performance.topology:
        yield f"The NCCL topology file describes {performance.topology}"


def _comparison(comparison: Comparison) -> Iterator[str]:
    yield comparison.summary
    yield from map(describe_gap, comparison.gaps)
    yield from comparison.caveats
    for each in comparison.differences:
        yield f"{each.name}: {each.value or 'not set'} here, {each.baseline_value or 'not set'} in the baseline"
    if not comparison.differences:
        yield "Nothing that both runs show differs."
