"""The collector `loki`: reads an attempt's logs from every stream, takes second looks, and measures the clocks."""

import io
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from gpu_attribution.blueprint.collectors import search_patterns
from gpu_attribution.blueprint.collectors.clusters import Domains, SourceOrigin, exclusion_coverage
from gpu_attribution.blueprint.collectors.loki.checks import check_streams
from gpu_attribution.blueprint.collectors.loki.client import FIRST_SLICE, LokiClient, LokiEntry, PagedReader, TimeSpan
from gpu_attribution.blueprint.collectors.loki.lines import unwrap
from gpu_attribution.blueprint.collectors.loki.log_builder import SECOND_LOOK_SUFFIX, LogBuilder
from gpu_attribution.blueprint.collectors.loki.origins import EntryOrigins, drop_excluded, find_excluded_origins
from gpu_attribution.blueprint.collectors.loki.queries import JobQueries
from gpu_attribution.blueprint.collectors.loki.times import HOUR, SECOND, nanoseconds, rfc3339
from gpu_attribution.blueprint.core import logql
from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.connectors import (
    ENDING_LINES,
    PARTIAL_ANSWER,
    Attempt,
    CollectorTraits,
    Question,
    Request,
    with_nodes,
)
from gpu_attribution.blueprint.core.settings.loki import LokiSettings, LokiStream
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet
from gpu_attribution.blueprint.evidence.spool import Spool
from gpu_attribution.blueprint.evidence.stored_evidence import StoredEvidence
from gpu_attribution.engine import Coverage, Observation
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.correlate.tolerances import MAX_ZONE_DIFFERENCE
from gpu_attribution.engine.model.signature_search import match_line
from gpu_attribution.engine.text.clock import OFFSETS, parse_zone
from gpu_attribution.engine.text.wording import listed, plural

_MAX_PARALLEL_STREAMS = 8
# A node's window is widened by this much, because a shipper stamps its lines by the node's own clock.
_CLOCK_SKEW = 30 * 60 * SECOND
# The period around now, or around a job's start, in which a node's clock is measured.
_HOURS_BACK = 24
_HOURS_AHEAD = 15
_SAMPLE_LINES = 2000
_MAX_LAUNCH_LINES = 50_000
# The longest time from a job's start to its launch on a node.
_MAX_LAUNCH_SECONDS = 180
# The latest lines are kept, so that no fault is given without the boot that ended it.
_MAX_EARLIER_LINES = 5000
_MAX_LATER_LINES = 1000
_FLAG = "(?i)"
_note = partial(Coverage, collector="loki")


class _StreamResult(NamedTuple):
    logs: LogBuilder
    origins: set[SourceOrigin]
    notes: list[Coverage]


