"""Commands that learn from stored jobs: `confirm`, `correct`, `corrections`, `unrecognised` and `bundle`."""

import getpass
import logging
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

from pydantic import ValidationError
from typer import Argument, Exit, Option

from gpu_attribution.blueprint.core.corrections import Correction
from gpu_attribution.blueprint.core.errors import first_problem
from gpu_attribution.blueprint.diagnosis.bundle import require_unused
from gpu_attribution.blueprint.diagnosis.lookup import Lookup
from gpu_attribution.blueprint.features.corrections.recording import MAX_RANKS, Statement
from gpu_attribution.blueprint.runtime.deployment import Deployment
from gpu_attribution.blueprint.runtime.verdicts import Verdicts, save_bundle
from gpu_attribution.blueprint.views.fleet import FleetViews
from gpu_attribution.cli import options
from gpu_attribution.cli.render import terminal
from gpu_attribution.cli.render.corrections import render_entries, render_unrecognised
from gpu_attribution.cli.settings import duration_option, make_lookup, read_settings, start_logging
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.errors import InputError, WrongCall
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.text.wording import plural, printable
from gpu_attribution.rules.loading.catalog import load_ruleset

_MAX_ID = 10**18

_Job = Annotated[str | None, Option("--job", metavar="ID", help="A stored job.")]
_DiagnosisId = Annotated[
    int | None, Option("--diagnosis", metavar="ID", min=1, max=_MAX_ID, help="A diagnosis, instead of --job.")
]
_Author = Annotated[str | None, Option("--author", metavar="NAME", help="By default, your login name.")]
_Reason = Annotated[str | None, Option("--reason", metavar="TEXT", help="How you know.")]
_Ticket = Annotated[str | None, Option("--ticket", metavar="ID", help="The ticket that has the details.")]
_CaseFolder = Annotated[Path, Argument(metavar="DIR", help="A new or an empty folder.")]

log = logging.getLogger(__name__)


