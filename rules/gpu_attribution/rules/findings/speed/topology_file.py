"""NCCL's topology file, or the variable that names it, did not reach the job. Having none at all is normal."""

from collections.abc import Iterator, Sequence

from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Diagnosis, Finding
from gpu_attribution.engine.model.sections import Evidence
from gpu_attribution.engine.text.wording import listed, natural_order, printable
from gpu_attribution.rules.findings.hardware.node_facts import NodeFacts, collect_node_facts
from gpu_attribution.rules.findings.speed.nccl_log import nodes_in, notes_of, quotes

VARIABLE = "NCCL_TOPO_FILE"
_DEFAULT_PATH = "/var/run/nvidia-topologyd/virtualTopology.xml"
_CONNECTIONS = (
    "nccl-communicator-shape",
    "nccl-rings-connected",
    "nccl-via-p2p",
    "nccl-via-gpudirect",
    "nccl-via-host-memory",
    "nccl-via-shared-memory",
)


@check
def topology_file_missing(job: Timeline, _: Diagnosis) -> Iterator[Finding]:
    """NCCL could not open its topology file, or the host or another run has one that the job's container lacks."""
    if finding := _unreadable(job) or _lost_in_captures(job) or _unset_in_some_logs(job):
        yield finding


def without_topology(what: str, path: str, nodes: Sequence[str], evidence: tuple[Evidence, ...]) -> Finding:
    return Finding(
        id="perf.nccl_topology_file",
        summary=printable(
            f"{what}. NCCL goes by what it can detect, which in a virtual machine can make collectives several "
            "times slower."
        ),
        nodes=tuple(sorted(set(nodes), key=natural_order)),
        evidence=evidence,
        fix=printable(f"Mount {path} into the job's container on every node, and set {VARIABLE} to it there."),
        confirm="Run nccl-tests inside the container with NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,ENV,GRAPH: it should "
        "say `Loading topology file`, and reach the bus bandwidth that it does on the host.",
    )


def _unreadable(job: Timeline) -> Finding | None:
    notes = notes_of(job)
    # NCCL tries its default path on every host, and most have no file there.
    named = {said.fields["value"] for said in notes.setting(VARIABLE)}
    unread = [
        said
        for said in notes.of("nccl-topology-file-unread")
        if said.fields["path"] != _DEFAULT_PATH or _DEFAULT_PATH in named
    ]
    if not unread:
        return None
    path, reason = unread[0].fields["path"], unread[0].fields["reason"].lower()
    what = f"NCCL could not open its topology file {path} ({reason})"
    return without_topology(what, path, nodes_in(unread), quotes(unread, notes.setting(VARIABLE)))


def _lost_in_captures(job: Timeline) -> Finding | None:
    lost = [(node, loss) for node in collect_node_facts(job) if (loss := _loss(node))]
    if not lost:
        return None
    first, (what, path) = lost[0]
    evidence = tuple(side.evidence for side in (first.container, first.host) if side)
    return without_topology(what, path, [node.node for node, _ in lost if node.node], evidence)


def _loss(node: NodeFacts) -> tuple[str, str] | None:
    """What the container lacks, and the file's path."""
    if not (inside := node.container):
        return None
    if path := inside.variables.get(VARIABLE):
        unreadable = inside.topology_file_readable is False
        return (f"{VARIABLE} names {path}, which the container cannot read", path) if unreadable else None
    if not node.host or inside.default_topology_readable:
        return None
    if (path := node.host.variables.get(VARIABLE)) and node.host.topology_file_readable is not False:
        return f"{VARIABLE} is {path} on the host, but is not set in the container", path
    if node.host.default_topology_readable:
        return f"The host has {_DEFAULT_PATH}, but the container does not", _DEFAULT_PATH
    return None


def _unset_in_some_logs(job: Timeline) -> Finding | None:
    """A run on the host, the host's capture or other nodes show the variable, where NCCL started without it."""
    notes = notes_of(job)
    having = notes.setting(VARIABLE)
    hosts = [node.host for node in collect_node_facts(job) if node.host and node.host.topology_file_readable]
    if "nccl-setting" in notes.cut or not (having or hosts):
        return None
    served = {(said.source.log, said.node) for said in (*having, *notes.of("nccl-topology-file-read"))}
    # NCCL reads the file before it connects anything; a log that ends earlier shows nothing.
    connected = [said for name in _CONNECTIONS for said in notes.of(name)]
    lacking = [said for said in connected if {(said.source.log, said.node), (said.source.log, None)}.isdisjoint(served)]
    started = {(said.source.log, said.node) for said in notes.of("nccl-network")}
    if not (lacking := [said for said in lacking if (said.source.log, said.node) in started]):
        return None
    path = having[0].fields["value"] if having else hosts[0].variables[VARIABLE]
    elsewhere = f"in {having[0].source.name}" if having else "on the host"
    if having and having[0].source.log == lacking[0].source.log:
        elsewhere = f"on {listed(nodes_in(having))}"
    what = f"{VARIABLE} is {path} {elsewhere}, but NCCL started without it in {lacking[0].source.name}"
    return without_topology(what, path, nodes_in(lacking), quotes(having or [hosts[0].evidence], lacking))
