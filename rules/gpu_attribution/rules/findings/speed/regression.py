"""Finds where step time rose and stayed up, and says what else happened then."""

from bisect import insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import median, quantiles

from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Diagnosis, Finding
from gpu_attribution.engine.model.events import Event, Occurrence
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.engine.text.wording import listed, natural_order, printable, shorten
from gpu_attribution.rules.findings.speed.formatting import format_seconds
from gpu_attribution.rules.findings.steps import TrainingStep, paces, training_steps
from gpu_attribution.rules.parsers import progress_lines

_LEAST_RISE = 1.10
# On either side of the rise. A checkpoint or an evaluation slows fewer.
_FEWEST_SAMPLES = 5
# Of the run's steps: for a rise that lasts to the end, and for one that passes.
_LEAST_SHARE, _LEAST_SHARE_IF_IT_PASSES = 0.03, 0.2
# A cause may be logged a little before it shows, and a counter is scraped a little after.
_BEFORE, _AFTER = 120, 60
_MOST_EVENTS = 3

_Paces = Sequence[tuple[TrainingStep, float]]


@dataclass(frozen=True)
class Rise:
    last_good: TrainingStep
    first_slow: TrainingStep
    # The first step that was fast again.
    recovered: TrainingStep | None
    before: float
    after: float
    steps: int


def rise_in(steps: Sequence[TrainingStep]) -> Rise | None:
    """The one that cost most time."""
    rises = [rise for series in _comparable(steps) for rise in _rises(series)]
    return max(rises, key=lambda rise: (rise.after - rise.before) * rise.steps, default=None)