class LokiCollector:
    traits = CollectorTraits(reads_endings=True)

    def __init__(self, settings: LokiSettings, ruleset: Ruleset | None = None, domains: Domains = None) -> None:
        """Without a ruleset, it neither looks for faults from before a job nor measures clocks."""
        self._settings, self._ruleset, self._domains = settings, ruleset, domains
        self._client = LokiClient(settings)
        self._node_streams = [stream for stream in settings.streams if stream.kind == "node"]

    def collect(self, request: Request) -> Iterator[Observation | Coverage]:
        has_missing_pods = any(pod.missing for pod in request.attempt.pods)
        streams = [stream for stream in self._settings.streams if has_missing_pods or not stream.pod_label]
        if request.only_ending:
            job_streams = [stream for stream in streams if stream.kind == "job"]
            for _, observations, notes in self._read_all(request, job_streams, self._read_ending):
                yield from observations
                yield from notes
            return
        silent_nodes, all_read = set(request.workload.nodes), True
        for stream, observations, notes in self._read_all(request, streams, self._read):
            if not observations and not notes:
                # In the collector's own entry, the note would count as evidence that was not read, so it gets a source.
                reason = self._explain_empty(stream, request)
                notes = [_note(status="empty", source=f"loki/{stream.name}", error=reason)]
            yield from observations
            yield from notes
            if stream.kind == "node":
                silent_nodes -= {observation.node for observation in observations}
                all_read = all_read and all(note.status != "error" for note in notes)
        if silent_nodes and self._node_streams:
            missing = tuple(node for node in request.workload.nodes if node in silent_nodes)
            some_found = len(missing) < len(request.workload.nodes)
            yield _note(status="partial" if some_found or not all_read else "empty", missing_nodes=missing)

    def second_look(self, request: Request, question: Question) -> Iterator[Observation | Coverage]:
        """For the nodes in doubt, reads lasting faults from before the job, and any line from after it."""
        for stream in self._node_streams:
            in_doubt = _for_nodes(request, question.nodes | question.earlier)
            # A launch that is off by a zone's offset shows that a shipper read the node's dates in the wrong zone.
            errors: dict[str, int] = {}
            for node, offset in _measure_launch_offsets(self._client, stream, in_doubt).items():
                for zone in OFFSETS:
                    if zone and abs(offset - zone) <= _MAX_LAUNCH_SECONDS:
                        errors[node] = zone
            # The nodes are read in groups, by how many seconds Loki's stamps are off for them.
            for error in sorted({0, *errors.values()}):
                own = _for_nodes(request, {node for node in request.workload.nodes if errors.get(node, 0) == error})
                shift = timedelta(seconds=error)
                shifted = replace(own, start=own.start + shift, end=own.end + shift)
                if error:
                    yield from self._read_shifted(own, shifted, stream, error * SECOND)
                read = partial(self._read_second_look, question, ahead=error * SECOND)
                for _, observations, notes in self._read_all(shifted, [stream], read):
                    yield from (replace(each, source=each.source + SECOND_LOOK_SUFFIX) for each in observations)
                    yield from notes

    def _read_shifted(
        self, request: Request, shifted: Request, stream: LokiStream, ahead: int
    ) -> Iterator[Observation | Coverage]:
        """Reads the job's window where Loki's stamps are in a wrong zone. What the first look read there is emptied."""
        [(_, wrong, _)] = self._read_all(request, [stream], self._read)
        [(_, right, notes)] = self._read_all(shifted, [stream], partial(self._read, ahead=ahead))
        emptied = {each.source: replace(each, stream=io.BytesIO()) for each in wrong}
        yield from (emptied | {each.source: each for each in right}).values()
        yield from notes

    def launch_offsets(self, request: Request) -> Iterator[tuple[str, float]]:
        for stream in self._node_streams:
            for node, seconds in _measure_launch_offsets(self._client, stream, request).items():
                yield f"loki/{stream.name}/{node}", seconds

    def check(self, recent: Sequence[Attempt]) -> Iterable[Check]:
        return check_streams(self._settings, self._client, recent, self._domains)

    def filter_stored(
        self, stored: Sequence[StoredEvidence], fresh: EvidenceSet, attempt: Attempt
    ) -> list[StoredEvidence]:
        return drop_excluded(self._settings, stored, fresh, attempt)

    def clock_offsets(self, request: Request) -> Iterator[tuple[str, float]]:
        """Yields by how many seconds each node's dates are ahead of Loki's stamps, and those stamps ahead of now."""
        if not self._ruleset:
            return
        prefixes = self._ruleset.prefixes(parse_zone(request.timezone), request.start.timestamp())
        read_latest = partial(self._client.query, request, direction="backward", limit=_SAMPLE_LINES)
        for stream in self._node_streams:
            job, now = JobQueries(stream, request.attempt), time.time_ns()
            period = now - _HOURS_BACK * HOUR, now + _HOURS_AHEAD * HOUR
            pages = (read_latest(query, *period) for query in job)
            differences: defaultdict[str, list[float]] = defaultdict(list)
            latest: dict[str, int] = {}
            for entry in chain.from_iterable(page.entries for page in pages):
                if node := job.node_of(entry):
                    name, text = f"loki/{stream.name}/{node}", unwrap(entry.line, stream.message_keys).text
                    latest[name] = max(latest.get(name, 0), entry.time)
                    if stated := prefixes.time_of(text.encode(errors="replace")):
                        differences[name].append(stated - entry.time / SECOND)
            yield from ((name, median(each)) for name, each in differences.items())
            yield from ((name, (last - now) / SECOND) for name, last in latest.items() if last > now)

    def _read_all(
        self, request: Request, streams: Sequence[LokiStream], read: Callable[..., _StreamResult]
    ) -> Iterator[tuple[LokiStream, list[Observation], list[Coverage]]]:
        # Streams are read in parallel, so that a slow one does not use up the time of those after it.
        with ThreadPoolExecutor(_MAX_PARALLEL_STREAMS, "loki") as pool:
            # A tenth of the time is left for telling the clusters apart.
            shortened = replace(request, deadline=request.deadline - max(0, request.deadline - time.monotonic()) / 10)
            results = list(pool.map(partial(read, shortened, Spool()), streams))
        seen = {origin for each in results for origin in each.origins}
        excluded = find_excluded_origins(seen, self._client, self._settings.streams, request, self._domains)
        for stream, (logs, _, notes) in zip(streams, results, strict=True):
            own_exclusions = (excluded[origin] for origin in logs.origins if origin in excluded)
            notes += exclusion_coverage(own_exclusions, f"loki/{stream.name}")
            yield stream, list(logs.finish(excluded)), notes

    def _read(self, request: Request, spool: Spool, stream: LokiStream, ahead: int = 0) -> _StreamResult:
        window, job = _window(request, stream), JobQueries(stream, request.attempt)
        reader = PagedReader(self._client, request, window, FIRST_SLICE + window.end - nanoseconds(request.end))
        logs, origins = LogBuilder(stream, job, request.timezone, spool, ahead), EntryOrigins(stream, job, request)
        entries = filter(job.owns, reader.newest_first(job))
        for entry in islice(entries, self._settings.max_lines):
            logs.prepend(entry, origins.of(entry))
        first_dropped, notes = next(entries, None), _warning_notes(reader)
        if reader.failure:
            progress = f"{stream.name} is complete only from {rfc3339(reader.complete_from)}"
            extent = f" ({progress})" if logs.origins and reader.complete_from < window.end else ""
            notes.append(_note(status="error", error=f"{reader.failure}{extent}"))
        if first_dropped:
            kept = f"kept the last {plural(self._settings.max_lines, 'line')}, back to {rfc3339(first_dropped.time)}"
            notes.append(_note(status="partial", error=f"{stream.name}: {kept}; raise `max_lines` to read more"))
        if reader.overfull:
            times = listed([rfc3339(time) for time in sorted(set(reader.overfull))])
            problem = f"more lines share a timestamp than Loki gives at once, so some may be missing at {times}"
            notes.append(_note(status="partial", error=f"{stream.name}: {problem}; raise max_entries_limit_per_query"))
        return _StreamResult(logs, origins.seen, notes)

    def _read_ending(self, request: Request, spool: Spool, stream: LokiStream) -> _StreamResult:
        job, reader = JobQueries(stream, request.attempt), PagedReader(self._client, request, _window(request, stream))
        logs, origins = LogBuilder(stream, job, request.timezone, spool, 0), EntryOrigins(stream, job, request)
        entries = filter(job.owns, reader.samples(job, ENDING_LINES, "backward"))
        for entry in sorted(entries, key=attrgetter("time"), reverse=True)[:ENDING_LINES]:
            logs.prepend(entry, origins.of(entry))
        notes = [_note(status="error", error=str(reader.failure))] if reader.failure else []
        return _StreamResult(logs, origins.seen, notes)

    def _read_second_look(
        self, question: Question, request: Request, spool: Spool, stream: LokiStream, ahead: int = 0
    ) -> _StreamResult:
        window, job = _window(request, stream), JobQueries(stream, request.attempt)
        logs, origins = LogBuilder(stream, job, request.timezone, spool, ahead), EntryOrigins(stream, job, request)
        # The search gets half of the time that is left.
        bounded = replace(request, deadline=time.monotonic() + request.seconds_left() / 2)
        found = [_later_lines(self._client, bounded, stream, window.end, question.quiet)]
        if question.earlier and self._ruleset:
            # The stream's own filter may have dropped a boot from just before the job.
            before = nanoseconds(request.start) if stream.line_regex else window.start
            of_earlier_nodes = _for_nodes(bounded, question.earlier)
            found.append(_earlier_lines(self._client, of_earlier_nodes, stream, before, self._ruleset))
        notes = []
        for entries, reader in found:
            for entry in entries:
                logs.prepend(entry, origins.of(entry))
            notes += _warning_notes(reader)
            if reader.failure and time.monotonic() < bounded.deadline:
                notes.append(_note(status="error", error=str(reader.failure)))
            elif reader.failure:
                why = f"searched for earlier faults only back to {rfc3339(reader.complete_from)} (`timeout`)"
                notes.append(_note(status="empty", source=f"loki/{stream.name}", error=why))
        return _StreamResult(logs, origins.seen, notes)

    def _explain_empty(self, stream: LokiStream, request: Request) -> str:
        if not any(JobQueries(stream, request.attempt)):
            return f"not asked: the job's {'nodes are' if stream.kind == 'node' else 'id is'} not known"
        tenant = f" for tenant {self._settings.tenant}" if self._settings.tenant else ""
        return f"no lines{tenant} in the job's window; a wrong tenant or label looks the same: run `attribution check`"


