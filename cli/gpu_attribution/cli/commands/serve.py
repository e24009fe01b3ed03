"""`serve`."""

from typing import Annotated

import typer

from gpu_attribution.api import server
from gpu_attribution.blueprint.runtime.service import Service
from gpu_attribution.cli import options
from gpu_attribution.cli.settings import read_settings, start_logging


def serve(
    host: Annotated[
        str | None, typer.Option(metavar="H", help="The address to listen on; by default 127.0.0.1.")
    ] = None,
    port: Annotated[int | None, typer.Option(metavar="P", min=0, max=65535, help="By default 8000.")] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="With no access configured, make every caller an operator.")
    ] = False,
    rules: options.RuleFolders = None,
    config: options.ConfigFile = None,
) -> None:
    """Serve the REST API and the dashboard."""
    start_logging(dated=True)
    settings = read_settings(config, rules)
    flags = {"host": host, "port": port, "allow_unauthenticated": allow_unauthenticated or None}
    given = {name: value for name, value in flags.items() if value is not None}
    settings = settings.model_copy(update={"server": settings.server.model_copy(update=given)})
    with server.listen(settings.server) as listener:
        server.serve(Service.of(settings), listener)
