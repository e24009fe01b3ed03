"""What `fleet report` and `fleet import` print."""

from collections.abc import Callable, Iterator, Mapping

from gpu_attribution.blueprint.fleet.reliability.availability import Availability
from gpu_attribution.blueprint.fleet.reliability.figures import Figures
from gpu_attribution.blueprint.fleet.reliability.importing import ImportResult
from gpu_attribution.blueprint.fleet.reliability.report import Group, Report
from gpu_attribution.blueprint.views import reliability_text as words
from gpu_attribution.blueprint.views.reliability_text import format_number, format_percent, format_with_interval
from gpu_attribution.cli.render.terminal import Line, heading, note, table
from gpu_attribution.engine.text.wording import listed, plural, shorten

_MAX_GROUPS = 10

_JOB_ROWS: Mapping[str, Callable[[Figures], str]] = {
    "Jobs": lambda figures: f"{figures.jobs:,}",
    "GPU-hours": lambda figures: format_number(figures.gpu_hours),
    "Interruptions": lambda figures: f"{figures.interruptions:,}",
    "  of unknown cause": lambda figures: format_percent(figures.unknown_share),
    "  a day per 8,000 GPUs": lambda figures: format_with_interval(figures.per_day_per_8000_gpus),
    "  infrastructure alone": lambda figures: format_with_interval(figures.infrastructure_per_day_per_8000_gpus),
    "MTBI, job-hours": lambda figures: format_with_interval(figures.mtbi_job_hours),
    "MTBI, node-days": lambda figures: format_with_interval(figures.mtbi_node_days),
    "MTBI, GPU-hours": lambda figures: format_with_interval(figures.mtbi_gpu_hours),
    "Faults recovered from": lambda figures: f"{figures.recovered:,}",
    "Goodput": lambda figures: format_percent(figures.goodput),
    "  GPU-hours lost": lambda figures: format_number(figures.unproductive.lost),
    "  in start-up": lambda figures: format_number(figures.unproductive.startup),
    "  in checkpoint stalls": lambda figures: format_number(figures.unproductive.checkpoints),
    "  in recoveries": lambda figures: format_number(figures.unproductive.recoveries),
}


def render_reliability(report: Report, *, all_groups: bool) -> Iterator[Line]:
    subject = "all clusters" if report.cluster is None else report.cluster
    yield from note(f"Reliability of {subject}, {words.format_dates(report.since, report.until)} (UTC)", "bold")
    before = words.format_dates(report.previous_since, report.since)
    yield from note(f"Against {before}. In brackets, exact 95% intervals.")
    for warning in words.warnings(report):
        yield from note(f"Note: {warning}", "yellow")
    yield []
    if words.has_jobs(report):
        yield from _jobs(report, None if all_groups else _MAX_GROUPS)
    else:
        yield from note("No stored job ran in this period. `attribution sweep --since 30d` stores them.")
    yield from heading("Node availability")
    if nodes := report.nodes.total:
        yield from _nodes(words.availability_columns(report))
        yield from note(f"From node events of {words.format_dates(nodes.since, nodes.until)}.")
    else:
        yield from note(words.describe_missing_events(report))


def render_import(imported: ImportResult) -> Iterator[Line]:
    clusters = listed(list(filter(None, imported.clusters)))
    outages = plural(imported.outages, "outage") + (f" of {clusters}" if clusters else "")
    outcome = "nothing was stored" if imported.new is None else f"{imported.new:,} new"
    yield from note(f"Read {outages}; {outcome}.", "bold")
    if imported.outside_period:
        yield from note(f"Note: {imported.outside_period:,} of them began outside the period.", "yellow")
    if nodes := imported.availability:
        if nodes.nodes_guessed:
            yield from note(f"Note: {words.GUESSED_SIZE_WARNING}", "yellow")
        title = f"{format_number((nodes.until - nodes.since).total_seconds() / 86400)} days"
        if imported.dated:
            title = f"{words.format_dates(nodes.since, nodes.until)}, {title}"
        yield []
        yield from _nodes({title: nodes})


