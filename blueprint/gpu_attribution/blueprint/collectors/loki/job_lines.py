"""Dates a job's output without touching it: Loki's times go on lines of their own, below the lines that they date.

A time put inside a line would unseat launcher labels and signatures that begin a line. And output is buffered, so Loki
knows only by when a line had been printed. Dated any closer, the steps that a dying process flushes would look like
training that outlived the fault.
"""

import re

from gpu_attribution.blueprint.collectors.loki.times import SECOND, rfc3339
from gpu_attribution.engine.text.patterns import MASK_DIGITS, compiled
from gpu_attribution.engine.text.prefix import LINE_HEAD_BYTES
from gpu_attribution.rules.parsers.timestamps import TIME_READERS

# Long enough that no time comes between a process's last error and what it flushes on exit.
_INTERVAL = 30 * SECOND
_PAUSE = SECOND // 2
# What signatures read together with the line above: blank and indented lines, and the joints of a traceback.
_CONTINUATION = re.compile(r"\s|$|Traceback \(|The above exception|During handling")


class JobLineDater:
    """Takes the entries of one log, newest first."""

    def __init__(self) -> None:
        self._dated_at: int | None = None
        self._below = (0, "")

    def render(self, time: int, text: str) -> str:
        (next_time, next_text), self._below = self._below, (time, text)
        if self._dated_at is not None:
            read_together = next_time - time < _PAUSE and _CONTINUATION.match(next_text)
            if self._dated_at - time < _INTERVAL or read_together:
                return f"{text}\n"
        self._dated_at = time
        return f"{text}\n" if _is_dated(text.rpartition("\n")[2]) else f"{text}\n-- {rfc3339(time)} --\n"


def _is_dated(line: str) -> bool:
    shape = line[:LINE_HEAD_BYTES].encode(errors="replace").translate(MASK_DIGITS)
    return any(reader.hint in shape and compiled(reader.pattern).search(shape) for reader in TIME_READERS)
