"""`fleet racks`: the NVLink domains, and the state of their nodes."""

from pathlib import Path
from typing import Annotated

import typer

from gpu_attribution.cli import options
from gpu_attribution.cli.fleet_options import OnlyCluster
from gpu_attribution.cli.options import AsJson, ConfigFile

app = typer.Typer(rich_markup_mode=None)


@app.command()
def racks(
    context: typer.Context,
    cluster: OnlyCluster = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also save the state, with running jobs, for `plan place`.")
    ] = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Show each NVLink domain's free, busy and unavailable nodes."""
    from gpu_attribution.blueprint.fleet.racks import status
    from gpu_attribution.blueprint.fleet.topology.cache import get_topology_cache
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.cli.render import racks as rack_tables
    from gpu_attribution.cli.render import terminal
    from gpu_attribution.engine import InputError
    from gpu_attribution.engine.model.diagnosis import to_json
    from gpu_attribution.rules.parsers.topology import state_file

    settings = options.configuration(context, config)
    atlas, database = get_topology_cache(settings), Database(settings.database())
    if save:
        saved = state_file.dump(status.topology_with_jobs(atlas.one(cluster), settings, database))
        try:
            save.write_text(saved, "utf-8")
        except OSError as error:
            raise InputError(f"{save}: {error.strerror}") from error
    found = [
        status.describe_racks(each.name, *status.current_topology(each, settings, database, 4 * settings.racks.timeout))
        for each in ([atlas.one(cluster)] if cluster else atlas.clusters())
    ]
    if as_json:
        print(to_json({"clusters": found}))
    else:
        terminal.show([line for each in found for line in rack_tables.racks(each)][1:])
    raise typer.Exit(int(all(each.problem and not each.racks for each in found)))
