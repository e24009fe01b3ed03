"""Parses `py-spy dump`, as text or JSON, into the stack of each process's main thread."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from gpu_attribution.engine.model.artifacts import ArtifactReader, PrintoutLine, PrintoutReader
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.text.reading import decode
from gpu_attribution.rules.parsers.tools.json_documents import HEADING, read_documents

_MAIN_THREAD = "MainThread"
_SCRIPT_HEADING = r"### py-spy dump: pid (?P<pid>\d{1,9}), parent (?P<parent>\d{1,9}), rank (?P<rank>\d{1,9})\b"
_PROCESS = r"Process (?P<pid>\d{1,9}): "
_PYTHON_PROCESS = rf"{_PROCESS}\S{{0,200}}python"
_PARENT = r"Parent Process (?P<parent>\d{1,9}): "
_VERSION = r"Python v\d\.\d+\.\S+(?: \(|$)"
_THREAD = r'Thread (?P<id>\d{1,9}|0x[0-9A-F]+) \((?P<state>idle|active|active\+gil)\)(?:: "(?P<name>.*)")?$'
_FRAME = r"(?P<function>(?!\w+: )\S.{0,1500}) \((?P<file>[^()]{1,400}?)(?::(?P<line>\d{1,9}))?\)$"
_VALUE = r"""(?:Arguments|Locals):$|\w+: (?:[-<"\[{(\d]|None|True|False)"""
_NAMES_A_PROCESS = tuple(map(re.compile, (_SCRIPT_HEADING, _PROCESS, _PARENT)))
_THREAD_LINE, _FRAME_LINE = re.compile(_THREAD), re.compile(_FRAME)
_PYTHON_FILE = re.compile(r"\.pyx?$|^<|(?:^|/)[^./]+$")
_NATIVE_FUNCTION = re.compile(r"^0x|::")
_VALUES_HEADING = re.compile(rb" {8}(?:Arguments|Locals):\s*")
_JSON_START = r'\[\s*\{\s*"pid": ?\d+,\s*"thread_id"'

# A file begins with a dump if this is among its first lines.
DUMP_START = r"(?:Process \d+: .*\n)?(?:Python v\d.*\n(?:Parent Process .*\n)?\s*)?Thread \w+ \((?:idle|active)"


class Frame(NamedTuple):
    function: str
    file: str
    line: int | None

    @property
    def name(self) -> str:
        """The function without its class, which only newer versions of py-spy print."""
        return self.function.rpartition(".")[2]

    def __str__(self) -> str:
        return f"{self.function} ({self.file}{f':{self.line}' if self.line else ''})"


@dataclass(frozen=True, kw_only=True)
class ProcessStack:
    """Where one process's main thread stood. Frames are listed from the innermost."""

    frames: tuple[Frame, ...]
    # With --native: the frames of compiled code that the innermost Python frame had called.
    native: tuple[Frame, ...]
    is_idle: bool
    # The line of each of `frames` in its file.
    lines: Sequence[int]
    pid: int | None = None
    parent: int | None = None
    rank: int | None = None
    # The line above a JSON dump, which may name its rank.
    heading: str = ""


@dataclass(frozen=True)
class StackFile:
    """The dumps in one file of JSON."""

    stacks: tuple[ProcessStack, ...]


class _Thread(NamedTuple):
    is_main: bool
    is_idle: bool
    frames: list[tuple[int, Frame]]


@lru_cache(maxsize=4096)
def _parse_frame(text: str) -> Frame | None:
    """It is cached so that thousands of ranks with the same stack share its frames."""
    match = _FRAME_LINE.match(text)
    return Frame(match["function"], match["file"], int(match["line"] or 0) or None) if match else None


def _main_stack(threads: Sequence[_Thread], **identity: Any) -> ProcessStack | None:
    """If py-spy names no thread, the main one is the one that `threading` did not start."""
    own = [each for each in threads if each.frames and all(f.name != "_bootstrap_inner" for _, f in each.frames)]
    main = next((each for each in threads if each.is_main), own[0] if own else None)
    python = [(line, frame) for line, frame in main.frames if _is_python(frame)] if main else []
    if not (main and python):
        return None
    native = tuple(frame for _, frame in main.frames[: main.frames.index(python[0])])
    lines, frames = zip(*python, strict=True)
    return ProcessStack(frames=frames, native=native, is_idle=main.is_idle, lines=lines, **identity)


def _is_python(frame: Frame) -> bool:
    return bool(frame.line and _PYTHON_FILE.search(frame.file) and not _NATIVE_FUNCTION.search(frame.function))


def _read_text(lines: Sequence[PrintoutLine]) -> ProcessStack | None:
    identity: dict[str, int] = {}
    threads: list[_Thread] = []
    for number, line in lines:
        text = line.strip()
        if thread := _THREAD_LINE.match(text):
            is_main = thread["name"] == _MAIN_THREAD or thread["id"] == str(identity.get("pid"))
            threads.append(_Thread(is_main, thread["state"] == "idle", []))
        elif not threads:
            for match in filter(None, (pattern.match(text) for pattern in _NAMES_A_PROCESS)):
                identity |= {name: int(value) for name, value in match.groupdict().items()}
        elif frame := _parse_frame(text):
            threads[-1].frames.append((number, frame))
    return _main_stack(threads, **identity)


# The lookahead names the lines that a dump has only once, so that the next dump begins where one of them repeats.
READER = PrintoutReader(
    name="py_spy",
    triggers=("### py-spy dump", r"Process \d+: \S*python", r"Python v\d\.", r"Thread \w+ \((?:idle|active)"),
    opens=rf'(?=[#PT])(?:(?=.*?(?P<unit>^###|^Process|^Python|"{_MAIN_THREAD}"$)))?'
    rf"(?:### py-spy dump: |Process \d+: \S{{0,200}}python|{_VERSION}|{_THREAD})",
    holds=rf"$|-{{10}}|{_PARENT}|{_FRAME}|{_VALUE}",
    keeps=rf"{_PARENT}|{_FRAME}",
    dated_by="^### py-spy",
    read=_read_text,
)


def without_values(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Empties the lines that --locals adds. A variable may hold anything, such as an old error or a step's number."""
    in_values = False
    for line in lines:
        in_values = bool(_VALUES_HEADING.fullmatch(line)) or (in_values and line.startswith(b" " * 12))
        yield b"" if in_values else line


def _read_traces(traces: list[dict[str, Any]], number: int, heading: str) -> ProcessStack | None:
    threads = []
    # The JSON lists threads in the opposite order to the text.
    for trace in reversed(traces):
        texts = (f"{f['name']} ({f.get('short_filename') or f['filename']}:{f['line']})" for f in trace["frames"])
        frames = [(number, frame) for frame in map(_parse_frame, texts) if frame]
        is_main = trace.get("thread_name") == _MAIN_THREAD or trace.get("os_thread_id") == trace["pid"]
        threads.append(_Thread(is_main, not trace["active"], frames))
    return _main_stack(threads, pid=int(traces[0]["pid"]), heading=heading)


def _read_json(data: bytes, _source: Source, _shared: dict[Any, Any]) -> StackFile:
    return StackFile(tuple(filter(None, read_documents(data, _JSON_START, "py-spy", _read_traces))))


def _is_json(head: bytes) -> bool:
    return b'"thread_id"' in head and bool(re.match(HEADING + _JSON_START, decode(head)))


JSON_READER = ArtifactReader(name="py_spy", recognises=_is_json, read=_read_json)
