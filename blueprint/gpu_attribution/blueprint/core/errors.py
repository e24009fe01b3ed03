"""Errors of the service, whose message is written for the user."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gpu_attribution.engine.errors import InputError, WrongCall

if TYPE_CHECKING:  # pydantic is slow to import
    from pydantic import ValidationError


class UnknownJob(WrongCall):
    """The scheduler has no such job, or the job no such attempt."""


class Parked(InputError):
    """The workers failed at every try to diagnose a job."""


class ConfigError(InputError):
    """The configuration cannot be used."""


class StoreError(InputError):
    """The database cannot be used."""


def first_problem(error: "ValidationError") -> str:
    return describe_problem(error.errors()[0])


def describe_problem(details: Mapping[str, Any]) -> str:
    """Words one of pydantic's errors. The value is left out, because it may be a secret."""
    problem = details["msg"].removeprefix("Value error, ").replace("Input should", "should")
    problem = {"extra_forbidden": "unknown key", "missing": "is missing"}.get(details["type"], problem)
    return ": ".join(filter(None, (".".join(map(str, details["loc"])), problem)))
