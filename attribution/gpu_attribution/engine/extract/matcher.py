"""Compiles a ruleset's signatures into Hyperscan searches for their triggers (see `text.patterns`)."""

import threading
from functools import lru_cache
from itertools import count
from math import inf
from typing import NamedTuple

import hyperscan

from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.engine.model.inputs import ExtractionRules
from gpu_attribution.engine.model.signature_search import search_line
from gpu_attribution.engine.text.finder import Finder
from gpu_attribution.engine.text.patterns import MASK_DIGITS, MAX_CACHED_SHAPES, without_group_names

# The offset of the last byte of a `note` signature's trigger, and that signature.
NoteHit = tuple[int, Signature]

_per_thread = threading.local()


class ChunkHits(NamedTuple):
    # The offset of the last byte of each trigger, other than those of notes.
    triggers: list[int]
    notes: list[NoteHit]


class SignatureMatcher:
    """Finds the lines that may match a signature, and the signatures that may match a line."""

    def __init__(self, ruleset: ExtractionRules) -> None:
        folder = self._cache_folder = ruleset.cache_folder
        self._noise = [signature for signature in ruleset.signatures if signature.role == "noise"]
        self._progress = [signature for signature in ruleset.signatures if signature.role == "progress"]
        self._notes = [signature for signature in ruleset.signatures if signature.role == "note"]
        self._at_end = [signature for signature in ruleset.signatures if signature.at_end]
        self.note_ids = frozenset(each.id for each in self._notes)
        self.progress_tests_digits = any(signature.tests_digits for signature in self._progress)

        by_trigger: dict[str, list[Signature]] = {}
        for signature in ruleset.signatures:
            if signature.role != "note" and not signature.at_end:
                for trigger in signature.triggers:
                    by_trigger.setdefault(trigger, []).append(signature)
        # The openings of printouts are triggers too, so that one search of a chunk finds both.
        openings = [trigger for reader in ruleset.printout_readers for trigger in reader.triggers]
        by_trigger |= {trigger: [] for trigger in openings if trigger not in by_trigger}
        self._expressions, self._signatures_by_id = list(by_trigger), list(by_trigger.values())

        self.triggers = Finder(list(enumerate(self._expressions)), 0, folder)
        self.printouts = Finder(list(enumerate(openings)), 0, folder)
        at_end = [(index, trigger) for index, each in enumerate(self._at_end) for trigger in each.triggers]
        self.at_end_triggers = Finder(at_end, 0, folder)
        self.error_words = Finder([(0, ruleset.error_like)], hyperscan.HS_FLAG_CASELESS, folder)
        # Words such as "step" are in too many lines to serve as triggers, so progress patterns are compiled whole.
        patterns = list(enumerate(without_group_names(each.pattern) for each in self._progress))
        self.progress = Finder(patterns, hyperscan.HS_FLAG_PREFILTER | hyperscan.HS_FLAG_MULTILINE, folder)
        self._finder = lru_cache(maxsize=None)(self._build_finder)
        self._cached_step_spans = lru_cache(MAX_CACHED_SHAPES)(self._step_spans)

    def triggered(self, line: bytes) -> list[Signature]:
        """The signatures with a trigger in the line, and the `noise` signatures that may silence them."""
        ids = sorted({index for _, index in self.triggers.ends_and_ids(line + b"\n")})
        signatures = list({each.id: each for index in ids for each in self._signatures_by_id[index]}.values())
        return signatures + self._noise if any(each.role != "fact" for each in signatures) else signatures

    def triggered_at_end(self, line: bytes) -> list[Signature]:
        """The `at_end` signatures with a trigger in the line or without any, and the `noise` signatures."""
        ids = {index for _, index in self.at_end_triggers.ends_and_ids(line + b"\n")}
        return [each for index, each in enumerate(self._at_end) if index in ids or not each.triggers] + self._noise

    def search(self, text: bytes | memoryview, skipped_notes: frozenset[str], max_triggers: float = inf) -> ChunkHits:
        """Finds triggers and notes in one pass. It stops early once it has found `max_triggers` triggers."""
        trigger_count, first_trigger_id = count(1), len(self._notes)
        found = self._finder(skipped_notes, with_triggers=True).ends_and_ids(
            text, stop_at=lambda index: index >= first_trigger_id and next(trigger_count) >= max_triggers
        )
        return ChunkHits([end - 1 for end, index in found if index >= first_trigger_id], self._note_hits(found))

    def find_notes(self, text: bytes | memoryview, skipped_notes: frozenset[str]) -> list[NoteHit]:
        return self._note_hits(self._finder(skipped_notes, with_triggers=False).ends_and_ids(text))

    def find_step(self, line: bytes) -> tuple[Signature, str] | None:
        """The progress signature that the line matches, and the step that it reports, such as "2/40"."""
        known = self._cached_step_spans(line if self.progress_tests_digits else line.translate(MASK_DIGITS))
        if known is None:
            return None
        signature, spans = known
        return signature, b"/".join([line[span] for span in spans]).decode(errors="replace")

    def _note_hits(self, found: list[tuple[int, int]]) -> list[NoteHit]:
        return [(end - 1, self._notes[index]) for end, index in found if index < len(self._notes)]

    def _build_finder(self, skipped_notes: frozenset[str], *, with_triggers: bool) -> Finder:
        """Its ids number the notes, then the triggers. Giving all triggers one id makes compiling 30 times slower."""
        notes = ((index, each) for index, each in enumerate(self._notes) if each.id not in skipped_notes)
        expressions = [(index, trigger) for index, each in notes for trigger in each.triggers]
        if with_triggers:
            expressions += enumerate(self._expressions, len(self._notes))
        return Finder(expressions, 0, self._cache_folder)

    def _step_spans(self, shape: bytes) -> tuple[Signature, list[slice]] | None:
        for signature in self._progress:
            if match := search_line(signature, shape):
                return signature, [slice(*match.span(group)) for group, text in enumerate(match.groups(), 1) if text]
        return None


def matcher_for(ruleset: ExtractionRules) -> SignatureMatcher:
    """The calling thread's matcher, which is kept from one job to the next."""
    if getattr(_per_thread, "ruleset", None) is not ruleset:
        _per_thread.matcher, _per_thread.ruleset = SignatureMatcher(ruleset), ruleset
    matcher: SignatureMatcher = _per_thread.matcher
    return matcher
