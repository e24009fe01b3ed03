"""Reads objects from the Kubernetes API, and the fields that they share. Times are seconds since the epoch.

The official client is slow to import, so it is loaded on first use.
"""

import json
import os
import threading
import time
from collections.abc import Iterator
from datetime import datetime
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, NamedTuple

from gpu_attribution.blueprint.core.connectors import BackendError, call_with_retries
from gpu_attribution.blueprint.core.settings.backends import KueueSettings
from gpu_attribution.blueprint.schedulers.kueue.model import StatusNote
from gpu_attribution.engine.text.wording import printable, shorten

if TYPE_CHECKING:
    from kubernetes.client import ApiClient

KubeObject = dict[str, Any]

_MAX_MESSAGE_LENGTH = 600
PAGE_SIZE = 500
NO_CREDENTIALS = "there is no kubeconfig ($KUBECONFIG or ~/.kube/config), and this is not a pod of a cluster"
_IN_CLUSTER_NAME = "kubernetes"
_CONNECT_SECONDS = 10.0
_CHUNK_BYTES = 2**18
_MAX_ERROR_BYTES = 2**16


class KubernetesError(BackendError):
    """The API server answered with an error status."""

    def __init__(self, status: int, path: str, body: bytes) -> None:
        text = body.decode(errors="replace")
        try:
            text = str(json.loads(text)["message"])
        except (ValueError, KeyError, TypeError):
            text = text.strip()  # an absent CRD or version is refused in plain text
        super().__init__(
            f"Kubernetes answered {status} for {path}: {shorten(printable(text), 300)}",
            transient=status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR,
        )
        self.status = status


def is_forbidden(error: BackendError) -> bool:
    return isinstance(error, KubernetesError) and error.status == HTTPStatus.FORBIDDEN


class KubernetesApi:
    def __init__(self, settings: KueueSettings) -> None:
        self.settings = settings
        self._lock = threading.Lock()
        self._connection: tuple[ApiClient, str] | None = None

    @property
    def cluster(self) -> str:
        return self.settings.cluster or self._connected()[1]

    @property
    def address(self) -> str:
        return str(self._connected()[0].configuration.host)

    def get(self, path: str, **query: str | int) -> KubeObject:
        def once() -> bytes:
            return b"".join(self.stream(path, time.monotonic() + self.settings.timeout, **query))

        body = call_with_retries(once, self.settings.retries, self.settings.timeout)
        try:
            answer = json.loads(body.decode(errors="replace"))
        except ValueError:
            answer = None
        if not isinstance(answer, dict):
            raise BackendError(f"{self.address} did not answer {path} as a Kubernetes API server does")
        return answer

    def find(self, path: str) -> KubeObject | None:
        """Like `get`, but returns None if there is no such object."""
        try:
            return self.get(path)
        except KubernetesError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def items(self, path: str, **query: str) -> Iterator[KubeObject]:
        """Lists objects page by page. No resourceVersion is sent, because with 0 the server ignores `limit`."""
        while True:
            page = self.get(path, limit=PAGE_SIZE, **query)
            yield from page.get("items") or ()
            token = dig(page, "metadata", "continue")
            if not token:
                return
            query["continue"] = token

    def stream(self, path: str, deadline: float, **query: str | int) -> Iterator[bytes]:
        """Yields the answer as bytes, since a log may be cut inside a character. `deadline` is a `time.monotonic`."""
        client, _ = self._connected()
        from kubernetes.client.exceptions import ApiException
        from kubernetes.config.config_exception import ConfigException
        from urllib3.exceptions import HTTPError

        try:
            # A request for text/plain is refused, even for a log.
            method, url, headers, *_ = client.param_serialize(
                "GET", path, None, list(query.items()), {"Accept": "*/*"}, auth_settings=["BearerToken"]
            )
            seconds = _seconds_left(deadline)
            timeouts = (min(_CONNECT_SECONDS, seconds), seconds)
            response: Any = client.call_api(method, url, headers, _request_timeout=timeouts).response
            try:
                if response.status >= HTTPStatus.MULTIPLE_CHOICES:
                    raise KubernetesError(response.status, path, response.read(_MAX_ERROR_BYTES))
                for chunk in response.stream(_CHUNK_BYTES):
                    yield chunk
                    _seconds_left(deadline)
            finally:
                response.close()  # a response that was read to its end is already back in the pool
                response.release_conn()
        except (ApiException, ConfigException, HTTPError, OSError) as error:
            cause = " ".join(str(error.reason if isinstance(error, ApiException) else error).split())
            raise BackendError(f"cannot reach Kubernetes at {self.address}: {cause}", transient=True) from error

    def _connected(self) -> "tuple[ApiClient, str]":
        with self._lock:
            self._connection = self._connection or _connect(self.settings)
            return self._connection


