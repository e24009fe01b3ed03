"""The [alerts] table of the configuration."""

from datetime import timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr, model_validator

from gpu_attribution.blueprint.core.backend import Section
from gpu_attribution.blueprint.core.periods import Duration
from gpu_attribution.engine import Diagnosis, Workload
from gpu_attribution.engine.model.diagnosis import Confidence, SubDomain

_CONFIDENCES = ("low", "medium", "high")
Count = Annotated[int, Field(ge=0)]


def validate_url(url: str) -> str:
    """Returns a usable URL, or raises ValueError. The message never quotes the URL, which may be a secret."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not all("!" <= character <= "~" and character not in "<>|" for character in url):
        raise ValueError("should be an address such as https://host/path, in ASCII and without spaces")
    return url


def _validate_secret_url(url: SecretStr) -> SecretStr:
    return SecretStr(validate_url(url.get_secret_value().strip()))


def _validate_token(token: SecretStr) -> SecretStr:
    if not all("!" <= character <= "~" for character in token.get_secret_value()):
        raise ValueError("should be ASCII, without spaces")
    return token


class WebhookSettings(Section):
    url: Annotated[SecretStr, AfterValidator(_validate_secret_url)] | None = None
    url_file: Path | None = None
    format: Literal["json", "slack"] = "json"
    token: Annotated[SecretStr, AfterValidator(_validate_token)] | None = None
    ca_file: Path | None = None
    timeout: Annotated[float, Field(gt=0, le=300)] = 10

    failures: bool = True
    stalls: bool = True
    causes: tuple[str, ...] = ()
    sub_domains: tuple[SubDomain, ...] = ()
    min_confidence: Confidence = "low"
    clusters: tuple[str, ...] = ()
    partitions: tuple[str, ...] = ()
    accounts: tuple[str, ...] = ()
    users: tuple[str, ...] = ()
    min_gpus: Count = 0
    min_nodes: Count = 0

    @model_validator(mode="after")
    def _has_one_address(self) -> Self:
        if (self.url is None) == (self.url_file is None):
            raise ValueError("needs either `url` or `url_file`")
        return self

    def covers(self, job: Workload) -> bool:
        """Whether a job passes this webhook's filters."""
        return (
            _matches_any(job.cluster, self.clusters)
            and _matches_any(job.partition, self.partitions)
            and _matches_any(job.account, self.accounts)
            and _matches_any(job.user, self.users)
            and (job.gpu_count or 0) >= self.min_gpus
            and len(job.nodes) >= self.min_nodes
        )

    def wants(self, diagnosis: Diagnosis, *, for_operators: bool) -> bool:
        """Whether to alert on a failure. Without `causes` or `sub_domains`, only if operators must fix it."""
        return (
            self.failures
            and (for_operators or bool(self.causes or self.sub_domains))
            and _matches_any(diagnosis.cause, self.causes)
            and _matches_any(diagnosis.sub_domain, self.sub_domains)
            and _CONFIDENCES.index(diagnosis.confidence) >= _CONFIDENCES.index(self.min_confidence)
            and self.covers(diagnosis.workload)
        )


class StallSettings(Section):
    # A job is large if it reaches either of these.
    min_gpus: Count = 64
    min_nodes: Count = 8
    interval: Duration = timedelta(minutes=5)

    def is_large(self, job: Workload) -> bool:
        return (job.gpu_count or 0) >= self.min_gpus or len(job.nodes) >= self.min_nodes


class AlertSettings(Section):
    dashboard_url: Annotated[str, Field(max_length=500), AfterValidator(validate_url)] | None = None
    max_age: Duration = timedelta(hours=24)
    node_quiet: Duration = timedelta(hours=6)
    shared_quiet: Duration = timedelta(hours=1)
    give_up_after: Annotated[Duration, Field(ge=timedelta(minutes=1))] = timedelta(days=7)
    stalls: StallSettings = StallSettings()
    webhooks: dict[Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,39}$")], WebhookSettings] = Field(default={})


def _matches_any(value: str | None, patterns: tuple[str, ...]) -> bool:
    return not patterns or any(fnmatchcase(value or "", pattern) for pattern in patterns)
