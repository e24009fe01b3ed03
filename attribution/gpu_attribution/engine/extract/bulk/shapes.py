"""Sorts a chunk's lines by shape (their text with every digit as 0), using NumPy.

Lines of one shape have one length. So the lines are first grouped by length, and each group is copied into a matrix of
bytes with one line in each row. A sample of the rows shows which shapes are common, and comparing columns picks out
their lines. Hyperscan then searches the *digest*: one line of each common shape, and every other line.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_attribution.engine.extract.lines import MAX_QUOTE_BYTES
from gpu_attribution.engine.text.chunks import Chunk
from gpu_attribution.engine.text.finder import Finder
from gpu_attribution.engine.text.patterns import MASK_DIGITS

Numbers = NDArray[np.intp]
Rows = NDArray[np.uint8]

# With fewer lines than this, NumPy costs more than it saves.
MIN_LINES_IN_BULK = 16

_SAMPLE_SIZE = 32
_MIN_REPEATS_IN_SAMPLE = 3
# A shape that a commoner one of the same length crowds out of the first sample shows in the second.
_SAMPLES_TAKEN = 2
_ROWS_SIDE_BY_SIDE = 32
_NEWLINE, _RETURN, _ZERO, _NINE = b"\n\r09"


class LineGroup(NamedTuple):
    """Lines of one length, and usually of one shape."""

    # Their indexes among the chunk's lines.
    indexes: Numbers
    # Their bytes, one line in each row, with its line end.
    rows: Rows


@dataclass(frozen=True)
class SortedLines:
    """All lines of a chunk. Each redraw of a progress bar counts as a line, though it has no number of its own."""

    buffer: bytes
    starts: Numbers
    ends: Numbers
    # For each line, and then for the chunk's end.
    newlines_before: Numbers
    # The lines that hold a trigger: those of common shapes, and the indexes of the others.
    common: list[LineGroup]
    rare: Numbers
    # A trigger that is not in the digest is not in the chunk.
    digest: bytes


def sort_by_shape(chunk: Chunk, triggers: Finder) -> SortedLines | None:
    """None for a chunk that ends in the middle of a line."""
    if chunk.buffer[chunk.end - 1] not in (_NEWLINE, _RETURN):
        return None
    text = np.frombuffer(chunk.buffer, np.uint8)
    body = text[chunk.start : chunk.end]
    if chunk.buffer.find(_RETURN, chunk.start, chunk.end) >= 0:
        ends = np.flatnonzero((body == _NEWLINE) | (body == _RETURN)) + chunk.start
        newlines_before = np.concatenate(([0], np.cumsum(text[ends] == _NEWLINE)))
    else:
        ends = np.flatnonzero(body == _NEWLINE) + chunk.start
        newlines_before = np.arange(len(ends) + 1)
    starts = np.concatenate(([chunk.start], ends[:-1] + 1))
    lengths = ends + 1 - starts

    groups: list[LineGroup] = []
    other_indexes: list[Numbers] = []
    other_texts: list[bytes] = []
    for indexes, length in _group_by_length(lengths):
        if length is None:
            spans = zip(starts[indexes].tolist(), ends[indexes].tolist(), strict=True)
            other_texts += [chunk.buffer[start : end + 1] for start, end in spans]
            other_indexes.append(indexes)
            continue
        # This view has a string of `length` bytes at every offset of the buffer, so indexing it copies whole lines.
        at_offset = np.ndarray((len(text) - length + 1,), f"S{length}", chunk.buffer, strides=(1,))
        rows = at_offset[starts[indexes]].view(np.uint8).reshape(-1, length)
        *shapes, rest = _group_by_shape(LineGroup(indexes, rows))
        groups += shapes
        other_texts.append(rest.rows.tobytes())
        other_indexes.append(rest.indexes)

    digest = b"".join([*(group.rows[0].tobytes() for group in groups), *other_texts])
    in_digest = np.concatenate([*(group.indexes[:1] for group in groups), *other_indexes])
    # The digest's lines that hold a trigger. Its first `len(groups)` lines each stand for a whole group.
    hits = np.unique(np.searchsorted(np.cumsum(lengths[in_digest]), triggers.ends(digest)))
    common = [groups[index] for index in hits[hits < len(groups)]]
    rare = np.sort(in_digest[hits[hits >= len(groups)]])
    return SortedLines(chunk.buffer, starts, ends, newlines_before, common, rare, digest)


def is_constant(rows: Rows, span: slice) -> bool:
    """Whether all rows have the same text in the span. Comparing bytes is far quicker than comparing elements."""
    texts = rows[:, span].view(f"V{span.stop - span.start}").tobytes()
    return texts == rows[0, span].tobytes() * len(rows)


def texts_in(rows: Rows, columns: slice | Sequence[int]) -> list[bytes]:
    """Each row's text in those columns."""
    part = np.ascontiguousarray(rows[:, columns])
    return part.view(f"V{part.shape[1]}").ravel().tolist() if part.size else [b""] * len(rows)


