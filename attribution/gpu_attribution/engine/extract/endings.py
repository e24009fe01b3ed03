"""Picks, from the end of one log, the lines that no signature knows but that may be leads.

Lines are compared by their *template*: what is left without numbers, paths and spaces. A whole passage is reduced to
templates at once, and the rest is set arithmetic, so Python looks at only a few lines of each log.
"""

import re
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate, islice
from typing import Literal, NamedTuple
from zlib import crc32

from gpu_attribution.engine.extract.lines import MAX_QUOTE_BYTES, LineReader
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.extract.tails import Passage, Tail
from gpu_attribution.engine.model.events import Event, Occurrence, Source
from gpu_attribution.engine.model.signature_search import match_line
from gpu_attribution.engine.text.patterns import MASK_DIGITS, MAX_CACHED_SHAPES, compiled
from gpu_attribution.engine.text.wording import natural_order

# The limits for one log: how many lines of each sort are kept, and how many are examined to find them.
_MAX_KEPT, _MAX_EXAMINED = 8, 400
_MAX_EVENTS_COMPARED = 200
# This many lines show whether several ranks share a log.
_WRITER_SAMPLE_LINES = 24
# Addresses and ids are hexadecimal, and lines that differ only in a to f are otherwise rare.
_NUMBER_BYTES = b"0123456789abcdef.+-"
_REDRAWS_AS_LINES = bytes.maketrans(b"\r", b"\n")
_PATH = re.compile(rb"/[^\s:,'\"]*")
_WORD = re.compile(rb"[A-Za-z]{3}|[\xe3-\xed]")

WriterKind = Literal["rank", "task", "node", "process"]
# Who printed a line, as its prefix says: a kind, and a number or a name.
_Writer = tuple[WriterKind, str]


class Severity(IntEnum):
    PLAIN = 0
    # It has an error's words, but was logged as a warning or less, or it goes on with an error's message.
    DOUBTFUL = 1
    ERROR = 2
    EXCEPTION = 3


class Minority(NamedTuple):
    """The few writers of a shared log that printed a line."""

    kind: WriterKind
    names: tuple[str, ...]
    out_of: int


class UnknownLine(NamedTuple):
    at: Occurrence
    # The checksums of its template, and of its message's template.
    template: int
    message: int
    severity: Severity
    minority: Minority | None


class Ending(NamedTuple):
    """How one log ends."""

    source: Source
    lines: Sequence[UnknownLine]
    # The checksums of all the templates near its end, and of those from while the job was healthy.
    templates: Sequence[int]
    healthy: Sequence[int]


