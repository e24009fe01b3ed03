"""Findings from NCCL's INFO lines and from nccl-tests. The logs are synthetic, but for the two public files."""

import pytest

from gpu_attribution.engine.model.inputs import Tuning
from helpers.builders.speed_logs import info, nccl_start, nccl_test, on_speed, setting, the_finding, timeline
from helpers.support import SHARED_DATA, cancelled, diagnose, diagnose_paths, job, needs_shared_data

PAIR = ("gpu-1", "gpu-2")
SOCKETS = {"network": "Socket", "between": "NET/Socket/0"}
NVSWITCH = "NVLS multicast support is available on dev 0"
TOPOLOGY = setting("NCCL_TOPO_FILE", "/opt/topo.xml")
PASSED = job("COMPLETED", nodes="gpu-[1-2]")


def passed(*lines, **files):
    return diagnose({"job.toml": PASSED, "slurm-77.out": list(lines), **files})


def domain(uuid):
    return f"MNNVL busId 0x901000 fabric UUID {uuid} cliqueId 0x7ffe state 3 healthMask 0xaa"


def ibstat(rate, state="Active"):
    port = f"\tPort 1:\n\t\tState: {state}\n\t\tPhysical state: LinkUp\n\t\tRate: {rate}\n\t\tLink layer: InfiniBand\n"
    return "".join(f"CA 'mlx5_{number}'\n\tCA type: MT4129\n\tNumber of ports: 1\n{port}" for number in range(8))


def topo(link):
    rows = [
        f"GPU{row}\t" + "\t".join(" X " if row == column else link for column in range(4)) + "\t0-47"
        for row in range(4)
    ]
    return ["\tGPU0\tGPU1\tGPU2\tGPU3\tCPU Affinity", *rows]


@pytest.mark.parametrize(
    "lines",
    [
        nccl_start(more=[NVSWITCH, TOPOLOGY, "Connected all rings, use ring PXN 0 GDR 1"]),
        nccl_start(network="AWS Libfabric", between="NET/AWS Libfabric/0/GDRDMA", more=["NET/IB : No device found."]),
        nccl_start(["gpu-1"], network="Socket", more=["NET/IB : No device found."]),
        nccl_start(network="Socket", between=None, within="P2P/MNNVL", mnnvl=1, more=[domain("5f.9a")]),
        nccl_start(more=[domain("0.0")]),
        nccl_start(within="SHM/direct/direct"),
        nccl_start(more=["NET/IB : GPU Direct RDMA Disabled for HCA 8 'mlx5_8'"]),
        nccl_start(more=["Channel 01/0 : 0[0] -> 8[0] [send] via NET/IB/0"]),
        nccl_start(
            more=["Could not open XML topology file /var/run/nvidia-topologyd/virtualTopology.xml : No such file"]
        ),
        [*nccl_start(), *nccl_test(PAIR, 370)],
    ],
    ids=["ib", "plugin", "one-node", "one-rack", "no-fabric", "pcie", "spare-nic", "volta", "default-file", "fast"],
)
def test_a_healthy_set_up_is_no_finding(lines):
    diagnosis = passed(*lines)
    assert on_speed(diagnosis) == []
    assert diagnosis.performance.nccl.logged


def test_socket_fallback_names_its_reason():
    diagnosis = passed(
        nccl_start(**SOCKETS, more=[setting("NCCL_IB_DISABLE", 1), "Connected all rings, use ring PXN 0 GDR 0"])
    )
    finding = the_finding(diagnosis, "perf.nccl_transport")
    assert (diagnosis.cause, finding.nodes) == ("none", PAIR)
    assert "TCP sockets" in finding.summary
    assert finding.fix.startswith("Unset NCCL_IB_DISABLE")


def test_sockets_are_judged_by_whether_the_nodes_have_rdma():
    having = passed(nccl_start(**SOCKETS), **{"gpu-1/ibstat.txt": ibstat(400)})
    assert "although they have RDMA" in the_finding(having, "perf.nccl_transport").summary
    assert on_speed(passed(nccl_start(**SOCKETS), nccl_test(PAIR, 2, model="Tesla T4"))) == []


