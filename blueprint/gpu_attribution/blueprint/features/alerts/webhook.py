"""Posts one alert to one receiver. The URL is a secret, so no error and no log line contains any part of it."""

import contextlib
import json
import logging
import os
import re
import socket
import ssl
import threading
import time
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import httpx

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.settings.alerts import WebhookSettings, validate_url
from gpu_attribution.blueprint.features.alerts.content import Content, format_for_slack

# The statuses that say that the alert itself is unacceptable.
_REJECTIONS = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
_MAX_RETRY_AFTER_SECONDS = 3600
# Only a body like Slack's `invalid_payload` is shown, because any other may quote the URL.
_ERROR_CODE = re.compile(rb"[a-z]+(?:_[a-z]+){1,5}")

_posting = threading.local()
# httpx logs each request's URL, so its log is silenced in the thread that is posting.
logging.getLogger("httpx").addFilter(lambda _: not getattr(_posting, "now", False))


class NotDelivered(BackendError):
    def __init__(self, message: str, *, rejected: bool = False, down: bool = False, retry_after: float = 0) -> None:
        super().__init__(message)
        # `rejected`: the receiver will never take this alert. `down`: it takes none just now. Neither: not known.
        self.rejected, self.down = rejected, down
        self.retry_after = retry_after


class Webhook:
    def __init__(self, settings: WebhookSettings) -> None:
        self._settings = settings

    def url(self) -> str:
        """The file is read for each alert, since it may be renewed."""
        file = self._settings.url_file
        if file is None:
            return self._settings.url.get_secret_value() if self._settings.url else ""
        try:
            return validate_url(file.read_text(encoding="utf-8-sig", errors="replace").strip())
        except OSError as error:
            raise NotDelivered(f"cannot read url_file: {error.strerror}", down=True) from None
        except ValueError as error:
            raise NotDelivered(f"what url_file holds {error}", down=True) from None

    def tls(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self._settings.ca_file)
        except OSError as error:
            raise NotDelivered(f"cannot load {self._settings.ca_file}: {error}", down=True) from None

    def post(self, alert: Content) -> None:
        url, token = self.url(), self._settings.token
        body = json.dumps(format_for_slack(alert) if self._settings.format == "slack" else alert)
        headers = {"Content-Type": "application/json", "Idempotency-Key": alert["id"], "User-Agent": "gpu-attribution"}
        if token:
            headers["Authorization"] = f"Bearer {token.get_secret_value()}"
        _posting.now = True
        try:
            with (
                httpx.Client(verify=self.tls(), timeout=self._settings.timeout) as client,
                client.stream("POST", url, content=body, headers=headers) as answer,
            ):
                if not answer.is_success:
                    raise _error_for(answer, url)
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            down = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)
            raise NotDelivered(self._describe(error), down=down) from None
        finally:
            _posting.now = False

    def _describe(self, error: BaseException) -> str:
        """A library's own message may contain the address, so it is never used."""
        if isinstance(error, httpx.TimeoutException):
            return f"no answer in {self._settings.timeout:g} s"
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            return "its certificate is not trusted, or is another host's; see `ca_file`"
        if isinstance(cause, ssl.SSLError):
            return f"TLS failed: {cause.reason}"
        if isinstance(cause, socket.gaierror):
            return "its host's name does not resolve"
        if isinstance(cause, OSError) and cause.errno:
            return os.strerror(cause.errno)
        return f"the request failed ({type(error).__name__})"


def _error_for(answer: httpx.Response, url: str) -> NotDelivered:
    status, body = answer.status_code, b""
    with contextlib.suppress(httpx.HTTPError):
        body = next(answer.iter_raw(), b"").strip()
    code = f" ({body.decode()})" if _ERROR_CODE.fullmatch(body) and body.decode() not in url else ""
    hint = "; redirects are not followed" if answer.is_redirect else ""
    wait = _parse_retry_after(answer.headers.get("Retry-After", ""))
    return NotDelivered(
        f"HTTP {status} {httpx.codes.get_reason_phrase(status)}".rstrip() + code + hint,
        rejected=status in _REJECTIONS,
        down=bool(wait) or status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE),
        retry_after=wait,
    )


def _parse_retry_after(header: str) -> float:
    """The seconds to wait. The header holds a number or a date."""
    try:
        wait = int(header) if header.isdecimal() else parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
    return min(max(wait, 0), _MAX_RETRY_AFTER_SECONDS)
