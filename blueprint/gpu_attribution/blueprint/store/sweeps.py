"""The sweep's state: how far each cursor has come, and which attempts are to be tried again."""

import time
from collections.abc import Collection
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import and_, case, delete, func, select, update

from gpu_attribution.blueprint.core.records import Key, ParkedJob
from gpu_attribution.blueprint.store.attempt_rows import key_parameters, matches_key
from gpu_attribution.blueprint.store.database import Repository, equals_if_given
from gpu_attribution.blueprint.store.tables import attempts, cursors, retries

# Seconds from each try to the next. After the last, the attempt is parked until it is asked for.
BACKOFF = (0, 0, 300, 900, 3600, 6 * 3600, 86400, 3 * 86400)
_PARKED = retries.c.due.is_(None)


class Cursor(NamedTuple):
    """The period that has been swept, in seconds since the epoch."""

    swept_from: int
    swept_until: int


class Sweeps(Repository):
    def cursor(self, name: str) -> Cursor | None:
        return self.cursors().get(name)

    def cursors(self) -> dict[str, Cursor]:
        return {name: Cursor(*bounds) for name, *bounds in self._database.rows(select(cursors))}

    def save_cursor(self, name: str, cursor: Cursor) -> None:
        self._database.execute(self._database.upsert(cursors, Cursor._fields), {"name": name, **cursor._asdict()})

    def handled(self, since: int, until: int) -> set[Key]:
        """The attempts of a period that have a final diagnosis, or are listed for a retry."""
        stored = select(*attempts.c[Key._fields]).where(attempts.c.time.between(since, until))
        waiting = select(*retries.c[Key._fields]).where(retries.c.ended.between(since, until))
        rows = self._database.rows(stored.where(~attempts.c.provisional).union_all(waiting))
        return {Key(*row) for row in rows}

    def due(self) -> dict[Key, int]:
        """The attempts whose retry is due, each with the time of its end."""
        query = select(retries.c.ended, *retries.c[Key._fields]).where(retries.c.due <= time.time())
        return {Key(*key): ended for ended, *key in self._database.rows(query)}

    def postpone(self, keys: Collection[Key]) -> None:
        """Schedules the next retry, or parks the attempt. One that became final has no row."""
        now = int(time.time())
        due = case({tries: now + seconds for tries, seconds in enumerate(BACKOFF)}, value=retries.c.tries)
        statement = update(retries).where(matches_key(retries), ~_PARKED).values(tries=retries.c.tries + 1, due=due)
        if keys:
            self._database.execute(statement, list(map(key_parameters, keys)))

    def add_failure(self, key: Key, ended: int, reason: str) -> None:
        """Lists an undiagnosed attempt for a retry, so that the cursor can move past it."""
        values = key._asdict() | {"ended": ended, "tries": 0, "due": int(time.time()), "reason": reason}
        self._database.execute(self._database.upsert(retries, ["reason"]), values)

    def park(self, key: Key, ended: int, tries: int, reason: str, *, sweepable: bool) -> None:
        values = {"ended": ended, "tries": tries, "due": None, "reason": reason, "sweepable": sweepable}
        self._database.execute(self._database.upsert(retries, values), key._asdict() | values)

    def unpark(self, key: Key) -> None:
        self._database.execute(delete(retries).where(matches_key(retries), _PARKED), key_parameters(key))

    def why_parked(self, key: Key) -> str | None:
        row = self._database.first(select(retries.c.reason).where(matches_key(retries), _PARKED), key_parameters(key))
        return row.reason if row else None

    def parked(self, limit: int | None = None) -> list[ParkedJob]:
        """The latest first."""
        rows = self._database.rows(select(retries).where(_PARKED).order_by(retries.c.ended.desc()).limit(limit))
        return [
            ParkedJob(row.cluster or None, row.job_id, datetime.fromtimestamp(row.ended, UTC), row.tries, row.reason)
            for row in rows
        ]

    def release_parked(self) -> int:
        """Has the next sweep retry the parked attempts. Returns how many there are."""
        parked = update(retries).where(_PARKED, retries.c.sweepable)
        return self._database.execute(parked.values(tries=0, due=int(time.time())))

    def backlog(self) -> tuple[int, int]:
        """How many attempts wait for another try, and how many are parked."""
        waiting, every = self._database.rows(select(func.count(retries.c.due), func.count()))[0]
        return waiting, every - waiting

    def unsettled(self, since: int, until: int, cluster: str | None) -> tuple[int, int]:
        """Counts a period's attempts that await a retry: without a diagnosis, and with one."""
        same = and_(*(attempts.c[name] == retries.c[name] for name in Key._fields))
        query = select(func.count(), func.count(attempts.c.id)).outerjoin_from(retries, attempts, same)
        query = query.where(retries.c.ended.between(since, until), equals_if_given(retries.c.cluster, cluster))
        every, stored = self._database.rows(query)[0]
        return every - stored, stored
