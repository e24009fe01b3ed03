"""Finds a node that lags its peers, from per-rank step lines, Megatron's straggler detector, or nccl-tests.

Ranks that wait for each other all log the same step time, so step times alone often name no node.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import median, median_high
from typing import NamedTuple

from gpu_attribution.engine import Diagnosis, Evidence, Finding, Timeline
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.text.wording import listed, name_ranks, natural_order, printable, to_ranges
from gpu_attribution.rules.findings.speed.formatting import format_bandwidth, format_seconds
from gpu_attribution.rules.findings.speed.nccl_log import (
    NcclTestRun,
    NoteLine,
    index_notes,
    nccl_test_runs,
    pick_quotes,
)
from gpu_attribution.rules.findings.steps import TimedStep, TrainingStep, make_step
from gpu_attribution.rules.parsers import progress_lines

_MIN_PEERS = 3
_MIN_LAG_RATIO = 1.15
# Among thousands of ranks, chance alone keeps some above a fixed ratio. This is in median absolute deviations.
_MIN_LAG_DEVIATIONS = 6
# A run is cut into periods, and a straggler must lag in most of them.
_PERIODS, _MIN_LAGGING_PERIODS, _MIN_LAGGING_SHARE = 12, 3, 0.8
# A rank's compute time counts only if it is a real part of its step.
_MIN_COMPUTE_SHARE = 0.1
_SLOW_BANDWIDTH_RATIO = 0.85
# Smaller messages measure latency, which varies more.
_MIN_MESSAGE_BYTES = 16 * 2**20
_ASSUMED_PLACEMENT = " (the node is taken from the usual order of ranks)"

# The name of a group (a node, or a rank if there are too few nodes to compare), and one rank in it.
_Member = tuple[str, int | None]


class _Lag(NamedTuple):
    ratio: float
    own: TimedStep
    peer: TimedStep


@check
def straggler_by_steps(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """Reports a node whose ranks log compute or step times 15% above their peers' for most of the run."""
    compute_times, stated_times = [], []
    for step in _steps_of_all_ranks(job):
        compute = progress_lines.compute_seconds(step.at.text)
        if compute and compute >= _MIN_COMPUTE_SHARE * (step.seconds or 0):
            compute_times.append((step, compute))
        if step.seconds:
            stated_times.append((step, step.seconds))
    for measure, times in (("Compute", compute_times), ("Step", stated_times)):
        by_node = len({_node(job, step) for step, _ in times} - {None}) >= _MIN_PEERS
        groups: defaultdict[str, list[TimedStep]] = defaultdict(list)
        for step, seconds in times:
            name = _node(job, step) if by_node else step.rank
            if name is not None:
                groups[str(name)].append((step, seconds))
        if lags := _find_lags(groups):
            yield _lag_finding(job, measure, lags, by_node=by_node)
            return


def _steps_of_all_ranks(job: Timeline) -> list[TrainingStep]:
    """The commonest kind of progress line, from every rank. Empty if too few processes print it to compare them."""
    kinds = Counter(sample.kind for source in job.sources for sample in source.samples)
    kind = min(kinds, key=lambda each: (-kinds[each], each), default=None)
    samples = []
    for source in job.sources:
        distinct = dict.fromkeys((*source.samples, *source.rank_samples))
        samples += [(source, sample) for sample in distinct if sample.kind == kind]
    processes = {(source.log, sample.node, sample.rank, sample.task) for source, sample in samples}
    if len(processes) < _MIN_PEERS and not any(progress_lines.host_name(sample.at.text) for _, sample in samples[:20]):
        return []
    return list(filter(None, (make_step(job, source, sample) for source, sample in samples)))


def _node(job: Timeline, step: TrainingStep) -> str | None:
    return step.node or job.placement.node_of(step.rank, step.task)[0]


