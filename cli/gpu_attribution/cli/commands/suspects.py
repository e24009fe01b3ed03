"""`fleet suspects`, `fleet repaired`, `fleet repairs` and `fleet gpu`."""

import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpu_attribution.blueprint.core.periods import parse_time_bound
from gpu_attribution.blueprint.fleet.suspects.cabling import read_cables
from gpu_attribution.blueprint.runtime.deployment import Deployment
from gpu_attribution.blueprint.views.fleet import FleetViews, exclude_hostlist
from gpu_attribution.cli import options
from gpu_attribution.cli.render import terminal
from gpu_attribution.cli.render.suspects import render_gpu, render_repairs, render_survey
from gpu_attribution.cli.settings import period_option, read_settings, start_logging
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.text.wording import printable


def suspects(
    since: options.Since = None,
    until: options.Until = None,
    cluster: options.OnlyCluster = None,
    as_json: options.AsJson = False,
    exclude: Annotated[
        bool, Option("--exclude", "--hostlist", help="Print only a hostlist, for sbatch --exclude.")
    ] = False,
    cabling: Annotated[
        Path | None,
        Option(metavar="FILE", help="The output of ibnetdiscover, or CSV; by default history.cabling."),
    ] = None,
    config: options.ConfigFile = None,
) -> None:
    """List the nodes, GPUs, links, ports and switches to repair, and the incidents."""
    start_logging()
    if as_json and exclude:
        raise WrongCall("give --json or --exclude, not both; the JSON has the hostlist under `exclude`")
    settings = read_settings(config)
    period = period_option(since, until, settings.history.window)
    if cabling:
        read_cables(cabling)  # a file given here must be readable; the survey would only add a note
        settings = settings.model_copy(update={"history": settings.history.model_copy(update={"cabling": cabling})})
    deployment = Deployment(settings)
    fleet = FleetViews(deployment, cluster)
    fleet.require_known_cluster()
    if until is None:
        deployment.update_link_counters()
    survey = fleet.suspects(period)
    if exclude:
        print(printable(exclude_hostlist(survey, "--cluster")))
        for note in survey.notes:
            if "cabling" in note:
                print(f"attribution: {printable(note)}", file=sys.stderr)
    else:
        terminal.show_result(survey, render_survey, as_json)


def repaired(
    name: Annotated[str, Argument(metavar="NAME", help="A node, a switch, or a GPU's UUID.")],
    gpu: Annotated[str | None, Option("--gpu", metavar="GPU", help="Only this GPU: a UUID or a PCI address.")] = None,
    port: Annotated[str | None, Option("--port", metavar="PORT", help="Only this port.")] = None,
    at: Annotated[str | None, Option(metavar="WHEN", help="An age such as 2h, or a time; by default now.")] = None,
    note: Annotated[str | None, Option(metavar="TEXT", help="What was done.")] = None,
    cluster: Annotated[str | None, Option(metavar="NAME", help="Its cluster, if the name is in several.")] = None,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """Record a repair, so that earlier faults no longer count."""
    deployment = Deployment(read_settings(config))
    moment = None if at is None else parse_time_bound("--at", at, time.time())
    repair = deployment.record_repair(name, cluster=cluster, gpu=gpu, port=port, moment=moment, note=note)
    if as_json:
        print(to_json(repair))
        return
    what = " ".join(filter(None, (repair.name, repair.part)))
    undo = f"`attribution fleet repairs --undo {repair.id}` takes it back"
    print(f"The history of {what} restarts at {repair.time:%Y-%m-%d %H:%M} UTC; {undo}.")


def repairs(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Only this node or switch.")] = None,
    undo: Annotated[str | None, Option(metavar="ID", help="Take back one that was recorded in error.")] = None,
    cluster: options.OnlyCluster = None,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """List the repairs that were recorded."""
    deployment = Deployment(read_settings(config))
    if undo is not None:
        if not deployment.undo_repair(undo):
            raise WrongCall(f"--undo: no repair has the id {undo}")
        print(f"Repair {undo} is taken back.", file=sys.stderr)
    terminal.show_result(FleetViews(deployment, cluster).repairs(name), render_repairs, as_json)


def gpu(
    uuid: Annotated[str, Argument(metavar="UUID", help="The GPU's UUID, or its serial number.")],
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """Print one GPU's history without any user's data, for a return to the vendor."""
    history = FleetViews(Deployment(read_settings(config))).gpu_history(uuid)
    if history is None:
        raise WrongCall(f"nothing is stored of a GPU {uuid}; `nvidia-smi -L` on its node gives its UUID")
    terminal.show_result(history, render_gpu, as_json)
