"""Collects one attempt's logs from every configured stream, and says what it could not read."""

import io
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import NamedTuple, Self

from gpu_attribution.blueprint.collectors import clusters
from gpu_attribution.blueprint.collectors.loki.checks import check_streams
from gpu_attribution.blueprint.collectors.loki.client import LokiClient
from gpu_attribution.blueprint.collectors.loki.clocks import launch_offsets, offsets_in, zone_errors
from gpu_attribution.blueprint.collectors.loki.log_builder import LogBuilder
from gpu_attribution.blueprint.collectors.loki.origins import EntryOrigins, sort_out
from gpu_attribution.blueprint.collectors.loki.paging import FIRST_SLICE, PagedReader, TimeSpan
from gpu_attribution.blueprint.collectors.loki.queries import JobQueries
from gpu_attribution.blueprint.collectors.loki.second_look import earlier_lines, later_lines
from gpu_attribution.blueprint.collectors.loki.stored_lines import drop_excluded
from gpu_attribution.blueprint.collectors.loki.times import SECOND, nanoseconds, rfc3339
from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import PARTIAL_ANSWER, Attempt, Question, Request
from gpu_attribution.blueprint.core.settings.loki import LokiSettings, LokiStream
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet
from gpu_attribution.blueprint.evidence.spool import Spool
from gpu_attribution.blueprint.evidence.stored_evidence import StoredEvidence
from gpu_attribution.engine import Coverage, Observation
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.text.clock import Clock, parse_zone
from gpu_attribution.engine.text.prefix import Prefixes
from gpu_attribution.engine.text.wording import listed, plural

_MOST_STREAMS_AT_ONCE = 8
# A shipper stamps a node's lines by that node's clock.
_CLOCK_SKEW = 30 * 60 * SECOND
_note = partial(Coverage, collector="loki")


class _Read(NamedTuple):
    logs: LogBuilder
    origins: set[clusters.SourceOrigin]
    notes: list[Coverage]


