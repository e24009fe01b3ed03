"""`demo`: the product at work, with nothing to set up."""

import signal
import sys
import tempfile
from datetime import UTC, datetime
from typing import Annotated

import typer

from gpu_attribution.cli import options


def demo(
    port: Annotated[
        int | None, typer.Option(metavar="P", min=0, max=65535, help="By default 8000, or any free one.")
    ] = None,
) -> None:
    """Serve the dashboard on a month of a fictional fleet."""
    from pydantic import SecretStr

    from gpu_attribution.api import server
    from gpu_attribution.blueprint.core.config import Config
    from gpu_attribution.blueprint.core.settings.service import ServerSettings
    from gpu_attribution.blueprint.demo.fleet import fill
    from gpu_attribution.blueprint.demo.racks import use_demo_racks
    from gpu_attribution.blueprint.runtime.service import Service
    from gpu_attribution.cli.render import report, terminal
    from gpu_attribution.engine import InputError

    options.start_logging(quiet=True)
    try:
        listener = server.listen(ServerSettings() if port is None else ServerSettings(port=port))
    except InputError:
        if port is not None:
            raise
        listener = server.listen(ServerSettings(port=0))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that the scratch store is removed
    with listener, tempfile.TemporaryDirectory(prefix="attribution-demo-") as folder:
        print("Generating and diagnosing a month of a fictional NVL72 fleet...\n", file=sys.stderr)
        # Made without the environment, which may name a real store.
        service = Service.of(Config.model_construct(database_url=SecretStr(f"sqlite:///{folder}/demo.db")))
        use_demo_racks(service.config)
        example = fill(service.database, service.pipeline.ruleset, datetime.now(UTC))
        terminal.show(report.render(example.diagnosis, service.pipeline.ruleset.causes, terminal.width()))
        address = server.url_of(listener)
        print(f"\nThe dashboard, with demo data:  {address}/")
        print(f"This job's page:                {address}/diagnoses/{example.id}")
        print("Ctrl-C stops it, and removes the data.", flush=True)
        server.serve(service, listener, demo=True)
