"""Identifies callers by token, session, local account or proxy, and manages personal tokens."""

import hmac
import os
import pwd
import re
import secrets
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

from gpu_attribution.blueprint.core.callers import OPERATOR, READER, Caller, caller_named
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.records import PersonalToken
from gpu_attribution.blueprint.core.settings.service import USER_NAME, ServerSettings
from gpu_attribution.blueprint.features.access.peers import parse_address
from gpu_attribution.blueprint.store.credentials import PersonalTokens, Session, Sessions, digest
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.wording import printable, shorten

_MAX_LIFETIME = timedelta(days=3650)


class Credentials:
    """Each method that identifies a caller returns None if the credential is not valid."""

    def __init__(self, settings: ServerSettings, database: Database, startup_token: str | None = None) -> None:
        self._settings, self._personal, self._sessions = settings, PersonalTokens(database), Sessions(database)
        # Writing includes reading, so a token in both lists writes.
        self._shared = {each.get_secret_value(): READER for each in settings.read_tokens}
        self._shared |= {each.get_secret_value(): OPERATOR for each in settings.write_tokens}
        if startup_token:
            self._shared[startup_token] = OPERATOR

    def caller_for_token(self, text: str) -> Caller | None:
        # Every shared token is compared, so that the time taken does not tell which one matched.
        if shared := [caller for token, caller in self._shared.items() if _equal_secrets(text, token)]:
            return shared[0]
        personal = self._personal.verify(text)
        return caller_named(personal.user_name, self._settings) if personal else None

    def begin_session(self, token: str, seconds: int) -> str:
        """Returns the session's cookie, which opens only pages and is not valid as a token."""
        cookie, expires = secrets.token_hex(32), int(time.time()) + seconds
        if personal := self._personal.verify(token):
            self._sessions.add(Session(digest(cookie), personal.id, None, expires))
        else:
            self._sessions.add(Session(digest(cookie), None, _hmac(cookie, token), expires))
        return cookie

    def end_session(self, cookie: str) -> None:
        # Anyone may ask for this, so only a real session takes the store's write lock.
        if session := self._find_session(cookie):
            self._sessions.delete(session.id)

    def caller_for_session(self, cookie: str) -> Caller | None:
        """A session ends when its token is revoked, expires or is no longer configured."""
        if not (session := self._find_session(cookie)):
            return None
        if session.personal_token_id:
            personal = self._personal.find_valid(session.personal_token_id)
            return caller_named(personal.user_name, self._settings) if personal else None
        callers = {_hmac(cookie, token): caller for token, caller in self._shared.items()}
        return callers.get(session.shared_token_hmac or "")

    def caller_for_account(self, uid: int) -> Caller | None:
        """Root and the service's account are operators: they could open the store anyway."""
        if uid in (0, os.geteuid()):
            return OPERATOR
        try:
            return caller_named(pwd.getpwuid(uid).pw_name, self._settings)
        except KeyError:
            return None

    def caller_for_proxy(self, peer: str, header_values: Callable[[str], Sequence[str]]) -> Caller | None:
        """`peer` must be the connection's remote address, never one from a header."""
        if not (proxy := self._settings.proxy):
            return None
        try:
            address = parse_address(peer)
        except ValueError:
            return None
        # If a header has two values, one came from the browser, and the proxy failed to replace it.
        names, proxy_secrets = header_values(proxy.user_header), header_values(proxy.secret_header)
        if not any(address in network for network in proxy.addresses) or len(names) != 1 or len(proxy_secrets) != 1:
            return None
        name = names[0].strip().removesuffix(proxy.strip_suffix)
        has_secret = _equal_secrets(proxy_secrets[0], proxy.secret.get_secret_value())
        if has_secret and re.fullmatch(USER_NAME, name, re.ASCII):
            return caller_named(name, self._settings)
        return None

    def _find_session(self, cookie: str) -> Session | None:
        return self._sessions.find_valid(digest(cookie)) if cookie else None


def _equal_secrets(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def _hmac(cookie: str, token: str) -> str:
    return hmac.digest(cookie.encode(), token.encode(), "sha256").hex()


def create_token(config: Config, user: str, lifetime: timedelta | None, label: str) -> tuple[PersonalToken, str]:
    """Returns the token and its text, which cannot be recovered later."""
    if not re.fullmatch(USER_NAME, user):
        raise WrongCall(f"{shorten(user, 80)!r} is not a user's name")
    if not lifetime or not timedelta(seconds=1) <= lifetime <= _MAX_LIFETIME:
        raise WrongCall(f"--expires: should be from 1s to {_MAX_LIFETIME.days}d")
    if config.server.is_open:
        raise WrongCall("server.allow_unauthenticated shows every job to everyone; remove it first")
    store = PersonalTokens(Database(config.database()))
    return store.create(user, lifetime.total_seconds(), shorten(printable(label), 200))


def list_tokens(config: Config, user: str | None) -> list[PersonalToken]:
    return PersonalTokens(Database(config.database())).for_user(user and printable(user))


def revoke_tokens(config: Config, token_id: str | None, user: str | None) -> list[PersonalToken]:
    """Revokes one token, or all of one user's, and returns them."""
    if (token_id is None) == (user is None):
        raise WrongCall("name one token by its id, or all of a user's with --user")
    store = PersonalTokens(Database(config.database()))
    chosen = [each for each in store.for_user(user and printable(user)) if token_id in (None, each.id)]
    if not chosen:
        raise WrongCall("there is no such token; `attribution token list` shows their ids")
    store.revoke([each.id for each in chosen])
    return chosen
