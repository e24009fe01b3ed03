"""Opens the database, brings its schema up to date, and gives transactions and locks."""

import fcntl
import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy
from sqlalchemy import Connection, Executable, Table, event, func, select, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from gpu_attribution.blueprint.core.errors import ConfigError, StoreError
from gpu_attribution.engine.text.wording import shorten

# The latest migration. Knowing it spares every command the import of Alembic.
HEAD = "0008"
MIGRATIONS = Path(__file__).with_name("migrations")

_BUSY_SECONDS = 60


class Database:
    def __init__(self, url: str) -> None:
        try:
            parsed = sqlalchemy.make_url(url)
        except (ArgumentError, ValueError) as error:
            raise ConfigError(
                "database_url: not a URL such as sqlite:////path/to.db or postgresql://host/db"
            ) from error
        backend = parsed.get_backend_name()
        if backend not in ("sqlite", "postgresql", "postgres"):
            raise ConfigError(f"database_url: {backend} is not supported; use sqlite or postgresql")
        if backend == "sqlite" and parsed.database in (None, "", ":memory:"):
            raise ConfigError("database_url: SQLite needs a file, as in sqlite:////var/lib/attribution/attribution.db")
        self.name = parsed.set(query={}).render_as_string(hide_password=True)
        self.conninfo = parsed.set(drivername="postgresql").render_as_string(hide_password=False)
        self._file = Path(parsed.database or "") if backend == "sqlite" else None
        # SQLite's own waiting is by sleeps, which starve a thread among busy ones.
        self._one_writer = threading.Lock()
        with self._errors():
            self.engine = self._open_sqlite(self._file) if self._file else self._open_postgresql(parsed)
        self._migrate()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._errors(), self.engine.connect() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        if self._file is None:
            with self._errors(), self.engine.begin() as connection:
                yield connection
            return
        with self._one_writer, self._errors(), self.engine.begin() as connection:
            # A reader that turns writer fails at once if another has written since; one that begins as a writer waits.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def insert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        """One that takes ON CONFLICT."""
        return sqlite.insert(table) if self._file else postgresql.insert(table)

    def add_to(self, table: Table) -> Executable:
        """Adds a row's numbers to those of the row with its key."""
        adding = self.insert(table)
        sums = {column.name: column + adding.excluded[column.name] for column in table.c if not column.primary_key}
        return adding.on_conflict_do_update(index_elements=list(table.primary_key), set_=sums)

    @contextmanager
    def lock(self, name: str, *, wait: bool = False) -> Iterator[bool]:
        """Among all processes that use this database. It ends with its holder, however that dies."""
        if self._file:
            with self._errors():
                handle = os.open(f"{self._file.resolve()}-{name}.lock", os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o600)
            try:
                yield _flock(handle, wait)
            finally:
                os.close(handle)
            return
        key = zlib.crc32(f"gpu-attribution {name}".encode())
        with self._errors():
            connection = self.engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        try:
            with self._errors():
                held = connection.scalar(select(func.pg_advisory_lock(key) if wait else func.pg_try_advisory_lock(key)))
            yield wait or bool(held)
        finally:
            connection.invalidate()  # closing the session is the one release that cannot fail
            connection.close()

    def probe_writing(self) -> None:
        with self.writing() as connection:
            connection.execute(text("UPDATE cursors SET name = name WHERE name = ''"))

    def close(self) -> None:
        self.engine.dispose()

    def _open_sqlite(self, file: Path) -> sqlalchemy.Engine:
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists():
            file.touch(0o600)  # evidence quotes private logs
        url = sqlalchemy.URL.create("sqlite", database=str(file))
        arguments = {"timeout": _BUSY_SECONDS, "isolation_level": None}
        engine = sqlalchemy.create_engine(url, connect_args=arguments, max_overflow=-1, hide_parameters=True)

        @event.listens_for(engine, "connect")
        def configure(connection: Any, _: object) -> None:
            connection.executescript("PRAGMA foreign_keys=ON; PRAGMA synchronous=NORMAL")

        return engine

    def _open_postgresql(self, url: sqlalchemy.URL) -> sqlalchemy.Engine:
        url = url.set(drivername="postgresql+psycopg", query={"connect_timeout": "10", **url.query})
        return sqlalchemy.create_engine(url, pool_pre_ping=True, max_overflow=25, hide_parameters=True)

    def _migrate(self) -> None:
        if self.revision() == HEAD:
            return
        from alembic import command, config, script

        settings = config.Config()
        settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        known = {each.revision for each in script.ScriptDirectory.from_config(settings).walk_revisions()}
        with self.lock("migration", wait=True):
            if (revision := self.revision()) and revision not in known:
                raise StoreError(f"{self.name} has schema {revision}, from a later release; upgrade Attribution")
            if self._file:
                with self.reading() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            with self.writing() as connection:
                settings.attributes["connection"] = connection
                command.upgrade(settings, "head")

    def revision(self) -> str | None:
        with self.reading() as connection:
            if not sqlalchemy.inspect(connection).has_table("alembic_version"):
                return None
            revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
            return revision

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, OSError) as error:
            cause = " ".join(str(error.orig if isinstance(error, DBAPIError) else error).split())
            raise StoreError(f"the database at {self.name}: {shorten(cause, 300)}") from error


def _flock(handle: int, wait: bool) -> bool:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True