@check
def step_time_regression(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """Step time rose by a tenth or more and stayed there. What logs and metrics show at that moment is named."""
    if not (rise := rise_in(training_steps(job))):
        return
    step, events = rise.first_slow, _at_that_moment(job, rise)
    when = f" ({time:%H:%M:%S})" if (time := to_datetime(step.time)) else ""
    good = rise.last_good.number
    where = f"between steps {good:,} and {step.number:,}" if step.number > good + 1 else f"at step {step.number:,}"
    until = f"until step {rise.recovered.number:,}" if rise.recovered else "and stayed there"
    happened = [shorten(event.summary, 100) + (f" on {event.node}" if event.node else "") for event, _ in events]
    if step.position < rise.last_good.position:
        happened.insert(0, f"training started again from an earlier step, after step {good:,}")
    moment = (
        f"At that moment: {'; '.join(happened)}" if happened else "Nothing that was read shows a reason at that moment"
    )
    nodes = sorted({event.node for event, _ in events if event.node and not event.from_job}, key=natural_order)
    yield Finding(
        id="perf.step_time_regression",
        summary=printable(
            f"Step time rose {rise.after / rise.before - 1:.0%}, from {format_seconds(rise.before)} to {format_seconds(rise.after)}, "
            f"{where}{when} {until}. {moment}."
        ),
        nodes=tuple(nodes),
        evidence=(step.evidence, rise.last_good.evidence, *(quote(event.source, at) for event, at in events)),
        fix=f"Check {listed(nodes)} first; a coincidence in time is a lead, not proof."
        if nodes
        else "Look for what changed at that step: the data or its storage, the training schedule, another job on the "
        "same nodes or fabric. Kernel logs and metrics of that time would show a throttled GPU or a failing link.",
        confirm=f"Resume from a checkpoint before step {min(good, step.number):,} on other nodes. If it slows at "
        "the same step, the reason is in the program or its data; if not, in the cluster.",
    )


def _comparable(steps: Sequence[TrainingStep]) -> list[list[tuple[TrainingStep, float]]]:
    """Steps of another batch size are other work, and so may be those of a training that starts from scratch."""
    parts: list[list[tuple[TrainingStep, float]]] = []
    for _, same_batch in groupby(paces(steps), key=lambda pace: progress_lines.batch_size(pace[0].at.text)):
        parts.append([])
        for step, value in same_batch:
            earlier = parts[-1]
            if len(earlier) > 1 and step.position <= earlier[1][0].position < earlier[-1][0].position:
                parts.append([])
            parts[-1].append((step, value))
    return parts


def _rises(series: _Paces) -> Iterator[Rise]:
    values = [value for _, value in series]
    smooth = [median(values[max(0, index - 2) : index + 3]) for index in range(len(values))]
    so_far: list[float] = []
    end = 0
    for index, value in enumerate(values):
        if index >= max(end, _FEWEST_SAMPLES) and min(value, smooth[index]) >= _LEAST_RISE * (usual := median(so_far)):
            floor = usual * (1 + _LEAST_RISE) / 2
            end = next((later for later in range(index, len(values)) if smooth[later] < floor), len(values))
            if rise := _judged(series, _sharpest(smooth, values, index, end, usual), end):
                yield rise
        insort(so_far, value)


def _sharpest(smooth: Sequence[float], values: Sequence[float], start: int, end: int, usual: float) -> int:
    """Noise may cross the threshold a few samples before the real rise."""
    halfway = (usual + median(values[start:end])) / 2
    near = range(start, min(end, start + _FEWEST_SAMPLES))
    return next((index for index in near if min(values[index], smooth[index]) >= halfway), start)


def _judged(series: _Paces, start: int, end: int) -> Rise | None:
    before, after = ([value for _, value in part] for part in (series[:start], series[start:end]))
    if len(after) < _FEWEST_SAMPLES or median(after) < _LEAST_RISE * median(before):
        return None
    passes, steps = end < len(series), _steps_in(series[start - 1 : end])
    if steps < (_LEAST_SHARE_IF_IT_PASSES if passes else _LEAST_SHARE) * _steps_in(series):
        return None
    # Warm-up is slow too, so only the later half of what came before must be clearly faster.
    recent = before[-max(_FEWEST_SAMPLES, len(before) // 2) :]
    if quantiles(after, method="inclusive")[0] <= quantiles(recent, method="inclusive")[2]:
        return None
    if _slowed_as_long_before(recent, median(after), len(after)) or _does_more_work(series, start, end):
        return None
    recovered = series[end][0] if passes else None
    return Rise(series[start - 1][0], series[start][0], recovered, median(before), median(after), steps)


def _steps_in(series: _Paces) -> int:
    return sum(max(1, step.number - before.number) for (before, _), (step, _) in pairwise(series))


def _slowed_as_long_before(before: Sequence[float], slow: float, count: int) -> bool:
    """As under each checkpoint that is written in the background."""
    halfway = (median(before) + slow) / 2
    spells = [len(list(spell)) for is_slow, spell in groupby(before, key=lambda value: value > halfway) if is_slow]
    return 2 * max(spells, default=0) > count


def _does_more_work(series: _Paces, start: int, end: int) -> bool:
    """Longer sequences make longer steps at the same throughput."""
    before, after = (
        [rate for step, _ in part if (rate := progress_lines.throughput(step.at.text))]
        for part in (series[:start], series[start:end])
    )
    return bool(before and after) and median(after) > 0.95 * median(before)


def _at_that_moment(job: Timeline, rise: Rise) -> list[tuple[Event, Occurrence]]:
    """One of each kind; those of nodes first. What was already going on before explains no change."""
    found: dict[str, tuple[Event, Occurrence]] = {}
    for event in sorted(job.in_order(job.events), key=lambda event: event.from_job):
        ours = not (event.node and job.workload.nodes) or job.hosts.allocated(event.node)
        if ours and _is_near(event, event.first, rise):
            found.setdefault(event.name, (event, event.first))
    return list(found.values())[:_MOST_EVENTS]


def _is_near(event: Event, at: Occurrence, rise: Rise) -> bool:
    good, slow = rise.last_good, rise.first_slow
    if event.source is slow.source is good.source and good.at.line <= at.line <= slow.at.line:
        return True
    opens, closes = good.at.earliest, slow.at.latest
    if opens is None or closes is None or at.earliest is None or at.latest is None:
        return False
    return at.latest >= opens - _BEFORE and at.earliest <= closes + _AFTER
