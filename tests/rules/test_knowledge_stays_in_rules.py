"""Outside rules/, no code names a particular cause or Xid. It asks the cause for an attribute instead."""

import ast
import re

from helpers.support import ROOT, ruleset

ROOTS = ("attribution", "blueprint", "dashboard", "api", "cli")
# The demo invents failures, and a migration is frozen as it was released.
EXEMPT_FOLDERS = {"demo", "migrations"}
# These belong to the model of a diagnosis.
MODEL_CAUSES = {"unknown", "ambiguous", "none"}


def literals(path):
    """The strings of a module or a template, with their lines. Examples for the API's reference are left out."""
    text = path.read_text()
    if path.suffix != ".py":
        for number, line in enumerate(text.splitlines(), 1):
            yield from ((number, found[1]) for found in re.findall(r"""(["'])([\w.-]+)\1""", line))
        return
    nodes = list(ast.walk(ast.parse(text)))
    examples = [node for node in nodes if isinstance(node, ast.keyword) and node.arg == "examples"]
    in_examples = {inner for node in examples for inner in ast.walk(node)}
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in in_examples:
            yield node.lineno, node.value


def test_no_cause_or_xid_is_named_outside_the_rules():
    causes = set(ruleset().causes) - MODEL_CAUSES
    forbidden = causes | {cause.partition(".")[0] + "." for cause in causes}
    paths = [path for root in ROOTS for path in (ROOT / root).rglob("*") if path.suffix in (".py", ".html", ".js")]
    found = [
        f"{path.relative_to(ROOT)}:{line}: {value}"
        for path in paths
        if EXEMPT_FOLDERS.isdisjoint(path.relative_to(ROOT).parts)
        for line, value in literals(path)
        if value in forbidden or re.fullmatch(r"s?xid-\d*", value)
    ]
    assert paths and found == []
