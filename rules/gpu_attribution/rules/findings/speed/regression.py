"""Finds the point at which step time rose and stayed up, and lists what else happened at that moment."""

from bisect import insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import median, quantiles

from gpu_attribution.engine import Diagnosis, Event, Finding, Timeline
from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.engine.text.wording import listed, natural_order, printable, shorten
from gpu_attribution.rules.findings.nodes import is_outside_allocation
from gpu_attribution.rules.findings.speed.formatting import format_seconds
from gpu_attribution.rules.findings.steps import TimedStep, TrainingStep, step_times, training_steps
from gpu_attribution.rules.parsers import progress_lines

_MIN_SLOWDOWN_RATIO = 1.10
# It takes this many samples on each side of a rise, since a checkpoint or an evaluation slows fewer.
_MIN_SAMPLES = 5
# A slowdown must cover this share of the run's steps: less if it lasts to the end than if the job recovers.
_MIN_SHARE_IF_LASTING, _MIN_SHARE_IF_RECOVERED = 0.03, 0.2
# Step times drift over a few seconds in any run.
_MIN_SECONDS = 20
# A cause may be logged a little before the slowdown, and a counter is scraped a little after it.
_SECONDS_BEFORE, _SECONDS_AFTER = 120, 60
_MAX_EVENTS = 3


@dataclass(frozen=True)
class Slowdown:
    last_fast: TrainingStep
    first_slow: TrainingStep
    # The first step that was fast again.
    recovered: TrainingStep | None
    seconds_before: float
    seconds_after: float
    steps: int


def find_slowdown(steps: Sequence[TrainingStep]) -> Slowdown | None:
    """Returns the slowdown that cost most time."""
    slowdowns = [each for series in _comparable_series(steps) for each in _slowdowns_in(series)]
    return max(slowdowns, key=lambda each: (each.seconds_after - each.seconds_before) * each.steps, default=None)


