"""Dates a kernel's lines by their uptime, where some line gives both an uptime and the time."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from gpu_attribution.engine.conclude.coverage import KERNEL_FORMATS
from gpu_attribution.engine.dating.correction import moved_event, split_at_the_window
from gpu_attribution.engine.model.events import Event, Occurrence, Source
from gpu_attribution.engine.model.hosts import Hosts
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.clock import HOUR

# The kernel's uptime is not corrected by NTP. It drifts by up to this share, and its lines reach a log a little late.
_DRIFT, _DELAY = 1e-4, 2
# Two lines are of one boot if they put it this close.
_SAME_BOOT = 600
# A line that is stamped this much later than its uptime says was read late, as when a logger restarts.
_REPLAYED = 6 * HOUR


def last_uptime(source: Source, node: str | None, hosts: Hosts) -> Occurrence | None:
    """The last sampled line of a node in a log that has an uptime."""
    if len(source.last_uptimes) == 1 and len(source.hosts) <= 1:
        return next(iter(source.last_uptimes.values()))
    return next((at for host, at in source.last_uptimes.items() if host and hosts.canonical_name(host) == node), None)


def date_by_uptime(scope: Scope, sources: Sequence[Source], events: list[Event]) -> list[Event]:
    """The events must have their nodes."""
    if not any(source.last_uptimes for source in sources):
        return events
    hosts = Hosts(scope.workload.nodes)
    of_node: defaultdict[str | None, list[Occurrence]] = defaultdict(list)
    for source in sources:
        for host, at in source.last_uptimes.items():
            of_node[source.node if len(source.hosts) <= 1 else host and hosts.canonical_name(host)].append(at)
    for event in events:
        if event.source.log_class == "node" and event.first.uptime is not None:
            of_node[event.node] += event.occurrences
    anchors = {node: _of_one_boot(lines) for node, lines in of_node.items() if node}
    dated: list[Event] = []
    for event in events:
        source = event.source
        last = last_uptime(source, event.node, hosts) if event.first.uptime is not None else None
        if last and last.time is not None:
            dated += split_at_the_window(moved_event(event, partial(_unless_replayed, last), source), scope)
        elif last and not source.stretches and (anchor := source.stated_epoch or anchors.get(event.node or "")):
            dated += split_at_the_window(moved_event(event, partial(_counted_from, anchor, last), source), scope)
        else:
            dated.append(event)
    return dated


def boot_time(at: Occurrence) -> float | None:
    return None if at.time is None or at.uptime is None else at.time - at.uptime


def _of_one_boot(lines: Sequence[Occurrence]) -> Occurrence | None:
    """The last line with both stamps; None if the node booted among them, as either boot may be the undated log's."""
    boots = {at: boot for at in lines if (boot := boot_time(at)) is not None}
    if not boots or max(boots.values()) - min(boots.values()) > _SAME_BOOT:
        return None
    return max(boots, key=lambda at: (at.time, at.line))


def _counted_from(anchor: Occurrence, last: Occurrence, at: Occurrence) -> Occurrence:
    boot = boot_time(anchor)
    if boot is None or at.uptime is None or (at.line < last.line and at.uptime > (last.uptime or 0)):
        return at
    error = _DELAY + _DRIFT * abs(at.uptime - (anchor.uptime or 0))
    return at._replace(earliest=boot + at.uptime - error, latest=boot + at.uptime + error)


def _unless_replayed(last: Occurrence, at: Occurrence) -> Occurrence:
    boot, own = boot_time(last), boot_time(at)
    if boot is None or own is None or at.line >= last.line or own - boot < _REPLAYED:
        return at
    return _counted_from(last, last, at._replace(time=None))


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
