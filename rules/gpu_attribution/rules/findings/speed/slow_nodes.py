"""Compares the same nccl-tests run on different nodes, or on different pairs and groups of them."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from statistics import median_high

from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Diagnosis, Finding
from gpu_attribution.engine.text.wording import listed, natural_order
from gpu_attribution.rules.findings.speed.formatting import bandwidth, name_of_test
from gpu_attribution.rules.findings.speed.nccl_tests import Run, runs_of
from gpu_attribution.rules.findings.speed.stragglers import FEWEST_PEERS, are_few, straggler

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
        test = name_of_test(worst.collective, len(worst.hosts), worst.largest.message_bytes)
        yield straggler(
            f"{test} reaches {bandwidth(worst.largest.bus)} with {listed(nodes)}, "
            f"and {bandwidth(usual.largest.bus)} with other nodes",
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
