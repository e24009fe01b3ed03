"""Notes what the hardware reported, and holds it against what it reported before."""

from gpu_attribution.rules.findings.history import citing, devices, record
from gpu_attribution.rules.parts import Part

PARTS: tuple[Part, ...] = (
    record.READER,
    citing.one_gpu_fails_different_users,
    devices.device_events,
    citing.earlier_errors_of_the_gpu,
    citing.node_with_a_record,
)
