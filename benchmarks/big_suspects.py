"""Fills the tables of history for the jobs that big_store.py has copied. All of it is synthetic."""

import time
from collections import defaultdict
from collections.abc import Iterator
from random import Random
from typing import Any

from sqlalchemy import Connection, select

from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.fleet_tables import device_events, exposure, failures, link_counts, link_readings
from gpu_attribution.blueprint.store.history.links import LOOK_BACK_SECONDS, READING_SECONDS
from gpu_attribution.blueprint.store.migrations.versions import history
from gpu_attribution.blueprint.store.tables import RESPONSIBLE, attempt_nodes, attempts
from gpu_attribution.rules.loading.catalog import load_ruleset

PAGES = ("/fleet/suspects", "/fleet/suspects?period=90d", "/fleet/suspects?cluster=large", "/v1/fleet/suspects")

_KINDS = {"gpu": ("gpu", "xid-48"), "nvlink": ("nvlink", "xid-149"), "network": ("port", "link-down")}
_NOISY_LINKS = 1000

Row = dict[str, Any]


def fill(database: Database) -> None:
    chance = Random(2)
    with database.writing() as connection:
        for table in (exposure, link_counts, link_readings):
            connection.execute(table.delete())
        history.sum_exposure(connection)
        found = list(_failures(connection))
        events = [event for each in found if (event := _event(each, chance))]
        found = [each for each in found if _may_be_shared(each["cause"])]
        end = int(time.time()) // READING_SECONDS * READING_SECONDS
        readings = [{"time": start, "gpus": 10_000} for start in range(end - LOOK_BACK_SECONDS, end, READING_SECONDS)]
        counts = [count for each in readings for count in _counts(each["time"], chance)]
        for table, own in (
            (failures, found),
            (device_events, events),
            (link_readings, readings),
            (link_counts, counts),
        ):
            if own:
                connection.execute(table.insert(), own)


def _may_be_shared(cause: str) -> bool:
    return load_ruleset().causes[cause].may_be_shared


def _failures(connection: Connection) -> Iterator[Row]:
    causes = connection.scalars(select(attempts.c.cause).distinct()).all()
    wanted = [cause for cause in causes if _may_be_shared(cause) or cause == "app.cuda_error"]
    stored = {
        *connection.scalars(select(failures.c.attempt_id)),
        *connection.scalars(select(device_events.c.attempt_id)),
    }
    nodes = defaultdict(list)
    own = attempt_nodes.c
    for attempt_id, node, role in connection.execute(
        select(own.attempt_id, own.node, own.role).where(own.cause.in_(wanted))
    ):
        nodes[attempt_id].append((node, role))
    for row in connection.execute(select(attempts).where(attempts.c.cause.in_(wanted))).mappings():
        if row["id"] not in stored and nodes[row["id"]]:
            blamed = ",".join(node for node, role in nodes[row["id"]] if role == RESPONSIBLE)
            yield {
                **{name: row[name] for name in ("cluster", "time", "started", "cause")},
                **{name: row[name] or "" for name in ("user_name", "account", "partition_name")},
                "attempt_id": row["id"],
                "onset": row["time"],
                "family": row["job_id"],
                "nodes": ",".join(node for node, _ in nodes[row["id"]]),
                "blamed": blamed,
                "origins": blamed,
            }


def _event(failure: Row, chance: Random) -> Row | None:
    cause, node = failure["cause"], failure["blamed"] or chance.choice(failure["nodes"].split(","))
    if not (kind := ("program", "xid-31") if cause == "app.cuda_error" else _KINDS.get(cause.partition(".")[0])):
        return None
    address = f"000{chance.randrange(4)}:01:00"
    return {
        **{name: failure[name] for name in ("attempt_id", "cluster", "time", "user_name")},
        "number": 0,
        "kind": kind[0],
        "name": kind[1],
        "summary": kind[1],
        "count": 1,
        "spread": 1,
        "own": True,
        "node": node,
        "address": address,
        "uuid": f"GPU-{node}-{address}",
    }


def _counts(start: int, chance: Random) -> Iterator[Row]:
    for number in chance.sample(range(8000), _NOISY_LINKS):
        node, address = f"large-{number // 4:04}", f"000{number % 4}:01:00"
        link = {"cluster": "large", "node": node, "address": address, "uuid": f"GPU-{node}-{address}", "link": ""}
        yield link | {"time": start, "errors": round(chance.lognormvariate(1, 1)) + 1, "recoveries": 0}
