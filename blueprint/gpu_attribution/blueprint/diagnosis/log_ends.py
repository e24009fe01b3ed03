"""Tells quickly whether the end of a log is worth a run of the engine."""

from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.extract.matcher import matcher_for
from gpu_attribution.engine.text.patterns import compiled
from gpu_attribution.engine.text.reading import decode, read_all

_MAX_BYTES = 2**20


def may_show_failure(item: EvidenceItem, ruleset: Ruleset) -> bool:
    """False if the text has no trigger of a failure's signature. The engine would spend its time on the steps."""
    try:
        content = read_all(item.open(), _MAX_BYTES)
    except OSError:  # the engine reads what it can of a large or damaged log
        return True
    text = decode(content).encode(errors="replace")
    # An exception's class may have any name, and so no trigger.
    if compiled(ruleset.report_forms.tracebacks.start).search(text):
        return True
    triggered = matcher_for(ruleset).triggered(text)
    return any(
        each.role in ("cause", "downstream") and each.cause != "none" and each.log == "job" for each in triggered
    )
