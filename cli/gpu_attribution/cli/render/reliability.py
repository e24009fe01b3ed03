"""What `fleet report` and `fleet import` print."""

from collections.abc import Callable, Iterator, Mapping

from gpu_attribution.blueprint.fleet.reliability.availability import Availability
from gpu_attribution.blueprint.fleet.reliability.figures import Figures
from gpu_attribution.blueprint.fleet.reliability.importing import ImportResult
from gpu_attribution.blueprint.fleet.reliability.model import Group, Report
from gpu_attribution.blueprint.views import reliability_text
from gpu_attribution.blueprint.views.reliability_text import (
    format_estimate,
    format_number,
    format_percent,
    format_with_interval,
)
from gpu_attribution.cli.render.terminal import Line, heading, note, table
from gpu_attribution.engine.text.wording import listed, plural, shorten

_MOST_ROWS = 10

_OF_JOBS: Mapping[str, Callable[[Figures], str]] = {
    "Jobs": lambda own: f"{own.jobs:,}",
    "GPU-hours": lambda own: format_number(own.gpu_hours),
    "Interruptions": lambda own: f"{own.interruptions:,}",
    "  of unknown cause": lambda own: format_percent(own.unknown_share),
    "  a day per 8,000 GPUs": lambda own: format_with_interval(own.per_day_per_8000_gpus),
    "  infrastructure alone": lambda own: format_with_interval(own.infrastructure_per_day_per_8000_gpus),
    "MTBI, job-hours": lambda own: format_with_interval(own.mtbi_job_hours),
    "MTBI, node-days": lambda own: format_with_interval(own.mtbi_node_days),
    "MTBI, GPU-hours": lambda own: format_with_interval(own.mtbi_gpu_hours),
    "Faults recovered from": lambda own: f"{own.recovered:,}",
    "Goodput": lambda own: format_percent(own.goodput),
    "  GPU-hours lost": lambda own: format_number(own.unproductive.lost),
    "  in start-up": lambda own: format_number(own.unproductive.startup),
    "  in checkpoint stalls": lambda own: format_number(own.unproductive.checkpoints),
    "  in recoveries": lambda own: format_number(own.unproductive.recoveries),
}


def render_reliability(report: Report, *, all_groups: bool) -> Iterator[Line]:
    has_jobs = bool(report.total.jobs or report.total.gpu_hours)
    subject = "all clusters" if report.cluster is None else report.cluster
    yield from note(
        f"Reliability of {subject}, {reliability_text.format_dates(report.since, report.until)} (UTC)", "bold"
    )
    yield from note(
        f"Against {reliability_text.format_dates(report.previous_since, report.since)}. In brackets, exact 95% intervals."
    )
    for warning in reliability_text.warnings(report):
        yield from note(f"Note: {warning}", "yellow")
    yield []
    if has_jobs:
        yield from _jobs(report, None if all_groups else _MOST_ROWS)
    else:
        yield from note("No stored job ran in this period. `attribution sweep --since 30d` stores them.")
    yield from heading("Node availability")
    if nodes := report.nodes.total:
        clusters = report.nodes.by_cluster if len(report.nodes.by_cluster) > 1 else {}
        yield from _nodes({"This period": nodes, "Before": report.nodes.previous, **clusters})
        yield from note(f"From node events of {reliability_text.format_dates(nodes.since, nodes.until)}.")
    else:
        yield from note(reliability_text.describe_missing_events(report))


def render_import(imported: ImportResult) -> Iterator[Line]:
    names = listed(list(filter(None, imported.clusters)))
    outcome = "nothing was stored" if imported.new is None else f"{imported.new:,} new"
    yield from note(f"Read {plural(imported.outages, 'outage')}{names and f' of {names}'}; {outcome}.", "bold")
    if imported.outside_period:
        yield from note(f"Note: {imported.outside_period:,} of them began outside the period.", "yellow")
    if own := imported.availability:
        if own.nodes_guessed:
            yield from note(f"Note: {reliability_text.GUESSED_SIZE_WARNING}", "yellow")
        days = f"{format_number((own.until - own.since).total_seconds() / 86400)} days"
        yield []
        yield from _nodes(
            {f"{reliability_text.format_dates(own.since, own.until)}, {days}" if imported.dated else days: own}
        )


