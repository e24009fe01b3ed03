"""Sends one webhook its alerts in order, with exponential backoff after failures.

A webhook's URL is a secret, so no error and no log line contains any part of it.
"""

import contextlib
import json
import logging
import math
import os
import re
import socket
import ssl
import threading
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import httpx

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.settings.alerts import WebhookSettings, validate_url
from gpu_attribution.blueprint.features.advice.current import current_advice
from gpu_attribution.blueprint.features.advice.node_state import COMMAND_WAIT_SECONDS
from gpu_attribution.blueprint.features.alerts.content import MAX_LISTED, Content, format_for_slack, with_links
from gpu_attribution.blueprint.features.alerts.incidents import STALL, rebuild_after_correction
from gpu_attribution.blueprint.store.alerts import PENDING, REJECTED, SENT, Alert, Deliveries
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.text.wording import duration, plural

# The statuses that say that the alert itself is unacceptable.
_REJECTIONS = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
_MAX_RETRY_AFTER_SECONDS = 3600
# Only a body like Slack's `invalid_payload` is shown, because any other may quote the URL.
_ERROR_CODE = re.compile(rb"[a-z]+(?:_[a-z]+){1,5}")

_posting = threading.local()
# httpx logs each request's URL, so its log is silenced in the thread that is posting.
logging.getLogger("httpx").addFilter(lambda _: not getattr(_posting, "now", False))

_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 5, 300
# After this many failed tries, the alert itself may be the problem, so a later one is tried.
_MAX_TRIES_IN_ORDER = 3
log = logging.getLogger(__name__)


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


class AlertSender:
    """Delivers one webhook's pending alerts. The caller holds the webhook's lock."""

    def __init__(self, config: Config, database: Database, name: str, causes: Mapping[str, Cause]) -> None:
        self._config, self._database, self._name, self._causes = config, database, name, causes
        self._deliveries, self._diagnoses = Deliveries(database), Diagnoses(database)
        self._webhook = Webhook(config.alerts.webhooks[name])

    def run(self) -> None:
        oldest = int(time.time() - self._config.alerts.give_up_after.total_seconds())
        if expired := self._deliveries.expire(self._name, oldest):
            log.error("webhook %s: gave up on %s (alerts.give_up_after)", self._name, plural(expired, "alert"))
        failures, _ = self._deliveries.backoff(self._name)
        while alert := self._deliveries.oldest_pending(self._name):
            failure = self._try(alert)
            if failure and not failure.down and alert.tries + 1 >= _MAX_TRIES_IN_ORDER:
                failure = self._try_another(alert, failure)
            if failure:
                backoff = min(_MIN_BACKOFF_SECONDS * 2 ** min(failures, 16), _MAX_BACKOFF_SECONDS)
                wait = max(failure.retry_after, backoff)
                self._deliveries.set_backoff(self._name, failures + 1, math.ceil(time.time() + wait))
                log.warning("webhook %s failed, and is tried again in %s: %s", self._name, duration(wait), failure)
                return
            if failures:
                failures = 0
                self._deliveries.set_backoff(self._name, 0, 0)

    def _try_another(self, stuck: Alert, failure: NotDelivered) -> NotDelivered | None:
        """If the receiver takes another alert but still not this one, this one is set aside."""
        other = self._deliveries.least_tried(stuck)
        if other is None:
            return failure
        if self._corrected_content(other) is None:
            self._deliveries.mark_overruled(other)
            return failure
        return self._try(other, skip_if_rejected=False) or self._try(stuck, is_last_try=True)

    def _try(self, alert: Alert, *, is_last_try: bool = False, skip_if_rejected: bool = True) -> NotDelivered | None:
        """Returns the failure, unless the alert is skipped as rejected for good."""
        if (content := self._corrected_content(alert)) is None:
            self._deliveries.mark_overruled(alert)
            log.info("webhook %s is not sent alert %s, as an operator has overruled it", self._name, alert.uid)
            return None
        try:
            self._webhook.post(self._with_current_advice(alert, content))
        except NotDelivered as failure:
            rejected = failure.rejected or (is_last_try and not failure.down)
            self._deliveries.record_try(alert, REJECTED if rejected else PENDING, str(failure))
            if rejected:
                log.error("webhook %s rejected alert %s, which is set aside: %s", self._name, alert.uid, failure)
            return None if rejected and skip_if_rejected else failure
        self._deliveries.record_try(alert, SENT, None)
        log.info("alerted %s: %s", self._name, content["title"])
        return None

    def _corrected_content(self, alert: Alert) -> Content | None:
        """The alert after any corrections made while it waited. None if it is overruled."""
        first = self._diagnoses.get(int(alert.content["diagnosis"]["id"]))
        if not (first and first.overruled) or alert.content["kind"] == STALL:
            return alert.content
        jobs = filter(None, (self._diagnoses.get(each) for _, each in self._deliveries.jobs(alert)))
        return rebuild_after_correction(alert.content, jobs, self._causes)

    def _with_current_advice(self, alert: Alert, content: Content) -> Content:
        """The node may have been drained or repaired by now, or be one of too many."""
        nodes, advice = content["nodes"], []
        if nodes and (record := self._diagnoses.get(int(content["diagnosis"]["id"]))):
            advice = current_advice(self._database, self._config, record.diagnosis, COMMAND_WAIT_SECONDS)
            advice = [each for each in advice if each.node in nodes]
        content = with_links(content, self._deliveries.jobs(alert), self._config)
        return content | {"current_advice": json.loads(to_json(advice[:MAX_LISTED]))}
