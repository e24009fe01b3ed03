"""`worker`, `parked` and `prune`: the commands of a large installation."""

import logging
import sys
import time
from contextlib import redirect_stdout
from typing import Annotated

import typer

from gpu_attribution.cli import options


def worker(context: typer.Context, rules: options.RuleFolders = None, config: options.ConfigFile = None) -> None:
    """Diagnose the jobs that the API and the sweep queue. Needs PostgreSQL; run one for each core."""
    import asyncio
    import gc

    from gpu_attribution.blueprint.runtime.service import Service
    from gpu_attribution.blueprint.runtime.worker import Worker

    options.start_logging(dated=True)
    logging.getLogger("psycopg.pool").setLevel(logging.ERROR)  # it reports each try to reconnect
    with redirect_stdout(sys.stderr):  # a site's rule may print
        service = Service.of(options.configuration(context, config, rules))
        own = Worker(service)
        if not service.config.workers.enabled:
            logging.getLogger(__name__).warning("workers.enabled is not set here; the API and the sweep need it")
        gc.freeze()
        asyncio.run(own.run())


def parked(
    context: typer.Context,
    retry: Annotated[bool, typer.Option("--retry", help="Have the next sweep try them all again.")] = False,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """List the jobs that failed every try, and why."""
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.blueprint.store.sweeps import Sweeps
    from gpu_attribution.engine.model.diagnosis import to_json
    from gpu_attribution.engine.text.wording import plural, printable

    sweeps = Sweeps(Database(options.configuration(context, config).database()))
    found = sweeps.parked()
    if as_json:
        print(to_json({"items": found}))
    for each in () if as_json else found:
        place = f" on {each.cluster}" if each.cluster else ""
        print(
            printable(f"{each.job_id}{place}, ended {each.end:%Y-%m-%d %H:%M} UTC, {each.tries} tries: {each.reason}")
        )
    if retry:
        print(f"The next sweep tries {plural(sweeps.release(), 'job')} again.", file=sys.stderr)
    elif not found:
        print("No job is parked.", file=sys.stderr)


def prune(
    context: typer.Context,
    jobs: Annotated[
        str | None, typer.Option("--older-than", metavar="365d", help="Delete jobs that ended this long ago.")
    ] = None,
    evidence: Annotated[
        str | None, typer.Option(metavar="30d", help="Delete only the kept logs of jobs that ended this long ago.")
    ] = None,
    superseded: Annotated[
        str | None, typer.Option(metavar="7d", help="Delete diagnoses that were replaced this long ago.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Take an age of less than a day.")] = False,
    config: options.ConfigFile = None,
) -> None:
    """Delete what is old from the store. Without flags, by [retention] in the configuration."""
    from gpu_attribution.blueprint.store.alerts import Deliveries
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.blueprint.store.retention import Retention
    from gpu_attribution.engine.errors import WrongCall

    settings = options.configuration(context, config)
    flags = {"--older-than": jobs, "--evidence": evidence, "--superseded": superseded}
    ages = [options.checked_duration(flag, text) for flag, text in flags.items()]
    if not any(flags.values()):
        ages = [settings.retention.jobs, settings.retention.evidence, settings.retention.superseded]
    if all(age is None for age in ages):
        raise WrongCall(f"say what is old, with {', '.join(flags)} or [retention]; by default everything is kept")
    if not (force or dry_run) and any(age is not None and age.days < 1 for age in ages):
        raise WrongCall("an age of less than a day deletes nearly everything (m is minutes); --force does it")
    database, verb = Database(settings.database()), "that would be deleted" if dry_run else "deleted"
    retention = Retention(database, settings.outputs.names, dry_run=dry_run)
    nouns = ("Jobs", "Jobs with their kept logs", "Superseded diagnoses")
    for noun, delete, age in zip(
        nouns, (retention.attempts, retention.evidence, retention.superseded), ages, strict=True
    ):
        if age is not None:
            count = delete(int(time.time() - age.total_seconds()))
            print(f"{noun} {verb}: {count:,}")
    if ages[0] is not None:
        before = int(time.time() - ages[0].total_seconds())
        if count := Deliveries(database).prune(before, list(settings.alerts.webhooks), dry_run=dry_run):
            print(f"Alerts {verb}: {count:,}")
