"""The timeline by node: where the failure began, and how it spread."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import copysign, inf, log1p

from gpu_attribution.engine import Diagnosis, Symptom
from gpu_attribution.engine.text.wording import duration

# Up to here each node has a lane of its own. Beyond, nodes with the same symptoms share one.
_MOST_SINGLE_NODES = 8
_MOST_GROUPS = 5
_MOST_MARKS_IN_A_LANE = 5
_TICKS = {1: "1s", 10: "10s", 60: "1m", 600: "10m", 3600: "1h", 36000: "10h", 604800: "7d"}
_MARGIN = 4
_ROOM_FOR_A_LABEL = 9


@dataclass(frozen=True)
class Mark:
    symptom: Symptom
    # Its place in the diagnosis's symptoms.
    index: int
    # Seconds after the beginning, on the first and on the last of the lane's nodes.
    first: float | None
    last: float | None

    @property
    def when(self) -> str:
        if self.first is None or self.last is None:
            return "undated"
        return " to ".join(dict.fromkeys(map(offset, (self.first, self.last))))


@dataclass(frozen=True)
class Lane:
    # Empty for lines that name no node.
    nodes: tuple[str, ...]
    marks: list[Mark]
    more: int

    @property
    def is_origin(self) -> bool:
        return any(mark.symptom.role == "root" for mark in self.marks)


class Spread:
    """Seconds and hours both matter, so time is drawn on a logarithmic scale from the first symptom."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        shown = [(index, each) for index, each in enumerate(diagnosis.symptoms) if each.role != "unrelated"]
        roots = [each.first_time for _, each in shown if each.role == "root" and each.first_time]
        self.began = min(roots or [each.first_time for _, each in shown if each.first_time], default=None)
        self._symptoms = dict(shown)
        self._seen: defaultdict[str, dict[int, float | None]] = defaultdict(dict)
        for index, symptom in shown:
            times = symptom.node_times or [symptom.first_time] * len(symptom.nodes)
            for node, time in zip(symptom.nodes, times, strict=True) if symptom.nodes else [("", symptom.first_time)]:
                self._seen[node][index] = (time - self.began).total_seconds() if time and self.began else None
        self.lanes = sorted(map(self._lane, self._groups()), key=_order)

        end = diagnosis.workload.end
        self.end = (end - self.began).total_seconds() if end and self.began else None
        offsets = [each for seen in self._seen.values() for each in seen.values() if each is not None]
        self._low, self._high = _scaled(min([0, *offsets])), _scaled(max([10, self.end or 0, *offsets]))

    def place(self, seconds: float) -> str:
        return f"{self._percent(seconds):.2f}%"

    @property
    def ticks(self) -> list[tuple[str, str]]:
        chosen = {self._percent(0): "0"}
        for seconds, label in _TICKS.items():
            for sign, prefix in ((1, "+"), (-1, "\N{MINUS SIGN}")):
                place = self._percent(sign * seconds)
                if _MARGIN <= place <= 100 - _MARGIN and all(abs(place - each) > _ROOM_FOR_A_LABEL for each in chosen):
                    chosen[place] = prefix + label
        return [(f"{place:.2f}%", label) for place, label in sorted(chosen.items())]

    def _percent(self, seconds: float) -> float:
        return _MARGIN + (100 - 2 * _MARGIN) * (max(_scaled(seconds), self._low) - self._low) / (self._high - self._low)

    def _groups(self) -> Iterator[Sequence[str]]:
        alike: defaultdict[object, list[str]] = defaultdict(list)
        nodes = [node for node in self._seen if node]
        for node in nodes:
            alike[node if len(nodes) <= _MOST_SINGLE_NODES else frozenset(self._seen[node])].append(node)
        groups = sorted(alike.values(), key=lambda group: _order(self._lane(group)))
        most = _MOST_SINGLE_NODES if len(nodes) <= _MOST_SINGLE_NODES else _MOST_GROUPS
        rest = [node for group in groups[most:] for node in group]
        yield from filter(None, (*groups[:most], rest, [""] * ("" in self._seen)))

    def _lane(self, nodes: Sequence[str]) -> Lane:
        times: defaultdict[int, list[float]] = defaultdict(list)
        for node in nodes:
            for index, seconds in self._seen[node].items():
                times[index] += [] if seconds is None else [seconds]
        marks = [
            Mark(self._symptoms[index], index, min(found, default=None), max(found, default=None))
            for index, found in times.items()
        ]
        marks.sort(
            key=lambda mark: (mark.symptom.role != "root", inf if mark.first is None else mark.first, mark.index)
        )
        more = max(0, len(marks) - _MOST_MARKS_IN_A_LANE)
        return Lane(tuple(filter(None, nodes)), marks[:_MOST_MARKS_IN_A_LANE], more)


def offset(seconds: float) -> str:
    return "0s" if abs(seconds) <= 0.5 else ("+" if seconds > 0 else "\N{MINUS SIGN}") + duration(seconds)


def _order(lane: Lane) -> tuple[bool, float, int]:
    first = min((mark.first for mark in lane.marks if mark.first is not None), default=inf)
    return not lane.is_origin, first, lane.marks[0].index


def _scaled(seconds: float) -> float:
    return copysign(log1p(abs(seconds)), seconds)
