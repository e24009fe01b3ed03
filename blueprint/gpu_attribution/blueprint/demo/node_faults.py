"""Scenarios in which hardware or a node's system software ends a job, and the node faults that a job survives."""

from functools import partial

from gpu_attribution.blueprint.demo import cascades
from gpu_attribution.blueprint.demo.clusters import GPUS_PER_TRAY, SEGMENT
from gpu_attribution.blueprint.demo.jobs import AFTER_WATCHDOG, DRIVER_VERSION, LogWriter, Scenario, SurvivedFault

_RESET_REQUIRED = "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"
_OFF_THE_BUS = "pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
_DOUBLE_BIT_ERROR = "An uncorrectable double bit error (DBE) has been detected on GPU in the framebuffer"
_PEER_ACCESS = "Invalid access of peer GPU memory over nvlink or a hardware error"
# Why an NVLink went down, as Xid 149 encodes it.
_HIGH_ERROR_RATE, _PEER_DISABLED = 2, 33


def _link_down(link: int, reason: int) -> str:
    return f"NETIR_LINK_EVT  Fatal   XC0 i0 Link {link:02} (0x{reason << 20 | 0x11:08x}{' 0x00000000' * 5})"


def _gpu_dies(logs: LogWriter, cuda_error: str) -> None:
    logs.xid(1, logs.job.node, logs.job.gpu, 154, _RESET_REQUIRED)
    cascades.cuda_fails(logs, 2, logs.job.rank, cuda_error)
    cascades.peers_lose_connection(logs)
    cascades.others_time_out(logs)


def _rack_loses_a_peer(logs: LogWriter) -> None:
    job = logs.job
    for node in cascades.rack_mates(logs):
        at = logs.random.uniform(1, 3)
        logs.xid(at, node, job.gpu, 145, f"RLW_SRC_TRACK Nonfatal XC1 i0 Link 00 (0x00000007{' 0x00000000' * 5})")
        cascades.cuda_fails(logs, at + 1, job.ranks_on(node)[job.gpu - 1], _PEER_ACCESS)


def _falls_off_the_bus(logs: LogWriter) -> None:
    logs.xid(0, logs.job.node, logs.job.gpu, 79, _OFF_THE_BUS)
    _rack_loses_a_peer(logs)
    _gpu_dies(logs, "unspecified launch failure")


def _double_bit_error(logs: LogWriter) -> None:
    job = logs.job
    logs.xid(0, job.node, job.gpu, 48, f"pid={logs.pid(job.node, job.gpu)}, name=python, {_DOUBLE_BIT_ERROR}")
    logs.xid(0, job.node, job.gpu, 63, "Row Remapper: New row marked for remapping, reset gpu to activate.")
    _gpu_dies(logs, "uncorrectable ECC error encountered")


def _firmware_hangs(logs: LogWriter) -> None:
    job = logs.job
    timeout = f"Timeout after 6s of waiting for RPC response from GPU{job.gpu} GSP! Expected function 76"
    logs.xid(0, job.node, job.gpu, 119, f"pid={logs.pid(job.node, job.gpu)}, name=python, {timeout}")
    _gpu_dies(logs, "unspecified launch failure")


def _nvlink_degrades(logs: LogWriter) -> None:
    job = logs.job
    logs.xid(0, job.node, job.gpu, 149, _link_down(3 + 4 * job.gpu, _HIGH_ERROR_RATE))
    _rack_loses_a_peer(logs)
    _gpu_dies(logs, "uncorrectable NVLink error detected during the execution")


def _switch_tray_fails(logs: LogWriter) -> None:
    job, link = logs.job, logs.random.randrange(18)
    for node in (job.node, *cascades.rack_mates(logs)):
        at = logs.random.uniform(0, 2)
        logs.xid(at, node, job.gpu, 149, _link_down(link, _PEER_DISABLED))
        cascades.cuda_fails(logs, at + 2, job.ranks_on(node)[job.gpu], _PEER_ACCESS)
    cascades.others_time_out(logs)


def _port_goes_down(logs: LogWriter) -> None:
    job = logs.job
    logs.kernel(0, job.node, f"mlx5_core 000{job.gpu}:03:00.0 ib{job.gpu}: Link down")
    logs.nccl(1, job.rank, "transport/net_ib.cc:203", f"NET/IB : mlx5_{job.gpu}:1 Got async error event: port error")
    cascades.peers_exhaust_retries(logs)
    cascades.others_time_out(logs)


