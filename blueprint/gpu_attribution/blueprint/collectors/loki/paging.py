"""Reads all that some queries match, newest first, so that whatever stops the read leaves the end of the window."""

import heapq
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from gpu_attribution.blueprint.collectors.loki.client import DEFAULT_LIMIT, LokiClient, LokiEntry, LokiError, LokiPage
from gpu_attribution.blueprint.collectors.loki.times import HOUR
from gpu_attribution.blueprint.core.connectors import BackendError, Request

FIRST_SLICE = HOUR // 4
_SLICE_GROWTH = 8
_LONGEST_SLICE = 168 * HOUR
_RANGE_TOO_LONG = "query time range exceeds the limit"


class TimeSpan(NamedTuple):
    start: int
    # Not included.
    end: int

    def halves(self) -> list["TimeSpan"]:
        middle = (self.start + self.end) // 2
        return [TimeSpan(self.start, middle), TimeSpan(middle, self.end)] if middle > self.start else [self]


class PagedReader:
    """One pass over a window. A failure ends it early but is not raised, so that what was fetched is still given."""

    def __init__(self, client: LokiClient, request: Request, window: TimeSpan, first_slice: int = FIRST_SLICE) -> None:
        self._first_slice = first_slice
        self._client, self._request, self._window = client, request, window
        self._longest = _LONGEST_SLICE
        self.failure: BackendError | None = None
        # After a failure: nothing is missing from this time on.
        self.complete_from = window.start
        # Timestamps that hold more entries than Loki will give.
        self.overfull: list[int] = []
        self.warnings: set[str] = set()

    def newest_first(self, queries: Iterable[str]) -> Iterator[LokiEntry]:
        merged = heapq.merge(*map(self._read, queries), key=itemgetter(0), reverse=True)
        return (entry for _, entry in merged if entry)

    def samples(self, queries: Iterable[str], most: int) -> Iterator[LokiEntry]:
        """One small page of each query, from the latest period in which it has any entry."""
        for query in queries:
            stack = [self._window] if self._window.start < self._window.end else []
            while stack and self.failure is None:
                span = stack.pop()
                try:
                    page = self._page(query, span, most)
                except BackendError as error:
                    self.failure, self.complete_from = error, span.end
                    return
                if page is None:
                    stack += span.halves()
                elif page.entries:
                    yield from page.entries
                    break

    def _page(self, query: str, span: TimeSpan, most: int = DEFAULT_LIMIT) -> LokiPage | None:
        """None if the span is longer than Loki allows."""
        if span.end - span.start > self._longest:
            return None
        try:
            page = self._client.query(self._request, query, *span, limit=most)
        except LokiError as refusal:
            if _RANGE_TOO_LONG not in refusal.text or span.end - span.start < HOUR // 60:
                raise
            self._longest = (span.end - span.start + 1) // 2
            return None
        self.warnings.update(page.warnings)
        return page

    def _read(self, query: str) -> Iterator[tuple[int, LokiEntry | None]]:
        for piece in self._slices():
            stack: list[TimeSpan | list[LokiEntry]] = [piece]
            while stack:
                part = stack.pop()
                if isinstance(part, list):
                    yield from ((entry.time, entry) for entry in reversed(part))
                    continue
                # This holds the call back until every other query has been read this far.
                yield part.end, None
                if self.failure is None:
                    try:
                        stack += self._fetch(query, part)
                    except BackendError as error:
                        self.failure, self.complete_from = error, part.end

    def _slices(self) -> Iterator[TimeSpan]:
        end, length = self._window.end, self._first_slice
        while end > self._window.start and self.failure is None:
            start = max(self._window.start, end - min(length, self._longest))
            yield TimeSpan(start, end)
            end, length = start, length * _SLICE_GROWTH

    def _fetch(self, query: str, span: TimeSpan) -> Iterable[TimeSpan | list[LokiEntry]]:
        """A span's first page and what is left of the span, oldest first."""
        if (page := self._page(query, span)) is None:
            return span.halves()
        entries, full, _ = page
        if not full:
            return [entries]
        first, last = entries[0].time, entries[-1].time
        if not span.start <= first <= last < span.end:
            raise BackendError("Loki answered with entries outside the period that was asked for")
        if first == last:
            entries, rest = self._all_at_once(query, entries), TimeSpan(last + 1, span.end)
        else:
            # The page may end amid the entries of one timestamp, so the next page takes them all.
            entries, rest = [entry for entry in entries if entry.time < last], TimeSpan(last, span.end)
        if rest.start == rest.end:
            return [entries]
        # Where several more pages are likely, those of the newer half come first.
        return [entries, *(rest.halves() if rest.end - rest.start > 2 * (last - first) else [rest])]

    def _all_at_once(self, query: str, first: list[LokiEntry]) -> list[LokiEntry]:
        """No cursor leads through one timestamp, but a second page can be had from its other end."""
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
