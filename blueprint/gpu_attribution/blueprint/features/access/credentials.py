"""Tells who a token, a browser's session, a local account or a proxy's header stands for."""

import hashlib
import hmac
import ipaddress
import os
import pwd
import re
import secrets
import time
from collections.abc import Callable, Sequence

from gpu_attribution.blueprint.core.callers import OPERATOR, READER, Caller, caller_named
from gpu_attribution.blueprint.core.settings.service import USER_NAME, ServerSettings
from gpu_attribution.blueprint.store.credentials import PersonalTokens, Session, Sessions
from gpu_attribution.blueprint.store.database import Database


class Credentials:
    def __init__(self, settings: ServerSettings, database: Database, startup_token: str | None = None) -> None:
        self._settings, self._personal, self._sessions = settings, PersonalTokens(database), Sessions(database)
        # Writing includes reading, so a token in both lists writes.
        self._shared = {each.get_secret_value(): READER for each in settings.read_tokens}
        self._shared |= {each.get_secret_value(): OPERATOR for each in settings.write_tokens}
        self._shared |= {startup_token: OPERATOR} if startup_token else {}

    def of_token(self, text: str) -> Caller | None:
        if shared := [caller for token, caller in self._shared.items() if _same(text, token)]:
            return shared[0]
        personal = self._personal.verify(text)
        return caller_named(personal.user_name, self._settings) if personal else None

    def begin_session(self, token: str, seconds: int) -> str:
        """Returns the cookie. It is not the token itself, so it opens only pages."""
        cookie, expires = secrets.token_hex(32), int(time.time()) + seconds
        if personal := self._personal.verify(token):
            self._sessions.add(Session(_session_id(cookie), personal.id, None, expires))
        else:
            self._sessions.add(Session(_session_id(cookie), None, _hmac(cookie, token), expires))
        return cookie

    def end_session(self, cookie: str) -> None:
        # Anyone may ask for this, so only a real session takes the store's write lock.
        if session := self._session(cookie):
            self._sessions.delete(session.id)

    def of_session(self, cookie: str) -> Caller | None:
        """None also once the token that began the session is revoked, has expired or is no longer configured."""
        if not (session := self._session(cookie)):
            return None
        if session.personal_token_id:
            personal = self._personal.find_valid(session.personal_token_id)
            return caller_named(personal.user_name, self._settings) if personal else None
        callers = {_hmac(cookie, token): caller for token, caller in self._shared.items()}
        return callers.get(session.shared_token_hmac or "")

    def of_account(self, uid: int) -> Caller | None:
        """Root and the service's own account could open the store anyway. None for a uid without a name."""
        if uid in (0, os.geteuid()):
            return OPERATOR
        try:
            return caller_named(pwd.getpwuid(uid).pw_name, self._settings)
        except KeyError:
            return None

    def of_proxy(self, peer: str, values_of: Callable[[str], Sequence[str]]) -> Caller | None:
        """`peer` is the other end of the connection, and never what a header says it is."""
        if not (proxy := self._settings.proxy):
            return None
        try:
            address = ipaddress.ip_address(peer)
        except ValueError:
            return None
        address = getattr(address, "ipv4_mapped", None) or address
        # A second value is the browser's own, which the proxy should have replaced.
        names, proofs = values_of(proxy.user_header), values_of(proxy.secret_header)
        if not any(address in network for network in proxy.addresses) or len(names) != 1 or len(proofs) != 1:
            return None
        name = names[0].strip().removesuffix(proxy.strip_suffix)
        if _same(proofs[0], proxy.secret.get_secret_value()) and re.fullmatch(USER_NAME, name, re.ASCII):
            return caller_named(name, self._settings)
        return None

    def _session(self, cookie: str) -> Session | None:
        return self._sessions.find_valid(_session_id(cookie)) if cookie else None


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def _session_id(cookie: str) -> str:
    return hashlib.sha256(cookie.encode(errors="replace")).hexdigest()


def _hmac(cookie: str, token: str) -> str:
    return hmac.digest(cookie.encode(), token.encode(), "sha256").hex()
