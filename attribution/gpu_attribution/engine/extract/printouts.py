"""Picks tools' printouts out of a log while it is scanned. Lines are walked only where one is under way."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from gpu_attribution.engine.extract.lines import LineReader
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.model.artifacts import Artifact, Printout, PrintoutLine, PrintoutReader
from gpu_attribution.engine.model.events import Event, Source
from gpu_attribution.engine.text.chunks import Chunk, line_at
from gpu_attribution.engine.text.patterns import compiled

# The format of a file that holds printouts and little else.
CAPTURES = "captures"
# Enough for `nvidia-smi -q` on a thousand nodes.
MAX_LINES = 2_000_000

_MOST_PRINTOUTS, _MOST_KEPT, _MOST_SPEAKERS = 20_000, 20_000, 8192
_LONGEST_LINE = 2048
# A printout is over after so many other lines of its speaker, or of all speakers.
_STRAYS, _SILENCE = 24, 2000
_TRIGGER_BYTES = 64
_BYTES_ABOVE, _LINES_ABOVE = 600, 5
# A file of printouts may have so many prompts and headings, and so many more for each printout.
_OTHER_LINES, _OTHER_LINES_EACH = 12, 5
_LINE_END = re.compile(rb"[\r\n]")
# As a web page or a chat leaves it in what is pasted.
_HARD_SPACE = "\N{NO-BREAK SPACE}".encode()


@dataclass
class _Open:
    reader: PrintoutReader
    start: Printout
    last_line: int
    time: float | None = None
    lines: list[PrintoutLine] = field(default_factory=list)
    units: set[bytes] = field(default_factory=set)
    count: int = 0
    size: int = 0
    strays: int = 0


class PrintoutCollector:
    def __init__(self, source: Source, readers: Sequence[PrintoutReader], lines: LineReader) -> None:
        self._source, self._readers, self._lines = source, tuple(readers), lines
        self._open: dict[bytes, _Open] = {}
        self._done: list[tuple[PrintoutReader, Artifact[Printout]]] = []
        self._walked = self._silence = 0
        self._stopped_at: int | None = None

    def feed(self, chunk: Chunk, number: int, hits: Sequence[int] | None) -> None:
        """`number` is that of the chunk's first line. `hits` hold all of our triggers; None if they are not known."""
        if self._stopped_at or not (self._open or hits is None or (hits and self._any_is_ours(chunk, hits))):
            return
        buffer, position = chunk.buffer, chunk.start
        ends = self._lines.matcher.printouts.ends(memoryview(buffer)[chunk.start : chunk.end])
        while position < chunk.end and not self._stopped_at:
            if not self._open:
                index = bisect_left(ends, position - chunk.start + 1)
                if index == len(ends):
                    return
                start = max(position, line_at(buffer, chunk.start + ends[index] - 1)[0])
                number, position = number + buffer.count(b"\n", position, start), start
            line_end = _LINE_END.search(buffer, position, chunk.end)
            end = line_end.start() if line_end else chunk.end
            self._take(buffer, position, min(end, position + _LONGEST_LINE), number)
            number, position = number + buffer.startswith(b"\n", end), end + 1

    def finish(self, events: list[Event], has_more: bool) -> tuple[list[Event], list[Artifact[object]]]:
        """The events that no printout replaces, and the printouts. `has_more`: the log shows progress or errors."""
        self._close_all()
        if not self._done:
            return events, []
        events = [event for event in events if not self._is_replaced(event)]
        has_more = has_more or any(event.from_job and not event.signature.mentioned for event in events)
        room = _OTHER_LINES + sum(each.source.lines_read + _OTHER_LINES_EACH for _, each in self._done)
        if self._source.log_class == "job" and not has_more and self._source.lines_read <= room:
            self._source.format, self._source.log_class = CAPTURES, "node"
        if self._stopped_at:
            cut = f"tools' printouts were read up to line {self._stopped_at:,}; save later ones in files of their own"
            self._done[-1][1].source.error = cut
        return events, [each for _, each in sorted(self._done, key=lambda done: done[1].content.at.line)]

    def covers(self, line: int, name: str | None = None) -> bool:
        """Whether a line lies in a printout; with a signature's name, in one that replaces it."""
        self._close_all()
        found = (each.content for reader, each in self._done if name is None or name in reader.replaces)
        return any(printout.at.line <= line <= printout.last_line for printout in found)

    def _any_is_ours(self, chunk: Chunk, hits: Sequence[int]) -> bool:
        """The scanner's search has these triggers among its own, which spares a second one of every chunk."""
        around = b"\n".join(chunk.buffer[max(0, hit - _TRIGGER_BYTES) : hit + 1] for hit in hits)
        return bool(self._lines.matcher.printouts.ends(around))

    def _take(self, buffer: bytes, start: int, end: int, number: int) -> None:
        label, host, text = self._lines.prefixes.split_label(buffer[start:end].replace(_HARD_SPACE, b" "))
        bare, current = text.strip(), self._open.get(label)
        self._walked, self._silence = self._walked + 1, self._silence + 1
        if opening := _openers(self._readers).match(bare):
            reader = self._readers[int((opening.lastgroup or "")[1:])]
            units = {match["unit"] for match in [compiled(reader.opens).match(bare)] if match and match.lastgroup}
            if not current or current.reader is not reader or not current.units.isdisjoint(units - {None}):
                self._close(label)
                current = _Open(reader, self._start(buffer, (start, end), number, label, host), number)
                self._open[label] = current
            current.units |= units
            self._add(current, text, number, keep=True)
        elif current and compiled(current.reader.holds).match(bare):
            self._add(current, text, number, keep=bool(compiled(current.reader.keeps).match(bare)))
        elif current:
            current.strays += 1
        if current and (current.strays > _STRAYS or len(current.lines) >= _MOST_KEPT):
            self._close(label)
        if self._walked >= MAX_LINES or len(self._done) >= _MOST_PRINTOUTS or len(self._open) > _MOST_SPEAKERS:
            self._stopped_at = number
        if self._silence > _SILENCE:
            self._close_all()

    def _start(self, buffer: bytes, span: tuple[int, int], number: int, label: bytes, host: bytes | None) -> Printout:
        line, prefixes = buffer[slice(*span)], self._lines.prefixes
        speaker = {name: line[part] for name, part in prefixes.layout(line).origin.items()} if label else {}
        above = buffer[max(0, span[0] - _BYTES_ABOVE) : span[0]].decode(errors="replace").splitlines()
        return Printout(
            log=self._source,
            at=self._lines.locate(line, number, span, Surroundings(buffer, prefixes)),
            last_line=number,
            label=label.decode(errors="replace"),
            host=(speaker.get("node") or host or b"").decode(errors="replace") or None,
            task=int(speaker["task"]) if "task" in speaker else None,
            rank=int(speaker["rank"]) if "rank" in speaker else self._source.stated_rank,
            above=tuple(above[-_LINES_ABOVE:]),
            content=None,
        )

    def _add(self, current: _Open, text: bytes, number: int, *, keep: bool) -> None:
        current.last_line, current.strays, self._silence = number, 0, 0
        current.count, current.size = current.count + 1, current.size + len(text) + 1
        if keep:
            current.lines.append(PrintoutLine(number, text.decode(errors="replace").rstrip()))
            if current.time is None and current.reader.dated_by and compiled(current.reader.dated_by).search(text):
                current.time = self._lines.prefixes.time_of(text)

    def _close_all(self) -> None:
        for label in list(self._open):
            self._close(label)

    def _close(self, label: bytes) -> None:
        ended = self._open.pop(label, None)
        if ended is None or (content := ended.reader.read(ended.lines)) is None:
            return
        source = replace(self._source, format=ended.reader.name, log_class="node", collector=None, error=None)
        source.lines_read, source.bytes_read = ended.count, ended.size
        at = ended.start.at
        if at.time is None and ended.time is not None:
            at = at._replace(time=ended.time, earliest=ended.time, latest=ended.time)
        printout = replace(ended.start, at=at, last_line=ended.last_line, content=content)
        self._done.append((ended.reader, Artifact(source, printout)))

    def _is_replaced(self, event: Event) -> bool:
        name = (event.signature.mentioned or event.signature).id
        named = any(name in reader.replaces for reader in self._readers)
        return named and self.covers(event.first.line, name) and self.covers(event.last.line, name)


@cache
def _openers(readers: tuple[PrintoutReader, ...]) -> re.Pattern[bytes]:
    """One pattern for all, whose last group names the reader by its index."""
    patterns = (reader.opens.replace("(?P<unit>", "(?:") for reader in readers)
    return compiled("|".join(f"(?P<r{index}>{pattern})" for index, pattern in enumerate(patterns)))
