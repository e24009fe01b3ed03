"""Parses the output of every version of nccl-tests, and NCCL's topology XML file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpu_attribution.engine.model.artifacts import ArtifactReader, PrintoutLine, PrintoutReader
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.text.reading import decode
from gpu_attribution.engine.text.wording import plural

_TYPE = r"(?:float|half|double|bfloat16|u?int(?:8|32|64)|f8e\dm\d|char)"
# Old versions print the columns `redop` and `root` only for the tests that have them.
_RESULT_ROW = re.compile(
    rf"(?P<size>\d{{1,15}}) +\d+ +{_TYPE} +(?:(?P<operation>[a-z]+) +)?(?:-?\d+ +)??"
    r"\d[\d.e+]* +(?P<algorithm>\d{1,6}\.\d+) +(?P<bus>\d{1,6}\.\d+) +(?:N/A|\d+(?:e[+-]\d+)?)(?: |$)"
)
_RANK_LINE = re.compile(r"# +Rank +(\d+) (?:Group +\d+ )?Pid +\d+ on +(\S+) device +\d+ \[\S+\] (.+)")
_TEST_NAME = re.compile(r"# Collective test starting: (?:\S*/)?(\w+?)(?:_perf\w*)?$")
_KEPT_LINE = rf"# nThread \d|# Collective test starting|# +Rank +\d+ (?:Group|Pid) |\d+ +\d+ +{_TYPE} "

_XML_START = re.compile(
    r'\s*(?:<\?xml[^>]*>\s*|(?><!--.*?-->)\s*){0,8}<system version="\d+">\s*<(?:cpu|!--)', re.DOTALL
)


class HeaderLine(NamedTuple):
    test_name: str | None


class RankLine(NamedTuple):
    rank: int
    host: str
    gpu_model: str


class ResultRow(NamedTuple):
    message_bytes: int
    # The out-of-place bus and algorithm bandwidths, in GB/s.
    bus: float
    algorithm: float
    reduces: bool
    line: PrintoutLine


@dataclass(frozen=True)
class NcclTestsOutput:
    """Consecutive lines of nccl-tests. Other ranks' output may split one run into several of these."""

    lines: tuple[HeaderLine | RankLine | ResultRow, ...]


def _read_tests(lines: Sequence[PrintoutLine]) -> NcclTestsOutput | None:
    parsed: list[HeaderLine | RankLine | ResultRow] = []
    for line in lines:
        text = line.text.strip()
        if rank := _RANK_LINE.match(text):
            parsed.append(RankLine(int(rank[1]), rank[2], rank[3][:80]))
        elif text.startswith("#"):
            name = _TEST_NAME.match(text)
            parsed.append(HeaderLine(name[1][:40] if name else None))
        elif row := _RESULT_ROW.match(text):
            reduces = row["operation"] not in (None, "none")
            parsed.append(ResultRow(int(row["size"]), float(row["bus"]), float(row["algorithm"]), reduces, line))
    return NcclTestsOutput(tuple(parsed)) if parsed else None


NCCL_TESTS_READER = PrintoutReader(
    name="nccl_tests",
    triggers=(r"# nThread \d", "# Collective test starting", r" device +\d{1,2} \[", rf"\d {{2,9}}{_TYPE}  "),
    opens=_KEPT_LINE,
    holds="#",
    keeps=_KEPT_LINE,
    read=_read_tests,
)


@dataclass(frozen=True)
class TopologyXml:
    """The file that NCCL_TOPO_FILE names, or that NCCL_TOPO_DUMP_FILE wrote."""

    description: str


def _read_topology_xml(data: bytes, _source: Source, _shared: dict[Any, Any]) -> TopologyXml:
    text = decode(data)
    # PCI classes 03 and 02 are display and network controllers.
    gpus, adapters, processors = (text.count(mark) for mark in ('class="0x03', 'class="0x02', "<cpu "))
    return TopologyXml(f"{plural(gpus, 'GPU')} and {plural(adapters, 'NIC')} on {plural(processors, 'NUMA node')}")


def _is_topology_xml(head: bytes) -> bool:
    return b"<" in head and bool(_XML_START.match(decode(head)))


TOPOLOGY_XML_READER = ArtifactReader(
    name="nccl_topology", recognises=_is_topology_xml, read=_read_topology_xml, max_bytes=16 * 2**20
)
