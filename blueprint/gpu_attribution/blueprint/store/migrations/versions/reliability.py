"""What reliability figures are summed from.

It reads stored diagnoses as plain JSON and imports nothing of the product, so that later changes cannot alter it.
A diagnosis of schema 0002 says nothing of checkpoints or start-up, so those measures are zero.
"""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql, sqlite

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

revision = "0003"
down_revision = "0002"

_KEY = ("dimension", "day", "cluster", "value", "with_gpus", "withdrawn")
_LAST_SECONDS = (600, 1200, 2400, 4800, 9600, 19200, 38400)
_MEASURES = (
    *("jobs", "interruptions", "infrastructure", "unknown", "recovered", "job_seconds", "node_seconds"),
    *("gpu_seconds", "measured", "timed", "startup", "saving", "recovering", "lost", "held", "saves"),
    *(f"last_{seconds}" for seconds in _LAST_SECONDS),
)
_BATCH = 5000
_DAY = 86400


class _Entry(NamedTuple):
    """Stored as a JSON list, in this order."""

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
    cut_short: bool
    recovered: int
    startup: int = 0
    recovering: int = 0
    idle: int = 0
    unsaved: None = None
    saves: int = 0
    saving: None = None


def upgrade() -> None:
    entries = op.create_table(
        "fleet_entries",
        sa.Column("attempt_id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), autoincrement=False),
        sa.Column("entry", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("attempt_id", name="pk_fleet_entries"),
        sa.ForeignKeyConstraint(["attempt_id"], ["attempts.id"], "fk_fleet_entries_attempt_id", ondelete="CASCADE"),
    )
    sums = op.create_table(
        "fleet_sums",
        sa.Column("dimension", sa.Text(), nullable=False),
        sa.Column("day", sa.BigInteger(), nullable=False),
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.Column("with_gpus", sa.Boolean(), nullable=False),
        sa.Column("withdrawn", sa.Boolean(), nullable=False),
        *(sa.Column(name, sa.Float(), nullable=False) for name in _MEASURES),
        sa.PrimaryKeyConstraint(*_KEY, name="pk_fleet_sums"),
        sqlite_with_rowid=False,
    )
    models = op.create_table(
        "node_models",
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("cluster", "node", "model")),
        sa.PrimaryKeyConstraint("cluster", "node", name="pk_node_models"),
    )
    op.create_table(
        "node_events",
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("node", sa.Text(), nullable=False),
        sa.Column("started", sa.BigInteger(), nullable=False),
        sa.Column("imported", sa.Boolean(), nullable=False),
        sa.Column("ended", sa.BigInteger()),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("cluster", "node", "started", "imported", name="pk_node_events"),
    )
    op.create_index("ix_node_events_ended", "node_events", ["ended"])
    op.create_table(
        "node_watches",
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("imported", sa.Boolean(), nullable=False),
        sa.Column("since", sa.BigInteger(), nullable=False),
        sa.Column("until", sa.BigInteger(), nullable=False),
        sa.Column("nodes", sa.Integer(), nullable=False),
        sa.Column("guessed", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("cluster", "imported", "since", name="pk_node_watches"),
    )
    _backfill(op.get_bind(), entries, sums, models)


def _backfill(connection: sa.Connection, entries: sa.Table, sums: sa.Table, models: sa.Table) -> None:
    adding = sqlite.insert(sums) if connection.dialect.name == "sqlite" else postgresql.insert(sums)
    add = adding.on_conflict_do_update(
        index_elements=_KEY, set_={name: sums.c[name] + adding.excluded[name] for name in _MEASURES}
    )
    known: dict[tuple[str, str], str] = {}
    for batch in _batches(connection):
        found: dict[int, _Entry] = {}
        for attempt_id, body in batch:
            diagnosis = json.loads(zstd.decompress(body))
            if entry := _entry_of(diagnosis):
                nodes = [(entry.cluster, node) for node in diagnosis["workload"]["nodes"] if entry.gpus]
                known |= dict.fromkeys(nodes, entry.gpu_model) if entry.gpu_model else {}
                model = known.get(nodes[0], "") if nodes else entry.gpu_model
                found[attempt_id] = entry._replace(gpu_model=model)
        if found:
            connection.execute(entries.insert(), [{"attempt_id": key, "entry": each} for key, each in found.items()])
            connection.execute(add, _sums_of(found.values()))
    if known:
        rows = [{"cluster": cluster, "node": node, "model": model} for (cluster, node), model in known.items()]
        connection.execute(models.insert(), rows)


def _batches(connection: sa.Connection) -> Iterator[list[sa.Row[int, bytes]]]:
    query = sa.text(
        "SELECT a.id, d.body FROM attempts a "
        "JOIN diagnoses d ON d.id = a.diagnosis_id WHERE a.id > :after ORDER BY a.id LIMIT :most"
    )
    after = 0
    while batch := list(connection.execute(query, {"after": after, "most": _BATCH})):
        yield batch
        after = batch[-1].id


def _entry_of(diagnosis: dict[str, Any]) -> _Entry | None:
    """None for an attempt that has not ended, or never ran."""
    workload, owner, state = diagnosis["workload"], diagnosis["sub_domain"], diagnosis["terminal_state"]
    if not (workload["start"] and workload["end"]):
        return None
    start, end = (int(datetime.fromisoformat(workload[name]).timestamp()) for name in ("start", "end"))
    if end < start:
        return None
    interrupted = state == "fail" if owner == "scheduler" else owner != "none"
    drains = any(action["kind"] in ("drain_node", "escalate") for action in diagnosis["actions"])
    return _Entry(
        cluster=workload["cluster"] or "",
        account=_label(workload["account"] or ""),
        partition=_label(workload["partition"] or ""),
        gpu_model=_label(workload["gpu_model"] or ""),
        cause=diagnosis["cause"],
        start=max(start, end - 732 * _DAY),
        end=end,
        gpus=min(workload["gpu_count"] or 0, 10**7),
        nodes=len(workload["nodes"]),
        interrupted=interrupted,
        infrastructure=interrupted and (drains or owner in ("hardware", "system_software")),
        cut_short=interrupted or state in ("timeout", "preempted"),
        recovered=int(any(finding["id"] == "fault.survived" for finding in diagnosis["findings"])),
    )


def _label(text: str) -> str:
    text = "".join(each if each.isprintable() else "\ufffd" for each in text)
    return text if len(text) <= 120 else text[:116].rstrip() + " ..."


def _sums_of(entries: Iterable[_Entry]) -> list[dict[str, Any]]:
    sums: defaultdict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
    for entry in entries:
        size = str(sum(entry.gpus > most for most in (8, 64, 512, 4096))) if entry.gpus else ""
        values = {"account": entry.account, "partition": entry.partition, "gpu_model": entry.gpu_model, "size": size}
        values |= {"cause": entry.cause} if entry.cut_short else {}
        for day, measures in _by_day(entry).items():
            for dimension, value in values.items():
                sums[dimension, day, entry.cluster, value, entry.gpus > 0, False].update(measures)
    return [dict(zip(_KEY, key, strict=True)) | {name: sums[key][name] for name in _MEASURES} for key in sorted(sums)]


def _by_day(entry: _Entry) -> dict[int, Counter[str]]:
    # Each measure, the time from which it grew, and by how much a second.
    growth = [("job_seconds", entry.start, 1), ("node_seconds", entry.start, entry.nodes)]
    growth.append(("gpu_seconds", entry.start, entry.gpus))
    if entry.cut_short:
        growth += [(f"last_{span}", max(entry.start, entry.end - span), entry.gpus) for span in _LAST_SECONDS]
    days: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for name, start, per_second in growth:
        if not per_second:
            continue
        for day in range(start - start % _DAY, entry.end, _DAY):
            days[day][name] += per_second * (min(entry.end, day + _DAY) - max(start, day))
    days[entry.end - entry.end % _DAY].update(
        jobs=1,
        interruptions=entry.interrupted,
        infrastructure=entry.infrastructure,
        unknown=entry.interrupted and entry.cause == "unknown",
        recovered=entry.recovered,
        held=entry.interrupted * entry.gpus * (entry.end - entry.start),
    )
    return days
