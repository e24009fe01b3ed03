"""Looks for a sign that a job only reprinted a node's fault, from an old log, a sample or a test.

A real fault ends the process, so little follows it but its traceback and the launcher's lines. A reprinted fault has
the job's other output on both sides. This module only records where that output resumes, and the rules judge it.
"""

from collections.abc import Callable, Iterable, Sequence

from gpu_attribution.engine.extract.lines import LineReader
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.model.events import Event, Occurrence, Source
from gpu_attribution.engine.text.chunks import Chunk, line_at
from gpu_attribution.engine.text.patterns import compiled

# More reports than this are not from an old log, and looking around each would slow an error storm.
_MAX_REPORTS = 16
# How much is read on either side of a report.
_BYTES_AROUND = 16 * 1024


class ReprintDetector:
    """Sets `Event.next_output` for one job log."""

    def __init__(self, source: Source, reader: LineReader, events: Sequence[Event]) -> None:
        self._source, self._reader, self._forms = source, reader, reader.ruleset.report_forms
        # The scanner appends to `events`.
        self._events, self._events_seen = events, 0
        self._reports: list[Event] = []
        self._text_around: dict[Event, tuple[bytes, bytes]] = {}

    def read(self, chunk: Chunk, first_line: int, around: Surroundings, flush_storm: Callable[[], None]) -> None:
        """Keeps the text around each report's last occurrence. In a storm, that is known only after `flush_storm`."""
        if len(self._reports) > _MAX_REPORTS:
            return
        causes = self._reader.ruleset.causes
        new = [each for each in self._events[self._events_seen :] if each.cause and causes[each.cause].blames_node]
        self._events_seen = len(self._events)
        self._reports += new
        if len(self._reports) > _MAX_REPORTS:
            self._text_around.clear()
        elif any(around.may_contain(event.signature.pattern) for event in self._reports):
            flush_storm()
            for event in self._reports:
                if event.last.line >= first_line:
                    self._text_around[event] = _text_around(chunk, event.last)

    def finish(self) -> None:
        for event, (above, below) in self._text_around.items():
            heading = self._heading(above)
            if self._is_genuine(event.last.raw, heading) or (event.traceback and event.traceback.link):
                continue
            # The first element is the end of the report's own line, and the last may be cut short.
            lines = enumerate(below.split(b"\n")[1:-1], event.last.line + 1)
            event.next_output = self._first_other_line(lines, looks_quoted=self._looks_quoted(event.last.raw, heading))

    def _heading(self, above: bytes) -> bytes:
        """The nearest line above a report that is neither its traceback nor another known error."""
        for line in reversed(above.split(b"\n")):
            text = self._without_label(line)
            if self._reader.matcher.find_step(line):
                return line
            if text[:1].strip() and not self._starts_traceback(text) and not self._is_known_error(line):
                return line
        return b""

    def _is_genuine(self, report: bytes, heading: bytes) -> bool:
        """Whether the report interrupts training or is logged as an error. After a colon, any text may be quoted."""
        if self._reader.matcher.find_step(heading) or self._is_error_level(report):
            return True
        return self._is_error_level(heading) and not heading.endswith(b":")

    def _looks_quoted(self, report: bytes, heading: bytes) -> bool:
        """Whether the report is indented or follows a colon, as quoted text is."""
        if heading.endswith(b":"):
            return not compiled(self._forms.part_of_a_failure).search(heading)
        return self._without_label(report).startswith(b"    ")

    def _first_other_line(self, lines: Iterable[tuple[int, bytes]], *, looks_quoted: bool) -> int | None:
        """The first line that is not part of the failure. Below a report that looks quoted, a new traceback counts."""
        in_traceback = False
        for number, line in lines:
            text = self._without_label(line)
            in_traceback = self._starts_traceback(text) or (in_traceback and not text[:1].strip())
            if in_traceback and looks_quoted:
                return number
            if in_traceback or compiled(self._forms.part_of_a_failure).search(text) or self._is_error_level(line):
                continue
            if not self._reader.prefixes.prefix(line).is_system_log and not self._is_known_error(line):
                return number
        return None

    def _starts_traceback(self, text: bytes) -> bool:
        return bool(compiled(self._forms.tracebacks.start).search(text))

    def _is_error_level(self, line: bytes) -> bool:
        return self._reader.prefixes.prefix(line).level == "error"

    def _is_known_error(self, line: bytes) -> bool:
        """A signature with a decoder, such as the Xid's, gets its role only once it is decoded."""
        matches = self._reader.effective_matches(self._reader.plan(line), line, self._source)
        return any(match.signature.role in ("cause", "downstream") or match.signature.decoder for match in matches)

    def _without_label(self, line: bytes) -> bytes:
        return self._reader.prefixes.split_label(line)[2]


def _text_around(chunk: Chunk, at: Occurrence) -> tuple[bytes, bytes]:
    start, end = line_at(chunk.buffer, max(chunk.start, chunk.buffer.rfind(at.raw, chunk.start, chunk.end)))
    return chunk.buffer[max(0, start - _BYTES_AROUND) : start], chunk.buffer[end : end + _BYTES_AROUND]
