"""What only operators see: the reliability report, suspects and repairs, corrections and unrecognised lines."""

import time
from collections.abc import Sequence
from datetime import timedelta

from gpu_attribution.blueprint.core.corrections import Entry
from gpu_attribution.blueprint.core.periods import Period
from gpu_attribution.blueprint.core.records import Record
from gpu_attribution.blueprint.features.corrections.recording import stored_diagnosis
from gpu_attribution.blueprint.features.corrections.unrecognised import Unrecognised, find_unrecognised
from gpu_attribution.blueprint.fleet.reliability.report import Dimension, Report, build_report, known_clusters
from gpu_attribution.blueprint.fleet.suspects import repairs, survey
from gpu_attribution.blueprint.fleet.suspects.device_history import GpuHistory, gpu_history
from gpu_attribution.blueprint.fleet.suspects.model import Survey
from gpu_attribution.blueprint.runtime.deployment import Deployment
from gpu_attribution.blueprint.store import totals
from gpu_attribution.blueprint.store.corrections import Corrections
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
        return known_clusters(self._database)

    def reliability(
        self, period: Period | None, by: Sequence[Dimension], sizes: Sequence[int] = (), *, stall_is_given: bool = False
    ) -> Report:
        """The report, grouped by each of `by`, with the best checkpoint interval for jobs of each of `sizes` GPUs."""
        sizes = sorted(set(sizes))
        return build_report(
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

    def record(self, diagnosis_id: int) -> Record:
        """Any user's diagnosis, unredacted. Raises UnknownJob if there is none."""
        return stored_diagnosis(self._database, diagnosis_id)

    def corrections(self, limit: int, job_id: str | None, cursor: int | None = None) -> tuple[list[Entry], str | None]:
        """A page of entries, newest first, and the cursor of the next page."""
        entries = Corrections(self._database).entries(limit + 1, before=cursor, job_id=job_id, cluster=self._cluster)
        return entries[:limit], entries[limit - 1].id if len(entries) > limit else None

    def unrecognised(self, max_age: timedelta, limit: int, min_jobs: int) -> Unrecognised:
        since = time.time() - max_age.total_seconds()
        return find_unrecognised(self._database, since, self._cluster, limit=limit, min_jobs=min_jobs)


def exclude_hostlist(found: Survey, cluster_option: str) -> str:
    """The suspect nodes, for `sbatch --exclude`. A hostlist cannot span clusters."""
    if len(found.exclude) > 1:
        raise WrongCall(f"there are suspects on {listed(list(found.exclude), 8)}; choose one with {cluster_option}")
    return "".join(found.exclude.values())
