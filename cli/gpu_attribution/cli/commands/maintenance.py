"""`parked` and `prune`."""

import sys
from typing import Annotated

import typer

from gpu_attribution.blueprint.runtime import maintenance
from gpu_attribution.cli import options
from gpu_attribution.cli.settings import duration_option, read_settings
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.text.wording import plural, printable


def parked(
    retry: Annotated[bool, typer.Option("--retry", help="Have the next sweep try them all again.")] = False,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """List the jobs that failed every try, and why."""
    settings = read_settings(config)
    jobs = maintenance.parked_jobs(settings)
    if as_json:
        print(to_json({"items": jobs}))
    else:
        for job in jobs:
            name = f"{job.job_id} on {job.cluster}" if job.cluster else job.job_id
            print(printable(f"{name}, ended {job.end:%Y-%m-%d %H:%M} UTC, {job.tries} tries: {job.reason}"))
    if retry:
        released = maintenance.release_parked_jobs(settings)
        print(f"The next sweep tries {plural(released, 'job')} again.", file=sys.stderr)
    elif not jobs:
        print("No job is parked.", file=sys.stderr)


def prune(
    jobs: Annotated[
        str | None, typer.Option("--older-than", metavar="365d", help="Delete jobs that ended this long ago.")
    ] = None,
    evidence: Annotated[
        str | None, typer.Option(metavar="30d", help="Delete only the stored logs of jobs that ended this long ago.")
    ] = None,
    superseded: Annotated[
        str | None, typer.Option(metavar="7d", help="Delete diagnoses that were replaced this long ago.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Accept an age of less than a day.")] = False,
    config: options.ConfigFile = None,
) -> None:
    """Delete old jobs, evidence and diagnoses from the store. Without flags, the ages come from [retention]."""
    settings = read_settings(config)
    flags = {"--older-than": jobs, "--evidence": evidence, "--superseded": superseded}
    ages = [None if text is None else duration_option(flag, text) for flag, text in flags.items()]
    if not any(flags.values()):
        ages = [settings.retention.jobs, settings.retention.evidence, settings.retention.superseded]
    if all(age is None for age in ages):
        raise WrongCall(f"say what is old, with {', '.join(flags)} or [retention]; by default everything is kept")
    if not (force or dry_run) and any(age is not None and age.days < 1 for age in ages):
        raise WrongCall("an age of less than a day deletes nearly everything (m is minutes); --force does it")
    pruned = maintenance.prune(settings, ages[0], ages[1], ages[2], dry_run=dry_run)
    counts = {
        "Jobs": pruned.jobs,
        "Jobs with their kept logs": pruned.evidence,
        "Superseded diagnoses": pruned.superseded,
        "Alerts": pruned.alerts or None,
    }
    for noun, count in counts.items():
        if count is not None:
            print(f"{noun} {'that would be deleted' if dry_run else 'deleted'}: {count:,}")
