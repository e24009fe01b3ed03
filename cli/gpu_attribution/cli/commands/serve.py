"""`serve`, and `demo`, which serves generated data."""

import signal
import sys
import tempfile
from typing import Annotated

from typer import Option

from gpu_attribution.api import server
from gpu_attribution.blueprint.core.settings.service import ServerSettings
from gpu_attribution.blueprint.demo.fleet import create_demo
from gpu_attribution.blueprint.runtime.service import Service
from gpu_attribution.blueprint.views.job_report import JobReport
from gpu_attribution.cli import options
from gpu_attribution.cli.render import terminal
from gpu_attribution.cli.render.report import render_report
from gpu_attribution.cli.settings import read_settings, start_logging
from gpu_attribution.engine import InputError


def serve(
    host: Annotated[str | None, Option(metavar="H", help="The address to listen on; by default 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(metavar="P", min=0, max=65535, help="By default 8000.")] = None,
    allow_unauthenticated: Annotated[
        bool, Option("--allow-unauthenticated", help="With no access configured, make every caller an operator.")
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


def demo(
    port: Annotated[int | None, Option(metavar="P", min=0, max=65535, help="By default 8000, or any free one.")] = None,
) -> None:
    """Serve the dashboard on a month of a fictional fleet."""
    start_logging(quiet=True)
    try:
        listener = server.listen(ServerSettings() if port is None else ServerSettings(port=port))
    except InputError:
        if port is not None:
            raise
        listener = server.listen(ServerSettings(port=0))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # an orderly exit removes the scratch store
    with listener, tempfile.TemporaryDirectory(prefix="attribution-demo-") as folder:
        print("Generating and diagnosing a month of a fictional NVL72 fleet...\n", file=sys.stderr)
        service, example = create_demo(folder)
        terminal.show(render_report(JobReport(example.diagnosis, service.pipeline.ruleset.causes), terminal.width()))
        address = server.listener_url(listener)
        print(f"\nThe dashboard, with demo data:  {address}/")
        print(f"This job's page:                {address}/diagnoses/{example.id}")
        print("Ctrl-C stops it, and removes the data.", flush=True)
        server.serve(service, listener, demo=True)
