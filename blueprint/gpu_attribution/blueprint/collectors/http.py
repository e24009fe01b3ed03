"""Tells a backend's partial answer from a whole one. Both come as a success."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from gpu_attribution.engine.text.wording import printable, shorten

# These come among the warnings, and say nothing of missing data: PromQL's remarks on a query, and Loki's on itself.
_REMARKS = ("PromQL info", "PromQL warning", "Query was executed using the new experimental query engine")


def signs_of_a_partial_answer(status: int, document: Mapping[str, Any]) -> tuple[str, ...]:
    """Prometheus, Thanos, Mimir and Loki list `warnings`. VictoriaMetrics sets `isPartial`."""
    warnings = document.get("warnings")
    signs = [text for text in map(str, warnings if isinstance(warnings, list) else ()) if not text.startswith(_REMARKS)]
    if not signs and (document.get("isPartial") is True or status == HTTPStatus.PARTIAL_CONTENT):
        signs = ["this is a partial response"]
    return tuple(shorten(printable(text), 300) for text in signs)