def _node_vanishes(logs: LogWriter) -> None:
    cascades.peers_exhaust_retries(logs)
    logs.slurm(300, f"srun: error: Node failure on {logs.job.node}")
    cascades.slurm_kills(logs, 300, "DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS")


def _two_gpus_fail_at_once(logs: LogWriter) -> None:
    job = logs.job
    logs.xid(0, job.node, job.gpu, 79, _OFF_THE_BUS)
    logs.xid(0, job.distant_node, (job.gpu + 1) % GPUS_PER_TRAY, 48, _DOUBLE_BIT_ERROR)
    cascades.others_time_out(logs)


def _fabric_manager_dies(logs: LogWriter) -> None:
    job = logs.job
    exited = "nvidia-fabricmanager.service: Main process exited, code=killed, status=11/SEGV"
    logs.daemon(0, job.node, "systemd[1]", exited)
    error = "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"
    for rank in job.ranks_on(job.node):
        logs.raised(8, rank, error, "select_device")
    cascades.task_exits(logs, 12)


def _driver_half_upgraded(logs: LogWriter) -> None:
    node = logs.job.node
    logs.kernel(0, node, "NVRM: API mismatch: the client has the version 580.95.05, but")
    logs.kernel(0, node, f"NVRM: this kernel module has the version {DRIVER_VERSION}.")
    logs.task(0, node, "Failed to initialize NVML: Driver/library version mismatch")
    cascades.task_exits(logs, 3)


_stalling_fault = partial(Scenario, broken_nodes=1, seconds_after_fault=AFTER_WATCHDOG, min_nodes=4)

OFF_THE_BUS = _stalling_fault(write=_falls_off_the_bus, cause="gpu.off_bus")
GPU_MEMORY = _stalling_fault(write=_double_bit_error, cause="gpu.memory")
GPU_FIRMWARE = _stalling_fault(write=_firmware_hangs, cause="gpu.firmware")
NVLINK = _stalling_fault(write=_nvlink_degrades, cause="nvlink.signal_integrity")
SWITCH_TRAY = _stalling_fault(write=_switch_tray_fails, cause="nvlink.switch", broken_nodes=0, min_nodes=SEGMENT)
# Only a job that spans racks uses InfiniBand, since traffic within a rack goes over NVLink.
INFINIBAND = _stalling_fault(write=_port_goes_down, cause="network.link", min_nodes=2 * SEGMENT)
TWO_FAULTS = _stalling_fault(write=_two_gpus_fail_at_once, cause="ambiguous", broken_nodes=2)
NODE_LOST = _stalling_fault(
    write=_node_vanishes, cause="host.down", state="NODE_FAIL", seconds_after_fault=330, min_nodes=2 * SEGMENT
)
FABRIC_MANAGER = Scenario(write=_fabric_manager_dies, cause="nvlink.fabric_manager", broken_nodes=1, at_launch=True)
DRIVER_MISMATCH = Scenario(write=_driver_half_upgraded, cause="driver.mismatch", broken_nodes=1, at_launch=True)

# This gives each scenario's relative frequency.
HARDWARE_FAULTS = {
    GPU_MEMORY: 6,
    OFF_THE_BUS: 4,
    NVLINK: 5,
    GPU_FIRMWARE: 3,
    INFINIBAND: 4,
    NODE_LOST: 4,
    SWITCH_TRAY: 1,
}


def _link_flaps(logs: LogWriter) -> None:
    for at, state in ((logs.launch / 2, "down"), (logs.launch / 2 + 6, "up")):
        logs.kernel(at, logs.job.distant_node, f"mlx5_core 0002:03:00.0 ib2: Link {state}")


def _row_awaits_remapping(logs: LogWriter) -> None:
    marked = "Row Remapper: New row marked for remapping, reset gpu to activate."
    logs.xid(logs.launch / 2, logs.job.distant_node, logs.job.gpu, 63, marked)


def _pcie_errors_are_corrected(logs: LogWriter) -> None:
    corrected = "pcieport 0008:00:00.0: AER: Corrected error received: 0008:01:00.0"
    for share in (0.7, 0.5, 0.4):
        logs.kernel(logs.launch * share, logs.job.distant_node, corrected)


LINK_FLAP = SurvivedFault(_link_flaps, "fault.survived")
PENDING_REMAP = SurvivedFault(_row_awaits_remapping, "gpu.row_remap_pending")
CORRECTED_PCIE = SurvivedFault(_pcie_errors_are_corrected, "host.corrected_errors")
SURVIVED_FAULTS = (LINK_FLAP, PENDING_REMAP, CORRECTED_PCIE)
