"""Stores personal tokens and browser sessions as digests, never a token or a cookie itself."""

import hashlib
import hmac
import re
import secrets
import time
from dataclasses import dataclass

from sqlalchemy import delete, insert, select, update

from gpu_attribution.blueprint.core.records import PersonalToken
from gpu_attribution.blueprint.store.database import Repository, equals_if_given
from gpu_attribution.blueprint.store.tables import personal_tokens, sessions

_TOKEN = re.compile("attr_(?P<id>[0-9a-f]{12})_[0-9a-f]{48}")


class PersonalTokens(Repository):
    def create(self, user: str, seconds: float, label: str = "") -> tuple[PersonalToken, str]:
        """Returns the token and its text. The text cannot be recovered later."""
        token_id, now = secrets.token_hex(6), int(time.time())
        text = f"attr_{token_id}_{secrets.token_hex(24)}"
        token = PersonalToken(token_id, user, label, digest(text), now, now + int(seconds))
        self._database.execute(insert(personal_tokens), vars(token))
        return token, text

    def for_user(self, user: str | None) -> list[PersonalToken]:
        """One user's tokens; with None, everyone's."""
        query = select(personal_tokens).where(equals_if_given(personal_tokens.c.user_name, user))
        query = query.order_by(personal_tokens.c.user_name, personal_tokens.c.created)
        return [PersonalToken(*row) for row in self._database.rows(query)]

    def revoke(self, token_ids: list[str]) -> None:
        chosen = update(personal_tokens).where(personal_tokens.c.id.in_(token_ids), personal_tokens.c.revoked.is_(None))
        self._database.execute(chosen.values(revoked=int(time.time())))

    def find_valid(self, token_id: str) -> PersonalToken | None:
        row = self._database.first(select(personal_tokens).where(personal_tokens.c.id == token_id))
        token = PersonalToken(*row) if row else None
        return token if token and token.state == "valid" else None

    def verify(self, text: str) -> PersonalToken | None:
        """The valid token that has this text, if there is one."""
        match = _TOKEN.fullmatch(text)
        token = self.find_valid(match["id"]) if match else None
        return token if token and hmac.compare_digest(token.digest, digest(text)) else None


def digest(text: str) -> str:
    """A token or a cookie is at least 192 random bits, so it needs neither a salt nor a slow hash."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


@dataclass(frozen=True)
class Session:
    # The SHA-256 of the cookie.
    id: str
    # One of these two identifies the token that began the session, and with which it ends. The cookie keys the HMAC.
    personal_token_id: str | None
    shared_token_hmac: str | None
    expires: int


class Sessions(Repository):
    def add(self, session: Session) -> None:
        """Adds a session, and deletes those that have expired."""
        with self._database.writing() as connection:
            connection.execute(delete(sessions).where(sessions.c.expires <= int(time.time())))
            connection.execute(insert(sessions), vars(session))

    def find_valid(self, session_id: str) -> Session | None:
        query = select(sessions).where(sessions.c.id == session_id, sessions.c.expires > int(time.time()))
        row = self._database.first(query)
        return Session(*row) if row else None

    def delete(self, session_id: str) -> None:
        self._database.execute(delete(sessions).where(sessions.c.id == session_id))
