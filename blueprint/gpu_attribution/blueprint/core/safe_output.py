"""Guards output that quotes logs: no control characters reach a terminal, and other users cannot read new files."""

import io
import os
import sys
from pathlib import Path
from typing import TextIO

from gpu_attribution.engine.text.wording import terminal_safe


class _Guarded(io.TextIOWrapper):
    def __init__(self, stream: io.TextIOWrapper) -> None:
        # A log may hold what the locale cannot print.
        stream.reconfigure(errors="replace", write_through=True)
        super().__init__(
            stream.buffer, stream.encoding, "replace", line_buffering=stream.line_buffering, write_through=True
        )
        self.plain = stream

    def write(self, text: str, /) -> int:
        return super().write(terminal_safe(text) if isinstance(text, str) else text)


def guard() -> None:
    """Replaces control characters in all that is written to standard output and error from now on."""
    for name in ("stdout", "stderr"):
        if type(stream := getattr(sys, name)) is io.TextIOWrapper:
            setattr(sys, name, _Guarded(stream))


def unguarded(stream: TextIO) -> TextIO:
    """The stream underneath, for the command's own colours and progress bars."""
    return stream.plain if isinstance(stream, _Guarded) else stream


def private_opener(path: str | Path, flags: int) -> int:
    """An `opener` for `open`. Only its owner can read a new file; an existing file keeps its mode."""
    return os.open(path, flags, 0o600)
