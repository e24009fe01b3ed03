"""Keeps admissions in the store."""

from collections.abc import Iterable, Sequence

from pydantic import TypeAdapter

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.schedulers.kueue.model import Admission
from gpu_attribution.blueprint.schedulers.kueue.tracking import is_settled
from gpu_attribution.blueprint.store.admissions import AdmissionRow

_ADMISSION = TypeAdapter(Admission)


def as_rows(admissions: Sequence[Admission], version: str) -> list[AdmissionRow]:
    """`version` is the Workload's resourceVersion; empty if it is gone."""
    return [
        AdmissionRow(
            workload_uid=each.workload_uid,
            started=each.start or -each.time,
            namespace=each.namespace,
            workload=each.workload,
            job=each.owner.name,
            job_uid=each.owner.uid,
            ended=each.end,
            seen=each.seen,
            version=version,
            settled=is_settled(each),
            body=zstd.compress(_ADMISSION.dump_json(each, exclude_defaults=True)),
        )
        for each in admissions
    ]


def from_rows(rows: Iterable[AdmissionRow]) -> list[Admission]:
    return sorted((_ADMISSION.validate_json(zstd.decompress(row.body)) for row in rows), key=lambda each: each.time)
