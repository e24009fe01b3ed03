"""The tables of the schedulers, collectors and outputs. Loki's tables are in `loki.py`."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field

from gpu_attribution.blueprint.core.backend import HttpBackend, RetrySettings, Section
from gpu_attribution.blueprint.core.path_templates import JOB_FIELDS, NODE_FIELDS, validate_template
from gpu_attribution.blueprint.core.settings.loki import LokiOutputSettings
from gpu_attribution.engine.model.definitions import NODE_LABELS

KUEUE = "kueue"
NAMESPACE = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
LabelName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
ClusterName = Annotated[str, Field(pattern=r"^\w[\w.-]{0,63}$")]
_JobTemplate = Annotated[str, AfterValidator(lambda template: validate_template(template, JOB_FIELDS))]
_NodeTemplate = Annotated[str, AfterValidator(lambda template: validate_template(template, NODE_FIELDS))]


class SlurmSettings(RetrySettings):
    # Empty means the cluster that Slurm's commands reach by default.
    clusters: tuple[ClusterName, ...] = ()
    bin_folder: Path | None = None


class KueueSettings(RetrySettings):
    kubeconfig: Path | None = None
    context: str | None = None
    # Empty means all namespaces.
    namespaces: tuple[Annotated[str, Field(pattern=f"^{NAMESPACE}$")], ...] = ()
    cluster: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    pod_logs: bool = True
    # The limits are for all of one attempt's pod logs together.
    max_lines: Annotated[int, Field(ge=1)] = 500_000
    max_logs: Annotated[int, Field(ge=1, le=50_000)] = 2000
    parallel: Annotated[int, Field(ge=1, le=256)] = 16

    def kubeconfigs(self) -> list[Path]:
        """The configured kubeconfig, or else the files that kubectl would read."""
        if self.kubeconfig:
            return [self.kubeconfig.expanduser()]
        named = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
        paths = (os.path.expanduser(name) for name in named)  # noqa: PTH111 (Path's raises for a user with no home)
        return [Path(path) for path in paths if os.access(path, os.R_OK)]

    def has_credentials(self) -> bool:
        return bool(self.kubeconfigs() or os.environ.get("KUBERNETES_SERVICE_HOST"))


class FileSettings(RetrySettings):
    job_logs: tuple[_JobTemplate, ...] = ()
    artifacts: tuple[_JobTemplate, ...] = ()
    node_logs: tuple[_NodeTemplate, ...] = ()
    roots: tuple[Path, ...] = ()
    max_log_mib: Annotated[int, Field(ge=2)] = 4096


class PrometheusSettings(HttpBackend):
    # The labels that may hold a node's name, with or without a domain and a port. The first that names one counts.
    node_labels: Annotated[tuple[LabelName, ...], Field(min_length=1)] = NODE_LABELS
    # Labels that every series must have, with exactly these values.
    matchers: dict[LabelName, str] = Field(default_factory=dict)
    # The label that holds the job's cluster, on a server where node names repeat across clusters.
    cluster_label: LabelName | None = None
    # A file that adds to, replaces or disables the queries of queries.toml.
    queries: Path | None = None


class CollectorSettings(RetrySettings):
    """A [collectors.NAME] table. Its other keys are passed to the collector's class."""

    model_config = ConfigDict(extra="allow")


class EngineSettings(HttpBackend):
    timeout: Annotated[float, Field(gt=0, le=86400)] = 600


class JsonLinesSettings(Section):
    path: Path


class OutputSettings(Section):
    """The [outputs] table. Any other table in it configures a plug-in."""

    model_config = ConfigDict(extra="allow")

    successes: bool = False
    jsonl: JsonLinesSettings | None = None
    loki: LokiOutputSettings | None = None

    @property
    def names(self) -> list[str]:
        return [name for name, table in self if name != "successes" and table is not None]
