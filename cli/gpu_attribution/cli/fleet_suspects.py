"""What to repair, what was repaired, and one GPU's history."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from gpu_attribution.cli import options
from gpu_attribution.cli.fleet_options import OnlyCluster, Since, Until, checked_period
from gpu_attribution.cli.options import AsJson, ConfigFile

app = typer.Typer(rich_markup_mode=None)


@app.command()
def suspects(
    context: typer.Context,
    since: Since = None,
    until: Until = None,
    cluster: OnlyCluster = None,
    as_json: AsJson = False,
    exclude: Annotated[
        bool, typer.Option("--exclude", "--hostlist", help="Print only a hostlist, for sbatch --exclude.")
    ] = False,
    cabling: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The output of ibnetdiscover, or CSV; by default history.cabling."),
    ] = None,
    config: ConfigFile = None,
) -> None:
    """List the nodes, GPUs, links, ports and switches to repair, and the incidents."""
    from gpu_attribution.blueprint.fleet.suspects.cabling import read_cables
    from gpu_attribution.blueprint.fleet.suspects.survey import survey
    from gpu_attribution.blueprint.store import totals
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.cli.render import suspects as suspects_report
    from gpu_attribution.cli.render import terminal
    from gpu_attribution.engine.errors import WrongCall
    from gpu_attribution.engine.model.diagnosis import to_json
    from gpu_attribution.engine.text.wording import listed, printable

    options.start_logging()
    if as_json and exclude:
        raise WrongCall("give --json or --exclude, not both; the JSON has the hostlist under `exclude`")
    settings = options.configuration(context, config)
    period = checked_period(since, until, settings.history.window)
    if cabling:
        read_cables(cabling)
        settings = settings.model_copy(update={"history": settings.history.model_copy(update={"cabling": cabling})})
    database = Database(settings.database())
    if cluster is not None and cluster not in (clusters := totals.clusters(database)):
        known = f", but on {listed([each or '(no cluster)' for each in clusters], 8)}" if clusters else ""
        raise WrongCall(f"--cluster: no stored job ran on {cluster}{known}")
    if settings.prometheus and until is None:
        from gpu_attribution.blueprint.fleet.suspects.link_watch import read_link_counters

        read_link_counters(database, settings)
    found = survey(database, settings, period, cluster)
    if as_json:
        print(to_json(found))
    elif not exclude:
        terminal.show(suspects_report.of_survey(found))
    elif len(found.exclude) > 1:
        raise WrongCall(f"there are suspects on {listed(list(found.exclude), 8)}; choose one with --cluster")
    else:
        print(printable("".join(found.exclude.values())))
        print(
            *(f"attribution: {printable(note)}\n" for note in found.notes if "cabling" in note), end="", file=sys.stderr
        )


@app.command()
def repaired(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A node, a switch, or a GPU's UUID.")],
    gpu: Annotated[
        str | None, typer.Option("--gpu", metavar="GPU", help="Only this GPU: a UUID or a PCI address.")
    ] = None,
    port: Annotated[str | None, typer.Option("--port", metavar="PORT", help="Only this port.")] = None,
    at: Annotated[
        str | None, typer.Option(metavar="WHEN", help="An age such as 2h, or a time; by default now.")
    ] = None,
    note: Annotated[str | None, typer.Option(metavar="TEXT", help="What was done.")] = None,
    cluster: Annotated[str | None, typer.Option(metavar="NAME", help="Its cluster, if the name is in several.")] = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Record a repair, so that what came before no longer counts."""
    from gpu_attribution.blueprint.core.periods import parse_time_bound
    from gpu_attribution.blueprint.fleet.suspects.repairs import record_repair
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.engine.model.diagnosis import to_json

    settings, moment = (
        options.configuration(context, config),
        None if at is None else parse_time_bound("--at", at, time.time()),
    )
    database = Database(settings.database())
    made = record_repair(database, settings, name, cluster=cluster, gpu=gpu, port=port, moment=moment, note=note)
    what = " ".join(filter(None, (made.name, made.part)))
    undo = f"`attribution fleet repairs --undo {made.id}` takes it back"
    print(to_json(made) if as_json else f"The history of {what} restarts at {made.time:%Y-%m-%d %H:%M} UTC; {undo}.")


@app.command()
def repairs(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Only this node or switch.")] = None,
    undo: Annotated[str | None, typer.Option(metavar="ID", help="Take back one that was recorded in error.")] = None,
    cluster: OnlyCluster = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """List the repairs that were recorded."""
    from gpu_attribution.blueprint.fleet.suspects.repairs import recorded_repairs, undo_repair
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.cli.render import suspects as suspects_report
    from gpu_attribution.cli.render import terminal
    from gpu_attribution.engine.errors import WrongCall
    from gpu_attribution.engine.model.diagnosis import to_json

    database = Database(options.configuration(context, config).database())
    if undo is not None:
        if not undo_repair(database, undo):
            raise WrongCall(f"--undo: no repair has the id {undo}")
        typer.echo(f"Repair {undo} is taken back.", err=True)
    found = recorded_repairs(database, name, cluster)
    if as_json:
        print(to_json({"items": found}))
    else:
        terminal.show(suspects_report.of_repairs(found))


@app.command()
def gpu(
    context: typer.Context,
    uuid: Annotated[str, typer.Argument(metavar="UUID", help="The GPU's UUID, or its serial number.")],
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Print one GPU's history without any user's data, for a return to the vendor."""
    from gpu_attribution.blueprint.fleet.suspects.gpu_history import gpu_history
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.cli.render import suspects as suspects_report
    from gpu_attribution.cli.render import terminal
    from gpu_attribution.engine.errors import WrongCall
    from gpu_attribution.engine.model.diagnosis import to_json

    found = gpu_history(Database(options.configuration(context, config).database()), uuid)
    if found is None:
        raise WrongCall(f"nothing is stored of a GPU {uuid}; `nvidia-smi -L` on its node gives its UUID")
    if as_json:
        print(to_json(found))
    else:
        terminal.show(suspects_report.of_gpu(found))
