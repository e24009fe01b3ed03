"""`fleet report` and `fleet import`."""

import math
import time
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, cast

from pydantic import ValidationError
from typer import Argument, Option

from gpu_attribution.blueprint.core.errors import first_problem
from gpu_attribution.blueprint.core.periods import parse_time_bound
from gpu_attribution.blueprint.core.settings.fleet import FleetSettings
from gpu_attribution.blueprint.core.written_dates import DateOrder
from gpu_attribution.blueprint.fleet.reliability.outage_files import ImportOptions
from gpu_attribution.blueprint.fleet.reliability.report import DIMENSIONS, Dimension
from gpu_attribution.blueprint.runtime.deployment import Deployment
from gpu_attribution.blueprint.views.fleet import FleetViews
from gpu_attribution.cli import options
from gpu_attribution.cli.render import terminal
from gpu_attribution.cli.render.reliability import render_import, render_reliability
from gpu_attribution.cli.settings import period_option, read_settings
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.clock import parse_zone

_Grouping = StrEnum("_Grouping", ("cluster", "account", "partition", "gpu_model", "size"))
_Dates = StrEnum("_Dates", ("dmy", "mdy"))


def report(
    since: options.Since = None,
    until: options.Until = None,
    cluster: options.OnlyCluster = None,
    by: Annotated[list[_Grouping] | None, Option(help="Group only by this, and list every group.")] = None,
    gpus: Annotated[
        list[int] | None, Option(min=1, max=10**7, metavar="N", help="A job size to advise an interval for.")
    ] = None,
    interval: Annotated[
        str | None, Option("--checkpoint-interval", metavar="1h", help="The interval to assume.")
    ] = None,
    stall: Annotated[
        str | None, Option("--checkpoint-stall", metavar="60s", help="The time to assume for a save.")
    ] = None,
    restart: Annotated[
        str | None, Option("--restart-time", metavar="10m", help="The time to assume for a restart.")
    ] = None,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """Report interruptions, their cost, goodput and node availability, compared with the period before.

    The period is whole UTC days, by default the last 30.
    """
    period = None if since is None and until is None else period_option(since, until)
    settings = read_settings(config)
    flags = {"checkpoint_interval": interval, "checkpoint_stall": stall, "restart_time": restart}
    assumptions = {name: text for name, text in flags.items() if text}
    try:
        fleet = FleetSettings.model_validate(dict(settings.fleet) | assumptions)
    except ValidationError as error:
        raise WrongCall("--" + first_problem(error).replace("_", "-")) from error
    views = FleetViews(Deployment(settings.model_copy(update={"fleet": fleet})), cluster)
    dimensions = [cast(Dimension, each.value) for each in by] if by else DIMENSIONS
    found = views.reliability(period, dimensions, gpus or (), stall_is_given=stall is not None)
    terminal.show_result(found, partial(render_reliability, all_groups=bool(by)), as_json)


def import_outages(
    file: Annotated[Path, Argument(metavar="FILE", help="CSV or JSON; - for standard input.")],
    nodes: Annotated[
        int | None, Option(min=1, max=10**7, metavar="N", help="The cluster's size, healthy nodes included.")
    ] = None,
    since: Annotated[
        str | None, Option(metavar="WHEN", help="When the record begins; by default at its first event.")
    ] = None,
    until: Annotated[str | None, Option(metavar="WHEN", help="When it ends; by default at its last event.")] = None,
    days: Annotated[float | None, Option(min=0.01, max=3660, metavar="N", help="How long it is.")] = None,
    start: Annotated[str | None, Option(metavar="DATE", help="Day 0, if its times count days.")] = None,
    cluster: Annotated[str | None, Option(metavar="NAME", help="The cluster of these nodes.")] = None,
    dates: Annotated[_Dates | None, Option(help="The order in a date such as 01/02/2026.")] = None,
    timezone: options.Zone = None,
    replace: Annotated[bool, Option("--replace", help="Drop what was imported for the cluster before.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the file's figures, and store nothing.")] = False,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """Store node outages from a file with the columns node, start and end. Importing it again changes nothing."""

    def parse_time(flag: str, text: str | None) -> int | None:
        return None if text is None else parse_time_bound(flag, text, time.time())

    if days is not None and math.isnan(days):  # the range check lets "nan" through
        raise WrongCall("--days: should be a number")
    settings = read_settings(config, timezone=timezone)
    given = ImportOptions(
        cluster=cluster,
        nodes=nodes,
        since=parse_time("--since", since),
        until=parse_time("--until", until),
        days=days,
        day_zero=parse_time("--start", start),
        zone=parse_zone(settings.timezone or "UTC"),
        dates=cast(DateOrder, dates.value) if dates else None,
    )
    result = Deployment(settings).import_outages(file, given, replace=replace, dry_run=dry_run)
    terminal.show_result(result, render_import, as_json)
