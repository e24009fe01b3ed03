"""Sorts a chunk's lines by shape, that is, by their text but for its digits, without a Python call apiece."""

from collections import Counter
from collections.abc import Iterator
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
FEWEST_IN_BULK = 16
_SAMPLED, _SEEN_IN_THE_SAMPLE = 32, 3
_SAMPLES_TAKEN = 2
_ABREAST = 32


class Alike(NamedTuple):
    """Lines of one shape: where they stand among the chunk's, and their bytes, a row each with its line end."""

    indexes: Numbers
    rows: Rows


@dataclass(frozen=True)
class Shapes:
    # Each redraw of a progress bar is a line, though it has no number of its own.
    starts: Numbers
    ends: Numbers
    # How many line ends lie before each line, and before the chunk's end.
    numbers: Numbers
    # Of the lines that hold a trigger: those of common shapes, and the others.
    common: list[Alike]
    rare: Numbers
    # One line of each common shape, and every other line. A trigger that is not in this is not in the chunk.
    digest: bytes


def sort_by_shape(chunk: Chunk, triggers: Finder) -> Shapes | None:
    """None for a chunk that does not end with a line."""
    if chunk.buffer[chunk.end - 1] not in b"\r\n":
        return None
    text = np.frombuffer(chunk.buffer, np.uint8)
    body = text[chunk.start : chunk.end]
    has_redraws = chunk.buffer.find(b"\r", chunk.start, chunk.end) >= 0
    ends = np.flatnonzero((body == 10) | (body == 13) if has_redraws else body == 10) + chunk.start
    starts = np.concatenate(([chunk.start], ends[:-1] + 1))
    numbers = np.concatenate(([0], np.cumsum(text[ends] == 10))) if has_redraws else np.arange(len(ends) + 1)

    groups: list[Alike] = []
    others: list[Numbers] = []
    texts: list[bytes] = []
    for indexes, length in _by_length(ends + 1 - starts):
        if length is None:
            spans = zip(starts[indexes].tolist(), ends[indexes].tolist(), strict=True)
            texts += [chunk.buffer[start : end + 1] for start, end in spans]
            others.append(indexes)
            continue
        everywhere = np.ndarray((len(text) - length + 1,), f"S{length}", chunk.buffer, strides=(1,))
        *alike, rest = _by_shape(Alike(indexes, everywhere[starts[indexes]].view(np.uint8).reshape(-1, length)))
        groups += alike
        texts.append(rest.rows.tobytes())
        others.append(rest.indexes)

    digest = b"".join([*(group.rows[0].tobytes() for group in groups), *texts])
    shown = np.concatenate([*(group.indexes[:1] for group in groups), *others])
    hit = np.unique(np.searchsorted(np.cumsum((ends + 1 - starts)[shown]), triggers.ends(digest)))
    common = [groups[index] for index in hit[hit < len(groups)]]
    return Shapes(starts, ends, numbers, common, np.sort(shown[hit[hit >= len(groups)]]), digest)


def are_alike(rows: Rows, span: slice) -> bool:
    """Whether all rows have the same text there. Compared as bytes, which is far quicker than by NumPy's elements."""
    texts = rows[:, span].view(f"V{span.stop - span.start}").tobytes()
    return texts == rows[0, span].tobytes() * len(rows)


def numbers_in(rows: Rows, spans: list[slice]) -> NDArray[np.uint64]:
    """The digits in those spans, as one number for each row. It wraps round, and so is a hash, beyond 18 digits."""
    columns, weights = _places(tuple((span.start, span.stop) for span in spans))
    return rows.take(columns, axis=1).dot(weights)  # type: ignore[no-any-return]


@lru_cache(maxsize=1024)
def _places(spans: tuple[tuple[int, int], ...]) -> tuple[Numbers, NDArray[np.uint64]]:
    columns = [column for span in spans for column in range(*span)]
    # An odd base, unlike ten, never shifts a digit out.
    weights = [pow(11, place, 2**64) for place in reversed(range(len(columns)))]
    return np.array(columns, np.intp), np.array(weights, np.uint64)


def _by_length(lengths: Numbers) -> Iterator[tuple[Numbers, int | None]]:
    """The lines of each common length, then all others."""
    capped = np.minimum(lengths, MAX_QUOTE_BYTES + 1).astype(np.uint16)
    order, counts = np.argsort(capped, kind="stable"), np.bincount(capped, minlength=MAX_QUOTE_BYTES + 2)
    is_common, bounds = counts >= FEWEST_IN_BULK, np.cumsum(counts)
    is_common[-1] = False
    for length in np.flatnonzero(is_common).tolist():
        yield order[bounds[length] - counts[length] : bounds[length]], length
    yield np.flatnonzero(~is_common[capped]), None


def _by_shape(lines: Alike) -> Iterator[Alike]:
    """The shapes that a sample of the lines repeats, then the rest."""
    least, most = _range_of_columns(lines.rows)
    telling = np.flatnonzero((least != most) & ((least < ord("0")) | (most > ord("9"))))
    if not len(telling):
        yield from (lines, Alike(lines.indexes[:0], lines.rows[:0]))
        return
    # A shape that a commoner one of the same length crowds out of the first sample is in the second.
    for _ in range(_SAMPLES_TAKEN):
        if len(lines.rows) < FEWEST_IN_BULK or not (shapes := _repeated_in_a_sample(lines.rows)):
            break
        for shape in shapes:
            fits = _fitting(lines.rows, shape, telling)
            yield Alike(lines.indexes[fits], lines.rows.compress(fits, axis=0))
            lines = Alike(lines.indexes[~fits], lines.rows.compress(~fits, axis=0))
    yield lines


def _repeated_in_a_sample(rows: Rows) -> list[bytes]:
    shapes = Counter(row.tobytes().translate(MASK_DIGITS) for row in rows[:: len(rows) // _SAMPLED | 1])
    return [shape for shape, count in shapes.most_common() if count >= _SEEN_IN_THE_SAMPLE]


def _range_of_columns(rows: Rows) -> tuple[Rows, Rows]:
    count, width = rows.shape
    whole = count - count % _ABREAST
    # NumPy pays for each row, so many are laid side by side.
    wide = rows[:whole].reshape(-1, _ABREAST * width)
    folded = [each(axis=0).reshape(_ABREAST, width) for each in (wide.min, wide.max)] if whole else []
    few = np.concatenate([*folded, rows[whole:]])
    return few.min(axis=0), few.max(axis=0)


def _fitting(rows: Rows, shape: bytes, columns: Numbers) -> NDArray[np.bool_]:
    lowest = np.frombuffer(shape, np.uint8)[columns, None]
    # A byte below the lowest wraps round, and is too large.
    above = rows.T[columns] - lowest
    return (above <= (lowest == ord("0")) * np.uint8(9)).all(axis=0)  # type: ignore[no-any-return]
