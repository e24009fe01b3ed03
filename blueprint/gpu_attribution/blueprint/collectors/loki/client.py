"""Queries Loki's HTTP API, pages through what a query matches, and explains failures."""

import heapq
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, Literal, NamedTuple

import httpx

from gpu_attribution.blueprint.collectors import http
from gpu_attribution.blueprint.collectors.loki.times import HOUR
from gpu_attribution.blueprint.core.connectors import BackendError, Request
from gpu_attribution.engine.text.wording import printable, shorten

QUERY_PATH = "/loki/api/v1/query_range"
DEFAULT_LIMIT = 5000
_SERVER_LIMIT_MESSAGE = re.compile(r"max entries limit per query exceeded.*?\(\d+ > (\d+)\)")
# Loki's components pass an answer to each other in one message, which may hold only a few megabytes.
_TOO_LARGE_MESSAGE = "message larger than max"
_FIXES = {
    401: "check `token`, `token_file`, or `username` and `password`",
    403: "check that these credentials are allowed this for this `tenant`",
    404: "`url` should be Loki's base address, without /loki/api/v1",
    413: "raise the limit on request bodies of the proxy in front of Loki",
    429: "Loki is limiting this tenant; raise its limits, or `retries`",
}
FIRST_SLICE = HOUR // 4
_SLICE_GROWTH = 8
_MAX_SLICE = 168 * HOUR
_RANGE_TOO_LONG = "query time range exceeds the limit"

Direction = Literal["forward", "backward"]


class LokiEntry(NamedTuple):
    # Nanoseconds since the epoch.
    time: int
    line: str
    labels: Mapping[str, str]
    metadata: Mapping[str, str]

    def get(self, label: str | None) -> str | None:
        return self.labels.get(label) or self.metadata.get(label) if label else None


class LokiPage(NamedTuple):
    # Oldest first.
    entries: list[LokiEntry]
    # Whether the page reached its limit. That is the only sign that there are more entries.
    full: bool
    # Why the page may lack entries that Loki holds.
    warnings: tuple[str, ...] = ()


class LokiError(BackendError):
    """Loki answered with an error status."""

    def __init__(self, status: int, text: str) -> None:
        message = f"Loki answered {status}"
        if text.strip() and not text.lstrip().startswith("<"):  # a proxy's HTML page is not worth quoting
            message += f" ({shorten(printable(' '.join(text.split())), 300)})"
        fix = "set `tenant`" if "no org id" in text else http.fix_for_status(status, _FIXES)
        if fix:
            message += f": {fix}"
        super().__init__(message, transient=http.is_transient_status(status) and _TOO_LARGE_MESSAGE not in text)
        self.status, self.text = status, text


