"""Reads Flight Recorder dumps, and finds the ranks that the others wait for."""

from gpu_attribution.rules.domains.dumps.verdicts import incomplete_dumps, waits_in_the_dumps
from gpu_attribution.rules.parsers.dumps.reader import FLIGHT_RECORDER
from gpu_attribution.rules.parts import Part

PARTS: tuple[Part, ...] = (FLIGHT_RECORDER, waits_in_the_dumps, incomplete_dumps)
