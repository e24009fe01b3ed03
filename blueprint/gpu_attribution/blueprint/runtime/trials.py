"""A trial is a diagnosis under other settings than the site's. It is shown to whoever asked, and stored nowhere."""

import os
import tomllib
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from gpu_attribution.blueprint.core.backend import HttpBackend
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.core.records import key_of, pack_diagnosis, status_fields
from gpu_attribution.blueprint.diagnosis.pipeline import Outcome, Pipeline
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.engine.text.reading import decode

_PREFIX = "attribution_"
# The variables that do what `--timezone` and `--rules` do.
_LIKE_FLAGS = ("timezone", "rules")
# Any setting but these may change a verdict, so a new one counts as such until it is listed.
_NO_EFFECT_ON_VERDICTS = (
    *("database_url", "server", "sweep", "workers", "retention"),
    *("outputs", "alerts", "hook", "settle"),
)
_CONNECTION_KEYS = HttpBackend.model_fields.keys() - {"url", "tenant"}
_HOST_ZONE = Path("/etc/localtime")


def overriding_variables(config: Config, path: Path | None) -> list[str]:
    """The variables that may give another verdict than the configuration file does.

    A variable for a key that the file leaves out completes the site's configuration, as a backend's address does in a
    container. With no file, the variables are the whole of it.
    """
    if path is None:
        return []
    in_file = tomllib.loads(decode(path.read_bytes()))
    found = [name for name, value in sorted(os.environ.items()) if value and _overrides(name, value, in_file)]
    return found + (["TZ"] if config.timezone is None and _has_own_zone() else [])


def run_trial(pipeline: Pipeline, database: Database, attempt: Attempt) -> tuple[Outcome, dict[str, Any]]:
    """The diagnosis and its status fields. Kept evidence, history and corrections count as for a stored one."""
    diagnoses, key = Diagnoses(database), key_of(attempt.workload)
    pipeline.use_store(database)
    outcome = pipeline.diagnose(attempt, diagnoses.stored_evidence(key))
    status = status_fields(None, outcome.provisional)
    if not (stored := diagnoses.current(key)):
        return outcome, status
    corrected = replace(stored, body=pack_diagnosis(outcome.diagnosis))
    as_if_stored = status_fields(corrected, outcome.provisional)
    status |= {name: as_if_stored[name] for name in ("correction", "engine_verdict")}
    return replace(outcome, diagnosis=corrected.diagnosis), status


def _overrides(name: str, value: str, in_file: dict[str, Any]) -> bool:
    keys = name.lower().removeprefix(_PREFIX).split("__")
    if not name.lower().startswith(_PREFIX) or keys[0] in _NO_EFFECT_ON_VERDICTS or keys[-1] in _CONNECTION_KEYS:
        return False
    setting: Any = in_file
    for key in keys:
        setting = setting.get(key) if isinstance(setting, dict) else None
    return setting != value and (setting is not None or keys[0] in _LIKE_FLAGS)


def _has_own_zone() -> bool:
    """Whether TZ differs from the host's zone, in which the service reads logs if no `timezone` is set."""
    if not os.environ.get("TZ"):
        return False
    now = datetime.now(UTC)
    if not _HOST_ZONE.exists():
        return bool(now.astimezone().utcoffset())
    with _HOST_ZONE.open("rb") as file:
        return now.astimezone().utcoffset() != now.astimezone(ZoneInfo.from_file(file)).utcoffset()