class LokiClient(http.HttpClient):
    server_name = "Loki"
    # The server's limit on entries per query, which is lowered when an error states it.
    _server_limit = DEFAULT_LIMIT

    def query(
        self,
        request: Request,
        query: str,
        start: int,
        end: int,
        *,
        direction: Direction = "forward",
        limit: int = DEFAULT_LIMIT,
    ) -> LokiPage:
        """One page from `start` up to, but not including, `end`. The limit is lowered until Loki accepts it."""
        limit = min(limit, self._server_limit)
        while True:
            form = {"query": query, "start": start, "end": end, "limit": limit, "direction": direction}
            try:
                entries, warnings = _parse_answer(self.post(request, QUERY_PATH, data=form))
            except LokiError as error:
                if (stated := _SERVER_LIMIT_MESSAGE.search(error.text)) and 0 < int(stated[1]) < limit:
                    limit = self._server_limit = int(stated[1])
                elif _TOO_LARGE_MESSAGE in error.text and limit > 1:
                    limit = max(1, limit // 4)
                else:
                    raise
            else:
                return LokiPage(entries, len(entries) >= limit, warnings)

    def post(self, request: Request, path: str, **body: Any) -> httpx.Response:
        return request.retry(partial(self._post_once, request, path, body))

    def _post_once(self, request: Request, path: str, body: Mapping[str, Any]) -> httpx.Response:
        # Without this flag, structured metadata splits a stream, and the order of its simultaneous lines is lost.
        headers = {"X-Loki-Response-Encoding-Flags": "categorize-labels"}
        answer = self._post(path, request.seconds_left, headers, **body)
        if not answer.is_success:
            raise LokiError(answer.status_code, answer.text)
        return answer

    def _timeout_error(self) -> BackendError:
        return BackendError(f"timed out waiting for {self._settings.url}: raise `timeout`, or narrow the selectors")


def _parse_answer(answer: httpx.Response) -> tuple[list[LokiEntry], tuple[str, ...]]:
    try:
        document = json.loads(answer.content.decode(errors="replace"))
        streams = document["data"]["result"] or []
        entries = []
        for stream in sorted(streams, key=lambda stream: sorted(stream["stream"].items())):
            for stamp, line, *extra in stream["values"]:
                metadata = extra[0].get("structuredMetadata") if extra else None
                entries.append(LokiEntry(int(stamp), line, stream["stream"], metadata or {}))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BackendError("the answer is not Loki's: check that `url` is not a login page or Grafana") from error
    return sorted(entries, key=attrgetter("time")), http.partial_answer_warnings(answer.status_code, document)


class TimeSpan(NamedTuple):
    start: int
    # The end is exclusive.
    end: int

    def halves(self) -> list["TimeSpan"]:
        middle = (self.start + self.end) // 2
        return [TimeSpan(self.start, middle), TimeSpan(middle, self.end)] if middle > self.start else [self]


class PagedReader:
    """Reads a window newest first, so that a read that stops early still has the window's end.

    A failure ends the read and is kept in `failure`, so that what was fetched is still used.
    """

    def __init__(self, client: LokiClient, request: Request, window: TimeSpan, first_slice: int | None = None) -> None:
        """The window is read in slices that grow from `first_slice`; by default, in one slice."""
        self._first_slice = first_slice or window.end - window.start
        self._client, self._request, self._window = client, request, window
        self._max_slice = _MAX_SLICE
        self.failure: BackendError | None = None
        # After a failure, nothing is missing from this time on.
        self.complete_from = window.start
        # Timestamps that hold more entries than Loki will give.
        self.overfull: list[int] = []
        self.warnings: set[str] = set()

    def newest_first(self, queries: Iterable[str]) -> Iterator[LokiEntry]:
        merged = heapq.merge(*map(self._read, queries), key=itemgetter(0), reverse=True)
        return (entry for _, entry in merged if entry)

    def samples(self, queries: Iterable[str], limit: int, direction: Direction = "forward") -> Iterator[LokiEntry]:
        """One small page of each query, from the start or the end of the latest period in which it has any entry."""
        for query in queries:
            stack = [self._window] if self._window.start < self._window.end else []
            while stack and self.failure is None:
                span = stack.pop()
                try:
                    page = self._page(query, span, limit, direction)
                except BackendError as error:
                    self.failure, self.complete_from = error, span.end
                    return
                if page is None:
                    stack += span.halves()
                elif page.entries:
                    yield from page.entries
                    break

    def _page(
        self, query: str, span: TimeSpan, limit: int = DEFAULT_LIMIT, direction: Direction = "forward"
    ) -> LokiPage | None:
        """Fetches one page; None if the span is longer than Loki allows."""
        if span.end - span.start > self._max_slice:
            return None
        try:
            page = self._client.query(self._request, query, *span, limit=limit, direction=direction)
        except LokiError as error:
            if _RANGE_TOO_LONG not in error.text or span.end - span.start < HOUR // 60:
                raise
            self._max_slice = (span.end - span.start + 1) // 2
            return None
        self.warnings.update(page.warnings)
        return page

    def _read(self, query: str) -> Iterator[tuple[int, LokiEntry | None]]:
        for time_slice in self._slices():
            stack: list[TimeSpan | list[LokiEntry]] = [time_slice]
            while stack:
                part = stack.pop()
                if isinstance(part, list):
                    yield from ((entry.time, entry) for entry in reversed(part))
                    continue
                # This placeholder delays the call until the merge has read every other query back to this time.
                yield part.end, None
                if self.failure is None:
                    try:
                        stack += self._fetch(query, part)
                    except BackendError as error:
                        self.failure, self.complete_from = error, part.end

    def _slices(self) -> Iterator[TimeSpan]:
        end, length = self._window.end, self._first_slice
        while end > self._window.start and self.failure is None:
            start = max(self._window.start, end - min(length, self._max_slice))
            yield TimeSpan(start, end)
            end, length = start, length * _SLICE_GROWTH

    def _fetch(self, query: str, span: TimeSpan) -> Iterable[TimeSpan | list[LokiEntry]]:
        """Returns a span's first page and the spans that remain, oldest first."""
        if (page := self._page(query, span)) is None:
            return span.halves()
        entries, full, _ = page
        if not full:
            return [entries]
        first, last = entries[0].time, entries[-1].time
        if not span.start <= first <= last < span.end:
            raise BackendError("Loki answered with entries outside the period that was asked for")
        if first == last:
            entries, rest = self._fetch_one_timestamp(query, entries), TimeSpan(last + 1, span.end)
        else:
            # The page may end among the entries of one timestamp, so the next page reads all of those.
            entries, rest = [entry for entry in entries if entry.time < last], TimeSpan(last, span.end)
        if rest.start == rest.end:
            return [entries]
        # If several more pages are likely, the rest is halved, so that the newer half is read first.
        is_long = rest.end - rest.start > 2 * (last - first)
        return [entries, *rest.halves()] if is_long else [entries, rest]

    def _fetch_one_timestamp(self, query: str, first: list[LokiEntry]) -> list[LokiEntry]:
        """Loki cannot page within one timestamp, but a query in the other direction gives a second page."""
        time = first[0].time
        last, full, warnings = self._client.query(self._request, query, time, time + 1, direction="backward")
        self.warnings.update(warnings)
        known = set(map(_identity, first))
        more = [entry for entry in reversed(last) if _identity(entry) not in known]
        # Loki promises no order among ties, so even two pages that overlap may have left some out.
        if full:
            self.overfull.append(time)
        return first + more


def _identity(entry: LokiEntry) -> object:
    return entry.line, frozenset(entry.labels.items()), frozenset(entry.metadata.items())
