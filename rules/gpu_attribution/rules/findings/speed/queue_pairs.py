"""Suggests more queue pairs when one for each connection may be too few to fill a fast fabric."""

from collections.abc import Iterator

from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Diagnosis, Finding
from gpu_attribution.engine.model.sections import Evidence, NcclSetup, Setting
from gpu_attribution.engine.text.wording import printable
from gpu_attribution.rules.findings.speed.equipment import Equipment, Fabric
from gpu_attribution.rules.findings.speed.formatting import format_bandwidth
from gpu_attribution.rules.findings.speed.nccl_log import pick_quotes
from gpu_attribution.rules.findings.speed.nccl_tests import NcclTestRun, nccl_test_runs

QUEUE_PAIRS_VARIABLE = "NCCL_IB_QPS_PER_CONNECTION"
# Each of these findings explains poor bandwidth by itself.
_OTHER_REASONS = ("perf.nccl_transport", "perf.nccl_topology_file", "perf.straggler", "perf.nvlink_degraded")
_MIN_GIGABITS = 200
_MIN_SHARE_OF_LINE_RATE = 0.7
# A message fills the fabric only if it is large both in total and for each rank.
_MIN_MESSAGE_BYTES, _MIN_BYTES_PER_RANK = 255 * 2**20, 2 * 2**20
# These collectives use all of a node's NICs at once. In the others, one rank's NIC is the limit.
_RING_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")
# The approximate bus bandwidth, in GB/s, that a ring reaches within one node.
_NVLINK_LIMITS, _OLDER_NVLINK_LIMIT = {"B200": 680, "B300": 680, "H100": 360, "H200": 360}, 220


@check
def too_few_queue_pairs(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """Advises a trial of more queue pairs, if NCCL has one and large messages between nodes reach under 70% of a fast
    fabric's rate."""
    setup = diagnosis.performance and diagnosis.performance.nccl
    one_queue_pair = setup and evidence_of_one_queue_pair(setup)
    if not (setup and one_queue_pair) or has_another_reason(diagnosis):
        return
    runs = [run for run in nccl_test_runs(job) if _loads_the_fabric(run, setup)]
    equipment = Equipment(job, diagnosis)
    fabric = equipment.fabric() if runs else None
    if not fabric or fabric.gigabits < _MIN_GIGABITS:
        return
    # Judge the best of the widest runs, since one good run shows that one queue pair is enough.
    run = max(runs, key=lambda run: (len(run.nodes), run.largest.bus / _line_rate(run, fabric, equipment.gpu_model)))
    possible = _line_rate(run, fabric, equipment.gpu_model)
    if run.largest.bus >= _MIN_SHARE_OF_LINE_RATE * possible:
        return
    ports = f"{fabric.gigabits:g} Gb/s ports"
    limit = f"{ports} allow" if fabric.evidence else f"even {ports} would allow"
    symptom = f"{run.describe()}, where {limit} about {format_bandwidth(possible)}"
    evidence = pick_quotes([run.quote(run.largest)], [one_queue_pair], [fabric.evidence])
    yield queue_pair_finding(symptom, "4", evidence)


def evidence_of_one_queue_pair(setup: NcclSetup) -> Evidence | None:
    """NCCL logs the variable only if it is set, and its default is 1. Only InfiniBand verbs use it."""
    if not all(network.startswith("IB") for network in setup.networks):
        return None
    setting = find_setting(setup, QUEUE_PAIRS_VARIABLE)
    if setting is None:
        return setup.logged
    return setting.evidence if setting.value == "1" else None


def find_setting(setup: NcclSetup, name: str) -> Setting | None:
    return next((setting for setting in setup.settings if setting.name == name), None)


def has_another_reason(diagnosis: Diagnosis) -> bool:
    return any(finding.id in _OTHER_REASONS for finding in diagnosis.findings)


def queue_pair_finding(symptom: str, count: str, evidence: tuple[Evidence, ...]) -> Finding:
    summary = f"{symptom}. NCCL has one queue pair for each connection, which may be too few for this fabric."
    return Finding(
        id="perf.nccl_queue_pairs",
        summary=printable(summary),
        evidence=evidence,
        fix=printable(
            f"Try {QUEUE_PAIRS_VARIABLE}={count} in one trial run of this job. Do not set it for the whole cluster: on "
            "other fabrics and workloads it only costs CPU time."
        ),
        confirm="Run with and without it on the same nodes, and compare the two with `attribution diagnose "
        "--baseline`. Keep it only if bus bandwidth or step time improves.",
    )


def _loads_the_fabric(run: NcclTestRun, setup: NcclSetup) -> bool:
    within_a_rack = "P2P/MNNVL" in setup.transports and (setup.nvlink_domains or 1) == 1
    if within_a_rack and not any(transport.startswith("NET/") for transport in setup.transports):
        return False
    min_bytes = max(_MIN_MESSAGE_BYTES, _MIN_BYTES_PER_RANK * len(run.hosts))
    return len(run.nodes) > 1 and run.largest.message_bytes >= min_bytes


def _line_rate(run: NcclTestRun, fabric: Fabric, gpu_model: str) -> float:
    """The bus bandwidth, in GB/s, that the hardware allows for this run."""
    gpus = len(run.hosts) // len(run.nodes)
    adapters = min(gpus, fabric.ports or gpus)
    if run.collective not in _RING_COLLECTIVES:
        return fabric.gigabits / 8 * adapters / gpus
    limit = next((limit for model, limit in _NVLINK_LIMITS.items() if model in gpu_model), _OLDER_NVLINK_LIMIT)
    return min(fabric.gigabits / 8 * adapters, limit)