class LokiCollector:
    def __init__(
        self, settings: LokiSettings, ruleset: Ruleset | None = None, domains: clusters.Domains = None
    ) -> None:
        """Without a ruleset, it neither looks for faults from before a job nor measures clocks."""
        self._settings, self._ruleset, self._domains = settings, ruleset, domains
        self._client = LokiClient(settings)

    @classmethod
    def from_config(cls, config: Config, ruleset: Ruleset) -> Self:
        assert config.loki
        return cls(config.loki, ruleset, config.node_domains)

    def collect(self, request: Request) -> Iterator[Observation | Coverage]:
        has_missing_pods = any(pod.missing for pod in request.attempt.pods)
        streams = [stream for stream in self._settings.streams if has_missing_pods or not stream.pod_label]
        unheard, all_read = set(request.workload.nodes), True
        for stream, observations, notes in self._read_all(request, streams, self._read):
            if not observations and not notes:
                # Under a source of its own: in the collector's entry, it would count as evidence that was not read.
                notes = [_note(status="empty", source=f"loki/{stream.name}", error=self._why_empty(stream, request))]
            yield from observations
            yield from notes
            if stream.kind == "node":
                unheard -= {observation.node for observation in observations}
                all_read = all_read and all(note.status != "error" for note in notes)
        if unheard and any(stream.kind == "node" for stream in streams):
            missing = tuple(node for node in request.workload.nodes if node in unheard)
            some_heard = len(missing) < len(request.workload.nodes)
            yield _note(status="partial" if some_heard or not all_read else "empty", missing_nodes=missing)

    def look_further(self, request: Request, question: Question) -> Iterator[Observation | Coverage]:
        """For the nodes in doubt: lasting faults from before the job, and whether a quiet node has logged since."""
        for stream in (each for each in self._settings.streams if each.kind == "node"):
            in_doubt = _for_nodes(request, question.nodes | question.earlier)
            errors = zone_errors(self._client, stream, in_doubt)
            for error in sorted({0, *errors.values()}):
                own = _for_nodes(request, {node for node in request.workload.nodes if errors.get(node, 0) == error})
                by = timedelta(seconds=error)
                stamped = replace(own, start=own.start + by, end=own.end + by)
                if error:
                    yield from self._read_again(own, stamped, stream, error * SECOND)
                read = partial(self._read_further, question, ahead=error * SECOND)
                for _, observations, notes in self._read_all(stamped, [stream], read):
                    yield from (replace(each, source=f"{each.source}+further") for each in observations)
                    yield from notes

    def _read_again(
        self, request: Request, stamped: Request, stream: LokiStream, ahead: int
    ) -> Iterator[Observation | Coverage]:
        """The logs of the job's time by Loki's stamps. They replace those of the first look, which are of another."""
        [(_, wrong, _)] = self._read_all(request, [stream], self._read)
        [(_, right, notes)] = self._read_all(stamped, [stream], partial(self._read, ahead=ahead))
        emptied = {each.source: replace(each, stream=io.BytesIO()) for each in wrong}
        yield from (emptied | {each.source: each for each in right}).values()
        yield from notes

    def launch_offsets(self, request: Request) -> Iterator[tuple[str, float]]:
        for stream in (each for each in self._settings.streams if each.kind == "node"):
            for node, seconds in launch_offsets(self._client, stream, request).items():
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
            for stream in (each for each in self._settings.streams if each.kind == "node"):
                yield from offsets_in(self._client, stream, request, prefixes)

    def _read_all(
        self, request: Request, streams: Sequence[LokiStream], read: Callable[[Request, Spool, LokiStream], _Read]
    ) -> Iterator[tuple[LokiStream, list[Observation], list[Coverage]]]:
        # Side by side, so that a slow stream does not use up the time of those after it.
        with ThreadPoolExecutor(_MOST_STREAMS_AT_ONCE, "loki") as pool:
            # A tenth of the time is left for telling the clusters apart.
            sooner = replace(request, deadline=request.deadline - max(0, request.deadline - time.monotonic()) / 10)
            results = list(pool.map(partial(read, sooner, Spool()), streams))
        seen = {origin for each in results for origin in each.origins}
        refused = sort_out(seen, self._client, self._settings.streams, request, self._domains)
        for stream, (logs, _, notes) in zip(streams, results, strict=True):
            own_refusals = (refused[origin] for origin in logs.origins if origin in refused)
            yield (
                stream,
                list(logs.finish(refused)),
                [*notes, *clusters.exclusion_coverage(own_refusals, f"loki/{stream.name}")],
            )

    def _read(self, request: Request, spool: Spool, stream: LokiStream, ahead: int = 0) -> _Read:
        window = _window(request, stream)
        job = JobQueries(stream, request.attempt)
        reading = PagedReader(self._client, request, window, FIRST_SLICE + window.end - nanoseconds(request.end))
        logs, origins = LogBuilder(stream, job, request.timezone, spool, ahead), EntryOrigins(stream, job, request)
        entries = filter(job.owns, reading.newest_first(job))
        for entry in islice(entries, self._settings.max_lines):
            logs.prepend(entry, origins.of(entry))
        left_out, notes = next(entries, None), _warnings_of(reading)

        if reading.failure:
            got_to = f"{stream.name} is complete only from {rfc3339(reading.complete_from)}"
            extent = f" ({got_to})" if logs.origins and reading.complete_from < window.end else ""
            notes.append(_note(status="error", error=f"{reading.failure}{extent}"))
        if left_out:
            kept = f"kept the last {plural(self._settings.max_lines, 'line')}, back to {rfc3339(left_out.time)}"
            notes.append(_note(status="partial", error=f"{stream.name}: {kept}; raise `max_lines` to read more"))
        if reading.overfull:
            times = listed([rfc3339(time) for time in sorted(set(reading.overfull))])
            problem = f"more lines share a timestamp than Loki gives at once, so some may be missing at {times}"
            notes.append(_note(status="partial", error=f"{stream.name}: {problem}; raise max_entries_limit_per_query"))
        return _Read(logs, origins.seen, notes)

    def _read_further(
        self, question: Question, request: Request, spool: Spool, stream: LokiStream, ahead: int = 0
    ) -> _Read:
        window, job = _window(request, stream), JobQueries(stream, request.attempt)
        logs, origins = LogBuilder(stream, job, request.timezone, spool, ahead), EntryOrigins(stream, job, request)
        # The search is bounded by time as well.
        bounded = replace(request, deadline=time.monotonic() + request.seconds_left() / 2)
        found = [later_lines(self._client, bounded, stream, window.end, question.quiet)]
        if question.earlier and self._ruleset:
            # The stream's own filter may have dropped a boot from just before the job.
            before = nanoseconds(request.start) if stream.line_regex else window.start
            found.append(
                earlier_lines(self._client, _for_nodes(bounded, question.earlier), stream, before, self._ruleset)
            )
        notes = []
        for entries, reading in found:
            for entry in entries:
                logs.prepend(entry, origins.of(entry))
            notes += _warnings_of(reading)
            if reading.failure and time.monotonic() < bounded.deadline:
                notes.append(_note(status="error", error=str(reading.failure)))
            elif reading.failure:
                why = f"searched for earlier faults only back to {rfc3339(reading.complete_from)} (`timeout`)"
                notes.append(_note(status="empty", source=f"loki/{stream.name}", error=why))
        return _Read(logs, origins.seen, notes)

    def _why_empty(self, stream: LokiStream, request: Request) -> str:
        if not any(JobQueries(stream, request.attempt)):
            return f"not asked: the job's {'nodes are' if stream.kind == 'node' else 'id is'} not known"
        tenant = f" for tenant {self._settings.tenant}" if self._settings.tenant else ""
        return f"no lines{tenant} in the job's window; a wrong tenant or label looks the same: run `attribution check`"


def _for_nodes(request: Request, nodes: Collection[str]) -> Request:
    workload = replace(request.workload, nodes=tuple(node for node in request.workload.nodes if node in nodes))
    return replace(request, attempt=replace(request.attempt, workload=workload))


def _window(request: Request, stream: LokiStream) -> TimeSpan:
    # The request's end belongs to the window, and Loki's does not.
    start, end = nanoseconds(request.start), nanoseconds(request.end) + 1
    return TimeSpan(start - _CLOCK_SKEW, end + _CLOCK_SKEW) if stream.kind == "node" else TimeSpan(start, end)


def _warnings_of(reading: PagedReader) -> list[Coverage]:
    return [_note(status="partial", error=f"{PARTIAL_ANSWER}: {each}") for each in sorted(reading.warnings)[:3]]