@check
def step_time_regression(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """Reports a step time that rose by 10% or more and stayed up, with what logs and metrics show at that moment."""
    slowdown = find_slowdown(training_steps(job))
    if not slowdown:
        return
    fast, slow, events = slowdown.last_fast, slowdown.first_slow, _coinciding_events(job, slowdown)
    nodes = sorted({event.node for event in events if event.node and not event.from_job}, key=natural_order)
    if nodes:
        fix = f"Check {listed(nodes)} first; a coincidence in time is a lead, not proof."
    else:
        fix = (
            "Look for what changed at that step: the data or its storage, the training schedule, another job on the "
            "same nodes or fabric. Kernel logs and metrics of that time would show a throttled GPU or a failing link."
        )
    yield Finding(
        id="perf.step_time_regression",
        summary=printable(_describe(slowdown, events)),
        nodes=tuple(nodes),
        evidence=(slow.evidence, fast.evidence, *(quote(event.source, event.first) for event in events)),
        fix=fix,
        confirm=f"Resume from a checkpoint before step {min(fast.number, slow.number):,} on other nodes. If it slows "
        "at the same step, the reason is in the program or its data; if not, in the cluster.",
    )


def _describe(slowdown: Slowdown, events: Sequence[Event]) -> str:
    fast, slow = slowdown.last_fast.number, slowdown.first_slow.number
    before, after = slowdown.seconds_before, slowdown.seconds_after
    where = f"between steps {fast:,} and {slow:,}" if slow > fast + 1 else f"at step {slow:,}"
    if time := to_datetime(slowdown.first_slow.time):
        where += f" ({time:%H:%M:%S})"
    until = f"until step {slowdown.recovered.number:,}" if slowdown.recovered else "and stayed there"
    rise = f"Step time rose {after / before - 1:.0%}, from {format_seconds(before)} to {format_seconds(after)}"
    happened = [shorten(event.summary, 100) + (f" on {event.node}" if event.node else "") for event in events]
    if slowdown.first_slow.position < slowdown.last_fast.position:
        happened.insert(0, f"training started again from an earlier step, after step {fast:,}")
    if happened:
        return f"{rise}, {where} {until}. At that moment: {'; '.join(happened)}."
    return f"{rise}, {where} {until}. Nothing that was read shows a reason at that moment."


def _comparable_series(steps: Sequence[TrainingStep]) -> list[list[TimedStep]]:
    """Splits the steps where the batch size changes, or a new training starts from scratch, since the work differs."""
    parts: list[list[TimedStep]] = []
    for _, same_batch in groupby(step_times(steps), key=lambda timed: progress_lines.batch_size(timed[0].at.text)):
        parts.append([])
        for step, seconds in same_batch:
            earlier = parts[-1]
            if len(earlier) > 1 and step.position <= earlier[1][0].position < earlier[-1][0].position:
                parts.append([])
            parts[-1].append((step, seconds))
    return parts


def _slowdowns_in(series: Sequence[TimedStep]) -> Iterator[Slowdown]:
    """Looks for samples that rise above the median so far, and follows each rise until the smoothed time falls."""
    times = [seconds for _, seconds in series]
    smoothed = [median(times[max(0, index - 2) : index + 3]) for index in range(len(times))]
    sorted_so_far: list[float] = []
    end = 0
    for index, seconds in enumerate(times):
        if index >= max(end, _MIN_SAMPLES):
            usual = median(sorted_so_far)
            if min(seconds, smoothed[index]) >= _MIN_SLOWDOWN_RATIO * usual:
                floor = usual * (1 + _MIN_SLOWDOWN_RATIO) / 2
                end = next((later for later in range(index, len(times)) if smoothed[later] < floor), len(times))
                if slowdown := _confirm_slowdown(series, _true_start(smoothed, times, index, end, usual), end):
                    yield slowdown
        insort(sorted_so_far, seconds)


def _true_start(smoothed: Sequence[float], times: Sequence[float], start: int, end: int, usual: float) -> int:
    """Noise may cross the threshold a few samples before the real rise, so this finds the first that is halfway up."""
    halfway = (usual + median(times[start:end])) / 2
    nearby = range(start, min(end, start + _MIN_SAMPLES))
    return next((index for index in nearby if min(times[index], smoothed[index]) >= halfway), start)


def _confirm_slowdown(series: Sequence[TimedStep], start: int, end: int) -> Slowdown | None:
    """Returns None if the rise in `series[start:end]` is too small or short, or has an ordinary explanation."""
    before, after = ([seconds for _, seconds in part] for part in (series[:start], series[start:end]))
    if len(after) < _MIN_SAMPLES or median(after) < _MIN_SLOWDOWN_RATIO * median(before):
        return None
    recovered = series[end][0] if end < len(series) else None
    steps = _count_steps(series[start - 1 : end])
    if steps * median(after) < _MIN_SECONDS:
        return None
    if steps < (_MIN_SHARE_IF_RECOVERED if recovered else _MIN_SHARE_IF_LASTING) * _count_steps(series):
        return None
    # Warm-up is slow too, so only the later half of the earlier samples must be clearly faster.
    recent = before[-max(_MIN_SAMPLES, len(before) // 2) :]
    if quantiles(after, method="inclusive")[0] <= quantiles(recent, method="inclusive")[2]:
        return None
    if _had_similar_slowdown(recent, median(after), len(after)) or _throughput_held(series, start, end):
        return None
    return Slowdown(series[start - 1][0], series[start][0], recovered, median(before), median(after), steps)


def _count_steps(series: Sequence[TimedStep]) -> int:
    return sum(max(1, step.number - before.number) for (before, _), (step, _) in pairwise(series))


def _had_similar_slowdown(before: Sequence[float], slow: float, samples: int) -> bool:
    """Whether the job was this slow for over half as long before, as it is during each background checkpoint."""
    halfway = (median(before) + slow) / 2
    lengths = [len(list(run)) for is_slow, run in groupby(before, key=lambda seconds: seconds > halfway) if is_slow]
    return 2 * max(lengths, default=0) > samples


def _throughput_held(series: Sequence[TimedStep], start: int, end: int) -> bool:
    """Longer sequences make longer steps at the same throughput, which is no regression."""
    before, after = (
        list(filter(None, (progress_lines.throughput(step.at.text) for step, _ in part)))
        for part in (series[:start], series[start:end])
    )
    return bool(before and after) and median(after) > 0.95 * median(before)


def _coinciding_events(job: Timeline, slowdown: Slowdown) -> list[Event]:
    """One event of each name, those of nodes first. Only an event that began then can explain a change."""
    by_name: dict[str, Event] = {}
    for event in sorted(job.in_order(job.events), key=lambda event: event.from_job):
        if not is_outside_allocation(job, event.node) and _began_near(event, slowdown):
            by_name.setdefault(event.name, event)
    return list(by_name.values())[:_MAX_EVENTS]


def _began_near(event: Event, slowdown: Slowdown) -> bool:
    at, fast, slow = event.first, slowdown.last_fast, slowdown.first_slow
    if event.source is slow.source is fast.source and fast.at.line <= at.line <= slow.at.line:
        return True
    start, end = fast.at.earliest, slow.at.latest
    if start is None or end is None or at.earliest is None or at.latest is None:
        return False
    return at.latest >= start - _SECONDS_BEFORE and at.earliest <= end + _SECONDS_AFTER
