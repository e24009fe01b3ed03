"""What was last seen of each large running job."""

from typing import NamedTuple

from sqlalchemy import delete, select

from gpu_attribution.blueprint.core.records import Key
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.tables import watched_jobs


class Sighting(NamedTuple):
    looked: int
    step: str | None
    moved: int
    read_due: int | None


class Watched:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> dict[Key, Sighting]:
        with self._database.reading() as connection:
            return {Key(*row[:3]): Sighting(*row[3:]) for row in connection.execute(select(watched_jobs))}

    def save(self, key: Key, sighting: Sighting) -> None:
        new = self._database.insert(watched_jobs).values(key._asdict() | sighting._asdict())
        with self._database.writing() as connection:
            connection.execute(new.on_conflict_do_update(index_elements=Key._fields, set_=sighting._asdict()))

    def forget(self, looked_before: int) -> None:
        with self._database.writing() as connection:
            connection.execute(delete(watched_jobs).where(watched_jobs.c.looked < looked_before))
