"""A job's diagnosis with its logs read, as judging its speed takes."""

from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.diagnosis.pipeline import NOT_READ
from gpu_attribution.blueprint.runtime.service import Answer, Service
from gpu_attribution.engine import Diagnosis


def answer_in_full(service: Service, attempt: Attempt, *, refresh: bool = False) -> Answer:
    """As `Service.answer`, but a success that a sweep stored without reading its logs gets a new diagnosis."""
    stored = service.settled(attempt, refresh=refresh)
    return service.answer(attempt, refresh=refresh or bool(stored and is_unread(stored.diagnosis)))


def is_unread(diagnosis: Diagnosis) -> bool:
    return NOT_READ in diagnosis.coverage
