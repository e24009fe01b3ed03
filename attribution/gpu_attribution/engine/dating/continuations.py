"""Dates the lines of a kernel's log that only continue the dated line above them."""

import re

from gpu_attribution.engine.conclude.coverage import KERNEL_FORMATS
from gpu_attribution.engine.dating.correction import moved_event
from gpu_attribution.engine.model.events import Event, Occurrence

# The journal indents a message's further lines, and `dmesg -H` counts from the line above until the minute changes.
_CONTINUES = re.compile(rb"[ \t]|\[ *\+")
_WITHIN = 60


def date_continuation_lines(events: list[Event]) -> list[Event]:
    """Such a line at the end of a log has no dated line below it, and would else seem to last until now."""
    return [
        moved_event(event, _dated, event.source)
        if event.source.format in KERNEL_FORMATS and (event.first.time is None or event.last.time is None)
        else event
        for event in events
    ]


def _dated(at: Occurrence) -> Occurrence:
    if at.time is None and at.earliest is not None and _CONTINUES.match(at.raw):
        return at._replace(latest=min(at.earliest + _WITHIN, at.latest or at.earliest + _WITHIN))
    return at
