"""Personal tokens. Only a digest of each is stored."""

import hashlib
import hmac
import re
import secrets
import time
from dataclasses import dataclass

from sqlalchemy import delete, insert, select, update

from gpu_attribution.blueprint.core.records import PersonalToken
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.tables import personal_tokens, sessions

TOKEN_ID = "[0-9a-f]{12}"
_TOKEN = re.compile(f"attr_(?P<id>{TOKEN_ID})_[0-9a-f]{{48}}")


class PersonalTokens:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, user: str, seconds: float, label: str = "") -> tuple[PersonalToken, str]:
        """With its text, which cannot be had again."""
        token_id, now = secrets.token_hex(6), int(time.time())
        text = f"attr_{token_id}_{secrets.token_hex(24)}"
        token = PersonalToken(token_id, user, label, _digest(text), now, now + int(seconds))
        with self._database.writing() as connection:
            connection.execute(insert(personal_tokens), vars(token))
        return token, text

    def of(self, user: str | None) -> list[PersonalToken]:
        """One user's, or everyone's."""
        query = select(personal_tokens).order_by(personal_tokens.c.user_name, personal_tokens.c.created)
        query = query if user is None else query.where(personal_tokens.c.user_name == user)
        with self._database.reading() as connection:
            return [PersonalToken(*row) for row in connection.execute(query)]

    def revoke(self, token_ids: list[str]) -> None:
        chosen = update(personal_tokens).where(personal_tokens.c.id.in_(token_ids), personal_tokens.c.revoked.is_(None))
        with self._database.writing() as connection:
            connection.execute(chosen.values(revoked=int(time.time())))

    def valid(self, token_id: str) -> PersonalToken | None:
        with self._database.reading() as connection:
            row = connection.execute(select(personal_tokens).where(personal_tokens.c.id == token_id)).first()
        return token if row and (token := PersonalToken(*row)).state == "valid" else None

    def with_text(self, text: str) -> PersonalToken | None:
        token = self.valid(match["id"]) if (match := _TOKEN.fullmatch(text)) else None
        return token if token and hmac.compare_digest(token.digest, _digest(text)) else None


def _digest(text: str) -> str:
    """A token is 192 random bits, so it needs neither a salt nor a slow hash."""
    return hashlib.sha256(text.encode()).hexdigest()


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
