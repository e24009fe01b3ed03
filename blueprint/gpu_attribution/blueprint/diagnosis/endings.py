"""Tells quickly whether the end of a log is worth a run of the engine."""

from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem
from gpu_attribution.blueprint.evidence.excerpts import read_whole
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.extract.matcher import matcher_for
from gpu_attribution.engine.text.reading import decode

_MAX_BYTES = 2**20


def may_show_failure(item: EvidenceItem, ruleset: Ruleset) -> bool:
    """False if the text has no trigger of a failure's signature. Most successes are then spared the reading of their steps."""
    content = read_whole(item, _MAX_BYTES)
    if content is None:
        return True
    triggered = matcher_for(ruleset).triggered(decode(content).encode(errors="replace"))
    return any(
        each.role in ("cause", "downstream") and each.cause != "none" and each.log == "job" for each in triggered
    )
