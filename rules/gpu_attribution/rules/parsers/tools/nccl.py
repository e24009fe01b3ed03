import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpu_attribution.engine.model.artifacts import ArtifactReader, PrintoutLine, PrintoutReader
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.text.reading import decode
from gpu_attribution.engine.text.wording import plural

_TYPE = r"(?:float|half|double|bfloat16|u?int(?:8|32|64)|f8e\dm\d|char)"
# `redop` and `root` were once printed only by the tests that have them.
_ROW = re.compile(
    rf"(?P<size>\d{{1,15}}) +\d+ +{_TYPE} +(?:(?P<operation>[a-z]+) +)?(?:-?\d+ +)??"
    r"\d[\d.e+]* +(?P<algorithm>\d{1,6}\.\d+) +(?P<bus>\d{1,6}\.\d+) +(?:N/A|\d+(?:e[+-]\d+)?)(?: |$)"
)
_RANK = re.compile(r"# +Rank +(\d+) (?:Group +\d+ )?Pid +\d+ on +(\S+) device +\d+ \[\S+\] (.+)")
_STARTING = re.compile(r"# Collective test starting: (?:\S*/)?(\w+?)(?:_perf\w*)?$")
_OPENS = rf"# nThread \d|# Collective test starting|# +Rank +\d+ (?:Group|Pid) |\d+ +\d+ +{_TYPE} "
_TRIGGERS = (r"# nThread \d", "# Collective test starting", r" device +\d{1,2} \[", rf"\d {{2,9}}{_TYPE}  ")


@dataclass(frozen=True)
class NcclTestsOutput:
    """A stretch of it. Other ranks' lines may break one run into several."""

    lines: tuple[PrintoutLine, ...]


def _read(lines: Sequence[PrintoutLine]) -> NcclTestsOutput | None:
    kept = tuple(PrintoutLine(line.number, line.text.strip()) for line in lines)
    return NcclTestsOutput(kept) if any(line.text.startswith("#") or _ROW.match(line.text) for line in kept) else None


NCCL_TESTS_READER = PrintoutReader(
    name="nccl_tests", triggers=_TRIGGERS, opens=_OPENS, holds="#", keeps=_OPENS, read=_read
)

_START = re.compile(r'\s*(?:<\?xml[^>]*>\s*|(?><!--.*?-->)\s*){0,8}<system version="\d+">\s*<(?:cpu|!--)', re.DOTALL)


@dataclass(frozen=True)
class TopologyFile:
    description: str


def _read_topology_xml(data: bytes, _source: Source, _shared: dict[Any, Any]) -> TopologyFile:
    text = decode(data)
    # PCI classes 03 and 02 are display and network controllers.
    gpus, adapters, processors = (text.count(mark) for mark in ('class="0x03', 'class="0x02', "<cpu "))
    return TopologyFile(f"{plural(gpus, 'GPU')} and {plural(adapters, 'NIC')} on {plural(processors, 'NUMA node')}")


def _recognises(head: bytes) -> bool:
    return b"<" in head and bool(_START.match(decode(head)))


TOPOLOGY_XML_READER = ArtifactReader(
    name="nccl_topology", recognises=_recognises, read=_read_topology_xml, most_bytes=16 * 2**20
)
