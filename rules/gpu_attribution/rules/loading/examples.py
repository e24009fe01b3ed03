"""Runs the examples of every signature and metric through the real extraction, beside all the others."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.errors import RuleError
from gpu_attribution.engine.extract.logs import Extractor
from gpu_attribution.engine.extract.matcher import SignatureMatcher
from gpu_attribution.engine.model.definitions import Metric, Signature
from gpu_attribution.engine.model.inputs import Observation, Scope
from gpu_attribution.engine.model.signature_search import SEARCH_WINDOW_BYTES, match_line
from gpu_attribution.engine.text.reading import decode
from gpu_attribution.engine.text.wording import shorten
from gpu_attribution.rules.loading.backtracking import try_patterns
from gpu_attribution.rules.loading.definitions import line_of

# A metric's example is its values, scraped at this interval from this time on.
_FIRST_SCRAPE, _INTERVAL = 1_800_000_000, 30


def check_examples(ruleset: Ruleset) -> Iterator[str]:
    """One line, with file and line, for each example that does not do what its signature says."""
    extractor, matcher = Extractor(ruleset, Scope()), SignatureMatcher(ruleset)

    def found_in(example: str, signature: Signature) -> set[str]:
        text = example.encode()
        if signature.role == "progress":
            return {signature.id} if match_line([signature], text) and matcher.progress.ends(text + b"\n") else set()
        found = extractor.extract([Observation(source="example", stream=io.BytesIO(text))])
        if signature.role == "note":
            return {note.name for source in found.sources for note in source.notes} & {signature.id}
        events = found.events
        if signature.role == "noise":
            return {event.name for event in events} or {each.id for each, _ in match_line([signature], text)}
        # A decoder renames its events, but they keep the place of their signature.
        return {signature.id if _place(event.signature) == _place(signature) else event.name for event in events}

    for signature in (each for each in ruleset.signatures if each.from_site):
        try:
            try_patterns(signature, SEARCH_WINDOW_BYTES)
        except RuleError as error:
            yield str(error)
    for signature in ruleset.signatures:
        if not signature.matches:
            yield f"{signature.file}:{signature.line}: {signature.id}: has no example in `matches`"
        for example in signature.matches:
            if signature.id not in (found := found_in(example, signature)):
                problem = f"is outranked by {', '.join(sorted(found))} on" if found else "does not match"
                yield _report(signature, problem, example)
        for example in signature.ignores:
            if signature.id in found_in(example, signature):
                yield _report(signature, "should ignore, but matches", example)
    for metric in ruleset.metrics:
        if not metric.matches and metric.kind != "heartbeat":
            yield f"{metric.file}:{metric.line}: {metric.id}: has no example in `matches`"
        for example in metric.matches:
            if not _moves(extractor, metric, example):
                yield _report(metric, "does not match", example)
        for example in metric.ignores:
            if _moves(extractor, metric, example):
                yield _report(metric, "should ignore, but matches", example)


def _moves(extractor: Extractor, metric: Metric, example: str) -> bool:
    values = [[_FIRST_SCRAPE + _INTERVAL * index, value] for index, value in enumerate(example.split())]
    stream = io.BytesIO(json.dumps([{"metric": {"__name__": metric.names[0]}, "values": values}]).encode())
    events = extractor.extract([Observation(source="example", stream=stream, kind="series")]).events
    return any(_place(event.signature) == _place(metric) for event in events)


def _place(signature: Signature | Metric) -> tuple[str, int]:
    return signature.file, signature.line


def _report(signature: Signature | Metric, problem: str, example: str) -> str:
    text = decode(Path(signature.file).read_bytes())
    last = example.strip().split("\n")[-1]
    examples_start = line_of(text, "ignores" if "ignore" in problem else "matches", signature.line)
    return f"{signature.file}:{line_of(text, last, examples_start)}: {signature.id}: {problem}: {shorten(last, 120)}"
