"""The reliability report's wording and number formats, which the terminal and the dashboard share."""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta

from gpu_attribution.blueprint.fleet.reliability.availability import Availability
from gpu_attribution.blueprint.fleet.reliability.rates import Estimate
from gpu_attribution.blueprint.fleet.reliability.report import Report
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
    "The published rates for all causes are from large, mature jobs. Small jobs fail on their own bugs far more often."
)
GUESSED_SIZE_WARNING = (
    "Only nodes that had an outage are counted, so node figures are too high. State the size with --nodes."
)
AVAILABILITY_ROWS: Mapping[str, Callable[[Availability], str]] = {
    "Nodes": lambda nodes: f"{nodes.nodes:,}",
    "Node-days": lambda nodes: format_number(nodes.node_days),
    "Faults": lambda nodes: f"{nodes.faults:,}",
    "Faults per 1,000 node-days": lambda nodes: format_estimate(nodes.faults_per_1000_node_days),
    "Its 95% interval": lambda nodes: format_interval(nodes.faults_per_1000_node_days),
    "Unavailability": lambda nodes: format_percent(nodes.unavailability, 2),
    "Of it, planned": lambda nodes: format_percent(nodes.planned_unavailability, 2),
    "Repair time, median hours": lambda nodes: format_number(nodes.median_repair_hours),
    "Repair time, mean hours": lambda nodes: format_number(nodes.mean_repair_hours),
    "Still out at the end": lambda nodes: f"{nodes.still_out:,}",
}

# A warning is shown if more than this share of GPU-hours has no known GPU model.
_MAX_UNKNOWN_MODEL_SHARE = 0.05


def format_number(value: float | None) -> str:
    """Three significant digits, or more if the whole part has more."""
    if value is None:
        return NOTHING
    if 0 < value < 0.005:
        return "<0.01"
    if 0 < value < 9.995:
        return f"{value:.2f}"
    return f"{value:.1f}" if 0 < value < 99.95 else f"{value:,.0f}"


def format_percent(share: float | None, digits: int = 1) -> str:
    return NOTHING if share is None else f"{share:.{digits}%}"


def format_estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return NOTHING
    return f"over {format_number(estimate.low)}" if estimate.value is None else format_number(estimate.value)


def format_interval(estimate: Estimate | None) -> str:
    if estimate is None or estimate.high is None:
        return ""
    return f"{format_number(estimate.low)}-{format_number(estimate.high)}"


def format_with_interval(estimate: Estimate | None) -> str:
    value, bounds = format_estimate(estimate), format_interval(estimate)
    return f"{value} ({bounds})" if bounds else value


def format_duration(seconds: float) -> str:
    for size, unit in ((3600, "h"), (60, "min")):
        if seconds and not seconds % size:
            return f"{seconds / size:g} {unit}"
    return f"{round(seconds, 1):g} s"


def format_dates(since: datetime, until: datetime) -> str:
    """The first and the last day of a period whose end is exclusive."""
    return f"{since:%Y-%m-%d} to {until - timedelta(seconds=1):%Y-%m-%d}"


def has_jobs(report: Report) -> bool:
    return bool(report.total.jobs or report.total.gpu_hours)


def availability_columns(report: Report) -> dict[str, Availability]:
    """The columns of the table of node availability: this period, the one before, and each of several clusters."""
    columns = {"This period": report.nodes.total, "Before": report.nodes.previous}
    if len(report.nodes.by_cluster) > 1:
        columns |= {name or "No cluster": nodes for name, nodes in report.nodes.by_cluster.items()}
    return {name: nodes for name, nodes in columns.items() if nodes}


def describe_assumptions(report: Report) -> str:
    assumed = report.assumptions
    return (
        f"Logs date the checkpoints of {format_percent(report.total.measured_share, 0)} of GPU-hours. "
        f"Where logs show no checkpoints, a job is assumed to save every "
        f"{format_duration(assumed.checkpoint_interval_seconds)}, to stall "
        f"{format_duration(assumed.checkpoint_stall_seconds)} for it, and to take "
        f"{format_duration(assumed.restart_seconds)} to restart. Queueing is not counted."
    )


def describe_stall(report: Report) -> str:
    """The cost of a save that the best checkpoint intervals are based on."""
    first = report.best_intervals[0]
    basis = "as measured" if first.stall_measured else "assumed"
    return f"a stall of {format_duration(first.stall_seconds)} a save, {basis}"


def warnings(report: Report) -> Iterator[str]:
    """Why the figures may mislead."""
    completeness = report.completeness
    for gap in completeness.gaps:
        if gap.sweep:
            times = f"{gap.since:%Y-%m-%d %H:%M} to {gap.until:%Y-%m-%d %H:%M}"
            yield f"The sweep ({gap.sweep}) has not covered {times}, so jobs that ended then are missing."
        elif has_jobs(report):
            yield "No sweep has run, so only jobs that were asked about are counted, and those are mostly failures."
    if report.previous and completeness.gaps_before and not completeness.gaps:
        yield "The sweep covered only part of the period before: compare rates, not counts."
    if completeness.not_diagnosed:
        yield f"{plural(completeness.not_diagnosed, 'job')} could not be diagnosed, and no figure includes them."
    if report.total.jobs and not report.total.gpu_hours:
        yield "No job has a GPU count. On Slurm, add gres/gpu to AccountingStorageTRES."
    models = report.by.get("gpu_model", [])
    unnamed = sum(group.figures.gpu_hours for group in models if group.name is None)
    if len(models) > 1 and unnamed > _MAX_UNKNOWN_MODEL_SHARE * report.total.gpu_hours:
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
        return f"No node events are known for this period, only for {format_dates(since, until)}."
    return "No node events are known. The sweep reads Slurm's; `attribution fleet import` reads a file."
