"""Notes how a job was set up, from lines that may come by the million.

Each signature reads only its first `most_lines` lines of a log. After that it is left out of the search.
"""

from collections import Counter

from gpu_attribution.engine.extract.lines import MAX_QUOTE_BYTES, LineReader
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.engine.model.events import Note, Source
from gpu_attribution.engine.model.signature_search import search_line
from gpu_attribution.engine.text.chunks import Chunk, LineCounter, line_at

_LONGEST_FIELD = 300

Hits = list[tuple[int, Signature]]
# Signature, node, task and what the pattern captured.
_Key = tuple[str, str | None, int | None, tuple[tuple[str, bytes], ...]]


class NoteTaker:
    def __init__(self, source: Source, reader: LineReader) -> None:
        self._source = source
        self._reader = reader
        self._notes: dict[_Key, Note] = {}
        self._lines_read: Counter[str] = Counter()

    @property
    def unwanted(self) -> frozenset[str]:
        """A search that runs ahead of `read` finds more than is read."""
        return self._source.notes_cut if self._source.log_class == "job" else self._reader.matcher.note_ids

    def read(self, chunk: Chunk, hits: Hits, numbering: LineCounter) -> None:
        if not hits:
            return
        buffer, around = chunk.buffer, Surroundings(chunk.buffer, self._reader.prefixes)
        latest = self._latest_lines(chunk, hits)
        for key, (start, end) in sorted(latest.items(), key=lambda item: item[1]):
            name, node, task, fields = key
            at = self._reader.locate(buffer[start:end], numbering.at(start), (start, end), around)
            texts = {field: text[:_LONGEST_FIELD].decode(errors="replace").strip() for field, text in fields if text}
            self._notes[key] = Note(name, at, texts, node, self._reader.speaker_of(at.raw)[1], task)

    def finish(self) -> list[Note]:
        return sorted(self._notes.values(), key=lambda note: (note.at.line, note.name, note.at.raw))

    def _latest_lines(self, chunk: Chunk, hits: Hits) -> dict[_Key, tuple[int, int]]:
        source, latest = self._source, {}
        seen: dict[str, int] = {}
        for position, signature in hits:
            name = signature.id
            if name in source.notes_cut or chunk.start + position <= seen.get(name, -1):
                continue
            start, seen[name] = bounds = line_at(chunk.buffer, chunk.start + position)
            line = chunk.buffer[start : min(bounds[1], start + MAX_QUOTE_BYTES)]
            if match := search_line(signature, line):
                node, _, task = self._reader.speaker_of(line)
                latest[name, node, None if node else task, tuple(match.groupdict().items())] = bounds
            self._lines_read[name] += 1
            if self._lines_read[name] >= signature.most_lines:
                source.notes_cut |= {name}
        return latest
