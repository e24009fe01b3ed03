"""Picks the printouts of tools such as `nvidia-smi` out of any log, while it is scanned.

A printout opens at a line that a `PrintoutReader` knows. Several nodes may print at once, so there is one open printout
for each label, such as srun's `3:`. Lines are read one by one only while a printout is open.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from gpu_attribution.engine.extract.lines import LineReader
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.model.artifacts import Artifact, Printout, PrintoutLine, PrintoutReader
from gpu_attribution.engine.model.events import Event, Source
from gpu_attribution.engine.text.chunks import Chunk, line_at
from gpu_attribution.engine.text.patterns import compile_any, compiled, matched_index
from gpu_attribution.engine.text.prefix import Prefixes

# The format of a file that holds printouts and little else.
CAPTURES = "captures"
# This is enough for `nvidia-smi -q` on a thousand nodes.
MAX_LINES = 2_000_000

_MAX_PRINTOUTS = 20_000
_MAX_KEPT_LINES = 20_000
_MAX_OPEN_PRINTOUTS = 8192
_MAX_LINE_BYTES = 2048
# A printout ends after this many foreign lines with its label. All end after this many lines that belong to none.
_MAX_STRAY_LINES = 24
_MAX_IDLE_LINES = 2000
_MAX_TRIGGER_BYTES = 64
_BYTES_ABOVE, _LINES_ABOVE = 600, 5
# A file of printouts may also have prompts and headings: this many in all, and this many more for each printout.
_OTHER_LINES, _OTHER_LINES_EACH = 12, 5
_LINE_END = re.compile(rb"[\r\n]")
# Text that is pasted from a web page or a chat has these in place of spaces.
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()


@dataclass
class _OpenPrintout:
    reader: PrintoutReader
    # Its first line and its origin, without content.
    start: Printout
    last_line: int
    time: float | None = None
    kept_lines: list[PrintoutLine] = field(default_factory=list)
    # The values of the `unit` group in its opening lines. One that repeats starts the next printout.
    units: set[bytes] = field(default_factory=set)
    line_count: int = 0
    byte_count: int = 0
    stray_lines: int = 0


@lru_cache(maxsize=4096)
def _split_label(prefixes: Prefixes, line: bytes) -> tuple[bytes, bytes | None, bytes]:
    """It is cached because every node's and every rank's printout has mostly the same lines."""
    return prefixes.split_label(line.replace(_NO_BREAK_SPACE, b" "))


class PrintoutCollector:
    def __init__(self, source: Source, line_reader: LineReader) -> None:
        self._source, self._readers, self._line_reader = source, line_reader.ruleset.printout_readers, line_reader
        self._prefixes, self._openings = line_reader.prefixes, line_reader.matcher.printouts
        self._opening_patterns = tuple(reader.opens for reader in self._readers)
        self._open: dict[bytes, _OpenPrintout] = {}
        self._done: list[tuple[PrintoutReader, Artifact[Printout]]] = []
        self._lines_read = self._idle_lines = 0
        self._stopped_at: int | None = None

    def read(self, chunk: Chunk, number: int, hits: Sequence[int] | None) -> None:
        """`number` is that of the chunk's first line. `hits` are the ends of all its triggers, if those are known."""
        if self._stopped_at or not (self._open or hits is None or self._has_opening(chunk, hits)):
            return
        buffer, position = chunk.buffer, chunk.start
        ends = self._openings.ends(memoryview(buffer)[chunk.start : chunk.end])
        while position < chunk.end and not self._stopped_at:
            if not self._open:  # skip to the next line that may open one
                index = bisect_left(ends, position - chunk.start + 1)
                if index == len(ends):
                    return
                start = max(position, line_at(buffer, chunk.start + ends[index] - 1)[0])
                number, position = number + buffer.count(b"\n", position, start), start
            line_end = _LINE_END.search(buffer, position, chunk.end)
            end = line_end.start() if line_end else chunk.end
            self._read_line(buffer, position, min(end, position + _MAX_LINE_BYTES), number)
            number, position = number + buffer.startswith(b"\n", end), end + 1

    def finish(self, events: list[Event], has_more: bool) -> tuple[list[Event], list[Artifact[object]]]:
        """Returns the events that no printout replaces, and the printouts.

        `has_more` says that the log shows progress or unknown errors, and so is not just a file of printouts.
        """
        self._close_all()
        if not self._done:
            return events, []
        events = [event for event in events if not self._is_replaced(event)]
        has_more = has_more or any(event.from_job and not event.signature.mentioned for event in events)
        max_lines = _OTHER_LINES + sum(each.source.lines_read + _OTHER_LINES_EACH for _, each in self._done)
        if self._source.log_class == "job" and not has_more and self._source.lines_read <= max_lines:
            self._source.format, self._source.log_class = CAPTURES, "node"
        if self._stopped_at:
            cut = f"tools' printouts were read up to line {self._stopped_at:,}; save later ones in files of their own"
            self._done[-1][1].source.error = cut
        return events, [each for _, each in sorted(self._done, key=lambda done: done[1].content.at.line)]

    def covers(self, line: int, signature_id: str | None = None) -> bool:
        """Whether a line lies in a printout or, given a signature, in a printout that replaces it."""
        self._close_all()
        found = (each.content for reader, each in self._done if signature_id is None or signature_id in reader.replaces)
        return any(printout.at.line <= line <= printout.last_line for printout in found)

    def _has_opening(self, chunk: Chunk, hits: Sequence[int]) -> bool:
        """The scanner's triggers include the openings, so only the text at its hits needs a second search."""
        texts = (chunk.buffer[max(0, hit - _MAX_TRIGGER_BYTES) : hit + 1] for hit in hits)
        return self._openings.finds(b"\n".join(texts))

    def _read_line(self, buffer: bytes, start: int, end: int, number: int) -> None:
        label, host, text = _split_label(self._prefixes, buffer[start:end])
        stripped, current = text.strip(), self._open.get(label)
        self._lines_read += 1
        self._idle_lines += 1
        if opening := compile_any(self._opening_patterns).match(stripped):
            reader = self._readers[matched_index(opening)]
            match = compiled(reader.opens).match(stripped)
            unit = match.groupdict().get("unit") if match else None
            if not current or current.reader is not reader or unit in current.units:
                self._close(label)
                current = _OpenPrintout(reader, self._start(buffer, (start, end), number, label, host), number)
                self._open[label] = current
            if unit is not None:
                current.units.add(unit)
            self._add(current, text, number, keep=True)
        elif current and compiled(current.reader.holds).match(stripped):
            self._add(current, text, number, keep=bool(compiled(current.reader.keeps).match(stripped)))
        elif current:
            current.stray_lines += 1
        if current and (current.stray_lines > _MAX_STRAY_LINES or len(current.kept_lines) >= _MAX_KEPT_LINES):
            self._close(label)
        if self._lines_read >= MAX_LINES or len(self._done) >= _MAX_PRINTOUTS or len(self._open) > _MAX_OPEN_PRINTOUTS:
            self._stopped_at = number
        if self._idle_lines > _MAX_IDLE_LINES:
            self._close_all()

    def _start(self, buffer: bytes, span: tuple[int, int], number: int, label: bytes, host: bytes | None) -> Printout:
        line = buffer[slice(*span)]
        node, rank, task = self._line_reader.origin_of(line) if label else (None, None, None)
        above = buffer[max(0, span[0] - _BYTES_ABOVE) : span[0]].decode(errors="replace").splitlines()
        return Printout(
            log=self._source,
            at=self._line_reader.locate(line, number, span, Surroundings(buffer, self._prefixes)),
            last_line=number,
            label=label.decode(errors="replace"),
            host=node or (host.decode(errors="replace") if host else None),
            task=task,
            rank=self._source.stated_rank if rank is None else rank,
            above=tuple(above[-_LINES_ABOVE:]),
            content=None,
        )

    def _add(self, current: _OpenPrintout, text: bytes, number: int, *, keep: bool) -> None:
        current.last_line = number
        current.stray_lines = self._idle_lines = 0
        current.line_count += 1
        current.byte_count += len(text) + 1
        if keep:
            current.kept_lines.append(PrintoutLine(number, text.decode(errors="replace").rstrip()))
            if current.time is None and current.reader.dated_by and compiled(current.reader.dated_by).search(text):
                current.time = self._prefixes.time_of(text)

    def _close_all(self) -> None:
        for label in list(self._open):
            self._close(label)

    def _close(self, label: bytes) -> None:
        ended = self._open.pop(label, None)
        if ended is None or (content := ended.reader.read(ended.kept_lines)) is None:
            return
        source = replace(self._source, format=ended.reader.name, log_class="node", collector=None, error=None)
        source.lines_read, source.bytes_read = ended.line_count, ended.byte_count
        at = ended.start.at
        if at.time is None and ended.time is not None:
            at = at._replace(time=ended.time, earliest=ended.time, latest=ended.time)
        printout = replace(ended.start, at=at, last_line=ended.last_line, content=content)
        self._done.append((ended.reader, Artifact(source, printout)))

    def _is_replaced(self, event: Event) -> bool:
        name = (event.signature.mentioned or event.signature).id
        is_replaceable = any(name in reader.replaces for reader in self._readers)
        return is_replaceable and self.covers(event.first.line, name) and self.covers(event.last.line, name)
