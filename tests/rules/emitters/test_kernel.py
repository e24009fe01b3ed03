"""Whole verdicts on what the kernel's memory, PCIe and lockup reports print."""

import pytest

from helpers.builders.emitters import BUG, SURVIVABLE, just_before, kernel_log, under_a_stall
from helpers.support import OFF_THE_BUS, diagnose, findings, job, progress, verdict

FREE_PAGE = [
    "EDAC MC0: 1 UE memory scrubbing error on CPU_SrcID#0_MC#0_Chan#1_DIMM#0 (channel:1 slot:0)",
    "Memory failure: 0x1a2b3c: recovery action for free buddy page: Recovered",
]
NON_FATAL = "pcieport 0000:00:03.0: AER: Uncorrectable (Non-Fatal) error message received from 0000:03:00.0"
IOMMU = "nvidia 0000:3b:00.0: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x0021 address=0xc0139068 flags=0x0020]"


# What gpu-3's kernel logged as every rank stalled: the cause, and whether gpu-3 is to blame.
KERNEL_LOGS = {
    "a free page is poisoned": (FREE_PAGE, "unknown", False),
    "a used page is poisoned": (
        [*FREE_PAGE, "Memory failure: 0x1a2b3d: Sending SIGBUS to python:812 due to hardware memory corruption"],
        "host.memory",
        True,
    ),
    "a panic for lack of memory": (["Kernel panic - not syncing: System is deadlocked on memory"], "host.oom", True),
    "a processor fails": (
        ["{1}[Hardware Error]: event severity: fatal", "{1}[Hardware Error]:   section_type: ARM processor error"],
        "host.down",
        True,
    ),
    "a lockup in the driver": (
        ["watchdog: BUG: soft lockup - CPU#12 stuck for 26s! [python:812]", "RIP: 0010:_nv041234rm+0x3b/0x80 [nvidia]"],
        "driver.fault",
        True,
    ),
    "a slot loses power": (["pcieport 0000:17:00.0: pciehp: Slot(3): Power fault"], "host.pcie", True),
    "an empty port does not train": (
        ["pcieport 0000:17:00.0: Data Link Layer Link Active not set in 100 msec"],
        "unknown",
        False,
    ),
    "a device recovers": ([NON_FATAL, "pcieport 0000:00:03.0: AER: device recovery successful"], "unknown", False),
    "a device does not recover": ([NON_FATAL, "pcieport 0000:00:03.0: AER: device recovery failed"], "host.pcie", True),
    "a machine check panics": (["Kernel panic - not syncing: Local fatal machine check!"], "host.memory", True),
    "a stray interrupt": (["Uhhuh. NMI received for unknown reason 2d on CPU 0."], "unknown", False),
    "an adapter is reset for new firmware": (
        [
            "mlx5_core 0000:03:00.0: mlx5_sync_reset_unload_event:728:(pid 9): Sync Reset Unload. Function is forced down."
        ],
        "network.nic",
        True,
    ),
    "the IOMMU blocks a GPU": ([IOMMU], "network.config", False),
    "the IOMMU faults as a GPU goes": ([IOMMU, OFF_THE_BUS], "gpu.off_bus", True),
}


@pytest.mark.parametrize("name", KERNEL_LOGS)
def test_kernel_log_under_a_stall(name):
    lines, cause, at_fault = KERNEL_LOGS[name]
    nodes = ["gpu-3"] if at_fault else []
    assert under_a_stall(lines) == (cause, nodes, nodes)


def test_bad_page_that_harmed_nothing_is_a_finding():
    found = diagnose({"job.toml": job(), "slurm-77.out": [progress(), BUG], "gpu-3/syslog": kernel_log(FREE_PAGE)})
    assert verdict(found) == ("app.exception", [], [], [])
    assert "host.bad_memory_page" in findings(found)


@pytest.mark.parametrize("what", ["Link Down", "Card not present"])
def test_a_slot_that_empties_just_before_the_programs_own_error_blames_no_node(what):
    line = f"pcieport 0000:17:00.0: pciehp: Slot(3): {what}"
    assert just_before(line, "ValueError: empty range") == ("app.exception", [], [9], [])
    assert just_before(line, "RuntimeError: CUDA error: unspecified launch failure")[:2] == ("host.pcie", ["gpu-3"])


@pytest.mark.parametrize(
    "signature", [each for each in SURVIVABLE if not each.cause.startswith("storage.")], ids=lambda each: each.id
)
def test_no_line_that_jobs_survive_outranks_a_plain_exception(signature):
    assert just_before(signature.matches[0], "KeyError: 'tokens'") == ("app.exception", [], [9], [])
