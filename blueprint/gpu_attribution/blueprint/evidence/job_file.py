"""The keys of job.toml, and their validation. The API takes the same keys as `workload`.

The checks are plain Python, because importing pydantic would add a fifth to the time of a small diagnosis.
"""

import codecs
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from datetime import UTC, date, datetime, time, timezone, tzinfo
from typing import Any, Self

from gpu_attribution.blueprint.core import written_dates
from gpu_attribution.engine import InputError, Workload
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.clock import parse_zone
from gpu_attribution.engine.text.wording import printable, shorten

# The minimum and the maximum of each integer key.
_INTEGER_RANGES: dict[str, tuple[int | None, int | None]] = {
    "attempt": (1, None),
    "exit_code": (None, None),
    "signal": (0, None),
    "gpus_per_node": (0, 1024),
    "gpu_count": (0, None),
    "max_drain_nodes": (0, None),
}
# A date without a time of day means the whole day.
_START_OF_DAY, _END_OF_DAY = time(0, 0, 0), time(23, 59, 59)
_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:[\d:.]+(?:Z|[+-][\d:]+)?")
_EPOCH_TIME = re.compile(r"\d{9,13}(?:\.\d+)?")
# A larger number counts milliseconds since the epoch.
_MAX_EPOCH_SECONDS = 2e10
_CODE_AND_SIGNAL = r"^([0-9]{1,3}):([0-9]{1,3})$"
_NODE_COUNT = re.compile(r"\d+(?:[-x]\d+)?")
# tomllib's time and memory grow with the square of a dotted key's parts.
_MAX_KEY_PARTS = 50
_KEY_PART = r"""[\w-]++|"[^"\n]{0,80}+"|'[^'\n]{0,80}+'"""
_LONG_DOTTED_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY_PART})[ \t]*+){{{_MAX_KEY_PARTS}}}")


