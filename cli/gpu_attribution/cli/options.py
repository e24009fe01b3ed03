"""The options that several commands take, and the configuration that they add up to."""

import logging
import os
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from gpu_attribution.blueprint.core.config import Config
    from gpu_attribution.blueprint.diagnosis.lookup import Lookup

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RuleFolders = Annotated[
    list[Path] | None, typer.Option("--rules", metavar="DIR", help="A folder of your own signatures and rules.")
]
ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="The configuration; by default $ATTRIBUTION_CONFIG.")
]
AttemptNumber = Annotated[int | None, typer.Option("--attempt", min=1, metavar="N", help="The attempt, from 1.")]
Zone = Annotated[str | None, typer.Option("--timezone", metavar="ZONE", help="The zone of times that state none.")]
Cluster = Annotated[str | None, typer.Option("--cluster", metavar="NAME", help="The job's cluster.")]
Nodes = Annotated[
    str | None, typer.Option("--nodes", metavar="HOSTLIST", help="With --start: ask no scheduler, and look here.")
]
Start = Annotated[str | None, typer.Option("--start", metavar="TIME", help="With --nodes: when the job started.")]
End = Annotated[str | None, typer.Option("--end", metavar="TIME", help="With --nodes: when it ended.")]


def config_path(context: typer.Context, given: Path | None) -> Path | None:
    """--config may stand before the command or after it."""
    path: Path | None = given or context.find_root().obj
    return path


def config_file(context: typer.Context, given: Path | None) -> Path | None:
    """The file that `configuration` reads."""
    named = config_path(context, given) or os.environ.get("ATTRIBUTION_CONFIG")
    return Path(named) if named else None


def configuration(
    context: typer.Context, path: Path | None, rules: list[Path] | None = None, timezone: str | None = None
) -> "Config":
    from gpu_attribution.blueprint.core.config import load_config

    config = load_config(config_path(context, path))
    changes = {"rules": (*config.rules, *(rules or ())), "timezone": checked_zone(timezone) or config.timezone}
    return config.model_copy(update=changes)


def checked_zone(name: str | None) -> str | None:
    from gpu_attribution.engine.errors import InputError, WrongCall
    from gpu_attribution.engine.text.clock import parse_zone

    try:
        parse_zone(name or "UTC")
    except InputError as error:
        raise WrongCall(f"--timezone: {error}") from error
    return name


def checked_duration(flag: str, text: str | None) -> timedelta | None:
    from gpu_attribution.blueprint.core.durations import parse_duration
    from gpu_attribution.engine.errors import WrongCall

    try:
        return None if text is None else parse_duration(text)
    except ValueError as error:
        raise WrongCall(f"{flag}: {error}") from error


def lookup_of(job: str | None, **more: Any) -> "Lookup":
    from pydantic import ValidationError

    from gpu_attribution.blueprint.core.errors import first_problem
    from gpu_attribution.blueprint.diagnosis.lookup import STATIC, Lookup
    from gpu_attribution.engine.errors import WrongCall

    if job is None and not any(more.get(name) for name in ("nodes", "start", "end")):
        raise WrongCall("name a job with --job ID, or a window with --nodes and --start")
    try:
        return Lookup(job_id=STATIC if job is None else job, **more)
    except ValidationError as error:
        raise WrongCall(first_problem(error).replace("job_id", "--job")) from error


def start_logging(*, dated: bool = False, quiet: bool = False) -> None:
    logging.basicConfig(level=logging.WARNING, format=("%(asctime)s " if dated else "") + "attribution: %(message)s")
    for name in ("gpu_attribution", "uvicorn.access"):
        logging.getLogger(name).setLevel(logging.WARNING if quiet else logging.INFO)
