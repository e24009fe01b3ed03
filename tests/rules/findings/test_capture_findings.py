"""Each finding on a tool's output, and the healthy nodes that look like it. All output is synthetic."""

import pytest

from helpers.builders.printouts import (
    BRAKE,
    HOT,
    findings_with_nodes,
    ibstat,
    nvlink,
    passed,
    perf_report,
    port,
    query,
    script_header,
    topology,
    turbostat,
)
from helpers.support import verdict

SMMU, ALL = "arm_smmu_cmdq_issue_cmdlist", [26.562] * 18
UP, DOWN = port(), port(0)
THROTTLED, LINKS, PORTS = "perf.gpu_throttled", "perf.nvlink_degraded", "perf.ib_port_down"
IDLE, QUEUE = "perf.cpu_idle_states", "perf.smmu_command_queue"

FAILING = {
    "power brake": (THROTTLED, "brake slowed GPU 0000:19:00 to 345 of 1980", query({}, BRAKE | {"SM": "345 MHz"})),
    "old spelling": (THROTTLED, "heat slowed all 2 GPUs", query(HOT, HOT, reasons="Clocks Throttle Reasons")),
    "soft thermal": (THROTTLED, "heat slowed", query({"SW Thermal Slowdown": "Active"})),
    "grep of a query": (THROTTLED, "brake slowed a GPU", ["     HW Power Brake Slowdown   : Active"]),
    "no reason": ("gpu.slowdown", "giving no reason", query({"HW Slowdown": "Active"})),
    "remap pending": ("gpu.row_remap_pending", "needs a reset", query({"Pending": "Yes"})),
    "remap failed": (
        "gpu.row_remap_failed",
        "could not",
        query({"Pending": "Yes", "Remapping Failure Occurred": "Yes"}),
    ),
    "recovery": ("gpu.reset_pending", "to be reset", query({"GPU Recovery Action": "Drain and Reset"})),
    "one link": (LINKS, "GPU 1: 17 NVLinks are active", nvlink(ALL, [*ALL[1:], None])),
    "unlisted link": (LINKS, "GPU 0: 16 NVLinks", nvlink(ALL[2:], ALL)),
    "all links": (LINKS, "GPU 2: every NVLink is inactive", nvlink(ALL, ALL, [], ALL)),
    "slow link": (LINKS, "GPU 1: a link runs at 13.281", nvlink(ALL, [13.281, *ALL[1:]])),
    "dead switch": (LINKS, "14 of 18", nvlink(*[[*ALL[4:], *[None] * 4]] * 8)),
    "matrix": (LINKS, "GPU 5: only 16 NVLinks", topology(lambda *pair: "NV16" if 5 in pair else "NV18")),
    "matrix, no link": (LINKS, "GPU 3: no NVLink", topology(lambda *pair: "SYS" if 3 in pair else "NV18", [], 4)),
    "matrix, all pairs": (LINKS, "every pair of GPUs has 14", topology(lambda *_: "NV14")),
    "far NIC": ("perf.gpu_nic_distance", "GPU 7: the nearest NIC is across NODE", topology(near=range(7))),
    "port down": (PORTS, "mlx5_2:1 is Down (Polling)", ibstat(UP, UP, DOWN, UP)),
    "no subnet manager": (PORTS, "mlx5_0:1 is Initializing", ibstat(port(state="Initializing"), UP, UP)),
    "slow port": (PORTS, "mlx5_1:1 runs at 200 Gb/s", ibstat(UP, port(200), UP)),
    "RoCE port": (PORTS, "mlx5_0:1 is Down", ibstat(*(port(rate, "Ethernet") for rate in (0, 400, 400)))),
    "C1": (IDLE, "12 idle cores held in C1", turbostat()),
    "no C6 column": (IDLE, "3,000 MHz", turbostat(vendor="intel-without-c6")),
    "C1 on AMD": (IDLE, "held in C1", turbostat(vendor="amd")),
    "most intervals": (IDLE, "held in C1", [*turbostat(), *turbostat(0), *turbostat(mhz=3800), *turbostat()]),
    "services": (
        IDLE,
        "(telegraf, containerd) take 1.2 of",
        script_header("gpu-2", "job_cpus=0-7,16-23", "service=3 40.0 containerd", "service=17 80.5 telegraf"),
    ),
    "flat profile": (QUEUE, "24% of the cycles", perf_report((14, "CPU 0/KVM", SMMU), (10, "CPU 1/KVM", SMMU))),
    "call graphs": (QUEUE, "24% of the cycles", perf_report((1, "python", "x"), (24, "python", SMMU), children=True)),
    "one row": (QUEUE, "nothing here shows whether", [f"    27.43%  [kernel]  [k] {SMMU}"]),
    "guest with I/O": (QUEUE, "under virtualisation", perf_report((9, "qemu", SMMU), (9, "qemu", "nvme_irq"))),
}
HEALTHY = {
    "power cap": query({"SW Power Cap": "Active"}, {}),
    "all links": nvlink(*[ALL] * 8),
    "list of GPUs": [line for line in nvlink(ALL, ALL) if "UUID" in line],
    "cut short": nvlink(ALL, ALL)[:-5],
    "PCIe, no bridge": nvlink([], [], [], [], model="NVIDIA A100 80GB PCIe"),
    "PCIe, one pair bridged": nvlink([25] * 12, [25] * 12, [None] * 12, model="NVIDIA H100 NVL"),
    "export model": nvlink(*[[*ALL[:8], *[None] * 10]] * 8, model="NVIDIA H800"),
    "one GPU in a VM": nvlink([]),
    "MIG": [*query({}, {"MIG": "Enabled"}), *nvlink(ALL, []), *topology(lambda *p: "SYS" if 1 in p else "NV18")],
    "matrix": topology(),
    "bridged pairs": topology(lambda one, other: "NV12" if one // 2 == other // 2 else "SYS"),
    "three of a bridged four": topology(lambda *pair: "SYS" if 3 in pair else "NV6", [], 4),
    "cube mesh": topology(lambda one, other: ("NV1", "NV2", "SYS")[(one + other) % 3]),
    "a NIC for two GPUs": topology(near=[0, 3, 4, 6]),
    "all ports": ibstat(*[UP] * 8),
    "management ports": ibstat(UP, UP, *(port(rate, "Ethernet", "MT4125") for rate in (100, 100, 0))),
    "Ethernet port of the same card type": ibstat(UP, UP, UP, port(0, "Ethernet")),
    "spare ports": ibstat(*(port(rate, card=card) for card in "abcd" for rate in (400, 0))),
    "unused storage card": ibstat(*[UP] * 8, port(0, card="a"), port(0, card="a")),
    "storage fabric": ibstat(UP, UP, UP, port(200, manager=7)),
    "one of two": ibstat(UP, DOWN),
    "port left out": [*script_header("gpu-2", "NCCL_IB_HCA=^=mlx5_2:1"), *ibstat(UP, UP, DOWN, UP)],
    "port not listed": [*script_header("gpu-2", "NCCL_IB_HCA=mlx5_0,mlx5_1"), *ibstat(UP, UP, DOWN, UP)],
    "idle host": turbostat(busy=0),
    "every core busy": turbostat(busy=16),
    "turbo in spite of C1": turbostat(mhz=3800),
    "C6": turbostat(deep=97),
    "deep state on AMD": turbostat(deep=97, vendor="amd"),
    "one interval of three": [*turbostat(mhz=3800), *turbostat(), *turbostat(mhz=3800)],
    "services kept apart": script_header("gpu-2", "job_cpus=4-55", "service=3 90.0 containerd", "service=9 2.0 sshd"),
    "small share": perf_report((1.2, "CPU 0/KVM", SMMU)),
    "only its callees": perf_report((0.5, "CPU 0/KVM", SMMU), children=True),
    "bare-metal I/O": perf_report((27, "fio", SMMU), (6, "fio", "nvme_irq")),
    "bare metal": [*query({"Virtualization Mode": "None"}), *perf_report((27, "python", SMMU))],
    "cache misses": perf_report((27, "CPU 0/KVM", SMMU), event="cache-misses"),
}


@pytest.mark.parametrize("name", FAILING)
def test_a_job_that_passed_has_the_finding_and_blames_no_one(name):
    finding_id, words, lines = FAILING[name]
    diagnosis = passed({"gpu-2/saved.txt": lines})
    assert (findings_with_nodes(diagnosis), verdict(diagnosis)) == ([(finding_id, ["gpu-2"])], ("none", [], [], []))
    [finding] = diagnosis.findings
    assert words in finding.summary
    assert all((finding.fix, finding.confirm, finding.evidence))
    for evidence in finding.evidence:
        assert (evidence.source, evidence.text.split()) == ("gpu-2/saved.txt", lines[evidence.line - 1].split())


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_node_has_none(name):
    assert findings_with_nodes(passed({"gpu-2/saved.txt": HEALTHY[name]})) == []


def on_nodes(*outputs):
    return passed({f"gpu-{number}/saved.txt": lines for number, lines in enumerate(outputs, 1)})


def test_a_nodes_only_port_is_held_against_the_other_nodes():
    assert findings_with_nodes(on_nodes(ibstat(UP), ibstat(DOWN), ibstat(UP), ibstat(UP))) == [(PORTS, ["gpu-2"])]


def test_a_port_that_is_slower_on_every_node_is_so_by_design():
    assert findings_with_nodes(on_nodes(*[ibstat(UP, UP, UP, port(200))] * 4)) == []


def test_many_nodes_make_one_finding():
    [finding] = on_nodes(*[ibstat(UP, UP, DOWN)] * 3, ibstat(DOWN, UP, UP)).findings
    assert finding.nodes == ("gpu-1", "gpu-2", "gpu-3", "gpu-4")
    assert "On gpu-1, gpu-2, gpu-3, mlx5_2:1 is Down" in finding.summary
    assert "On gpu-4, mlx5_0:1 is Down" in finding.summary


def test_both_halves_of_the_idle_states_finding_bring_their_fix():
    [finding] = on_nodes(FAILING["C1"][2], FAILING["services"][2]).findings
    assert ("C6" in finding.fix, "cpuset" in finding.fix) == (True, True)
