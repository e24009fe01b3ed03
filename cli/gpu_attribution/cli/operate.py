"""`sweep`, `serve` and `check`: the commands of whoever runs the service."""

import logging
import signal
import sys
import textwrap
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from gpu_attribution.cli import options

if TYPE_CHECKING:
    from gpu_attribution.blueprint.runtime.service import StoredResult
    from gpu_attribution.blueprint.runtime.sweep import SweepReport

log = logging.getLogger(__name__)


def sweep(
    context: typer.Context,
    since: Annotated[
        str | None, typer.Option(metavar="24h", help="Reach back at least this far. A first sweep takes 24h.")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep sweeping, and alert on stalls.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each new diagnosis as a line of JSON.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print only problems, as suits cron.")] = False,
    rediagnose: Annotated[
        bool,
        typer.Option(
            "--rediagnose", help="Judge the stored jobs again, and list the verdicts that today's rules flip."
        ),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="With --rediagnose: store nothing.")] = False,
    rules: options.RuleFolders = None,
    config: options.ConfigFile = None,
) -> None:
    """Diagnose and store the jobs that have ended. Resumes from the last sweep.

    Exits 1 if the scheduler or the database failed, or if a job could not be diagnosed.
    """
    import json

    from gpu_attribution.blueprint.runtime.service import Service
    from gpu_attribution.blueprint.runtime.sweep import Sweep

    reach = options.checked_duration("--since", since)
    options.start_logging(dated=watch, quiet=quiet)
    if rediagnose or dry_run:
        from gpu_attribution.cli.rediagnose import run

        flags = {"rediagnose": rediagnose, "dry_run": dry_run, "watch": watch, "as_json": as_json, "quiet": quiet}
        run(options.configuration(context, config), rules or [], reach, **flags)
        return
    results = sys.stdout

    def show(answer: "StoredResult") -> None:
        if as_json:
            print(json.dumps(answer.record.as_dict()), file=results, flush=True)
        elif answer.record.diagnosis.cause != "none" and not quiet:
            print(answer.record.diagnosis.summary, file=results, flush=True)

    with redirect_stdout(sys.stderr):  # a site's rule may print
        sweeper = Sweep(Service.of(options.configuration(context, config, rules)), show)
        if not watch:
            report = sweeper.run(reach)
            _tell(report)
            raise typer.Exit(int(bool(report and report.not_diagnosed)))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: sweeper.stop.set())
        sweeper.watch(reach, lambda report: _tell(report) if report and (report.stored or report.queued) else None)


def serve(
    context: typer.Context,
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
    from gpu_attribution.api import server
    from gpu_attribution.blueprint.runtime.service import Service

    options.start_logging(dated=True)
    settings = options.configuration(context, config, rules)
    flags = {"host": host, "port": port, "allow_unauthenticated": allow_unauthenticated or None}
    own = settings.server.model_copy(update={name: value for name, value in flags.items() if value is not None})
    with server.listen(own) as listener:
        server.serve(Service.of(settings.model_copy(update={"server": own})), listener)


def check(
    context: typer.Context,
    as_json: options.AsJson = False,
    rules: options.RuleFolders = None,
    config: options.ConfigFile = None,
) -> None:
    """Test each configured backend, and say what to fix. Exits 1 if any check failed."""
    from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
    from gpu_attribution.blueprint.runtime.checks import run_checks
    from gpu_attribution.cli.render import terminal
    from gpu_attribution.engine.model.diagnosis import to_json
    from gpu_attribution.engine.text.wording import printable

    checks = []
    for each in run_checks(Pipeline(options.configuration(context, config, rules))):
        checks.append(each)
        if not as_json:
            colour = {"ok": "green", "warning": "yellow", "failed": "bold red"}[each.status]
            texts = filter(None, (f"{each.subject}: {each.summary}", each.fix and f"Fix: {each.fix}"))
            rows = [
                row
                for text in texts
                for row in textwrap.wrap(
                    printable(text), terminal.width() - 9, break_long_words=False, break_on_hyphens=False
                )
            ]
            terminal.show(
                [(("" if index else each.status).ljust(9), colour), (row, "")] for index, row in enumerate(rows)
            )
    if as_json:
        print(to_json({"checks": checks}))
    raise typer.Exit(int(any(each.status == "failed" for each in checks)))


def _tell(report: "SweepReport | None") -> None:
    if report is None:
        log.info("another sweep is under way, and is left to finish")
        return
    if report.queued:
        log.info("queued %s for the workers", f"{report.queued:,}")
        return
    owners = {"none": "succeeded", "unattributed": "unknown"}
    counts = ", ".join(
        f"{count:,} {owners.get(name, name.replace('_', ' '))}" for name, count in report.stored.most_common()
    )
    later = f"; {report.provisional:,} provisional, for a later sweep" if report.provisional else ""
    log.info("stored %s%s", f"{report.stored.total():,}: {counts}" if counts else "nothing new", later)
    for collector, count in report.collector_errors.items():
        log.warning("%s failed for %d of the jobs; `attribution check` says why", collector, count)
