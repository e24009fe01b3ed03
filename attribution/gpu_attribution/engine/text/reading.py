"""Reads a log as it was saved, and yields blocks of clean UTF-8 text.

Cleaning removes NUL bytes, byte-order marks, terminal escapes and Windows line ends, and shortens huge lines. A lone
carriage return is kept: it separates the redraws of a progress bar, and each redraw counts as a line.
"""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Protocol

# How much of a file is inspected to tell what kind of file it is, and how much of a log to tell its format.
PEEK_BYTES = 4096
HEAD_BYTES = 16 * 1024
# Only the two ends of a longer line are read, so that no line takes unbounded memory or time.
MAX_LINE_BYTES = 4 * 1024 * 1024

# The first block is small, so that frequent `note` signatures reach their limit before prefetching starts.
_FIRST_BLOCK_BYTES = 256 * 1024
_TERMINAL_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][A-B0-2]|[=>78M])")
_RETURNS_AT_END = re.compile(rb"(?<!\r)\r+\n")
# The first bytes of a Windows line end, a terminal escape and a byte-order mark.
_NEEDS_CLEANING = b"\r\x1b\xef"
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_LONE_NUL = re.compile(rb"\0(?<!\0\0)(?!\0)")
_NOT_TEXT = bytes(set(range(32)) - set(b"\0\a\b\t\n\v\f\r\x1b"))
# The first bytes of common binary files.
_MAGIC = (b"\x7fELF", b"PK\x03\x04", b"\x89PNG", b"\x89HDF", b"\x93NUMPY", b"LPKSHHRH", b"SQLite format", b"%PDF")


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class ReadStatus(Protocol):
    """Where the readers here record their progress and any error. A `Source` is one."""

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


def read_all(stream: PeekableStream, max_bytes: int) -> bytes:
    data = stream.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise OSError(f"larger than the limit of {max_bytes // 2**20} MiB")
    return data + stream.read(1)  # one more read raises the error, if one cut the stream short


def decode(data: bytes) -> str:
    """Decodes UTF-16 if a byte-order mark says so, and UTF-8 otherwise."""
    return data.decode("utf-16" if data.startswith(_UTF16_MARKS) else "utf-8-sig", errors="replace")


def is_binary(head: bytes) -> bool:
    """Whether a file that starts with these bytes is not text. Runs of NUL are allowed: a crash leaves them in logs."""
    if head.startswith(_UTF16_MARKS):
        return False
    content = head.replace(b"\0", b"")
    controls = len(content) - len(content.translate(None, _NOT_TEXT))
    return head.startswith(_MAGIC) or controls > 8 + 0.05 * len(content) or _has_many_lone_nuls(head)


def _has_many_lone_nuls(head: bytes) -> bool:
    """UTF-16 without a byte-order mark has a NUL in every other byte, and so is refused as binary."""
    return len(_LONE_NUL.findall(head)) > 8 + len(head) / 4


def read_blocks(stream: Readable, status: ReadStatus, size: int) -> Iterator[bytes]:
    """Yields clean blocks; the last ends with a newline. After an error, the blocks before it remain valid."""
    raw = read_raw(stream, status, min(size, MAX_LINE_BYTES))
    return _clean_blocks(_shorten_long_lines(as_utf8(raw, status), status))


def read_raw(stream: Readable, status: ReadStatus, size: int) -> Iterator[bytes]:
    """Yields the bytes as they were saved. An error ends the blocks, and is recorded on `status`."""
    while True:
        try:
            block = stream.read(size if status.bytes_read >= _FIRST_BLOCK_BYTES else min(size, _FIRST_BLOCK_BYTES))
        except OSError as error:
            status.error = error.strerror or str(error)
            return
        if not block:
            return
        status.bytes_read += len(block)
        yield block


def as_utf8(blocks: Iterator[bytes], status: ReadStatus) -> Iterator[bytes]:
    """Converts UTF-16 that has a byte-order mark. Without the mark, it yields nothing and records an error."""
    head, blocks = peek_head(blocks, PEEK_BYTES)
    if head.startswith(_UTF16_MARKS):
        return (text.encode() for text in codecs.iterdecode(blocks, "utf-16", errors="replace"))
    if _has_many_lone_nuls(head):
        status.error = "not text; save it as UTF-8, or as UTF-16 with a byte-order mark"
        return iter(())
    return blocks


def peek_head(blocks: Iterator[bytes], size: int = HEAD_BYTES) -> tuple[bytes, Iterator[bytes]]:
    """Returns the first `size` bytes, and an iterator that still yields all the blocks."""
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
    """Joins lines into clean blocks of about `size` bytes."""
    batch = bytearray()
    for line in lines:
        batch += line + b"\n"
        if len(batch) >= size:
            yield _clean(bytes(batch))
            batch.clear()
    if batch:
        yield _clean(bytes(batch))


def _shorten_long_lines(blocks: Iterator[bytes], status: ReadStatus) -> Iterator[bytes]:
    """Drops NUL bytes, and the middle of each line that is still over MAX_LINE_BYTES."""
    half = MAX_LINE_BYTES // 2
    # The first half of the current line is yielded as it comes. Of the rest, `tail` keeps the last half.
    yielded, tail = 0, bytearray()
    for block in blocks:
        if b"\0" in block:
            block = b"" if block == bytes(len(block)) else block.translate(None, b"\0")
        end = _first_line_end(block)
        if tail or yielded + end > half:
            room = half - yielded
            yield block[:room]
            tail += memoryview(block)[room:end]
            yielded = half
            if len(tail) > half:
                del tail[:-half]
                limit = f"{MAX_LINE_BYTES / 2**20:g} MiB"
                status.error = status.error or f"a line is longer than the limit of {limit}; only its ends were read"
            if end == len(block):
                continue
            yield bytes(tail)
            block, end = block[end:], 0
            tail.clear()
        if end == len(block):
            yielded += end
            yield block
            continue
        newline = block.rfind(b"\n")
        last_line = max(newline, block.rfind(b"\r", newline + 1)) + 1
        yielded = min(half, len(block) - last_line)
        tail += block[last_line + half :]
        yield block[: last_line + half]
    yield bytes(tail)


def _first_line_end(block: bytes) -> int:
    newline = block.find(b"\n")
    end = len(block) if newline < 0 else newline
    redraw = block.find(b"\r", 0, end)
    return end if redraw < 0 else redraw


def _clean_blocks(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """An escape or a line end may span two blocks, so an unfinished line that needs cleaning is held back."""
    held: list[bytes] = []
    held_size, ends_with_newline = 0, True
    for block in filter(None, blocks):
        ends_with_newline = block.endswith(b"\n")
        if not held_size and not any(byte in block for byte in _NEEDS_CLEANING):
            yield block
            continue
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
    if not ends_with_newline:
        yield _clean(b"".join([*held, b"\n"]))


def _clean(lines: bytes) -> bytes:
    if b"\0" in lines:
        lines = lines.replace(b"\0", b"")
    if b"\xef" in lines:
        lines = lines.replace(codecs.BOM_UTF8, b"")
    if b"\x1b" in lines:
        lines = _TERMINAL_ESCAPE.sub(b"", lines)
    if b"\r" in lines:
        lines = lines.replace(b"\r\n", b"\n")
        if b"\r\n" in lines:
            lines = _RETURNS_AT_END.sub(b"\n", lines)
    return lines
