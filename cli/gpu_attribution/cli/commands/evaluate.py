"""`eval`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from gpu_attribution.blueprint.diagnosis.evaluation import find_cases, score_by_confidence, score_case
from gpu_attribution.cli import options
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.text.wording import plural, printable
from gpu_attribution.rules.loading.catalog import load_ruleset


def evaluate(
    folder: Annotated[Path, Argument(metavar="DIR", help="Searched for cases: input/ and expected.toml.")],
    at_least: Annotated[float, Option(min=0, max=1, metavar="SHARE", help="The share that must be right.")] = 1.0,
    as_json: options.AsJson = False,
    rules: options.RuleFolders = None,
) -> None:
    """Score diagnoses against your own postmortems.

    Exits 1 below --at-least, on any false blame, or if a case could not be diagnosed.
    """
    ruleset = load_ruleset(rules or [])
    scores = []
    for case in find_cases(folder):
        name = case.resolve().name if case == folder else str(case.relative_to(folder))
        scores.append(score_case(case, name, ruleset))
    right = sum(not score.faults for score in scores)
    false_blames = sum(score.false_blame for score in scores)
    not_diagnosed = sum(not score.diagnosed for score in scores)
    levels = score_by_confidence(scores)
    if as_json:
        totals = {"total": len(scores), "right": right, "false_blames": false_blames, "not_diagnosed": not_diagnosed}
        print(to_json({**totals, "by_confidence": levels, "cases": scores}))
    else:
        for score in scores:
            if score.faults:
                outcome = "wrong" if score.diagnosed else "not diagnosed"
                label = "FALSE BLAME" if score.false_blame else outcome
                print(printable(f"{label} {score.case}: {'; '.join(score.faults)}"))
        for level in levels:
            if level.total:
                print(f"{level.confidence} confidence: {_format_score(level.right, level.total, level.false_blames)}")
        print(f"{_format_score(right, len(scores), false_blames)}, {not_diagnosed} not diagnosed")
    raise Exit(int(right < at_least * len(scores) or false_blames > 0 or not_diagnosed > 0))


def _format_score(right: int, total: int, false_blames: int) -> str:
    return f"{right}/{total} right ({right / total:.0%}), {plural(false_blames, 'false blame')}"
