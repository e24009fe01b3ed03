"""A stored diagnosis, and the key of its attempt."""

import json
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache, cached_property
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.core.corrections import Correction, EngineVerdict, apply_correction
from gpu_attribution.engine import Diagnosis, Workload
from gpu_attribution.engine.model.diagnosis import to_json


class Key(NamedTuple):
    cluster: str
    job_id: str
    started: int


def key_of(workload: Workload) -> Key:
    """Without a start, 0 while the job waits, and its end negated if it was cancelled first."""
    started = workload.start.timestamp() if workload.start else -workload.end.timestamp() if workload.end else 0
    return Key(workload.cluster or "", (workload.id or "")[:500], int(started))


def pack_diagnosis(diagnosis: Diagnosis) -> bytes:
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
    # The operator's word that governs the attempt, and so each of its diagnoses.
    correction_id: int | None = None
    correction_body: str | None = None

    @cached_property
    def engine_diagnosis(self) -> Diagnosis:
        """As it was stored."""
        return _reader().validate_json(zstd.decompress(self.body))

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """The one to act on: the engine's, with an operator's verdict in place of its own where they differ."""
        return apply_correction(self.engine_diagnosis, self.correction)

    @cached_property
    def correction(self) -> Correction | None:
        if self.correction_id is None or self.correction_body is None:
            return None
        return parse_correction(self.correction_id, self.correction_body)

    @property
    def overruled(self) -> bool:
        return self.correction is not None and self.diagnosis is not self.engine_diagnosis

    @property
    def created_at(self) -> datetime:
        return datetime.fromtimestamp(self.created, UTC)

    def as_dict(self) -> dict[str, Any]:
        body = self.diagnosis.to_json() if self.overruled else zstd.decompress(self.body)
        return {**status_fields(self, self.provisional), **json.loads(body)}


def parse_correction(correction_id: int, body: str) -> Correction:
    return _correction_reader().validate_python(json.loads(body) | {"id": str(correction_id)})


def status_fields(record: Record | None, provisional: str | None) -> dict[str, Any]:
    """What goes before the diagnosis of a job that was looked up; with no record, one that could not be stored."""
    return {
        "id": record and str(record.id),
        "created_at": record and f"{record.created_at:%Y-%m-%dT%H:%M:%SZ}",
        "provisional": provisional is not None,
        "provisional_reason": provisional,
        "supersedes": record and record.supersedes and str(record.supersedes),
        **_correction_fields(record),
    }


def _correction_fields(record: Record | None) -> dict[str, Any]:
    if not (record and record.correction):
        return {"correction": None, "engine_verdict": None}
    said = EngineVerdict.of(record.engine_diagnosis, overruled=record.overruled)
    return dict(json.loads(to_json({"correction": record.correction, "engine_verdict": said})))


@cache
def _correction_reader() -> TypeAdapter[Correction]:
    return TypeAdapter(Correction)


@cache
def _reader() -> TypeAdapter[Diagnosis]:
    return TypeAdapter(Diagnosis)


CURSOR_PATTERN = r"^[0-9]{1,12}-[0-9]{1,18}$"


@dataclass(frozen=True, kw_only=True)
class Filters:
    job_id: str | None = None
    # A job's id, or that of an array, which stands for all its tasks.
    job_or_array: str | None = None
    cluster: str | None = None
    user: str | None = None
    cause: str | None = None
    sub_domain: str | None = None
    state: str | None = None
    without_successes: bool = False
    # Jobs that ran on the node; with `responsible`, only those that it is blamed for or is to be drained for.
    node: str | None = None
    responsible: bool = False
    # By the attempt's end, or its start while it runs. `until` is exclusive.
    since: datetime | None = None
    until: datetime | None = None


@dataclass(frozen=True)
class ParkedJob:
    cluster: str | None
    job_id: str
    end: datetime
    tries: int
    reason: str


PENDING, DONE, FAILED = "pending", "done", "failed"
_ASKED_BY = "asked_by"


@dataclass(frozen=True)
class StoredRequest:
    id: str
    created: int
    lookup: dict[str, Any]
    state: str
    diagnosis_id: int | None
    error: dict[str, Any] | None

    @property
    def asked_by(self) -> str | None:
        return self.lookup.get(_ASKED_BY)

    @property
    def question(self) -> dict[str, Any]:
        return {name: value for name, value in self.lookup.items() if name != _ASKED_BY}


@dataclass(frozen=True)
class PersonalToken:
    id: str
    user_name: str
    label: str
    digest: str = field(repr=False)
    created: int
    expires: int
    revoked: int | None = None

    @property
    def state(self) -> str:
        return "revoked" if self.revoked else "expired" if self.expires <= time.time() else "valid"
