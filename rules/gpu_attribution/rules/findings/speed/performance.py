"""Fills in a diagnosis's `performance`: all that a baseline is compared by, bounded in size."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median, mode

from gpu_attribution.engine.correlate.ruleset import review
from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Diagnosis
from gpu_attribution.engine.model.sections import Bandwidth, Evidence, NcclSetup, Pace, Performance, Setting
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.engine.text.wording import natural_order, printable, shorten
from gpu_attribution.rules.findings.hardware.node_facts import collect_node_facts
from gpu_attribution.rules.findings.speed.formatting import rounded
from gpu_attribution.rules.findings.speed.nccl_log import Notes, nodes_in, notes_of
from gpu_attribution.rules.findings.speed.nccl_tests import Result, runs_of
from gpu_attribution.rules.findings.speed.regression import rise_in
from gpu_attribution.rules.findings.speed.transports import uses_multi_node_nvlink
from gpu_attribution.rules.findings.steps import TrainingStep, paces, training_steps, typical_seconds
from gpu_attribution.rules.parsers import progress_lines
from gpu_attribution.rules.parsers.tools.nccl import TopologyFile

_MOST_PACES = 100
_MOST_TESTS, _SIZES_OF_A_TEST = 8, 6


@review
def measure_performance(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """Records the run's step time, bus bandwidth and NCCL set-up, which a baseline is compared by."""
    topology = next((each.content.description for each in job.artifacts(TopologyFile)), None)
    performance = replace(
        _of_steps(training_steps(job)), bandwidths=_bandwidths(job), nccl=setup_of(job), topology=topology
    )
    if performance == Performance():
        return diagnosis
    return replace(diagnosis, performance=replace(performance, hosts=None if job.workload.nodes else _hosts(job)))


def _hosts(job: Timeline) -> str | None:
    named = set(nodes_in(notes_of(job).of("nccl-network"))).union(*(run.nodes for run in runs_of(job)))
    return printable(shorten(hostlist.fold(sorted(named, key=natural_order)), 1000)) if named else None


def _of_steps(steps: Sequence[TrainingStep]) -> Performance:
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


_MOST_SETTINGS, _MOST_VALUES = 64, 4
# These differ from run to run, or only say what is logged.
_INCIDENTAL = ("NCCL_DEBUG", "NCCL_COMM_ID", "NCCL_HOSTID", "NCCL_VERSION", "NCCL_TOPO_DUMP", "NCCL_GRAPH_DUMP")


def setup_of(job: Timeline) -> NcclSetup | None:
    notes = notes_of(job)
    containers = [node.container.evidence for node in collect_node_facts(job) if node.container]
    started = [said.evidence for said in (notes.of("nccl-network") or notes.of("nccl-rdma-devices"))[:1]]
    driver = max(map(int, notes.values("nccl-cuda-driver", "version")), default=None)
    setup = NcclSetup(
        settings=_settings(job, notes),
        networks=tuple(map(printable, notes.values("nccl-network", "network")[:_MOST_VALUES])),
        transports=_transports(notes),
        cuda_driver=f"{driver // 1000}.{driver % 1000 // 10}" if driver else None,
        logged=next(iter(started + containers), None),
        nodes=notes.most("nodes") or max((len(run.nodes) for run in runs_of(job)), default=0) or None,
        ranks=notes.most("ranks"),
        nvlink_domains=len(notes.nvlink_domains()) or None,
    )
    return None if setup == NcclSetup(nodes=setup.nodes) else setup


def _settings(job: Timeline, notes: Notes) -> tuple[Setting, ...]:
    """What NCCL says that it read; else what the container's environment holds."""
    found: dict[str, dict[str, Evidence]] = {}
    for said in (*notes.of("nccl-setting"), *notes.of("nccl-ib-devices-chosen")):
        values = found.setdefault(said.fields["name"], {})
        if said.fields["value"] not in values and len(values) < _MOST_VALUES:
            values[said.fields["value"]] = said.evidence
    logged = set(found)
    for container in (node.container for node in collect_node_facts(job) if node.container):
        for name in container.variables.keys() - logged:
            found.setdefault(name, {}).setdefault(container.variables[name], container.evidence)
    names = sorted(name for name in found if not name.startswith(_INCIDENTAL))[:_MOST_SETTINGS]
    return tuple(_setting(name, found[name]) for name in names)


def _setting(name: str, values: dict[str, Evidence]) -> Setting:
    # With its name, so that a secret is known for one.
    shown = (printable(f"{name}={value}").partition("=")[2] for value in sorted(values, key=natural_order))
    return Setting(name=printable(name), value=shorten(" | ".join(shown), 300), evidence=next(iter(values.values())))


def _transports(notes: Notes) -> tuple[str, ...]:
    found = {f"NET/{network}/GDRDMA" for network in notes.values("nccl-via-gpudirect", "network")[:_MOST_VALUES]}
    found |= {f"NET/{network}" for network in notes.values("nccl-via-host-memory", "network")[:_MOST_VALUES]}
    found |= {name for name, note in (("P2P", "nccl-via-p2p"), ("SHM", "nccl-via-shared-memory")) if notes.of(note)}
    return tuple(sorted(map(printable, found | {"P2P/MNNVL"} if uses_multi_node_nvlink(notes) else found)))
