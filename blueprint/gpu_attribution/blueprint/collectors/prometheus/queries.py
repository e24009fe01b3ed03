"""Loads the metric queries: the shipped ones, and then those that a site adds, replaces or disables."""

import tomllib
from pathlib import Path
from string import Template
from typing import Annotated

from pydantic import AfterValidator, Field, ValidationError

from gpu_attribution.blueprint.core.backend import Section
from gpu_attribution.blueprint.core.settings.backends import LabelName
from gpu_attribution.engine import InputError

_SHIPPED_FILE = Path(__file__).with_name("queries.toml")

MetricName = Annotated[str, Field(pattern=r"^[A-Za-z_:][A-Za-z0-9_:]*$")]

# The result's value is the size of the change, so that the largest changes are kept when there are too many.
_NOT_CONSTANT = "max by ($by) (max_over_time($window)) - min by ($by) (min_over_time($window)) > 0"


def _validate_template(text: str) -> str:
    template = Template(text)
    used = set(template.get_identifiers())
    if not template.is_valid() or "window" not in used or used - {"window", "before", "by"}:
        raise ValueError("should use $window, and besides it only $before and $by; write a plain $ as $$")
    return text


class MetricQuery(Section):
    id: str
    metrics: Annotated[tuple[MetricName, ...], Field(min_length=1)]
    by: tuple[LabelName, ...] = ()
    moved: Annotated[str, AfterValidator(_validate_template)] = _NOT_CONSTANT
    heartbeats: tuple[MetricName, ...] = ()
    # How many seconds past the job's window to read. The default lets the exporter's next reading be scraped.
    after: Annotated[int, Field(ge=0, le=86400)] = 60
    # What `attribution check` advises if the metrics are absent.
    enable: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.metrics, *self.heartbeats)


class _QueryFile(Section):
    disable: tuple[str, ...] = ()
    query: tuple[MetricQuery, ...] = ()


def load_queries(site_file: Path | None = None) -> tuple[MetricQuery, ...]:
    queries: dict[str, MetricQuery] = {}
    for path in filter(None, (_SHIPPED_FILE, site_file)):
        file = _read(path)
        if len({query.id for query in file.query}) < len(file.query):
            raise InputError(f"{path}: two queries have the same id")
        queries |= {query.id: query for query in file.query}
        for name in file.disable:
            if queries.pop(name, None) is None:
                raise InputError(f"{path}: cannot disable {name!r}; the queries are {', '.join(queries)}")
    if not queries:
        raise InputError(f"{site_file}: it disables every query; remove the [prometheus] table instead")
    return tuple(queries.values())


def _read(path: Path) -> _QueryFile:
    try:
        return _QueryFile.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise InputError(f"{path}: cannot read the queries: {error.strerror}") from error
    except ValidationError as error:
        first = error.errors()[0]
        place = " ".join(str(part + 1 if isinstance(part, int) else part) for part in first["loc"])
        raise InputError(f"{path}: {place}: {first['msg'].removeprefix('Value error, ')}") from error
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from error
