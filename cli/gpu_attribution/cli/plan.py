"""`plan`: how to slice the racks, and where to put a job."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gpu_attribution.cli import options
from gpu_attribution.cli.fleet_options import OnlyCluster
from gpu_attribution.cli.options import AsJson, ConfigFile

app = typer.Typer(help="Choose a slice size, or a place for a job.", no_args_is_help=True, rich_markup_mode=None)


class Dialect(StrEnum):
    slurm = "slurm"
    kueue = "kueue"


@app.command()
def slices(
    context: typer.Context,
    racks: Annotated[int | None, typer.Option(min=1, max=10**6, metavar="R", help="By default the fleet's.")] = None,
    nodes_per_rack: Annotated[int | None, typer.Option(min=1, metavar="N", help="By default the fleet's.")] = None,
    unavailable: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Of node time, such as 0.02; by default as measured.")
    ] = None,
    cluster: OnlyCluster = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Show how many nodes each slice size leaves usable."""
    from gpu_attribution.blueprint.fleet.racks.slices import Basis, plan_slices, rack_sizes
    from gpu_attribution.cli.render import racks as rack_tables
    from gpu_attribution.cli.render import terminal
    from gpu_attribution.engine.model.diagnosis import to_json

    basis: Basis = "given"
    fleet = None
    if not (racks and nodes_per_rack):
        from gpu_attribution.blueprint.fleet.topology.cache import get_topology_cache

        settings = options.configuration(context, config)
        fleet = get_topology_cache(settings).one(cluster).required(4 * settings.racks.timeout)
    sizes = rack_sizes(fleet, racks, nodes_per_rack)
    if unavailable is None:
        from gpu_attribution.blueprint.fleet.racks.status import estimate_unavailability
        from gpu_attribution.blueprint.store.database import Database

        settings = options.configuration(context, config)
        unavailable, basis = estimate_unavailability(settings, Database(settings.database()), cluster)
    plan = plan_slices(sizes, unavailable, basis)
    if as_json:
        print(to_json(plan))
    else:
        terminal.show(rack_tables.slices(plan))


@app.command()
def place(
    context: typer.Context,
    nodes: Annotated[int, typer.Option(min=1, metavar="N", help="How many whole nodes the job needs.")],
    size: Annotated[
        int | None,
        typer.Option(
            "--slice", min=1, metavar="S", help="Nodes that must share a domain; by default the most that can."
        ),
    ] = None,
    partition: Annotated[str | None, typer.Option(metavar="NAME", help="Only this Slurm partition's nodes.")] = None,
    exclude: Annotated[str | None, typer.Option(metavar="HOSTLIST", help="Nodes to avoid, as suspects are.")] = None,
    state: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From `fleet racks --save`, instead of the scheduler.")
    ] = None,
    scheduler: Annotated[Dialect | None, typer.Option(help="Whose words to answer in; by default the fleet's.")] = None,
    time_limit: Annotated[
        float, typer.Option(min=0, max=86400, metavar="SECONDS", help="For the search for jobs to preempt.")
    ] = 20,
    cluster: OnlyCluster = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Advise where to run a job, and what to preempt if it does not fit.

    Nothing is submitted or stopped. Exits 1 if there is no place.
    """
    from dataclasses import replace

    from gpu_attribution.blueprint.fleet.racks import placement, status
    from gpu_attribution.blueprint.fleet.topology.cache import get_topology_cache, read_topology_file
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.cli.render import racks as rack_tables
    from gpu_attribution.cli.render import terminal
    from gpu_attribution.engine.model.diagnosis import to_json
    from gpu_attribution.engine.text.hostlist import expand

    settings = options.configuration(context, config)
    if state:
        fleet = read_topology_file(state)
    else:
        fleet = status.topology_with_jobs(
            get_topology_cache(settings).one(cluster), settings, Database(settings.database())
        )
    fleet = replace(fleet, suspects=fleet.suspects.union(expand(exclude) if exclude else ()))
    plan = placement.place_job(fleet, nodes, size, partition, time_limit)
    advice = placement.make_scheduler_request(plan, fleet, scheduler or fleet.scheduler, settings.racks.label)
    if as_json:
        print(to_json(vars(plan) | vars(advice)))
    else:
        terminal.show(rack_tables.placement(plan, advice))
    raise typer.Exit(int(not plan.fits))
