"""The `[loki]` and `[outputs.loki]` tables."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from gpu_attribution.blueprint.core import logql
from gpu_attribution.blueprint.core.backend import HttpBackend, Section

# Labels that the output sets from each diagnosis.
DIAGNOSIS_LABELS = ("cluster", "sub_domain", "cause")


def _validate_label(name: str) -> str:
    if not re.fullmatch(logql.LABEL_NAME, name):
        raise ValueError("should be a label's name: letters, digits and underscores, not starting with a digit")
    return name


def _as_tuple(value: object) -> object:
    return (value,) if isinstance(value, str) else value


Label = Annotated[str, AfterValidator(_validate_label)]
Labels = Annotated[tuple[Label, ...], BeforeValidator(_as_tuple)]
# At most four, because each label needs a query of its own, which repeats the node list for every label before it.
Alternatives = Annotated[Labels, Field(max_length=4)]


class LokiStream(Section):
    """One `[[loki.streams]]` entry."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")]
    kind: Literal["node", "job", "slurmctld"]
    selector: str = "{}"
    node_label: Alternatives = ()
    job_label: Alternatives = ()
    pod_label: Label | None = None
    rank_label: Label | None = None
    cluster_label: Label | None = None
    namespace_label: Label | None = None
    # The labels whose values tell one log from another on the same node.
    log_labels: Labels = ("filename", "pod", "container")
    program_label: Labels = ("syslog_identifier", "app_name", "appname", "unit", "transport")
    structured_metadata: Labels = ()
    line_regex: Annotated[str, Field(min_length=1), AfterValidator(logql.check_line_regex)] | None = None
    message_keys: Annotated[tuple[str, ...], BeforeValidator(_as_tuple)] = (
        *("log", "message", "MESSAGE", "msg", "_entry"),
        *("error", "exception", "exc_info"),
    )

    @property
    def matchers(self) -> list[logql.LabelMatcher]:
        return logql.parse_selector(self.selector)

    @property
    def tying_labels(self) -> tuple[str, ...]:
        """The labels that tie a line to a job. Any one of them is enough."""
        job_labels = (self.pod_label,) if self.pod_label else self.job_label
        return {"node": self.node_label, "job": job_labels, "slurmctld": ()}[self.kind]

    @field_validator("selector")
    @classmethod
    def _validate_selector(cls, selector: str) -> str:
        logql.parse_selector(selector)
        return selector

    @model_validator(mode="after")
    def _validate_labels(self) -> Self:
        kind = self.kind
        if kind != "slurmctld" and not self.tying_labels:
            raise ValueError(f"a {kind} stream needs `{kind}_label`, or it would read every {kind}'s log")
        for setting in ("job_label", "pod_label", "rank_label", "namespace_label"):
            if kind != "job" and getattr(self, setting):
                raise ValueError(f'`{setting}` applies only where kind = "job"')
        if self.pod_label and (self.job_label or not self.namespace_label):
            raise ValueError(
                "`pod_label` takes the place of `job_label`, and needs `namespace_label`: pods' names repeat"
            )
        if kind == "slurmctld" and self.node_label:
            raise ValueError('`node_label` does not apply where kind = "slurmctld"')
        if misplaced := [each.label for each in self.matchers if each.label in self.structured_metadata]:
            raise ValueError(f"{misplaced[0]} is structured metadata, which matches nothing in `selector`")
        indexed = self.tying_labels and set(self.tying_labels).isdisjoint(self.structured_metadata)
        if not indexed and not any(each.narrows for each in self.matchers):
            raise ValueError('`selector` needs a matcher on an indexed label, such as {job="slurm"}')
        return self


DEFAULT_STREAMS = (
    LokiStream(
        name="syslog",
        kind="node",
        selector='{job=~".*(syslog|journal|varlogs|messages|kern|dmesg|fabricmanager).*"}',
        node_label=("host", "hostname", "node"),
    ),
    # This has no node label, because the host that ships a job's file is not where all of its ranks ran.
    LokiStream(name="job", kind="job", job_label=("job_id", "slurm_job_id", "jobid"), rank_label="rank"),
    LokiStream(name="pods", kind="job", pod_label="pod", namespace_label="namespace"),
)


class LokiSettings(HttpBackend):
    streams: Annotated[tuple[LokiStream, ...], Field(min_length=1)] = DEFAULT_STREAMS
    # The limit is for each stream of one job, so that a verbose job cannot crowd out its nodes' logs.
    max_lines: Annotated[int, Field(ge=1)] = 500_000

    @field_validator("streams")
    @classmethod
    def _validate_names(cls, streams: tuple[LokiStream, ...]) -> tuple[LokiStream, ...]:
        names = [stream.name.lower() for stream in streams]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two streams are named {repeated}")
        return streams


class LokiOutputSettings(HttpBackend):
    # These are added to the label job="attribution", which they may replace.
    labels: dict[Label, Annotated[str, Field(min_length=1, max_length=1024)]] = Field(default={}, max_length=8)
    # Loki's own default limit is 256 KB.
    max_line_bytes: Annotated[int, Field(ge=4096)] = 65_536

    @field_validator("labels")
    @classmethod
    def _validate_labels(cls, labels: dict[str, str]) -> dict[str, str]:
        if taken := [name for name in labels if name in DIAGNOSIS_LABELS or name.startswith("__")]:
            raise ValueError(f"{taken[0]} is reserved; {', '.join(DIAGNOSIS_LABELS)} come from each diagnosis")
        return labels
