"""Appends each diagnosis to a file, as one line of JSON."""

import fcntl
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.safe_output import private_opener

_LINE_START = b'{"id":"'
_IDENTITY = re.compile(rb'\{"id":"\d+","created_at":"[^"]*"')


class JsonLines:
    def __init__(self, path: Path) -> None:
        self._path = path

    def publish(self, records: Sequence[Mapping[str, Any]]) -> None:
        lines = [json.dumps(record, separators=(",", ":")).encode() + b"\n" for record in records]
        try:
            with open(self._path, "a+b", opener=private_opener) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                # A writer that was killed may have written lines that are now offered again.
                written = {_identity(line) for line in _last_lines(file, len(lines) + 100)}
                file.write(b"".join(line for line in lines if _identity(line) not in written))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise BackendError(f"{self._path}: {error.strerror}") from error

    def check(self) -> Iterator[Check]:
        path = self._path
        if path.exists():
            writable = path.is_file() and os.access(path, os.W_OK)
        else:
            writable = path.parent.is_dir() and os.access(path.parent, os.W_OK)
        if writable:
            yield Check("output jsonl", "ok", f"{path} can be written")
        else:
            yield Check("output jsonl", "failed", f"{path} cannot be written", "Create its folder, for this user.")


def _identity(line: bytes) -> bytes:
    match = _IDENTITY.match(line)
    return match[0] if match else line


def _last_lines(file: BinaryIO, count: int) -> list[bytes]:
    """Returns the file's last whole lines, and cuts off any half line that a killed writer left."""
    size = file.seek(0, os.SEEK_END)
    tail, start = b"", size
    while start and tail.count(b"\n") <= count:
        end, start = start, max(0, start - max(2**16, len(tail)))
        tail = os.pread(file.fileno(), end - start, start) + tail
    *lines, partial_line = tail.split(b"\n")
    if partial_line and _LINE_START.startswith(partial_line[: len(_LINE_START)]):
        file.truncate(size - len(partial_line))
    elif partial_line:
        file.write(b"\n")
    return lines
