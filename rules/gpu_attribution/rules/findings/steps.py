"""The attempt's training steps, as far as they were sampled: which step, when, how long, and who said so."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from statistics import median

from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.timeline import Timeline, in_window
from gpu_attribution.engine.correlate.tolerances import REPORTING_SLACK
from gpu_attribution.engine.model.events import Occurrence, Sample, Source, parse_step
from gpu_attribution.engine.model.sections import Evidence
from gpu_attribution.rules.findings.caching import once_a_job
from gpu_attribution.rules.parsers import progress_lines

# Times in whole seconds tell a pace only over this many of them.
_RESOLVED_SECONDS = 30
_LONGEST_STEP = 3600
_LOGS_TRIED = 16


@dataclass(frozen=True, slots=True)
class TrainingStep:
    source: Source
    at: Occurrence
    number: int
    epoch: int | None
    # The step time that the line itself states.
    seconds: float | None
    # Seconds on the line's own clock: a progress bar's, or a stated time that only ever grows.
    elapsed: float | None
    rank: int | None
    node: str | None
    task: int | None = None

    @property
    def time(self) -> float | None:
        """The line's own time; `at.earliest` and `at.latest` bound an undated one."""
        return self.at.time

    @property
    def position(self) -> tuple[int, int]:
        return self.epoch or 0, self.number

    @property
    def evidence(self) -> Evidence:
        return quote(self.source, self.at)


@once_a_job
def training_steps(job: Timeline) -> tuple[TrainingStep, ...]:
    """One series for the job, in the order logged: from the log that tells most, in the lines that it uses most."""
    logs = [list(parts) for _, parts in groupby(job.sources, key=lambda source: source.log)]
    longest = sorted(logs, key=lambda parts: -sum(len(part.samples) for part in parts))[:_LOGS_TRIED]
    return max((_series(job, parts) for parts in longest), key=_worth, default=())


def paces(steps: Sequence[TrainingStep]) -> Iterator[tuple[TrainingStep, float]]:
    """Seconds a step: as the lines state it, else by the clock since the pace before."""
    said = [(step, step.seconds) for step in steps if step.seconds]
    # A bar's rate may be the mean of the whole run.
    only_rates = all(step.elapsed is not None and not progress_lines.names_step_time(step.at.text) for step, _ in said)
    if 2 * len(said) >= len(steps) and not only_rates:
        return iter(said)
    timed = list(_by_the_clock(steps, _RESOLVED_SECONDS))
    if len(timed) < 3 and (said or not timed):
        return iter(said or _overall(steps))
    return iter(timed)


def typical_seconds(steps: Sequence[TrainingStep]) -> float | None:
    """The median, without the first step, which compiles and connects."""
    seconds = [seconds for _, seconds in paces(steps)]
    return median(seconds[1:] or seconds) if seconds else None


def as_step(job: Timeline, source: Source, sample: Sample) -> TrainingStep | None:
    """None for a line that is outside the attempt, or counts something else than training steps."""
    at, text, position = sample.at, sample.at.text, parse_step(sample.step)
    bar = progress_lines.bar(text)
    if not position or not in_window(at, job.scope) or progress_lines.is_evaluation(text):
        return None
    if not bar and not position[-1].is_integer():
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
        node=node_of(job, source, sample.node or progress_lines.host(text), rank, sample.task),
        task=sample.task,
    )


def node_of(job: Timeline, source: Source, host: str | None, rank: int | None, task: int | None) -> str | None:
    """Where a line was printed, if the logs show it: the usual placement of ranks is not enough to name a node."""
    if host and (node := job.hosts.allocated(host) if job.workload.nodes else job.hosts.canonical_name(host)):
        return node
    node, assumed = job.placement.node_of(rank, task)
    if node and not assumed:
        return node
    # A job's only log under a node's name may be the whole job's, kept on its first node.
    unlabelled = rank is None and task is None
    return source.node if source.node and (source.stated_node or unlabelled or _has_logs_by_node(job)) else None


@once_a_job
def _has_logs_by_node(job: Timeline) -> bool:
    return len({source.node for source in job.sources if source.log_class == "job"} - {None}) > 1


def _series(job: Timeline, parts: Sequence[Source]) -> tuple[TrainingStep, ...]:
    kinds: dict[str, list[TrainingStep]] = {}
    for source in parts:
        for sample in source.samples:
            if step := as_step(job, source, sample):
                kinds.setdefault(sample.kind, []).append(step)
    return max((_with_clock(_once_each(_of_the_main_bar(steps))) for steps in kinds.values()), key=_worth, default=())


def _of_the_main_bar(steps: list[TrainingStep]) -> list[TrainingStep]:
    """Bars of other lengths run inside the training's own, which is the one that runs longest."""
    bars = [progress_lines.bar(step.at.text) for step in steps]
    longest = {bar.total: bar.elapsed for bar in sorted(filter(None, bars), key=lambda bar: bar.elapsed)}
    total = max(longest, key=longest.__getitem__, default=None)
    return [step for step, bar in zip(steps, bars, strict=True) if bar is None or bar.total == total]


def _once_each(steps: list[TrainingStep]) -> tuple[TrainingStep, ...]:
    """Without the repeats of other ranks, whose output may also arrive late."""
    kept: list[TrainingStep] = []
    latest: dict[Hashable, tuple[int, int]] = {}
    for step in steps:
        speaker = step.rank, step.task, step.node
        if not kept or step.position > kept[-1].position:
            kept.append(step)
        elif step.position < kept[-1].position and _starts_again(kept[-1], step, latest.get(speaker)):
            kept.append(step)
            latest.clear()
        latest[speaker] = step.position
    return tuple(kept)


def _with_clock(steps: tuple[TrainingStep, ...]) -> tuple[TrainingStep, ...]:
    """Some programs print, as `time`, the seconds since they began or since 1970."""
    times = [step.seconds for step in steps if step.seconds and step.elapsed is None]
    rises = sum(after > before for before, after in pairwise(times))
    if rises < max(2, 0.9 * (len(times) - 1)) or (max(times) < 2 * min(times) and min(times) < _LONGEST_STEP):
        return steps
    return tuple(replace(step, seconds=None, elapsed=step.seconds) for step in steps)


def _starts_again(front: TrainingStep, step: TrainingStep, own_latest: tuple[int, int] | None) -> bool:
    if own_latest is not None and step.position < own_latest:
        return True
    return bool(front.time and step.time and step.time > front.time + REPORTING_SLACK)


def _worth(steps: tuple[TrainingStep, ...]) -> tuple[bool, int, int]:
    """A series that tells the pace, then the one that goes on longest, in minutes, then the one with most samples."""
    times = [step.time for step in steps if step.time]
    minutes = int(max(times) - min(times)) // 60 if times else 0
    return len(steps) > 1 and any(paces(steps)), minutes, len(steps)


def _by_the_clock(steps: Sequence[TrainingStep], shortest: float) -> Iterator[tuple[TrainingStep, float]]:
    since: tuple[TrainingStep, float] | None = None
    for step in steps:
        if (now := step.time if step.elapsed is None else step.elapsed) is None:
            continue
        if since and step.epoch == since[0].epoch and step.number > since[0].number and now >= since[1]:
            whole_seconds = now % 1 == 0 and since[1] % 1 == 0
            if now - since[1] < (shortest if whole_seconds else shortest / 1000):
                continue
            yield step, (now - since[1]) / (step.number - since[0].number)
        since = step, now


def _overall(steps: Sequence[TrainingStep]) -> list[tuple[TrainingStep, float]]:
    return list(_by_the_clock([*steps[:1], *steps[-1:]], 1))
