"""Fills in a diagnosis's `performance`: all that a baseline is compared by, bounded in size."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median, mode

from gpu_attribution.engine.correlate.ruleset import review
from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Diagnosis
from gpu_attribution.engine.model.sections.performance import Bandwidth, Pace, Performance
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.engine.text.wording import natural_order, printable, shorten
from gpu_attribution.rules.findings.speed.formatting import rounded
from gpu_attribution.rules.findings.speed.nccl_log import nodes_in, notes_of
from gpu_attribution.rules.findings.speed.nccl_setup import setup_of
from gpu_attribution.rules.findings.speed.nccl_tests import Result, runs_of
from gpu_attribution.rules.findings.speed.regression import rise_in
from gpu_attribution.rules.findings.steps import Step, paces, steps_of, typical_seconds
from gpu_attribution.rules.parsers import progress_lines
from gpu_attribution.rules.parsers.tools.nccl import TopologyFile

_MOST_PACES = 100
_MOST_TESTS, _SIZES_OF_A_TEST = 8, 6


@review
def measure_performance(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """Records the run's step time, bus bandwidth and NCCL set-up, which a baseline is compared by."""
    topology = next((each.content.description for each in job.artifacts(TopologyFile)), None)
    performance = replace(_of_steps(steps_of(job)), bandwidths=_bandwidths(job), nccl=setup_of(job), topology=topology)
    if performance == Performance():
        return diagnosis
    return replace(diagnosis, performance=replace(performance, hosts=None if job.workload.nodes else _hosts(job)))


def _hosts(job: Timeline) -> str | None:
    named = set(nodes_in(notes_of(job).of("nccl-network"))).union(*(run.nodes for run in runs_of(job)))
    return printable(shorten(hostlist.fold(sorted(named, key=natural_order)), 1000)) if named else None


def _of_steps(steps: Sequence[Step]) -> Performance:
    if not steps:
        return Performance()
    seconds, rise = typical_seconds(steps), rise_in(steps)
    batches = [size for step in steps if (size := progress_lines.batch_size(step.at.text))]
    series = list(paces(steps))
    width = max(1, -(-len(series) // _MOST_PACES))
    stretches = [series[start : start + width] for start in range(0, len(series), width)]
    return Performance(
        step_seconds=seconds and rounded(seconds),
        first_step=steps[0].number,
        last_step=steps[-1].number,
        first_progress_time=to_datetime(steps[0].time),
        last_progress_time=to_datetime(steps[-1].time),
        batch_size=mode(batches) if batches else None,
        paces=tuple(
            Pace(step=stretch[0][0].number, seconds=rounded(median(value for _, value in stretch)))
            for stretch in stretches
        ),
        slower_from_step=rise.first_slow.number if rise else None,
    )


def _bandwidths(job: Timeline) -> tuple[Bandwidth, ...]:
    tests: defaultdict[tuple[str | None, int], dict[int, list[Result]]] = defaultdict(dict)
    for run in runs_of(job):
        sizes = tests[run.collective, len(run.hosts)]
        for result in run.results:
            sizes.setdefault(result.message_bytes, []).append(result)
    return tuple(
        Bandwidth(
            collective=collective and printable(collective),
            ranks=ranks or None,
            message_bytes=size,
            gigabytes_per_second=middle.bus,
            evidence=middle.evidence,
        )
        for (collective, ranks), sizes in sorted(tests.items(), key=lambda test: -test[0][1])[:_MOST_TESTS]
        for size in sorted(sizes)[-_SIZES_OF_A_TEST:]
        for middle in [sorted(sizes[size], key=lambda result: result.bus)[len(sizes[size]) // 2]]
    )
