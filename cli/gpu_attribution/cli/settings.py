"""Turns options into the configuration and other checked values. `diagnose PATH` avoids it, as it needs pydantic."""

import logging
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gpu_attribution.blueprint.core.config import Config, load_config
from gpu_attribution.blueprint.core.errors import first_problem
from gpu_attribution.blueprint.core.periods import DEFAULT_LENGTH, Period, parse_duration, parse_period
from gpu_attribution.blueprint.diagnosis.lookup import STATIC, Lookup
from gpu_attribution.cli.options import check_zone
from gpu_attribution.engine.errors import WrongCall


def read_settings(path: Path | None, rules: list[Path] | None = None, timezone: str | None = None) -> Config:
    """The configuration, with --rules and --timezone applied."""
    config = load_config(path)
    check_zone(timezone)
    changes = {"rules": (*config.rules, *(rules or ())), "timezone": timezone or config.timezone}
    return config.model_copy(update=changes)


def config_file(given: Path | None) -> Path | None:
    """The file that `read_settings` reads."""
    path = given or os.environ.get("ATTRIBUTION_CONFIG")
    return Path(path) if path else None


def duration_option(flag: str, text: str) -> timedelta:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise WrongCall(f"{flag}: {error}") from error


def period_option(since: str | None, until: str | None, default_length: timedelta = DEFAULT_LENGTH) -> Period:
    try:
        return parse_period(since, until, default_length)
    except WrongCall as error:
        raise WrongCall(f"--{error}") from error


def make_lookup(job: str | None, **fields: Any) -> Lookup:
    if job is None and not any(fields.get(name) for name in ("nodes", "start", "end")):
        raise WrongCall("name a job with --job ID, or a window with --nodes and --start")
    try:
        return Lookup(job_id=STATIC if job is None else job, **fields)
    except ValidationError as error:
        raise WrongCall(first_problem(error).replace("job_id", "--job")) from error


def start_logging(*, dated: bool = False, quiet: bool = False) -> None:
    logging.basicConfig(level=logging.WARNING, format=("%(asctime)s " if dated else "") + "attribution: %(message)s")
    for name in ("gpu_attribution", "uvicorn.access"):
        logging.getLogger(name).setLevel(logging.WARNING if quiet else logging.INFO)
