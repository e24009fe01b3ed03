"""Finds that NCCL's topology file, or the variable that names it, did not reach the job. Having none is normal."""

from collections.abc import Iterator, Sequence

from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Diagnosis, Finding
from gpu_attribution.engine.model.sections import Evidence
from gpu_attribution.engine.text.wording import listed, natural_order, printable
from gpu_attribution.rules.findings.speed.equipment import NodeFacts, collect_node_facts
from gpu_attribution.rules.findings.speed.nccl_log import index_notes, nodes_in, pick_quotes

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
