"""An attempt as a queued job's argument. It carries all that the scheduler said, so a worker never asks it."""

import json
from base64 import b64decode, b64encode
from dataclasses import is_dataclass, replace
from datetime import UTC, datetime

from pydantic import TypeAdapter

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.core.connectors import Attempt

_ATTEMPT = TypeAdapter(Attempt)


def ticket_of(attempt: Attempt) -> str:
    """Packed, also because PostgreSQL's JSON cannot hold every path."""
    return b64encode(
        zstd.compress(json.dumps(replace(attempt, as_of=datetime.now(UTC)), default=_plain).encode())
    ).decode()


def attempt_of(ticket: str) -> Attempt:
    return _ATTEMPT.validate_python(json.loads(zstd.decompress(b64decode(ticket))))


def _plain(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, frozenset):
        return sorted(value)
    return vars(value) if is_dataclass(value) else dict(value)  # type: ignore[call-overload]
