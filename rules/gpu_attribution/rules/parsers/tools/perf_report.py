"""Reads `perf report`, flat or with call graphs, for where the cycles themselves went."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gpu_attribution.engine.model.artifacts import PrintoutLine, PrintoutReader

_ROW = re.compile(r"[-+ ]*(?P<shares>(?:\d{1,3}[.,]\d+%\s+)+)(?P<rest>.*)")
_SAMPLES = re.compile(r"Samples: (?P<count>\d{1,12})(?P<scale>[KMG]?) +of events? '(?P<event>[^']*)")
_TIME_EVENT = re.compile(r"cycles|clock")
_SMMU_QUEUE = re.compile(r"\] _*arm_smmu_cmdq_\w+")
_VIRTUAL = re.compile(r"/KVM\b|\bqemu|\bcloud-hyperv|\] _*(?:kvm|vfio|iommufd|vhost)_|\[g\] |\[guest")
_INPUT_OUTPUT = re.compile(r"\bfio\b|\biperf|\] _*(?:nvme|blk|submit_bio|mlx5e|napi|net_rx|tcp|ksocknal|kiblnd)_")
_FEWEST_SAMPLES = 100


@dataclass(frozen=True, kw_only=True)
class Profile:
    # In percent of the samples.
    smmu_share: float
    input_output_share: float
    runs_guests: bool
    smmu_lines: tuple[PrintoutLine, ...]


def _read(lines: Sequence[PrintoutLine]) -> Profile | None:
    rows: list[tuple[float, PrintoutLine]] = []
    column: int | None = None
    for line in lines:
        if samples := _SAMPLES.search(line.text):
            few = not samples["scale"] and int(samples["count"]) < _FEWEST_SAMPLES
            if few or not _TIME_EVENT.search(samples["event"]):
                return None
        elif row := _ROW.match(line.text.strip()):
            shares = row["shares"].replace(",", ".").replace("%", "").split()
            # Children come before Self, and count the callees too.
            own = int(len(shares) == 2) if column is None else min(column, len(shares) - 1)
            rows.append((float(shares[own]), line))
        else:
            column = int("Children" in line.text)
    if not rows:
        return None
    smmu = sorted((row for row in rows if _SMMU_QUEUE.search(row[1].text)), key=lambda row: -row[0])
    return Profile(
        smmu_share=sum(share for share, _ in smmu),
        input_output_share=sum(share for share, line in rows if _INPUT_OUTPUT.search(line.text)),
        runs_guests=any(_VIRTUAL.search(line.text) for _, line in rows),
        smmu_lines=tuple(line for _, line in smmu[:3]),
    )


READER = PrintoutReader(
    name="perf_report",
    triggers=(r"Samples: \d{1,12}[KMG]? {1,2}of event", "Overhead  ", "Children {1,8}Self", r" \[[kg]\] \w"),
    opens=(
        r"(?:# )?(?P<unit>Samples): \d+[KMG]? +of event|(?:# +)?(?:Overhead  |Children +Self)"
        r"|[-+ ]*\d+[.,]\d+%\s.* \[[kg]\] \w"
    ),
    # Comments, other rows, and the branches and symbols of call graphs.
    holds=r"$|#|[-+ ]*\d+[.,]\d+%\s|\||--|[\w.:@]+$",
    keeps=r"[-+ ]*\d+[.,]\d+%\s",
    read=_read,
)