def _find_lags(groups: Mapping[str, Sequence[TimedStep]]) -> dict[str, _Lag]:
    """Ranks are compared within each period of the run, so that a change in the whole job's speed blames none."""
    positions = sorted({step.position for times in groups.values() for step, _ in times})
    period_of = {position: index * _PERIODS // len(positions) for index, position in enumerate(positions)}
    periods: defaultdict[int, defaultdict[_Member, list[TimedStep]]] = defaultdict(lambda: defaultdict(list))
    for name, times in groups.items():
        for step, seconds in times:
            periods[period_of[step.position]][name, step.rank].append((step, seconds))
    # For each period that could be compared, the member's lag, or None if it kept up.
    lags: defaultdict[_Member, list[_Lag | None]] = defaultdict(list)
    for _, period in sorted(periods.items()):
        if len({name for name, _ in period}) >= _MIN_PEERS:
            medians = {member: _median_step(times) for member, times in period.items()}
            peer = _median_step(medians.values())
            deviation = median(abs(seconds / peer[1] - 1) for _, seconds in medians.values())
            threshold = max(_MIN_LAG_RATIO, 1 + _MIN_LAG_DEVIATIONS * deviation) * peer[1]
            for member, own in medians.items():
                lags[member].append(_Lag(own[1] / peer[1], own, peer) if own[1] >= threshold else None)
    lasting = [(name, lag) for (name, _), by_period in lags.items() if (lag := _lasting_lag(by_period))]
    worst_by_group = dict(sorted(lasting, key=lambda each: each[1].ratio))
    return worst_by_group if _are_few(len(worst_by_group), len({name for name, _ in lags})) else {}


def _lasting_lag(lags: Sequence[_Lag | None]) -> _Lag | None:
    """Returns a member's median lag, if it lagged in most of the run or in all of the last third."""
    slow = sorted(filter(None, lags), key=lambda lag: lag.ratio)
    at_the_end = len(lags) >= _PERIODS // 2 and all(lags[-_PERIODS // 3 :])
    lasts = at_the_end or len(slow) >= max(_MIN_LAGGING_PERIODS, _MIN_LAGGING_SHARE * len(lags))
    return slow[len(slow) // 2] if lasts else None


def _median_step(times: Collection[TimedStep]) -> TimedStep:
    return sorted(times, key=lambda timed: timed[1])[(len(times) - 1) // 2]


def _lag_finding(job: Timeline, measure: str, lags: Mapping[str, _Lag], *, by_node: bool) -> Finding:
    names = sorted(lags, key=natural_order)
    worst = max((lags[name] for name in names), key=lambda lag: lag.ratio)
    steps = [lags[name].own[0] for name in names]
    subject = listed(names) if by_node else name_ranks(to_ranges(map(int, names)))
    summary = (
        f"{measure} time on {subject} is {worst.ratio - 1:.0%} above that of its peers: "
        f"{format_seconds(worst.own[1])} against {format_seconds(worst.peer[1])}"
    )
    nodes = sorted({node for step in steps if (node := _node(job, step))}, key=natural_order)
    if nodes and any(step.node is None for step in steps):
        summary += _ASSUMED_PLACEMENT
    return _straggler_finding(summary, nodes, (worst.own[0].evidence, worst.peer[0].evidence))


@check
def straggler_by_megatron(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """Reports a node whose ranks Megatron's straggler detector keeps naming, with the best rank 15% or more ahead."""
    reports = index_notes(job).find("megatron-straggler-report")
    # These are keyed by the slowest rank's node, or by that rank if it has no node or the job has only one.
    by_laggard: defaultdict[str | int, list[NoteLine]] = defaultdict(list)
    for line in reports:
        if float(line.fields["most"]) >= _MIN_LAG_RATIO * float(line.fields["least"]) > 0:
            rank = int(line.fields["slowest"])
            node = job.placement.node_of(rank)[0] if len(job.workload.nodes) != 1 else None
            by_laggard[node or rank].append(line)
    if not by_laggard or any(finding.id == "perf.straggler" for finding in diagnosis.findings):
        return
    laggard, lines = max(by_laggard.items(), key=lambda item: len(item[1]))
    if len(lines) < max(_MIN_LAGGING_PERIODS, _MIN_LAGGING_SHARE * len(reports)):
        return
    ranks = [int(line.fields["slowest"]) for line in lines]
    behind = 1 - median(float(line.fields["least"]) / float(line.fields["most"]) for line in lines)
    summary = (
        f"Megatron's straggler detector names {name_ranks(to_ranges(ranks))} as the slowest in {len(lines):,} of "
        f"{len(reports):,} reports, {behind:.0%} below the best rank's throughput"
    )
    if job.placement.node_of(ranks[0])[1]:
        summary += _ASSUMED_PLACEMENT
    yield _straggler_finding(summary, [laggard] if isinstance(laggard, str) else [], pick_quotes(lines))


@check
def straggler_by_nccl_tests(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """Reports a node if every nccl-tests run with it is 15% slower than the same test without it, and its partners
    are fast in other runs."""
    tests = group_by(
        (run for run in nccl_test_runs(job) if run.nodes and run.largest.message_bytes >= _MIN_MESSAGE_BYTES),
        lambda run: (run.collective, len(run.hosts), len(run.nodes), run.gpu_model, run.largest.message_bytes),
    )
    reported: set[str] = set()
    for runs in tests.values():
        usual = _median_run(runs)
        threshold = _SLOW_BANDWIDTH_RATIO * usual.largest.bus
        slow = [run for run in runs if run.largest.bus < threshold]
        cleared = {node for run in runs if run.largest.bus >= threshold for node in run.nodes}
        nodes = sorted(_explain_slow_runs(slow, cleared), key=natural_order)
        compared = len({node for run in runs for node in run.nodes})
        if compared < _MIN_PEERS or not _are_few(len(nodes), compared) or reported.issuperset(nodes):
            continue
        reported.update(nodes)
        worst = min((run for run in slow if not run.nodes.isdisjoint(nodes)), key=lambda run: run.largest.bus)
        yield _straggler_finding(
            f"{worst.describe()} with {listed(nodes)}, and {format_bandwidth(usual.largest.bus)} with other nodes",
            nodes,
            (worst.quote(worst.largest), usual.quote(usual.largest)),
            confirm="Repeat the test there while nothing else runs on the node. It should stay slow with any partner.",
        )


def _median_run(runs: Sequence[NcclTestRun]) -> NcclTestRun:
    """The median of each node's best run. A median of all runs would fail when one slow node is in most pairs."""
    best: dict[str, NcclTestRun] = {}
    for run in sorted(runs, key=lambda run: run.largest.bus):
        best |= dict.fromkeys(run.nodes, run)
    middle = median_high(run.largest.bus for run in best.values())
    return next(run for run in best.values() if run.largest.bus == middle)


def _explain_slow_runs(slow: Sequence[NcclTestRun], cleared: set[str]) -> set[str]:
    """Returns each node that is the only suspect in a slow run, or else the one node that all slow runs share."""
    suspects = [run.nodes - cleared for run in slow]
    alone = {min(nodes) for nodes in suspects if len(nodes) == 1}
    common = frozenset.intersection(*suspects) if suspects else frozenset()
    return alone or (set(common) if len(common) == 1 else set())


def _are_few(lagging: int, compared: int) -> bool:
    """Many slow nodes are no stragglers, but another kind of node or another stage of a pipeline."""
    return 0 < lagging <= max(1, compared // 8)


def _straggler_finding(
    summary: str, nodes: Sequence[str], evidence: tuple[Evidence, ...], confirm: str = ""
) -> Finding:
    subject = listed(nodes) or "that rank's node"
    fix = f"Run without {subject}, and check its GPU clocks, temperatures and links, and what else runs on it."
    return Finding(
        id="perf.straggler",
        summary=printable(f"{summary}."),
        nodes=tuple(nodes),
        evidence=evidence,
        fix=printable(fix),
        confirm=confirm
        or "Run again with the nodes in another order. If the lag follows the node, the node is slow. If it stays with "
        "the rank, that rank has more work, as a pipeline's last stage does.",
    )
