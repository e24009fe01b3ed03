"""Creates, lists and revokes personal tokens. Whoever can write to the store can create one for any user."""

import re
from datetime import timedelta

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.records import PersonalToken
from gpu_attribution.blueprint.core.settings.service import USER_NAME
from gpu_attribution.blueprint.store.credentials import PersonalTokens
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.wording import printable, shorten

_MAX_LIFETIME = timedelta(days=3650)


def create_token(config: Config, user: str, lifetime: timedelta | None, label: str) -> tuple[PersonalToken, str]:
    """Returns the token and its text. The text cannot be recovered later."""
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