def test_gpudirect_off_names_only_the_node_that_lacks_it():
    lines = [*nccl_start(more=["Connected all rings, use ring PXN 0 GDR 0"])]
    lines = [line.removesuffix("/GDRDMA") if line.startswith("gpu-2") else line for line in lines]
    finding = the_finding(passed(lines), "perf.nccl_transport")
    assert (finding.nodes, "GPUDirect RDMA is off" in finding.summary) == (("gpu-2",), True)


def test_the_rings_line_alone_names_no_node():
    lines = nccl_start(between=None, more=["Connected all rings, use ring PXN 0 GDR 0"])
    assert on_speed(passed(lines)) == [("perf.nccl_transport",)]


def test_lines_that_are_glued_together_name_no_node():
    glued = info("gpu-1", "Trees [0] 1/-1") + " " + info("gpu-2", "Channel 00/0 : 0[0] -> 8[0] [receive] via NET/IB/0")
    assert on_speed(passed(nccl_start(), glued)) == [("perf.nccl_transport",)]


def test_shared_memory_is_a_finding_only_where_nvlink_joins_all_gpus():
    shared = nccl_start(within="SHM/direct/direct")
    assert "shared host memory" in the_finding(passed(shared, info("gpu-1", NVSWITCH)), "perf.nccl_transport").summary
    assert on_speed(passed(shared, **{"gpu-1/topo.txt": topo("NV18")})) == [("perf.nccl_transport", *PAIR)]
    assert on_speed(passed(shared, **{"gpu-1/topo.txt": topo("PHB")})) == []
    assert on_speed(passed(shared, nccl_start(), **{"gpu-1/topo.txt": topo("NV12")})) == []


def test_nvlink_unused_within_a_rack():
    finding = the_finding(
        passed(nccl_start(more=[domain("5f.9a"), setting("NCCL_MNNVL_ENABLE", 0)])), "perf.nccl_transport"
    )
    assert (finding.nodes, "NCCL_MNNVL_ENABLE=0" in finding.summary) == (PAIR, True)
    assert on_speed(passed(nccl_start(), info("gpu-1", domain("5f.9a")), info("gpu-2", domain("77.01")))) == []


def test_a_topology_file_that_cannot_be_opened():
    missing = info("gpu-2", "Could not open XML topology file /opt/topo.xml : No such file or directory")
    finding = the_finding(passed(nccl_start(more=[TOPOLOGY]), missing), "perf.nccl_topology_file")
    assert (finding.nodes, "/opt/topo.xml" in finding.fix) == (("gpu-2",), True)


def test_a_variable_that_the_host_has_and_the_container_lacks():
    diagnosis = diagnose({"host.log": nccl_start(more=[TOPOLOGY]), "container.log": nccl_start()})
    assert "without it in container.log" in the_finding(diagnosis, "perf.nccl_topology_file").summary


@pytest.mark.parametrize(
    ("inside", "expected"),
    [
        (["topology_file=unset"], [("perf.nccl_topology_file", "gpu-1")]),
        (["topology_file=unreadable", "NCCL_TOPO_FILE=/opt/topo.xml"], [("perf.nccl_topology_file", "gpu-1")]),
        (["topology_file=readable", "NCCL_TOPO_FILE=/mnt/topo.xml"], []),
    ],
)
def test_captures_of_the_host_and_the_container(inside, expected):
    def capture(place, *values):
        return ["### attribution capture", "node=gpu-1", f"place={place}", *values, "### end of attribution capture"]

    outside = capture("host", "topology_file=readable", "NCCL_TOPO_FILE=/opt/topo.xml")
    assert on_speed(passed(**{"host.txt": outside, "inside.txt": capture("container", *inside)})) == expected


def test_an_earlier_attempts_set_up_is_not_this_ones():
    assert on_speed(passed(nccl_start(**SOCKETS), cancelled("09:00:00", "JOB REQUEUE"), nccl_start())) == []


