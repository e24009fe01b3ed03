"""`diagnose` and `bundle`: one job, from its files or by its id."""

import dataclasses
import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpu_attribution.cli import diagnosis_sources, options, showing

if TYPE_CHECKING:
    from gpu_attribution.blueprint.core.config import Config
    from gpu_attribution.blueprint.diagnosis.lookup import Lookup

log = logging.getLogger(__name__)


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
    store: Annotated[
        bool, typer.Option("--store", help="Store a trial, such as one with --timezone or --rules, for everyone.")
    ] = False,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Diagnose a node instead of a job.")] = None,
    since: Annotated[str | None, typer.Option(metavar="1h", help="With --node: how far back to look.")] = None,
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="Send your job's files to this service, which adds node evidence.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="With --server: drop the files sent before.")] = False,
    baseline: Annotated[
        str | None, typer.Option(metavar="PATH|JOB", help="A good run to compare speed and set-up with.")
    ] = None,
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

    if node is not None:
        if paths or any((job, attempt, nodes, start, end, refresh, store, baseline, html, explain, server, replace)):
            raise WrongCall("--node goes only with --since, --cluster, --json, --timezone, --rules and --config")
        from gpu_attribution.cli.node import diagnose_node

        diagnose_node(options.configuration(context, config, rules, timezone), node, since, cluster, as_json)
        return
    if since is not None:
        raise WrongCall("--since goes with --node")
    by_id = {"cluster": cluster, "nodes": nodes, "start": start, "end": end, "refresh": refresh}
    if not (paths or job is not None or nodes or start):
        raise WrongCall("name the job's files, - for standard input, or its id with --job")
    if server is None and replace:
        raise WrongCall("--replace is for files that were sent with --server")
    if server is not None and (job is None or explain or timezone or rules):
        raise WrongCall("--server needs --job ID, and cannot be combined with --explain, --rules or --timezone")
    if paths and server is None and (flag := next((name for name, value in by_id.items() if value), None)):
        raise WrongCall(f"--{flag} is for a job that is looked up; with files, a job.toml describes the job")
    if store and (paths or server is not None):
        raise WrongCall("--store is for a job that is looked up here; it goes with neither paths nor --server")
    if baseline is not None and (not baseline.strip() or (baseline == "-" and "-" in (paths or ()))):
        raise WrongCall("--baseline takes a path or a job's id; only one of the two runs can come from standard input")

    def from_files(files: list[str], job: str | None = None, attempt: int | None = None) -> diagnosis_sources.Result:
        named = options.config_path(context, config)
        site = options.configuration(context, named, rules) if named else None
        folders, limit = (site.rules, site.advice.max_drain_nodes) if site else (rules or (), None)
        return diagnosis_sources.from_files(files, list(folders), job, attempt, options.checked_zone(timezone), limit)

    def from_scheduler(lookup: "Lookup", explain: bool = False, store: bool = False) -> diagnosis_sources.Result:
        if server is not None:
            return diagnosis_sources.at_server(server, lookup)
        site = options.configuration(context, config, rules, timezone)
        changes = _changes_to(site, options.config_file(context, config), rules, timezone, explain)
        # A remote engine does not tell its events, and does not have these rules.
        site = site.model_copy(update={"engine": None}) if explain or rules else site
        result = diagnosis_sources.by_id(site, lookup, trial=bool(changes) and not store)
        if changes and not store:
            log.info("job %s: a trial with %s, so nothing is stored without --store", lookup.job_id, ", ".join(changes))
        return result

    with redirect_stdout(sys.stderr):  # a site's rule may print
        if server is not None:
            result = diagnosis_sources.at_server(
                server, options.lookup_of(job, attempt=attempt, **by_id), paths or (), replace
            )
        elif paths:
            result = from_files(paths, job, attempt)
        else:
            by_id["refresh"] = refresh or explain or store
            result = from_scheduler(options.lookup_of(job, attempt=attempt, **by_id), explain, store)
        if baseline is not None:
            from gpu_attribution.cli.baseline import compared

            diagnosis = compared(
                result.diagnosis,
                baseline,
                of_path=lambda path: from_files([path]).diagnosis,
                of_job=lambda name: from_scheduler(options.lookup_of(name, cluster=cluster, refresh=refresh)).diagnosis,
            )
            result = result._replace(diagnosis=diagnosis)
    showing.show(result, as_json, explain)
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
    from gpu_attribution.blueprint.core.errors import StoreError
    from gpu_attribution.blueprint.core.records import key_of
    from gpu_attribution.blueprint.diagnosis.bundle import require_unused, write_bundle
    from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.blueprint.store.diagnoses import Diagnoses
    from gpu_attribution.engine.text.wording import printable

    options.start_logging()
    lookup = options.lookup_of(job, attempt=attempt, cluster=cluster, nodes=nodes, start=start, end=end)
    require_unused(folder)
    with redirect_stdout(sys.stderr):
        pipeline = Pipeline(options.configuration(context, config, rules, timezone))
        found, kept, stored = pipeline.find(lookup), [], None
        try:
            database = Database(pipeline.config.database())
            pipeline.use_store(database)
            diagnoses, key = Diagnoses(database), key_of(found.workload)
            kept, stored = diagnoses.kept(key), diagnoses.current(key)
        except StoreError as error:
            log.warning("evidence that was stored earlier is left out: %s", error)
        outcome = pipeline.diagnose(found, kept)
    outcome = dataclasses.replace(outcome, evidence=outcome.evidence_with_supplied or outcome.evidence)
    count = write_bundle(outcome, folder, stored.correction if stored else None)
    for entry in (entry for entry in outcome.diagnosis.coverage if entry.error):
        log.warning("%s: %s", entry.source or entry.collector, entry.error)
    print(outcome.diagnosis.summary)
    print(
        printable(f"Saved {count:,} of its sources in {folder}, with secrets masked; `attribution diagnose` reads it.")
    )


def _changes_to(
    site: "Config", file: Path | None, rules: list[Path] | None, timezone: str | None, explain: bool
) -> list[str]:
    """The flags and variables by which this call may come to another verdict than the service would."""
    from gpu_attribution.blueprint.runtime.trials import overriding_variables

    flags = {"--rules": rules, "--timezone": timezone, "--explain in place of [engine]": explain and site.engine}
    return [*(name for name, given in flags.items() if given), *overriding_variables(site, file)]


def _write_page(result: diagnosis_sources.Result, path: Path) -> None:
    from gpu_attribution.blueprint.core.private_files import private_opener
    from gpu_attribution.dashboard.job_page import standalone_page
    from gpu_attribution.engine import InputError

    page = standalone_page(result.diagnosis, result.causes, result.more.get("provisional_reason"))
    try:
        # A forgotten file name would otherwise cost the log that stands after the flag.
        if path.is_file() and path.stat().st_size and path.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"--html: {path} exists and is not named .html, so it is left as it is")
        with open(path, "w", encoding="utf-8", errors="replace", opener=private_opener) as file:
            file.write(page)
    except OSError as error:
        raise InputError(f"--html: cannot write {path}: {error.strerror}") from error
