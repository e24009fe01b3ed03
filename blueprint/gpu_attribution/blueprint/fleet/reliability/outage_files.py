"""Reads node outages from the CSV and JSON files that ticket systems, spreadsheets and published traces export."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any

from gpu_attribution.blueprint.core.periods import DAY, FIRST_YEAR, LAST_YEAR
from gpu_attribution.blueprint.core.written_dates import AmbiguousDate, DateOrder, find_date_order, parse_date
from gpu_attribution.blueprint.store.reliability.ledger import as_label
from gpu_attribution.blueprint.store.reliability.node_events import NodeStateEvent, WatchedPeriod, remove_duplicates
from gpu_attribution.engine import InputError
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.csv_tables import CsvRow, NoHeader, csv_rows
from gpu_attribution.engine.text.reading import decode, is_binary
from gpu_attribution.engine.text.wording import listed, shorten

# The headers accepted for each column, in order of preference. Case, punctuation and a unit in brackets are ignored.
_HEADERS = {
    "node": "node nodename nodeid nodes host hostname server machine",
    "start": "start timestart starttime started startedat startdate down downat downsince from since begin opened",
    "end": "end timeend endtime ended endedat enddate up upat to until repaired resolved closed",
    "time": "eventtime time timestamp",
    "event": "eventtype event",
    "reason": "reason faulttype cause description",
    "cluster": "cluster",
    "state": "state",
}
# A row is either a whole outage, or its start or end alone.
_LAYOUTS = ({"node", "start", "end"}, {"node", "time", "event"})
_REQUIRED = "node, start and end, or node_id, event_time and event_type"
_START_EVENTS, _END_EVENTS = ("fault_start", "start", "down"), ("fault_end", "end", "up")
_STILL_OUT = re.compile(r"|-+|\u2013|\u2014|#?n/?a|nan|nat|null|none|unknown|open|ongoing|\\N", re.IGNORECASE)
_GZIP_OR_EXCEL = (b"\x1f\x8b", b"\xd0\xcf")

_NUMBER = re.compile(r"[0-9]{1,16}(?:[.,][0-9]+)?")
_WITH_THOUSANDS_SEPARATORS = re.compile(r"[0-9]{1,3}(?:[,.' ][0-9]{3}){3}")
# A number in this range is a spreadsheet's date. A smaller one counts days into a trace; a larger one is Unix time.
_SPREADSHEET_DAYS = range(10_000, 110_000)
_SPREADSHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)
_MIN_UNIX_MILLISECONDS = 10**11


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """The options of `attribution fleet import`."""

    cluster: str | None = None
    nodes: int | None = None
    since: int | None = None
    until: int | None = None
    days: float | None = None
    day_zero: int | None = None
    zone: tzinfo = UTC
    dates: DateOrder | None = None


class _TimeParser:
    """Turns the time cells of one file into Unix time. Written dates are left to `parse_date`."""

    def __init__(self, cells: Iterable[str], options: ImportOptions) -> None:
        self._zone, self._day_zero = options.zone, options.day_zero
        self._order = options.dates or find_date_order(cells)
        self.counts_days = False

    def parse(self, text: str) -> int:
        digits = re.sub(r"\D", "", text) if _WITH_THOUSANDS_SEPARATORS.fullmatch(text) else text
        try:
            moment = self._parse_number(digits) if _NUMBER.fullmatch(digits) else self._parse_date(text)
            if not FIRST_YEAR <= moment.year <= LAST_YEAR:
                raise ValueError(moment.year)
        except AmbiguousDate as error:
            raise InputError(f"{error}; say which with --dates dmy or mdy") from error
        except (ValueError, OverflowError, OSError) as error:
            raise InputError(f"{shorten(text, 40)!r} is not a time such as 2026-03-01 14:30") from error
        return round(moment.replace(tzinfo=moment.tzinfo or self._zone).timestamp())

    def _parse_number(self, text: str) -> datetime:
        number = float(text.replace(",", "."))
        if number < _SPREADSHEET_DAYS.start:
            if self._day_zero is None:
                raise InputError(f"{text} counts days from the start of a trace; give that date with --start")
            self.counts_days = True
            return datetime.fromtimestamp(self._day_zero + number * DAY, UTC)
        if number < _SPREADSHEET_DAYS.stop:
            return (_SPREADSHEET_EPOCH + timedelta(days=number)).replace(tzinfo=self._zone)
        if len(text) == len("20260301"):
            return datetime.fromisoformat(text)
        return datetime.fromtimestamp(number / 1000 if number >= _MIN_UNIX_MILLISECONDS else number, UTC)

    def _parse_date(self, text: str) -> datetime:
        with suppress(ValueError):  # most files use ISO 8601, which this reads many times faster
            return datetime.fromisoformat(text).replace(microsecond=0)
        return parse_date(text, self._order).time


@hostlist.shared_name_limit()
def read_events(data: bytes, options: ImportOptions) -> tuple[list[NodeStateEvent], int | None]:
    """Returns the file's events, and the time of day 0 if the file counts days.

    An event's cluster is empty unless the file or the options name one.
    """
    rows = [row for row in _read_rows(data) if not row.is_footer]
    # sacctmgr, whose rows have a state, also lists events of a whole cluster. They name no node.
    rows = [row for row in rows if "state" not in row.cells or row.cells["node"]]
    times = _TimeParser((row.cells.get(name, "") for row in rows for name in ("start", "end", "time")), options)
    events: list[NodeStateEvent] = []
    # Maps an event, and whether it starts a fault, to its place in the file.
    starts_and_ends: dict[tuple[NodeStateEvent, bool], str] = {}
    for place, cells in rows:
        try:
            if "start" in cells:
                events += _read_outages(cells, times, options)
            else:
                for event in _read_row(cells, "time", times, options):
                    starts_and_ends[event, _starts_a_fault(cells["event"])] = place
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
    events += _pair_up(starts_and_ends)
    return remove_duplicates(events), options.day_zero if times.counts_days else None


def watched_periods(
    events: Sequence[NodeStateEvent], day_zero: int | None, options: ImportOptions, sizes: Mapping[str, int]
) -> list[WatchedPeriod]:
    """Returns the period that the file covers and the cluster's size, once for each cluster in it."""
    since, until = _covered_period(events, day_zero, options)
    by_cluster = group_by(events, lambda event: event.cluster)
    clusters = sorted(by_cluster) or [options.cluster or ""]
    if options.nodes and len(clusters) > 1:
        raise WrongCall(f"--nodes is one cluster's size, and the file has {listed(clusters)}; see fleet.nodes")
    watches = []
    for cluster in clusters:
        nodes = {event.node for event in by_cluster.get(cluster, ())}
        if options.nodes and options.nodes < len(nodes):
            raise WrongCall(f"--nodes: the file alone names {len(nodes):,} nodes")
        size = options.nodes or sizes.get(cluster)
        watches.append(WatchedPeriod(cluster, True, since, until, size or len(nodes), guessed=not size))
    return watches


