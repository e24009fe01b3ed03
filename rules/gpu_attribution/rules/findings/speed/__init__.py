"""Says how fast a job ran, and what in its own log made it slow."""

from gpu_attribution.rules.findings.speed import transports
from gpu_attribution.rules.findings.speed.nccl_tests import NCCL_TESTS
from gpu_attribution.rules.findings.speed.queue_pairs import too_few_queue_pairs
from gpu_attribution.rules.findings.speed.regression import step_time_regression
from gpu_attribution.rules.findings.speed.slow_nodes import straggler_by_nccl_tests
from gpu_attribution.rules.findings.speed.stragglers import straggler_by_megatron, straggler_by_steps
from gpu_attribution.rules.findings.speed.summary import measure_performance
from gpu_attribution.rules.findings.speed.topology_file import topology_file_missing
from gpu_attribution.rules.findings.speed.topology_xml import TOPOLOGY_XML
from gpu_attribution.rules.parts import Part

PARTS: tuple[Part, ...] = (
    NCCL_TESTS,
    TOPOLOGY_XML,
    measure_performance,
    transports.socket_fallback,
    transports.gpudirect_off,
    transports.shared_memory_despite_nvlink,
    transports.nvlink_unused_in_rack,
    topology_file_missing,
    straggler_by_steps,
    straggler_by_megatron,
    straggler_by_nccl_tests,
    step_time_regression,
    too_few_queue_pairs,
)
