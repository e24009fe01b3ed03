"""The `[prometheus]` table of the configuration."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from gpu_attribution.blueprint.core.backend import HttpBackend
from gpu_attribution.engine.model.definitions import NODE_LABELS

LabelName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class PrometheusSettings(HttpBackend):
    # The labels that may hold a node's name, with or without a domain and a port. The first that names one counts.
    node_labels: Annotated[tuple[LabelName, ...], Field(min_length=1)] = NODE_LABELS
    # Labels that every series must have, with these very values.
    matchers: dict[LabelName, str] = Field(default_factory=dict)
    # The label that holds the job's cluster, on a server where node names repeat across clusters.
    cluster_label: LabelName | None = None
    # A file that adds to, replaces or disables the queries of queries.toml.
    queries: Path | None = None