class InvalidKey(ValueError):
    """A key is unknown, or its value cannot be used."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key, self.problem = key, problem


@dataclass(frozen=True, kw_only=True)
class JobFile:
    """What is known about a job before its logs are read. Use `parse` for values that need checking."""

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
    # The signal that ended the job.
    signal: int | None = None
    start: datetime | None = None
    end: datetime | None = None
    # For a running job: when its evidence was collected.
    as_of: datetime | None = None
    nodes: tuple[str, ...] = ()
    gpus_per_node: int | None = None
    gpu_count: int | None = None
    timezone: str | None = None
    max_drain_nodes: int | None = None

    @classmethod
    def parse(cls, document: Mapping[str, Any]) -> Self:
        """Converts and checks every value. Raises ValueError, which is an InvalidKey if one key is at fault."""
        # An exit code may be written as sacct prints it, "code:signal".
        code = document.get("exit_code")
        if isinstance(code, str) and (match := re.fullmatch(_CODE_AND_SIGNAL, code.strip())):
            document = {"signal": int(match[2]) or None, **document, "exit_code": int(match[1])}
        values = {}
        for key in filter(document.__contains__, _KEYS):
            try:
                values[key] = _parse_value(key, document[key])
            except (ValueError, InputError) as error:
                raise InvalidKey(key, str(error)) from error
        if unknown := [key for key in document if key not in _KEYS]:
            raise InvalidKey(unknown[0], "unknown key")
        job = cls(**values)
        start, end = job.window(job.zone())
        if start and end and end < start:
            raise ValueError(f"end ({end:%Y-%m-%d %H:%M:%S} UTC) is before start ({start:%Y-%m-%d %H:%M:%S} UTC)")
        return job

    @classmethod
    def from_workload(cls, workload: Workload, **other_keys: object) -> Self:
        return cls.parse({key: value for key, value in vars(workload).items() if key in _KEYS} | other_keys)

    def to_dict(self) -> dict[str, Any]:
        """The keys that have a value."""
        return {key: value for key, value in vars(self).items() if value is not None}

    def zone(self) -> tzinfo:
        """The zone of times that state none: `timezone`, else the offset of `start`, else UTC."""
        if self.timezone:
            return parse_zone(self.timezone)
        offset = self.start.utcoffset() if self.start else None
        return timezone(offset) if offset else UTC

    def window(self, zone: tzinfo) -> tuple[datetime | None, datetime | None]:
        """The start and the end in UTC. Where they state no zone, they are read in `zone`."""

        def in_utc(moment: datetime | None) -> datetime | None:
            return moment.replace(tzinfo=moment.tzinfo or zone).astimezone(UTC) if moment else None

        return in_utc(self.start), in_utc(self.end)

    def without_outcome(self) -> Self:
        """Only the keys that also hold for the job's other attempts."""
        return replace(self, state=None, exit_code=None, signal=None, start=None, end=None, nodes=())

    def without_whole_days(self) -> Self:
        """Drops a start or an end that was given as a date alone."""
        start = None if self.start and self.start.timetz() == _START_OF_DAY else self.start
        end = None if self.end and self.end.timetz() == _END_OF_DAY else self.end
        return replace(self, start=start, end=end)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type, handler: Any) -> Any:
        """Makes a pydantic model that holds a JobFile validate it with `parse`."""
        from pydantic_core import PydanticCustomError, ValidationError, core_schema

        def validate(value: object) -> object:
            try:
                return cls.parse(value) if isinstance(value, dict) else value
            except InvalidKey as error:
                problem = PydanticCustomError("value_error", "{problem}", {"problem": error.problem})
                details: Any = {"type": problem, "loc": (error.key,), "input": value}
                raise ValidationError.from_exception_data(cls.__name__, [details]) from error

        # The reference moves to the outer schema, so that OpenAPI lists JobFile as a component of its own.
        schema = dict(handler.resolve_ref_schema(handler(source)))
        return core_schema.no_info_before_validator_function(validate, schema, ref=schema.pop("ref"))

    @classmethod
    def __get_pydantic_json_schema__(cls, source: Any, handler: Any) -> Any:
        """Adds the ranges and the other forms that `parse` accepts, which the annotations do not show."""
        reference = handler(source)
        schema = handler.resolve_ref_schema(reference)
        schema.pop("description", None)
        schema["additionalProperties"] = False
        keys = schema["properties"]
        for key, bounds in _INTEGER_RANGES.items():
            limits = zip(("minimum", "maximum"), bounds, strict=True)
            keys[key]["anyOf"][0] |= {name: limit for name, limit in limits if limit is not None}
        keys["exit_code"]["anyOf"].insert(1, {"type": "string", "pattern": _CODE_AND_SIGNAL})
        names = {"type": keys["nodes"].pop("type"), "items": keys["nodes"].pop("items")}
        keys["nodes"]["anyOf"] = [names, {"type": "string"}]
        return reference


_KEYS = tuple(field.name for field in fields(JobFile))
_SETTING = re.compile(rf"(?:{'|'.join(_KEYS)}) *= *[\"'\d\[]".encode())


def parse_job_file(name: str, text: str) -> JobFile:
    """Raises InputError, with `name` in its message."""
    # Old editors leave other line ends, and text that is copied from a web page holds no-break spaces.
    text = re.sub(r"\r\n?", "\n", text).replace("\u00a0", " ")
    if _LONG_DOTTED_KEY.search(text):
        raise InputError(f"{name}: a dotted name has more than the limit of {_MAX_KEY_PARTS} parts")
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: not valid TOML: {error}{_quote_invalid_line(text, str(error))}") from error
    try:
        return JobFile.parse(document)
    except ValueError as error:
        if isinstance(error, InvalidKey) and error.key not in _KEYS:
            raise InputError(f"{name}: unknown key {error.key!r}; the keys are {', '.join(_KEYS)}") from error
        raise InputError(f"{name}: {error}") from error


