"""The options that several commands take. Every command imports this module, so it must stay quick to import."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from gpu_attribution.engine.errors import InputError, WrongCall
from gpu_attribution.engine.text.clock import parse_zone


def _inherit_config(context: Context, path: Path | None) -> Path | None:
    """Lets --config stand before the command's name as well as after it."""
    return path or context.find_root().params.get("config")


ConfigFile = Annotated[
    Path | None,
    Option(
        "--config", metavar="FILE", callback=_inherit_config, help="The configuration; by default $ATTRIBUTION_CONFIG."
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
RuleFolders = Annotated[
    list[Path] | None, Option("--rules", metavar="DIR", help="A folder of your own signatures and rules.")
]
Zone = Annotated[str | None, Option("--timezone", metavar="ZONE", help="The zone of timestamps that have none.")]

# Options that name a job.
AttemptNumber = Annotated[int | None, Option("--attempt", min=1, metavar="N", help="The attempt, from 1.")]
Cluster = Annotated[str | None, Option("--cluster", metavar="NAME", help="The job's cluster.")]
Nodes = Annotated[
    str | None, Option("--nodes", metavar="HOSTLIST", help="With --start: the job's nodes, without a scheduler.")
]
Start = Annotated[str | None, Option("--start", metavar="TIME", help="With --nodes: when the job started.")]
End = Annotated[str | None, Option("--end", metavar="TIME", help="With --nodes: when it ended.")]

# Options that narrow a report on the fleet.
Since = Annotated[
    str | None, Option("--since", metavar="WHEN", help="An age such as 30d, or a date such as 2026-03-01.")
]
Until = Annotated[str | None, Option("--until", metavar="WHEN", help="Exclusive; by default now.")]
OnlyCluster = Annotated[str | None, Option("--cluster", metavar="NAME", help="Only this cluster.")]


def check_zone(name: str | None) -> None:
    try:
        parse_zone(name or "UTC")
    except InputError as error:
        raise WrongCall(f"--timezone: {error}") from error
