"""Finds that NCCL took a slower path than the hardware offers."""

from collections.abc import Iterator, Sequence
from itertools import chain

from gpu_attribution.engine import Diagnosis, Evidence, Finding, Timeline
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.text.wording import printable
from gpu_attribution.rules.findings.racks import find_topology, job_slices
from gpu_attribution.rules.findings.speed.equipment import Equipment
from gpu_attribution.rules.findings.speed.nccl_log import NoteIndex, NoteLine, index_notes, nodes_in, pick_quotes


@check
def socket_fallback(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """Reports that NCCL connects nodes over TCP sockets, unless something shows that they have no RDMA."""
    notes = index_notes(job)
    channels = notes.find("nccl-via-host-memory", network="Socket")
    sockets = notes.find("nccl-network", network="Socket") + channels
    if not (sockets and _may_span_nodes(job)):
        return
    # NCCL also picks a network when the job will never send over it.
    logging_nodes = nodes_in(notes.find("nccl-network"))
    nodes = notes.largest_communicator("nodes") or max(len(job.workload.nodes), len(logging_nodes))
    if not channels and (nodes <= 1 or notes.uses_multi_node_nvlink()):
        return
    rdma = Equipment(job, diagnosis).rdma()
    if rdma.present is False:
        return
    forced_by = _set_to(notes, "NCCL_IB_DISABLE", "1") + _set_to(notes, "NCCL_NET", "Socket")
    no_device = notes.find("nccl-no-rdma-device")
    summary = "NCCL fell back to TCP sockets between nodes, "
    summary += "although they have RDMA" if rdma.present else "which is several times slower than RDMA, if they have it"
    if no_device and not forced_by:
        summary += ": it found no RDMA device"
    yield _transport_finding(
        summary,
        nodes_in(sockets),
        pick_quotes(sockets, forced_by, no_device, [rdma.evidence]),
        forced_by,
        fix="Let the job see the RDMA devices: /dev/infiniband and the rdma-core libraries in its container, or the "
        "fabric's NCCL plugin. Check that NCCL_IB_HCA names ports that exist and are up.",
        expect="it should say `Using network IB`, or name the plugin, and no channel should go via NET/Socket.",
    )


@check
def gpudirect_off(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """Reports that NCCL copies its RDMA traffic through host memory, instead of using GPUDirect."""
    notes = index_notes(job)
    direct_channels = notes.find("nccl-via-gpudirect")
    any_direct = direct_channels or notes.find("nccl-rings-connected", gdr="1")
    # Before Ampere, NCCL sends through host memory by design, while it receives directly.
    copied = [
        line
        for line in notes.find("nccl-via-host-memory")
        if line.fields["network"] != "Socket" and (line.fields["direction"] == "receive" or not any_direct)
    ]
    rings, disabled = notes.find("nccl-rings-connected", gdr="0"), notes.find("nccl-gpudirect-disabled")
    # NCCL's summary lines decide only if no channel shows how the traffic goes.
    summaries_count = not (direct_channels or notes.find("nccl-network", network="Socket")) and _may_span_nodes(job)
    if not (copied or (summaries_count and (rings or (disabled and not any_direct)))):
        return
    forced_by = _set_to(notes, "NCCL_NET_GDR_LEVEL", "0", "LOC") + _set_to(notes, "NCCL_NET_GDR_READ", "0")
    extent = "on some of NCCL's connections" if direct_channels else "for NCCL"
    yield _transport_finding(
        f"GPUDirect RDMA is off {extent}, so traffic between nodes is copied through host memory",
        # Every rank prints "GDR 0" if any one rank lacks GPUDirect, so that line names no node.
        nodes_in(copied or disabled),
        pick_quotes(copied or rings or disabled, rings, disabled, forced_by),
        forced_by,
        fix="Load nvidia-peermem, or use the open driver with DMA-BUF. Give each GPU a NIC on its own PCIe switch: "
        "check NCCL_IB_HCA against `nvidia-smi topo -m`, and in a virtual machine the topology file.",
        expect="channels via NET should end in /GDRDMA, and `Connected all rings` should say GDR 1.",
    )


@check
def shared_memory_despite_nvlink(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """Reports that the GPUs of one node communicate through host memory, although they have NVLink."""
    notes = index_notes(job)
    channels = notes.find("nccl-via-shared-memory")
    if not channels:
        return
    equipment = Equipment(job, diagnosis)
    needless = [line for line in channels if equipment.nvlink(line.node).present]
    if not needless:
        return
    forced_by = _set_to(notes, "NCCL_P2P_DISABLE", "1") + _set_to(notes, "NCCL_P2P_LEVEL", "0", "LOC")
    yield _transport_finding(
        "NCCL joins GPUs of one node through shared host memory, although they have NVLink",
        nodes_in(needless),
        pick_quotes(needless, forced_by, [equipment.nvlink(needless[0].node).evidence]),
        forced_by,
        fix="Let every rank see all of its node's GPUs, in one container: no --gpus-per-task or --gpu-bind, which hide "
        "the others. Then check the links with `nvidia-smi nvlink --status`.",
        expect="channels within a node should go via P2P, and none via SHM.",
    )


@check
def nvlink_unused_in_rack(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """Reports that nodes of one NVLink domain communicate over the network, since no communicator of the job has
    multi-node NVLink."""
    notes = index_notes(job)
    without = [line for line in notes.find("nccl-communicator-shape", mnnvl="0") if int(line.fields["nodes"]) > 1]
    if _may_span_nodes(job):
        without += notes.find("nccl-nvlink-clique", mnnvl="0")
    if not without or notes.uses_multi_node_nvlink():
        return
    domains, topology = notes.nvlink_domains(), find_topology(job)
    sharing = list(chain.from_iterable(lines for lines in domains.values() if len(nodes_in(lines)) > 1))
    rack_mates = nodes_in(sharing)
    if topology and not rack_mates:
        rack_mates = tuple(chain.from_iterable(nodes for nodes in job_slices(job, topology).values() if len(nodes) > 1))
    racks_unknown = not domains and topology is None and Equipment(job, diagnosis).in_nvlink_racks
    if not (rack_mates or racks_unknown):
        return
    forced_by = _set_to(notes, "NCCL_MNNVL_ENABLE", "0") + _set_to(notes, "NCCL_CUMEM_ENABLE", "0")
    where = "nodes of one NVLink domain" if rack_mates else "these rack-scale nodes, even where they share a rack"
    yield _transport_finding(
        f"NCCL does not use NVLink between {where}, and sends over the network instead",
        rack_mates,
        pick_quotes(without, sharing, forced_by),
        forced_by,
        fix="Check that the job has an IMEX channel (/dev/nvidia-caps-imex-channels), and that `nvidia-smi -q` shows "
        "every GPU's fabric state as Completed.",
        expect="it should say MNNVL 1, and channels between trays should go via P2P/MNNVL.",
    )


def _may_span_nodes(job: Timeline) -> bool:
    return (index_notes(job).largest_communicator("nodes") or len(job.workload.nodes)) != 1


def _set_to(notes: NoteIndex, name: str, *values: str) -> list[NoteLine]:
    wanted = {value.lower() for value in values}
    return [line for line in notes.setting(name) if line.fields["value"].lower() in wanted]


def _transport_finding(
    summary: str,
    nodes: tuple[str, ...],
    evidence: tuple[Evidence, ...],
    forced_by: Sequence[NoteLine],
    *,
    fix: str,
    expect: str,
) -> Finding:
    """If one of the settings in `forced_by` chose the slow path, the fix is to unset it."""
    if forced_by:
        name, value = forced_by[0].fields["name"], forced_by[0].fields["value"]
        summary += f": {name}={value} is set"
        fix = f"Unset {name}; if it was set to get around a fault, repair that first."
    return Finding(
        id="perf.nccl_transport",
        summary=printable(f"{summary}."),
        nodes=nodes,
        evidence=evidence,
        fix=fix,
        confirm=f"Run again with NCCL_DEBUG=INFO: {expect}",
    )
