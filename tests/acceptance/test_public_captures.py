"""Other projects' captures of real machines, alone and beside a failed job."""

import pytest

from helpers.support import SHARED_DATA, diagnose, diagnose_paths, findings, needs_shared_data, verdict

pytestmark = needs_shared_data

BRAKE = "nvidia-smi/query-h100-power-brake.txt"
# What each is recognised as, and its finding with some of its words.
CAPTURES = {
    BRAKE: ("nvidia_smi", "perf.gpu_throttled", "the power brake slowed all 8 GPUs to 86 of 1980 MHz"),
    "nvidia-smi/query-a10-remap-pending.txt": ("nvidia_smi", "gpu.row_remap_pending", "0000:07:00 needs a reset"),
    "nvidia-smi/query-rtx4090-power-cap.txt": ("nvidia_smi", None, ""),
    "nvidia-smi/nvlink-status-a100.txt": ("nvlink_status", None, ""),
    "nvidia-smi/nvlink-status-inactive.txt": ("nvlink_status", "perf.nvlink_degraded", "GPU 6: every NVLink"),
    "nvidia-smi/capture-h200.txt": ("gpu_topology nvidia_smi nvlink_status", None, ""),
    "infiniband/ibstat-all-up.txt": ("ibstat", None, ""),
    "infiniband/ibstat-two-down.txt": ("ibstat", "perf.ib_port_down", "11:1 is Down (Polling), mlx5_5:1 is Down (Disa"),
    "performance/turbostat-intel.txt": ("turbostat", None, ""),
    "performance/turbostat-amd.txt": ("turbostat", None, ""),
}
CAUSES = {BRAKE: "gpu.power", "infiniband/ibstat-two-down.txt": "network.link"}
TIMED_OUT = (
    "[rank0]:[E731 11:20:00.123456789 ProcessGroupNCCL.cpp:632] [Rank 0] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=4, OpType=ALLREDUCE, NumelIn=64, NumelOut=64, Timeout(ms)=600000) ran for 600021 milliseconds before timing out.\n"
)


def beside_a_failed_job(name, saved_as):
    described = 'state = "FAILED"\nstart = 2024-07-31T10:00:00Z\nend = 2024-07-31T11:21:00Z\nnodes = "gpu-[1-2]"'
    return diagnose({"job.toml": described, "slurm-77.out": TIMED_OUT, saved_as: (SHARED_DATA / name).read_bytes()})


@pytest.mark.parametrize("name", CAPTURES)
def test_alone(name):
    tools, finding, words = CAPTURES[name]
    diagnosis = diagnose_paths(SHARED_DATA / name)
    assert verdict(diagnosis) == (CAUSES.get(name, "unknown"), [], [], [])
    assert [each for each in findings(diagnosis) if each != "job.log_cut_short"] == [finding] * bool(finding)
    assert all(words in each.summary for each in diagnosis.findings)
    assert {entry.collector for entry in diagnosis.coverage if entry.status == "ok"} >= set(tools.split())


@pytest.mark.parametrize("name", CAPTURES)
def test_beside_a_failed_job_on_no_known_node(name):
    diagnosis = beside_a_failed_job(name, "saved.txt")
    assert verdict(diagnosis) == (CAUSES.get(name, "unknown"), [], [], [])
    assert findings(diagnosis) == [CAPTURES[name][1]] * bool(CAPTURES[name][1])


def test_the_power_brake_drains_the_node_that_it_was_captured_on_as_the_job_failed():
    assert verdict(beside_a_failed_job(BRAKE, "gpu-2/saved.txt")) == ("gpu.power", ["gpu-2"], [], ["gpu-2"])
