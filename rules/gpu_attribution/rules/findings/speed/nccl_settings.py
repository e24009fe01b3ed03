"""Finds NCCL settings that slow a job: too few queue pairs for a fast fabric, and a topology file that was lost.

Having no topology file at all is normal.
"""

from collections.abc import Iterator, Sequence

from gpu_attribution.engine import Diagnosis, Evidence, Finding, Timeline
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.model.sections import NcclSetup, Setting
from gpu_attribution.engine.text.wording import listed, natural_order, printable
from gpu_attribution.rules.findings.speed.equipment import Equipment, Fabric, NodeFacts, collect_node_facts
from gpu_attribution.rules.findings.speed.formatting import format_bandwidth
from gpu_attribution.rules.findings.speed.nccl_log import (
    NcclTestRun,
    index_notes,
    nccl_test_runs,
    nodes_in,
    pick_quotes,
)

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

TOPOLOGY_VARIABLE = "NCCL_TOPO_FILE"
_DEFAULT_PATH = "/var/run/nvidia-topologyd/virtualTopology.xml"
_CONNECTION_NOTES = (
    "nccl-communicator-shape",
    "nccl-rings-connected",
    "nccl-via-p2p",
    "nccl-via-gpudirect",
    "nccl-via-host-memory",
    "nccl-via-shared-memory",
)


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


@check
def topology_file_missing(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """Reports that NCCL could not open its topology file, or that the job's container lacks a file which the host or
    another run has."""
    if finding := _unreadable_file(job) or _missing_in_container(job) or _unset_in_some_logs(job):
        yield finding


def topology_file_finding(symptom: str, path: str, nodes: Sequence[str], evidence: tuple[Evidence, ...]) -> Finding:
    return Finding(
        id="perf.nccl_topology_file",
        summary=printable(
            f"{symptom}. NCCL then relies on the topology that it detects, which in a virtual machine can make "
            "collectives several times slower."
        ),
        nodes=tuple(sorted(set(nodes), key=natural_order)),
        evidence=evidence,
        fix=printable(f"Mount {path} into the job's container on every node, and set {TOPOLOGY_VARIABLE} to it there."),
        confirm="Run nccl-tests inside the container with NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,ENV,GRAPH: it should "
        "say `Loading topology file`, and reach the bus bandwidth that it does on the host.",
    )


def _unreadable_file(job: Timeline) -> Finding | None:
    notes = index_notes(job)
    failures, settings = notes.find("nccl-topology-file-unread"), notes.setting(TOPOLOGY_VARIABLE)
    # NCCL tries its default path on every host, and most have no file there.
    if all(line.fields["value"] != _DEFAULT_PATH for line in settings):
        failures = [line for line in failures if line.fields["path"] != _DEFAULT_PATH]
    if not failures:
        return None
    path, reason = failures[0].fields["path"], failures[0].fields["reason"].lower()
    symptom = f"NCCL could not open its topology file {path} ({reason})"
    return topology_file_finding(symptom, path, nodes_in(failures), pick_quotes(failures, settings))


def _missing_in_container(job: Timeline) -> Finding | None:
    affected = [(node, lack) for node in collect_node_facts(job) if (lack := _what_container_lacks(node))]
    if not affected:
        return None
    first, (symptom, path) = affected[0]
    evidence = tuple(side.evidence for side in (first.container, first.host) if side)
    return topology_file_finding(symptom, path, [node.node for node, _ in affected if node.node], evidence)


def _what_container_lacks(node: NodeFacts) -> tuple[str, str] | None:
    """Returns a sentence on what is missing, and the file's path."""
    container, host = node.container, node.host
    if not container:
        return None
    if path := container.variables.get(TOPOLOGY_VARIABLE):
        unreadable = container.topology_file_readable is False
        return (f"{TOPOLOGY_VARIABLE} names {path}, which the container cannot read", path) if unreadable else None
    if not host or container.default_topology_readable:
        return None
    path = host.variables.get(TOPOLOGY_VARIABLE)
    if path and host.topology_file_readable is not False:
        return f"{TOPOLOGY_VARIABLE} is {path} on the host, but is not set in the container", path
    if host.default_topology_readable:
        return f"The host has {_DEFAULT_PATH}, but the container does not", _DEFAULT_PATH
    return None


def _unset_in_some_logs(job: Timeline) -> Finding | None:
    """NCCL started without the variable somewhere, although another log, node or the host's capture has it."""
    notes = index_notes(job)
    settings = notes.setting(TOPOLOGY_VARIABLE)
    hosts = [node.host for node in collect_node_facts(job) if node.host and node.host.topology_file_readable]
    if "nccl-setting" in notes.truncated or not (settings or hosts):
        return None
    with_file = {(line.source.log, line.node) for line in (*settings, *notes.find("nccl-topology-file-read"))}
    started = {(line.source.log, line.node) for line in notes.find("nccl-network")}
    without_file = {(log, node) for log, node in started - with_file if (log, None) not in with_file}
    # NCCL reads the file before it connects anything, so a log that ends earlier proves nothing.
    connections = [line for name in _CONNECTION_NOTES for line in notes.find(name)]
    lacking = [line for line in connections if (line.source.log, line.node) in without_file]
    if not lacking:
        return None
    if not settings:
        path, where = hosts[0].variables[TOPOLOGY_VARIABLE], "on the host"
    elif settings[0].source.log == lacking[0].source.log:
        path, where = settings[0].fields["value"], f"on {listed(nodes_in(settings))}"
    else:
        path, where = settings[0].fields["value"], f"in {settings[0].source.name}"
    symptom = f"{TOPOLOGY_VARIABLE} is {path} {where}, but NCCL started without it in {lacking[0].source.name}"
    evidence = pick_quotes(settings or [hosts[0].evidence], lacking)
    return topology_file_finding(symptom, path, nodes_in(lacking), evidence)
