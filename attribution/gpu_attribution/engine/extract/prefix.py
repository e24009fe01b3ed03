"""Reads who printed a line and when, with the prefix readers that all signatures share.

Readers are blind to digits, so they run once for each shape of line, and what they find fits all lines of that shape.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from gpu_attribution.engine.clock import Clock
from gpu_attribution.engine.extract.matcher import compiled
from gpu_attribution.engine.ruleset import PrefixReader, Ruleset

MASK_DIGITS = bytes.maketrans(b"123456789", b"000000000")
HEAD_LENGTH = 192
MOST_REMEMBERED = 20_000

_SPEAKER_FIELDS = ("node", "rank", "task", "pid")


class Layout(NamedTuple):
    speaker: dict[str, slice]
    # The text that marks every line of this speaker.
    tag: slice | None
    stamp: slice | None
    # The stamp, up to its whole seconds.
    second: slice | None
    stamp_parts: dict[str, slice]
    fraction: slice | None
    uptime: slice | None


class Prefixes:
    def __init__(self, ruleset: Ruleset, clock: Clock) -> None:
        self._ruleset = ruleset
        self._clock = clock
        self._layouts = _layouts_of(ruleset.speaker_readers, ruleset.time_readers)
        self._seconds: dict[bytes, float | None] = {}

    def layout(self, line: bytes) -> Layout:
        shape = line[:HEAD_LENGTH].translate(MASK_DIGITS)
        layout = self._layouts.get(shape)
        if layout is None:
            if len(self._layouts) > MOST_REMEMBERED:
                self._layouts.clear()
            layout = self._layouts[shape] = self._learn(shape)
        return layout

    def time(self, line: bytes, layout: Layout) -> float | None:
        if layout.stamp is None:
            return None
        stamp = line[layout.stamp]
        if layout.fraction is not None:
            stamp = line[layout.stamp.start : layout.fraction.start] + line[layout.fraction.stop : layout.stamp.stop]
        try:
            seconds = self._seconds[stamp]
        except KeyError:
            if len(self._seconds) > MOST_REMEMBERED:
                self._seconds.clear()
            parts = {name: line[span] for name, span in layout.stamp_parts.items()}
            seconds = self._seconds[stamp] = self._clock.read(parts)
        if seconds is None or layout.fraction is None:
            return seconds
        return seconds + float(b"." + line[layout.fraction])

    def time_of(self, line: bytes) -> float | None:
        return self.time(line, self.layout(line))

    def _learn(self, shape: bytes) -> Layout:
        spans: dict[str, slice] = {}
        for reader in self._ruleset.speaker_readers:
            if reader.hint in shape and (match := compiled(reader.pattern).search(shape)):
                spans = _spans(match) | spans
        stamp, parts = None, {}
        for reader in self._ruleset.time_readers:
            if reader.hint in shape and (match := compiled(reader.pattern).search(shape)):
                parts = _spans(match)
                stamp = parts.pop("stamp")
                break
        speaker = {name: spans[name] for name in _SPEAKER_FIELDS if name in spans}
        fraction = parts.get("fraction")
        second = slice(stamp.start, fraction.start) if stamp and fraction else stamp
        return Layout(speaker, spans.get("tag"), stamp, second, parts, fraction, spans.get("uptime"))


@lru_cache(maxsize=4)
def _layouts_of(*readers: tuple[PrefixReader, ...]) -> dict[bytes, Layout]:
    """A layout depends on nothing but the readers, so what one job teaches serves the next."""
    return {}


def _spans(match: re.Match[bytes]) -> dict[str, slice]:
    return {name: slice(*match.span(name)) for name, text in match.groupdict().items() if text}
