"""Colour and a progress bar on a terminal; plain text anywhere else."""

import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from rich.cells import cell_len

from gpu_attribution.blueprint.core.standard_streams import unguarded
from gpu_attribution.blueprint.diagnosis.from_files import Watcher
from gpu_attribution.engine.text.wording import printable, terminal_safe

# Pieces of text, each with a Rich style.
Line = list[tuple[str, str]]

_WIDTH_IN_A_PIPE = 120
_WORTH_A_BAR = 32 * 2**20


def width() -> int:
    return max(60, min(shutil.get_terminal_size().columns, 160)) if sys.stdout.isatty() else _WIDTH_IN_A_PIPE


def show(lines: Iterable[Line]) -> None:
    if not sys.stdout.isatty():
        print("\n".join("".join(text for text, _ in line).rstrip() for line in lines))
        return

    from rich.console import Console
    from rich.text import Text

    styled = (Text.assemble(*((terminal_safe(text), style) for text, style in line)) for line in lines)
    Console(file=unguarded(sys.stdout)).print(Text("\n").join(styled), soft_wrap=True)


@contextmanager
def progress_bar() -> Iterator[Watcher]:
    with ExitStack() as shown:

        def watch(total: int) -> Callable[[int], None] | None:
            # The size of a pipe is not known, and is given as 0.
            if not sys.stderr.isatty() or 0 < total < _WORTH_A_BAR:
                return None

            from rich import progress
            from rich.console import Console

            columns = ("Reading", progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
            # Redirected to the bar's console, what others print would pass the guard by.
            console = Console(file=unguarded(sys.stderr))
            bar = progress.Progress(
                *columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            shown.enter_context(bar)
            task = bar.add_task("", total=total or None)
            return lambda size: bar.advance(task, size)

        yield watch


def heading(text: str) -> list[Line]:
    return [[], [(printable(text), "bold")]]


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> list[Line]:
    """A header that begins with `>` aligns its column to the right. None shows as a dash."""
    names = [header.removeprefix(">") for header in headers]
    cells = [names, *(["-" if value is None else printable(str(value)).expandtabs(1) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(text: str, header: str, room: int) -> str:
        padding = " " * (room - cell_len(text))
        return padding + text if header.startswith(">") else text + padding

    texts = ["  ".join(padded(*each) for each in zip(row, headers, widths, strict=True)).rstrip() for row in cells]
    return [[(text, "" if index else "dim")] for index, text in enumerate(texts) if index or text]


def note(text: str, style: str = "") -> list[Line]:
    rows = textwrap.wrap(printable(text), width(), break_long_words=False, break_on_hyphens=False)
    return [[(row, style)] for row in rows]
