"""The engine, which turns evidence into a diagnosis. It exports the model, and what a site's rule needs.

Names outside `__all__` are private.
"""

from gpu_attribution.engine.correlate.ruleset import Phase, rule
from gpu_attribution.engine.correlate.rulings import (
    Ruling,
    derived,
    doubtful,
    downstream,
    located,
    noted,
    unrelated,
    upheld,
)
from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.errors import InputError, RuleError
from gpu_attribution.engine.model.diagnosis import (
    Action,
    Alternative,
    Coverage,
    Diagnosis,
    Finding,
    Origin,
    Symptom,
    Workload,
)
from gpu_attribution.engine.model.events import Event, Progress
from gpu_attribution.engine.model.inputs import Observation
from gpu_attribution.engine.model.sections import Evidence, Gpu

__all__ = [
    "Action",
    "Alternative",
    "Coverage",
    "Diagnosis",
    "Event",
    "Evidence",
    "Finding",
    "Gpu",
    "InputError",
    "Observation",
    "Origin",
    "Phase",
    "Progress",
    "RuleError",
    "Ruling",
    "Symptom",
    "Timeline",
    "Workload",
    "derived",
    "doubtful",
    "downstream",
    "located",
    "noted",
    "rule",
    "unrelated",
    "upheld",
]
