"""`fleet racks` and `plan place`."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from gpu_attribution.blueprint.fleet.racks.placement import make_scheduler_request, place_job
from gpu_attribution.blueprint.fleet.topology.cache import read_topology_file
from gpu_attribution.blueprint.runtime.deployment import Deployment
from gpu_attribution.blueprint.views.racks import RackViews
from gpu_attribution.cli import options
from gpu_attribution.cli.render import terminal
from gpu_attribution.cli.render.racks import render_placement, render_racks
from gpu_attribution.cli.settings import read_settings
from gpu_attribution.engine import InputError
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.text.hostlist import expand
from gpu_attribution.rules.parsers.topology import state_file

_Scheduler = StrEnum("_Scheduler", ("slurm", "kueue"))


def racks(
    cluster: options.OnlyCluster = None,
    save: Annotated[
        Path | None, Option(metavar="FILE", help="Also save the state, with running jobs, for `plan place`.")
    ] = None,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """Show each NVLink domain's free, busy and unavailable nodes."""
    views = RackViews(Deployment(read_settings(config)), cluster, for_command=True)
    if save:
        text = state_file.dump(views.topology_with_jobs())
        try:
            save.write_text(text, "utf-8")
        except OSError as error:
            raise InputError(f"{save}: {error.strerror}") from error
    surveys = views.surveys()
    if as_json:
        print(to_json({"clusters": surveys}))
    else:
        terminal.show([line for survey in surveys for line in render_racks(survey)][1:])
    raise Exit(int(all(survey.problem and not survey.racks for survey in surveys)))


def place(
    nodes: Annotated[int, Option(min=1, metavar="N", help="How many whole nodes the job needs.")],
    size: Annotated[
        int | None,
        Option("--slice", min=1, metavar="S", help="Nodes that must share a domain; by default as many as can."),
    ] = None,
    partition: Annotated[str | None, Option(metavar="NAME", help="Only this Slurm partition's nodes.")] = None,
    exclude: Annotated[str | None, Option(metavar="HOSTLIST", help="Nodes to avoid, besides suspects.")] = None,
    state: Annotated[
        Path | None, Option(metavar="FILE", help="From `fleet racks --save`, instead of the scheduler.")
    ] = None,
    scheduler: Annotated[
        _Scheduler | None, Option(help="The scheduler to write the request for; by default the fleet's.")
    ] = None,
    time_limit: Annotated[
        float, Option(min=0, max=86400, metavar="SECONDS", help="For the search for jobs to preempt.")
    ] = 20,
    cluster: options.OnlyCluster = None,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """Advise where to run a job, and what to preempt if it does not fit.

    Nothing is submitted or stopped. Exits 1 if there is no place.
    """
    settings = read_settings(config)
    topology = read_topology_file(state) if state else RackViews(Deployment(settings), cluster).topology_with_jobs()
    if exclude:
        topology = replace(topology, suspects=topology.suspects.union(expand(exclude)))
    placement = place_job(topology, nodes, size, partition, time_limit)
    request = make_scheduler_request(placement, topology, scheduler or topology.scheduler, settings.racks.label)
    if as_json:
        print(to_json(vars(placement) | vars(request)))
    else:
        terminal.show(render_placement(placement, request))
    raise Exit(int(not placement.fits))
