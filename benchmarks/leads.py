"""Measures how often the report quotes a failure's decisive line early, when the rules do not know that failure.

Each case is a folder with `input/` and an `expected.toml` that gives the `decisive` text. It is diagnosed twice:

    root   with the signatures of its root disabled
    all    also with every other signature that matches the decisive line, the general ones for exceptions too

A case passes if that text is in one of the first three log lines that the default terminal report quotes.
"""

import argparse
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gpu_attribution.blueprint.diagnosis.from_files import analyse_files
from gpu_attribution.blueprint.views.job_report import JobReport
from gpu_attribution.cli.render.report import render_report
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.model.signature_search import match_line
from gpu_attribution.rules.loading.catalog import load_ruleset

LINES_SHOWN, TARGET, WIDTH = 3, 0.8, 120
MAX_LINES_MATCHED = 200


def root_signatures(case: Path, ruleset: Ruleset) -> set[str]:
    """A decoder may rename an event, so the signatures that match the root's lines best are included."""
    roots = analyse_files([case / "input"], ruleset).timeline.candidates
    signatures = [each for each in ruleset.signatures if each.decoder]
    decoded = {each.id for root in roots for each, _ in match_line(signatures, root.first.raw)[:1]}
    return decoded | {root.name for root in roots}


def matching_signatures(case: Path, decisive: str, ruleset: Ruleset) -> set[str]:
    files = (path for path in sorted((case / "input").rglob("*")) if path.is_file())
    lines = [line for path in files for line in path.read_bytes().splitlines() if decisive.encode() in line]
    signatures = [each for each in ruleset.signatures if each.role not in ("progress", "noise")]
    return {each.id for line in lines[-MAX_LINES_MATCHED:] for each, _ in match_line(signatures, line)}


def quoted_lines(diagnosis: Diagnosis, ruleset: Ruleset) -> Iterator[str]:
    """The whole text of each line that the report quotes, in order. A quote is its place, then its text in italics."""
    evidence = [quote for each in diagnosis.symptoms for quote in each.evidence]
    evidence += [quote for each in diagnosis.findings for quote in each.evidence]
    for row in render_report(JobReport(diagnosis, ruleset.causes), WIDTH):
        if row and row[-1][1] == "italic":
            place, shown = row[-2][0].strip(), row[-1][0].removesuffix(" ...")
            quotes = (each for each in (*evidence, *diagnosis.leads) if place == f"{each.source}:{each.line}")
            yield next((each.text for each in quotes if shown in each.text.expandtabs(1)), shown)


def first_lines(case: Path, ruleset: Ruleset, disabled: set[str]) -> list[str]:
    ruleset = replace(ruleset, signatures=tuple(each for each in ruleset.signatures if each.id not in disabled))
    return list(quoted_lines(analyse_files([case / "input"], ruleset).diagnosis, ruleset))[:LINES_SHOWN]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, help="folders of cases")
    parser.add_argument("--verbose", action="store_true", help="show the lines that each miss quotes")
    args = parser.parse_args()
    labels = {
        path.parent: tomllib.loads(path.read_text()) for top in args.folders for path in top.rglob("expected.toml")
    }
    cases = {
        case: label["decisive"] for case, label in labels.items() if "decisive" in label and label["causes"] != ["none"]
    }
    if not cases:
        parser.error("these folders hold no failed case whose expected.toml has `decisive`")

    ruleset, passed = load_ruleset(), {"root": 0, "all": 0}
    for case, decisive in sorted(cases.items()):
        roots = root_signatures(case, ruleset)
        for mode, disabled in (("root", roots), ("all", roots | matching_signatures(case, decisive, ruleset))):
            lines = first_lines(case, ruleset, disabled)
            if any(decisive in line for line in lines):
                passed[mode] += 1
                continue
            print(f"miss ({mode}) {case.name}: {decisive!r}", flush=True)
            if args.verbose:
                print("".join(f"    {line[:160]}\n" for line in lines), end="")
    for mode, count in passed.items():
        print(f"{mode:4}  {count} of {len(cases)} ({count / len(cases):.0%})")
    return 0 if min(passed.values()) >= TARGET * len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
