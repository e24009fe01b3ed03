"""The workers' queue, which Procrastinate keeps in PostgreSQL. An attempt is in it at most once.

A queued job's `ticket` argument holds all that the scheduler said of the attempt, so a worker never asks it again.
"""

import json
import time
import zlib
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterable, Mapping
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
from gpu_attribution.blueprint.core.records import Key, key_of
from gpu_attribution.blueprint.store.database import Database

TASK = "diagnose"
# Priorities: a person's request goes ahead of the sweep's backlog.
SWEPT, ASKED = 0, 10

_ATTEMPT = TypeAdapter(Attempt)

_LOCK_QUEUE = select(func.pg_advisory_xact_lock(zlib.crc32(b"gpu-attribution queue")))
# A union of two queries, because each status has an index of its own.
_UNFINISHED = " UNION ALL ".join(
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
    """Counts of the waiting jobs by origin, the running jobs, and the live workers."""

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
        # This connector opens no connection: each call passes it one of the store's.
        self._app = procrastinate.App(connector=procrastinate.SyncPsycopgConnector())
        self._install()

    def add_swept(self, attempts: Iterable[Attempt]) -> int:
        """Queues attempts for the sweep. Returns how many were not queued already."""
        tickets = {key_of(each.workload): encode_attempt(each) for each in attempts}
        with self._database.writing() as connection:
            connection.execute(_LOCK_QUEUE)
            queued = self._unfinished(connection, tickets)
            new = {key: ticket for key, ticket in tickets.items() if key not in queued}
            self._defer(connection, new, asked=False, refresh=False)
        return len(new)

    def add_asked(self, attempt: Attempt, *, refresh: bool) -> None:
        """A waiting attempt is moved ahead, and a running one is left to finish."""
        key, ticket = key_of(attempt.workload), encode_attempt(attempt)
        with self._database.writing() as connection:
            connection.execute(_LOCK_QUEUE)
            if self._unfinished(connection, [key]):
                connection.execute(
                    _PROMOTE, {"priority": ASKED, "ticket": ticket, "refresh": refresh, "name": _lock_name(key)}
                )
            else:
                self._defer(connection, {key: ticket}, asked=True, refresh=refresh)

    def unfinished(self, among: Collection[Key] | None = None) -> set[Key]:
        """The attempts that wait or are being diagnosed."""
        with self._database.reading() as connection:
            return self._unfinished(connection, among)

    def state(self, alive_for: float) -> QueueState:
        """A worker counts as alive if its last heartbeat is at most `alive_for` seconds old."""
        asked, swept, running, oldest, workers = self._database.rows(_STATE, {"alive": alive_for})[0]
        return QueueState(asked, swept, running, max(0, time.time() - oldest) if oldest else 0, workers)

    def _unfinished(self, connection: Connection, among: Collection[Key] | None) -> set[Key]:
        query = text(_UNFINISHED.format("" if among is None else "AND queueing_lock = ANY(:names)"))
        return set(map(parse_lock_name, connection.scalars(query, {"names": list(map(_lock_name, among or ()))})))

    def _defer(self, connection: Connection, tickets: Mapping[Key, str], *, asked: bool, refresh: bool) -> None:
        common: dict[str, Any] = {"asked": asked, "refresh": refresh, "queued": int(time.time())}
        jobs = [
            self._app.configure_task(
                TASK, queueing_lock=_lock_name(key), priority=ASKED if asked else SWEPT
            ).make_new_job(ticket=ticket, **common)
            for key, ticket in tickets.items()
        ]
        try:
            if jobs:
                self._app.job_manager.batch_defer_jobs(jobs, connection=connection.connection.driver_connection)
        except procrastinate.exceptions.ProcrastinateException as error:
            raise StoreError(f"the queue at {self._database.name}: {error.__cause__ or error}") from error

    def _install(self) -> None:
        """Creates or migrates Procrastinate's tables, which it leaves to its users.

        The comment of its jobs table records the last migration that was applied.
        """
        migrations = sorted(Path(SchemaManager.get_migrations_path()).glob("*.sql"))
        with self._database.writing() as connection:
            connection.execute(_LOCK_QUEUE)
            applied = connection.scalar(text("SELECT obj_description(to_regclass('procrastinate_jobs'), 'pg_class')"))
            if applied:
                scripts = [path.read_text("utf-8") for path in migrations if path.name > applied]
            else:
                scripts = [SchemaManager.get_schema()]
            if not scripts:
                return
            raw: Any = connection.connection.driver_connection
            try:
                for script in (*scripts, f"COMMENT ON TABLE procrastinate_jobs IS '{migrations[-1].name}'"):
                    raw.execute(script)
            except psycopg.Error as error:
                raise StoreError(f"cannot set up the queue at {self._database.name}: {error}") from error


def parse_lock_name(name: str) -> Key:
    return Key(*json.loads(name))


def _lock_name(key: Key) -> str:
    return json.dumps(key)


def encode_attempt(attempt: Attempt) -> str:
    """Compressed JSON in base64, also because PostgreSQL's JSON cannot hold every path."""
    as_json = json.dumps(replace(attempt, as_of=datetime.now(UTC)), default=_to_json_value)
    return b64encode(zstd.compress(as_json.encode())).decode()


def decode_attempt(ticket: str) -> Attempt:
    return _ATTEMPT.validate_python(json.loads(zstd.decompress(b64decode(ticket))))


def _to_json_value(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, frozenset):
        return sorted(value)
    return vars(value) if is_dataclass(value) else dict(value)  # type: ignore[call-overload]
