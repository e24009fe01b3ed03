"""Colour and a progress bar on a terminal; plain text anywhere else."""

import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from gpu_attribution.blueprint.core.standard_streams import unguarded
from gpu_attribution.blueprint.diagnosis.from_files import Watcher
from gpu_attribution.engine.text.wording import harmless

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

    styled = (Text.assemble(*((harmless(text), style) for text, style in line)) for line in lines)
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
