"""Finds the table in a CSV or JSON file, and names its columns."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from gpu_attribution.engine import InputError
from gpu_attribution.engine.text.csv_tables import CsvRow, NoHeader, csv_rows
from gpu_attribution.engine.text.reading import decode, is_binary

# By preference, without case, spaces, marks or a unit in brackets.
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
