"""The compiled signatures: Hyperscan finds candidate lines, and `re` decides what each one is."""

import re
import threading
from itertools import count
from math import inf
from typing import NamedTuple

import hyperscan

from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.engine.model.extraction_rules import ExtractionRules
from gpu_attribution.engine.model.signature_search import search_line
from gpu_attribution.engine.text.finder import Finder
from gpu_attribution.engine.text.patterns import MASK_DIGITS, MAX_CACHED_SHAPES

_NAMED_GROUP = re.compile(r"\(\?P<\w+>")
_kept = threading.local()


class Found(NamedTuple):
    """Offsets of the last byte of each trigger."""

    hits: list[int]
    notes: list[tuple[int, Signature]]


class SignatureMatcher:
    def __init__(self, ruleset: ExtractionRules) -> None:
        self._noise = [signature for signature in ruleset.signatures if signature.role == "noise"]
        self._progress = [signature for signature in ruleset.signatures if signature.role == "progress"]
        by_trigger: dict[str, list[Signature]] = {}
        self._notes = [signature for signature in ruleset.signatures if signature.role == "note"]
        self._finders: dict[tuple[frozenset[str], bool], Finder] = {}
        self._cache_folder = ruleset.cache_folder
        for signature in (each for each in ruleset.signatures if each.role != "note"):
            for trigger in signature.triggers:
                by_trigger.setdefault(trigger, []).append(signature)
        openers = [trigger for reader in ruleset.printout_readers for trigger in reader.triggers]
        by_trigger |= {trigger: [] for trigger in openers if trigger not in by_trigger}
        self.printouts = Finder(list(enumerate(openers)), 0, ruleset.cache_folder)
        self._by_trigger = list(by_trigger.values())
        self._triggers = list(by_trigger)
        self.note_ids = frozenset(each.id for each in self._notes)
        self.events = Finder(list(enumerate(self._triggers)), 0, ruleset.cache_folder)
        self.error_words = Finder([(0, ruleset.error_like)], hyperscan.HS_FLAG_CASELESS, ruleset.cache_folder)
        self._steps: dict[bytes, tuple[Signature, list[slice]] | None] = {}
        self.progress_tests_digits = any(signature.tests_digits for signature in self._progress)
        # Words such as "step" are in too many lines to trigger on, so progress patterns are compiled whole.
        patterns = [(index, _NAMED_GROUP.sub("(?:", each.pattern)) for index, each in enumerate(self._progress)]
        self.progress = Finder(
            patterns, hyperscan.HS_FLAG_PREFILTER | hyperscan.HS_FLAG_MULTILINE, ruleset.cache_folder
        )

    def triggered(self, line: bytes) -> list[Signature]:
        hit = {each.id: each for index in self.events.ids(line + b"\n") for each in self._by_trigger[index]}
        signatures = list(hit.values())
        return signatures + self._noise if any(each.role != "fact" for each in signatures) else signatures

    def search(self, text: bytes | memoryview, cut: frozenset[str], most: float = inf) -> Found | None:
        """Triggers and notes in one pass, but for the notes that are `cut`. None once there are `most` triggers."""
        heard, first = count(1), len(self._notes)
        found = self._finder(cut, triggers=True).ends_and_ids(
            text, lambda index: index >= first and next(heard) >= most
        )
        if found is None:
            return None
        return Found([end - 1 for end, index in found if index >= first], self._as_notes(found))

    def notes_in(self, text: bytes | memoryview, cut: frozenset[str]) -> list[tuple[int, Signature]]:
        return self._as_notes(self._finder(cut, triggers=False).ends_and_ids(text, lambda _: False) or [])

    def _as_notes(self, found: list[tuple[int, int]]) -> list[tuple[int, Signature]]:
        return [(end - 1, self._notes[index]) for end, index in found if index < len(self._notes)]

    def _finder(self, cut: frozenset[str], *, triggers: bool) -> Finder:
        """Its ids count the notes, then the triggers. With one id for many, compiling takes 30 times as long."""
        if (cut, triggers) not in self._finders:
            notes = ((index, each) for index, each in enumerate(self._notes) if each.id not in cut)
            expressions = [(index, trigger) for index, each in notes for trigger in each.triggers]
            expressions += enumerate(self._triggers, len(self._notes)) if triggers else []
            self._finders[cut, triggers] = Finder(expressions, 0, self._cache_folder)
        return self._finders[cut, triggers]

    def step(self, line: bytes) -> tuple[Signature, str] | None:
        """The step that a progress line reports."""
        shape = line if self.progress_tests_digits else line.translate(MASK_DIGITS)
        if shape not in self._steps:
            if len(self._steps) > MAX_CACHED_SHAPES:
                self._steps.clear()
            self._steps[shape] = self._step_spans(line)
        if (known := self._steps[shape]) is None:
            return None
        return known[0], b"/".join([line[span] for span in known[1]]).decode(errors="replace")

    def _step_spans(self, line: bytes) -> tuple[Signature, list[slice]] | None:
        for signature in self._progress:
            if match := search_line(signature, line):
                return signature, [slice(*match.span(group)) for group, text in enumerate(match.groups(), 1) if text]
        return None


def matcher_for(ruleset: ExtractionRules) -> SignatureMatcher:
    """This thread's own, which is kept from one job to the next."""
    if getattr(_kept, "ruleset", None) is not ruleset:
        _kept.matcher, _kept.ruleset = SignatureMatcher(ruleset), ruleset
    matcher: SignatureMatcher = _kept.matcher
    return matcher
