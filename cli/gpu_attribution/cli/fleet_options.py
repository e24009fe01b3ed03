"""The options that the fleet commands share."""

from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from gpu_attribution.blueprint.core.periods import Period

Since = Annotated[
    str | None, typer.Option("--since", metavar="WHEN", help="An age such as 30d, or a date such as 2026-03-01.")
]
Until = Annotated[str | None, typer.Option("--until", metavar="WHEN", help="Exclusive; by default now.")]
OnlyCluster = Annotated[str | None, typer.Option("--cluster", metavar="NAME", help="Only this cluster.")]


def checked_period(since: str | None, until: str | None, length: timedelta = timedelta(days=30)) -> "Period":
    from gpu_attribution.blueprint.core.periods import parse_period
    from gpu_attribution.engine.errors import WrongCall

    try:
        return parse_period(since, until, length)
    except WrongCall as error:
        raise WrongCall(f"--{error}") from error
