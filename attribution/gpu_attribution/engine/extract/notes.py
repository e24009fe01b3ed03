"""Collects notes: lines that say how a job was set up, such as NCCL's INFO lines.

These may come by the million. So each signature reads only its first `most_lines` lines of a log, and is then left out
of the search. Of the lines in which one node says the same thing, only the last is kept.
"""

from collections import Counter

from gpu_attribution.engine.extract.lines import MAX_FIELD_BYTES, MAX_QUOTE_BYTES, LineReader
from gpu_attribution.engine.extract.matcher import NoteHit
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.model.events import Note, Source
from gpu_attribution.engine.model.signature_search import search_line
from gpu_attribution.engine.text.chunks import Chunk, LineCounter, line_at

# The signature's id, the node, the task, and the groups that the pattern captured.
_Key = tuple[str, str | None, int | None, tuple[tuple[str, bytes], ...]]


class NoteCollector:
    def __init__(self, source: Source, reader: LineReader) -> None:
        self._source = source
        self._reader = reader
        self._notes: dict[_Key, Note] = {}
        self._lines_read: Counter[str] = Counter()

    @property
    def skipped(self) -> frozenset[str]:
        """The signatures that need no more searching. Prefetching runs ahead, so `read` may still get their hits."""
        return self._source.notes_cut if self._source.log_class == "job" else self._reader.matcher.note_ids

    def read(self, chunk: Chunk, hits: list[NoteHit], counter: LineCounter) -> None:
        if not hits:
            return
        around = Surroundings(chunk.buffer, self._reader.prefixes)
        for key, (start, end) in sorted(self._last_lines(chunk, hits).items(), key=lambda item: item[1]):
            name, node, task, groups = key
            at = self._reader.locate(chunk.buffer[start:end], counter.number_at(start), (start, end), around)
            fields = {group: text[:MAX_FIELD_BYTES].decode(errors="replace").strip() for group, text in groups if text}
            self._notes[key] = Note(name, at, fields, node, self._reader.origin_of(at.raw)[1], task)

    def finish(self) -> list[Note]:
        return sorted(self._notes.values(), key=lambda note: (note.at.line, note.name, note.at.raw))

    def _last_lines(self, chunk: Chunk, hits: list[NoteHit]) -> dict[_Key, tuple[int, int]]:
        """The start and end of the chunk's last line for each key."""
        source, last_lines = self._source, {}
        read_until: dict[str, int] = {}
        for position, signature in hits:
            name = signature.id
            if name in source.notes_cut or chunk.start + position <= read_until.get(name, -1):
                continue
            start, end = line_at(chunk.buffer, chunk.start + position)
            read_until[name] = end
            line = chunk.buffer[start : min(end, start + MAX_QUOTE_BYTES)]
            if match := search_line(signature, line):
                node, _, task = self._reader.origin_of(line)
                last_lines[name, node, None if node else task, tuple(match.groupdict().items())] = start, end
            self._lines_read[name] += 1
            if self._lines_read[name] >= signature.most_lines:
                source.notes_cut |= {name}
        return last_lines
