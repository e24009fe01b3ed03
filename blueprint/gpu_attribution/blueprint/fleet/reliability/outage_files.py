"""From a file to node events, and to the period and fleet that they are held against."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any

from gpu_attribution.blueprint.core.durations import DAY
from gpu_attribution.blueprint.core.periods import FIRST_YEAR, LAST_YEAR
from gpu_attribution.blueprint.core.written_dates import AmbiguousDate, DateOrder, find_date_order, parse_date
from gpu_attribution.blueprint.schedulers.slurm.node_history import is_outage
from gpu_attribution.blueprint.store.reliability.entries import as_label
from gpu_attribution.blueprint.store.reliability.node_events import NodeStateEvent, WatchedPeriod, distinct
from gpu_attribution.engine import InputError
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.csv_tables import CsvRow, NoHeader, csv_rows
from gpu_attribution.engine.text.reading import decode, is_binary
from gpu_attribution.engine.text.wording import listed, shorten

_NAMES = {
    "node": "node nodename nodeid nodes host hostname server machine",
    "start": "start timestart starttime started startedat startdate down downat downsince from since begin opened",
    "end": "end timeend endtime ended endedat enddate up upat to until repaired resolved closed",
    "time": "eventtime time timestamp",
    "event": "eventtype event",
    "reason": "reason faulttype cause description",
    "cluster": "cluster",
    "state": "state",
}
_LAYOUTS = ({"node", "start", "end"}, {"node", "time", "event"})
_WANTED = "the columns node, start and end, or node_id, event_time and event_type"


def rows_in(data: bytes) -> list[CsvRow]:
    if is_binary(data[:4096]) or data.startswith((b"\x1f\x8b", b"\xd0\xcf")):
        raise InputError("is not text; unpack it, or save the sheet as CSV")
    text = decode(data)
    try:
        return list(_json_rows(text) if re.match(r"\s*(?:\{|\[\s*[{\]])", text) else csv_rows(text, _columns))
    except NoHeader as error:
        raise InputError(f"has no header with {_WANTED}") from error


def _columns(headers: Iterable[str]) -> dict[str, int]:
    """Where each known column stands; nothing if they make no layout."""
    plain = [re.sub(r"\(.*\)|\[.*\]|[\W_]|utc$", "", header.lower()) for header in headers]
    found = {
        column: plain.index(name)
        for column, names in _NAMES.items()
        if (name := next((name for name in names.split() if name in plain), None))
    }
    if "timestart" not in plain:  # only sacctmgr's states are a node's
        found.pop("state", None)
    return found if any(layout <= found.keys() for layout in _LAYOUTS) else {}


def _json_rows(text: str) -> Iterator[CsvRow]:
    items: list[Any] = []
    decoder, blank, position = json.JSONDecoder(), re.compile(r"\s*"), len(text) - len(text.lstrip())
    try:
        while position < len(text):  # one list, or an object on each line
            value, end = decoder.raw_decode(text, position)
            items += value if isinstance(value, list) else [value]
            position = end + len(blank.match(text, end)[0])  # type: ignore[index]
    except (ValueError, RecursionError) as error:
        raise InputError(f"is not valid JSON: {error}") from error
    for number, item in enumerate(items, 1):
        fields = item if isinstance(item, dict) else {}
        if not (columns := _columns(fields) or _columns([*fields, "end"])):
            raise InputError(f"item {number}: should be an object with {_WANTED.replace('columns', 'keys')}")
        values = [*fields.values(), None]
        yield CsvRow(f"item {number}", {name: _as_text(values[index]) for name, index in columns.items()})


def _as_text(value: object) -> str:
    if isinstance(value, dict):
        return ": ".join(str(value[key]) for key in sorted(value))
    return "" if value is None else str(value).strip()


_NUMBER = re.compile(r"[0-9]{1,16}(?:[.,][0-9]+)?")
_GROUPED = re.compile(r"[0-9]{1,3}(?:[,.' ][0-9]{3}){3}")
# Smaller numbers are days into a trace, and larger ones seconds, then milliseconds, since the epoch.
_SPREADSHEET_DAYS = range(10_000, 110_000)
_SPREADSHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)
_MILLISECONDS_FROM = 10**11


class Times:
    def __init__(self, texts: Iterable[str], zone: tzinfo, order: DateOrder | None, day_zero: int | None) -> None:
        self._zone, self._day_zero = zone, day_zero
        self._order = order or find_date_order(texts)
        self.counted_in_days = False

    def read(self, text: str) -> int:
        shown = repr(shorten(text, 40))
        digits = re.sub(r"\D", "", text) if _GROUPED.fullmatch(text) else text
        try:
            moment = self._number(digits) if _NUMBER.fullmatch(digits) else self._written(text)
            if not FIRST_YEAR <= moment.year <= LAST_YEAR:
                raise ValueError(moment.year)
        except (ValueError, OverflowError, OSError) as error:
            raise InputError(f"{shown} is not a time such as 2026-03-01 14:30") from error
        return round(moment.replace(tzinfo=moment.tzinfo or self._zone).timestamp())

    def _number(self, text: str) -> datetime:
        number = float(text.replace(",", "."))
        if number < _SPREADSHEET_DAYS.start:
            if self._day_zero is None:
                raise InputError(f"{text} counts days from the start of a trace; give that date with --start")
            self.counted_in_days = True
            return datetime.fromtimestamp(self._day_zero + number * DAY, UTC)
        if number < _SPREADSHEET_DAYS.stop:
            return (_SPREADSHEET_EPOCH + timedelta(days=number)).replace(tzinfo=self._zone)
        if len(text) == len("20260301"):
            return datetime.fromisoformat(text)
        return datetime.fromtimestamp(number / 1000 if number >= _MILLISECONDS_FROM else number, UTC)

    def _written(self, text: str) -> datetime:
        with suppress(ValueError):  # most files, and many times faster
            return datetime.fromisoformat(text).replace(microsecond=0)
        try:
            return parse_date(text, self._order).time
        except AmbiguousDate as error:
            raise InputError(f"{error}; say which with --dates dmy or mdy") from error


_STILL_OUT = re.compile(r"|-+|\u2013|\u2014|#?n/?a|nan|nat|null|none|unknown|open|ongoing|\\N", re.IGNORECASE)
_BEGINS, _ENDS = ("fault_start", "start", "down"), ("fault_end", "end", "up")


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """What the user says of a file."""

    cluster: str | None = None
    nodes: int | None = None
    since: int | None = None
    until: int | None = None
    days: float | None = None
    day_zero: int | None = None
    zone: tzinfo = UTC
    dates: DateOrder | None = None


@hostlist.shared_name_limit()
def read_events(data: bytes, stated: ImportOptions) -> tuple[list[NodeStateEvent], int | None]:
    """The events, whose cluster is empty unless it is stated or in the file; and day 0, if the file counts days."""
    rows = [row for row in rows_in(data) if not (row.is_footer or _is_of_a_cluster(row.cells))]
    texts = (row.cells.get(name, "") for row in rows for name in ("start", "end", "time"))
    times = Times(texts, stated.zone, stated.dates, stated.day_zero)
    events: list[NodeStateEvent] = []
    moves: list[tuple[NodeStateEvent, bool, str]] = []
    for place, cells in rows:
        try:
            if "start" in cells:
                events += _outages(cells, times, stated)
            else:
                moves += [(each, _begins(cells["event"]), place) for each in _events(cells, "time", times, stated)]
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
    return distinct([*events, *_paired(moves)]), stated.day_zero if times.counted_in_days else None


def watched_periods(
    events: Sequence[NodeStateEvent], opens: int | None, stated: ImportOptions, sizes: Mapping[str, int]
) -> list[WatchedPeriod]:
    """One for each cluster. A bound that is not stated is the file's own, and `days` ends with its last event."""
    if stated.days and stated.since and stated.until:
        raise WrongCall("give at most two of --since, --until and --days")
    moments = [time for event in events for time in (event.started, event.ended) if time]
    length = round((stated.days or 0) * DAY)
    until = stated.until or (stated.since + length if stated.since and length else max(moments, default=0))
    since = stated.since or (until - length if length else opens or min(moments, default=0))
    if not (events or (stated.nodes and since > 0 and until)):
        raise InputError("holds no outage; to record a period without any, give --nodes, --since and --until")
    if since >= until:
        raise InputError("its period is empty; state it with --since and --until, or --days")
    listed_nodes: dict[str, set[str]] = {event.cluster: set() for event in events} or {stated.cluster or "": set()}
    for event in events:
        listed_nodes[event.cluster].add(event.node)
    if stated.nodes and len(listed_nodes) > 1:
        raise WrongCall(
            f"--nodes is one cluster's size, and the file has {listed(sorted(listed_nodes))}; see fleet.nodes"
        )
    watches = []
    for cluster, nodes in sorted(listed_nodes.items()):
        size = stated.nodes or sizes.get(cluster)
        if stated.nodes and stated.nodes < len(nodes):
            raise WrongCall(f"--nodes: the file alone names {len(nodes):,} nodes")
        watches.append(WatchedPeriod(cluster, True, since, until, size or len(nodes), guessed=not size))
    return watches


