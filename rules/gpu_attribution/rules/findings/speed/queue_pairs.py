"""One queue pair for each connection may be too few to fill a fast fabric. Only a trial can tell."""

from collections.abc import Iterator

from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Diagnosis, Finding
from gpu_attribution.engine.model.sections import Evidence, NcclSetup
from gpu_attribution.engine.text.wording import printable
from gpu_attribution.rules.findings.speed.equipment import Equipment, Fabric
from gpu_attribution.rules.findings.speed.formatting import describe_test, format_bandwidth
from gpu_attribution.rules.findings.speed.nccl_log import quotes
from gpu_attribution.rules.findings.speed.nccl_tests import Run, runs_of

VARIABLE = "NCCL_IB_QPS_PER_CONNECTION"
# Each of these explains poor bandwidth by itself.
_OTHER_REASONS = ("perf.nccl_transport", "perf.nccl_topology_file", "perf.straggler", "perf.nvlink_degraded")
_FAST_GIGABITS = 200
_POOR = 0.7
# A message fills the fabric only if it is large in all, and for each rank.
_LARGE, _LARGE_FOR_A_RANK = 255 * 2**20, 2 * 2**20
# These spread over all of a node's NICs. In the others, one rank's NIC is the limit.
_RINGS = ("all_reduce", "all_gather", "reduce_scatter")
# GB/s that a ring reaches within a node, about.
_NVLINK_LIMITS, _OLDER_NVLINK_LIMIT = {"B200": 680, "B300": 680, "H100": 360, "H200": 360}, 220


@check
def too_few_queue_pairs(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """With one queue pair, large messages between nodes reach under 70% of a fast fabric's rate. A trial is advised."""
    setup = diagnosis.performance and diagnosis.performance.nccl
    if not setup or not (one := shows_one_queue_pair(setup)) or has_another_reason(diagnosis):
        return
    equipment = Equipment(job, diagnosis)
    runs = [run for run in runs_of(job) if _crosses_the_fabric(run, setup)]
    if not runs or not (fabric := equipment.fabric()) or fabric.gigabits < _FAST_GIGABITS:
        return
    # The best of the widest runs: one that did well shows that one queue pair can.
    run = max(runs, key=lambda run: (len(run.nodes), run.largest.bus / _possible(run, fabric, equipment.gpu_model)))
    if run.largest.bus >= _POOR * (possible := _possible(run, fabric, equipment.gpu_model)):
        return
    limit = (
        f"{fabric.gigabits:g} Gb/s ports allow"
        if fabric.evidence
        else f"even {fabric.gigabits:g} Gb/s ports would allow"
    )
    test = describe_test(run.collective, len(run.hosts), run.largest.message_bytes)
    what = f"{test} reaches {format_bandwidth(run.largest.bus)}, where {limit} about {format_bandwidth(possible)}"
    yield queue_pair_trial(what, "4", quotes([run.largest.evidence], [one], [fabric.evidence]))


def shows_one_queue_pair(setup: NcclSetup) -> Evidence | None:
    """NCCL names the variable only if it is set, and the default is 1. Other networks than verbs ignore it."""
    if not all(network.startswith("IB") for network in setup.networks):
        return None
    setting = next((each for each in setup.settings if each.name == VARIABLE), None)
    return setup.logged if setting is None else setting.evidence if setting.value == "1" else None


def has_another_reason(diagnosis: Diagnosis) -> bool:
    return any(finding.id in _OTHER_REASONS for finding in diagnosis.findings)


def queue_pair_trial(what: str, count: str, evidence: tuple[Evidence, ...]) -> Finding:
    return Finding(
        id="perf.nccl_queue_pairs",
        summary=printable(
            f"{what}. NCCL has one queue pair for each connection, which may be too few for this fabric."
        ),
        evidence=evidence,
        fix=printable(
            f"Try {VARIABLE}={count} in one trial run of this job. Do not set it for the whole cluster: on other "
            "fabrics and workloads it only costs CPU time."
        ),
        confirm="Run with and without it on the same nodes, and compare the two with `attribution diagnose "
        "--baseline`. Keep it only if bus bandwidth or step time improves.",
    )


def _crosses_the_fabric(run: Run, setup: NcclSetup) -> bool:
    within_a_rack = "P2P/MNNVL" in setup.transports and (setup.nvlink_domains or 1) == 1
    if within_a_rack and not any(transport.startswith("NET/") for transport in setup.transports):
        return False
    return len(run.nodes) > 1 and run.largest.message_bytes >= max(_LARGE, _LARGE_FOR_A_RANK * len(run.hosts))


def _possible(run: Run, fabric: Fabric, gpu_model: str) -> float:
    """GB/s of bus bandwidth."""
    gpus = len(run.hosts) // len(run.nodes)
    adapters = min(gpus, fabric.ports or gpus)
    if run.collective not in _RINGS:
        return fabric.gigabits / 8 * adapters / gpus
    limit = next((limit for model, limit in _NVLINK_LIMITS.items() if model in gpu_model), _OLDER_NVLINK_LIMIT)
    return min(fabric.gigabits / 8 * adapters, limit)
