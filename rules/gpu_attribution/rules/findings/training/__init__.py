"""Says how much of an attempt was useful work."""

from gpu_attribution.rules.findings.training.goodput import useful_work
from gpu_attribution.rules.parts import Part

PARTS: tuple[Part, ...] = (useful_work,)
