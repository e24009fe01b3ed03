"""Browser sessions. Neither the cookie nor the token that began the session is stored."""

import time
from dataclasses import dataclass

from sqlalchemy import delete, insert, select

from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.tables import sessions


@dataclass(frozen=True)
class Session:
    # The SHA-256 of the cookie.
    id: str
    # One of these two names the token that the session ends with. The HMAC's key is the cookie.
    personal_token_id: str | None
    shared_token_hmac: str | None
    expires: int


class Sessions:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, session: Session) -> None:
        """Also deletes those that have expired."""
        with self._database.writing() as connection:
            connection.execute(delete(sessions).where(sessions.c.expires <= int(time.time())))
            connection.execute(insert(sessions), vars(session))

    def valid(self, session_id: str) -> Session | None:
        query = select(sessions).where(sessions.c.id == session_id, sessions.c.expires > int(time.time()))
        with self._database.reading() as connection:
            row = connection.execute(query).first()
        return Session(*row) if row else None

    def delete(self, session_id: str) -> None:
        with self._database.writing() as connection:
            connection.execute(delete(sessions).where(sessions.c.id == session_id))