def _seconds_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise BackendError("Kubernetes did not answer within kueue.timeout")
    return seconds


def _connect(settings: KueueSettings) -> "tuple[ApiClient, str]":
    if not settings.has_credentials():
        raise BackendError(NO_CREDENTIALS)
    from kubernetes.client import ApiClient, Configuration
    from kubernetes.config.incluster_config import load_incluster_config
    from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger, load_kube_config

    configuration, cluster = Configuration(), _IN_CLUSTER_NAME
    files = os.pathsep.join(map(str, settings.kubeconfigs()))
    try:
        if files:
            load_kube_config(files, settings.context, configuration)
            loader = KubeConfigLoader(KubeConfigMerger(files).config, settings.context, config_base_path=None)
            cluster = str(loader.current_context["context"]["cluster"])
        else:
            load_incluster_config(configuration)
        configuration.retries = False
        configuration.connection_pool_maxsize = 4 * settings.parallel
        return ApiClient(configuration), cluster
    except Exception as error:  # a damaged file or a credential plugin may raise anything
        # Only the first line is shown, because a YAML error goes on to quote the file, which holds secrets.
        cause = printable(str(error).partition("\n")[0])
        raise BackendError(f"cannot use {files or 'the service account of this pod'}: {cause}") from None


class Condition(NamedTuple):
    type: str
    status: str
    reason: str
    message: str
    time: int

    @property
    def is_true(self) -> bool:
        return self.status == "True"

    def as_note(self, subject: str) -> StatusNote:
        return StatusNote(self.time, subject, f"{self.type}={self.status}", self.reason, self.message)


def dig(value: Any, *keys: str) -> Any:
    """The value under a path of keys; None if any of them is missing."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def parse_time(stamp: str | None) -> int | None:
    """Seconds since the epoch. None for no stamp, and for the zero time that a container that never ran may have."""
    time = int(datetime.fromisoformat(stamp.upper()).timestamp()) if stamp else 0
    return time if time > 0 else None


def clean_word(text: object) -> str:
    """Keeps only a name's characters, so that whoever writes a status cannot forge another field of a record."""
    return "".join(each for each in str(text or "")[:253] if each.isascii() and (each.isalnum() or each in "._-"))


def clean_message(text: object) -> str:
    return shorten(printable(" ".join(str(text or "").split())), _MAX_MESSAGE_LENGTH)


def reason_and_message(status: KubeObject | None) -> tuple[str, str]:
    return clean_word(dig(status, "reason")), clean_message(dig(status, "message"))


def conditions_of(resource: KubeObject) -> dict[str, Condition]:
    conditions = {}
    for each in dig(resource, "status", "conditions") or ():
        if time := parse_time(each.get("lastTransitionTime")):
            name = clean_word(each["type"])
            conditions[name] = Condition(name, clean_word(each["status"]), *reason_and_message(each), time)
    return conditions


def pod_gpus(pod: KubeObject | None) -> int:
    return sum(map(gpus_of, dig(pod, "spec", "containers") or ()))


def gpus_of(container: KubeObject) -> int:
    limits = (dig(container, "resources", "requests") or {}) | (dig(container, "resources", "limits") or {})
    return sum(int(count) for name, count in limits.items() if name.endswith("/gpu") and str(count).isdecimal())
