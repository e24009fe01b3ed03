"""Pages through what queries match, newest first, so that a read that stops early still has the window's end."""

import heapq
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from gpu_attribution.blueprint.collectors.loki.client import DEFAULT_LIMIT, LokiClient, LokiEntry, LokiError, LokiPage
from gpu_attribution.blueprint.collectors.loki.times import HOUR
from gpu_attribution.blueprint.core.connectors import BackendError, Request

FIRST_SLICE = HOUR // 4
_SLICE_GROWTH = 8
_MAX_SLICE = 168 * HOUR
_RANGE_TOO_LONG = "query time range exceeds the limit"


class TimeSpan(NamedTuple):
    start: int
    # The end is exclusive.
    end: int

    def halves(self) -> list["TimeSpan"]:
        middle = (self.start + self.end) // 2
        return [TimeSpan(self.start, middle), TimeSpan(middle, self.end)] if middle > self.start else [self]


class PagedReader:
    """One pass over a window. A failure ends it and is kept in `failure`, so that what was fetched is still used."""

    def __init__(self, client: LokiClient, request: Request, window: TimeSpan, first_slice: int = FIRST_SLICE) -> None:
        self._first_slice = first_slice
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

    def samples(self, queries: Iterable[str], limit: int) -> Iterator[LokiEntry]:
        """One small page of each query, from the latest period in which it has any entry."""
        for query in queries:
            stack = [self._window] if self._window.start < self._window.end else []
            while stack and self.failure is None:
                span = stack.pop()
                try:
                    page = self._page(query, span, limit)
                except BackendError as error:
                    self.failure, self.complete_from = error, span.end
                    return
                if page is None:
                    stack += span.halves()
                elif page.entries:
                    yield from page.entries
                    break

    def _page(self, query: str, span: TimeSpan, limit: int = DEFAULT_LIMIT) -> LokiPage | None:
        """Fetches one page; None if the span is longer than Loki allows."""
        if span.end - span.start > self._max_slice:
            return None
        try:
            page = self._client.query(self._request, query, *span, limit=limit)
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
