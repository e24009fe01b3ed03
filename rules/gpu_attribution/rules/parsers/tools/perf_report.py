"""Parses `perf report`, flat or with call graphs, for each symbol's own share of the cycles."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gpu_attribution.engine.model.artifacts import PrintoutLine, PrintoutReader

_ROW = re.compile(r"[-+ ]*(?P<shares>(?:\d{1,3}[.,]\d+%\s+)+)(?P<rest>.*)")
_SAMPLES = re.compile(r"Samples: (?P<count>\d{1,12})(?P<scale>[KMG]?) +of events? '(?P<event>[^']*)")
_TIME_EVENT = re.compile(r"cycles|clock")
_SMMU_SYMBOL = re.compile(r"\] _*arm_smmu_cmdq_\w+")
_HYPERVISOR_SYMBOL = re.compile(r"/KVM\b|\bqemu|\bcloud-hyperv|\] _*(?:kvm|vfio|iommufd|vhost)_|\[g\] |\[guest")
_IO_SYMBOL = re.compile(r"\bfio\b|\biperf|\] _*(?:nvme|blk|submit_bio|mlx5e|napi|net_rx|tcp|ksocknal|kiblnd)_")
_MIN_SAMPLES = 100


@dataclass(frozen=True, kw_only=True)
class CpuProfile:
    smmu_percent: float
    io_percent: float
    runs_guests: bool
    smmu_lines: tuple[PrintoutLine, ...]


def _read(lines: Sequence[PrintoutLine]) -> CpuProfile | None:
    rows: list[tuple[float, PrintoutLine]] = []
    self_column: int | None = None
    for line in lines:
        if samples := _SAMPLES.search(line.text):
            few = not samples["scale"] and int(samples["count"]) < _MIN_SAMPLES
            if few or not _TIME_EVENT.search(samples["event"]):
                return None
        elif row := _ROW.match(line.text.strip()):
            shares = row["shares"].replace(",", ".").replace("%", "").split()
            # The share of Children, if shown, comes before that of Self, and includes the callees.
            own = int(len(shares) == 2) if self_column is None else min(self_column, len(shares) - 1)
            rows.append((float(shares[own]), line))
        else:
            self_column = int("Children" in line.text)
    if not rows:
        return None
    smmu = sorted((row for row in rows if _SMMU_SYMBOL.search(row[1].text)), key=lambda row: -row[0])
    return CpuProfile(
        smmu_percent=sum(share for share, _ in smmu),
        io_percent=sum(share for share, line in rows if _IO_SYMBOL.search(line.text)),
        runs_guests=any(_HYPERVISOR_SYMBOL.search(line.text) for _, line in rows),
        smmu_lines=tuple(line for _, line in smmu[:3]),
    )


READER = PrintoutReader(
    name="perf_report",
    triggers=(r"Samples: \d{1,12}[KMG]? {1,2}of event", "Overhead  ", "Children {1,8}Self", r" \[[kg]\] \w"),
    opens=(
        r"(?:# )?(?P<unit>Samples): \d+[KMG]? +of event|(?:# +)?(?:Overhead  |Children +Self)"
        r"|[-+ ]*\d+[.,]\d+%\s.* \[[kg]\] \w"
    ),
    # This matches comments, other rows, and the branches and symbols of call graphs.
    holds=r"$|#|[-+ ]*\d+[.,]\d+%\s|\||--|[\w.:@]+$",
    keeps=r"[-+ ]*\d+[.,]\d+%\s",
    read=_read,
)
