"""Keeps daily sums of the attempts' GPU time and interruptions in step with their current diagnoses.

The sums depend on no setting, so a change to the configured assumptions also applies to past jobs.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, func, select

from gpu_attribution.blueprint.core.periods import DAY, Period
from gpu_attribution.blueprint.store.database import Database, equals_if_given
from gpu_attribution.blueprint.store.fleet_tables import LAST_SECONDS, MEASURES, fleet_entries, fleet_sums, node_models
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.model.sections import Training, is_cut_short, is_interrupted
from gpu_attribution.engine.text.wording import printable, shorten
from gpu_attribution.rules.parsers.job_states import terminal_state

DIMENSIONS = ("account", "partition", "gpu_model", "size")
CAUSE = "cause"
# The upper bounds of the classes of job size, in GPUs. One more class holds all larger jobs.
SIZES = (8, 64, 512, 4096)
KEY = ("dimension", "day", "cluster", "value", "with_gpus", "withdrawn")

# These limit the damage that a mistyped time or GPU count can do to the sums.
_MAX_RUN_SECONDS, _MAX_GPUS = 732 * DAY, 10**7
Measures = Counter[str]
# Each attempt counts once in every dimension, so totals are read from the dimension with the fewest rows.
_SMALLEST_DIMENSION = "size"


class AttemptEntry(NamedTuple):
    """What the sums need of one attempt. It is stored as a JSON list, in this order. Durations are in seconds."""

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
    """Returns None for an attempt that has not ended, or never ran."""
    workload, training = diagnosis.workload, diagnosis.training or Training()
    if not (workload.start and workload.end) or workload.end < workload.start:
        return None
    end = int(workload.end.timestamp())
    interrupted = is_interrupted(diagnosis.sub_domain, diagnosis.terminal_state)
    drains = any(action.is_drain_or_escalation for action in diagnosis.actions)
    # A job that its scheduler calls successful failed in its program, unless a fault beneath is the one cause.
    drains = drains and terminal_state(workload.state) != "pass"
    stall = training.checkpoint_stall_seconds
    return AttemptEntry(
        cluster=workload.cluster or "",
        account=as_label(workload.account),
        partition=as_label(workload.partition),
        gpu_model=as_label(workload.gpu_model),
        cause=diagnosis.cause,
        start=max(int(workload.start.timestamp()), end - _MAX_RUN_SECONDS),
        end=end,
        gpus=min(workload.gpu_count or 0, _MAX_GPUS),
        nodes=len(workload.nodes),
        interrupted=interrupted,
        infrastructure=interrupted and (drains or diagnosis.sub_domain in ("hardware", "system_software")),
        cut_short=is_cut_short(diagnosis.sub_domain, diagnosis.terminal_state),
        recovered=training.recovered or int(any(finding.id == "fault.survived" for finding in diagnosis.findings)),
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
    """Returns rows to add to `fleet_sums`. They are sorted, so that two writers cannot deadlock on them."""
    sums: defaultdict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
    for entry in entries:
        size = str(sum(entry.gpus > limit for limit in SIZES)) if entry.gpus else ""
        values = dict(zip(DIMENSIONS, (entry.account, entry.partition, entry.gpu_model, size), strict=True))
        if entry.cut_short:
            values[CAUSE] = entry.cause
        for day, measures in _measures_by_day(entry).items():
            for dimension, value in values.items():
                sums[dimension, day, entry.cluster, value, entry.gpus > 0, withdrawn].update(measures)
    sign = -1 if withdrawn else 1
    return [
        dict(zip(KEY, key, strict=True)) | {name: sign * sums[key].get(name, 0) for name in MEASURES}
        for key in sorted(sums)
    ]


def split_by_day(start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yields the start of each UTC day in a span of time, and the span's seconds in that day."""
    if start < end:
        for day in range(start - start % DAY, end, DAY):
            yield day, min(end, day + DAY) - max(start, day)


def _measures_by_day(entry: AttemptEntry) -> dict[int, Counter[str]]:
    days: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for name, start, end, per_second in _time_spans(entry):
        if per_second:
            for day, seconds in split_by_day(start, end):
                days[day][name] += round(per_second * seconds)
    days[entry.end - entry.end % DAY].update(
        jobs=1,
        interruptions=entry.interrupted,
        infrastructure=entry.infrastructure,
        unknown=entry.interrupted and entry.cause == "unknown",
        recovered=entry.recovered,
        held=entry.interrupted * entry.gpus * (entry.end - entry.start),
    )
    return days


