"""The workers' queue, which is Procrastinate's. An attempt is in it at most once."""

import json
import time
import zlib
from base64 import b64decode, b64encode
from collections.abc import Collection, Mapping
from dataclasses import is_dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import procrastinate
import psycopg
from procrastinate.schema import SchemaManager
from pydantic import TypeAdapter
from sqlalchemy import Connection, func, select, text

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.core.errors import ConfigError, StoreError
from gpu_attribution.blueprint.core.records import Key
from gpu_attribution.blueprint.store.database import Database

TASK = "diagnose"
# A person's request goes ahead of the sweep's backlog.
SWEPT, ASKED = 0, 10

_ONE_AT_A_TIME = select(func.pg_advisory_xact_lock(zlib.crc32(b"gpu-attribution queue")))
# In two parts, as each has an index of its own.
_LIVE = " UNION ALL ".join(
    f"SELECT queueing_lock FROM procrastinate_jobs WHERE status = '{status}' {{0}}" for status in ("todo", "doing")
)
_PROMOTE = text(
    "UPDATE procrastinate_jobs SET priority = :priority, scheduled_at = NULL, args = args || jsonb_build_object("
    "'asked', true, 'ticket', CAST(:ticket AS text), 'refresh', CAST(args -> 'refresh' AS boolean) OR :refresh"
    ") WHERE queueing_lock = :name AND status = 'todo'"
)
_STATE = text(
    "SELECT count(*) FILTER (WHERE status = 'todo' AND priority > 0), "
    "count(*) FILTER (WHERE status = 'todo' AND priority = 0), count(*) FILTER (WHERE status = 'doing'), "
    "(SELECT CAST(args ->> 'queued' AS bigint) FROM procrastinate_jobs WHERE status = 'todo' ORDER BY id LIMIT 1), "
    "(SELECT count(*) FROM procrastinate_workers WHERE last_heartbeat > now() - make_interval(secs => :alive)) "
    "FROM procrastinate_jobs"
)


class QueueState(NamedTuple):
    asked: int
    swept: int
    running: int
    # Seconds for which the oldest has waited.
    lag: float
    workers: int


class WorkQueue:
    def __init__(self, database: Database) -> None:
        if database.engine.name != "postgresql":
            raise ConfigError(f"workers need PostgreSQL, and database_url is {database.name}")
        self._database = database
        # It is given the store's connections, and opens none.
        self._app = procrastinate.App(connector=procrastinate.SyncPsycopgConnector())
        self._install()

    def add_swept(self, tickets: Mapping[Key, str]) -> int:
        """Returns how many were not there already."""
        with self._database.writing() as connection:
            connection.execute(_ONE_AT_A_TIME)
            live = self._live(connection, tickets)
            new = {key: ticket for key, ticket in tickets.items() if key not in live}
            self._defer(connection, new, asked=False, refresh=False)
        return len(new)

    def add_asked(self, key: Key, ticket: str, *, refresh: bool) -> None:
        """One that waits is moved ahead, and one that is being diagnosed is left to finish."""
        with self._database.writing() as connection:
            connection.execute(_ONE_AT_A_TIME)
            if self._live(connection, [key]):
                connection.execute(
                    _PROMOTE, {"priority": ASKED, "ticket": ticket, "refresh": refresh, "name": _name(key)}
                )
            else:
                self._defer(connection, {key: ticket}, asked=True, refresh=refresh)

    def live(self, among: Collection[Key] | None = None) -> set[Key]:
        """Those that wait or are being diagnosed."""
        with self._database.reading() as connection:
            return self._live(connection, among)

    def state(self, alive_for: float) -> QueueState:
        with self._database.reading() as connection:
            asked, swept, running, oldest, workers = connection.execute(_STATE, {"alive": alive_for}).one()
        return QueueState(asked, swept, running, max(0, time.time() - oldest) if oldest else 0, workers)

    def _live(self, connection: Connection, among: Collection[Key] | None) -> set[Key]:
        query = text(_LIVE.format("" if among is None else "AND queueing_lock = ANY(:names)"))
        return set(map(parse_lock_name, connection.scalars(query, {"names": list(map(_name, among or ()))})))

    def _defer(self, connection: Connection, tickets: Mapping[Key, str], *, asked: bool, refresh: bool) -> None:
        common: dict[str, Any] = {"asked": asked, "refresh": refresh, "queued": int(time.time())}
        jobs = [
            self._app.configure_task(TASK, queueing_lock=_name(key), priority=ASKED if asked else SWEPT).make_new_job(
                ticket=ticket, **common
            )
            for key, ticket in tickets.items()
        ]
        try:
            if jobs:
                self._app.job_manager.batch_defer_jobs(jobs, connection=connection.connection.driver_connection)
        except procrastinate.exceptions.ProcrastinateException as error:
            raise StoreError(f"the queue at {self._database.name}: {error.__cause__ or error}") from error

    def _install(self) -> None:
        """Procrastinate leaves its schema and its migrations to its users. The table's comment names the last."""
        migrations = sorted(Path(SchemaManager.get_migrations_path()).glob("*.sql"))
        with self._database.writing() as connection:
            connection.execute(_ONE_AT_A_TIME)
            applied = connection.scalar(text("SELECT obj_description(to_regclass('procrastinate_jobs'), 'pg_class')"))
            later = [path.read_text("utf-8") for path in migrations if applied and path.name > applied]
            if scripts := later if applied else [SchemaManager.get_schema()]:
                raw: Any = connection.connection.driver_connection
                try:
                    for script in (*scripts, f"COMMENT ON TABLE procrastinate_jobs IS '{migrations[-1].name}'"):
                        raw.execute(script)
                except psycopg.Error as error:
                    raise StoreError(f"cannot set up the queue at {self._database.name}: {error}") from error


def parse_lock_name(name: str) -> Key:
    return Key(*json.loads(name))


def _name(key: Key) -> str:
    return json.dumps(key)


_ATTEMPT = TypeAdapter(Attempt)


def encode_attempt(attempt: Attempt) -> str:
    """Packed, also because PostgreSQL's JSON cannot hold every path."""
    return b64encode(
        zstd.compress(json.dumps(replace(attempt, as_of=datetime.now(UTC)), default=_plain).encode())
    ).decode()


def decode_attempt(ticket: str) -> Attempt:
    return _ATTEMPT.validate_python(json.loads(zstd.decompress(b64decode(ticket))))


def _plain(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, frozenset):
        return sorted(value)
    return vars(value) if is_dataclass(value) else dict(value)  # type: ignore[call-overload]