def _for_nodes(request: Request, nodes: Collection[str]) -> Request:
    kept = [node for node in request.workload.nodes if node in nodes]
    return replace(request, attempt=with_nodes(request.attempt, kept))


def _window(request: Request, stream: LokiStream) -> TimeSpan:
    # The request includes its end, and Loki's ranges do not.
    start, end = nanoseconds(request.start), nanoseconds(request.end) + 1
    return TimeSpan(start - _CLOCK_SKEW, end + _CLOCK_SKEW) if stream.kind == "node" else TimeSpan(start, end)


def _warning_notes(reader: PagedReader) -> list[Coverage]:
    return [_note(status="partial", error=f"{PARTIAL_ANSWER}: {each}") for each in sorted(reader.warnings)[:3]]


def _earlier_lines(
    client: LokiClient, request: Request, stream: LokiStream, before: int, ruleset: Ruleset
) -> tuple[list[LokiEntry], PagedReader]:
    """The lines that begin or end a lasting fault, newest first, back to each node's last boot."""
    job = JobQueries(stream, request.attempt)
    boots = [signature for signature in ruleset.signatures if "boot" in signature.tags]
    # Each regex's ignore-case flag is limited to that regex.
    triggers = search_patterns.condition_triggers(ruleset)
    flagged = (f"(?i:{each.removeprefix(_FLAG)})" if each.startswith(_FLAG) else each for each in triggers)
    # The stream's own filter is replaced, since it could pass a fault and drop the boot after it.
    queries = job.queries(line_regex=logql.check_line_regex("|".join(flagged)))
    span = TimeSpan(before - search_patterns.LOOK_BACK_SECONDS * SECOND, before)
    reader = PagedReader(client, request, span, first_slice=3 * HOUR)
    found, without_boot = [], set(request.workload.nodes)
    for entry in islice(reader.newest_first(queries), _MAX_EARLIER_LINES):
        if (node := job.node_of(entry)) in without_boot:
            found.append(entry)
            if match_line(boots, entry.line.encode(errors="replace")):
                without_boot.remove(node)
        if not without_boot:
            break
    # After a partial answer no lines are used, since it may lack the boot that ended a fault.
    return [entry for entry in found if entry.time >= reader.complete_from and not reader.warnings], reader


