"""The orchestrator: scopes a job, collects its evidence and runs the engine. Names outside `__all__` are private."""

from gpu_attribution.blueprint.core.connectors import Attempt, BackendError, Collector, Output, Request, Scheduler
from gpu_attribution.blueprint.diagnosis.from_files import diagnose

__all__ = ["Attempt", "BackendError", "Collector", "Output", "Request", "Scheduler", "diagnose"]
