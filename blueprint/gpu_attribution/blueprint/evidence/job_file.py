"""The keys of job.toml, validated and converted, for requests and for files. Every key is optional."""

import re
from collections.abc import Mapping
from datetime import date, datetime
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from gpu_attribution.blueprint.core.backend import ZoneName
from gpu_attribution.blueprint.core.errors import first_problem
from gpu_attribution.blueprint.core.written_dates import AmbiguousDate, find_date_order, may_start_with_year, parse_date
from gpu_attribution.blueprint.evidence.description import (
    DAY_BEGINS,
    DAY_ENDS,
    MOST_GPUS_PER_NODE,
    Description,
    expanded,
    plausible,
)
from gpu_attribution.engine.errors import InputError

_CODE_AND_SIGNAL = r"^([0-9]{1,3}):([0-9]{1,3})$"
_EXIT_CODE = {"anyOf": [{"type": "integer"}, {"type": "string", "pattern": _CODE_AND_SIGNAL}, {"type": "null"}]}


def _read(text: str) -> date | str:
    """RFC 3339 and seconds since the epoch are left to pydantic."""
    if re.fullmatch(r"\d{4}-\d\d-\d\d[T ][\d:.]+(?:Z|[+-][\d:]+)?|\d{9,13}(?:\.\d+)?", text):
        return text
    try:
        if may_start_with_year(text):
            raise AmbiguousDate(f"{text} may have its year or its day first")
        written = parse_date(text, find_date_order([text]))
    except AmbiguousDate as error:
        raise ValueError(f"{error}; write it as 2026-03-04T10:00:00") from error
    except ValueError as error:
        raise ValueError("should be a valid datetime or date, such as 2026-03-04T10:00:00+01:00") from error
    return written.time if written.has_time_of_day else written.time.date()


class JobFile(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True)

    id: str | None = None
    attempt: Annotated[int, Field(ge=1)] | None = None
    cluster: str | None = None
    scheduler: str | None = None
    name: str | None = None
    user: str | None = None
    account: str | None = None
    partition: str | None = None
    state: str | None = None
    exit_code: Annotated[int | None, WithJsonSchema(_EXIT_CODE, "validation")] = None
    # The signal that ended the job.
    signal: Annotated[int, Field(ge=0)] | None = None
    start: datetime | None = None
    end: datetime | None = None
    # Of a running job: when its evidence was collected.
    as_of: datetime | None = None
    nodes: tuple[str, ...] = ()
    gpus_per_node: Annotated[int, Field(ge=0, le=MOST_GPUS_PER_NODE)] | None = None
    gpu_count: Annotated[int, Field(ge=0)] | None = None
    timezone: ZoneName | None = None
    max_drain_nodes: Annotated[int, Field(ge=0)] | None = None

    @field_validator("nodes", mode="before", json_schema_input_type=list[str] | str)
    @classmethod
    def _expand(cls, nodes: object) -> tuple[str, ...]:
        return expanded(nodes)

    @model_validator(mode="before")
    @classmethod
    def _with_its_signal(cls, keys: Any) -> Any:
        """An exit code may be written as sacct prints it, "code:signal"."""
        code = keys.get("exit_code") if isinstance(keys, dict) else None
        if isinstance(code, str) and (match := re.fullmatch(_CODE_AND_SIGNAL, code.strip())):
            return {"signal": int(match[2]) or None, **keys, "exit_code": int(match[1])}
        return keys

    @field_validator("start", "end", "as_of", mode="before")
    @classmethod
    def _as_written(cls, given: object, info: ValidationInfo) -> object:
        moment = _read(given.strip()) if isinstance(given, str) else given
        if isinstance(moment, date) and not isinstance(moment, datetime):
            return datetime.combine(moment, DAY_BEGINS if info.field_name == "start" else DAY_ENDS)
        return moment

    @field_validator("start", "end", "as_of")
    @classmethod
    def _plausible(cls, time: datetime | None) -> datetime | None:
        return plausible(time)

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        self.plain().in_order()
        return self

    def plain(self) -> Description:
        return Description(**dict(self))


def validated(name: str, document: Mapping[str, Any]) -> Description:
    try:
        return JobFile.model_validate(document).plain()
    except ValidationError as error:
        if (first := error.errors()[0])["type"] == "extra_forbidden":
            keys = ", ".join(JobFile.model_fields)
            raise InputError(f"{name}: unknown key {first['loc'][0]!r}; the keys are {keys}") from error
        raise InputError(f"{name}: {first_problem(error)}") from error
