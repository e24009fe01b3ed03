"""What the Loki and Prometheus clients share: a POST with a deadline, and the meaning of its failures."""

import math
import ssl
import threading
import weakref
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

import httpx

from gpu_attribution.blueprint.core.backend import HttpBackend
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.engine.text.wording import printable, shorten

# These warnings say nothing about missing data. They are PromQL's remarks on a query, and Loki's on itself.
_HARMLESS_WARNINGS = ("PromQL info", "PromQL warning", "Query was executed using the new experimental query engine")


class QueryRejected(BackendError):
    """The query is wrong or too costly, so a retry will not help."""


class HttpClient:
    """Posts to one server. It is safe to share between threads."""

    server_name = "the server"
    max_connect_seconds = math.inf
    max_answer_bytes = math.inf

    def __init__(self, settings: HttpBackend) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._http: httpx.Client | None = None

    def close(self) -> None:
        if self._http:
            self._http.close()

    def _post(
        self, path: str, seconds_left: Callable[[], float], headers: Mapping[str, str], **body: Any
    ) -> httpx.Response:
        """Returns the whole answer, whatever its status. `seconds_left` raises once the deadline has passed."""
        url, content = self._settings.url + path, bytearray()
        headers, seconds = {**headers, **self._settings.headers()}, seconds_left()
        timeout = httpx.Timeout(seconds, connect=min(seconds, self.max_connect_seconds))
        try:
            with self._connect().stream("POST", url, headers=headers, timeout=timeout, **body) as response:
                for block in response.iter_bytes():
                    content += block
                    seconds_left()  # httpx times each read, not the whole answer
                    if len(content) > self.max_answer_bytes:
                        raise QueryRejected(f"an answer is larger than {self.max_answer_bytes / 2**20:.0f} MiB")
        except httpx.TimeoutException as error:
            raise self._timeout_error() from error
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise self._connection_error(error) from error
        location = response.headers.get("location", "").encode()
        return httpx.Response(response.status_code, headers=[(b"location", location)], content=bytes(content))

    def _connect(self) -> httpx.Client:
        """The client is made on first use, so that an unreadable certificate fails a call and not the start-up."""
        with self._lock:
            if self._http is None:
                # Loading the system's certificates is slow, and plain HTTP needs none.
                plain = httpx.URL(self._settings.url).scheme == "http"
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if plain else self._settings.tls()
                self._http = httpx.Client(verify=context)
                weakref.finalize(self, self._http.close)
            return self._http

    def _timeout_error(self) -> BackendError:
        return BackendError(f"{self._settings.url} timed out", transient=True)

    def _connection_error(self, error: Exception) -> BackendError:
        url = self._settings.url
        cause: BaseException | None = error
        while cause and not isinstance(cause, ssl.SSLError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            fix = "set `ca_file` to its issuer's certificate, and use in `url` a name that it was issued for"
            return BackendError(f"the TLS certificate of {url} is not trusted ({cause.verify_message}): {fix}")
        if cause and not isinstance(cause, ssl.SSLEOFError):
            fix = "check that it speaks https, and whether it asks for `cert_file` and `key_file`"
            return BackendError(f"TLS with {url} failed ({cause}): {fix}")
        fix = f"check `url`, and that {self.server_name} is running"
        return BackendError(f"cannot reach {url} ({error}): {fix}", transient=True)


def is_transient_status(status: int) -> bool:
    return status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500


def fix_for_status(status: int, fixes: Mapping[int, str]) -> str | None:
    return "set `url` to the address that it redirects to" if 300 <= status < 400 else fixes.get(status)


def partial_answer_warnings(status: int, document: Mapping[str, Any]) -> tuple[str, ...]:
    """Why a successful answer may lack data. Most servers list `warnings`, and VictoriaMetrics sets `isPartial`."""
    stated = document.get("warnings")
    texts = map(str, stated) if isinstance(stated, list) else ()
    warnings = [text for text in texts if not text.startswith(_HARMLESS_WARNINGS)]
    if not warnings and (document.get("isPartial") is True or status == HTTPStatus.PARTIAL_CONTENT):
        warnings = ["this is a partial response"]
    return tuple(shorten(printable(text), 300) for text in warnings)
