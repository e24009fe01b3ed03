"""`token`: personal tokens. Anyone who can write to the store can create one for any user."""

import sys
from typing import Annotated

from typer import Argument, Option

from gpu_attribution.blueprint.core.periods import as_datetime
from gpu_attribution.blueprint.features.access.credentials import create_token, list_tokens, revoke_tokens
from gpu_attribution.cli import options
from gpu_attribution.cli.render import terminal
from gpu_attribution.cli.settings import duration_option, read_settings
from gpu_attribution.engine.model.diagnosis import to_json

_User = Annotated[str | None, Option("--user", metavar="USER", help="All of this user's tokens.")]


def create(
    user: Annotated[str, Argument(metavar="USER", help="As the scheduler spells it.")],
    expires: Annotated[str, Option(metavar="DURATION", help="How long it is valid.")] = "90d",
    label: Annotated[str, Option(metavar="TEXT", help="What it is for.")] = "",
    config: options.ConfigFile = None,
) -> None:
    """Print a new token for a user. It is shown only this once."""
    lifetime, settings = duration_option("--expires", expires), read_settings(config)
    token, text = create_token(settings, user, lifetime, label)
    scope = "an operator's: it opens every job" if user in settings.server.operators else f"for the jobs of {user}"
    print(f"Token {token.id} is {scope}, until {as_datetime(token.expires):%Y-%m-%d %H:%M} UTC.", file=sys.stderr)
    print(text)


def print_tokens(user: _User = None, as_json: options.AsJson = False, config: options.ConfigFile = None) -> None:
    """List tokens, without their secrets."""
    items, rows = [], []
    for token in list_tokens(read_settings(config), user):
        created, expires = as_datetime(token.created), as_datetime(token.expires)
        item = {"id": token.id, "user": token.user_name, "state": token.state, "label": token.label}
        items.append({**item, "created": created, "expires": expires})
        rows.append((token.id, token.user_name, token.state, created.date(), expires.date(), token.label))
    if as_json:
        print(to_json({"items": items}))
    elif rows:
        terminal.show(terminal.table(("Id", "User", "State", "Created", "Expires", "Label"), rows))
    else:
        print("No tokens.")


def revoke(
    token_id: Annotated[str | None, Argument(metavar="ID", help="As `token list` shows it.")] = None,
    user: _User = None,
    config: options.ConfigFile = None,
) -> None:
    """Revoke a token at once, and end the browser sessions that it began."""
    for token in revoke_tokens(read_settings(config), token_id, user):
        print(f"Token {token.id} of {token.user_name} is revoked.")