def _jobs(report: Report, most: int | None) -> Iterator[Line]:
    rows = [[name, show(report.total), report.previous and show(report.previous)] for name, show in _OF_JOBS.items()]
    yield from table(["", ">This period", ">Before"], rows)
    if report.change:
        yield from note(
            f"The rate of interruptions, against the period before: {reliability_text.CHANGES[report.change]}."
        )
    if left_out := reliability_text.describe_exclusions(report):
        yield from note(f"Of the jobs: {left_out}.")
    if report.total.gpu_hours:
        share = format_percent(report.total.measured_share, 0)
        yield from note(
            f"Logs date the checkpoints of {share} of GPU-hours. {reliability_text.describe_assumptions(report.assumptions)}"
        )
    for dimension, groups in report.by.items():
        yield []
        yield from _groups(reliability_text.GROUP_HEADINGS[dimension], groups[:most])
        if most and len(groups) > most:
            yield from note(f"and {len(groups) - most:,} more; --by {dimension} lists all", "dim")
    yield from _losses(report)
    yield from _intervals(report)
    yield from _published(report)


def _losses(report: Report) -> Iterator[Line]:
    if report.losses:
        yield from heading("GPU-hours lost, by cause")
        losses = (
            [
                each.cause,
                f"{each.attempts:,}",
                format_number(each.gpu_hours_lost),
                format_number(each.gpu_hours_assumed),
                format_number(each.previous_gpu_hours_lost) if report.previous else None,
            ]
            for each in report.losses
        )
        yield from table(["Cause", ">Attempts", ">Lost", ">Of it assumed", ">Before"], losses)


def _intervals(report: Report) -> Iterator[Line]:
    if report.best_intervals:
        first = report.best_intervals[0]
        yield from heading("Best checkpoint interval")
        intervals = (
            [
                f"{each.gpus:,}",
                format_with_interval(each.mttf_hours),
                format_with_interval(each.interval_minutes),
                format_percent(each.goodput),
            ]
            for each in report.best_intervals
        )
        yield from table([">GPUs", ">Hours between failures", ">Save every, minutes", ">Goodput"], intervals)
        basis = "as measured" if first.stall_measured else "assumed"
        yield from note(
            f"From infrastructure interruptions, and a stall of {reliability_text.format_duration(first.stall_seconds)} a save, {basis}."
        )


def _published(report: Report) -> Iterator[Line]:
    yield from heading("Published interruptions a day per 8,000 GPUs")
    published = (
        [
            each.name,
            reliability_text.COUNTED[each.counts],
            f"{each.per_day_per_8000_gpus:g}",
            format_estimate(report.ours(each)),
            f"{each.source}; {each.caveat}",
        ]
        for each in report.published
    )
    yield from table(["Fleet", "Counts", ">Theirs", ">Ours", "Source"], published)
    yield from note(reliability_text.PUBLISHED_CAVEAT)


def _groups(name: str, groups: list[Group]) -> list[Line]:
    headers = [
        name,
        ">Jobs",
        ">GPU-hours",
        ">Interrupted",
        ">Unknown",
        ">MTBI job-h",
        ">A day per 8,000",
        ">Before",
        ">Infra.",
        ">Goodput",
        "",
    ]
    rows = (
        [
            shorten(group.name or "not known", 28),
            f"{(own := group.figures).jobs:,}",
            format_number(own.gpu_hours),
            f"{own.interruptions:,}",
            format_percent(own.unknown_share, 0),
            format_estimate(own.mtbi_job_hours),
            format_with_interval(own.per_day_per_8000_gpus),
            format_estimate(group.previous.per_day_per_8000_gpus) if group.previous else None,
            format_estimate(own.infrastructure_per_day_per_8000_gpus),
            format_percent(own.goodput),
            group.change if group.change in ("better", "worse") else "",
        ]
        for group in groups
    )
    return table(headers, rows)


def _nodes(columns: Mapping[str, Availability | None]) -> list[Line]:
    known = {name: own for name, own in columns.items() if own}
    rows = ([name, *map(show, known.values())] for name, show in reliability_text.AVAILABILITY_ROWS.items())
    return table(["", *(f">{name or 'no cluster'}" for name in known)], rows)
