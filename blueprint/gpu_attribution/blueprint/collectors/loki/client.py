"""Single HTTP calls to Loki, and what their failures mean."""

import json
import re
import ssl
import threading
import time
import weakref
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import httpx

from gpu_attribution.blueprint.collectors.http import signs_of_a_partial_answer
from gpu_attribution.blueprint.core.backend import HttpBackend
from gpu_attribution.blueprint.core.connectors import Attempt, BackendError, Request
from gpu_attribution.engine import Workload
from gpu_attribution.engine.text.wording import printable, shorten

QUERY_PATH = "/loki/api/v1/query_range"
PUSH_PATH = "/loki/api/v1/push"

DEFAULT_LIMIT = 5000
_SERVER_LIMIT = re.compile(r"max entries limit per query exceeded.*?\(\d+ > (\d+)\)")
# Between Loki's own parts, an answer may hold only a few megabytes.
_ANSWER_TOO_LARGE = "message larger than max"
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
    # Nothing else in an answer shows that there is more.
    full: bool
    # Why it may lack entries that Loki holds.
    warnings: tuple[str, ...] = ()


class LokiError(BackendError):
    def __init__(self, status: int, text: str) -> None:
        said = "" if text.lstrip().startswith("<") else shorten(printable(" ".join(text.split())), 300)
        fix = "set `tenant`" if "no org id" in text else _FIXES.get(status)
        fix = "set `url` to the address that it redirects to" if 300 <= status < 400 else fix
        super().__init__(
            f"Loki answered {status}" + (f" ({said})" if said else "") + (f": {fix}" if fix else ""),
            transient=(status in (408, 429) or status >= 500) and _ANSWER_TOO_LARGE not in text,
        )
        self.status, self.text = status, text


def standalone_request(settings: HttpBackend) -> Request:
    """The time and retries for calls that collect for no job."""
    now, deadline = datetime.now(UTC), time.monotonic() + settings.timeout
    nobody = Attempt(workload=Workload())
    return Request(attempt=nobody, start=now, end=now, timezone="UTC", deadline=deadline, retries=settings.retries)


class LokiClient:
    """Safe to share between threads."""

    def __init__(self, settings: HttpBackend) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._http: httpx.Client | None = None
        self._server_limit = DEFAULT_LIMIT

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
        """One page from `start` up to, but not including, `end`. It is made smaller until Loki will serve it."""
        limit = min(limit, self._server_limit)
        while True:
            form = {"query": query, "start": start, "end": end, "limit": limit, "direction": direction}
            try:
                entries, warnings = _read(self.post(request, QUERY_PATH, data=form))
            except LokiError as refusal:
                if (stated := _SERVER_LIMIT.search(refusal.text)) and 0 < int(stated[1]) < limit:
                    limit = self._server_limit = int(stated[1])
                elif _ANSWER_TOO_LARGE in refusal.text and limit > 1:
                    limit = max(1, limit // 4)
                else:
                    raise
            else:
                return LokiPage(entries, len(entries) >= limit, warnings)

    def post(self, request: Request, path: str, **body: Any) -> httpx.Response:
        return request.retry(partial(self._post_once, request, path, body))

    def _post_once(self, request: Request, path: str, body: Mapping[str, Any]) -> httpx.Response:
        url = self._settings.url
        # Without the flag, structured metadata splits a stream, and the order of its simultaneous lines is lost.
        headers = {"X-Loki-Response-Encoding-Flags": "categorize-labels", **self._settings.headers()}
        try:
            with self._client().stream(
                "POST", url + path, headers=headers, timeout=request.seconds_left(), **body
            ) as response:
                blocks = []
                for block in response.iter_bytes():
                    blocks.append(block)
                    request.seconds_left()  # httpx times each read, not the whole answer
        except httpx.TimeoutException as error:
            raise BackendError(f"timed out waiting for {url}: raise `timeout`, or narrow the selectors") from error
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise _unreachable(url, error) from error
        answer = httpx.Response(response.status_code, content=b"".join(blocks))
        if not answer.is_success:
            raise LokiError(answer.status_code, answer.text)
        return answer

    def _client(self) -> httpx.Client:
        """Made on first use, so that an unreadable certificate fails a call and not the start of the service."""
        with self._lock:
            if self._http is None:
                # Loading the system's certificates is slow, and plain HTTP needs none.
                plain = httpx.URL(self._settings.url).scheme == "http"
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if plain else self._settings.tls()
                self._http = httpx.Client(verify=context)
                weakref.finalize(self, self._http.close)
            return self._http


def _unreachable(url: str, error: Exception) -> BackendError:
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        fix = "set `ca_file` to its issuer's certificate, and use in `url` a name that it was issued for"
        return BackendError(f"the TLS certificate of {url} is not trusted ({cause.verify_message}): {fix}")
    if cause and not isinstance(cause, ssl.SSLEOFError):
        fix = "check that it speaks https, and whether it asks for `cert_file` and `key_file`"
        return BackendError(f"TLS with {url} failed ({cause}): {fix}")
    return BackendError(f"cannot reach {url} ({error}): check `url`, and that Loki is running", transient=True)


def _read(answer: httpx.Response) -> tuple[list[LokiEntry], tuple[str, ...]]:
    try:
        document = json.loads(answer.content.decode(errors="replace"))
        streams = document["data"]["result"] or []
        entries = [
            LokiEntry(int(stamp), line, stream["stream"], (more[0].get("structuredMetadata") or {}) if more else {})
            for stream in sorted(streams, key=lambda stream: sorted(stream["stream"].items()))
            for stamp, line, *more in stream["values"]
        ]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BackendError("the answer is not Loki's: check that `url` is not a login page or Grafana") from error
    return sorted(entries, key=attrgetter("time")), signs_of_a_partial_answer(answer.status_code, document)
