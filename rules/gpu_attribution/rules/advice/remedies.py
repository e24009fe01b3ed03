"""What a drained node needs before it serves again, by cause. docs/reference/advice.md gives the sources."""

from typing import NamedTuple

from gpu_attribution.engine import Event
from gpu_attribution.rules.parsers.decoders.tables import by_code


class Step(NamedTuple):
    kind: str
    reason: str
    # Runs on the node. `{gpu}` picks the GPU at fault, where it is known.
    command: str
    # Whether it would end the jobs that are still there.
    disrupts: bool = False


# Each kind in a few words, for the terminal.
BRIEFLY = {
    "save_bug_report": "nvidia-bug-report.sh",
    "save_logs": "save its logs",
    "reset_gpu": "reset the GPU",
    "reboot_node": "reboot",
    "inspect_hardware": "inspect the hardware",
    "repair_software": "repair the software",
    "run_diagnostics": "dcgmi diag",
    "test_links": "link test",
    "return_node": "return it",
}

_REPORT = Step(
    "save_bug_report",
    "Save `nvidia-bug-report.sh` first: a reset or a reboot destroys the state that the vendor asks for.",
    "sudo nvidia-bug-report.sh",
)
_KERNEL_LOG = Step("save_logs", "Save the kernel log, before a reboot clears it.", "sudo dmesg -T")
_LAST_BOOT = Step(
    "save_logs",
    "Find out why it stopped: read the console and the BMC's event log, and the last boot's journal once it is up.",
    "sudo journalctl -b -1 -n 500",
)
_RESET = Step(
    "reset_gpu",
    "Reset the GPU once nothing uses it, monitoring included. If that fails, power-cycle the node.",
    "sudo nvidia-smi --gpu-reset {gpu}",
    disrupts=True,
)
_REBOOT = Step(
    "reboot_node",
    "Reboot the node once its last job has ended. If the fault stays, power-cycle it.",
    "sudo systemctl reboot",
    disrupts=True,
)
_DIAGNOSE = Step("run_diagnostics", "`dcgmi diag -r 3` must pass on the idle node.", "sudo dcgmi diag -r 3")
_NVLINKS = Step(
    "test_links",
    "Test the links: every NVLink, if it has any, must be active, and no pair of GPUs slower than on a healthy node.",
    "nvidia-smi nvlink --status && nvbandwidth -t device_to_device_memcpy_read_ce",
)
_PORTS = Step(
    "test_links",
    "Test the links: every port must be up at its full rate, and `ib_write_bw` to a healthy node must reach it.",
    "ibstat && ip -brief link",
)


def _inspect(reason: str, command: str) -> Step:
    return Step("inspect_hardware", reason, command)


def _repair(reason: str, command: str) -> Step:
    return Step("repair_software", reason, command)


def _of_gpu(*remedy: Step) -> tuple[Step, ...]:
    return (_REPORT, *remedy, _DIAGNOSE, _NVLINKS)


_CABLE = _inspect(
    "Power the node off, and reseat or replace the link's cable, cartridge or tray; a reset mends no connector.",
    "nvidia-smi nvlink --errorcounters",
)
_NETWORK_CABLE = _inspect("Check the port's cable and transceiver, and the switch's end of it.", "ibstat")
_ADAPTER = _inspect("Check the adapter's seating, temperature and firmware.", "ibv_devinfo")
_COOLING = _inspect("Check the fans, the airflow or the coolant, and the heat sink.", "nvidia-smi -q -d TEMPERATURE")
_POWER = _inspect("Check the power supplies and the GPU's power cables.", "nvidia-smi -q -d POWER")
_DIMM = _inspect("Replace the memory module that the BMC's event log names.", "sudo ipmitool sel elist")
_SLOT = _inspect("Reseat the device that the error names, and check its link's width and speed.", "sudo lspci -vv")
_FABRIC_MANAGER = _repair("Start Fabric Manager, at the driver's version.", "systemctl status nvidia-fabricmanager")
_IMEX = _repair("Start the IMEX daemon, and see that it reaches its peers.", "sudo nvidia-imex-ctl -N")
_DRIVER = _repair("Install a kernel module and libraries of one version.", "cat /proc/driver/nvidia/version")
_DAEMONS = _repair("Start the daemons that were killed, or reboot.", "systemctl --failed")
_HEALTH_CHECK = _repair("Mend what the health check or the prolog names, and run it again.", "sudo journalctl -n 500")

_PLANS: dict[str, tuple[Step, ...]] = {
    **dict.fromkeys(("gpu.memory", "gpu.firmware", "gpu.fault", "nvlink.link"), _of_gpu(_RESET)),
    # A GPU that cannot be reached cannot be reset, and a switch serves all of them.
    **dict.fromkeys(("gpu.off_bus", "nvlink.switch", "driver.fault"), _of_gpu(_REBOOT)),
    "gpu.thermal": _of_gpu(_COOLING),
    "gpu.power": _of_gpu(_POWER),
    "nvlink.signal_integrity": _of_gpu(_CABLE),
    "nvlink.fabric_manager": _of_gpu(_FABRIC_MANAGER),
    "nvlink.imex": _of_gpu(_IMEX),
    "driver.mismatch": _of_gpu(_DRIVER, _REBOOT),
    "host.pcie": _of_gpu(_SLOT),
    "network.link": (_KERNEL_LOG, _NETWORK_CABLE, _DIAGNOSE, _PORTS),
    "network.nic": (_KERNEL_LOG, _ADAPTER, _REBOOT, _DIAGNOSE, _PORTS),
    "host.memory": (_KERNEL_LOG, _DIMM, _DIAGNOSE, _PORTS),
    "host.kernel": (_KERNEL_LOG, _REBOOT, _DIAGNOSE, _PORTS),
    "host.oom": (_KERNEL_LOG, _DAEMONS, _DIAGNOSE, _PORTS),
    "host.down": (_LAST_BOOT, _DIAGNOSE, _PORTS),
    "scheduler.health_check": (_KERNEL_LOG, _HEALTH_CHECK, _DIAGNOSE, _PORTS),
}


def steps_of(cause: str) -> tuple[Step, ...]:
    return _PLANS.get(cause, (_KERNEL_LOG, _DIAGNOSE, _PORTS))


def steps_for(root: Event, on_its_node: list[Event]) -> tuple[Step, ...]:
    """By the root's cause. A reset becomes a reboot if anything on the node says that it will not do."""
    steps = steps_of(root.cause or "")
    if "needs-reset" in root.tags or root.name == "gpu-needs-reset":
        steps = _of_gpu(_RESET)
    if any(map(_needs_a_reboot, on_its_node)):
        steps = tuple(_REBOOT if step is _RESET else step for step in steps)
    return steps


def _needs_a_reboot(event: Event) -> bool:
    row = by_code("xid").get(event.number("code") or 0) if "xid" in event.tags else None
    asked_by_the_driver = "needs-reset" in event.tags and "Reboot" in event.fields.get("kind", "")
    return asked_by_the_driver or bool(row and row["immediate_action"] == "RESTART_BM")