def _is_of_a_cluster(cells: Mapping[str, str]) -> bool:
    """sacctmgr also lists events of a whole cluster."""
    return "state" in cells and not cells["node"]


def _outages(cells: Mapping[str, str], times: Times, stated: ImportOptions) -> Iterator[NodeStateEvent]:
    ended = None if _STILL_OUT.fullmatch(cells["end"]) else times.read(cells["end"])
    for event in _events(cells, "start", times, stated):
        if ended is not None and ended < event.started:
            raise InputError(f"ends at {shorten(cells['end'], 40)}, before it starts")
        if is_outage(event.state, event.reason):
            yield event._replace(ended=ended)


def _events(cells: Mapping[str, str], column: str, times: Times, stated: ImportOptions) -> list[NodeStateEvent]:
    if missing := next((name for name in ("node", column) if not cells[name]), None):
        raise InputError(f"has no {missing}")
    if re.search(r"[^,] ", cells["node"]):
        raise InputError(f"{shorten(cells['node'], 40)!r} is not a node name or a hostlist such as node-[01-04]")
    nodes = hostlist.expand(cells["node"])
    cluster, state, reason = (as_label(cells.get(name)) for name in ("cluster", "state", "reason"))
    if stated.cluster and cluster not in ("", stated.cluster):
        return []
    time = times.read(cells[column])
    return [NodeStateEvent(cluster or stated.cluster or "", node, time, True, None, state, reason) for node in nodes]


def _begins(kind: str) -> bool:
    if (word := kind.lower().replace(" ", "_")) not in _BEGINS + _ENDS:
        raise InputError(f"the event {shorten(kind, 40)!r} is neither fault_start nor fault_end")
    return word in _BEGINS


def _paired(moves: list[tuple[NodeStateEvent, bool, str]]) -> Iterator[NodeStateEvent]:
    """An end closes its node's open fault of the same kind, else the oldest."""
    waiting: defaultdict[tuple[str, str], list[NodeStateEvent]] = defaultdict(list)
    once = {(event, begins): place for event, begins, place in moves}
    for (event, begins), place in sorted(once.items(), key=lambda item: (item[0][0].started, not item[0][1])):
        own = waiting[event.cluster, event.node]
        if begins:
            own.append(event)
        elif own:
            own.remove(begun := next((each for each in own if each.reason == event.reason), own[0]))
            yield begun._replace(ended=event.started)
        else:
            raise InputError(f"{place}: a fault of {event.node} ends that never started; export from earlier on")
    yield from (event for own in waiting.values() for event in own)


# By preference, without case, spaces, marks or a unit in brackets.
