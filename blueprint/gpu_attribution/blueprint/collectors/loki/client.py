"""Makes single calls to Loki's HTTP API, and explains their failures."""

import json
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import httpx

from gpu_attribution.blueprint.collectors.http import (
    HttpClient,
    fix_for_status,
    is_transient_status,
    partial_answer_warnings,
)
from gpu_attribution.blueprint.core.backend import HttpBackend
from gpu_attribution.blueprint.core.connectors import Attempt, BackendError, Request
from gpu_attribution.engine import Workload
from gpu_attribution.engine.text.wording import printable, shorten

QUERY_PATH = "/loki/api/v1/query_range"
PUSH_PATH = "/loki/api/v1/push"

DEFAULT_LIMIT = 5000
_SERVER_LIMIT_MESSAGE = re.compile(r"max entries limit per query exceeded.*?\(\d+ > (\d+)\)")
# Loki's components pass an answer to each other in one message, which may hold only a few megabytes.
_TOO_LARGE_MESSAGE = "message larger than max"
_FIXES = {
    401: "check `token`, `token_file`, or `username` and `password`",
    403: "check that these credentials are allowed this for this `tenant`",
    404: "`url` should be Loki's base address, without /loki/api/v1",
    413: "raise the limit on request bodies of the proxy in front of Loki",
    429: "Loki is limiting this tenant; raise its limits, or `retries`",
}


class LokiEntry(NamedTuple):
    # Nanoseconds since the epoch.
    time: int
    line: str
    labels: Mapping[str, str]
    metadata: Mapping[str, str]

    def get(self, label: str | None) -> str | None:
        return self.labels.get(label) or self.metadata.get(label) if label else None


class LokiPage(NamedTuple):
    # Oldest first.
    entries: list[LokiEntry]
    # Whether the page reached its limit. That is the only sign that there are more entries.
    full: bool
    # Why the page may lack entries that Loki holds.
    warnings: tuple[str, ...] = ()


class LokiError(BackendError):
    """Loki answered with an error status."""

    def __init__(self, status: int, text: str) -> None:
        message = f"Loki answered {status}"
        if text.strip() and not text.lstrip().startswith("<"):  # a proxy's HTML page is not worth quoting
            message += f" ({shorten(printable(' '.join(text.split())), 300)})"
        fix = "set `tenant`" if "no org id" in text else fix_for_status(status, _FIXES)
        if fix:
            message += f": {fix}"
        super().__init__(message, transient=is_transient_status(status) and _TOO_LARGE_MESSAGE not in text)
        self.status, self.text = status, text


def standalone_request(settings: HttpBackend) -> Request:
    """A Request that carries only a deadline and retries, for calls that are not about any one job."""
    now, deadline = datetime.now(UTC), time.monotonic() + settings.timeout
    nobody = Attempt(workload=Workload())
    return Request(attempt=nobody, start=now, end=now, timezone="UTC", deadline=deadline, retries=settings.retries)


class LokiClient(HttpClient):
    server_name = "Loki"
    # The server's limit on entries per query, which is lowered when an error states it.
    _server_limit = DEFAULT_LIMIT

    def query(
        self,
        request: Request,
        query: str,
        start: int,
        end: int,
        *,
        direction: Literal["forward", "backward"] = "forward",
        limit: int = DEFAULT_LIMIT,
    ) -> LokiPage:
        """One page from `start` up to, but not including, `end`. The limit is lowered until Loki accepts it."""
        limit = min(limit, self._server_limit)
        while True:
            form = {"query": query, "start": start, "end": end, "limit": limit, "direction": direction}
            try:
                entries, warnings = _parse_answer(self.post(request, QUERY_PATH, data=form))
            except LokiError as error:
                if (stated := _SERVER_LIMIT_MESSAGE.search(error.text)) and 0 < int(stated[1]) < limit:
                    limit = self._server_limit = int(stated[1])
                elif _TOO_LARGE_MESSAGE in error.text and limit > 1:
                    limit = max(1, limit // 4)
                else:
                    raise
            else:
                return LokiPage(entries, len(entries) >= limit, warnings)

    def post(self, request: Request, path: str, **body: Any) -> httpx.Response:
        return request.retry(partial(self._post_once, request, path, body))

    def _post_once(self, request: Request, path: str, body: Mapping[str, Any]) -> httpx.Response:
        # Without this flag, structured metadata splits a stream, and the order of its simultaneous lines is lost.
        headers = {"X-Loki-Response-Encoding-Flags": "categorize-labels"}
        answer = self._post(path, request.seconds_left, headers, **body)
        if not answer.is_success:
            raise LokiError(answer.status_code, answer.text)
        return answer

    def _timeout_error(self) -> BackendError:
        return BackendError(f"timed out waiting for {self._settings.url}: raise `timeout`, or narrow the selectors")


def _parse_answer(answer: httpx.Response) -> tuple[list[LokiEntry], tuple[str, ...]]:
    try:
        document = json.loads(answer.content.decode(errors="replace"))
        streams = document["data"]["result"] or []
        entries = []
        for stream in sorted(streams, key=lambda stream: sorted(stream["stream"].items())):
            for stamp, line, *extra in stream["values"]:
                metadata = extra[0].get("structuredMetadata") if extra else None
                entries.append(LokiEntry(int(stamp), line, stream["stream"], metadata or {}))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BackendError("the answer is not Loki's: check that `url` is not a login page or Grafana") from error
    return sorted(entries, key=attrgetter("time")), partial_answer_warnings(answer.status_code, document)
