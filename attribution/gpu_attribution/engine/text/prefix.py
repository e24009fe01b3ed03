"""The one reader of line prefixes: who printed a line, when, at what level, and where its message starts.

The patterns are blind to digits, so what they find in one line fits all lines of that shape.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal, NamedTuple, Protocol

from gpu_attribution.engine.text.clock import Clock
from gpu_attribution.engine.text.patterns import MASK_DIGITS, MAX_CACHED_SHAPES, compiled

# A speaker and a time are looked for in this many bytes of a line, and the start of its message in that many.
LINE_HEAD_BYTES, MAX_PREFIX_BYTES = 192, 768

Level = Literal["info", "warning", "error"]

_SPEAKER_FIELDS = ("node", "rank", "task", "pid")
_MOST_PARTS = 16
# By the first letter of a level's name: fatal, critical and severe are errors too.
_LEVELS: dict[str, Level] = {"W": "warning", "E": "error", "F": "error", "C": "error", "S": "error"}
_NAMED_GROUP = re.compile(r"\(\?P<\w+>")
_SPACES = re.compile(rb"[ \t]*")


# The writer of a line that the kernel logged.
KERNEL = "kernel"


@dataclass(frozen=True, kw_only=True)
class PrefixReader:
    """Reads when a line was printed, from its head. Patterns treat all digits alike."""

    name: str
    pattern: str
    # Bytes that the head must hold; spares running the pattern on most lines.
    hint: bytes = b""


@dataclass(frozen=True, kw_only=True)
class PrefixPart:
    """One part of a line's prefix. Patterns treat all digits alike.

    Its groups may name the speaker (`node`, `rank`, `task`, `pid`, and `tag` for the text that marks all of its lines),
    the kernel's `uptime` or its `microseconds`, a `host` that need not be a node, and a Prefix's `writer`, `level`,
    `program` and `topic`.
    """

    name: str
    pattern: str
    # Whether a launcher or a log shipper adds it to every line of a program, and not the program itself.
    label: bool = False
    # Whether the kernel's log prints it. A program may print a time in the same form.
    dmesg: bool = False
    # If set, the speaker is also read from the middle of a line that holds these bytes.
    anywhere: bytes = b""


class PrefixRules(Protocol):
    """The part of a ruleset that describes prefixes."""

    @property
    def prefix_parts(self) -> tuple[PrefixPart, ...]: ...

    @property
    def time_readers(self) -> tuple[PrefixReader, ...]: ...


class Layout(NamedTuple):
    origin: dict[str, slice]
    # The text that marks every line of this speaker.
    tag: slice | None
    stamp: slice | None
    # The stamp, up to its whole seconds.
    second: slice | None
    stamp_parts: dict[str, slice]
    fraction: slice | None
    uptime: slice | None
    # The stamp's seconds with their fraction. All lines of a minute are alike in the rest.
    within_minute: slice | None
    # Seconds in one unit of the uptime: /dev/kmsg counts microseconds.
    uptime_unit: float = 1

    def uptime_of(self, line: bytes) -> float | None:
        return float(line[self.uptime]) * self.uptime_unit if self.uptime else None


class Prefix(NamedTuple):
    # Where the message starts.
    message: int = 0
    # The sender that a system log recorded. Nothing in the message can change it.
    writer: str | None = None
    node: str | None = None
    # Whether the line is dated as `dmesg` dates the kernel's.
    dmesg: bool = False
    level: Level | None = None
    # The name that a program gave itself, as in `wandb: `, and a word in brackets, as in `[eval]`.
    program: str | None = None
    topic: str | None = None

    @property
    def of_system_log(self) -> bool:
        return self.dmesg or self.writer is not None

    @property
    def of_kernel(self) -> bool:
        return self.writer == KERNEL or (self.dmesg and self.writer is None)


class PrefixParser:
    """Reads everything but the value of the time, which needs a clock."""

    def __init__(self, parts: tuple[PrefixPart, ...]) -> None:
        self._parts = parts
        self._any_part = _any_of(parts)

    def readings(self, line: bytes, until: int = MAX_PREFIX_BYTES) -> list[Prefix]:
        """What is known after each part of the prefix that ends by the offset `until`, and before the first.

        A program's own wording may begin at any of these, as in `srun: error: `.
        """
        shape = line[:MAX_PREFIX_BYTES].translate(MASK_DIGITS)
        found = [Prefix(_skip_spaces(shape, 0, until))]
        for part, match in self._walk(shape):
            if match.end() > until:
                break
            named = {name: line[span].decode(errors="replace") for name, span in _spans(match).items()}
            found.append(_with_part(found[-1], part, named, _skip_spaces(shape, match.end(), until)))
        return found

    def prefix(self, line: bytes) -> Prefix:
        return self.readings(line)[-1]

    def split_label(self, line: bytes) -> tuple[bytes, bytes | None, bytes]:
        """What launchers and log shippers put before the line, without times; the host that it names; and the rest."""
        labels, host, end = [], None, 0
        for part, match in self._walk(line[:LINE_HEAD_BYTES].translate(MASK_DIGITS)):
            # Indentation after a label is the program's own.
            if not part.label or (match.start() > end + bool(end) and not match[0][:1].isdigit()):
                break
            spans, end = _spans(match), match.end()
            if "writer" in spans:
                labels += [line[spans[name]] for name in ("node", "writer") if name in spans]
            elif part.name != "timestamp":
                labels.append(line[match.start() : end].strip())
            host = host or next((line[spans[name]] for name in ("node", "host") if name in spans), None)
        spaced = end and line[end - 1 : end] != b" " and line[end : end + 1] == b" "
        return b" ".join(labels), host, line[end + 1 if spaced else end :]

    def _walk(self, shape: bytes) -> Iterator[tuple[PrefixPart, re.Match[bytes]]]:
        """The parts of the prefix, from left to right."""
        position, after_program = 0, False
        for _ in range(_MOST_PARTS):
            found = self._any_part.match(shape, position) if position == 0 else None
            if not (found := found or self._any_part.match(shape, _skip_spaces(shape, position))):
                return
            part = self._parts[int((found.lastgroup or "")[1:])]
            match = compiled(part.pattern).match(shape, found.start()) or found
            # What follows a program's name and is no level is that program's message, even if it looks like a prefix.
            if after_program and "<level>" not in part.pattern:
                return
            yield part, match
            position, after_program = match.end(), "<program>" in part.pattern


class Prefixes(PrefixParser):
    def __init__(self, ruleset: PrefixRules, clock: Clock) -> None:
        super().__init__(ruleset.prefix_parts)
        self._time_readers = ruleset.time_readers
        self._clock = clock
        self._layouts = _layouts_of(self._parts, self._time_readers)
        self._anywhere = [(part.anywhere, part.pattern) for part in self._parts if part.anywhere]
        self._minutes: dict[bytes, float | None] = {}

    def layout(self, line: bytes) -> Layout:
        shape = line[:LINE_HEAD_BYTES].translate(MASK_DIGITS)
        layout = self._layouts.get(shape)
        if layout is None:
            if len(self._layouts) > MAX_CACHED_SHAPES:
                self._layouts.clear()
            layout = self._layouts[shape] = self._learn(shape)
        return layout

    def time(self, line: bytes, layout: Layout) -> float | None:
        stamp, within = layout.stamp, layout.within_minute
        if stamp is None:
            return None
        minute = line[stamp.start : within.start] + line[within.stop : stamp.stop] if within else line[stamp]
        try:
            time = self._minutes[minute]
        except KeyError:
            if len(self._minutes) > MAX_CACHED_SHAPES:
                self._minutes.clear()
            parts = {name: line[span] for name, span in layout.stamp_parts.items() if name != "second"}
            time = self._minutes[minute] = self._clock.read(parts)
        if time is None or within is None:
            return time
        if second := layout.stamp_parts.get("second"):
            if (seconds := int(line[second])) > 59:
                return None
            time += seconds
        return time + float(b"." + line[layout.fraction]) if layout.fraction else time

    def time_of(self, line: bytes) -> float | None:
        return self.time(line, self.layout(line))

    def _learn(self, shape: bytes) -> Layout:
        spans: dict[str, slice] = {}
        # Output is torn where ranks share a stream, so these parts are also read in the middle of a line.
        for hint, pattern in self._anywhere:
            if hint in shape and (matches := list(compiled(pattern).finditer(shape))):
                spans = _spans(matches[-1] if "<rank>" in pattern else matches[0]) | spans
        for _, match in self._walk(shape):
            spans = _spans(match) | spans
        stamp, parts = None, {}
        for reader in self._time_readers:
            if reader.hint in shape and (dated := compiled(reader.pattern).search(shape)):
                parts = _spans(dated)
                stamp = parts.pop("stamp")
                break
        speaker = {name: spans[name] for name in _SPEAKER_FIELDS if name in spans}
        fraction = parts.get("fraction")
        second = slice(stamp.start, fraction.start) if stamp and fraction else stamp
        fine = [span for span in (parts.get("second"), fraction) if span]
        within = slice(fine[0].start, fine[-1].stop) if fine else None
        uptime, unit = (spans["microseconds"], 1e-6) if "microseconds" in spans else (spans.get("uptime"), 1)
        return Layout(speaker, spans.get("tag"), stamp, second, parts, fraction, uptime, within, unit)


def _with_part(prefix: Prefix, part: PrefixPart, named: dict[str, str], message: int) -> Prefix:
    """The first writer stands, because whatever follows is that writer's own text and may quote another's prefix."""
    level = prefix.level
    if "level" in named and level != "error":
        level = _LEVELS.get(named["level"][0].upper(), level or "info")
    return Prefix(
        message=message,
        writer=prefix.writer or named.get("writer"),
        node=prefix.node or named.get("node"),
        dmesg=prefix.dmesg or part.dmesg,
        level=level,
        program=prefix.program or named.get("program"),
        topic=prefix.topic or named.get("topic"),
    )


def _skip_spaces(shape: bytes, position: int, until: int = MAX_PREFIX_BYTES) -> int:
    match = _SPACES.match(shape, position, until)
    return match.end() if match else position


@cache
def _any_of(parts: tuple[PrefixPart, ...]) -> re.Pattern[bytes]:
    """One pattern for all parts, whose last group names the part by its index."""
    return compiled("|".join(f"(?P<p{at}>{_NAMED_GROUP.sub('(?:', part.pattern)})" for at, part in enumerate(parts)))


@lru_cache(maxsize=4)
def _layouts_of(parts: tuple[PrefixPart, ...], time_readers: tuple[PrefixReader, ...]) -> dict[bytes, Layout]:
    """A layout depends on nothing but the patterns, so what one job teaches serves the next."""
    return {}


def _spans(match: re.Match[bytes]) -> dict[str, slice]:
    return {name: slice(*match.span(name)) for name, text in match.groupdict().items() if text}