def test_one_queue_pair_on_a_fast_fabric_is_advised_as_a_trial():
    diagnosis = passed(nccl_start(), nccl_test(PAIR, 190), **{"gpu-1/ibstat.txt": ibstat(400)})
    finding = the_finding(diagnosis, "perf.nccl_queue_pairs")
    assert "190 GB/s" in finding.summary
    assert "one trial run" in finding.fix
    assert "Do not set it for the whole cluster" in finding.fix


@pytest.mark.parametrize(
    ("lines", "rate"),
    [
        ([nccl_start(more=[setting("NCCL_IB_QPS_PER_CONNECTION", 4)]), nccl_test(PAIR, 190)], 400),
        ([nccl_start(), nccl_test(PAIR, 185)], 200),
        ([nccl_start(), nccl_test(PAIR, 40)], 100),
        ([nccl_start(), nccl_test(PAIR, 60, largest=2**24)], 400),
        ([nccl_start(["gpu-1"]), nccl_test(["gpu-1"], 100)], 400),
        ([nccl_test(PAIR, 190)], 400),
    ],
    ids=["four-already", "at-line-rate", "slow-fabric", "small-messages", "one-node", "setting-unknown"],
)
def test_no_trial_is_advised_otherwise(lines, rate):
    assert on_speed(passed(*lines, **{"gpu-1/ibstat.txt": ibstat(rate)})) == []


def test_poor_bandwidth_that_a_transport_explains_advises_no_trial():
    assert on_speed(passed(nccl_start(between="NET/IB/0"), nccl_test(PAIR, 60))) == [("perf.nccl_transport", *PAIR)]


@pytest.mark.parametrize(
    "row",
    [
        "  1073741824     268435456   float     sum   8159.5  131.59  230.29  5e-07   8176.5  131.32  229.81  5e-07",
        "  1073741824      33554432   float    16215  131.59  230.29  0e+00    16203  131.32  229.81  0e+00",
        "  1073741824     268435456   float       0   8159.5  131.59  230.29    N/A   8176.5  131.32  229.81    N/A",
        "  1073741824     268435456  bfloat16    none      -1   8159.5  131.59  230.29       0   8176.5  131.32  229.81    N/A",
        "3:   1073741824     268435456     float     sum      -1    16215  131.59  230.29      0    16203  131.32  229.81      0  2026-03-04 10:00:00",
    ],
)
def test_every_layout_of_a_row(row):
    (result,) = diagnose({"out.log": ["starting", row]}).performance.bandwidths
    assert (result.message_bytes, result.gigabytes_per_second, result.evidence.line) == (2**30, 230.29, 2)


def test_several_runs_among_other_lines():
    first = ["# Collective test starting: all_gather_perf", *nccl_test(PAIR, 300)]
    first[-5:-5] = nccl_start() * 300
    results = passed("loading modules", first, nccl_test(PAIR, 350)).performance.largest_messages()
    assert [(each.collective, each.ranks, each.gigabytes_per_second) for each in results] == [
        ("all_gather", 16, 300),
        ("all_reduce", 16, 350),
    ]


def test_a_flood_of_channels_keeps_few_notes_and_hides_no_rare_line():
    lines = [*nccl_start() * 2000, info("gpu-2", "Channel 07/0 : 0[0] -> 8[0] [receive] via NET/IB/3")]
    whole, cut = (timeline({"log": lines}, tuning).sources[0].notes for tuning in (None, Tuning(chunk_bytes=50_021)))
    assert whole == cut
    assert len(whole) < 20
    assert (whole[-1].name, whole[-1].node, whole[-1].at.line) == ("nccl-via-host-memory", "gpu-2", len(lines))


@needs_shared_data
def test_the_public_files_are_recognised_and_healthy():
    folder = SHARED_DATA / "performance"
    diagnosis = diagnose_paths(folder / "nccl-tests-allreduce-a100.log", folder / "nccl-topology-azure-ndv5.xml")
    (result,) = diagnosis.performance.largest_messages()
    assert (result.collective, result.ranks, result.message_bytes) == ("all_reduce", 8, 2**33)
    assert result.gigabytes_per_second == 235.26
    assert diagnosis.performance.topology == "8 GPUs and 8 NICs on 2 NUMA nodes"
    assert diagnosis.findings == ()
