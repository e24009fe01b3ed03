"""Parses a line's prefix: where the line came from, when, at what level, and where its message starts.

A prefix is a sequence of parts, which are matched from left to right. The ruleset supplies their patterns.

    3: [rank27]:[E304 10:14:22.120 ProcessGroupNCCL.cpp:632] Watchdog caught collective operation timeout
    |  |        |                                            the message
    |  |        level and time
    |  rank
    task

There are two results. A `Prefix` holds values, which decide whether a match is a report. A `Layout` holds only slices.
The patterns treat all digits alike, so one cached layout gives the rank and the time of all lines of a shape.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Literal, NamedTuple

from gpu_attribution.engine.text import patterns
from gpu_attribution.engine.text.clock import Clock
from gpu_attribution.engine.text.patterns import MASK_DIGITS, MAX_CACHED_SHAPES, compiled, group_spans

# A line's origin and time are looked for in its head. Its message may start further in.
LINE_HEAD_BYTES = 192
MAX_PREFIX_BYTES = 768
# The writer of a line that the kernel logged.
KERNEL = "kernel"

Level = Literal["info", "warning", "error"]

_ORIGIN_FIELDS = ("node", "rank", "task", "pid")
_MAX_PARTS = 16
# A level is known by its first letter. Fatal, critical and severe count as errors.
_LEVELS: dict[str, Level] = {"W": "warning", "E": "error", "F": "error", "C": "error", "S": "error"}
_SPACES = re.compile(rb"[ \t]*")


@dataclass(frozen=True, kw_only=True)
class PrefixReader:
    """One form of timestamp in a line's head. Its pattern must treat all digits alike."""

    name: str
    pattern: str
    # Bytes that the head must hold. Testing for them spares running the pattern on most lines.
    hint: bytes = b""


@dataclass(frozen=True)
class PrefixPart:
    """One part of a line's prefix. Its pattern must treat all digits alike.

    Its groups may name the line's origin (`node`, `rank`, `task`, `pid`, and `tag` for the text that marks all lines of
    that origin), the kernel's `uptime` or its `microseconds`, a `host` that need not be a node, and a Prefix's
    `writer`, `level`, `program` and `topic`.
    """

    name: str
    pattern: str
    # Whether a launcher or a log shipper adds it to every line, rather than the program itself.
    label: bool = False
    # Whether the kernel's log prints it. A program may print a time in the same form.
    dmesg: bool = False
    # If set, the origin is also read from the middle of a line that holds these bytes.
    anywhere: bytes = b""


class Layout(NamedTuple):
    """Where the fields of the prefix lie in all lines of one shape."""

    # Any of node, rank, task and pid.
    origin: dict[str, slice]
    # The text that marks every line of this origin, such as `[rank27]:`.
    tag: slice | None
    stamp: slice | None
    # The timestamp's groups, such as `hour` and `fraction`.
    stamp_parts: dict[str, slice]
    # The timestamp without its fraction of a second.
    whole_seconds: slice | None
    fraction: slice | None
    # The seconds with their fraction. The rest of the timestamp is the same for all lines of one minute.
    within_minute: slice | None
    uptime: slice | None
    # Seconds in one unit of the uptime: /dev/kmsg counts microseconds.
    uptime_unit: float

    def uptime_of(self, line: bytes) -> float | None:
        return float(line[self.uptime]) * self.uptime_unit if self.uptime else None

    def tag_of(self, line: bytes) -> bytes:
        return line[self.tag] if self.tag else b""

    def node_of(self, line: bytes) -> str | None:
        span = self.origin.get("node")
        return line[span].decode(errors="replace") if span else None


class Prefix(NamedTuple):
    """What the prefix of one line says."""

    # The offset at which the message starts.
    message: int = 0
    # The sender that a system log recorded. Nothing in the message can change it.
    writer: str | None = None
    node: str | None = None
    # Whether the line has a timestamp in the form that `dmesg` prints.
    dmesg: bool = False
    level: Level | None = None
    # The name that a program gave itself, as in `wandb: `, and a word in brackets, as in `[eval]`.
    program: str | None = None
    topic: str | None = None

    @property
    def is_system_log(self) -> bool:
        return self.dmesg or self.writer is not None

    @property
    def is_kernel(self) -> bool:
        return self.writer == KERNEL or (self.dmesg and self.writer is None)


