"""`unrecognised`: the recurring lines that no signature knows."""

import time
from typing import Annotated

import typer

from gpu_attribution.cli import options


def unrecognised(
    context: typer.Context,
    since: Annotated[str, typer.Option(metavar="30d", help="Jobs that ended within this time.")] = "30d",
    cluster: Annotated[str | None, typer.Option(metavar="NAME", help="Only this cluster.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="The most lines to list.")] = 20,
    min_jobs: Annotated[int, typer.Option(metavar="N", min=1, help="The fewest jobs that a line must be in.")] = 2,
    signatures: Annotated[bool, typer.Option("--signatures", help="Print a draft signature for each.")] = False,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """List the recurring lines behind unknown verdicts, as candidates for signatures."""
    from gpu_attribution.blueprint.features.corrections.unrecognised import find_unrecognised as find
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.cli.render import corrections, terminal
    from gpu_attribution.engine.model.diagnosis import to_json
    from gpu_attribution.engine.text.wording import plural, printable

    reach = options.checked_duration("--since", since)
    start = time.time() - (reach.total_seconds() if reach else 0)
    database = Database(options.configuration(context, config).database())
    found = find(database, start, cluster and printable(cluster), limit=limit, fewest_jobs=min_jobs)
    if as_json:
        print(to_json(found))
    elif signatures:
        print("# Drafts. Keep those whose line ends a job, give each its cause, and run `attribution rules check`.")
        for each in (each for each in found.items if each.signature):
            print(f"\n# {plural(each.jobs, 'job')}, {plural(each.users, 'user')}\n{each.signature}", end="")
    else:
        terminal.show(corrections.candidates(found))
