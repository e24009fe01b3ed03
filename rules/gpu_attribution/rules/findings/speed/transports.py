"""NCCL took a slower path than the hardware offers."""

from collections.abc import Iterator, Sequence

from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Diagnosis, Finding
from gpu_attribution.engine.model.sections import Evidence
from gpu_attribution.engine.text.wording import printable
from gpu_attribution.rules.findings.racks.domains import slices_of, topology_of
from gpu_attribution.rules.findings.speed.equipment import Equipment
from gpu_attribution.rules.findings.speed.nccl_log import Notes, Said, nodes_in, notes_of, quotes

_RERUN = "Run again with NCCL_DEBUG=INFO:"


@check
def socket_fallback(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """NCCL joins nodes by TCP sockets, and nothing shows that they lack RDMA."""
    notes = notes_of(job)
    if not (sockets := over_sockets(job)) or (rdma := Equipment(job, diagnosis).rdma()).present is False:
        return
    forced = _set(notes, "NCCL_IB_DISABLE", "1") + _set(notes, "NCCL_NET", "Socket")
    blind = notes.of("nccl-no-rdma-device")
    tail = "although they have RDMA" if rdma.present else "which is several times slower than RDMA, if they have it"
    yield _finding(
        f"NCCL fell back to TCP sockets between nodes, {tail}"
        + _because(forced, "it found no RDMA device" if blind else ""),
        nodes_in(sockets),
        quotes(sockets, forced, blind, [rdma.evidence]),
        _unset(forced)
        or "Let the job see the RDMA devices: /dev/infiniband and the rdma-core libraries in its container, or the "
        "fabric's NCCL plugin. Check that NCCL_IB_HCA names ports that exist and are up.",
        f"{_RERUN} it should say `Using network IB`, or name the plugin, and no channel should go via NET/Socket.",
    )


@check
def gpudirect_off(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """NCCL's RDMA traffic is copied through host memory."""
    notes = notes_of(job)
    direct = notes.of("nccl-via-gpudirect") + notes.of("nccl-rings-connected", gdr="1")
    # Before Ampere, NCCL sends through host memory by design, while it receives directly.
    copied = [
        said
        for said in notes.of("nccl-via-host-memory")
        if said.fields["network"] != "Socket" and (said.fields["direction"] == "receive" or not direct)
    ]
    rings, disabled = notes.of("nccl-rings-connected", gdr="0"), notes.of("nccl-gpudirect-disabled")
    hinted = not notes.of("nccl-via-gpudirect") and not notes.of("nccl-network", network="Socket")
    if not copied and not (hinted and _may_span_nodes(job) and (rings or (disabled and not direct))):
        return
    forced = _set(notes, "NCCL_NET_GDR_LEVEL", "0", "LOC") + _set(notes, "NCCL_NET_GDR_READ", "0")
    extent = "on some of NCCL's connections" if notes.of("nccl-via-gpudirect") else "for NCCL"
    yield _finding(
        f"GPUDirect RDMA is off {extent}, so traffic between nodes is copied through host memory" + _because(forced),
        # Every rank prints "GDR 0" if any one lacks it, so that line names no node.
        nodes_in(copied or disabled),
        quotes(copied or rings or disabled, rings, disabled, forced),
        _unset(forced)
        or "Load nvidia-peermem, or use the open driver with DMA-BUF. Give each GPU a NIC on its own PCIe switch: "
        "check NCCL_IB_HCA against `nvidia-smi topo -m`, and in a virtual machine the topology file.",
        f"{_RERUN} channels via NET should end in /GDRDMA, and `Connected all rings` should say GDR 1.",
    )


@check
def shared_memory_despite_nvlink(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """GPUs of one node talk through host memory, although they have NVLink."""
    notes = notes_of(job)
    if not (every := notes.of("nccl-via-shared-memory")):
        return
    equipment = Equipment(job, diagnosis)
    if not (shared := [said for said in every if equipment.nvlink(said.node).present]):
        return
    forced = _set(notes, "NCCL_P2P_DISABLE", "1") + _set(notes, "NCCL_P2P_LEVEL", "0", "LOC")
    yield _finding(
        "NCCL joins GPUs of one node through shared host memory, although they have NVLink" + _because(forced),
        nodes_in(shared),
        quotes(shared, forced, [equipment.nvlink(shared[0].node).evidence]),
        _unset(forced)
        or "Let every rank see all of its node's GPUs, in one container: no --gpus-per-task or --gpu-bind, which hide "
        "the others. Then check the links with `nvidia-smi nvlink --status`.",
        f"{_RERUN} channels within a node should go via P2P, and none via SHM.",
    )


@check
def nvlink_unused_in_rack(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """Nodes of one NVLink domain talk over the network: no communicator of the job has multi-node NVLink."""
    notes = notes_of(job)
    without = [said for said in notes.of("nccl-communicator-shape", mnnvl="0") if int(said.fields["nodes"]) > 1]
    without += notes.of("nccl-nvlink-clique", mnnvl="0") if _may_span_nodes(job) else []
    if not without or uses_multi_node_nvlink(notes):
        return
    domains = notes.nvlink_domains()
    sharing = [said for lines in domains.values() if len(nodes_in(lines)) > 1 for said in lines]
    together = nodes_in(sharing) or _in_one_rack(job)
    unplaced = not domains and topology_of(job) is None and Equipment(job, diagnosis).in_nvlink_racks
    if not (together or unplaced):
        return
    forced = _set(notes, "NCCL_MNNVL_ENABLE", "0") + _set(notes, "NCCL_CUMEM_ENABLE", "0")
    where = "nodes of one NVLink domain" if together else "these rack-scale nodes, even where they share a rack"
    yield _finding(
        f"NCCL does not use NVLink between {where}, and sends over the network instead" + _because(forced),
        together,
        quotes(without, sharing, forced),
        _unset(forced)
        or "Check that the job has an IMEX channel (/dev/nvidia-caps-imex-channels), and that `nvidia-smi -q` shows "
        "every GPU's fabric state as Completed.",
        f"{_RERUN} it should say MNNVL 1, and channels between trays should go via P2P/MNNVL.",
    )


def uses_multi_node_nvlink(notes: Notes) -> bool:
    names = ("nccl-communicator-shape", "nccl-nvlink-clique")
    return bool(notes.of("nccl-via-mnnvl")) or any(notes.of(name, mnnvl="1") for name in names)


def over_sockets(job: Timeline) -> list[Said]:
    """NCCL picks a network even where one node, or one NVLink domain, never sends over it."""
    notes = notes_of(job)
    chosen, channels = notes.of("nccl-network", network="Socket"), notes.of("nccl-via-host-memory", network="Socket")
    if not _may_span_nodes(job):
        return []
    several = (notes.most("nodes") or max(len(job.workload.nodes), len(nodes_in(notes.of("nccl-network"))))) > 1
    return chosen + channels if channels or (several and not uses_multi_node_nvlink(notes)) else []


def _may_span_nodes(job: Timeline) -> bool:
    return (notes_of(job).most("nodes") or len(job.workload.nodes)) != 1


def _in_one_rack(job: Timeline) -> tuple[str, ...]:
    topology = topology_of(job)
    slices = slices_of(job, topology).values() if topology else ()
    return tuple(node for nodes in slices if len(nodes) > 1 for node in nodes)


def _set(notes: Notes, name: str, *values: str) -> list[Said]:
    wanted = {value.lower() for value in values}
    return [said for said in notes.setting(name) if said.fields["value"].lower() in wanted]


def _because(forced: Sequence[Said], otherwise: str = "") -> str:
    if forced:
        return f": {forced[0].fields['name']}={forced[0].fields['value']} is set."
    return f": {otherwise}." if otherwise else "."


def _unset(forced: Sequence[Said]) -> str | None:
    if not forced:
        return None
    return f"Unset {forced[0].fields['name']}; if it was set to get around a fault, repair that first."


def _finding(summary: str, nodes: tuple[str, ...], evidence: tuple[Evidence, ...], fix: str, confirm: str) -> Finding:
    return Finding(
        id="perf.nccl_transport",
        summary=printable(summary),
        nodes=nodes,
        evidence=evidence,
        fix=fix,
        confirm=confirm,
    )