def _covered_period(events: Sequence[NodeStateEvent], day_zero: int | None, options: ImportOptions) -> tuple[int, int]:
    """A bound that the options leave open is the file's first or last event. `days` alone ends with the last."""
    if options.days and options.since and options.until:
        raise WrongCall("give at most two of --since, --until and --days")
    times = [time for event in events for time in (event.started, event.ended) if time]
    length = round((options.days or 0) * DAY)
    until = options.until or (options.since + length if options.since and length else max(times, default=0))
    since = options.since or (until - length if length else day_zero or min(times, default=0))
    if not (events or (options.nodes and since > 0 and until)):
        raise InputError("holds no outage; to record a period without any, give --nodes, --since and --until")
    if since >= until:
        raise InputError("its period is empty; state it with --since and --until, or --days")
    return since, until


def _read_rows(data: bytes) -> list[CsvRow]:
    if is_binary(data[:4096]) or data.startswith(_GZIP_OR_EXCEL):
        raise InputError("is not text; unpack it, or save the sheet as CSV")
    text = decode(data)
    try:
        return list(_json_rows(text) if re.match(r"\s*(?:\{|\[\s*[{\]])", text) else csv_rows(text, _find_columns))
    except NoHeader as error:
        raise InputError(f"has no header with the columns {_REQUIRED}") from error


