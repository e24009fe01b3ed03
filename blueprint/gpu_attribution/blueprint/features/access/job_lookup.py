"""Finds a job for a caller, and diagnoses it with the files that they supply."""

from gpu_attribution.blueprint.core.callers import Caller
from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.core.errors import UnknownJob
from gpu_attribution.blueprint.core.settings.kueue import KUEUE
from gpu_attribution.blueprint.diagnosis.lookup import Lookup
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.engine.errors import InputError
from gpu_attribution.engine.text.wording import shorten

# Any other field of a lookup makes the service read nodes or paths that the caller chose.
FIELDS_FOR_USERS = frozenset({"job_id", "cluster", "attempt", "refresh"})


def find_for(caller: Caller, pipeline: Pipeline, lookup: Lookup) -> Attempt:
    """Another user's job is refused in the same words as one that does not exist."""
    if caller.is_operator:
        return pipeline.find(lookup)
    not_theirs = UnknownJob(
        f"{caller.name} has no job {shorten(lookup.job_id, 80)}; of an array, name one task, such as 4711_2, "
        "and name the cluster if several have the id"
    )
    if pipeline.scheduler.name_for(lookup.job_id) == KUEUE:
        if "/" not in lookup.job_id or lookup.job_id.partition("/")[0] not in caller.namespaces:
            raise not_theirs
        attempt = pipeline.find(lookup)
    else:
        try:
            attempt = pipeline.find(lookup.model_copy(update={"attempt": None}))
        except InputError:  # it may list an array's tasks, or the clusters that have such a job
            raise not_theirs from None
        if lookup.attempt and caller.may_see(attempt.workload):
            attempt = pipeline.find(lookup)
    if not caller.may_see(attempt.workload):
        raise not_theirs
    return attempt
