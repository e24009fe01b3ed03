"""The timeline on a job's page: on which node the failure began, and how it spread."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from math import copysign, inf, log1p

from gpu_attribution.blueprint.views.job_report import failure_start, format_offset
from gpu_attribution.engine import Diagnosis, Symptom
from gpu_attribution.engine.model.grouping import group_by

# Up to this many nodes get a lane each. With more, the nodes that have the same symptoms share a lane.
_MAX_SINGLE_LANES = 8
_MAX_SHARED_LANES = 5
_MAX_MARKS_PER_LANE = 5
_TICK_LABELS = {1: "1s", 10: "10s", 60: "1m", 600: "10m", 3600: "1h", 36000: "10h", 604800: "7d"}
_MARGIN_PERCENT = 4
_MIN_TICK_DISTANCE_PERCENT = 9
_NO_NODE = ""


@dataclass(frozen=True)
class LaneMark:
    """One symptom in one lane."""

    symptom: Symptom
    # The symptom's index in the diagnosis.
    index: int
    # Seconds from the start of the failure to the symptom, on the first and on the last of the lane's nodes.
    first: float | None
    last: float | None

    @property
    def when(self) -> str:
        if self.first is None or self.last is None:
            return "undated"
        first, last = format_offset(self.first), format_offset(self.last)
        return first if first == last else f"{first} to {last}"


@dataclass(frozen=True)
class Lane:
    # Empty for lines that name no node.
    nodes: tuple[str, ...]
    marks: list[LaneMark]
    hidden_marks: int

    @property
    def is_origin(self) -> bool:
        return any(mark.symptom.role == "root" for mark in self.marks)


class NodeTimeline:
    """Both seconds and hours matter, so time is drawn on a logarithmic scale from the start of the failure."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self._symptoms = {index: each for index, each in enumerate(diagnosis.symptoms) if each.role != "unrelated"}
        times = [symptom.first_time for symptom in self._symptoms.values() if symptom.first_time]
        self.start = failure_start(diagnosis.symptoms) or min(times, default=None)
        self.end = self._offset(diagnosis.workload.end)
        # For each node, the offset of each of its symptoms, by the symptom's index.
        self._offsets: defaultdict[str, dict[int, float | None]] = defaultdict(dict)
        for index, symptom in self._symptoms.items():
            if not symptom.nodes:
                self._offsets[_NO_NODE][index] = self._offset(symptom.first_time)
                continue
            node_times = symptom.node_times or [symptom.first_time] * len(symptom.nodes)
            for node, time in zip(symptom.nodes, node_times, strict=True):
                self._offsets[node][index] = self._offset(time)
        self.lanes = sorted(map(self._lane, self._group_nodes()), key=_lane_order)

        offsets = [each or 0 for by_symptom in self._offsets.values() for each in by_symptom.values()]
        self._low, self._high = _log_scale(min([0, *offsets])), _log_scale(max([10, self.end or 0, *offsets]))

    @property
    def has_estimated_times(self) -> bool:
        return any(mark.symptom.time_estimated for lane in self.lanes for mark in lane.marks)

    def position(self, seconds: float) -> str:
        return f"{self._percent(seconds):.2f}%"

    @property
    def ticks(self) -> list[tuple[str, str]]:
        """The position and label of each tick that fits on the axis."""
        labels = {self._percent(0): "0"}
        for seconds, label in _TICK_LABELS.items():
            for sign, prefix in ((1, "+"), (-1, "-")):
                percent = self._percent(sign * seconds)
                has_room = all(abs(percent - other) > _MIN_TICK_DISTANCE_PERCENT for other in labels)
                if has_room and _MARGIN_PERCENT <= percent <= 100 - _MARGIN_PERCENT:
                    labels[percent] = prefix + label
        return [(f"{percent:.2f}%", label) for percent, label in sorted(labels.items())]

    def _offset(self, time: datetime | None) -> float | None:
        return (time - self.start).total_seconds() if time and self.start else None

    def _percent(self, seconds: float) -> float:
        share = (max(_log_scale(seconds), self._low) - self._low) / (self._high - self._low)
        return _MARGIN_PERCENT + (100 - 2 * _MARGIN_PERCENT) * share

    def _group_nodes(self) -> list[list[str]]:
        """The nodes of each lane."""
        nodes = [node for node in self._offsets if node != _NO_NODE]
        if len(nodes) <= _MAX_SINGLE_LANES:
            groups = [[node] for node in nodes]
        else:
            by_symptoms = group_by(nodes, lambda node: frozenset(self._offsets[node]))
            groups = sorted(by_symptoms.values(), key=lambda group: _lane_order(self._lane(group)))
            if len(groups) > _MAX_SHARED_LANES:
                groups[_MAX_SHARED_LANES:] = [[node for group in groups[_MAX_SHARED_LANES:] for node in group]]
        if _NO_NODE in self._offsets:
            groups.append([_NO_NODE])
        return groups

    def _lane(self, nodes: Sequence[str]) -> Lane:
        by_symptom: defaultdict[int, list[float | None]] = defaultdict(list)
        for node in nodes:
            for index, seconds in self._offsets[node].items():
                by_symptom[index].append(seconds)
        marks = []
        for index, offsets in by_symptom.items():
            dated = [seconds for seconds in offsets if seconds is not None]
            marks.append(LaneMark(self._symptoms[index], index, min(dated, default=None), max(dated, default=None)))
        marks.sort(key=_mark_order)
        return Lane(tuple(filter(None, nodes)), marks[:_MAX_MARKS_PER_LANE], len(marks[_MAX_MARKS_PER_LANE:]))


def _mark_order(mark: LaneMark) -> tuple[bool, float, int]:
    return mark.symptom.role != "root", inf if mark.first is None else mark.first, mark.index


def _lane_order(lane: Lane) -> tuple[bool, float, int]:
    first = min((mark.first for mark in lane.marks if mark.first is not None), default=inf)
    return not lane.is_origin, first, lane.marks[0].index


def _log_scale(seconds: float) -> float:
    return copysign(log1p(abs(seconds)), seconds)
