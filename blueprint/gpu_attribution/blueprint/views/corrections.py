"""What operators have confirmed or corrected, and the recurring lines that no signature matches."""

import time
from datetime import timedelta

from gpu_attribution.blueprint.core.corrections import Entry
from gpu_attribution.blueprint.features.corrections.recording import stored_diagnosis
from gpu_attribution.blueprint.features.corrections.unrecognised import Unrecognised, find_unrecognised
from gpu_attribution.blueprint.runtime.deployment import Deployment
from gpu_attribution.blueprint.store.corrections import Corrections
from gpu_attribution.engine import Diagnosis


def list_corrections(
    deployment: Deployment, limit: int, job_id: str | None, cluster: str | None, cursor: int | None = None
) -> tuple[list[Entry], str | None]:
    """A page of entries, newest first, and the cursor of the next page."""
    entries = Corrections(deployment.database).entries(limit + 1, before=cursor, job_id=job_id, cluster=cluster)
    return entries[:limit], entries[limit - 1].id if len(entries) > limit else None


def read_verdict(deployment: Deployment, diagnosis_id: int, *, original: bool = False) -> Diagnosis:
    """A stored diagnosis with any correction applied, or else as the engine made it."""
    record = stored_diagnosis(deployment.database, diagnosis_id)
    return record.engine_diagnosis if original else record.diagnosis


def list_unrecognised(
    deployment: Deployment, max_age: timedelta, cluster: str | None, limit: int, min_jobs: int
) -> Unrecognised:
    since = time.time() - max_age.total_seconds()
    return find_unrecognised(deployment.database, since, cluster, limit=limit, min_jobs=min_jobs)
