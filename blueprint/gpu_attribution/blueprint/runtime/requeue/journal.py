"""The hook's record of what it has done with each job, in one JSON file per job.

The store cannot serve for this: a requeue rewrites the attempt's state and empties its log, and diagnoses are replaced.
"""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from gpu_attribution.blueprint.runtime.requeue.decision import AttemptFailure
from gpu_attribution.engine.errors import InputError

_JOURNAL_RETENTION_SECONDS = 90 * 86400


@dataclass(frozen=True)
class JournalEntry:
    start: datetime
    failure: AttemptFailure | None
    # None until the decision has been carried out.
    note: str | None = None


_ENTRIES = TypeAdapter(list[JournalEntry])


class Journal:
    def __init__(self, folder: Path, cluster: str, job_id: str) -> None:
        self._path = folder / "jobs" / f"{cluster}-{job_id}.json"

    def read(self, starts: Sequence[datetime]) -> list[JournalEntry]:
        """The entries of the attempts that began at these times. Any others belong to an earlier job with this id."""
        try:
            return [entry for entry in _ENTRIES.validate_json(self._path.read_bytes()) if entry.start in starts]
        except FileNotFoundError:
            return []
        except ValidationError as error:
            raise InputError(f"{self._path} is damaged; delete it to count the job's failures afresh") from error

    def write(self, entries: Sequence[JournalEntry]) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self._path.with_suffix(".new")
        draft.write_bytes(_ENTRIES.dump_json(list(entries)))
        draft.replace(self._path)

    def forget_old_jobs(self) -> None:
        for path in self._path.parent.glob("*.json"):
            with contextlib.suppress(FileNotFoundError):  # another hook was quicker
                if path.stat().st_mtime < time.time() - _JOURNAL_RETENTION_SECONDS:
                    path.unlink()
