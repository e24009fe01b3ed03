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
from gpu_attribution.blueprint.core.private_files import private_opener

_START = b'{"id":"'
_STAMP = re.compile(rb'\{"id":"\d+","created_at":"[^"]*"')


class JsonLines:
    def __init__(self, path: Path) -> None:
        self._path = path

    def publish(self, records: Sequence[Mapping[str, Any]]) -> None:
        lines = [json.dumps(record, separators=(",", ":")).encode() + b"\n" for record in records]
        try:
            with open(self._path, "a+b", opener=private_opener) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                written = {_stamp(line) for line in _last_lines(file, len(lines) + 100)}
                file.write(b"".join(line for line in lines if _stamp(line) not in written))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise BackendError(f"{self._path}: {error.strerror}") from error

    def check(self) -> Iterator[Check]:
        if self._path.is_file() if self._path.exists() else self._path.parent.is_dir():  # noqa: SIM102
            if os.access(self._path if self._path.exists() else self._path.parent, os.W_OK):
                yield Check("output jsonl", "ok", f"{self._path} can be written")
                return
        yield Check("output jsonl", "failed", f"{self._path} cannot be written", "Create its folder, for this user.")


def _stamp(line: bytes) -> bytes:
    return match[0] if (match := _STAMP.match(line)) else line


def _last_lines(file: BinaryIO, count: int) -> list[bytes]:
    """A writer that was killed may have left whole lines that it is offered again, and half a line, which is cut."""
    size = file.seek(0, os.SEEK_END)
    tail, start = b"", size
    while start and tail.count(b"\n") <= count:
        end, start = start, max(0, start - max(2**16, len(tail)))
        tail = os.pread(file.fileno(), end - start, start) + tail
    *lines, torn = tail.split(b"\n")
    if torn and _START.startswith(torn[: len(_START)]):
        file.truncate(size - len(torn))
    elif torn:
        file.write(b"\n")
    return lines
