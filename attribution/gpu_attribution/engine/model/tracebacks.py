"""A traceback: the frames above an exception's line, and what became of the exception."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

# uncaught: it reached the top of the program, and ended the process.
# wrapped:  it ended a worker, and another exception's message carries it, as a DataLoader's or Ray's does.
# caught:   something printed it and kept control. The program may have given up next, or gone on.
# handled:  the program says that it goes on, or only a side thread ended.
# shutdown: a finalizer raised it, and Python ignored it.
Fate = Literal["uncaught", "wrapped", "caught", "handled", "shutdown"]
# How the next exception of a chain came about: `raise ... from` this one, or while this one was being handled.
Link = Literal["cause", "context"]


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    # The first line of its source, if the traceback shows it.
    code: str


class Traceback(NamedTuple):
    # The outermost first.
    frames: tuple[Frame, ...]
    fate: Fate
    # None for the last exception of a chain.
    link: Link | None = None

    @property
    def is_fatal(self) -> bool:
        return self.fate in ("uncaught", "wrapped") and self.link is None


@dataclass(frozen=True, kw_only=True)
class TracebackForms:
    """Patterns for the parts of a traceback. See engine/extract/tracebacks.py."""

    # Found in the line that opens a traceback.
    start: str
    # A frame's line, with the groups `file`, `line` and `function`. One pattern for each style of traceback.
    frames: tuple[str, ...]
    # A line among the frames that is neither a frame nor its source.
    decoration: str
    # The lines that join two exceptions of a chain.
    cause_link: str
    context_link: str
    # Each fate, with a pattern for the traceback's top: the line above it, its first line and its first frames.
    # The first that is found decides. A traceback that has none of them was caught.
    fates: tuple[tuple[Fate, str], ...]
