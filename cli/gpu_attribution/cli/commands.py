"""The commands. Each imports what it needs when it runs, so that all of them start quickly."""

from copy import copy
from pathlib import Path
from typing import Annotated

import typer

from gpu_attribution.cli import (
    alerts,
    capture,
    corrections,
    demo,
    diagnose,
    fleet_racks,
    fleet_reliability,
    fleet_suspects,
    hook,
    operate,
    plan,
    tokens,
    upkeep,
)
from gpu_attribution.cli.options import AsJson, ConfigFile, RuleFolders

app = typer.Typer(
    help="Find the root cause of a failed distributed GPU job.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
rules_app = typer.Typer(help="List, show and check signatures and rules.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(rules_app, name="rules")
fleet_app = typer.Typer(help="Reliability, suspects and racks.", no_args_is_help=True, rich_markup_mode=None)
for part in (fleet_reliability, fleet_suspects, fleet_racks):
    fleet_app.add_typer(part.app)
app.add_typer(fleet_app, name="fleet")
app.add_typer(plan.app, name="plan")
for commands in (hook, alerts, corrections, tokens):
    app.add_typer(commands.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("gpu-attribution"))
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    config: ConfigFile = None,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    context.obj = config


for command in (diagnose.diagnose, demo.demo, operate.sweep, operate.serve, operate.check, diagnose.bundle):
    app.command()(command)
for upkeep_command in (upkeep.worker, upkeep.parked, upkeep.prune):
    app.command()(upkeep_command)
app.command()(capture.capture_script)


@app.command("eval")
def evaluate(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Searched for cases: input/ and expected.toml.")],
    at_least: Annotated[float, typer.Option(min=0, max=1, metavar="SHARE", help="The share that must be right.")] = 1.0,
    as_json: AsJson = False,
    rules: RuleFolders = None,
) -> None:
    """Score diagnoses against your own postmortems.

    Exits 1 below --at-least, on any false blame, or if a case could not be diagnosed.
    """
    from gpu_attribution.blueprint.diagnosis.evaluation import find_cases, score_by_confidence, score_case
    from gpu_attribution.engine.model.diagnosis import to_json
    from gpu_attribution.engine.text.wording import plural, printable
    from gpu_attribution.rules.loading.catalog import load_ruleset

    ruleset = load_ruleset(rules or [])
    scores = [
        score_case(case, case.resolve().name if case == folder else str(case.relative_to(folder)), ruleset)
        for case in find_cases(folder)
    ]
    right = sum(not score.faults for score in scores)
    blames = sum(score.false_blame for score in scores)
    failures = sum(not score.diagnosed for score in scores)
    if as_json:
        print(
            to_json(
                {
                    "total": len(scores),
                    "right": right,
                    "false_blames": blames,
                    "not_diagnosed": failures,
                    "by_confidence": score_by_confidence(scores),
                    "cases": scores,
                }
            )
        )
    else:
        for score in (score for score in scores if score.faults):
            verdict = "FALSE BLAME" if score.false_blame else "wrong" if score.diagnosed else "not diagnosed"
            print(printable(f"{verdict} {score.case}: {'; '.join(score.faults)}"))
        for level in (level for level in score_by_confidence(scores) if level.total):
            share = f"{level.right}/{level.total} right ({level.right / level.total:.0%})"
            print(f"{level.confidence} confidence: {share}, {plural(level.false_blames, 'false blame')}")
        print(
            f"{right}/{len(scores)} right ({right / len(scores):.0%}), "
            f"{plural(blames, 'false blame')}, {failures} not diagnosed"
        )
    raise typer.Exit(int(right < at_least * len(scores) or blames > 0 or failures > 0))


@rules_app.command("list")
def list_rules(
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the catalog as a Markdown page.")] = False,
    rules: RuleFolders = None,
) -> None:
    """List every rule, cause, tag and signature."""
    from gpu_attribution.cli.render import catalog
    from gpu_attribution.rules.loading.catalog import load_ruleset

    print("\n".join((catalog.as_markdown if markdown else catalog.as_text)(load_ruleset(rules or []))))


@rules_app.command("show")
def show_rule(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A rule, cause, tag or signature, or a code such as xid-79.")
    ],
    rules: RuleFolders = None,
) -> None:
    """Show one rule, cause, tag, signature or Xid."""
    from gpu_attribution.cli.render import catalog
    from gpu_attribution.rules.loading.catalog import load_ruleset

    print("\n".join(catalog.describe(load_ruleset(rules or []), name)))


@rules_app.command("check")
def check_rules(
    folders: Annotated[list[Path] | None, typer.Argument(metavar="DIR", help="The same as --rules.")] = None,
    rules: RuleFolders = None,
) -> None:
    """Check the tags, patterns and examples of every signature and metric."""
    from gpu_attribution.engine.text.wording import printable
    from gpu_attribution.rules.loading.catalog import load_ruleset
    from gpu_attribution.rules.loading.check import check_ruleset

    report = check_ruleset(load_ruleset([*(folders or []), *(rules or [])]))
    for line in report.lines():
        print(printable(line))
    raise typer.Exit(int(bool(report.problems)))


def app_for(arguments: list[str]) -> typer.Typer:
    """Typer builds every command before it runs one, which the command that must answer at once can do without."""
    if arguments[:1] != ["diagnose"]:
        return app
    alone = copy(app)
    alone.registered_groups = []
    alone.registered_commands = [each for each in app.registered_commands if each.callback is diagnose.diagnose]
    return alone
