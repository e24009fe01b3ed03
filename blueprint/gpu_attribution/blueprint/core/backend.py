"""What all backends share: the base classes of their settings, and what is needed to check one."""

import ssl
import time
from base64 import b64encode
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr

from gpu_attribution.blueprint.core.connectors import Attempt, BackendError, Request
from gpu_attribution.engine import InputError, Workload
from gpu_attribution.engine.text.clock import parse_zone


@dataclass(frozen=True)
class Check:
    """One line of `attribution check`."""

    subject: str
    status: Literal["ok", "warning", "failed"]
    summary: str
    fix: str | None = None


class Section(BaseModel):
    """A table of the configuration file."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class RetrySettings(Section):
    # Seconds for all the calls that are made for one job, retries included.
    timeout: Annotated[float, Field(gt=0, le=86400)] = 60
    retries: Annotated[int, Field(ge=0, le=20)] = 2


def standalone_request(settings: RetrySettings, workload: Workload | None = None) -> Request:
    """A Request for calls outside a diagnosis, over the workload's time if there is one."""
    workload, now, deadline = workload or Workload(), datetime.now(UTC), time.monotonic() + settings.timeout
    attempt, start, end = Attempt(workload=workload), workload.start or now, workload.end or now
    return Request(attempt=attempt, start=start, end=end, timezone="UTC", deadline=deadline, retries=settings.retries)


def _validate_base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query:
        raise ValueError("should be an address such as http://host:port")
    if parts.username:
        raise ValueError("should hold no credentials; use `username` and `password`")
    return url.rstrip("/")


class HttpBackend(RetrySettings):
    """The address, credentials and TLS settings of a server."""

    url: Annotated[str, AfterValidator(_validate_base_url)]
    tenant: str | None = None
    token: SecretStr | None = None
    token_file: Path | None = None
    username: str | None = None
    password: SecretStr | None = None
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    verify: bool = True

    def headers(self) -> dict[str, str]:
        """The tenant and authorization headers. Call this for each request, since `token_file` may be renewed."""
        headers = {"X-Scope-OrgID": self.tenant} if self.tenant else {}
        try:
            token = self.token_file.read_text() if self.token_file else self.token and self.token.get_secret_value()
        except (OSError, UnicodeDecodeError) as error:
            raise BackendError(f"cannot read token_file {self.token_file}: {error}") from error
        if token:
            headers["Authorization"] = f"Bearer {str(token).strip()}"
        elif self.username:
            pair = f"{self.username}:{self.password.get_secret_value() if self.password else ''}"
            headers["Authorization"] = f"Basic {b64encode(pair.encode()).decode()}"
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise BackendError("the token or the tenant holds a line break, or a character that is not ASCII")
        return headers

    def tls(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            if self.cert_file:
                context.load_cert_chain(self.cert_file, self.key_file)
        except OSError as error:
            files = ", ".join(str(file) for file in (self.ca_file, self.cert_file, self.key_file) if file)
            raise BackendError(f"cannot load {files}: {error}") from error
        if not self.verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def _validate_zone(name: str) -> str:
    try:
        parse_zone(name or "UTC")
    except InputError as error:
        raise ValueError(str(error)) from error
    return name


ZoneName = Annotated[str, AfterValidator(_validate_zone)]
