"""`fleet report` and `fleet import`: how reliable the fleet is."""

import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated, cast

import typer

from gpu_attribution.cli import fleet_options, options

app = typer.Typer(rich_markup_mode=None)

By = StrEnum("By", ("cluster", "account", "partition", "gpu_model", "size"))
Dates = StrEnum("Dates", ("dmy", "mdy"))


@app.command()
def report(
    context: typer.Context,
    since: fleet_options.Since = None,
    until: fleet_options.Until = None,
    cluster: fleet_options.OnlyCluster = None,
    by: Annotated[list[By] | None, typer.Option(help="List every group of this kind, and no other kind.")] = None,
    gpus: Annotated[
        list[int] | None, typer.Option(min=1, max=10**7, metavar="N", help="A job size to advise an interval for.")
    ] = None,
    interval: Annotated[str | None, typer.Option("--checkpoint-interval", metavar="1h", help="Assume this.")] = None,
    stall: Annotated[str | None, typer.Option("--checkpoint-stall", metavar="60s", help="Assume this.")] = None,
    restart: Annotated[str | None, typer.Option("--restart-time", metavar="10m", help="Assume this.")] = None,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """Interruptions, their cost, goodput and node availability, against the period before.

    The period is whole UTC days, by default the last 30.
    """
    from pydantic import ValidationError

    from gpu_attribution.blueprint.core.errors import first_problem
    from gpu_attribution.blueprint.core.settings.fleet import FleetSettings
    from gpu_attribution.blueprint.fleet.reliability import report as reports
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.cli.render import reliability, terminal
    from gpu_attribution.engine.errors import WrongCall
    from gpu_attribution.engine.model.diagnosis import to_json

    period = None if since is None and until is None else fleet_options.checked_period(since, until)
    settings = options.configuration(context, config)
    given = {"checkpoint_interval": interval, "checkpoint_stall": stall, "restart_time": restart}
    try:
        fleet = FleetSettings.model_validate(
            dict(settings.fleet) | {name: text for name, text in given.items() if text}
        )
    except ValidationError as error:
        raise WrongCall("--" + first_problem(error).replace("_", "-")) from error
    found = reports.build_report(
        Database(settings.database()),
        settings.model_copy(update={"fleet": fleet}),
        period,
        cluster,
        by=[cast(reports.Dimension, each.value) for each in by] if by else reports.DIMENSIONS,
        sizes=sorted(set(gpus or ())),
        stall_is_given=stall is not None,
    )
    if as_json:
        print(to_json(found))
    else:
        terminal.show(reliability.render(found, in_full=bool(by)))


@app.command("import")
def import_outages(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="CSV or JSON; - for standard input.")],
    nodes: Annotated[
        int | None, typer.Option(min=1, max=10**7, metavar="N", help="The cluster's size, healthy nodes included.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="When the record begins; else its first event.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="When it ends; else its last event.")] = None,
    days: Annotated[float | None, typer.Option(min=0.01, max=3660, metavar="N", help="How long it is.")] = None,
    start: Annotated[str | None, typer.Option(metavar="DATE", help="Day 0, if its times count days.")] = None,
    cluster: Annotated[str | None, typer.Option(metavar="NAME", help="Whose nodes these are.")] = None,
    dates: Annotated[Dates | None, typer.Option(help="The order in a date such as 01/02/2026.")] = None,
    timezone: options.Zone = None,
    replace: Annotated[bool, typer.Option("--replace", help="Drop what was imported for the cluster before.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the file's figures, and store nothing.")] = False,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """Store node outages from a file with the columns node, start and end. Importing it again changes nothing."""
    from gpu_attribution.blueprint.core.periods import parse_time_bound
    from gpu_attribution.blueprint.core.written_dates import DateOrder
    from gpu_attribution.blueprint.fleet.reliability.importing import import_file
    from gpu_attribution.blueprint.fleet.reliability.outage_files import ImportOptions
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.cli.render import reliability, terminal
    from gpu_attribution.engine.errors import WrongCall
    from gpu_attribution.engine.model.diagnosis import to_json
    from gpu_attribution.engine.text.clock import parse_zone

    def moment(flag: str, text: str | None) -> int | None:
        return None if text is None else parse_time_bound(flag, text, time.time())

    if days != days:  # the range check lets "nan" through
        raise WrongCall("--days: should be a number")
    settings = options.configuration(context, config, timezone=timezone)
    stated = ImportOptions(
        cluster=cluster,
        nodes=nodes,
        since=moment("--since", since),
        until=moment("--until", until),
        days=days,
        day_zero=moment("--start", start),
        zone=parse_zone(settings.timezone or "UTC"),
        dates=cast(DateOrder, dates.value) if dates else None,
    )
    database = None if dry_run else Database(settings.database())
    imported = import_file(file, stated, settings.fleet, database, replacing=replace)
    if as_json:
        print(to_json(imported))
    else:
        terminal.show(reliability.render_import(imported))