def confirm(
    job: _Job = None,
    attempt: options.AttemptNumber = None,
    cluster: options.Cluster = None,
    diagnosis: _DiagnosisId = None,
    reason: _Reason = None,
    ticket: _Ticket = None,
    author: _Author = None,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """Confirm a stored verdict. Later changes to the rules then leave it as it is."""
    statement = _make_statement(author, reason=reason, ticket=ticket)
    _record(config, _find_target(job, cluster, attempt, diagnosis), statement, as_json)


def correct(
    job: _Job = None,
    attempt: options.AttemptNumber = None,
    cluster: options.Cluster = None,
    diagnosis: _DiagnosisId = None,
    cause: Annotated[str | None, Option(metavar="ID", help="The true cause; see `rules list`.")] = None,
    nodes: Annotated[str | None, Option(metavar="HOSTLIST", help="The nodes at fault; '' for none.")] = None,
    ranks: Annotated[str | None, Option(metavar="3,8-11", help="Where it began; '' for none.")] = None,
    reason: _Reason = None,
    ticket: _Ticket = None,
    author: _Author = None,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """Correct a stored verdict. The advice and the fleet's figures then follow your verdict."""
    rank_list = None if ranks is None else _parse_ranks(ranks)
    statement = _make_statement(author, reason=reason, ticket=ticket, cause=cause, nodes=nodes, ranks=rank_list)
    if statement.confirms:
        raise WrongCall("say what is right, with --cause, --nodes or --ranks")
    _record(config, _find_target(job, cluster, attempt, diagnosis), statement, as_json)


def list_entries(
    job: _Job = None,
    cluster: options.Cluster = None,
    limit: Annotated[int, Option(metavar="N", min=1, max=10**6, help="The most entries to list.")] = 100,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """List confirmations and corrections, the latest first."""
    fleet = FleetViews(Deployment(read_settings(config)), cluster and printable(cluster))
    entries, _ = fleet.corrections(limit, job and printable(job))
    if entries or as_json:
        terminal.show_result(entries, render_entries, as_json)
    else:
        print("No verdict is confirmed or corrected.", file=sys.stderr)


def withdraw(
    entry: Annotated[int, Argument(metavar="ID", min=1, max=_MAX_ID, help="As `corrections list` shows it.")],
    reason: _Reason = None,
    ticket: _Ticket = None,
    author: _Author = None,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """Take back a confirmation or a correction. The entry before it applies again, or else the engine's verdict."""
    signed = _make_statement(author, reason=reason, ticket=ticket)
    deployment, ruleset = _open(config)
    _print_entry(deployment, Verdicts(deployment).withdraw(entry, signed, ruleset), as_json)


def export(
    folder: _CaseFolder,
    job: _Job = None,
    attempt: options.AttemptNumber = None,
    cluster: options.Cluster = None,
    diagnosis: _DiagnosisId = None,
    config: options.ConfigFile = None,
) -> None:
    """Save every confirmed or corrected job, or just one, as a case for `attribution eval`.

    Exits 1 if one of them has no evidence left.
    """
    require_unused(folder)
    start_logging()
    verdicts, failed = Verdicts(Deployment(read_settings(config))), False
    with terminal.reserve_stdout() as stdout:
        if (job, attempt, diagnosis) != (None, None, None):
            origin = verdicts.export(_find_target(job, cluster, attempt, diagnosis), folder)
            print(printable(f"{folder}, from {origin}"), file=stdout)
            return
        for case, outcome in verdicts.export_all(cluster and printable(cluster), folder):
            if isinstance(outcome, InputError):
                print(printable(f"attribution: {outcome}"), file=sys.stderr)
                failed = True
            else:
                print(printable(f"{case}, from {outcome}"), file=stdout)
    raise Exit(int(failed))


def bundle(
    folder: _CaseFolder,
    job: Annotated[str | None, Option(metavar="ID", help="The job to look up.")] = None,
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
    start_logging()
    lookup = make_lookup(job, attempt=attempt, cluster=cluster, nodes=nodes, start=start, end=end)
    require_unused(folder)
    with terminal.reserve_stdout():
        diagnosis, count = save_bundle(read_settings(config, rules, timezone), lookup, folder)
    for entry in diagnosis.coverage:
        if entry.error:
            log.warning("%s: %s", entry.source or entry.collector, entry.error)
    print(diagnosis.summary)
    saved = f"Saved {count:,} of its sources in {folder}, with secrets masked; `attribution diagnose` reads it."
    print(printable(saved))


def unrecognised(
    since: Annotated[str, Option(metavar="30d", help="Jobs that ended within this time.")] = "30d",
    cluster: options.OnlyCluster = None,
    limit: Annotated[int, Option(metavar="N", min=1, max=1000, help="The most lines to list.")] = 20,
    min_jobs: Annotated[int, Option(metavar="N", min=1, help="The fewest jobs that a line must be in.")] = 2,
    signatures: Annotated[bool, Option("--signatures", help="Print a draft signature for each.")] = False,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """List the recurring lines behind unknown verdicts, as candidates for signatures."""
    max_age = duration_option("--since", since)
    fleet = FleetViews(Deployment(read_settings(config)), cluster and printable(cluster))
    found = fleet.unrecognised(max_age, limit, min_jobs)
    if signatures and not as_json:
        print("# Drafts. Keep those whose line ends a job, give each its cause, and run `attribution rules check`.")
        for item in found.items:
            if item.signature:
                print(f"\n# {plural(item.jobs, 'job')}, {plural(item.users, 'user')}\n{item.signature}", end="")
    else:
        terminal.show_result(found, render_unrecognised, as_json)


def _make_statement(author: str | None, **fields: Any) -> Statement:
    if author is None:
        try:
            # Under sudo, the author is the person and not the service's account.
            author = os.environ.get("SUDO_USER") or getpass.getuser()
        except (KeyError, OSError) as error:
            raise WrongCall("your login name is not known; give --author") from error
    try:
        return Statement(author=author, **fields)
    except ValidationError as error:
        raise WrongCall(first_problem(error)) from error


def _parse_ranks(text: str) -> list[int]:
    ranks: list[int] = []
    for part in text.replace(",", " ").split():
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= MAX_RANKS - len(ranks):
            raise WrongCall(f"ranks: should be up to {MAX_RANKS:,} global ranks, such as 3,8-11")
        ranks += span
    return ranks


def _find_target(job: str | None, cluster: str | None, attempt: int | None, diagnosis: int | None) -> int | Lookup:
    """The diagnosis's id, or the job, that the options name."""
    if diagnosis is not None and (job, cluster, attempt) == (None, None, None):
        return diagnosis
    if job is None or diagnosis is not None:
        raise WrongCall("name the job with either --job ID or --diagnosis ID")
    return make_lookup(job, cluster=cluster, attempt=attempt)


def _open(config: Path | None) -> tuple[Deployment, Ruleset]:
    settings = read_settings(config)
    with terminal.reserve_stdout():
        return Deployment(settings), load_ruleset(settings.rules)


def _record(config: Path | None, target: int | Lookup, statement: Statement, as_json: bool) -> None:
    deployment, ruleset = _open(config)
    _print_entry(deployment, Verdicts(deployment).record(target, statement, ruleset), as_json)


def _print_entry(deployment: Deployment, entry: Correction, as_json: bool) -> None:
    if as_json:
        print(to_json(entry))
        return
    print(printable(FleetViews(deployment).record(int(entry.diagnosis_id)).diagnosis.summary))
    if entry.withdraws:
        print(f"Entry {entry.withdraws} is withdrawn.")
    else:
        undo = f"`attribution corrections withdraw {entry.id}` takes it back"
        print(f"{entry.kind.capitalize()} as entry {entry.id}; {undo}.")
