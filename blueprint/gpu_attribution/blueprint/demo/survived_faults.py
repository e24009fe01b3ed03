"""Faults that a job lived through. They are worth a finding, and must not take the blame."""

from gpu_attribution.blueprint.demo.jobs import Aside
from gpu_attribution.blueprint.demo.logs import Logs


def _link_flaps(logs: Logs) -> None:
    for at, state in ((logs.launch / 2, "down"), (logs.launch / 2 + 6, "up")):
        logs.kernel(at, logs.job.bystander, f"mlx5_core 0002:03:00.0 ib2: Link {state}")


def _row_awaits_remapping(logs: Logs) -> None:
    marked = "Row Remapper: New row marked for remapping, reset gpu to activate."
    logs.xid(logs.launch / 2, logs.job.bystander, logs.job.gpu, 63, marked)


def _pcie_errors_are_corrected(logs: Logs) -> None:
    corrected = "pcieport 0008:00:00.0: AER: Corrected error received: 0008:01:00.0"
    for share in (0.7, 0.5, 0.4):
        logs.kernel(logs.launch * share, logs.job.bystander, corrected)


LINK_FLAP = Aside(_link_flaps, "fault.survived")
PENDING_REMAP = Aside(_row_awaits_remapping, "gpu.row_remap_pending")
CORRECTED_PCIE = Aside(_pcie_errors_are_corrected, "host.corrected_errors")
ASIDES = (LINK_FLAP, PENDING_REMAP, CORRECTED_PCIE)
