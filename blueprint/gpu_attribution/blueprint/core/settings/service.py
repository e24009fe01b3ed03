"""The tables of the running service: [server], [sweep], [workers], [retention], [advice] and [hook]."""

import tomllib
from datetime import timedelta
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, IPvAnyNetwork, SecretStr
from pydantic_settings import NoDecode

from gpu_attribution.blueprint.core.backend import HttpBackend, Section
from gpu_attribution.blueprint.core.periods import Duration
from gpu_attribution.blueprint.core.settings.backends import NAMESPACE

USER_NAME = r"[\w][\w.@+\\$-]{0,199}"
_MIN_TOKEN_LENGTH = 16


def _validate_token(token: SecretStr) -> SecretStr:
    text = token.get_secret_value()
    if len(text) < _MIN_TOKEN_LENGTH or not all("!" <= character <= "~" for character in text):
        raise ValueError(f"should be {_MIN_TOKEN_LENGTH} or more ASCII characters, as from `openssl rand -hex 24`")
    return token


def as_list(value: object) -> object:
    """Parses a list from an environment variable, where it is JSON or words separated by commas."""
    if not isinstance(value, str):
        return value
    return tomllib.loads(f"list = {value}")["list"] if value.startswith("[") else value.replace(",", " ").split()


_Secret = Annotated[SecretStr, AfterValidator(_validate_token)]
_Tokens = Annotated[tuple[_Secret, ...], NoDecode, BeforeValidator(as_list)]
_Users = Annotated[tuple[Annotated[str, Field(pattern=f"^{USER_NAME}$")], ...], NoDecode, BeforeValidator(as_list)]
_HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9-]{1,100}$")]


class ProxySettings(Section):
    addresses: Annotated[tuple[IPvAnyNetwork, ...], NoDecode, BeforeValidator(as_list), Field(min_length=1)]
    # The proxy's address alone proves little, since every user of its host can send from that address.
    secret: _Secret
    user_header: _HeaderName = "X-Forwarded-User"
    secret_header: _HeaderName = "X-Proxy-Secret"
    # A suffix such as "@example.org" that the proxy's user names have and the scheduler's lack.
    strip_suffix: str = ""


class ServerSettings(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    read_tokens: _Tokens = ()
    write_tokens: _Tokens = ()
    operators: _Users = ()
    proxy: ProxySettings | None = None
    # Kubernetes does not record who made a job, so a Kueue job belongs to the users listed for its namespace.
    namespaces: dict[Annotated[str, Field(pattern=f"^{NAMESPACE}$")], _Users] = Field(default_factory=dict)
    allow_unauthenticated: bool = False
    max_json_mib: Annotated[int, Field(ge=1)] = 32
    max_upload_mib: Annotated[int, Field(ge=1)] = 4096
    # How many jobs are diagnosed at one time, and how many may wait for their turn.
    parallel: Annotated[int, Field(ge=1, le=256)] = 8
    max_waiting: Annotated[int, Field(ge=1)] = 1000

    @property
    def is_configured(self) -> bool:
        """Whether access is configured. If not, callers are known by local account or by the token printed at start."""
        return bool(self.read_tokens or self.write_tokens or self.operators or self.proxy or self.namespaces)

    @property
    def is_open(self) -> bool:
        """Whether everyone who reaches the service is an operator."""
        return self.allow_unauthenticated and not self.is_configured


class SweepSettings(Section):
    late_records: Duration = timedelta(hours=24)
    interval: Duration = timedelta(seconds=60)
    parallel: Annotated[int, Field(ge=1, le=256)] | None = None
    processes: Annotated[int, Field(ge=1, le=256)] | None = None


class WorkerSettings(Section):
    enabled: bool = False
    parallel: Annotated[int, Field(ge=1, le=256)] = 4
    tries: Annotated[int, Field(ge=1, le=20)] = 5
    stalled_after: Annotated[Duration, Field(ge=timedelta(seconds=1))] = timedelta(seconds=30)


class RetentionSettings(Section):
    jobs: Duration | None = None
    evidence: Duration | None = None
    superseded: Duration | None = None


class AdviceSettings(Section):
    # The limit for one job. None leaves it to the rules' default, so that nothing is sent to a remote engine.
    max_drain_nodes: Annotated[int, Field(ge=0)] | None = None
    # The limit for all of a cluster's jobs that ended within `window` of each other.
    max_recent_drains: Annotated[int, Field(ge=0)] = 16
    window: Duration = timedelta(hours=1)


class HookSettings(Section):
    # Empty means every partition.
    partitions: tuple[str, ...] = ()
    max_identical: Annotated[int, Field(ge=1)] = 3
    max_failures: Annotated[int, Field(ge=1)] = 20
    # How long an attempt must run to count as progress, if its log shows neither steps nor checkpoints.
    progress_after: Duration = timedelta(hours=1)
    time_limit: bool = False
    # How long after a job's end its nodes' logs take to arrive.
    log_delay: Duration = timedelta(seconds=5)
    admin_comment: bool = True
    # The service that diagnoses and stores the job. With None, the hook does so itself.
    server: HttpBackend | None = None
