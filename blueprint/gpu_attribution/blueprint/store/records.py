"""A stored diagnosis, and the key of its attempt."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, cached_property
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from gpu_attribution.blueprint.files.streams import zstd
from gpu_attribution.engine import Diagnosis, Workload
from gpu_attribution.engine.diagnosis import to_json


class Key(NamedTuple):
    cluster: str
    job_id: str
    started: int


def key_of(workload: Workload) -> Key:
    """Without a start, 0 while the job waits, and its end negated if it was cancelled first."""
    started = workload.start.timestamp() if workload.start else -workload.end.timestamp() if workload.end else 0
    return Key(workload.cluster or "", (workload.id or "")[:500], int(started))


def pack(diagnosis: Diagnosis) -> bytes:
    return zstd.compress(to_json(diagnosis, indent=None).encode())


@dataclass(frozen=True)
class Record:
    id: int
    attempt_id: int
    supersedes: int | None
    created: int
    provisional: str | None
    body: bytes
    current: bool = True

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return _reader().validate_json(zstd.decompress(self.body))

    @property
    def created_at(self) -> datetime:
        return datetime.fromtimestamp(self.created, UTC)

    def as_dict(self) -> dict[str, Any]:
        return {**status_fields(self, self.provisional), **json.loads(zstd.decompress(self.body))}


def status_fields(record: Record | None, provisional: str | None) -> dict[str, Any]:
    """What goes before the diagnosis of a job that was looked up; with no record, one that could not be stored."""
    return {
        "id": record and str(record.id),
        "created_at": record and f"{record.created_at:%Y-%m-%dT%H:%M:%SZ}",
        "provisional": provisional is not None,
        "provisional_reason": provisional,
        "supersedes": record and record.supersedes and str(record.supersedes),
    }


@cache
def _reader() -> TypeAdapter[Diagnosis]:
    return TypeAdapter(Diagnosis)
