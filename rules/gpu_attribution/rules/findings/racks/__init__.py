"""Places an attempt among the NVLink domains."""

from gpu_attribution.rules.findings.racks.blast import blast_radius, rack_echoes
from gpu_attribution.rules.findings.racks.formats import READER
from gpu_attribution.rules.findings.racks.spread import nvlink_domains, scattered_job
from gpu_attribution.rules.parts import Part

PARTS: tuple[Part, ...] = (READER, rack_echoes, nvlink_domains, scattered_job, blast_radius)
