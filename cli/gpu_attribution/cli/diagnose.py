"""`diagnose` and `bundle`: one job, from its files or by its id."""

import gc
import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from gpu_attribution.cli import options

if TYPE_CHECKING:
    from gpu_attribution.blueprint.config import Config
    from gpu_attribution.blueprint.lookup import Lookup
    from gpu_attribution.engine import Diagnosis, Timeline
    from gpu_attribution.engine.ruleset import Ruleset

log = logging.getLogger(__name__)


class _Result(NamedTuple):
    diagnosis: "Diagnosis"
    ruleset: "Ruleset"
    timeline: "Timeline | None"
    # The fields of a diagnosis that was looked up by its job's id.
    more: dict[str, Any]


def diagnose(
    context: typer.Context,
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="PATH", help="Files, folders or archives; - reads standard input.")
    ] = None,
    job: Annotated[
        str | None, typer.Option(metavar="ID", help="The job to look up; with paths, the job to pick among them.")
    ] = None,
    attempt: options.AttemptNumber = None,
    cluster: options.Cluster = None,
    nodes: options.Nodes = None,
    start: options.Start = None,
    end: options.End = None,
    refresh: Annotated[bool, typer.Option("--refresh", help="Diagnose again, although the job is stored.")] = False,
    as_json: options.AsJson = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the job's page, as one file.")] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Show each event, and the rule that gave it its role.")
    ] = False,
    timezone: options.Zone = None,
    rules: options.RuleFolders = None,
    config: options.ConfigFile = None,
) -> None:
    """Diagnose a job from the files that it left, or by its id."""
    from gpu_attribution.engine.errors import WrongCall

    by_id = {"cluster": cluster, "nodes": nodes, "start": start, "end": end, "refresh": refresh}
    if not (paths or job is not None or nodes or start):
        raise WrongCall("name the job's files, - for standard input, or its id with --job")
    if paths and (flag := next((name for name, value in by_id.items() if value), None)):
        raise WrongCall(f"--{flag} is for a job that is looked up; with files, a job.toml describes the job")
    with redirect_stdout(sys.stderr):  # a site's rule may print
        if paths:
            named = options.config_path(context, config)
            folders = options.configuration(context, named, rules).rules if named else rules or ()
            result = _from_files(paths, list(folders), job, attempt, options.checked_zone(timezone))
        else:
            # What is stored was made without these.
            by_id["refresh"] = bool(refresh or explain or timezone or rules)
            lookup = options.lookup_of(job, attempt=attempt, **by_id)
            result = _by_id(options.configuration(context, config, rules, timezone), lookup, explain)
    _show(result, as_json, explain)
    if html:
        _write_page(result, html)


def bundle(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or an empty folder.")],
    job: Annotated[str | None, typer.Option(metavar="ID", help="The job to look up.")] = None,
    attempt: options.AttemptNumber = None,
    cluster: options.Cluster = None,
    nodes: options.Nodes = None,
    start: options.Start = None,
    end: options.End = None,
    timezone: options.Zone = None,
    rules: options.RuleFolders = None,
    config: options.ConfigFile = None,
) -> None:
    """Save a job's evidence as a case folder. It gives the same verdict offline."""
    from gpu_attribution.blueprint.bundle import require_unused, write_bundle
    from gpu_attribution.blueprint.errors import StoreError
    from gpu_attribution.blueprint.pipeline import Pipeline
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.blueprint.store.diagnoses import Diagnoses
    from gpu_attribution.blueprint.store.records import key_of
    from gpu_attribution.engine.wording import printable

    options.start_logging()
    lookup = options.lookup_of(job, attempt=attempt, cluster=cluster, nodes=nodes, start=start, end=end)
    require_unused(folder)
    with redirect_stdout(sys.stderr):
        pipeline = Pipeline(options.configuration(context, config, rules, timezone))
        found, kept = pipeline.find(lookup), []
        try:
            kept = Diagnoses(Database(pipeline.config.database())).kept(key_of(found.workload))
        except StoreError as error:
            log.warning("evidence that was stored earlier is left out: %s", error)
        outcome = pipeline.diagnose(found, kept)
    count = write_bundle(outcome, folder)
    for entry in (entry for entry in outcome.diagnosis.coverage if entry.error):
        log.warning("%s: %s", entry.source or entry.collector, entry.error)
    print(outcome.diagnosis.summary)
    print(
        printable(f"Saved {count:,} of its sources in {folder}, with secrets masked; `attribution diagnose` reads it.")
    )


