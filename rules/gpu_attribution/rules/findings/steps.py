"""Builds one series of training steps for an attempt from its sampled progress lines, and works out the step times."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from statistics import median
from typing import NamedTuple

from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.timeline import Timeline, cached_between_rulings, in_window
from gpu_attribution.engine.correlate.tolerances import REPORTING_SLACK
from gpu_attribution.engine.model.events import Occurrence, Sample, Source, parse_step
from gpu_attribution.engine.model.sections import Evidence
from gpu_attribution.rules.findings.nodes import node_of_line
from gpu_attribution.rules.parsers import progress_lines

# Timestamps in whole seconds give a usable step time only over at least this long.
_MIN_MEASURED_SECONDS = 30
_MAX_STEP_SECONDS = 3600
_MAX_LOGS_TRIED = 16
# A gap between two lines is a pause if it is this many times, and this many seconds, longer than those around it.
_PAUSE_RATIO, _MIN_PAUSE_SECONDS = 3, 3
# Other work that comes between nearly all the steps is part of a step.
_MAX_SHARE_OF_PAUSES = 0.75


@dataclass(frozen=True, slots=True)
class TrainingStep:
    """One progress line."""

    source: Source
    at: Occurrence
    number: int
    epoch: int | None
    # The step time that the line itself states.
    seconds: float | None
    # The seconds on the program's own clock: a progress bar's, or a `time` field that only ever grows.
    elapsed: float | None
    rank: int | None
    node: str | None
    task: int | None
    # How many lines about other work, such as evaluation, came before it. If that rises, the job paused its training.
    other_work: int = 0

    @property
    def time(self) -> float | None:
        """The line's own time. For an undated line, `at.earliest` and `at.latest` give bounds."""
        return self.at.time

    @property
    def clock(self) -> float | None:
        """The seconds by which its distance from other steps is measured."""
        return self.time if self.elapsed is None else self.elapsed

    @property
    def position(self) -> tuple[int, int]:
        return self.epoch or 0, self.number

    @property
    def evidence(self) -> Evidence:
        return quote(self.source, self.at)


# A step, and how many seconds it took.
TimedStep = tuple[TrainingStep, float]


class _Gap(NamedTuple):
    """What lies between two progress lines, of which `last` is the later."""

    last: TrainingStep
    seconds: float
    steps: int
    has_other_work: bool


@cached_between_rulings
def training_steps(job: Timeline) -> tuple[TrainingStep, ...]:
    """The job's steps in the order logged, from the most informative log and kind of progress line."""
    logs = [list(parts) for _, parts in groupby(job.sources, key=lambda source: source.log)]
    longest = sorted(logs, key=lambda parts: -sum(len(part.samples) for part in parts))[:_MAX_LOGS_TRIED]
    return max((_best_series_in(job, parts) for parts in longest), key=_usefulness, default=())


def step_times(steps: Sequence[TrainingStep]) -> list[TimedStep]:
    """Uses the step times that the lines state, or else measures them between the lines' timestamps."""
    stated = [(step, step.seconds) for step in steps if step.seconds]
    # A progress bar's rate may be the mean of the whole run, so it is a last resort.
    only_bar_rates = all(
        step.elapsed is not None and not progress_lines.has_step_time_field(step.at.text) for step, _ in stated
    )
    if 2 * len(stated) >= len(steps) and not only_bar_rates:
        return stated
    measured = list(_measure_step_times(steps, _MIN_MEASURED_SECONDS))
    if len(measured) >= 3:
        return measured
    return stated or measured or list(_measure_step_times([*steps[:1], *steps[-1:]], 1))


def median_step_seconds(steps: Sequence[TrainingStep]) -> float | None:
    """Leaves out the first step, in which a program compiles and connects."""
    seconds = [seconds for _, seconds in step_times(steps)]
    return median(seconds[1:] or seconds) if seconds else None


def make_step(job: Timeline, source: Source, sample: Sample) -> TrainingStep | None:
    """Returns None for a line that is outside the attempt, or that counts something other than training steps."""
    at, text, position = sample.at, sample.at.text, parse_step(sample.step)
    bar = progress_lines.progress_bar(text)
    if not position or not in_window(at, job.scope) or progress_lines.is_other_work(text):
        return None
    if any(mark.source is source and mark.at.line == at.line for mark in job.aborted_steps):
        return None
    if not bar and (not position[-1].is_integer() or progress_lines.is_list_of_settings(text)):
        return None
    rank = source.stated_rank if sample.rank is None else sample.rank
    if rank is None and job.placement.tasks_are_ranks:
        rank = sample.task
    return TrainingStep(
        source=source,
        at=at,
        number=bar.done if bar else int(position[-1]),
        epoch=int(position[0]) if len(position) > 1 else None,
        seconds=progress_lines.step_seconds(text),
        elapsed=bar.elapsed if bar else None,
        rank=rank,
        node=node_of_line(job, source, sample.node or progress_lines.host_name(text), rank, sample.task),
        task=sample.task,
    )


