"""job.toml: what a person or a script knows about a job. Every key is optional."""

import tomllib
from datetime import UTC, datetime, timezone, tzinfo
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from gpu_attribution.blueprint.errors import first_problem
from gpu_attribution.engine import hostlist
from gpu_attribution.engine.clock import parse_zone
from gpu_attribution.engine.errors import InputError


def _known_zone(name: str) -> str:
    try:
        parse_zone(name or "UTC")
    except InputError as error:
        raise ValueError(str(error)) from error
    return name


ZoneName = Annotated[str, AfterValidator(_known_zone)]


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
    exit_code: int | None = None
    start: datetime | None = None
    end: datetime | None = None
    nodes: tuple[str, ...] = ()
    gpus_per_node: Annotated[int, Field(ge=0, le=1024)] | None = None
    gpu_count: Annotated[int, Field(ge=0)] | None = None
    timezone: ZoneName | None = None

    @field_validator("nodes", mode="before", json_schema_input_type=list[str] | str)
    @classmethod
    def _expand(cls, nodes: object) -> tuple[str, ...]:
        names = [nodes] if isinstance(nodes, str) else nodes
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise ValueError('should be a list of names, or a hostlist such as "node-[01-04]"')
        try:
            return hostlist.expand(",".join(names)) if any(names) else ()
        except InputError as error:
            raise ValueError(str(error)) from error

    @field_validator("start", "end")
    @classmethod
    def _plausible(cls, time: datetime | None) -> datetime | None:
        if time and not 1980 < time.year < 2200:
            raise ValueError(f"the year {time.year} is out of range")
        return time

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        start, end = self.window(self.zone())
        if start and end and end < start:
            raise ValueError(f"end ({end:%Y-%m-%d %H:%M:%S} UTC) is before start ({start:%Y-%m-%d %H:%M:%S} UTC)")
        return self

    def zone(self) -> tzinfo:
        if self.timezone:
            return parse_zone(self.timezone)
        offset = self.start.utcoffset() if self.start else None
        return timezone(offset) if offset else UTC

    def window(self, zone: tzinfo) -> tuple[datetime | None, datetime | None]:
        start, end = (
            time.replace(tzinfo=time.tzinfo or zone).astimezone(UTC) if time else None
            for time in (self.start, self.end)
        )
        return start, end

    def without_outcome(self) -> Self:
        """What still holds for another attempt of the same job."""
        return self.model_copy(update={"state": None, "exit_code": None, "start": None, "end": None, "nodes": ()})


def parse_job_file(name: str, text: str) -> JobFile:
    try:
        return JobFile.model_validate(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{name}: not valid TOML: {error}") from error
    except ValidationError as error:
        if (first := error.errors()[0])["type"] == "extra_forbidden":
            keys = ", ".join(JobFile.model_fields)
            raise InputError(f"{name}: unknown key {first['loc'][0]!r}; the keys are {keys}") from error
        raise InputError(f"{name}: {first_problem(error)}") from error
