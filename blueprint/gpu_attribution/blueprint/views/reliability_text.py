"""The words and numbers that the terminal and the dashboard share."""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta

from gpu_attribution.blueprint.fleet.reliability.availability import Availability
from gpu_attribution.blueprint.fleet.reliability.figures import Assumptions
from gpu_attribution.blueprint.fleet.reliability.model import Report
from gpu_attribution.blueprint.fleet.reliability.rates import Estimate
from gpu_attribution.engine.text.wording import plural

GROUP_HEADINGS = {
    "cluster": "Cluster",
    "account": "Account",
    "partition": "Partition",
    "gpu_model": "GPU model",
    "size": "GPUs a job",
}
CHANGES = {"better": "better", "worse": "worse", "within_chance": "within chance", None: ""}
COUNTED = {"all": "all causes", "infrastructure": "infrastructure", "node_faults": "node faults"}
NOTHING = "-"
PUBLISHED_CAVEAT = (
    "The rates of all causes are of large, mature jobs. Small ones fail by their own mistakes far more often."
)
GUESSED_SIZE_WARNING = (
    "Only nodes that had an outage are counted, so node figures are too high. State the size with --nodes."
)
AVAILABILITY_ROWS: Mapping[str, Callable[[Availability], str]] = {
    "Nodes": lambda own: f"{own.nodes:,}",
    "Node-days": lambda own: format_number(own.node_days),
    "Faults": lambda own: f"{own.faults:,}",
    "Faults per 1,000 node-days": lambda own: format_estimate(own.faults_per_1000_node_days),
    "Its 95% interval": lambda own: format_interval(own.faults_per_1000_node_days),
    "Unavailability": lambda own: format_percent(own.unavailability, 2),
    "Of it, planned": lambda own: format_percent(own.planned_unavailability, 2),
    "Repair time, median hours": lambda own: format_number(own.median_repair_hours),
    "Repair time, mean hours": lambda own: format_number(own.mean_repair_hours),
    "Still out at the end": lambda own: f"{own.still_out:,}",
}

_NOTABLE_SHARE = 0.05


def format_number(value: float | None) -> str:
    """Three figures, or all before the point."""
    if value is None:
        return NOTHING
    if 0 < value < 0.005:
        return "<0.01"
    return f"{value:,.{(0 < value < 9.995) + (0 < value < 99.95)}f}"


def format_percent(share: float | None, digits: int = 1) -> str:
    return NOTHING if share is None else f"{share:.{digits}%}"


def format_estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return NOTHING
    return f"over {format_number(estimate.low)}" if estimate.value is None else format_number(estimate.value)


def format_interval(estimate: Estimate | None) -> str:
    return (
        f"{format_number(estimate.low)}-{format_number(estimate.high)}"
        if estimate and estimate.high is not None
        else ""
    )


def format_with_interval(estimate: Estimate | None) -> str:
    return (
        f"{format_estimate(estimate)} ({bounds})"
        if (bounds := format_interval(estimate))
        else format_estimate(estimate)
    )


def format_duration(seconds: float) -> str:
    for size, unit in ((3600, "h"), (60, "min")):
        if seconds and not seconds % size:
            return f"{seconds / size:g} {unit}"
    return f"{round(seconds, 1):g} s"


def format_dates(since: datetime, until: datetime) -> str:
    """Both inclusive."""
    return f"{since:%Y-%m-%d} to {until - timedelta(seconds=1):%Y-%m-%d}"


def describe_assumptions(assumptions: Assumptions) -> str:
    every, stall = (
        format_duration(assumptions.checkpoint_interval_seconds),
        format_duration(assumptions.checkpoint_stall_seconds),
    )
    return (
        f"Where logs show no checkpoints, a job is assumed to save every {every}, to stall {stall} for it, "
        f"and to take {format_duration(assumptions.restart_seconds)} to restart. Queueing is not counted."
    )


def warnings(report: Report) -> Iterator[str]:
    """Why the figures may mislead."""
    completeness, has_jobs = report.completeness, bool(report.total.jobs or report.total.gpu_hours)
    for gap in completeness.gaps:
        if gap.sweep:
            times = f"{gap.since:%Y-%m-%d %H:%M} to {gap.until:%Y-%m-%d %H:%M}"
            yield f"The sweep ({gap.sweep}) has not covered {times}, so jobs that ended then are missing."
        elif has_jobs:
            yield "No sweep has run, so only jobs that were asked about are counted, and those are mostly failures."
    if report.previous and completeness.gaps_before and not completeness.gaps:
        yield "The sweep covered only part of the period before: compare rates, not counts."
    if completeness.not_diagnosed:
        yield f"{plural(completeness.not_diagnosed, 'job')} could not be diagnosed, and count nowhere."
    if report.total.jobs and not report.total.gpu_hours:
        yield "No job has a GPU count. On Slurm, add gres/gpu to AccountingStorageTRES."
    models = report.by.get("gpu_model", [])
    unnamed = sum(group.figures.gpu_hours for group in models if group.name is None)
    if len(models) > 1 and unnamed > _NOTABLE_SHARE * report.total.gpu_hours:
        share = format_percent(unnamed / report.total.gpu_hours, 0)
        yield f"The GPU model is not known for {share} of GPU-hours, which may skew the rates by model."
    if report.nodes.total and report.nodes.total.nodes_guessed:
        yield GUESSED_SIZE_WARNING


def describe_exclusions(report: Report) -> str:
    parts = [
        f"{plural(report.jobs_left_out, 'job')} without GPUs left out" if report.jobs_left_out else "",
        f"{report.completeness.provisional:,} provisional" if report.completeness.provisional else "",
    ]
    return "; ".join(filter(None, parts))


def describe_missing_events(report: Report) -> str:
    since, until = report.nodes.known_since, report.nodes.known_until
    if since and until:
        return f"No node events are known for this period, but for {format_dates(since, until)}."
    return "No node events are known. The sweep reads Slurm's; `attribution fleet import` reads a file."
