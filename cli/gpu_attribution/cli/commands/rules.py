"""`rules list`, `rules show` and `rules check`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from gpu_attribution.cli.options import RuleFolders
from gpu_attribution.cli.render import catalog
from gpu_attribution.engine.text.wording import printable
from gpu_attribution.rules.loading.catalog import load_ruleset
from gpu_attribution.rules.loading.check import check_ruleset


def list_rules(
    markdown: Annotated[bool, Option("--markdown", help="Print the catalog as a Markdown page.")] = False,
    rules: RuleFolders = None,
) -> None:
    """List every rule, cause, tag and signature."""
    print("\n".join((catalog.as_markdown if markdown else catalog.as_text)(load_ruleset(rules or []))))


def show_rule(
    name: Annotated[str, Argument(metavar="NAME", help="A rule, cause, tag or signature, or a code such as xid-79.")],
    rules: RuleFolders = None,
) -> None:
    """Show one rule, cause, tag, signature or Xid."""
    print("\n".join(catalog.describe(load_ruleset(rules or []), name)))


def check_rules(
    folders: Annotated[list[Path] | None, Argument(metavar="DIR", help="The same as --rules.")] = None,
    rules: RuleFolders = None,
) -> None:
    """Check the tags, patterns and examples of every signature and metric."""
    report = check_ruleset(load_ruleset([*(folders or []), *(rules or [])]))
    for line in (*report.warnings, *report.problems, report.summary):
        print(printable(line))
    raise Exit(int(bool(report.problems)))
