"""Builds the coverage of a diagnosis: what was read, and what is missing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import inf

from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Coverage, CoverageStatus, Diagnosis
from gpu_attribution.engine.model.events import METRICS, Event, Source
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.text.clock import iso_time
from gpu_attribution.engine.text.wording import listed, natural_order

KERNEL_FORMATS = frozenset({"syslog", "dmesg", "journal"})
KERNEL_LOGS = "kernel_logs"
MISSING_KERNEL_LOG = "a fault of the node can also cause this error, and its kernel log was not read up to the failure"

_LOG_REACH = "log_reach"
# Stored coverage and bundles are recognised by these two texts, so they cannot be reworded.
_ENDS_EARLY = "no line at or after the failure, so the log may be quiet or late"
_BEGINS_LATE = "the log begins after the failure, and no rotated file holds what came before"


def build_coverage(job: Timeline) -> tuple[Coverage, ...]:
    """One entry for each kind of evidence, then those of the collectors, then those of single files."""
    kernel_logs = [source for source in job.sources if source.format in KERNEL_FORMATS]
    metrics = [source for source in job.sources if source.format == METRICS]
    artifacts = [artifact.source for artifact in job.all_artifacts]
    other_formats = {source.format for source in job.sources if source.log_class != "job"} - {*KERNEL_FORMATS, METRICS}
    coverage = [
        _summarise("job_logs", job.job_logs),
        _summarise(KERNEL_LOGS, kernel_logs, _nodes_without_kernel_log(job, kernel_logs)),
        *_report_logs_that_miss_the_failure(job, kernel_logs),
        *_summarise_by_format(other_formats, job.sources),
    ]
    if metrics:
        coverage.append(_summarise(METRICS, metrics, _nodes_without_metrics(job, metrics)))
    coverage += _summarise_by_format({source.format for source in artifacts}, artifacts)

    all_sources = [*job.sources, *artifacts]
    by_collector = group_by(all_sources, lambda source: source.collector)
    reported = [_with_amounts(entry, by_collector.get(entry.collector, [])) for entry in job.scope.coverage]
    for source in all_sources:
        if source.error:
            status: CoverageStatus = "partial" if source.bytes_read else "error"
            reported.append(Coverage(collector="files", status=status, source=source.name, error=source.error))
    reported.sort(key=lambda entry: (entry.collector == "files", entry.collector, entry.source or ""))
    return (*coverage, *reported)


def kernel_log_coverage(coverage: Sequence[Coverage]) -> Coverage:
    return next(entry for entry in coverage if entry.collector == KERNEL_LOGS)


def has_kernel_log(coverage: Sequence[Coverage], node: str | None) -> bool:
    """Whether the node's kernel log was read and covers the failure. For None, that must hold of every node."""
    kernel = kernel_log_coverage(coverage)
    uncovered = {*kernel.missing_nodes, *late_nodes(coverage), *_nodes_with_problem(coverage, _BEGINS_LATE)}
    return kernel.status != "empty" and not (node in uncovered if node else uncovered)


def late_nodes(coverage: Sequence[Coverage]) -> set[str]:
    """The nodes whose log ends before the failure."""
    return _nodes_with_problem(coverage, _ENDS_EARLY)


def report_late_logs(last_times: Mapping[str, float | None], source: str | None = None) -> Iterator[Coverage]:
    """The entry for nodes whose log ends before the failure, given the time of each one's last line."""
    nodes = tuple(sorted(last_times, key=natural_order))
    reaches = {node: f"reaches {iso_time(time)}" if time else "has none" for node, time in last_times.items()}
    if nodes:
        error = f"{_ENDS_EARLY}: {listed([f'{node} {reaches[node]}' for node in nodes])}"
        yield Coverage(collector=_LOG_REACH, status="empty", source=source, missing_nodes=nodes, error=error)


def find_gaps(diagnosis: Diagnosis) -> list[str]:
    """The collectors that failed, and the kinds of log that were missing for some node."""
    failed = {entry.collector for entry in diagnosis.coverage if entry.status in ("error", "partial")}
    empty = {entry.collector for entry in diagnosis.coverage if entry.status == "empty"}
    return sorted(failed | {collector for collector in empty if collector.endswith("_logs")})


