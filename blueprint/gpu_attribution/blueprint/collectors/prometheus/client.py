"""Makes single calls to a server that speaks PromQL.

prometheus-api-client puts even a POST's query in the URL and drops warnings, so it makes only the short look-ups.
"""

import json
import ssl
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import httpx

from gpu_attribution.blueprint.collectors import http
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.engine.text.wording import shorten

_FIXES = {
    401: "check `token`, or `username` and `password`, and `tenant`",
    403: "check what the credentials and `tenant` may read",
    404: "`url` should be what comes before /api/v1",
}


class QueryResult(NamedTuple):
    # Each entry has its labels in a dict under "metric".
    result: list[dict[str, Any]]
    # Why the result may lack series that the server holds.
    warnings: tuple[str, ...]


class PrometheusClient(http.HttpClient):
    max_connect_seconds = 10
    max_answer_bytes = 256 * 2**20

    def query(self, expression: str, at: float, seconds_left: Callable[[], float]) -> QueryResult:
        """Runs an instant query. It is posted as a form, since it may be too long for a URL."""
        form = {"query": expression, "time": f"{at:.3f}", "timeout": f"{max(1, round(seconds_left() * 1000))}ms"}
        return _parse_answer(self._post("/api/v1/query", seconds_left, {}, data=form))

    def label_values(self, label: str, selector: str, seconds: float) -> list[str]:
        """The values that a label has had in the last `seconds`, on the series that a short selector matches."""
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
            session.auth = lambda request: request  # keeps ~/.netrc from replacing the configured credentials
            server = PrometheusConnect(
                settings.url, settings.headers(), retry=Retry(0), session=session, timeout=settings.timeout
            )
            now = time.time()
            try:
                values = server.get_label_values(label, {"match[]": selector, "start": now - seconds, "end": now})
                return sorted(map(str, values or ()))
            except (PrometheusApiClientException, OSError, ValueError, KeyError, TypeError) as error:
                raise BackendError(shorten(f"cannot list the values of {label}: {error}", 300)) from error


def _parse_answer(response: httpx.Response) -> QueryResult:
    body = response.content
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        document = None
    document = document if isinstance(document, dict) else {}
    status = response.status_code
    if status not in (200, 206) or document.get("status") == "error":
        detail = response.headers.get("location") or document.get("error") or body[:1000].decode(errors="replace")
        message = f"HTTP {status}: {shorten(' '.join(str(detail).split()), 300) or response.reason_phrase}"
        if status in (400, 413, 422):
            raise http.QueryRejected(message)
        fix = http.fix_for_status(status, _FIXES)
        raise BackendError(f"{message}; {fix}" if fix else message, transient=http.is_transient_status(status))
    data = document.get("data")
    result = data.get("result") if isinstance(data, dict) else None
    if not isinstance(result, list) or not all(map(_has_labels, result)):
        raise BackendError("the answer is not that of a Prometheus query; check `url`")
    return QueryResult(result, http.partial_answer_warnings(status, document))


def _has_labels(entry: object) -> bool:
    labels = entry.get("metric") if isinstance(entry, dict) else None
    return isinstance(labels, dict) and all(isinstance(value, str) for value in labels.values())
