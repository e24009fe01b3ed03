"""Collects one attempt's logs from every configured stream, and says what it could not read."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

from gpu_attribution.blueprint.backend import Check
from gpu_attribution.blueprint.collectors.loki.checks import check_streams
from gpu_attribution.blueprint.collectors.loki.client import LokiClient
from gpu_attribution.blueprint.collectors.loki.logs import Logs
from gpu_attribution.blueprint.collectors.loki.paging import Reading, Span
from gpu_attribution.blueprint.collectors.loki.queries import JobQueries
from gpu_attribution.blueprint.collectors.loki.settings import LokiSettings, Stream
from gpu_attribution.blueprint.collectors.loki.times import nanoseconds, rfc3339
from gpu_attribution.blueprint.collectors.spool import Spool
from gpu_attribution.blueprint.connectors import Attempt, Request
from gpu_attribution.engine import Coverage, Observation
from gpu_attribution.engine.wording import listed, plural

_MOST_STREAMS_AT_ONCE = 8
_note = partial(Coverage, collector="loki")


class LokiCollector:
    def __init__(self, settings: LokiSettings) -> None:
        self._settings = settings
        self._client = LokiClient(settings)

    def collect(self, request: Request) -> Iterator[Observation | Coverage]:
        has_missing_pods = any(pod.missing for pod in request.attempt.pods)
        streams = [stream for stream in self._settings.streams if has_missing_pods or not stream.pod_label]
        # Side by side, so that a slow stream does not use up the time of those after it.
        with ThreadPoolExecutor(_MOST_STREAMS_AT_ONCE, "loki") as pool:
            results = list(pool.map(partial(self._read, request, Spool()), streams))
        unheard, all_read = set(request.workload.nodes), True
        for stream, (observations, notes) in zip(streams, results, strict=True):
            yield from observations
            yield from notes
            if stream.kind == "node":
                unheard -= {observation.node for observation in observations}
                all_read = all_read and all(note.status != "error" for note in notes)
        if unheard and any(stream.kind == "node" for stream in streams):
            missing = tuple(node for node in request.workload.nodes if node in unheard)
            some_heard = len(missing) < len(request.workload.nodes)
            yield _note(status="partial" if some_heard or not all_read else "empty", missing_nodes=missing)

    def check(self, recent: Sequence[Attempt]) -> Iterable[Check]:
        return check_streams(self._settings, self._client, recent)

    def _read(self, request: Request, spool: Spool, stream: Stream) -> tuple[list[Observation], list[Coverage]]:
        # The request's end belongs to the window, and Loki's does not.
        window = Span(nanoseconds(request.start), nanoseconds(request.end) + 1)
        job = JobQueries(stream, request.attempt)
        reading = Reading(self._client, request, window)
        logs = Logs(stream, job, request.timezone, spool)
        entries = filter(job.owns, reading.newest_first(job))
        for entry in islice(entries, self._settings.max_lines):
            logs.prepend(entry)
        left_out = next(entries, None)
        observations, notes = list(logs.finish()), []

        if reading.failure:
            got_to = f"{stream.name} is complete only from {rfc3339(reading.complete_from)}"
            extent = f" ({got_to})" if observations and reading.complete_from < window.end else ""
            notes.append(_note(status="error", error=f"{reading.failure}{extent}"))
        if left_out:
            kept = f"kept the last {plural(self._settings.max_lines, 'line')}, back to {rfc3339(left_out.time)}"
            notes.append(_note(status="partial", error=f"{stream.name}: {kept}; raise `max_lines` to read more"))
        if reading.overfull:
            times = listed([rfc3339(time) for time in sorted(set(reading.overfull))])
            problem = f"more lines share a timestamp than Loki gives at once, so some may be missing at {times}"
            notes.append(_note(status="partial", error=f"{stream.name}: {problem}; raise max_entries_limit_per_query"))
        if not observations and not notes:
            # Under a source of its own: in the collector's entry, it would count as evidence that could not be read.
            notes.append(_note(status="empty", source=f"loki/{stream.name}", error=self._why_empty(stream, job)))
        return observations, notes

    def _why_empty(self, stream: Stream, job: JobQueries) -> str:
        if not any(job):
            return f"not asked: the job's {'nodes are' if stream.kind == 'node' else 'id is'} not known"
        tenant = f" for tenant {self._settings.tenant}" if self._settings.tenant else ""
        return f"no lines{tenant} in the job's window; a wrong tenant or label looks the same: run `attribution check`"
