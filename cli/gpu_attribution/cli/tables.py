"""Headings, tables and notes, as lines for `terminal.show`. No text in them can steer a terminal."""

import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from gpu_attribution.cli.render.terminal import Line, width
from gpu_attribution.engine.text.wording import printable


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
