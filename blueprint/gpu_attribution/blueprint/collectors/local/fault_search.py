"""Searches a node's log for the lines that matter, wherever they lie: its dates need not be in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpu_attribution.blueprint.collectors.local.dated_log import DatedLog

from gpu_attribution.blueprint.collectors import conditions
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.text.finder import Finder

Span = tuple[int, int]
Blocks = Iterable[tuple[int, bytes]]

# Signatures also read the lines around their own, such as a call trace.
_CONTEXT = 4096
# Of one log. The last are kept, so no fault is ever given without the boot that ended it.
_MOST_CONDITION_LINES = 2000


class Wanted(NamedTuple):
    since: float
    until: float
    # Whether a line that begins or ends a lasting fault is wanted from before `since`.
    of_earlier: Callable[[bytes], bool] | None


class FaultSearch:
    def __init__(self, ruleset: Ruleset) -> None:
        def finder(triggers: Sequence[str]) -> Finder:
            return Finder(list(enumerate(triggers)), 0, ruleset.cache_folder)

        self._known = finder(conditions.system_triggers(ruleset))
        self._conditions = finder(conditions.condition_triggers(ruleset))

    def spans(self, log: DatedLog, blocks: Blocks, wanted: Wanted) -> list[Span]:
        """Whole lines, in order."""
        current: list[Span] = []
        earlier: deque[Span] = deque(maxlen=_MOST_CONDITION_LINES)
        marks: list[Span] = []
        for offset, block in blocks:
            marks.append((offset, offset + (block.find(b"\n") + 1 or len(block))))
            for start, end, time in self._dated_hits(log, block):
                line = block[start : block.find(b"\n", start) + 1 or len(block)]
                if wanted.since <= time <= wanted.until:
                    found: list[Span] | deque[Span] = current
                elif wanted.of_earlier and wanted.of_earlier(line) and self._conditions.finds(line):
                    found = earlier
                else:
                    continue
                low = block.rfind(b"\n", 0, max(0, start - _CONTEXT)) + 1
                found.append((offset + low, offset + (block.find(b"\n", end + _CONTEXT) + 1 or len(block))))
        # The dates in between show the engine where a year turns, in a log that prints none.
        return merge_spans([*current, *earlier, *marks]) if current or earlier else []

    def _dated_hits(self, log: DatedLog, block: bytes) -> Iterator[tuple[int, int, float]]:
        """Each line that a signature may know. One from before the clock was set extends to the next dated line."""
        done, dated = 0, None
        for position in self._known.ends(block):
            if position <= done:
                continue
            start, done = block.rfind(b"\n", 0, position - 1) + 1, block.find(b"\n", position - 1) + 1 or len(block)
            if dated is None or dated.end <= start:
                dated = log.first_dated_in(block, start)
            # With no date left in the block, only a line that begins or ends a lasting fault can be wanted.
            yield (start, dated.end, dated.time) if dated else (start, done, float("-inf"))


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        elif start < end:
            joined.append((start, end))
    return joined


def keep_spans(blocks: Blocks, spans: Sequence[Span]) -> Iterator[bytes]:
    """The lines between the spans are left empty, so that the rest keep their numbers."""
    ahead = deque(spans)
    for offset, block in blocks:
        done = 0
        while ahead and (start := max(0, ahead[0][0] - offset)) < len(block):
            end = ahead[0][1] - offset
            yield b"\n" * block.count(b"\n", done, start) + block[start : max(0, end)]
            done = max(0, end)
            if end > len(block):
                break
            ahead.popleft()
        if not ahead:
            return
        yield b"\n" * block.count(b"\n", done)
