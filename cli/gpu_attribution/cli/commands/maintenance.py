"""`parked` and `prune`."""

import sys
from typing import Annotated

from typer import Option

from gpu_attribution.blueprint.runtime.deployment import Deployment
from gpu_attribution.cli import options
from gpu_attribution.cli.settings import duration_option, read_settings
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.text.wording import plural, printable

_PRUNED_NOUNS = {"jobs": "Jobs", "evidence": "Jobs with their kept logs", "superseded": "Superseded diagnoses"}


def parked(
    retry: Annotated[bool, Option("--retry", help="Have the next sweep try them all again.")] = False,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """List the jobs that failed every try, and why."""
    deployment = Deployment(read_settings(config))
    jobs = deployment.parked_jobs()
    if as_json:
        print(to_json({"items": jobs}))
    else:
        for job in jobs:
            name = f"{job.job_id} on {job.cluster}" if job.cluster else job.job_id
            print(printable(f"{name}, ended {job.end:%Y-%m-%d %H:%M} UTC, {job.tries} tries: {job.reason}"))
    if retry:
        print(f"The next sweep tries {plural(deployment.release_parked_jobs(), 'job')} again.", file=sys.stderr)
    elif not jobs:
        print("No job is parked.", file=sys.stderr)


def prune(
    jobs: Annotated[
        str | None, Option("--older-than", metavar="365d", help="Delete jobs that ended this long ago.")
    ] = None,
    evidence: Annotated[
        str | None, Option(metavar="30d", help="Delete only the stored logs of jobs that ended this long ago.")
    ] = None,
    superseded: Annotated[
        str | None, Option(metavar="7d", help="Delete diagnoses that were replaced this long ago.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count.")] = False,
    force: Annotated[bool, Option("--force", help="Accept an age of less than a day.")] = False,
    config: options.ConfigFile = None,
) -> None:
    """Delete old jobs, evidence and diagnoses from the store. Without flags, the ages come from [retention]."""
    settings = read_settings(config)
    flags = {"--older-than": jobs, "--evidence": evidence, "--superseded": superseded}
    given = [None if text is None else duration_option(flag, text) for flag, text in flags.items()]
    if not any(flags.values()):
        given = [settings.retention.jobs, settings.retention.evidence, settings.retention.superseded]
    ages = {kind: age for kind, age in zip(_PRUNED_NOUNS, given, strict=True) if age is not None}
    if not ages:
        raise WrongCall(f"say what is old, with {', '.join(flags)} or [retention]; by default everything is kept")
    if not (force or dry_run) and min(ages.values()).days < 1:
        raise WrongCall("an age of less than a day deletes nearly everything (m is minutes); --force does it")
    counts = Deployment(settings).prune(ages, dry_run=dry_run)
    outcome = "that would be deleted" if dry_run else "deleted"
    for kind in ages:
        print(f"{_PRUNED_NOUNS[kind]} {outcome}: {counts[kind]:,}")
    if counts.get("alerts"):
        print(f"Alerts {outcome}: {counts['alerts']:,}")
