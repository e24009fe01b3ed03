"""Fills a store with copies of the demo fleet's diagnoses, under other ids, times, users and nodes."""

import random
from collections import Counter
from datetime import UTC, datetime
from typing import Any

import big_reliability
import big_suspects
from sqlalchemy import func, select, text

from gpu_attribution.blueprint.core.periods import DAY, HOUR
from gpu_attribution.blueprint.demo.fleet import fill
from gpu_attribution.blueprint.store import tables
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.fleet_tables import fleet_entries
from gpu_attribution.blueprint.store.reliability.ledger import AttemptEntry
from gpu_attribution.rules.loading.catalog import load_ruleset

DAYS = 90
# A third of the jobs share 16 nodes, and a third are one user's: the hardest cases for an index.
CLUSTERS = {"tiny": 16, "middle": 500, "large": 2000}
_BATCH = 20_000

Row = dict[str, Any]


def fill_with_copies(database: Database, jobs: int) -> None:
    fill(database, load_ruleset(), datetime.now(UTC))
    with database.reading() as connection:
        query = select(tables.attempts, tables.diagnoses.c.body).join(tables.diagnoses)
        originals = [dict(row) for row in connection.execute(query).mappings()]
        entries = {key: AttemptEntry._make(entry) for key, entry in connection.execute(select(fleet_entries))}
        first = (connection.scalar(select(func.max(tables.diagnoses.c.id))) or 0) + 1
    small, chance = [row for row in originals if row["node_count"] <= 8], random.Random(1)
    now = int(datetime.now(UTC).timestamp())
    for low in range(first, jobs + 1, _BATCH):
        rows: dict[str, list[Row]] = {"attempts": [], "diagnoses": [], "attempt_nodes": []}
        copied: dict[int, AttemptEntry] = {}
        for number in range(low, min(low + _BATCH, jobs + 1)):
            original = chance.choice(originals if chance.random() < 0.05 else small)
            _copy(original, number, now - DAYS * DAY * (jobs - number) // jobs, chance, rows)
            row = rows["attempts"][-1]
            copied[number] = big_reliability.copy_of(entries[original["id"]], row["cluster"], row["time"], chance)
        with database.writing() as connection:
            for name, own in rows.items():
                connection.execute(tables.metadata.tables[name].insert(), own)
            big_reliability.add(database, connection, copied)
    big_reliability.add_node_events(database, CLUSTERS, 2 * DAYS)
    big_suspects.fill(database)
    _sum_up(database)


def _copy(original: Row, number: int, end: int, chance: random.Random, rows: dict[str, list[Row]]) -> None:
    cluster = chance.choice(list(CLUSTERS))
    size, count = CLUSTERS[cluster], min(original["node_count"], CLUSTERS[cluster])
    offset = chance.randrange(size - count + 1)
    nodes = [f"{cluster}-{index:04}" for index in range(offset, offset + count)]
    blamed = nodes[0] if original["responsible_nodes"] else ""
    user = "busiest" if chance.random() < 1 / 3 else f"user-{chance.randrange(500)}"
    own = {"id": number, "diagnosis_id": number, "job_id": str(10**6 + number), "cluster": cluster, "user_name": user}
    own |= {"time": end, "started": end - 600, "responsible_nodes": blamed}
    rows["attempts"].append({name: value for name, value in original.items() if name != "body"} | own)
    rows["diagnoses"].append({"id": number, "attempt_id": number, "created": end, "body": original["body"]})
    common = {"attempt_id": number, "cluster": cluster, "time": end, "cause": original["cause"]}
    rows["attempt_nodes"] += [
        common | {"node": node, "role": tables.RESPONSIBLE * (node == blamed), "drain": node == blamed}
        for node in nodes
    ]


def _sum_up(database: Database) -> None:
    keys = ("cluster", "sub_domain", "cause", "gaps")
    jobs, seconds = Counter[tuple[Any, ...]](), Counter[tuple[Any, ...]]()
    with database.writing() as connection:
        for row in connection.execute(select(*(tables.attempts.c[name] for name in ("time", "gpu_seconds", *keys)))):
            for span in (HOUR, DAY):
                key = (span, row.time - row.time % span, *row[2:])
                jobs[key] += 1
                seconds[key] += row.gpu_seconds
        connection.execute(tables.totals.delete())
        names = ("span", "time", *keys, "jobs", "gpu_seconds")
        totals = [dict(zip(names, (*key, count, seconds[key]), strict=True)) for key, count in jobs.items()]
        connection.execute(tables.totals.insert(), totals)
    if database.engine.name == "postgresql":  # as its autovacuum would have, over 90 days
        with database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.execute(text("VACUUM ANALYZE"))
