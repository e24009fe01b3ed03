"""Trials: diagnoses under other settings than the site's, which are shown but never stored."""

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
# The settings that do what `--timezone` and `--rules` do.
_FLAG_SETTINGS = ("timezone", "rules")
# The settings that cannot change a verdict. Any new one is assumed to, until it is listed.
_NO_EFFECT_ON_VERDICTS = (
    "database_url",
    "server",
    "sweep",
    "workers",
    "retention",
    "outputs",
    "alerts",
    "hook",
    "settle",
)
_CONNECTION_KEYS = HttpBackend.model_fields.keys() - {"url", "tenant"}
_HOST_ZONE = Path("/etc/localtime")


def overriding_variables(config: Config, path: Path | None) -> list[str]:
    """The environment variables that may give another verdict than the configuration file does.

    A variable for a key that the file leaves out overrides nothing: it completes the site's configuration, as a
    backend's address does in a container. With no file, the variables are the site's configuration.
    """
    if path is None:
        return []
    in_file = tomllib.loads(decode(path.read_bytes()))
    found = [name for name, value in sorted(os.environ.items()) if value and _overrides(name, value, in_file)]
    if config.timezone is None and _has_own_zone():
        found.append("TZ")
    return found


def run_trial(pipeline: Pipeline, database: Database, attempt: Attempt) -> tuple[Outcome, dict[str, Any]]:
    """Returns the outcome and its status fields. The store is read as for any diagnosis."""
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
    return setting != value and (setting is not None or keys[0] in _FLAG_SETTINGS)


def _has_own_zone() -> bool:
    """Whether TZ differs from the host's zone, which the service uses without `timezone`."""
    if not os.environ.get("TZ"):
        return False
    now = datetime.now(UTC)
    if not _HOST_ZONE.exists():
        return bool(now.astimezone().utcoffset())
    with _HOST_ZONE.open("rb") as file:
        return now.astimezone().utcoffset() != now.astimezone(ZoneInfo.from_file(file)).utcoffset()
