"""The collector `loki`: reads an attempt's logs from every configured stream, and reports what it could not read."""

import io
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import NamedTuple

from gpu_attribution.blueprint.collectors.clusters import Domains, SourceOrigin, exclusion_coverage
from gpu_attribution.blueprint.collectors.loki import node_search
from gpu_attribution.blueprint.collectors.loki.checks import check_streams
from gpu_attribution.blueprint.collectors.loki.client import FIRST_SLICE, LokiClient, PagedReader, TimeSpan
from gpu_attribution.blueprint.collectors.loki.log_builder import SECOND_LOOK_SUFFIX, LogBuilder
from gpu_attribution.blueprint.collectors.loki.origins import EntryOrigins, drop_excluded, find_excluded_origins
from gpu_attribution.blueprint.collectors.loki.queries import JobQueries
from gpu_attribution.blueprint.collectors.loki.times import SECOND, nanoseconds, rfc3339
from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.connectors import PARTIAL_ANSWER, Attempt, Question, Request, with_nodes
from gpu_attribution.blueprint.core.settings.loki import LokiSettings, LokiStream
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet
from gpu_attribution.blueprint.evidence.spool import Spool
from gpu_attribution.blueprint.evidence.stored_evidence import StoredEvidence
from gpu_attribution.engine import Coverage, Observation
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.text.clock import Clock, parse_zone
from gpu_attribution.engine.text.prefix import Prefixes
from gpu_attribution.engine.text.wording import listed, plural

_MAX_PARALLEL_STREAMS = 8
# A node's window is widened by this much, because a shipper stamps its lines by the node's own clock.
_CLOCK_SKEW = 30 * 60 * SECOND
_note = partial(Coverage, collector="loki")


class _StreamResult(NamedTuple):
    logs: LogBuilder
    origins: set[SourceOrigin]
    notes: list[Coverage]


class LokiCollector:
    def __init__(self, settings: LokiSettings, ruleset: Ruleset | None = None, domains: Domains = None) -> None:
        """Without a ruleset, it neither looks for faults from before a job nor measures clocks."""
        self._settings, self._ruleset, self._domains = settings, ruleset, domains
        self._client = LokiClient(settings)
        self._node_streams = [stream for stream in settings.streams if stream.kind == "node"]

    def collect(self, request: Request) -> Iterator[Observation | Coverage]:
        has_missing_pods = any(pod.missing for pod in request.attempt.pods)
        streams = [stream for stream in self._settings.streams if has_missing_pods or not stream.pod_label]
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
            errors = node_search.find_zone_errors(self._client, stream, in_doubt)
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
            for node, seconds in node_search.measure_launch_offsets(self._client, stream, request).items():
                yield f"loki/{stream.name}/{node}", seconds

    def check(self, recent: Sequence[Attempt]) -> Iterable[Check]:
        return check_streams(self._settings, self._client, recent, self._domains)

    def filter_stored(
        self, stored: Sequence[StoredEvidence], fresh: EvidenceSet, attempt: Attempt
    ) -> list[StoredEvidence]:
        return drop_excluded(self._settings, stored, fresh, attempt)

    def clock_offsets(self, request: Request) -> Iterator[tuple[str, float]]:
        if self._ruleset:
            prefixes = Prefixes(self._ruleset, Clock(parse_zone(request.timezone), request.start.timestamp()))
            for stream in self._node_streams:
                yield from node_search.measure_clock_offsets(self._client, stream, request, prefixes)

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
        window = _window(request, stream)
        job = JobQueries(stream, request.attempt)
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

    def _read_second_look(
        self, question: Question, request: Request, spool: Spool, stream: LokiStream, ahead: int = 0
    ) -> _StreamResult:
        window, job = _window(request, stream), JobQueries(stream, request.attempt)
        logs, origins = LogBuilder(stream, job, request.timezone, spool, ahead), EntryOrigins(stream, job, request)
        # The search gets half of the time that is left.
        bounded = replace(request, deadline=time.monotonic() + request.seconds_left() / 2)
        found = [node_search.later_lines(self._client, bounded, stream, window.end, question.quiet)]
        if question.earlier and self._ruleset:
            # The stream's own filter may have dropped a boot from just before the job.
            before = nanoseconds(request.start) if stream.line_regex else window.start
            of_earlier_nodes = _for_nodes(bounded, question.earlier)
            found.append(node_search.earlier_lines(self._client, of_earlier_nodes, stream, before, self._ruleset))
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
