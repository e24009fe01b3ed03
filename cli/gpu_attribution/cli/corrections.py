"""Confirming and correcting verdicts."""

import os
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpu_attribution.cli import options
from gpu_attribution.cli.options import AsJson, AttemptNumber, Cluster, ConfigFile
from gpu_attribution.cli.unrecognised import unrecognised

if TYPE_CHECKING:
    from gpu_attribution.blueprint.core.config import Config
    from gpu_attribution.blueprint.core.corrections import Correction
    from gpu_attribution.blueprint.core.records import Record
    from gpu_attribution.blueprint.features.corrections.recording import Statement
    from gpu_attribution.blueprint.store.database import Database

app = typer.Typer(rich_markup_mode=None)
record_app = typer.Typer(help="List, withdraw and export corrections.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(record_app, name="corrections")
app.command()(unrecognised)

_LARGEST_ID = 10**18
Job = Annotated[str | None, typer.Option("--job", metavar="ID", help="A stored job.")]
DiagnosisId = Annotated[
    int | None, typer.Option("--diagnosis", metavar="ID", min=1, max=_LARGEST_ID, help="Instead of --job.")
]
Author = Annotated[str | None, typer.Option("--author", metavar="NAME", help="By default, your login name.")]
Reason = Annotated[str | None, typer.Option("--reason", metavar="TEXT", help="How you know.")]
Ticket = Annotated[str | None, typer.Option("--ticket", metavar="ID", help="Where the rest of the story is.")]


@app.command()
def confirm(
    context: typer.Context,
    job: Job = None,
    attempt: AttemptNumber = None,
    cluster: Cluster = None,
    diagnosis: DiagnosisId = None,
    reason: Reason = None,
    ticket: Ticket = None,
    author: Author = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Confirm a stored verdict. It then stands, whatever later rules say."""
    statement = _statement(author, reason=reason, ticket=ticket)
    _record(options.configuration(context, config), (job, cluster, attempt, diagnosis), statement, as_json)


@app.command()
def correct(
    context: typer.Context,
    job: Job = None,
    attempt: AttemptNumber = None,
    cluster: Cluster = None,
    diagnosis: DiagnosisId = None,
    cause: Annotated[str | None, typer.Option(metavar="ID", help="The true cause; see `rules list`.")] = None,
    nodes: Annotated[str | None, typer.Option(metavar="HOSTLIST", help="The nodes at fault; '' for none.")] = None,
    ranks: Annotated[str | None, typer.Option(metavar="3,8-11", help="Where it began; '' for none.")] = None,
    reason: Reason = None,
    ticket: Ticket = None,
    author: Author = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Correct a stored verdict. Yours then governs the advice and the fleet's figures."""
    from gpu_attribution.engine.errors import WrongCall

    statement = _statement(author, reason=reason, ticket=ticket, cause=cause, nodes=nodes, ranks=_ranks(ranks))
    if statement.confirms:
        raise WrongCall("say what is right, with --cause, --nodes or --ranks")
    _record(options.configuration(context, config), (job, cluster, attempt, diagnosis), statement, as_json)


@record_app.command("list")
def list_entries(
    context: typer.Context,
    job: Job = None,
    cluster: Cluster = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=10**6, help="The most entries to list.")] = 100,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """List what operators have said, the latest first."""
    from gpu_attribution.blueprint.store.corrections import Corrections
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.cli.render import corrections, terminal
    from gpu_attribution.engine.model.diagnosis import to_json
    from gpu_attribution.engine.text.wording import printable

    store = Corrections(Database(options.configuration(context, config).database()))
    found = store.entries(limit, job_id=job and printable(job), cluster=cluster and printable(cluster))
    if as_json:
        print(to_json({"items": found}))
    elif found:
        terminal.show(corrections.entries(found))
    else:
        print("No verdict is confirmed or corrected.", file=sys.stderr)


@record_app.command()
def withdraw(
    context: typer.Context,
    entry: Annotated[int, typer.Argument(metavar="ID", min=1, max=_LARGEST_ID, help="As `corrections list` has it.")],
    reason: Reason = None,
    ticket: Ticket = None,
    author: Author = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Take back a confirmation or a correction. The one before it governs again, or else the engine."""
    from gpu_attribution.blueprint.features.corrections import recording
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.rules.loading.catalog import load_ruleset

    signed = _statement(author, reason=reason, ticket=ticket)
    settings = options.configuration(context, config)
    database = Database(settings.database())
    _tell(database, recording.withdraw(database, load_ruleset(settings.rules), entry, signed), as_json)


@record_app.command()
def export(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or an empty folder.")],
    job: Job = None,
    attempt: AttemptNumber = None,
    cluster: Cluster = None,
    diagnosis: DiagnosisId = None,
    config: ConfigFile = None,
) -> None:
    """Save every confirmed or corrected job, or just one, as a case for `attribution eval`.

    Exits 1 if one of them has no evidence left.
    """
    from gpu_attribution.blueprint.diagnosis.bundle import require_unused
    from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
    from gpu_attribution.blueprint.features.corrections.evidence import case_name, export_case
    from gpu_attribution.blueprint.store.corrections import Corrections
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.blueprint.store.diagnoses import Diagnoses
    from gpu_attribution.engine.errors import InputError, WrongCall
    from gpu_attribution.engine.text.wording import printable

    require_unused(folder)
    options.start_logging()
    settings, results, failed = options.configuration(context, config), sys.stdout, False
    database = Database(settings.database())
    store, one = Diagnoses(database), (job, attempt, diagnosis) != (None, None, None)
    if one:
        ids = [_stored(database, job, cluster, attempt, diagnosis).id]
    elif not (ids := Corrections(database).governed_diagnoses(cluster and printable(cluster))):
        raise WrongCall("no verdict is confirmed or corrected")
    with redirect_stdout(sys.stderr):  # a site's rule may print
        pipeline = Pipeline(settings)
        pipeline.use_store(database)
        for record in filter(None, map(store.get, ids)):
            case = folder if one else folder / case_name(record)
            try:
                print(printable(f"{case}, from {export_case(record, pipeline, store, case)}"), file=results)
            except InputError as error:
                if one:
                    raise
                print(f"attribution: {printable(str(error))}")
                failed = True
    raise typer.Exit(int(failed))


def _statement(author: str | None, **said: Any) -> "Statement":
    import getpass

    from pydantic import ValidationError

    from gpu_attribution.blueprint.core.errors import first_problem
    from gpu_attribution.blueprint.features.corrections.recording import Statement
    from gpu_attribution.engine.errors import WrongCall

    try:
        # Under sudo, the person rather than the service's account.
        return Statement(author=os.environ.get("SUDO_USER") or getpass.getuser() if author is None else author, **said)
    except (KeyError, OSError) as error:
        raise WrongCall("your login name is not known; give --author") from error
    except ValidationError as error:
        raise WrongCall(first_problem(error)) from error


def _ranks(text: str | None) -> list[int] | None:
    from gpu_attribution.blueprint.features.corrections.recording import MAX_RANKS
    from gpu_attribution.engine.errors import WrongCall

    if text is None:
        return None
    ranks: list[int] = []
    for part in text.replace(",", " ").split():
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= MAX_RANKS - len(ranks):
            raise WrongCall(f"ranks: should be up to {MAX_RANKS:,} global ranks, such as 3,8-11")
        ranks += span
    return ranks


def _stored(
    database: "Database", job: str | None, cluster: str | None, attempt: int | None, diagnosis: int | None
) -> "Record":
    from gpu_attribution.blueprint.features.corrections import recording
    from gpu_attribution.engine.errors import WrongCall

    if diagnosis is not None and (job, cluster, attempt) == (None, None, None):
        return recording.stored_diagnosis(database, diagnosis)
    if job is None or diagnosis is not None:
        raise WrongCall("name the job with either --job ID or --diagnosis ID")
    lookup = options.lookup_of(job, cluster=cluster, attempt=attempt)
    return recording.stored_attempt(database, lookup.job_id, lookup.cluster, attempt)


def _record(
    config: "Config", which: tuple[str | None, str | None, int | None, int | None], said: "Statement", as_json: bool
) -> None:
    from gpu_attribution.blueprint.features.corrections.recording import record_statement
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.rules.loading.catalog import load_ruleset

    database = Database(config.database())
    with redirect_stdout(sys.stderr):  # a site's rule may print
        ruleset = load_ruleset(config.rules)
    made = record_statement(database, ruleset, _stored(database, *which).id, said, config.advice.max_drain_nodes)
    _tell(database, made, as_json)


def _tell(database: "Database", made: "Correction", as_json: bool) -> None:
    from gpu_attribution.blueprint.features.corrections.recording import stored_diagnosis
    from gpu_attribution.engine.model.diagnosis import to_json
    from gpu_attribution.engine.text.wording import printable

    if as_json:
        print(to_json(made))
        return
    print(printable(stored_diagnosis(database, int(made.diagnosis_id)).diagnosis.summary))
    undo = f"{made.kind.capitalize()} as entry {made.id}; `attribution corrections withdraw {made.id}` takes it back."
    print(f"Entry {made.withdraws} is withdrawn." if made.withdraws else undo)
