"""Compares a diagnosis with that of a good run. It needs the two diagnoses alone, so stored ones will do."""

from collections.abc import Iterator
from dataclasses import replace

from gpu_attribution.engine.model.diagnosis import Diagnosis, Finding
from gpu_attribution.engine.model.sections import Aspect, Bandwidth, Comparison, Difference, Gap, NcclSetup, Performance
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.wording import printable, shorten
from gpu_attribution.rules.findings.speed import queue_pairs, topology_file
from gpu_attribution.rules.findings.speed.formatting import describe_test, format_bandwidth, format_seconds

# Runs of the same job differ by this many percent.
_NOISE = 3
_WORTH_A_TRIAL = 5


def compare_with_baseline(diagnosis: Diagnosis, good: Diagnosis, name: str) -> Diagnosis:
    """The diagnosis with its `baseline`, and with the findings that only the good run can show."""
    own, other = diagnosis.performance or Performance(), good.performance or Performance()
    gaps = (*_step_gap(own, other), *_bandwidth_gaps(own, other))
    comparison = Comparison(
        name=printable(name),
        summary=_summary(gaps, printable(name)),
        gaps=gaps,
        differences=tuple(differences(diagnosis, good)),
        caveats=tuple(_caveats(diagnosis, good, gaps)),
    )
    for find in (_lost_topology_file, _fewer_queue_pairs):
        known = {finding.id for finding in diagnosis.findings}
        if (finding := find(diagnosis, setup_in(good), gaps)) and finding.id not in known:
            diagnosis = replace(diagnosis, findings=(*diagnosis.findings, finding))
    return replace(diagnosis, baseline=comparison)


def describe_gap(gap: Gap) -> str:
    spelled = format_seconds if gap.measure == "step_seconds" else format_bandwidth
    subject = "Step time" if gap.measure == "step_seconds" else f"Bus bandwidth of {gap.test}"
    change = gap.value / gap.baseline_value - 1
    return f"{subject}: {spelled(gap.value)} against {spelled(gap.baseline_value)} ({change:+.0%})"


def _step_gap(own: Performance, other: Performance) -> Iterator[Gap]:
    if own.step_seconds and other.step_seconds:
        yield Gap(
            measure="step_seconds",
            test=None,
            value=own.step_seconds,
            baseline_value=other.step_seconds,
            slower_percent=round(100 * (own.step_seconds / other.step_seconds - 1), 1),
        )


def _bandwidth_gaps(own: Performance, other: Performance) -> Iterator[Gap]:
    """For each test, at the largest message that both runs have; with as many GPUs, if the good run has that."""
    best: dict[tuple[str | None, int | None], tuple[Bandwidth, Bandwidth]] = {}
    pairs = [(ours, theirs) for ours in own.bandwidths for theirs in other.bandwidths if _are_alike(ours, theirs)]
    for ours, theirs in sorted(pairs, key=lambda pair: (pair[0].ranks == pair[1].ranks, pair[0].message_bytes)):
        best[ours.collective, ours.ranks] = ours, theirs
    for ours, theirs in best.values():
        test = describe_test(ours.collective, ours.ranks, ours.message_bytes)
        yield Gap(
            measure="bus_bandwidth",
            test=test + (f" (the baseline on {theirs.ranks:,})" if theirs.ranks not in (ours.ranks, None) else ""),
            value=ours.gigabytes_per_second,
            baseline_value=theirs.gigabytes_per_second,
            slower_percent=round(100 * (theirs.gigabytes_per_second / ours.gigabytes_per_second - 1), 1),
        )


def _are_alike(ours: Bandwidth, theirs: Bandwidth) -> bool:
    # A size is rounded to a multiple of the number of ranks.
    same_size = abs(ours.message_bytes - theirs.message_bytes) <= 0.01 * ours.message_bytes
    same_test = ours.collective == theirs.collective or None in (ours.collective, theirs.collective)
    return same_size and same_test and ours.gigabytes_per_second > 0 and theirs.gigabytes_per_second > 0


def _summary(gaps: tuple[Gap, ...], name: str) -> str:
    if not gaps:
        return f"No step time or bus bandwidth can be compared with {name}."
    gap = gaps[0] if gaps[0].measure == "step_seconds" else max(gaps, key=lambda each: each.slower_percent)
    verdict = (
        "As fast as" if abs(gap.slower_percent) < _NOISE else "Slower than" if gap.slower_percent > 0 else "Faster than"
    )
    return f"{verdict} {name}."


