"""Says what was read, and what was not."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from math import inf

from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Coverage, CoverageStatus
from gpu_attribution.engine.model.events import METRICS, Event, Source
from gpu_attribution.engine.text.wording import listed, natural_order

KERNEL_FORMATS = frozenset({"syslog", "dmesg", "journal"})

_REACH = "log_reach"
_ENDS_EARLY = "no line at or after the failure, so the log may be quiet or late"
_BEGINS_LATE = "the log begins after the failure, and no rotated file holds what came before"


def build_coverage(job: Timeline) -> tuple[Coverage, ...]:
    kernel = [source for source in job.sources if source.format in KERNEL_FORMATS]
    heard = {
        node for source in kernel if source.lines_read for node in (source.node, *source.hosts, *source.nodes_seen)
    }
    heard |= {event.node for event in job.of_kind(_is_the_kernels)}
    if len(job.workload.nodes) == 1 and any(source.node is None and not source.hosts for source in kernel):
        heard.update(job.workload.nodes)
    others = sorted({source.format for source in job.sources if source.log_class != "job"} - {*KERNEL_FORMATS, METRICS})
    whole = [each.source for each in job.all_artifacts]
    broken = [
        Coverage(
            collector="files", status="partial" if each.bytes_read else "error", source=each.name, error=each.error
        )
        for each in (*job.sources, *whole)
        if each.error
    ]
    return (
        _entry("job_logs", [source for source in job.sources if source.log_class == "job"]),
        _entry("kernel_logs", kernel, tuple(node for node in job.workload.nodes if node not in heard)),
        *_reach(job, kernel),
        *(_entry(name, [source for source in job.sources if source.format == name]) for name in others),
        *_metrics(job),
        *(_entry(name, [each for each in whole if each.format == name]) for name in sorted({e.format for e in whole})),
        *sorted(
            (*(_with_amounts(entry, (*job.sources, *whole)) for entry in job.scope.coverage), *broken),
            key=lambda entry: (entry.collector == "files", entry.collector, entry.source or ""),
        ),
    )


def has_kernel_log(coverage: Sequence[Coverage], node: str | None) -> bool:
    """Whether it was read and covers the failure. Of a node that is not known, only if that holds of every node."""
    kernel = next(entry for entry in coverage if entry.collector == "kernel_logs")
    unheard = {*kernel.missing_nodes, *_named_by(coverage, _ENDS_EARLY), *_named_by(coverage, _BEGINS_LATE)}
    return kernel.status != "empty" and not (node in unheard if node else unheard)


def late_nodes(coverage: Sequence[Coverage]) -> set[str]:
    """The nodes whose log ends before the failure."""
    return _named_by(coverage, _ENDS_EARLY)


def report_late_logs(reaches: Mapping[str, float | None], source: str | None = None) -> Iterator[Coverage]:
    """The entry for nodes whose log ends before the failure. Each has the time of its last line, if it has one."""
    if nodes := tuple(sorted(reaches, key=natural_order)):
        ends = [f"{node} reaches {_stamp(time)}" if (time := reaches[node]) else f"{node} has none" for node in nodes]
        error = f"{_ENDS_EARLY}: {listed(ends)}"
        yield Coverage(collector=_REACH, status="empty", source=source, missing_nodes=nodes, error=error)


def _named_by(coverage: Sequence[Coverage], problem: str) -> set[str]:
    return {node for entry in coverage if (entry.error or "").startswith(problem) for node in entry.missing_nodes}


def _reach(job: Timeline, kernel: Sequence[Source]) -> Iterator[Coverage]:
    """Only of logs that a collector found. What a person points at may be a few lines that they picked."""
    collected = [source for source in kernel if source.collector and source.lines_read]
    if not (collected and job.workload.end) or (job.scope.terminal_state == "pass" and not job.candidates):
        return
    end = job.workload.end.timestamp()
    failure = int(min(end, max((job.onset(root).latest or end for root in job.candidates), default=end)))
    allocation = set(job.workload.nodes)
    firsts: dict[str, float] = {}
    lasts: dict[str, float] = {}
    for source in collected:
        times = [time for time in (source.first_time, source.last_time) if time] or [-inf, inf]
        for node in allocation.intersection((source.node or "", *source.hosts, *source.nodes_seen)):
            # Loki gives only the lines of a period, and a quiet node's first may come at any time.
            firsts[node] = min(firsts.get(node, inf), *times, inf if source.collector == "node_files" else -inf)
            lasts[node] = max(lasts.get(node, -inf), *times)
    said = late_nodes(job.scope.coverage)
    yield from report_late_logs({node: last for node, last in lasts.items() if last < failure and node not in said})
    if nodes := tuple(node for node in job.workload.nodes if firsts.get(node, -inf) > job.scope.window[1]):
        starts = listed([f"{node} from {_stamp(firsts[node])}" for node in nodes])
        yield Coverage(collector=_REACH, status="empty", missing_nodes=nodes, error=f"{_BEGINS_LATE}: {starts}")


def _stamp(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _metrics(job: Timeline) -> list[Coverage]:
    sources = [source for source in job.sources if source.format == METRICS]
    heard = {node for source in sources for node in source.hosts - source.silent_hosts}
    heard |= {source.node or "" for source in sources if source.lines_read and not source.silent_hosts}
    if len(job.workload.nodes) == 1 and any(source.lines_read and not source.hosts for source in sources):
        heard.update(job.workload.nodes)
    missing = tuple(node for node in job.workload.nodes if node not in heard)
    return [_entry(METRICS, sources, missing)] if sources else []


def _with_amounts(entry: Coverage, sources: Sequence[Source]) -> Coverage:
    """A collector hands over streams, so only now is it known how much they held."""
    own = [source for source in sources if source.collector == entry.collector] if entry.source is None else []
    if not own:
        return entry
    read = _entry(entry.collector, own)
    return replace(entry, sources_read=read.sources_read, bytes_read=read.bytes_read, lines_read=read.lines_read)


def _entry(collector: str, sources: Sequence[Source], missing: tuple[str, ...] = ()) -> Coverage:
    lines = sum(source.lines_read for source in sources)
    incomplete = missing or any(source.error for source in sources)
    held = lines or any(source.bytes_read and source.format != METRICS for source in sources)
    status: CoverageStatus = "empty" if not held else "partial" if incomplete else "ok"
    return Coverage(
        collector=collector,
        status=status,
        sources_read=len(sources),
        bytes_read=sum(source.bytes_read for source in sources),
        lines_read=lines,
        missing_nodes=missing,
    )


def _is_the_kernels(event: Event) -> bool:
    return event.source.format in KERNEL_FORMATS or (event.signature.log == "node" and event.source.log_class == "job")


def find_gaps(diagnosis: Diagnosis) -> list[str]:
    """The collectors that failed, and the kinds of log that were not there for every node."""
    return sorted(
        {
            entry.collector
            for entry in diagnosis.coverage
            if entry.status in ("error", "partial") or (entry.status == "empty" and entry.collector.endswith("_logs"))
        }
    )