def _jobs(report: Report, max_groups: int | None) -> Iterator[Line]:
    rows = [[name, show(report.total), report.previous and show(report.previous)] for name, show in _JOB_ROWS.items()]
    yield from table(["", ">This period", ">Before"], rows)
    if report.change:
        yield from note(f"The rate of interruptions, against the period before: {words.CHANGES[report.change]}.")
    if left_out := words.describe_exclusions(report):
        yield from note(f"Of the jobs: {left_out}.")
    if report.total.gpu_hours:
        yield from note(words.describe_assumptions(report))
    for dimension, groups in report.by.items():
        yield []
        yield from _groups(words.GROUP_HEADINGS[dimension], groups[:max_groups])
        if max_groups and len(groups) > max_groups:
            yield from note(f"and {len(groups) - max_groups:,} more; --by {dimension} lists all", "dim")
    if report.losses:
        yield from heading("GPU-hours lost, by cause") + _losses(report)
    if report.best_intervals:
        yield from heading("Best checkpoint interval") + _intervals(report)
        yield from note(f"From infrastructure interruptions, and {words.describe_stall(report)}.")
    yield from heading("Published interruptions a day per 8,000 GPUs") + _published(report)
    yield from note(words.PUBLISHED_CAVEAT)


def _losses(report: Report) -> list[Line]:
    rows = []
    for each in report.losses:
        lost, assumed = format_number(each.gpu_hours_lost), format_number(each.gpu_hours_assumed)
        before = format_number(each.previous_gpu_hours_lost) if report.previous else None
        rows.append([each.cause, f"{each.attempts:,}", lost, assumed, before])
    return table(["Cause", ">Attempts", ">Lost", ">Of it assumed", ">Before"], rows)


def _intervals(report: Report) -> list[Line]:
    rows = []
    for each in report.best_intervals:
        between_failures, interval = format_with_interval(each.mttf_hours), format_with_interval(each.interval_minutes)
        rows.append([f"{each.gpus:,}", between_failures, interval, format_percent(each.goodput)])
    return table([">GPUs", ">Hours between failures", ">Save every, minutes", ">Goodput"], rows)


def _published(report: Report) -> list[Line]:
    rows = []
    for each in report.published:
        theirs, ours = f"{each.per_day_per_8000_gpus:g}", words.format_estimate(report.comparable_rate(each))
        rows.append([each.name, words.COUNTED[each.counts], theirs, ours, f"{each.source}; {each.caveat}"])
    return table(["Fleet", "Counts", ">Theirs", ">Ours", "Source"], rows)


def _groups(name: str, groups: list[Group]) -> list[Line]:
    headers = [name, ">Jobs", ">GPU-hours", ">Interrupted", ">Unknown", ">MTBI job-h", ">A day per 8,000"]
    headers += [">Before", ">Infra.", ">Goodput", ""]
    return table(headers, map(_group_row, groups))


def _group_row(group: Group) -> list[str | None]:
    figures = group.figures
    return [
        shorten(group.name or "not known", 28),
        f"{figures.jobs:,}",
        format_number(figures.gpu_hours),
        f"{figures.interruptions:,}",
        format_percent(figures.unknown_share, 0),
        words.format_estimate(figures.mtbi_job_hours),
        format_with_interval(figures.per_day_per_8000_gpus),
        words.format_estimate(group.previous.per_day_per_8000_gpus) if group.previous else None,
        words.format_estimate(figures.infrastructure_per_day_per_8000_gpus),
        format_percent(figures.goodput),
        group.change if group.change in ("better", "worse") else "",
    ]


def _nodes(columns: Mapping[str, Availability]) -> list[Line]:
    rows = ([name, *map(show, columns.values())] for name, show in words.AVAILABILITY_ROWS.items())
    return table(["", *(f">{name}" for name in columns)], rows)
