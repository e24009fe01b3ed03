"""Says of a job that has not ended whether it is still making progress."""

from gpu_attribution.rules.findings.running.last_writes import LAST_WRITES
from gpu_attribution.rules.findings.running.stalls import progress_so_far, stopped_making_progress
from gpu_attribution.rules.parts import Part

PARTS: tuple[Part, ...] = (LAST_WRITES, stopped_making_progress, progress_so_far)
