"""Makes plain UTF-8 lines out of a log as it was saved, and cuts them into chunks."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Protocol

PEEK_BYTES = 4096
HEAD_BYTES = 16 * 1024
# Of a longer line only the two ends are read, so that no line takes unbounded memory or time.
MAX_LINE_BYTES = 4 * 1024 * 1024

# What the start of a log has plenty of is no longer searched for when threads begin to work ahead.
_FIRST_BLOCK = 256 * 1024
_TERMINAL_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][A-B0-2]|[=>78M])")
_RETURNS_AT_END = re.compile(rb"(?<!\r)\r+\n")
_NEEDS_CLEANING = b"\r\x1b\xef"
_NOT_TEXT = bytes(set(range(32)) - set(b"\0\a\b\t\n\v\f\r\x1b"))
_BINARY_MAGIC = (
    b"\x7fELF",
    b"PK\x03\x04",
    b"\x89PNG",
    b"\x89HDF",
    b"\x93NUMPY",
    b"LPKSHHRH",
    b"SQLite format",
    b"%PDF",
)


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class ReadStatus(Protocol):
    bytes_read: int
    error: str | None


class PeekableStream:
    """A stream whose first bytes, `head`, can be inspected without consuming them.

    An OSError is raised only after everything that could be read before it has been returned.
    """

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._error: OSError | None = None
        self.head = self._unread = self._read_up_to(PEEK_BYTES)

    def read(self, size: int, /) -> bytes:
        data, self._unread = self._unread[:size], self._unread[size:]
        data += self._read_up_to(size - len(data))
        if self._error and size and not data:
            raise self._error
        return data

    def _read_up_to(self, size: int) -> bytes:
        parts = []
        try:
            while size > 0 and not self._error and (part := self._read(size)):
                parts.append(part)
                size -= len(part)
        except OSError as error:
            self._error = error
        return b"".join(parts)


def wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head.find(0, 0, 256) < 0:
        return None
    even, odd = head[:256:2], head[1:256:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if len(head) >= 8 and zeros.count(0) > 0.8 * len(zeros) and 0 not in letters:
            return encoding
    return None


def decode(data: bytes) -> str:
    return data.decode(wide_encoding(data) or "utf-8-sig", errors="replace")


def is_binary(head: bytes) -> bool:
    """Runs of zeros do not count: a crash leaves them in good logs."""
    if wide_encoding(head):
        return False
    content = head.replace(b"\0", b"")
    controls = len(content) - len(content.translate(None, _NOT_TEXT))
    return head.startswith(_BINARY_MAGIC) or controls > 8 + 0.05 * len(content)


def read_blocks(stream: Readable, source: ReadStatus, size: int) -> Iterator[bytes]:
    """Clean blocks, the last ending a line. An error is noted on `source`, and what came before it is kept."""
    raw = read_raw(stream, source, min(size, MAX_LINE_BYTES))
    return _cleaned(_without_middles(as_utf8(raw), source))


def _without_middles(blocks: Iterator[bytes], source: ReadStatus) -> Iterator[bytes]:
    """Shortens the lines that are too long. Each redraw of a progress bar is a line, and zeros do not count."""
    half = MAX_LINE_BYTES // 2
    # Of the line under way: how much has been passed on, and the end of the rest.
    passed, held = 0, bytearray()
    for block in blocks:
        if b"\0" in block:
            block = b"" if block == bytes(len(block)) else block.translate(None, b"\0")
        end = _first_line_end(block)
        if held or passed + end > half:
            room = half - passed
            yield block[:room]
            held += memoryview(block)[room:end]
            passed = half
            if len(held) > half:
                del held[:-half]
                limit = f"{MAX_LINE_BYTES / 2**20:g} MiB"
                source.error = source.error or f"a line is longer than the limit of {limit}; only its ends were read"
            if end == len(block):
                continue
            yield bytes(held)
            block, end = block[end:], 0
            held.clear()
        if end == len(block):
            passed += end
            yield block
            continue
        newline = block.rfind(b"\n")
        start = max(newline, block.rfind(b"\r", newline + 1)) + 1
        passed = min(half, len(block) - start)
        held += block[start + half :]
        yield block[: start + half]
    yield bytes(held)


def _first_line_end(block: bytes) -> int:
    newline = block.find(b"\n")
    end = len(block) if newline < 0 else newline
    return end if (redraw := block.find(b"\r", 0, end)) < 0 else redraw


def _cleaned(blocks: Iterator[bytes]) -> Iterator[bytes]:
    held: list[bytes] = []
    held_size, ended = 0, True
    for block in filter(None, blocks):
        ended = block.endswith(b"\n")
        if not held_size and not any(byte in block for byte in _NEEDS_CLEANING):
            yield block
            continue
        # An escape or a line end may lie across two blocks, so only whole lines are cleaned.
        cut = block.rfind(b"\n") + 1
        if not cut and held_size + len(block) > MAX_LINE_BYTES:
            cut = block.rfind(b"\r", 0, -1) + 1 or len(block)
        elif cut and not any(byte in block[cut:] for byte in _NEEDS_CLEANING):
            cut = len(block)
        if cut:
            yield _clean(b"".join([*held, memoryview(block)[:cut]]))
            held, held_size = [], 0
        held.append(block[cut:])
        held_size += len(block) - cut
    if not ended:
        yield _clean(b"".join([*held, b"\n"]))


def peek_head(blocks: Iterator[bytes], size: int = HEAD_BYTES) -> tuple[bytes, Iterator[bytes]]:
    """The start of a log, and the log with its start put back."""
    taken: list[bytes] = []
    for block in blocks:
        taken.append(block)
        if sum(map(len, taken)) >= size:
            break
    return b"".join(block[:size] for block in taken)[:size], chain(taken, blocks)


def split_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for block in blocks:
        *lines, rest = (rest + block).split(b"\n")
        yield from lines
        if len(rest) > MAX_LINE_BYTES:
            yield rest
            rest = b""


def join_lines(lines: Iterable[bytes], size: int) -> Iterator[bytes]:
    batch = bytearray()
    for line in lines:
        batch += line + b"\n"
        if len(batch) >= size:
            yield _clean(bytes(batch))
            batch.clear()
    if batch:
        yield _clean(bytes(batch))


def read_raw(stream: Readable, source: ReadStatus, size: int) -> Iterator[bytes]:
    while True:
        try:
            block = stream.read(size if source.bytes_read >= _FIRST_BLOCK else min(size, _FIRST_BLOCK))
        except OSError as error:
            source.error = error.strerror or str(error)
            return
        if not block:
            return
        source.bytes_read += len(block)
        yield block


def as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    head, blocks = peek_head(blocks, 256)
    if encoding := wide_encoding(head):
        return (text.encode() for text in codecs.iterdecode(blocks, encoding, errors="replace"))
    return blocks


def _clean(lines: bytes) -> bytes:
    if b"\0" in lines:
        lines = lines.replace(b"\0", b"")
    if b"\xef" in lines:
        lines = lines.replace(codecs.BOM_UTF8, b"")
    if b"\x1b" in lines:
        lines = _TERMINAL_ESCAPE.sub(b"", lines)
    if b"\r" in lines:
        lines = lines.replace(b"\r\n", b"\n")
        lines = _RETURNS_AT_END.sub(b"\n", lines) if b"\r\n" in lines else lines
    return lines