class PrefixParser:
    """Parses everything but the value of the timestamp, which needs a clock."""

    def __init__(self, parts: tuple[PrefixPart, ...]) -> None:
        self._parts = parts
        self._any_part = patterns.compile_any(tuple(part.pattern for part in parts))

    def prefix(self, line: bytes) -> Prefix:
        return self.partial_prefixes(line)[-1]

    def partial_prefixes(self, line: bytes, until: int = MAX_PREFIX_BYTES) -> list[Prefix]:
        """The empty prefix, then the prefix up to each part that ends by the offset `until`.

        A program's own wording may start after any of these, as `srun: error: ` does before what looks like a level.
        """
        shape = line[:MAX_PREFIX_BYTES].translate(MASK_DIGITS)
        found = [Prefix(_skip_spaces(shape, 0, until))]
        for part, match in self._match_parts(shape):
            if match.end() > until:
                break
            groups = {name: line[span].decode(errors="replace") for name, span in group_spans(match).items()}
            found.append(_extend(found[-1], part, groups, _skip_spaces(shape, match.end(), until)))
        return found

    def split_label(self, line: bytes) -> tuple[bytes, bytes | None, bytes]:
        """Returns the label that launchers and log shippers added (without times), the host in it, and the rest."""
        labels, host, end = [], None, 0
        for part, match in self._match_parts(line[:LINE_HEAD_BYTES].translate(MASK_DIGITS)):
            # Indentation after a label belongs to the program's text, unless it only pads a number.
            is_indented = match.start() > end + bool(end) and not match[0][:1].isdigit()
            if not part.label or is_indented:
                break
            spans, end = group_spans(match), match.end()
            if "writer" in spans:
                labels += [line[spans[name]] for name in ("node", "writer") if name in spans]
            elif part.name != "timestamp":
                labels.append(line[match.start() : end].strip())
            host = host or next((line[spans[name]] for name in ("node", "host") if name in spans), None)
        if end and line[end - 1 : end] != b" " and line[end : end + 1] == b" ":
            end += 1
        return b" ".join(labels), host, line[end:]

    def find_layout(self, time_readers: tuple[PrefixReader, ...], shape: bytes) -> Layout:
        spans: dict[str, slice] = {}
        # Lines run together where ranks share a stream, so some parts are also read in the middle of a line.
        for part in self._parts:
            if part.anywhere and part.anywhere in shape and (matches := list(compiled(part.pattern).finditer(shape))):
                spans = group_spans(matches[-1] if "<rank>" in part.pattern else matches[0]) | spans
        for _, match in self._match_parts(shape):
            spans = group_spans(match) | spans
        stamp, stamp_parts = None, {}
        for reader in time_readers:
            if reader.hint in shape and (dated := compiled(reader.pattern).search(shape)):
                stamp_parts = group_spans(dated)
                stamp = stamp_parts.pop("stamp")
                break
        fraction = stamp_parts.get("fraction")
        seconds = [span for span in (stamp_parts.get("second"), fraction) if span]
        return Layout(
            origin={name: spans[name] for name in _ORIGIN_FIELDS if name in spans},
            tag=spans.get("tag"),
            stamp=stamp,
            stamp_parts=stamp_parts,
            whole_seconds=slice(stamp.start, fraction.start) if stamp and fraction else stamp,
            fraction=fraction,
            within_minute=slice(seconds[0].start, seconds[-1].stop) if seconds else None,
            uptime=spans.get("microseconds") or spans.get("uptime"),
            uptime_unit=1e-6 if "microseconds" in spans else 1,
        )

    def _match_parts(self, shape: bytes) -> Iterator[tuple[PrefixPart, re.Match[bytes]]]:
        """The parts of the prefix, from left to right."""
        position, after_program = 0, False
        for _ in range(_MAX_PARTS):
            found = self._any_part.match(shape) if position == 0 else None
            found = found or self._any_part.match(shape, _skip_spaces(shape, position))
            if not found:
                return
            part = self._parts[patterns.matched_index(found)]
            match = compiled(part.pattern).match(shape, found.start()) or found
            # After a program's name, anything but a level is that program's message, even if it looks like a prefix.
            if after_program and "<level>" not in part.pattern:
                return
            yield part, match
            position, after_program = match.end(), "<program>" in part.pattern


class Prefixes(PrefixParser):
    """Adds cached layouts, and the values of timestamps."""

    def __init__(self, parts: tuple[PrefixPart, ...], time_readers: tuple[PrefixReader, ...], clock: Clock) -> None:
        super().__init__(parts)
        self._clock = clock
        self._layout_of_shape = _layout_finder(parts, time_readers)
        # The time at the start of each minute, by its text. `lru_cache` would have to take the layout as a key too.
        self._minutes: dict[bytes, float | None] = {}

    def layout(self, line: bytes) -> Layout:
        return self._layout_of_shape(line[:LINE_HEAD_BYTES].translate(MASK_DIGITS))

    def time_of(self, line: bytes, layout: Layout | None = None) -> float | None:
        """The line's time in seconds since the epoch. Pass its layout if that is at hand."""
        layout = layout or self.layout(line)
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


def _extend(prefix: Prefix, part: PrefixPart, groups: dict[str, str], message: int) -> Prefix:
    """Adds one part. The first writer wins, because what follows is its own text and may quote another's prefix."""
    level = prefix.level
    if "level" in groups and level != "error":
        level = _LEVELS.get(groups["level"][0].upper(), level or "info")
    return Prefix(
        message=message,
        writer=prefix.writer or groups.get("writer"),
        node=prefix.node or groups.get("node"),
        dmesg=prefix.dmesg or part.dmesg,
        level=level,
        program=prefix.program or groups.get("program"),
        topic=prefix.topic or groups.get("topic"),
    )


def _skip_spaces(shape: bytes, position: int, until: int = MAX_PREFIX_BYTES) -> int:
    match = _SPACES.match(shape, position, until)
    return match.end() if match else position


@lru_cache(maxsize=4)
def _layout_finder(parts: tuple[PrefixPart, ...], readers: tuple[PrefixReader, ...]) -> Callable[[bytes], Layout]:
    """A layout depends only on the patterns, so all jobs share one cache."""
    return lru_cache(MAX_CACHED_SHAPES)(partial(PrefixParser(parts).find_layout, readers))
