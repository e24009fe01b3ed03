"""The fleet's reliability report, and its suspects with their repairs and GPU histories."""

from collections.abc import Sequence
from datetime import timedelta

from gpu_attribution.blueprint.core.periods import Period
from gpu_attribution.blueprint.fleet.reliability import report
from gpu_attribution.blueprint.fleet.reliability.model import Report
from gpu_attribution.blueprint.fleet.suspects import repairs, survey
from gpu_attribution.blueprint.fleet.suspects.device_history import GpuHistory, gpu_history
from gpu_attribution.blueprint.fleet.suspects.model import Survey
from gpu_attribution.blueprint.runtime.deployment import Deployment
from gpu_attribution.blueprint.store import totals
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.wording import listed


class FleetViews:
    """Queries over the whole fleet, or over one cluster. They are for operators only."""

    def __init__(self, deployment: Deployment, cluster: str | None = None) -> None:
        self._database, self._config, self._cluster = deployment.database, deployment.config, cluster

    def require_known_cluster(self) -> None:
        """Raises WrongCall for a misspelt cluster, which would otherwise seem to have no suspects."""
        if self._cluster is None:
            return
        clusters = totals.clusters(self._database)
        if self._cluster not in clusters:
            known = f", but on {listed([name or '(no cluster)' for name in clusters], 8)}" if clusters else ""
            raise WrongCall(f"--cluster: no stored job ran on {self._cluster}{known}")

    def reported_clusters(self) -> list[str]:
        """The clusters that have jobs or node events to report on."""
        return report.known_clusters(self._database)

    def reliability(
        self,
        period: Period | None,
        by: Sequence[report.Dimension],
        job_sizes: Sequence[int] = (),
        *,
        stall_is_given: bool = False,
    ) -> Report:
        """The report, grouped by each of `by`, with the best checkpoint interval for each of `job_sizes`."""
        sizes = sorted(set(job_sizes))
        return report.build_report(
            self._database, self._config, period, self._cluster, by=by, sizes=sizes, stall_is_given=stall_is_given
        )

    def suspects(self, period: Period, wait_seconds: float | None = None) -> Survey:
        """`wait_seconds` limits the wait for the scheduler's NVLink domains."""
        return survey.survey(self._database, self._config, period, self._cluster, wait_seconds)

    def recent_suspects(self, length: timedelta | None = None) -> Survey:
        """The suspects of the period that ends now. The result is cached, for pages that are reloaded often."""
        return survey.latest_survey(self._database, self._config, self._cluster, length)

    def repairs(self, name: str | None = None) -> list[repairs.RecordedRepair]:
        return repairs.recorded_repairs(self._database, name, self._cluster)

    def gpu_history(self, uuid_or_serial: str) -> GpuHistory | None:
        return gpu_history(self._database, uuid_or_serial)


def exclude_hostlist(found: Survey, cluster_option: str) -> str:
    """The suspect nodes, for `sbatch --exclude`. A hostlist cannot span clusters."""
    if len(found.exclude) > 1:
        raise WrongCall(f"there are suspects on {listed(list(found.exclude), 8)}; choose one with {cluster_option}")
    return "".join(found.exclude.values())
