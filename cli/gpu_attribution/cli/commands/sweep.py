"""`sweep`, and `sweep --rediagnose`."""

import json
import logging
import signal
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.features.corrections.rediagnosis import Rediagnosis, VerdictChange
from gpu_attribution.blueprint.runtime.service import Service, StoredResult
from gpu_attribution.blueprint.runtime.sweep import Sweep, SweepReport
from gpu_attribution.cli import options
from gpu_attribution.cli.render import terminal
from gpu_attribution.cli.render.corrections import format_change
from gpu_attribution.cli.settings import duration_option, read_settings, start_logging
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.text.wording import listed, plural, printable

_DEFAULT_REDIAGNOSIS_AGE = timedelta(days=7)
_OWNER_WORDS = {"none": "succeeded", "unattributed": "unknown"}

log = logging.getLogger(__name__)


def sweep(
    since: Annotated[
        str | None, Option(metavar="24h", help="Reach back at least this far. A first sweep takes 24h.")
    ] = None,
    watch: Annotated[bool, Option("--watch", help="Keep sweeping, and alert on stalls.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print each new diagnosis as a line of JSON.")] = False,
    quiet: Annotated[bool, Option("--quiet", help="Print only problems, as suits cron.")] = False,
    rediagnose: Annotated[
        bool, Option("--rediagnose", help="Diagnose the stored jobs again, and list the verdicts that change.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="With --rediagnose: store nothing.")] = False,
    rules: options.RuleFolders = None,
    config: options.ConfigFile = None,
) -> None:
    """Diagnose and store the jobs that have ended. Resumes from the last sweep.

    Exits 1 if the scheduler or the database failed, or if a job could not be diagnosed.
    """
    age = None if since is None else duration_option("--since", since)
    if dry_run and not rediagnose:
        raise WrongCall("--dry-run goes with --rediagnose")
    if rediagnose and watch:
        raise WrongCall("--rediagnose runs once; leave out --watch")
    start_logging(dated=watch, quiet=quiet)
    if rediagnose:
        _rediagnose(read_settings(config), rules or [], age, dry_run=dry_run, as_json=as_json, quiet=quiet)
        return

    with terminal.reserve_stdout() as stdout:

        def print_result(result: StoredResult) -> None:
            if as_json:
                print(json.dumps(result.record.as_dict()), file=stdout, flush=True)
            elif result.record.diagnosis.cause != "none" and not quiet:
                print(result.record.diagnosis.summary, file=stdout, flush=True)

        sweeper = Sweep(Service.of(read_settings(config, rules)), print_result)
        if not watch:
            report = sweeper.run(age)
            _log_sweep(report)
            raise Exit(int(bool(report and report.not_diagnosed)))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: sweeper.stop.set())
        sweeper.watch(age, _log_sweep_if_busy)


def _log_sweep_if_busy(report: SweepReport | None) -> None:
    if report and (report.stored or report.queued):
        _log_sweep(report)


def _log_sweep(report: SweepReport | None) -> None:
    if report is None:
        log.info("another sweep is under way, and is left to finish")
        return
    if report.queued:
        log.info("queued %s for the workers", f"{report.queued:,}")
        return
    counts = ", ".join(
        f"{count:,} {_OWNER_WORDS.get(name, name.replace('_', ' '))}" for name, count in report.stored.most_common()
    )
    later = f"; {report.provisional:,} provisional, for a later sweep" if report.provisional else ""
    log.info("stored %s%s", f"{report.stored.total():,}: {counts}" if counts else "nothing new", later)
    for collector, count in report.collector_errors.items():
        log.warning("%s failed for %d of the jobs; `attribution check` says why", collector, count)


def _rediagnose(
    settings: Config, rules: list[Path], age: timedelta | None, *, dry_run: bool, as_json: bool, quiet: bool
) -> None:
    since = datetime.now(UTC) - (_DEFAULT_REDIAGNOSIS_AGE if age is None else age)
    with terminal.reserve_stdout() as stdout:

        def print_change(change: VerdictChange) -> None:
            if as_json:
                print(to_json(change, indent=None), file=stdout, flush=True)
            elif not quiet:
                print(format_change(change), file=stdout, flush=True)

        report = Rediagnosis(settings, rules).run(since, dry_run=dry_run, on_flip=print_change)
    for reason, jobs in group_by(report.not_judged, lambda job: job.reason).items():
        ids = listed([str(job.job_id) for job in jobs], 5)
        log.warning("%s", printable(f"{plural(len(jobs), 'job')} not judged ({ids}): {reason}"))
    changed = f"{plural(len(report.flips), 'verdict')} {'would flip' if dry_run else 'flipped'}"
    if stances := [change.operator for change in report.flips if change.operator]:
        changed += f" ({stances.count('agrees')} with operators, {stances.count('contradicts')} against)"
    stored = "nothing" if dry_run else f"{sum(change.stored_as is not None for change in report.flips):,}"
    log.info("since %s UTC, %s and %s stayed; stored %s", f"{since:%Y-%m-%d %H:%M}", changed, report.unchanged, stored)
