"""What one attempt adds to the sums of the days on which it ran. No assumption of the configuration goes in here."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gpu_attribution.blueprint.core.durations import DAY
from gpu_attribution.blueprint.store.fleet_tables import LAST_SECONDS, MEASURES
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.model.sections.training import Training, is_cut_short, is_interrupted
from gpu_attribution.engine.text.wording import printable, shorten

DIMENSIONS = ("account", "partition", "gpu_model", "size")
CAUSE = "cause"
# The most GPUs in each class of size. The last class has no limit.
SIZES = (8, 64, 512, 4096)
KEY = ("dimension", "day", "cluster", "value", "with_gpus", "withdrawn")

_SURVIVED = "fault.survived"
# Bounds on what a mistyped window or count can add.
_LONGEST_RUN, _MOST_GPUS = 732 * DAY, 10**7

Sums = defaultdict[tuple[Any, ...], Counter[str]]


class AttemptEntry(NamedTuple):
    """Lengths are in seconds."""

    cluster: str
    account: str
    partition: str
    gpu_model: str
    cause: str
    start: int
    end: int
    gpus: int
    nodes: int
    interrupted: bool
    infrastructure: bool
    # Whether its unsaved work has to be done again.
    cut_short: bool
    recovered: int
    startup: int
    recovering: int
    idle: int
    unsaved: int | None
    saves: int
    saving: int | None


def make_entry(diagnosis: Diagnosis) -> AttemptEntry | None:
    """None for an attempt that has not ended, or never ran."""
    workload, training = diagnosis.workload, diagnosis.training or Training()
    if not (workload.start and workload.end) or workload.end < workload.start:
        return None
    end = int(workload.end.timestamp())
    interrupted = is_interrupted(diagnosis.sub_domain, diagnosis.terminal_state)
    drains = any(action.kind in ("drain_node", "escalate") for action in diagnosis.actions)
    stall = training.checkpoint_stall_seconds
    return AttemptEntry(
        cluster=workload.cluster or "",
        account=as_label(workload.account),
        partition=as_label(workload.partition),
        gpu_model=as_label(workload.gpu_model),
        cause=diagnosis.cause,
        start=max(int(workload.start.timestamp()), end - _LONGEST_RUN),
        end=end,
        gpus=min(workload.gpu_count or 0, _MOST_GPUS),
        nodes=len(workload.nodes),
        interrupted=interrupted,
        infrastructure=interrupted and (drains or diagnosis.sub_domain in ("hardware", "system_software")),
        cut_short=is_cut_short(diagnosis.sub_domain, diagnosis.terminal_state),
        recovered=training.recovered or int(any(finding.id == _SURVIVED for finding in diagnosis.findings)),
        startup=round(training.startup_seconds or 0),
        recovering=round(training.recovery_seconds or 0),
        idle=round(training.idle_seconds or 0),
        unsaved=None if training.unsaved_seconds is None else round(training.unsaved_seconds),
        saves=0 if stall is None else training.checkpoints,
        saving=None if stall is None else round(stall * training.checkpoints),
    )


def as_label(text: str | None) -> str:
    return shorten(printable(text), 120) if text else ""


def sum_rows(entries: Iterable[AttemptEntry], *, withdrawn: bool = False) -> list[dict[str, Any]]:
    """In one order for all writers, so that two cannot each hold a row that the other needs."""
    sums: Sums = defaultdict(Counter)
    for entry in entries:
        size = str(sum(entry.gpus > most for most in SIZES)) if entry.gpus else ""
        values = dict(zip(DIMENSIONS, (entry.account, entry.partition, entry.gpu_model, size), strict=True))
        values |= {CAUSE: entry.cause} if entry.cut_short else {}
        for day, measures in _by_day(entry).items():
            for dimension, value in values.items():
                sums[dimension, day, entry.cluster, value, entry.gpus > 0, withdrawn].update(measures)
    sign = -1 if withdrawn else 1
    return [
        dict(zip(KEY, key, strict=True)) | {name: sign * sums[key].get(name, 0) for name in MEASURES}
        for key in sorted(sums)
    ]


def _by_day(entry: AttemptEntry) -> dict[int, Counter[str]]:
    days: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for name, start, end, per_second in _stretches(entry):
        for day in range(start - start % DAY, end, DAY) if per_second else ():
            days[day][name] += round(per_second * (min(end, day + DAY) - max(start, day)))
    days[entry.end - entry.end % DAY].update(
        jobs=1,
        interruptions=entry.interrupted,
        infrastructure=entry.infrastructure,
        unknown=entry.interrupted and entry.cause == "unknown",
        recovered=entry.recovered,
        held=entry.interrupted * entry.gpus * (entry.end - entry.start),
    )
    return days


def _stretches(entry: AttemptEntry) -> Iterator[tuple[str, int, int, float]]:
    """Each measure, from when to when it grew, and by how much a second. No second is lost twice."""
    start, end, gpus = entry.start, entry.end, entry.gpus
    yield from (("job_seconds", start, end, 1), ("node_seconds", start, end, entry.nodes))
    yield "gpu_seconds", start, end, gpus
    yield "measured", start, end, gpus * (entry.unsaved is not None)
    yield "timed", start, end, gpus * (entry.saving is not None)

    assumed = entry.cut_short and entry.unsaved is None
    began = start if assumed else min(start + entry.startup, end)  # the assumed loss includes a restart
    kept_until = max(began, end - max(entry.unsaved or 0, entry.idle)) if entry.cut_short else end
    yield "lost" if entry.cut_short else "startup", start, began, gpus
    yield "lost", kept_until, end, gpus
    if working := kept_until - began:
        recovering = min(entry.recovering, working)
        yield "recovering", began, kept_until, gpus * recovering / working
        yield "saving", began, kept_until, gpus * min(entry.saving or 0, working - recovering) / working
        yield "saves", began, kept_until, gpus * entry.saves / working
        for seconds in LAST_SECONDS if assumed else ():
            yield f"last_{seconds}", kept_until - min(seconds, working - recovering), kept_until, gpus
