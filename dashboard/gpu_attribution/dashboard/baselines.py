"""Compares the job on a page with another stored job."""

from dataclasses import replace

from gpu_attribution.blueprint.core.records import Filters, Record
from gpu_attribution.dashboard.site import Site
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.model.sections.performance import Comparison
from gpu_attribution.rules.findings.speed.baseline import compare_with_baseline


def compared(site: Site, record: Record, job_id: str | None) -> Diagnosis:
    """With the job's latest attempt on the same cluster, else on any."""
    if not job_id:
        return record.diagnosis
    search, name = site.search, f"job {job_id}"
    rows = search.page(Filters(job_id=job_id, cluster=record.diagnosis.workload.cluster), 1).rows
    rows = rows or search.page(Filters(job_id=job_id), 1).rows
    if good := rows and site.record(rows[0].diagnosis_id):
        return compare_with_baseline(record.diagnosis, good.diagnosis, name)
    return replace(record.diagnosis, baseline=Comparison(name=name, summary=f"No {name} is stored."))