def _find_columns(headers: Iterable[str]) -> dict[str, int]:
    """Maps each known column to its position. The result is empty if a required column is missing."""
    plain = [re.sub(r"\(.*\)|\[.*\]|[\W_]|utc$", "", header.lower()) for header in headers]
    columns = {}
    for column, names in _HEADERS.items():
        if name := next((name for name in names.split() if name in plain), None):
            columns[column] = plain.index(name)
    if "timestart" not in plain:  # outside sacctmgr's output, a state is a ticket's and not a node's
        columns.pop("state", None)
    return columns if any(layout <= columns.keys() for layout in _LAYOUTS) else {}


def _json_rows(text: str) -> Iterator[CsvRow]:
    """The file holds one list of objects, or an object on each line."""
    items: list[Any] = []
    decoder, non_blank, position = json.JSONDecoder(), re.compile(r"\S"), 0
    try:
        while start := non_blank.search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            items += value if isinstance(value, list) else [value]
    except (ValueError, RecursionError) as error:
        raise InputError(f"is not valid JSON: {error}") from error
    for number, item in enumerate(items, 1):
        fields = item if isinstance(item, dict) else {}
        # An outage that is still open may lack the key "end".
        columns = _find_columns(fields) or _find_columns([*fields, "end"])
        if not columns:
            raise InputError(f"item {number}: should be an object with the keys {_REQUIRED}")
        values = [*fields.values(), None]
        yield CsvRow(f"item {number}", {name: _as_text(values[index]) for name, index in columns.items()})


def _as_text(value: object) -> str:
    if isinstance(value, dict):
        return ": ".join(str(value[key]) for key in sorted(value))
    return "" if value is None else str(value).strip()


def _read_outages(cells: Mapping[str, str], times: _TimeParser, options: ImportOptions) -> Iterator[NodeStateEvent]:
    ended = None if _STILL_OUT.fullmatch(cells["end"]) else times.parse(cells["end"])
    for event in _read_row(cells, "start", times, options):
        if ended is not None and ended < event.started:
            raise InputError(f"ends at {shorten(cells['end'], 40)}, before it starts")
        if is_outage(event.state, event.reason):
            yield event._replace(ended=ended)


def _read_row(
    cells: Mapping[str, str], time_column: str, times: _TimeParser, options: ImportOptions
) -> list[NodeStateEvent]:
    """Returns an open event for each node that the row names."""
    for column in ("node", time_column):
        if not cells[column]:
            raise InputError(f"has no {column}")
    if re.search(r"[^,] ", cells["node"]):
        raise InputError(f"{shorten(cells['node'], 40)!r} is not a node name or a hostlist such as node-[01-04]")
    nodes = hostlist.expand(cells["node"])
    cluster, state, reason = (as_label(cells.get(name)) for name in ("cluster", "state", "reason"))
    if options.cluster and cluster not in ("", options.cluster):
        return []
    time = times.parse(cells[time_column])
    return [NodeStateEvent(cluster or options.cluster or "", node, time, True, None, state, reason) for node in nodes]


def _starts_a_fault(event_type: str) -> bool:
    word = event_type.lower().replace(" ", "_")
    if word not in _START_EVENTS + _END_EVENTS:
        raise InputError(f"the event {shorten(event_type, 40)!r} is neither fault_start nor fault_end")
    return word in _START_EVENTS


def _pair_up(starts_and_ends: Mapping[tuple[NodeStateEvent, bool], str]) -> Iterator[NodeStateEvent]:
    """An end closes its node's open fault with the same reason, or else the oldest."""
    open_by_node: defaultdict[tuple[str, str], list[NodeStateEvent]] = defaultdict(list)
    for event, is_start in sorted(starts_and_ends, key=lambda key: (key[0].started, not key[1])):
        open_faults = open_by_node[event.cluster, event.node]
        if is_start:
            open_faults.append(event)
        elif open_faults:
            fault = next((each for each in open_faults if each.reason == event.reason), open_faults[0])
            open_faults.remove(fault)
            yield fault._replace(ended=event.started)
        else:
            place = starts_and_ends[event, is_start]
            raise InputError(f"{place}: a fault of {event.node} ends that never started; export from earlier on")
    for open_faults in open_by_node.values():
        yield from open_faults


def is_outage(state: str, reason: str) -> bool:
    """Whether a node event is an outage. Power saving, and nodes that are not yet installed, also leave events."""
    return reason.lower() not in ("powered down", "future") and not state.upper().startswith("FUT")