def _best_series_in(job: Timeline, log_parts: Sequence[Source]) -> tuple[TrainingStep, ...]:
    by_kind: dict[str, list[TrainingStep]] = {}
    other_work = 0
    for source in log_parts:
        for sample in source.samples:
            if step := make_step(job, source, sample):
                by_kind.setdefault(sample.kind, []).append(replace(step, other_work=other_work) if other_work else step)
            else:
                other_work += progress_lines.is_other_work(sample.at.text)
    series = (_detect_running_clock(_drop_repeats(_drop_inner_bars(steps))) for steps in by_kind.values())
    return max(series, key=_usefulness, default=())


def _drop_inner_bars(steps: list[TrainingStep]) -> list[TrainingStep]:
    """The training's own progress bar is the one that runs longest. Bars with other totals run inside it."""
    bars = [progress_lines.progress_bar(step.at.text) for step in steps]
    longest = {bar.total: bar.elapsed for bar in sorted(filter(None, bars), key=lambda bar: bar.elapsed)}
    # A bar that was full within a second counted something else, such as files.
    instant = {bar.total for bar in bars if bar and bar.done == bar.total and not longest[bar.total]}
    total = max((total for total in longest if total not in instant), key=longest.__getitem__, default=None)
    kept, inner = [], 0
    for step, bar in zip(steps, bars, strict=True):
        if bar and bar.total != total:
            inner += 1
        else:
            kept.append(replace(step, other_work=step.other_work + inner) if inner else step)
    return kept


def _drop_repeats(steps: list[TrainingStep]) -> tuple[TrainingStep, ...]:
    """Drops other ranks' lines for steps already seen, which may arrive late, but keeps a restart."""
    kept: list[TrainingStep] = []
    latest: dict[Hashable, tuple[int, int]] = {}
    for step in steps:
        process = step.rank, step.task, step.node
        if not kept or step.position > kept[-1].position:
            kept.append(step)
        elif step.position < kept[-1].position and _is_restart(kept[-1], step, latest.get(process)):
            kept.append(step)
            latest.clear()
        latest[process] = step.position
    return tuple(kept)


def _is_restart(furthest: TrainingStep, step: TrainingStep, own_latest: tuple[int, int] | None) -> bool:
    """Whether an earlier step is one that its own process had passed, or is dated too late to be delayed output."""
    if own_latest is not None and step.position < own_latest:
        return True
    return bool(furthest.time and step.time and step.time > furthest.time + REPORTING_SLACK)


def _detect_running_clock(steps: tuple[TrainingStep, ...]) -> tuple[TrainingStep, ...]:
    """Some programs print as `time` the seconds since they started, or since 1970, and not the step time."""
    times = [step.seconds for step in steps if step.seconds and step.elapsed is None]
    rises = sum(after > before for before, after in pairwise(times))
    if rises < max(2, 0.9 * (len(times) - 1)) or (max(times) < 2 * min(times) and min(times) < _MAX_STEP_SECONDS):
        return steps
    return tuple(replace(step, seconds=None, elapsed=step.seconds) for step in steps)


def _usefulness(steps: tuple[TrainingStep, ...]) -> tuple[bool, int, int]:
    """Prefers a series that gives step times, then the one that spans most minutes, then the one with most samples."""
    times = [step.time for step in steps if step.time]
    minutes = int(max(times) - min(times)) // 60 if times else 0
    return len(steps) > 1 and bool(step_times(steps)), minutes, len(steps)


def _measure_step_times(steps: Sequence[TrainingStep], min_seconds: float) -> Iterator[TimedStep]:
    """Divides the seconds between lines by the steps between them. Pauses count as neither."""
    gaps = list(_gaps(steps))
    seconds, count = 0.0, 0
    for gap, is_pause in zip(gaps, _find_pauses(gaps), strict=True):
        if is_pause:
            continue
        seconds, count = seconds + gap.seconds, count + gap.steps
        if seconds >= (min_seconds if gap.seconds % 1 == 0 else min_seconds / 1000):
            yield gap.last, seconds / count
            seconds, count = 0.0, 0


def _gaps(steps: Sequence[TrainingStep]) -> Iterator[_Gap]:
    clocked = [(step, step.clock) for step in steps if step.clock is not None]
    for (first, start), (last, end) in pairwise(clocked):
        if last.epoch == first.epoch and last.number > first.number and end >= start:
            yield _Gap(last, end - start, last.number - first.number, last.other_work > first.other_work)


def _find_pauses(gaps: Sequence[_Gap]) -> list[bool]:
    """A pause shows as lines about other work, or as one long gap between two usual ones, such as a checkpoint's."""
    is_part_of_a_step = sum(gap.has_other_work for gap in gaps) > _MAX_SHARE_OF_PAUSES * len(gaps)
    pauses = [gap.has_other_work and not is_part_of_a_step for gap in gaps]
    for index, (before, gap, after) in enumerate(zip(gaps, gaps[1:], gaps[2:], strict=False), 1):
        usual = gap.steps * max(before.seconds / before.steps, after.seconds / after.steps)
        pauses[index] |= gap.seconds > _PAUSE_RATIO * usual + _MIN_PAUSE_SECONDS
    return pauses
