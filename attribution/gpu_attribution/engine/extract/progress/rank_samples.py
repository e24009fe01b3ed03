"""Keeps every rank's line of a few steps, from a log that many ranks share, so that they can be compared."""

from collections import deque

from gpu_attribution.engine.extract.progress.seek import Page, Probe
from gpu_attribution.engine.model.events import Sample

_ROUNDS_KEPT = 8
_MOST_LINES = 4096
# A round begins anywhere within a step, so it takes two to hear every rank.
_STEPS_IN_A_ROUND = 2
_SHORTEST_STRIDE = 4096


class Rounds:
    """Each round lies half as far again into the progress as the one before."""

    def __init__(self) -> None:
        self._rounds: deque[list[Sample]] = deque(maxlen=_ROUNDS_KEPT)
        self._open: list[Probe] = []
        self._steps: set[tuple[float, ...]] = set()
        self._first: int | None = None
        self._next = 0

    def read(self, page: Page, last: Probe) -> None:
        while self._next <= last.offset and (probe := page.first_from(self._next)):
            self._first = probe.offset if self._first is None else self._first
            self._steps.add(probe.position)
            if len(self._steps) > _STEPS_IN_A_ROUND or len(self._open) == _MOST_LINES:
                self._close()
                self._next = probe.end + max(_SHORTEST_STRIDE, (probe.offset - self._first) // 2)
            else:
                self._open.append(probe)
                self._next = probe.end
        for probe in self._open:
            probe.settle()

    def finish(self) -> list[Sample]:
        self._close()
        return [sample for samples in self._rounds for sample in samples]

    def _close(self) -> None:
        if len(self._open) > 2 * _STEPS_IN_A_ROUND:
            self._rounds.append([probe.settle() for probe in self._open])
        self._open, self._steps = [], set()