def resembles_a_job_file(head: bytes) -> bool:
    """Whether a file holds nothing but several keys of job.toml."""
    if not (head.startswith((b"#", b"\n", b"\r", codecs.BOM_UTF8)) or _SETTING.match(head)):
        return False
    lines = (line.strip() for line in head.removeprefix(codecs.BOM_UTF8).splitlines())
    settings = [line for line in lines if line and not line.startswith(b"#")]
    return len(settings) > 1 and all(map(_SETTING.match, settings))


def _quote_invalid_line(text: str, problem: str) -> str:
    position = re.search(r"at line (\d+)", problem)
    if not position:
        return ""
    line = shorten(printable(text.split("\n")[int(position[1]) - 1].strip()), 80)
    advice = '; text needs straight quotes, as in exit_code = "1:0"' if "=" in line and '"' not in line else ""
    return f": {line}{advice}"


def _parse_value(key: str, value: object) -> Any:
    if key == "nodes":
        return _parse_nodes(value)
    if value is None:
        return None
    if key in _INTEGER_RANGES:
        return _parse_integer(value, *_INTEGER_RANGES[key])
    if key in ("start", "end", "as_of"):
        return _parse_time(value, _START_OF_DAY if key == "start" else _END_OF_DAY)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("should be a valid string")
    text = str(value).strip()
    if key == "timezone" and text:
        parse_zone(text)
    return text


def _parse_integer(value: object, minimum: int | None, maximum: int | None) -> int:
    if not isinstance(value, str | int | float) or (isinstance(value, float) and not abs(value) < 2**63):
        raise ValueError("should be a valid integer")
    if isinstance(value, float) and not value.is_integer():
        raise ValueError("should be a valid integer, got a number with a fractional part")
    try:
        number = int(re.sub(r"\.0+$", "", value.strip()) if isinstance(value, str) else value)
    except ValueError:
        raise ValueError("should be a valid integer, unable to parse string as an integer") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"should be greater than or equal to {minimum}")
    if maximum is not None and number > maximum:
        raise ValueError(f"should be less than or equal to {maximum}")
    return number


def _parse_time(value: object, default_time_of_day: time) -> datetime:
    if isinstance(value, bool) or not isinstance(value, str | int | float | date):
        raise ValueError("should be a valid datetime")
    try:
        moment = value if isinstance(value, date) else _parse_written_time(value)
    except written_dates.AmbiguousDate as error:
        raise ValueError(f"{error}; write it as 2026-03-04T10:00:00") from error
    except (ValueError, OverflowError, OSError) as error:
        raise ValueError("should be a valid datetime or date, such as 2026-03-04T10:00:00+01:00") from error
    if not isinstance(moment, datetime):
        moment = datetime.combine(moment, default_time_of_day)
    if not 1980 < moment.year < 2200:
        raise ValueError(f"the year {moment.year} is out of range")
    return moment


def _parse_written_time(value: str | float) -> date:
    """A datetime, or a date if no time of day is given."""
    if not isinstance(value, str) or _EPOCH_TIME.fullmatch(value.strip()):
        number = float(value)
        return datetime.fromtimestamp(number / 1000 if number > _MAX_EPOCH_SECONDS else number, UTC)
    text = value.strip()
    if _RFC_3339.fullmatch(text):
        return datetime.fromisoformat(text)
    written_dates.refuse_short_year_first(text)
    parsed = written_dates.parse_date(text, written_dates.find_date_order([text]))
    return parsed.time if parsed.has_time_of_day else parsed.time.date()


def _parse_nodes(value: object) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError('should be a list of names, or a hostlist such as "node-[01-04]", and not a count')
    if not any(names) or value == "None assigned":
        return ()
    nodes = hostlist.expand(",".join(names))
    if isinstance(value, str) and (number := next(filter(_NODE_COUNT.fullmatch, nodes), None)):
        raise ValueError(
            f'"{number}" may be a count or a name; give the names, such as "node-[01-04]", or leave nodes out. '
            f'For a node that is named {number}, write ["{number}"]'
        )
    return nodes
