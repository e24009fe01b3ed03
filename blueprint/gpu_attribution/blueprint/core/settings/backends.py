"""The `[kueue]` table, and where credentials are looked for."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import Field

from gpu_attribution.blueprint.core.backend import RetrySettings

KUEUE = "kueue"
NAMESPACE = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"


class KueueSettings(RetrySettings):
    kubeconfig: Path | None = None
    context: str | None = None
    # With none, all of them.
    namespaces: tuple[Annotated[str, Field(pattern=f"^{NAMESPACE}$")], ...] = ()
    cluster: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    pod_logs: bool = True
    # For all of one attempt's pod logs together.
    max_lines: Annotated[int, Field(ge=1)] = 500_000
    max_logs: Annotated[int, Field(ge=1, le=50_000)] = 2000
    parallel: Annotated[int, Field(ge=1, le=256)] = 16

    def kubeconfigs(self) -> list[Path]:
        """The one that is configured, or else those that kubectl would read."""
        if self.kubeconfig:
            return [self.kubeconfig.expanduser()]
        named = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
        paths = (os.path.expanduser(name) for name in named)  # noqa: PTH111 (Path's raises for a user with no home)
        return [Path(path) for path in paths if os.access(path, os.R_OK)]

    def has_credentials(self) -> bool:
        return bool(self.kubeconfigs() or os.environ.get("KUBERNETES_SERVICE_HOST"))
