"""Publishes each diagnosis to Loki as one line of JSON. See docs/how-to/loki.md."""

import json
import logging
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

import httpx
from logging_loki.emitter import LokiEmitterV1

from gpu_attribution.blueprint.collectors.loki.client import FIRST_SLICE, LokiClient, LokiError, PagedReader, TimeSpan
from gpu_attribution.blueprint.collectors.loki.times import SECOND, nanoseconds
from gpu_attribution.blueprint.core.backend import Check, standalone_request
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.logql import quote
from gpu_attribution.blueprint.core.settings.loki import LokiOutputSettings

_PUSH_PATH = "/loki/api/v1/push"
_TOO_LATE = re.compile("timestamp too old|too far behind|out of order")
_LATE_STAMP_STEP = 600 * SECOND
# Limits on the items in a list and the characters in a text, which are tried in turn until the line fits.
_TRUNCATION_STEPS = ((1000, 2000), (200, 2000), (50, 1000), (20, 500), (8, 300), (3, 300), (1, 200), (0, 100))


class _Emitter(LokiEmitterV1):  # type: ignore[misc]
    """The emitter of version "1", since Loki accepts the library's default format and then drops the line.

    It is called directly, because the library's logging handler swallows failures.
    """

    def __init__(self, settings: LokiOutputSettings, client: LokiClient) -> None:
        super().__init__(_PUSH_PATH)
        self._settings, self._client = settings, client
        # The library posts through `_session`. Its own supports no tenant, token, timeout or private CA.
        self._session = self

    def post(self, url: str, json: Mapping[str, Any]) -> httpx.Response:
        answer = self._client.post(standalone_request(self._settings), url, json=json)
        if answer.status_code != httpx.codes.NO_CONTENT:
            raise BackendError("the answer to a push is not Loki's: check that `url` is not a login page or Grafana")
        return answer

    def build_tags(self, record: logging.LogRecord) -> dict[str, str]:
        return dict(vars(record)["tags"])

    def build_payload(self, record: logging.LogRecord, line: str) -> dict[str, Any]:
        payload: dict[str, Any] = super().build_payload(record, line)
        payload["streams"][0]["values"] = [[str(vars(record)["stamp"]), line]]  # the library stamps the time of sending
        return payload


class LokiOutput:
    def __init__(self, settings: LokiOutputSettings) -> None:
        self._settings = settings
        self._client = LokiClient(settings)
        self._emit = _Emitter(settings, self._client)

    def publish(self, records: Sequence[Mapping[str, Any]]) -> None:
        """Loki keeps only one of the entries with equal labels, time and line, so a record may be sent twice."""
        for record in sorted(records, key=_created_at):
            labels, line = self._labels(record), _format_line(record, self._settings.max_line_bytes)
            try:
                self._push(labels, _created_at(record), line)
            except LokiError as error:
                if not _TOO_LATE.search(error.text):
                    raise
                if not self._is_in_loki(record, labels):
                    # The stamp is rounded, so that repeats still collapse if the credentials may not query.
                    self._push(labels, time.time_ns() // _LATE_STAMP_STEP * _LATE_STAMP_STEP, line)

    def check(self) -> Iterator[Check]:
        try:
            self._emit.post(_PUSH_PATH, json={"streams": []})
        except BackendError as error:
            # Newer versions of Loki refuse an empty push, but only after it has passed authentication.
            if not (isinstance(error, LokiError) and "at least one valid stream" in error.text):
                yield Check("loki output", "failed", str(error))
                return
        yield Check("loki output", "ok", f"{self._settings.url} takes pushes")

    def _labels(self, record: Mapping[str, Any]) -> dict[str, str]:
        cluster = (record.get("workload") or {}).get("cluster")
        own = {"cluster": cluster, "sub_domain": record.get("sub_domain"), "cause": record.get("cause")}
        return {"job": "attribution", **self._settings.labels, **{name: value for name, value in own.items() if value}}

    def _push(self, labels: Mapping[str, str], stamp: int, line: str) -> None:
        self._emit(logging.makeLogRecord({"tags": labels, "stamp": stamp}), line)

    def _is_in_loki(self, record: Mapping[str, Any], labels: Mapping[str, str]) -> bool:
        selector = ", ".join(f"{name}={quote(value)}" for name, value in labels.items())
        opening = _dumps({"id": record["id"]}).removesuffix("}") + ","
        since_created = TimeSpan(_created_at(record), time.time_ns())
        reader = PagedReader(self._client, standalone_request(self._settings), since_created, FIRST_SLICE)
        entries = reader.newest_first([f"{{{selector}}} |= {quote(opening)}"])
        return any(entry.line.startswith(opening) for entry in entries)


def _created_at(record: Mapping[str, Any]) -> int:
    return nanoseconds(datetime.fromisoformat(record["created_at"]))


def _format_line(record: Mapping[str, Any], max_bytes: int) -> str:
    """The record as JSON. If it must be shortened, `truncated` names the fields that were."""
    whole = json.loads(json.dumps(record, sort_keys=True))
    line = _dumps({"id": record["id"], **whole})
    for items, characters in _TRUNCATION_STEPS:
        if len(line) <= max_bytes:
            break
        kept = {name: _truncate(value, items, characters) for name, value in whole.items() if name != "id"}
        truncated = [name for name in kept if kept[name] != whole[name]]
        line = _dumps({"id": record["id"], **kept, "truncated": truncated})
    return line


def _truncate(value: object, items: int, characters: int) -> object:
    if isinstance(value, dict):
        return {name: _truncate(each, items, characters) for name, each in value.items()}
    if isinstance(value, list):
        # A pair of integers is a range of ranks, and must stay whole.
        is_range = len(value) == 2 and all(isinstance(each, int) for each in value)
        return value if is_range else [_truncate(each, items, characters) for each in value[:items]]
    return value[:characters] if isinstance(value, str) else value


def _dumps(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
