"""`token`: personal tokens. Whoever can write to the store can make one for any user."""

import re
import sys
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from gpu_attribution.cli import options

if TYPE_CHECKING:
    from gpu_attribution.blueprint.core.config import Config
    from gpu_attribution.blueprint.store.credentials import PersonalTokens
from gpu_attribution.cli.render.terminal import note, table

app = typer.Typer(rich_markup_mode=None)
_token = typer.Typer(help="Create, list and revoke personal tokens.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(_token, name="token")

_LONGEST_LIFE = timedelta(days=3650)
_User = Annotated[str | None, typer.Option("--user", metavar="USER", help="All of this user's.")]


@_token.command()
def create(
    context: typer.Context,
    user: Annotated[str, typer.Argument(metavar="USER", help="As the scheduler spells it.")],
    expires: Annotated[str, typer.Option(metavar="DURATION", help="How long it is valid.")] = "90d",
    label: Annotated[str, typer.Option(metavar="TEXT", help="What it is for.")] = "",
    config: options.ConfigFile = None,
) -> None:
    """Print a new token for a user. It is shown only this once."""
    from gpu_attribution.blueprint.core.settings.service import USER_NAME
    from gpu_attribution.engine.errors import WrongCall
    from gpu_attribution.engine.text.wording import printable, shorten

    life, settings = options.checked_duration("--expires", expires), options.configuration(context, config)
    if not re.fullmatch(USER_NAME, user):
        raise WrongCall(f"{shorten(user, 80)!r} is not a user's name")
    if not life or not timedelta(seconds=1) <= life <= _LONGEST_LIFE:
        raise WrongCall(f"--expires: should be from 1s to {_LONGEST_LIFE.days}d")
    if settings.server.is_open:
        raise WrongCall("server.allow_unauthenticated shows every job to everyone; remove it first")
    token, text = _store(settings).create(user, life.total_seconds(), shorten(printable(label), 200))
    reach = "an operator's: it opens every job" if user in settings.server.operators else f"for the jobs of {user}"
    print(f"Token {token.id} is {reach}, until {_time(token.expires):%Y-%m-%d %H:%M} UTC.", file=sys.stderr)
    print(text)


@_token.command("list")
def list_tokens(
    context: typer.Context, user: _User = None, as_json: options.AsJson = False, config: options.ConfigFile = None
) -> None:
    """List tokens, without their secrets."""
    from gpu_attribution.cli.render import terminal
    from gpu_attribution.engine.model.diagnosis import to_json
    from gpu_attribution.engine.text.wording import printable

    tokens = _store(options.configuration(context, config)).of(user and printable(user))
    if as_json:
        items = [
            {"id": each.id, "user": each.user_name, "state": each.state, "label": each.label}
            | {"created": _time(each.created), "expires": _time(each.expires)}
            for each in tokens
        ]
        print(to_json({"items": items}))
        return
    rows = [
        (each.id, each.user_name, each.state, _time(each.created).date(), _time(each.expires).date(), each.label)
        for each in tokens
    ]
    headers = ("Id", "User", "State", "Created", "Expires", "Label")
    terminal.show(table(headers, rows) if rows else note("No tokens."))


@_token.command()
def revoke(
    context: typer.Context,
    token_id: Annotated[str | None, typer.Argument(metavar="ID", help="As `token list` shows it.")] = None,
    user: _User = None,
    config: options.ConfigFile = None,
) -> None:
    """End a token at once, and the browser sessions that it began."""
    from gpu_attribution.engine.errors import WrongCall
    from gpu_attribution.engine.text.wording import printable

    if (token_id is None) == (user is None):
        raise WrongCall("name one token by its id, or all of a user's with --user")
    store = _store(options.configuration(context, config))
    chosen = [each for each in store.of(user and printable(user)) if token_id in (None, each.id)]
    if not chosen:
        raise WrongCall("there is no such token; `attribution token list` shows their ids")
    store.revoke([each.id for each in chosen])
    for each in chosen:
        print(f"Token {each.id} of {each.user_name} is revoked.")


def _store(config: "Config") -> "PersonalTokens":
    from gpu_attribution.blueprint.store.credentials import PersonalTokens
    from gpu_attribution.blueprint.store.database import Database

    return PersonalTokens(Database(config.database()))


def _time(seconds: int) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