def _from_files(paths: list[str], rules: list[Path], job: str | None, attempt: int | None, zone: str | None) -> _Result:
    from gpu_attribution.blueprint.from_files import analyse_files
    from gpu_attribution.cli import terminal
    from gpu_attribution.rules.catalog import load_ruleset

    gc.disable()  # millions of objects, and no cycles to speak of
    # Once glibc has freed a block this large it keeps freed memory, and no longer faults in every chunk anew.
    bytes(30 * 2**20)
    with terminal.progress_bar() as watcher:
        ruleset = load_ruleset(rules)
        analysis = analyse_files(paths, ruleset, job=job, attempt=attempt, timezone=zone, watcher=watcher)
    return _Result(analysis.diagnosis, ruleset, analysis.timeline, {})


def _by_id(config: "Config", lookup: "Lookup", explain: bool) -> _Result:
    from gpu_attribution.blueprint.errors import StoreError
    from gpu_attribution.blueprint.pipeline import Pipeline
    from gpu_attribution.blueprint.service import Service
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.blueprint.store.records import status_fields

    options.start_logging()
    # A remote engine does not tell its events.
    pipeline = Pipeline(config.model_copy(update={"engine": None}) if explain else config)
    attempt = pipeline.find(lookup)
    try:
        service = Service(pipeline, Database(config.database()))
        answer = service.answer(attempt, refresh=lookup.refresh)
        service.deliver()
    except StoreError as error:
        log.warning("the diagnosis is not stored: %s", error)
        outcome = pipeline.diagnose(attempt)
        return _Result(outcome.diagnosis, pipeline.ruleset, outcome.timeline, status_fields(None, outcome.provisional))
    if not answer.is_new:
        log.info("stored at %s UTC; --refresh diagnoses it again", f"{answer.record.created_at:%Y-%m-%d %H:%M:%S}")
    timeline = answer.outcome.timeline if answer.outcome else None
    return _Result(
        answer.record.diagnosis, pipeline.ruleset, timeline, status_fields(answer.record, answer.record.provisional)
    )


def _show(result: _Result, as_json: bool, explain: bool) -> None:
    from gpu_attribution.cli import report, terminal
    from gpu_attribution.engine import explanation
    from gpu_attribution.engine.diagnosis import to_json

    events = explanation.explain(result.timeline) if explain and result.timeline else None
    if as_json:
        print(to_json(result.more | vars(result.diagnosis) | ({} if events is None else {"events": events})))
        return
    width = terminal.width()
    lines = report.render(result.diagnosis, result.ruleset.causes, width, result.more.get("provisional_reason"))
    terminal.show(lines if events is None else [*lines, *report.render_explanation(events, width)])


def _write_page(result: _Result, path: Path) -> None:
    from gpu_attribution.dashboard.job_page import standalone_page
    from gpu_attribution.engine import InputError

    page = standalone_page(result.diagnosis, result.ruleset.causes, result.more.get("provisional_reason"))
    try:
        # A forgotten file name would otherwise cost the log that stands after the flag.
        if path.is_file() and path.stat().st_size and path.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"--html: {path} exists and is not named .html, so it is left as it is")
        path.write_text(page, "utf-8", "replace")
    except OSError as error:
        raise InputError(f"--html: cannot write {path}: {error.strerror}") from error
