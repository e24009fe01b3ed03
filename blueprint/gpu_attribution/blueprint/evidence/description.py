"""What a job.toml says, as plain values, and the checks that they must pass."""

import codecs
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, time, timezone, tzinfo
from typing import Any, Self

from gpu_attribution.engine.errors import InputError
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.clock import parse_zone
from gpu_attribution.engine.text.wording import printable, shorten

MOST_GPUS_PER_NODE = 1024
# What a date without a time stands for, as `start` and as `end`.
DAY_BEGINS, DAY_ENDS = time(0, 0, 0), time(23, 59, 59)
# tomllib's time and memory grow with the square of a dotted key's parts.
_MOST_KEY_PARTS = 50
_KEY_PART = r"""[\w-]++|"[^"\n]{0,80}+"|'[^'\n]{0,80}+'"""
_DOTTED_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY_PART})[ \t]*+){{{_MOST_KEY_PARTS}}}")
_WORDS = ("id", "cluster", "scheduler", "name", "user", "account", "partition", "state", "timezone")
_COUNTS = ("attempt", "exit_code", "signal", "gpus_per_node", "gpu_count", "max_drain_nodes")
_SETTING = re.compile(rf"(?:{'|'.join((*_WORDS, *_COUNTS))}|start|end|as_of|nodes) *= *[\"'\d\[]".encode())
_NUMBER_OF_NODES = re.compile(r"\d+(?:[-x]\d+)?")


@dataclass(frozen=True, kw_only=True)
class Description:
    id: str | None = None
    attempt: int | None = None
    cluster: str | None = None
    scheduler: str | None = None
    name: str | None = None
    user: str | None = None
    account: str | None = None
    partition: str | None = None
    state: str | None = None
    exit_code: int | None = None
    signal: int | None = None
    start: datetime | None = None
    end: datetime | None = None
    as_of: datetime | None = None
    nodes: tuple[str, ...] = ()
    gpus_per_node: int | None = None
    gpu_count: int | None = None
    timezone: str | None = None
    max_drain_nodes: int | None = None

    def zone(self) -> tzinfo:
        if self.timezone:
            return parse_zone(self.timezone)
        offset = self.start.utcoffset() if self.start else None
        return timezone(offset) if offset else UTC

    def window(self, zone: tzinfo) -> tuple[datetime | None, datetime | None]:
        start, end = (
            each.replace(tzinfo=each.tzinfo or zone).astimezone(UTC) if each else None
            for each in (self.start, self.end)
        )
        return start, end

    def without_outcome(self) -> Self:
        """What still holds for another attempt of the same job."""
        return replace(self, state=None, exit_code=None, signal=None, start=None, end=None, nodes=())

    def without_whole_days(self) -> Self:
        """Without a start or an end that was given as a date alone."""
        start = None if self.start and self.start.timetz() == DAY_BEGINS else self.start
        return replace(self, start=start, end=None if self.end and self.end.timetz() == DAY_ENDS else self.end)

    def in_order(self) -> Self:
        start, end = self.window(self.zone())
        if start and end and end < start:
            raise ValueError(f"end ({end:%Y-%m-%d %H:%M:%S} UTC) is before start ({start:%Y-%m-%d %H:%M:%S} UTC)")
        return self


def expanded(nodes: object) -> tuple[str, ...]:
    names = [nodes] if isinstance(nodes, str) else nodes
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError('should be a list of names, or a hostlist such as "node-[01-04]", and not a count')
    try:
        found = hostlist.expand(",".join(names)) if any(names) and nodes != "None assigned" else ()
    except InputError as error:
        raise ValueError(str(error)) from error
    if isinstance(nodes, str) and (number := next(filter(_NUMBER_OF_NODES.fullmatch, found), None)):
        raise ValueError(
            f'"{number}" may be a count or a name; give the names, such as "node-[01-04]", or leave nodes out. '
            f'For a node that is named {number}, write ["{number}"]'
        )
    return found


def plausible(moment: datetime | None) -> datetime | None:
    if moment and not 1980 < moment.year < 2200:
        raise ValueError(f"the year {moment.year} is out of range")
    return moment


def resembles_a_job_file(head: bytes) -> bool:
    """Whether a file holds nothing but several keys of job.toml."""
    if not (head.startswith((b"#", b"\n", b"\r", codecs.BOM_UTF8)) or _SETTING.match(head)):
        return False
    lines = (line.strip() for line in head.removeprefix(codecs.BOM_UTF8).splitlines())
    settings = [line for line in lines if line and not line.startswith(b"#")]
    return len(settings) > 1 and all(map(_SETTING.match, settings))


def parse_job_file(name: str, text: str) -> Description:
    text = re.sub(r"\r\n?", "\n", text).replace("\u00a0", " ")  # as old editors and web pages leave them
    if _DOTTED_KEY.search(text):
        raise InputError(f"{name}: a dotted name has more than the limit of {_MOST_KEY_PARTS} parts")
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: not valid TOML: {error}{_line_at_fault(text, str(error))}") from error
    if described := _as_it_stands(document):
        return described
    from gpu_attribution.blueprint.evidence.job_file import validated

    return validated(name, document)


def _line_at_fault(text: str, problem: str) -> str:
    if not (place := re.search(r"at line (\d+)", problem)):
        return ""
    line = shorten(printable(text.split("\n")[int(place[1]) - 1].strip()), 80)
    return f": {line}" + (
        '; text needs straight quotes, as in exit_code = "1:0"' if "=" in line and '"' not in line else ""
    )


def _as_it_stands(document: Mapping[str, Any]) -> Description | None:
    """None if anything needs converting or refusing. pydantic does that, and takes a fifth of a small job's time."""
    try:
        if all(key == "nodes" or _is_plain(key, value) for key, value in document.items()):
            return Description(**{**document, "nodes": expanded(document.get("nodes", ()))}).in_order()
    except (ValueError, InputError):
        pass
    return None


def _is_plain(key: str, value: object) -> bool:
    if key in _WORDS:
        return isinstance(value, str) and value == value.strip()
    if key in _COUNTS:
        most = MOST_GPUS_PER_NODE if key == "gpus_per_node" else 2**31
        return type(value) is int and (key == "attempt") <= value <= most
    return key in ("start", "end", "as_of") and isinstance(value, datetime) and bool(plausible(value))