def _time_spans(entry: AttemptEntry) -> Iterator[tuple[str, int, int, float]]:
    """Yields a measure, the start and end of the time in which it grew, and its growth per second.

    Each second of the attempt counts towards at most one kind of unproductive time.
    """
    start, end, gpus = entry.start, entry.end, entry.gpus
    yield "job_seconds", start, end, 1
    yield "node_seconds", start, end, entry.nodes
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
        if assumed:
            for seconds in LAST_SECONDS:
                yield f"last_{seconds}", kept_until - min(seconds, working - recovering), kept_until, gpus


class ReliabilityLedger:
    def __init__(self, database: Database) -> None:
        self._add_to_sums, self._insert_entry = database.add_to(fleet_sums), fleet_entries.insert()
        own = fleet_entries.c.attempt_id.in_(bindparam("ids", expanding=True))
        self._delete_entries = delete(fleet_entries).where(own).returning(fleet_entries.c.entry)
        self._select_model = select(node_models.c.model).filter_by(cluster=bindparam("cluster"), node=bindparam("node"))
        self._upsert_model = database.upsert(node_models, ["model"])

    def record(self, connection: Connection, attempt_id: int, diagnosis: Diagnosis) -> None:
        if entry := make_entry(diagnosis):
            entry = self._with_gpu_model(connection, entry, diagnosis.workload.nodes)
            connection.execute(self._insert_entry, {"attempt_id": attempt_id, "entry": entry})
            connection.execute(self._add_to_sums, sum_rows([entry]))

    def forget(self, connection: Connection, attempt_ids: Sequence[int]) -> None:
        if removed := connection.scalars(self._delete_entries, {"ids": list(attempt_ids)}).all():
            connection.execute(self._add_to_sums, sum_rows(map(AttemptEntry._make, removed), withdrawn=True))

    def compact(self, connection: Connection, before: int) -> None:
        """Folds the subtractions of earlier days into their sums, and deletes the rows that this leaves empty."""
        old = delete(fleet_sums).where(fleet_sums.c.day < before)
        withdrawn = connection.execute(old.where(fleet_sums.c.withdrawn).returning(fleet_sums)).mappings().all()
        rows = sorted(({**row, "withdrawn": False} for row in withdrawn), key=lambda row: [row[name] for name in KEY])
        if rows:
            connection.execute(self._add_to_sums, rows)
        connection.execute(old.where(*(fleet_sums.c[name] == 0 for name in MEASURES)))

    def record_gpu_model(self, connection: Connection, cluster: str, nodes: Sequence[str], model: str) -> None:
        rows = [{"cluster": cluster, "node": node, "model": model} for node in sorted(set(nodes))]
        connection.execute(self._upsert_model, rows)

    def _with_gpu_model(self, connection: Connection, entry: AttemptEntry, nodes: Sequence[str]) -> AttemptEntry:
        """Often only a failed job's logs name the GPU model. Without its successes, a model would look unreliable."""
        if not (nodes and entry.gpus):
            return entry
        known = connection.scalar(self._select_model, {"cluster": entry.cluster, "node": nodes[0]}) or ""
        if entry.gpu_model and (entry.gpu_model != known or entry.interrupted):
            self.record_gpu_model(connection, entry.cluster, nodes, entry.gpu_model)
        return entry._replace(gpu_model=entry.gpu_model or known)


@dataclass(frozen=True)
class DailySums:
    """Reads the sums of the days that begin in a period. Empty groups are left out."""

    database: Database
    cluster: str | None
    with_gpus: bool

    def by(self, dimension: str, period: Period) -> dict[str, Measures]:
        if dimension == "cluster":
            return self._read(_SMALLEST_DIMENSION, "cluster", period)
        return self._read(dimension, "value", period)

    def by_day(self, period: Period) -> dict[int, Measures]:
        return self._read(_SMALLEST_DIMENSION, "day", period)

    def _read(self, dimension: str, column: str, period: Period) -> dict[Any, Measures]:
        table = fleet_sums.c
        query = select(table[column], *(func.sum(table[name]) for name in MEASURES)).group_by(table[column])
        query = query.where(table.dimension == dimension, table.day >= period.since, table.day < period.until)
        query = query.where(table.with_gpus == self.with_gpus, equals_if_given(table.cluster, self.cluster))
        rows = self.database.rows(query)
        return {key: Counter(dict(zip(MEASURES, map(round, sums), strict=True))) for key, *sums in rows if any(sums)}
