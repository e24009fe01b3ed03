"""The large store's reliability sums and node events."""

import random
import time
from collections.abc import Mapping, Sequence

from sqlalchemy import Connection

from gpu_attribution.blueprint.core.periods import DAY, HOUR
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.fleet_tables import fleet_entries, fleet_sums
from gpu_attribution.blueprint.store.reliability.ledger import AttemptEntry, sum_rows
from gpu_attribution.blueprint.store.reliability.node_events import NodeEventStore, NodeStateEvent, WatchedPeriod

PAGES = [
    "/fleet",
    *(f"/fleet?period=90d&by={name}" for name in ("size", "account", "cluster")),
    "/fleet?period=90d&by=account&cluster=large",
    "/v1/fleet/report",
    "/v1/fleet/report?since=90d",
    "/v1/fleet/availability?since=90d",
]

_ACCOUNTS, _MODELS = 200, ("a100", "h100", "h200", "gb200")
# Twice the worst published rate, each fault in two stages.
_FAULTS_PER_NODE_DAY = 0.013
_DIAGNOSED_AGAIN = 10


def copy_of(original: AttemptEntry, cluster: str, end: int, chance: random.Random) -> AttemptEntry:
    """Every account runs on every cluster every day, which makes the most rows."""
    account, start = f"account-{chance.randrange(_ACCOUNTS)}", end - (original.end - original.start)
    return original._replace(cluster=cluster, account=account, gpu_model=chance.choice(_MODELS), start=start, end=end)


def add(database: Database, connection: Connection, entries: Mapping[int, AttemptEntry]) -> None:
    connection.execute(fleet_entries.insert(), [{"attempt_id": key, "entry": each} for key, each in entries.items()])
    every: Sequence[AttemptEntry] = list(entries.values())
    again = every[::_DIAGNOSED_AGAIN]
    connection.execute(database.add_to(fleet_sums), sum_rows([*every, *again]) + sum_rows(again, withdrawn=True))


def add_node_events(database: Database, clusters: Mapping[str, int], days: int) -> None:
    chance, now = random.Random(2), int(time.time())
    events = []
    for cluster, size in clusters.items():
        for _ in range(round(_FAULTS_PER_NODE_DAY * size * days)):
            node, start = f"{cluster}-{chance.randrange(size):04}", now - chance.randrange(days * DAY)
            end = start + HOUR + round(chance.expovariate(1 / DAY))
            events.append(NodeStateEvent(cluster, node, start, False, start + HOUR, "DRAIN", "health check failed"))
            events.append(
                NodeStateEvent(cluster, node, start + HOUR, False, end if end < now else None, "DOWN", "repair")
            )
    NodeEventStore(database).add(
        events, [WatchedPeriod(name, False, now - days * DAY, now, size) for name, size in clusters.items()]
    )
