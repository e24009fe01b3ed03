"""Finds the table in CSV as spreadsheets save it: under title rows or a `sep=` line, with any usual delimiter."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpu_attribution.engine.errors import InputError

_MAX_LINES_ABOVE_HEADER = 30
# The cells of an empty row, a ruler or a Markdown fence.
_FILLER = re.compile(r"[-=`\s]*")
_FOOTER = re.compile(r"(?:grand )?totals?\b|sum\b|.*[a-z]:? [a-z0-9]", re.IGNORECASE)


class CsvRow(NamedTuple):
    # Where the row is, for a message: "line 4".
    place: str
    cells: dict[str, str]

    @property
    def is_footer(self) -> bool:
        """Whether the row is a total or a remark under the table."""
        filled = list(filter(None, self.cells.values()))
        is_total = not filled or filled[0].lower().rstrip(":") in ("total", "totals", "grand total", "sum")
        return is_total or (len(filled) == 1 and bool(_FOOTER.match(filled[0])))


class NoHeader(InputError):
    """No line near the top names the columns that are wanted."""


def csv_rows(text: str, columns_in: Callable[[Sequence[str]], Mapping[str, int]]) -> Iterator[CsvRow]:
    """Yields the rows. `columns_in` gives the index of each wanted column in a header, and {} for any other line."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True)
        columns: Mapping[str, int] = {}
        width = 0
        try:
            for cells in reader:
                if header := columns_in(list(map(_clean_cell, cells))):  # concatenated files repeat the header
                    columns, width = header, len(cells)
                elif not columns:
                    if reader.line_num > _MAX_LINES_ABOVE_HEADER:
                        break
                elif not all(map(_FILLER.fullmatch, cells)) and not cells[0].startswith("#"):
                    place = f"line {reader.line_num}"
                    if delimiter != "|" and any(cell.strip() for cell in cells[width:]):
                        raise InputError(f"{place}: has more cells than the header; quote any {delimiter!r}")
                    cells += [""] * (width - len(cells))
                    yield CsvRow(place, {name: _clean_cell(cells[index]) for name, index in columns.items()})
        except csv.Error as error:
            if columns:
                raise InputError(f"line {reader.line_num}: a quote is out of place: {error}") from error
        if columns:
            return
    raise NoHeader("has no header")


def _clean_cell(cell: str) -> str:
    """Strips invisible characters, and the `'` or `="..."` with which a spreadsheet keeps a cell as text."""
    return re.sub(r"""^'|^="(.*)"$""", r"\1", " ".join(cell.replace("\u200b", "").replace("\ufeff", "").split()))
