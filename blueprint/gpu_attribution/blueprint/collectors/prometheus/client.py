"""Talks to the server.

prometheus-api-client puts even a POST's query in the URL and drops warnings, so it makes only the short look-ups.
"""

import json
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx

from gpu_attribution.blueprint.collectors.http import signs_of_a_partial_answer
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.settings.backends import PrometheusSettings
from gpu_attribution.engine.text.wording import shorten

LARGEST_ANSWER = 256 * 2**20

_CONNECT_SECONDS = 10
_HINTS = {
    401: "check `token`, or `username` and `password`, and `tenant`",
    403: "check what the credentials and `tenant` may read",
    404: "`url` should be what comes before /api/v1",
}


class QueryRejected(BackendError):
    """The server will not run this query, now or later."""


@dataclass(frozen=True)
class QueryResult:
    # Each has a dict under "metric".
    result: list[dict[str, Any]]
    # Why it may lack series that the server holds.
    warnings: tuple[str, ...]


class PrometheusClient:
    def __init__(self, settings: PrometheusSettings) -> None:
        self._settings = settings
        self._http = httpx.Client(verify=settings.tls())

    def close(self) -> None:
        self._http.close()

    def query(self, expression: str, at: float, seconds_left: Callable[[], float]) -> QueryResult:
        """An instant query, as a form."""
        left, url = seconds_left(), self._settings.url
        form = {"query": expression, "time": f"{at:.3f}", "timeout": f"{max(1, round(left * 1000))}ms"}
        timeout = httpx.Timeout(left, connect=min(left, _CONNECT_SECONDS))
        body = bytearray()
        try:
            with self._http.stream(
                "POST", f"{url}/api/v1/query", data=form, headers=self._settings.headers(), timeout=timeout
            ) as response:
                for block in response.iter_bytes():
                    body += block
                    seconds_left()
                    if len(body) > LARGEST_ANSWER:
                        raise QueryRejected(f"an answer is larger than {LARGEST_ANSWER >> 20} MiB")
        except httpx.TimeoutException as error:
            raise BackendError(f"{url} timed out", transient=True) from error
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise BackendError(f"cannot trust {url}: {error}; set `ca_file`") from error
            raise BackendError(f"cannot reach {url}: {error}", transient=True) from error
        return _answer(response, bytes(body))

    def label_values(self, label: str, selector: str, seconds: float) -> list[str]:
        """The values that a label has had in the last so many seconds, on the series of a short selector."""
        import requests
        from prometheus_api_client import PrometheusConnect  # takes 0.2 s
        from prometheus_api_client.exceptions import PrometheusApiClientException
        from urllib3.util import Retry

        settings, system = self._settings, ssl.get_default_verify_paths()
        with requests.Session() as session:
            session.verify = settings.verify and (str(settings.ca_file or system.cafile or system.capath or "") or True)
            if settings.cert_file:
                session.cert = str(settings.cert_file), str(settings.key_file or settings.cert_file)
            session.max_redirects = 0
            session.auth = lambda request: request  # or ~/.netrc would replace the configured credentials
            server = PrometheusConnect(
                settings.url, settings.headers(), retry=Retry(0), session=session, timeout=settings.timeout
            )
            now = time.time()
            try:
                values = server.get_label_values(label, {"match[]": selector, "start": now - seconds, "end": now})
                return sorted(map(str, values or ()))
            except (PrometheusApiClientException, OSError, ValueError, KeyError, TypeError) as error:
                raise BackendError(shorten(f"cannot list the values of {label}: {error}", 300)) from error


def _answer(response: httpx.Response, body: bytes) -> QueryResult:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        document = None
    document = document if isinstance(document, dict) else {}
    status = response.status_code
    if status not in (200, 206) or document.get("status") == "error":
        said = response.headers.get("location") or document.get("error") or body[:1000].decode(errors="replace")
        message = f"HTTP {status}: {shorten(' '.join(str(said).split()), 300) or response.reason_phrase}"
        if status in (400, 413, 422):
            raise QueryRejected(message)
        hint = "set `url` to where it redirects" if response.is_redirect else _HINTS.get(status)
        raise BackendError(f"{message}; {hint}" if hint else message, transient=status in (408, 429) or status >= 500)
    data = document.get("data")
    result = data.get("result") if isinstance(data, dict) else None
    if not isinstance(result, list) or not all(map(_has_labels, result)):
        raise BackendError("the answer is not that of a Prometheus query; check `url`")
    return QueryResult(result, signs_of_a_partial_answer(status, document))


def _has_labels(entry: object) -> bool:
    labels = entry.get("metric") if isinstance(entry, dict) else None
    return isinstance(labels, dict) and all(isinstance(value, str) for value in labels.values())