def _later_lines(
    client: LokiClient, request: Request, stream: LokiStream, after: int, quiet: Collection[str]
) -> tuple[list[LokiEntry], PagedReader]:
    """One line of each quiet node from after the window, newest first. It shows that the node's log is not late."""
    span = TimeSpan(after, max(after, min(time.time_ns(), after + MAX_ZONE_DIFFERENCE * SECOND)))
    reader = PagedReader(client, request, span)
    found: dict[str, LokiEntry] = {}
    # A verbose node may fill an answer, so the query is repeated for the nodes that are left.
    while nodes := tuple(node for node in request.workload.nodes if node in quiet and node not in found):
        job = JobQueries(stream, with_nodes(request.attempt, nodes))
        more = {node: entry for entry in reader.samples(job, _MAX_LATER_LINES) if (node := job.node_of(entry))}
        if not more:
            break
        found |= more
    return sorted(found.values(), key=attrgetter("time"), reverse=True), reader


def _measure_launch_offsets(client: LokiClient, stream: LokiStream, request: Request) -> dict[str, float]:
    """For each node that seems to have launched the job while it was not running: how long after its start."""
    pattern = search_patterns.launch_pattern(request.attempt)
    if not pattern:
        return {}
    job, start, end = JobQueries(stream, request.attempt), nanoseconds(request.start), nanoseconds(request.end)
    span = TimeSpan(start - _HOURS_AHEAD * HOUR, start + _HOURS_AHEAD * HOUR)
    reader = PagedReader(client, request, span)
    launches: defaultdict[str, list[int]] = defaultdict(list)
    for entry in islice(reader.newest_first(job.queries(line_regex=pattern)), _MAX_LAUNCH_LINES):
        if node := job.node_of(entry):
            launches[node].append(entry.time)
    if reader.failure:
        raise reader.failure
    outside = {node: min(own) for node, own in launches.items() if not any(start <= each <= end for each in own)}
    return {node: (first - start) / SECOND for node, first in outside.items()}