def _caveats(diagnosis: Diagnosis, good: Diagnosis, gaps: tuple[Gap, ...]) -> Iterator[str]:
    own, other = diagnosis.performance or Performance(), good.performance or Performance()
    for subject, each, performance in (("This run", diagnosis, own), ("The baseline", good, other)):
        if each.performance is None and not any(
            entry.lines_read for entry in each.coverage if entry.collector == "job_logs"
        ):
            yield f"{subject} has no log that was read; a success that a sweep stored must be diagnosed again."
        elif not gaps and not (performance.step_seconds or performance.bandwidths):
            yield f"{subject} shows neither step times nor nccl-tests results."
        if each.performance and not setup_in(each).logged:
            yield f"{subject} lacks NCCL_DEBUG=INFO lines, so NCCL's settings and transports may differ unseen."
    if not gaps and all(each.step_seconds or each.bandwidths for each in (own, other)):
        yield "The two runs measured different things: other tests or message sizes, or steps against a test."
    if own.batch_size and other.batch_size and own.batch_size != other.batch_size:
        yield "The batch sizes differ, so a step is not the same work."
    if good.terminal_state == "fail" or any(finding.id.startswith("perf.") for finding in good.findings):
        yield "The baseline may not be a good run: it " + (
            "failed." if good.terminal_state == "fail" else "has findings on its speed."
        )


def _lost_topology_file(diagnosis: Diagnosis, good: NcclSetup, _: tuple[Gap, ...]) -> Finding | None:
    own, variable = setup_in(diagnosis), topology_file.VARIABLE
    theirs = next((setting for setting in good.settings if setting.name == variable), None)
    if not (theirs and own.logged) or any(setting.name == variable for setting in own.settings):
        return None
    what = f"{variable} is {theirs.value} in the baseline, but NCCL started without it here"
    return topology_file.without_topology(what, theirs.value, (), (own.logged, theirs.evidence))


def _fewer_queue_pairs(diagnosis: Diagnosis, good: NcclSetup, gaps: tuple[Gap, ...]) -> Finding | None:
    theirs = next((each for each in good.settings if each.name == queue_pairs.VARIABLE and each.value != "1"), None)
    gap = max(gaps, key=lambda each: each.slower_percent, default=None)
    own = setup_in(diagnosis)
    if not (theirs and gap and (one := queue_pairs.shows_one_queue_pair(own))) or own.nodes == 1:
        return None
    if gap.slower_percent < _WORTH_A_TRIAL or queue_pairs.has_another_reason(diagnosis):
        return None
    what = f"{describe_gap(gap)} in the baseline, which has {theirs.value} queue pairs"
    return queue_pairs.queue_pair_trial(what, theirs.value, (one, theirs.evidence))


def setup_in(diagnosis: Diagnosis) -> NcclSetup:
    return (diagnosis.performance and diagnosis.performance.nccl) or NcclSetup()


def differences(diagnosis: Diagnosis, good: Diagnosis) -> Iterator[Difference]:
    own, other = setup_in(diagnosis), setup_in(good)
    ours, theirs = ({setting.name: setting.value for setting in setup.settings} for setup in (own, other))
    for name in sorted(ours.keys() | theirs.keys()):
        known = (name in ours or own.logged) and (name in theirs or other.logged)
        if known and ours.get(name) != theirs.get(name):
            yield Difference(aspect="setting", name=name, value=ours.get(name), baseline_value=theirs.get(name))
    good_traits = _traits(good)
    for (aspect, name), value in _traits(diagnosis).items():
        if value and (usual := good_traits[aspect, name]) and value != usual:
            shown, usual_shown = (shorten(str(each), 200) for each in (value, usual))
            yield Difference(aspect=aspect, name=name, value=shown, baseline_value=usual_shown)


def _traits(diagnosis: Diagnosis) -> dict[tuple[Aspect, str], str | int | None]:
    workload, performance, setup = diagnosis.workload, diagnosis.performance or Performance(), setup_in(diagnosis)
    tested = max((each.ranks or 0 for each in performance.bandwidths), default=None)
    return {
        ("version", "NCCL"): workload.nccl_version,
        ("version", "Driver"): workload.driver_version,
        ("version", "CUDA driver"): setup.cuda_driver,
        ("transport", "Network"): ", ".join(setup.networks),
        ("transport", "Transports"): ", ".join(setup.transports),
        ("transport", "Topology file"): performance.topology,
        ("placement", "Cluster"): workload.cluster,
        ("placement", "Partition"): workload.partition,
        ("placement", "GPU model"): workload.gpu_model,
        ("placement", "GPUs"): setup.ranks or tested or workload.gpu_count,
        ("placement", "Number of nodes"): len(workload.nodes) or setup.nodes,
        ("placement", "Nodes"): hostlist.fold(workload.nodes) if workload.nodes else performance.hosts,
        ("placement", "NVLink domains"): len(diagnosis.racks.domains) if diagnosis.racks else setup.nvlink_domains,
        ("workload", "Batch size"): performance.batch_size,
    }