def is_few(count: int, total: int) -> bool:
    return count < total and count <= max(1, total // 4)


def templates_of(text: bytes) -> list[bytes]:
    """One for each line. Each redraw of a progress bar counts as a line."""
    return _PATH.sub(b"", text.translate(_REDRAWS_AS_LINES, _NUMBER_BYTES)).translate(None, b" \t").split(b"\n")


class _Wording(NamedTuple):
    severity: Severity
    # The checksum of the message's template.
    message: int


class EndingReader:
    def __init__(self, reader: LineReader) -> None:
        self._reader = reader
        self._wording_of_shape = lru_cache(MAX_CACHED_SHAPES)(self._judge_wording)

    def read(self, source: Source, tail: Tail, events: Sequence[Event], is_printout: Callable[[int], bool]) -> Ending:
        """`is_printout` says of a line's number whether it is part of a tool's output."""
        # Most healthy lines differ only in their numbers, so only the distinct ones are searched for paths.
        distinct = set(tail.healthy.translate(_REDRAWS_AS_LINES, _NUMBER_BYTES).split(b"\n"))
        healthy = set(templates_of(b"\n".join(distinct)))
        text = b"".join(passage.text for passage in tail.passages)
        lines, templates = text.translate(_REDRAWS_AS_LINES).split(b"\n"), templates_of(text)
        last_index = dict(zip(templates, range(len(lines)), strict=True))
        new = last_index.keys() - healthy - _templates_of_events(events)
        indexes = sorted(map(last_index.__getitem__, new), reverse=True)

        with_error_words = self._with_error_words(lines, indexes)
        chosen = dict(self._unknown(lines, with_error_words))
        minorities: dict[bytes, Minority | None] = {}
        if source.log_class == "job" and indexes:
            minorities = self._find_minorities(lines, templates, new, tail.healthy)
            # A line with no writer's name, or with the only one in its log, may still be rare among the job's logs.
            others = [index for index in indexes if index not in chosen]
            rare = [index for index in others if minorities.get(templates[index])]
            chosen |= self._unknown(lines, rare)
            chosen |= self._unknown(lines, (index for index in others if not minorities.get(templates[index])))

        located = self._locate(tail.passages, text, lines, sorted(chosen))
        unknown = [
            UnknownLine(at, crc32(templates[index]), chosen[index].message, chosen[index].severity, minority)
            for index, at in located
            for minority in [minorities.get(templates[index])]
            if not is_printout(at.line)
        ]
        return Ending(source, unknown, _checksums(last_index), _checksums(healthy))

    def _with_error_words(self, lines: Sequence[bytes], indexes: Sequence[int]) -> list[int]:
        heads = [lines[index][:MAX_QUOTE_BYTES] for index in indexes]
        ends = list(accumulate(len(head) + 1 for head in heads))
        hits = self._reader.matcher.error_words.ends(b"\n".join(heads))
        return list(dict.fromkeys(indexes[bisect_left(ends, hit)] for hit in hits))

    def _unknown(self, lines: Sequence[bytes], indexes: Iterable[int]) -> Iterator[tuple[int, _Wording]]:
        """The first few of these lines that can be leads."""
        judged = ((index, self._judge(lines[index])) for index in islice(indexes, _MAX_EXAMINED))
        return islice(((index, wording) for index, wording in judged if wording), _MAX_KEPT)

    def _judge(self, line: bytes) -> _Wording | None:
        line = line[:MAX_QUOTE_BYTES]
        wording = self._wording_of_shape(line.translate(MASK_DIGITS))
        if wording is None:
            return None
        # A signature with conditions knows a line only where they hold, and then the line is an event's.
        signatures = [each for each in self._reader.matcher.triggered(line) if not each.has_conditions]
        if wording.severity > Severity.PLAIN:  # an error may also state a fact, such as a version
            signatures = [each for each in signatures if each.role != "fact"]
        return None if match_line(signatures, line) else wording

    def _judge_wording(self, line: bytes) -> _Wording | None:
        """None for a line that is never a lead: a frame, a progress line, or boilerplate."""
        reader, ruleset = self._reader, self._reader.ruleset
        prefix = reader.prefixes.prefix(line)
        message = line[prefix.message :]
        is_exception = compiled(ruleset.report_forms.exception).match(message)
        is_indented = reader.prefixes.split_label(line)[2].startswith(b"    ")
        if is_indented or not _WORD.search(message) or compiled(ruleset.boilerplate).search(line):
            return None
        severity = Severity.PLAIN
        if is_exception and prefix.level in (None, "error"):
            severity = Severity.EXCEPTION
        elif reader.matcher.error_words.finds(line) and not compiled(ruleset.not_an_error).search(line):
            severity = Severity.ERROR if prefix.level in (None, "error") else Severity.DOUBTFUL
        if severity < Severity.ERROR and reader.matcher.find_step(line):
            return None
        return _Wording(severity, crc32(templates_of(message)[0]))

    def _find_minorities(
        self, lines: Sequence[bytes], templates: Sequence[bytes], wanted: set[bytes], healthy: bytes
    ) -> dict[bytes, Minority | None]:
        """The wanted templates that only a few of the log's writers printed. Empty unless the log is shared."""
        earlier = healthy.rsplit(b"\n", _WRITER_SAMPLE_LINES)[1:]
        sample = (*lines[:: len(lines) // _WRITER_SAMPLE_LINES + 1], *earlier)
        if len({kind_and_name for line in sample if (kind_and_name := self._writer(line))}) < 2:
            return {}
        printers: defaultdict[bytes, set[_Writer]] = defaultdict(set)
        writers = set(filter(None, map(self._writer, healthy.split(b"\n"))))
        for template, writer in zip(templates, map(self._writer, lines), strict=True):
            if writer:
                writers.add(writer)
                printers[template].add(writer)
        found: dict[bytes, Minority | None] = {}
        for kind in {kind for kind, _ in writers}:
            names = {name for each, name in writers if each == kind}
            # The first rank logs much that the others do not.
            first = "0" if kind in ("rank", "task") else min(names, key=natural_order)
            for template in wanted:
                own = [name for each, name in printers.get(template, ()) if each == kind]
                if own and len(own) == len(printers[template]) and is_few(len(own), len(names)) and first not in own:
                    found[template] = Minority(kind, tuple(sorted(own, key=natural_order)), len(names))
        return found

    def _writer(self, line: bytes) -> _Writer | None:
        layout = self._reader.prefixes.layout(line)
        if span := layout.origin.get("rank"):
            return "rank", str(int(line[span]))
        if span := layout.origin.get("task"):
            return "task", str(int(line[span]))
        if node := layout.node_of(line):
            return "node", node
        # The processes that are labelled with a pid have different jobs to do, so they cannot be compared.
        if layout.tag and "pid" not in layout.origin:
            return "process", line[layout.tag].decode(errors="replace").strip("[]:")
        return None

    def _locate(
        self, passages: Sequence[Passage], text: bytes, lines: Sequence[bytes], indexes: Sequence[int]
    ) -> Iterator[tuple[int, Occurrence]]:
        """Numbers and dates the lines, whose indexes must rise."""
        if not indexes:
            return
        lengths, around = [0, *accumulate(map(len, lines))], Surroundings(text, self._reader.prefixes)
        later, passage_end, counted, number = iter(passages), 0, 0, 0
        for index in indexes:
            start = lengths[index] + index
            while start >= passage_end:
                passage = next(later)
                counted, number, passage_end = passage_end, passage.first_line, passage_end + len(passage.text)
            counted, number = start, number + text.count(b"\n", counted, start)
            yield index, self._reader.locate(lines[index], number, (start, start + len(lines[index])), around)


def _templates_of_events(events: Sequence[Event]) -> set[bytes]:
    distinct = {(event.name, event.fields.get("message")): event for event in events if event.signature.role != "fact"}
    latest = islice(reversed(distinct.values()), _MAX_EVENTS_COMPARED)
    return set(templates_of(b"\n".join(at.raw for event in latest for at in (event.first, event.last))))


def _checksums(templates: Iterable[bytes]) -> Sequence[int]:
    """Four bytes for each template, since a job may have a log for each of 100,000 ranks."""
    return array("I", map(crc32, templates))
