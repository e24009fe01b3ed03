"""Recognises the XML file that NCCL_TOPO_FILE names, or that NCCL_TOPO_DUMP_FILE wrote."""

import re
from dataclasses import dataclass
from typing import Any

from gpu_attribution.engine.model.artifacts import ArtifactReader
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.text.reading import decode
from gpu_attribution.engine.text.wording import plural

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
