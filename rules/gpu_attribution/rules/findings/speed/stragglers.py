"""Finds the node that lags its peers. Ranks that wait for each other log equal step times, and then none is named."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from statistics import median, median_high
from typing import NamedTuple

from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Diagnosis, Finding
from gpu_attribution.engine.model.sections import Evidence
from gpu_attribution.engine.text.wording import listed, name_ranks, natural_order, printable, to_ranges
from gpu_attribution.rules.findings.speed.formatting import describe_test, format_bandwidth, format_seconds
from gpu_attribution.rules.findings.speed.nccl_log import notes_of, quotes
from gpu_attribution.rules.findings.speed.nccl_tests import Run, runs_of
from gpu_attribution.rules.findings.steps import TrainingStep, as_step
from gpu_attribution.rules.parsers import progress_lines

FEWEST_PEERS = 3
_LEAST_LAG = 1.15
# Among thousands of ranks, chance alone keeps some above a fixed limit. In median absolute deviations.
_SCATTERS = 6
_STRETCHES, _FEWEST_STRETCHES, _SHARE_OF_STRETCHES = 12, 3, 0.8
# A rank's own work counts only if it is a real part of its step.
_LEAST_SHARE_OF_STEP = 0.1

_Timed = tuple[TrainingStep, float]
# A node, or a rank where nodes are too few to compare; and a rank of it.
_Member = tuple[str, int | None]


class _Lag(NamedTuple):
    ratio: float
    own: _Timed
    peer: _Timed


def are_few(lagging: int, compared: int) -> bool:
    """Many slow nodes are another kind of node, or another stage of a pipeline."""
    return 0 < lagging <= max(1, compared // 8)


@check
def straggler_by_steps(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """One node's ranks state compute or step times 15% above their peers', in most of the run."""
    steps = _of_every_rank(job)
    own = [
        (step, time) for step in steps if (time := progress_lines.own_seconds(step.at.text)) and _matters(step, time)
    ]
    for what, times in (("Compute", own), ("Step", [(step, step.seconds) for step in steps if step.seconds])):
        by_node = len({_node(job, step) for step, _ in times} - {None}) >= FEWEST_PEERS
        groups: defaultdict[str, list[_Timed]] = defaultdict(list)
        for step, time in times:
            if name := (_node(job, step) if by_node else None if step.rank is None else str(step.rank)):
                groups[name].append((step, time))
        if lags := _lagging(groups):
            yield _finding(job, what, lags, by_node=by_node)
            return


@check
def straggler_by_megatron(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """Megatron's straggler detector keeps naming one node's ranks, with the best rank 15% or more ahead."""
    reports = notes_of(job).of("megatron-straggler-report")
    wide = [said for said in reports if float(said.fields["most"]) >= _LEAST_LAG * float(said.fields["least"]) > 0]
    ranks = [int(said.fields["slowest"]) for said in wide]
    places = [job.placement.node_of(rank)[0] if len(job.workload.nodes) != 1 else None for rank in ranks]
    names = [node or rank for node, rank in zip(places, ranks, strict=True)]
    if not wide or any(finding.id == "perf.straggler" for finding in diagnosis.findings):
        return
    name, count = Counter(names).most_common(1)[0]
    if count < max(_FEWEST_STRETCHES, _SHARE_OF_STRETCHES * len(reports)):
        return
    lines = [said for said, each in zip(wide, names, strict=True) if each == name]
    slowest = [int(said.fields["slowest"]) for said in lines]
    behind = 1 - median(float(said.fields["least"]) / float(said.fields["most"]) for said in lines)
    summary = (
        f"Megatron's straggler detector names {name_ranks(to_ranges(slowest))} as the slowest in {count:,} of "
        f"{len(reports):,} reports, {behind:.0%} below the best rank's throughput"
    )
    nodes = [name] if isinstance(name, str) else []
    yield straggler(summary + _if_assumed(job.placement.node_of(slowest[0])[1]), nodes, quotes(lines))


def straggler(summary: str, nodes: Sequence[str], evidence: tuple[Evidence, ...], confirm: str = "") -> Finding:
    subject = listed(nodes) or "that rank's node"
    return Finding(
        id="perf.straggler",
        summary=printable(f"{summary}."),
        nodes=tuple(nodes),
        evidence=evidence,
        fix=printable(
            f"Run without {subject}, and check its GPU clocks, temperatures and links, and what else runs on it."
        ),
        confirm=confirm
        or "Run again with the nodes in another order. A lag that follows the node is the node's; one that stays with "
        "the rank is the work that the rank is given, such as a pipeline's last stage.",
    )


def _of_every_rank(job: Timeline) -> list[TrainingStep]:
    kinds = Counter(sample.kind for source in job.sources for sample in source.samples)
    kind = min(kinds, key=lambda each: (-kinds[each], each), default=None)
    samples = [
        (source, sample)
        for source in job.sources
        for sample in dict.fromkeys((*source.samples, *source.rank_samples))
        if sample.kind == kind
    ]
    speakers = {(source.log, sample.node, sample.rank, sample.task) for source, sample in samples}
    if len(speakers) < FEWEST_PEERS and not any(progress_lines.host(sample.at.text) for _, sample in samples[:20]):
        return []
    return [step for source, sample in samples if (step := as_step(job, source, sample))]


def _matters(step: TrainingStep, own_seconds: float) -> bool:
    return own_seconds >= _LEAST_SHARE_OF_STEP * (step.seconds or 0)


def _node(job: Timeline, step: TrainingStep) -> str | None:
    return step.node or job.placement.node_of(step.rank, step.task)[0]


def _lagging(groups: Mapping[str, Sequence[_Timed]]) -> dict[str, _Lag]:
    """Ranks are compared over the same stretches of steps, so that a change of the whole job's pace names none."""
    positions = sorted({step.position for times in groups.values() for step, _ in times})
    stretch_of = {position: index * _STRETCHES // len(positions) for index, position in enumerate(positions)}
    stretches: defaultdict[int, defaultdict[_Member, list[_Timed]]] = defaultdict(lambda: defaultdict(list))
    for name, times in groups.items():
        for step, time in times:
            stretches[stretch_of[step.position]][name, step.rank].append((step, time))
    lags: defaultdict[_Member, list[_Lag | None]] = defaultdict(list)
    for _, stretch in sorted(stretches.items()):
        if len({name for name, _ in stretch}) >= FEWEST_PEERS:
            usual = {member: _middle(times) for member, times in stretch.items()}
            peer = _middle(list(usual.values()))
            scatter = median(abs(time / peer[1] - 1) for _, time in usual.values())
            least = max(_LEAST_LAG, 1 + _SCATTERS * scatter)
            for member, own in usual.items():
                lags[member].append(_Lag(own[1] / peer[1], own, peer) if own[1] >= least * peer[1] else None)
    lasting = [(name, lag) for (name, _), every in lags.items() if (lag := _lasting(every))]
    lagging = dict(sorted(lasting, key=lambda each: each[1].ratio))
    return lagging if are_few(len(lagging), len({name for name, _ in lags})) else {}


def _lasting(lags: Sequence[_Lag | None]) -> _Lag | None:
    """Its typical lag, if it lagged in most of the run, or in all of its last third."""
    slow = sorted(filter(None, lags), key=lambda lag: lag.ratio)
    at_the_end = len(lags) >= _STRETCHES // 2 and all(lags[-_STRETCHES // 3 :])
    lasts = at_the_end or len(slow) >= max(_FEWEST_STRETCHES, _SHARE_OF_STRETCHES * len(lags))
    return slow[len(slow) // 2] if lasts else None


def _middle(times: Sequence[_Timed]) -> _Timed:
    return sorted(times, key=lambda timed: timed[1])[(len(times) - 1) // 2]


def _finding(job: Timeline, what: str, lags: Mapping[str, _Lag], *, by_node: bool) -> Finding:
    names = sorted(lags, key=natural_order)
    worst = max((lags[name] for name in names), key=lambda lag: lag.ratio)
    steps = [lags[name].own[0] for name in names]
    subject = listed(names) if by_node else name_ranks(to_ranges(map(int, names)))
    summary = (
        f"{what} time on {subject} is {worst.ratio - 1:.0%} above that of its peers: "
        f"{format_seconds(worst.own[1])} against {format_seconds(worst.peer[1])}"
    )
    nodes = sorted({node for step in steps if (node := _node(job, step))}, key=natural_order)
    assumed = bool(nodes) and any(step.node is None for step in steps)
    return straggler(summary + _if_assumed(assumed), nodes, (worst.own[0].evidence, worst.peer[0].evidence))


def _if_assumed(assumed: bool) -> str:
    return " (the node is taken from the usual order of ranks)" if assumed else ""


_SLOW = 0.85
# Smaller messages measure latency, which varies more.
_SMALLEST_MESSAGE = 16 * 2**20


@check
def straggler_by_nccl_tests(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """Every nccl-tests run with one node is 15% below the same test without it, and its partners are fast elsewhere."""
    tests: defaultdict[Hashable, list[Run]] = defaultdict(list)
    for run in runs_of(job):
        if run.nodes and run.largest.message_bytes >= _SMALLEST_MESSAGE:
            tests[run.collective, len(run.hosts), len(run.nodes), run.gpu_model, run.largest.message_bytes].append(run)
    named: set[str] = set()
    for runs in tests.values():
        usual = _median_run(runs)
        slow = [run for run in runs if run.largest.bus < _SLOW * usual.largest.bus]
        nodes = sorted(
            _behind(slow, [run for run in runs if run.largest.bus >= _SLOW * usual.largest.bus]), key=natural_order
        )
        compared = len({node for run in runs for node in run.nodes})
        if compared < FEWEST_PEERS or not are_few(len(nodes), compared) or named.issuperset(nodes):
            continue
        named.update(nodes)
        worst = min((run for run in slow if not run.nodes.isdisjoint(nodes)), key=lambda run: run.largest.bus)
        test = describe_test(worst.collective, len(worst.hosts), worst.largest.message_bytes)
        yield straggler(
            f"{test} reaches {format_bandwidth(worst.largest.bus)} with {listed(nodes)}, "
            f"and {format_bandwidth(usual.largest.bus)} with other nodes",
            nodes,
            (worst.largest.evidence, usual.largest.evidence),
            confirm="Repeat the test there while nothing else runs on the node. It should stay slow with any partner.",
        )


def _median_run(runs: Sequence[Run]) -> Run:
    """The median run, by each node's best: one slow node may be in most pairs."""
    best: dict[str, Run] = {}
    for run in sorted(runs, key=lambda run: run.largest.bus):
        best |= dict.fromkeys(run.nodes, run)
    middle = median_high(run.largest.bus for run in best.values())
    return next(run for run in best.values() if run.largest.bus == middle)


def _behind(slow: Sequence[Run], fast: Sequence[Run]) -> set[str]:
    """The nodes that alone can explain a slow run, or alone are common to all of them."""
    cleared = {node for run in fast for node in run.nodes}
    suspects = [run.nodes - cleared for run in slow]
    alone = {node for nodes in suspects if len(nodes) == 1 for node in nodes}
    common = frozenset.intersection(*suspects) if suspects else frozenset()
    return alone or (set(common) if len(common) == 1 else set())
