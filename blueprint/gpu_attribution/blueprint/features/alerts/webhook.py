"""Posts one alert to one receiver. Its URL is a secret, so no error and no log line holds any part of it."""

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
from gpu_attribution.blueprint.features.alerts.content import Content
from gpu_attribution.blueprint.features.alerts.slack import format_for_slack

_ITS_OWN_FAULT = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
_LONGEST_RETRY_AFTER = 3600
# Such as Slack's invalid_payload. Any other answer may quote the URL.
_ERROR_CODE = re.compile(rb"[a-z]+(?:_[a-z]+){1,5}")

_posting = threading.local()
# httpx logs each request's URL.
logging.getLogger("httpx").addFilter(lambda _: not getattr(_posting, "now", False))


class NotDelivered(BackendError):
    def __init__(self, message: str, *, rejected: bool = False, down: bool = False, retry_after: float = 0) -> None:
        super().__init__(message)
        # The receiver will never take this alert; or it takes none just now. With neither, it may be either.
        self.rejected, self.down = rejected, down
        self.retry_after = retry_after


class Webhook:
    def __init__(self, settings: WebhookSettings) -> None:
        self._settings = settings

    def url(self) -> str:
        """Read for each alert: its file may be renewed."""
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
        headers |= {"Authorization": f"Bearer {token.get_secret_value()}"} if token else {}
        _posting.now = True
        try:
            with (
                httpx.Client(verify=self.tls(), timeout=self._settings.timeout) as client,
                client.stream("POST", url, content=body, headers=headers) as answer,
            ):
                if not answer.is_success:
                    raise _refusal(answer, url)
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            down = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)
            raise NotDelivered(self._why(error), down=down) from None
        finally:
            _posting.now = False

    def _why(self, error: BaseException) -> str:
        """In words of our own or the system's, as a library's may name the address."""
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


def _refusal(answer: httpx.Response, url: str) -> NotDelivered:
    status, body = answer.status_code, b""
    with contextlib.suppress(httpx.HTTPError):
        body = next(answer.iter_raw(), b"").strip()
    code = f" ({body.decode()})" if _ERROR_CODE.fullmatch(body) and body.decode() not in url else ""
    hint = "; redirects are not followed" if answer.is_redirect else ""
    wait = _seconds(answer.headers.get("Retry-After", ""))
    return NotDelivered(
        f"HTTP {status} {httpx.codes.get_reason_phrase(status)}".rstrip() + code + hint,
        rejected=status in _ITS_OWN_FAULT,
        down=bool(wait) or status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE),
        retry_after=wait,
    )


def _seconds(retry_after: str) -> float:
    """It is a number or a date."""
    try:
        wait = (
            int(retry_after)
            if retry_after.isdecimal()
            else parsedate_to_datetime(retry_after).timestamp() - time.time()
        )
    except (ValueError, OverflowError):
        return 0
    return min(max(wait, 0), _LONGEST_RETRY_AFTER)