def hash_digits(rows: Rows, spans: list[slice]) -> NDArray[np.uint64]:
    """Turns each row's digits in those spans into one number. Up to 18 digits, no two texts get the same number."""
    columns, weights = _columns_and_weights(tuple((span.start, span.stop) for span in spans))
    return rows.take(columns, axis=1).dot(weights)  # type: ignore[no-any-return]


@lru_cache(maxsize=1024)
def _columns_and_weights(spans: tuple[tuple[int, int], ...]) -> tuple[Numbers, NDArray[np.uint64]]:
    columns = [column for span in spans for column in range(*span)]
    # The base is odd, because a high power of ten is 0 modulo 2**64 and would drop its digit.
    weights = [pow(11, place, 2**64) for place in reversed(range(len(columns)))]
    return np.array(columns, np.intp), np.array(weights, np.uint64)


def _group_by_length(lengths: Numbers) -> Iterator[tuple[Numbers, int | None]]:
    """Yields the indexes of the lines of each common length, and then all other indexes with None."""
    capped = np.minimum(lengths, MAX_QUOTE_BYTES + 1).astype(np.uint16)
    order, counts = np.argsort(capped, kind="stable"), np.bincount(capped, minlength=MAX_QUOTE_BYTES + 2)
    is_common, bounds = counts >= MIN_LINES_IN_BULK, np.cumsum(counts)
    is_common[-1] = False
    for length in np.flatnonzero(is_common).tolist():
        yield order[bounds[length] - counts[length] : bounds[length]], length
    yield np.flatnonzero(~is_common[capped]), None


def _group_by_shape(lines: LineGroup) -> Iterator[LineGroup]:
    """Yields the lines of each shape that recurs in a sample, and then the rest."""
    lowest, highest = _column_ranges(lines.rows)
    # Only a column that varies, and not just among digits, can tell two shapes apart.
    deciding = np.flatnonzero((lowest != highest) & ((lowest < _ZERO) | (highest > _NINE)))
    if not len(deciding):
        yield from (lines, LineGroup(lines.indexes[:0], lines.rows[:0]))
        return
    for _ in range(_SAMPLES_TAKEN):
        if len(lines.rows) < MIN_LINES_IN_BULK or not (shapes := _sample_common_shapes(lines.rows)):
            break
        for shape in shapes:
            fits = _rows_with_shape(lines.rows, shape, deciding)
            yield LineGroup(lines.indexes[fits], lines.rows.compress(fits, axis=0))
            lines = LineGroup(lines.indexes[~fits], lines.rows.compress(~fits, axis=0))
    yield lines


def _sample_common_shapes(rows: Rows) -> list[bytes]:
    shapes = Counter(row.tobytes().translate(MASK_DIGITS) for row in rows[:: len(rows) // _SAMPLE_SIZE | 1])
    return [shape for shape, count in shapes.most_common() if count >= _MIN_REPEATS_IN_SAMPLE]


def _column_ranges(rows: Rows) -> tuple[Rows, Rows]:
    """The lowest and the highest byte in each column."""
    count, width = rows.shape
    whole = count - count % _ROWS_SIDE_BY_SIDE
    if whole:
        # NumPy has a fixed cost for each row, so many rows are first laid side by side and reduced as one.
        wide = rows[:whole].reshape(-1, _ROWS_SIDE_BY_SIDE * width)
        rows = np.concatenate([wide.min(axis=0).reshape(-1, width), wide.max(axis=0).reshape(-1, width), rows[whole:]])
    return rows.min(axis=0), rows.max(axis=0)


def _rows_with_shape(rows: Rows, shape: bytes, columns: Numbers) -> NDArray[np.bool_]:
    """A row fits if each byte equals the shape's, or is up to 9 higher where the shape has a 0."""
    expected = np.frombuffer(shape, np.uint8)[columns, None]
    # For a byte below the expected one, the difference wraps around and is too large.
    difference = rows.T[columns] - expected
    return (difference <= (expected == _ZERO) * np.uint8(9)).all(axis=0)  # type: ignore[no-any-return]
