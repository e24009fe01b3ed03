"""The list of jobs: its filters as the URL has them, and its export."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from gpu_attribution.blueprint.core.records import CURSOR_PATTERN, Filters
from gpu_attribution.blueprint.diagnosis.lookup import Name
from gpu_attribution.blueprint.store.search import AttemptPage
from gpu_attribution.dashboard.rendering import STATES, as_time, sentence
from gpu_attribution.dashboard.site import Site
from gpu_attribution.engine.model.definitions import Cause

NOT_SUCCEEDED = "not-succeeded"

_BLANK_IS_NONE = BeforeValidator(lambda value: (value.strip() or None) if isinstance(value, str) else value)
OptionalName = Annotated[Name | None, _BLANK_IS_NONE]
_COLUMNS = {
    "time_utc": "time",
    "job_id": "job_id",
    "attempt": "number",
    "cluster": "cluster",
    "name": "name",
    "user": "user_name",
    "account": "account",
    "partition": "partition_name",
    "state": "state",
    "cause": "cause",
    "owner": "sub_domain",
    "confidence": "confidence",
    "responsible_nodes": "responsible_nodes",
    "nodes": "node_count",
    "gpus": "gpu_count",
    "gpu_hours": "gpu_seconds",
    "provisional": "provisional",
    "summary": "summary",
    "diagnosis_id": "diagnosis_id",
    "correction": "correction",
    "engine_cause": "engine_cause",
    "engine_nodes": "engine_nodes",
}
_ROWS_AT_A_TIME = 1000
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


class Query(BaseModel):
    job: OptionalName = None
    cluster: OptionalName = None
    user: OptionalName = None
    node: OptionalName = None
    responsible: bool = False
    cause: OptionalName = None
    owner: OptionalName = None
    state: OptionalName = None
    since: Annotated[datetime | None, _BLANK_IS_NONE] = None
    until: Annotated[datetime | None, _BLANK_IS_NONE] = None
    cursor: Annotated[str | None, Field(pattern=CURSOR_PATTERN)] = None

    def filters(self) -> Filters:
        return Filters(
            job_or_array=self.job,
            sub_domain=self.owner,
            state=None if self.state == NOT_SUCCEEDED else self.state,
            without_successes=self.state == NOT_SUCCEEDED,
            **self.model_dump(include={"cluster", "user", "node", "responsible", "cause", "since", "until"}),
        )

    def in_url(self) -> dict[str, Any]:
        """Without the place in the list."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude={"cursor"})


def choices(clusters: Sequence[str], causes: Mapping[str, Cause]) -> dict[str, dict[str, str]]:
    titles = {cause.id: sentence(cause.title) for cause in causes.values()}
    return {
        "clusters": {name: name for name in clusters if name},
        "states": {NOT_SUCCEEDED: "Did not succeed"} | {name: word.capitalize() for name, word in STATES.items()},
        "causes": dict(sorted(titles.items(), key=lambda pair: pair[1].lower())),
    }


def as_csv(site: Site, filters: Filters) -> Iterator[str]:
    """Every matching job, not only a page. The mark at its start makes spreadsheets read it as UTF-8."""
    yield "\ufeff" + ",".join(_COLUMNS) + "\r\n"
    cursor: str | None = ""
    while cursor is not None:
        page, text = site.search.page(filters, _ROWS_AT_A_TIME, cursor), io.StringIO()
        # Quoted, for spreadsheets that split at semicolons too.
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        summaries = _summaries(site, page)
        for row in page.rows:
            values = row._asdict()
            if summaries is not None:
                values["summary"] = summaries.get(row.diagnosis_id, "")
            values |= {
                "time": f"{as_time(row.time):%Y-%m-%dT%H:%M:%SZ}",
                "gpu_seconds": round(row.gpu_seconds / 3600, 2),
            }
            writer.writerow([_as_text(values[column]) for column in _COLUMNS.values()])
        yield text.getvalue()
        cursor = page.next


def _summaries(site: Site, page: AttemptPage) -> dict[int, str] | None:
    """A user's, as the stored ones may name another's process."""
    if site.caller.is_operator:
        return None
    return {each.id: site.view.shown(each, site.caller).diagnosis.summary for each in site.search.records_of(page)}


def _as_text(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_STARTS_A_FORMULA) else value
