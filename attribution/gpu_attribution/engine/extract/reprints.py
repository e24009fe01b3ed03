"""Looks around a job's reports of a node's fault for signs that the job only reprinted them.

A fault that ends a process is followed by little but its traceback and the launcher's lines. One from an old log or a
sample has the job's other output on both sides. One that a drill raises has its text in the traceback's source line.
"""

from collections.abc import Callable, Iterable, Sequence

from gpu_attribution.engine.extract.lines import LineReader
from gpu_attribution.engine.extract.surroundings import TRACEBACK_START, Surroundings
from gpu_attribution.engine.model.events import Event, Occurrence, Source
from gpu_attribution.engine.model.signature_search import search_line
from gpu_attribution.engine.text.chunks import Chunk, line_at
from gpu_attribution.engine.text.patterns import compiled

# Reports by more ranks than this are not from an old log, and looking around each would slow an error storm.
_MOST_REPORTS = 16
# How much is read on either side of a report.
_BYTES_AROUND = 16 * 1024


class ReprintSigns:
    """Sets `Event.next_output` and `Source.raised_literals` for one job log."""

    def __init__(self, source: Source, reader: LineReader, events: Sequence[Event]) -> None:
        self._source, self._reader, self._forms = source, reader, reader.ruleset.report_forms
        # The scanner appends to `events`.
        self._events, self._events_seen = events, 0
        self._reports: list[Event] = []
        self._text_around: dict[Event, tuple[bytes, bytes]] = {}

    def read(self, chunk: Chunk, first_line: int, around: Surroundings, settle: Callable[[], None]) -> None:
        """Keeps the text around each report's last occurrence, which `settle` brings up to date."""
        if len(self._reports) > _MOST_REPORTS:
            return
        new = [event for event in self._events[self._events_seen :] if self._is_node_fault(event)]
        self._events_seen = len(self._events)
        for event in new[: _MOST_REPORTS - len(self._reports)]:
            if self._raises_its_text(event, _text_around(chunk, chunk.buffer.find, event.first)[0]):
                self._source.raised_literals |= {event.name}
        self._reports += new
        if len(self._reports) > _MOST_REPORTS:
            self._text_around.clear()
        elif any(around.may_hold(event.signature.pattern) for event in self._reports):
            settle()
            for event in self._reports:
                if event.last.line >= first_line:
                    self._text_around[event] = _text_around(chunk, chunk.buffer.rfind, event.last)

    def finish(self) -> None:
        for event, (above, below) in self._text_around.items():
            heading = self._heading(above)
            if self._is_the_jobs_own(event.last.raw, heading) or compiled(self._forms.chained).match(below):
                continue
            # The first piece is the end of the report's own line, and the last may be cut short.
            lines = enumerate(below.split(b"\n")[1:-1], event.last.line + 1)
            event.next_output = self._first_other_line(lines, set_off=self._is_set_off(event.last.raw, heading))

    def _is_node_fault(self, event: Event) -> bool:
        return event.cause is not None and self._reader.ruleset.causes[event.cause].blames_node

    def _raises_its_text(self, event: Event, above: bytes) -> bool:
        statements = compiled(self._forms.raised_literal).findall(above)
        return any(search_line(event.signature, text) for text in statements)

    def _heading(self, above: bytes) -> bytes:
        """The nearest line above a report that is neither its traceback nor another known error."""
        for line in reversed(above.split(b"\n")):
            text = self._without_label(line)
            if self._reader.matcher.step(line):
                return line
            if text[:1].strip() and TRACEBACK_START not in text and not self._is_known_error(line):
                return line
        return b""

    def _is_the_jobs_own(self, report: bytes, heading: bytes) -> bool:
        """Whether the report cuts training off, or the job logs it as an error. A colon may introduce any text."""
        if self._reader.matcher.step(heading) or self._is_error_level(report):
            return True
        return self._is_error_level(heading) and not heading.endswith(b":")

    def _is_set_off(self, report: bytes, heading: bytes) -> bool:
        """Whether the report is indented or follows a colon, as quoted text is."""
        if heading.endswith(b":"):
            return not compiled(self._forms.part_of_a_failure).search(heading)
        return self._without_label(report).startswith(b"    ")

    def _first_other_line(self, lines: Iterable[tuple[int, bytes]], *, set_off: bool) -> int | None:
        """Below a report that is set off, a new traceback counts too."""
        in_traceback = False
        for number, line in lines:
            text = self._without_label(line)
            in_traceback = TRACEBACK_START in text or (in_traceback and not text[:1].strip())
            if in_traceback and set_off:
                return number
            if in_traceback or compiled(self._forms.part_of_a_failure).search(text) or self._is_error_level(line):
                continue
            if not self._reader.prefixes.prefix(line).of_system_log and not self._is_known_error(line):
                return number
        return None

    def _is_error_level(self, line: bytes) -> bool:
        return self._reader.prefixes.prefix(line).level == "error"

    def _is_known_error(self, line: bytes) -> bool:
        """A signature with a decoder, such as the Xid's, gets its role only once it is decoded."""
        matches = self._reader.counted(self._reader.plan(line), line, self._source)
        return any(match.signature.role in ("cause", "downstream") or match.signature.decoder for match in matches)

    def _without_label(self, line: bytes) -> bytes:
        return self._reader.prefixes.split_label(line)[2]


def _text_around(chunk: Chunk, find: Callable[[bytes, int, int], int], at: Occurrence) -> tuple[bytes, bytes]:
    start, end = line_at(chunk.buffer, max(chunk.start, find(at.raw, chunk.start, chunk.end)))
    return chunk.buffer[max(0, start - _BYTES_AROUND) : start], chunk.buffer[end : end + _BYTES_AROUND]
