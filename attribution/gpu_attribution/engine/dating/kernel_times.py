"""Dates the kernel's lines that have no usable date: by their uptime, or by the line that they continue.

A line with both a date and an uptime is an *anchor*. It gives the time of the boot, and so dates plain `dmesg` lines:

    Mar  4 12:00:00 gpu-2 kernel: [ 5000.0] ...        the boot was at 10:36:40
    [ 5060.0] NVRM: Xid ...                            so this is 12:01:00
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from gpu_attribution.engine.conclude.coverage import KERNEL_FORMATS
from gpu_attribution.engine.dating.correction import move_event, split_at_window
from gpu_attribution.engine.model.events import Event, Occurrence, Source
from gpu_attribution.engine.model.hosts import Hosts
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.clock import HOUR

# NTP does not correct the kernel's uptime, which drifts by up to this share. Its lines also reach a log a little late.
_MAX_DRIFT = 1e-4
_MAX_DELAY_SECONDS = 2
# Two anchors belong to one boot if the boot times that they give are this close.
_SAME_BOOT_SECONDS = 600
# A line that is dated this much later than its uptime says was read late, as when a logger restarts.
_REPLAYED_SECONDS = 6 * HOUR
# The journal indents a message's further lines, and `dmesg -H` counts from the line above until the minute changes.
_CONTINUATION = re.compile(rb"[ \t]|\[ *\+")
_MAX_CONTINUATION_SECONDS = 60


def boot_time(at: Occurrence) -> float | None:
    return None if at.time is None or at.uptime is None else at.time - at.uptime


def last_uptime(source: Source, node: str | None, hosts: Hosts) -> Occurrence | None:
    """The node's last sampled line in this log that has an uptime."""
    if len(source.last_uptimes) == 1 and len(source.hosts) <= 1:
        return next(iter(source.last_uptimes.values()))
    return next((at for host, at in source.last_uptimes.items() if host and hosts.canonical_name(host) == node), None)


def date_by_uptime(scope: Scope, sources: Sequence[Source], events: list[Event]) -> list[Event]:
    """Dates the events that have only an uptime, or were logged late. They must already be placed on their nodes."""
    if not any(source.last_uptimes for source in sources):
        return events
    hosts = Hosts(scope.workload.nodes)
    lines: defaultdict[str | None, list[Occurrence]] = defaultdict(list)
    for source in sources:
        for host, at in source.last_uptimes.items():
            lines[source.node if len(source.hosts) <= 1 else host and hosts.canonical_name(host)].append(at)
    for event in events:
        if event.source.log_class == "node" and event.first.uptime is not None:
            lines[event.node] += event.occurrences
    anchors = {node: _find_anchor(of_node) for node, of_node in lines.items() if node}
    dated: list[Event] = []
    for event in events:
        source = event.source
        last = last_uptime(source, event.node, hosts) if event.first.uptime is not None else None
        if last and last.time is not None:
            dated += split_at_window(move_event(event, partial(_redate_if_replayed, last)), scope)
        elif last and not source.stretches and (anchor := source.stated_epoch or anchors.get(event.node or "")):
            dated += split_at_window(move_event(event, partial(_date_from_anchor, anchor, last)), scope)
        else:
            dated.append(event)
    return dated


def date_continuation_lines(events: list[Event]) -> list[Event]:
    """A continuation at the end of a log has no dated line below it, and would otherwise seem to last until now."""
    return [
        move_event(event, _date_if_continuation)
        if event.source.format in KERNEL_FORMATS and (event.first.time is None or event.last.time is None)
        else event
        for event in events
    ]


def _find_anchor(lines: Sequence[Occurrence]) -> Occurrence | None:
    """The last anchor. None if the node booted among the lines, because the undated log may be of either boot."""
    boots = {at: boot for at in lines if (boot := boot_time(at)) is not None}
    if not boots or max(boots.values()) - min(boots.values()) > _SAME_BOOT_SECONDS:
        return None
    return max(boots, key=lambda at: (at.time, at.line))


def _date_from_anchor(anchor: Occurrence, last: Occurrence, at: Occurrence) -> Occurrence:
    boot = boot_time(anchor)
    # A line with a higher uptime than the log's `last` line is from an earlier boot.
    if boot is None or at.uptime is None or (at.line < last.line and at.uptime > (last.uptime or 0)):
        return at
    error = _MAX_DELAY_SECONDS + _MAX_DRIFT * abs(at.uptime - (anchor.uptime or 0))
    return at._replace(earliest=boot + at.uptime - error, latest=boot + at.uptime + error)


def _redate_if_replayed(last: Occurrence, at: Occurrence) -> Occurrence:
    boot, implied_boot = boot_time(last), boot_time(at)
    if boot is None or implied_boot is None or at.line >= last.line or implied_boot - boot < _REPLAYED_SECONDS:
        return at
    return _date_from_anchor(last, last, at._replace(time=None))


def _date_if_continuation(at: Occurrence) -> Occurrence:
    if at.time is None and at.earliest is not None and _CONTINUATION.match(at.raw):
        limit = at.earliest + _MAX_CONTINUATION_SECONDS
        return at._replace(latest=min(limit, at.latest or limit))
    return at