def _nodes_with_problem(coverage: Sequence[Coverage], problem: str) -> set[str]:
    entries = [entry for entry in coverage if (entry.error or "").startswith(problem)]
    return {node for entry in entries for node in entry.missing_nodes}


def _nodes_in(source: Source) -> set[str | None]:
    return {source.node, *source.hosts, *source.nodes_seen}


def _nodes_without_kernel_log(job: Timeline, kernel_logs: Sequence[Source]) -> tuple[str, ...]:
    # A log that names no host can only be that of a job's single node.
    if len(job.workload.nodes) == 1 and any(source.node is None and not source.hosts for source in kernel_logs):
        return ()
    covered = {event.node for event in job.of_kind(_is_kernel_event)}
    covered.update(*(_nodes_in(source) for source in kernel_logs if source.lines_read))
    return tuple(node for node in job.workload.nodes if node not in covered)


def _is_kernel_event(event: Event) -> bool:
    """A job may also print the kernel's lines into its own log."""
    return event.source.format in KERNEL_FORMATS or (event.signature.log == "node" and event.source.log_class == "job")


def _nodes_without_metrics(job: Timeline, metrics: Sequence[Source]) -> tuple[str, ...]:
    if len(job.workload.nodes) == 1 and any(source.lines_read and not source.hosts for source in metrics):
        return ()
    covered = {source.node for source in metrics if source.lines_read and not source.silent_hosts}
    covered.update(*(source.hosts - source.silent_hosts for source in metrics))
    return tuple(node for node in job.workload.nodes if node not in covered)


def _report_logs_that_miss_the_failure(job: Timeline, kernel_logs: Sequence[Source]) -> Iterator[Coverage]:
    """Only logs from a collector are checked, because a user's file may be a few lines that they picked out."""
    collected = [source for source in kernel_logs if source.collector and source.lines_read]
    if not (collected and job.workload.end) or (job.scope.terminal_state == "pass" and not job.candidates):
        return
    end = job.workload.end.timestamp()
    failure = int(min(end, max((job.onset(root).latest or end for root in job.candidates), default=end)))
    allocation = set(job.workload.nodes)
    first_times: dict[str, float] = {}
    last_times: dict[str, float] = {}
    for source in collected:
        times = [time for time in (source.first_time, source.last_time) if time] or [-inf, inf]
        # A log server gives only the lines of a period, and a quiet node's first line may come at any time in it.
        first = min(times) if source.is_node_file else -inf
        for node in allocation.intersection(_nodes_in(source)):
            first_times[node] = min(first_times.get(node, inf), first)
            last_times[node] = max(last_times.get(node, -inf), *times)
    reported = late_nodes(job.scope.coverage)
    late = {node: last for node, last in last_times.items() if last < failure and node not in reported}
    yield from report_late_logs(late)
    if nodes := tuple(node for node in job.workload.nodes if first_times.get(node, -inf) > job.scope.window[1]):
        starts = listed([f"{node} from {iso_time(first_times[node])}" for node in nodes])
        yield Coverage(collector=_LOG_REACH, status="empty", missing_nodes=nodes, error=f"{_BEGINS_LATE}: {starts}")


def _with_amounts(entry: Coverage, sources: Sequence[Source]) -> Coverage:
    """Fills in how much a collector gave, which is known only once its streams have been read."""
    if entry.source is not None or not sources:
        return entry
    read = _summarise(entry.collector, sources)
    return replace(entry, sources_read=read.sources_read, bytes_read=read.bytes_read, lines_read=read.lines_read)


def _summarise_by_format(formats: set[str], sources: Sequence[Source]) -> list[Coverage]:
    return [_summarise(name, [source for source in sources if source.format == name]) for name in sorted(formats)]


def _summarise(collector: str, sources: Sequence[Source], missing_nodes: tuple[str, ...] = ()) -> Coverage:
    lines = sum(source.lines_read for source in sources)
    status: CoverageStatus = "ok"
    if not lines and not any(source.bytes_read and source.format != METRICS for source in sources):
        status = "empty"
    elif missing_nodes or any(source.error for source in sources):
        status = "partial"
    return Coverage(
        collector=collector,
        status=status,
        sources_read=len(sources),
        bytes_read=sum(source.bytes_read for source in sources),
        lines_read=lines,
        missing_nodes=missing_nodes,
    )
