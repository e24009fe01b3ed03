"""Reads which switch port each host port is cabled to, from the output of `ibnetdiscover` or from CSV."""

import ipaddress
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from gpu_attribution.blueprint.fleet.suspects.records import port_name
from gpu_attribution.engine import InputError
from gpu_attribution.engine.model.hosts import Hosts
from gpu_attribution.engine.text.csv_tables import NoHeader, csv_rows
from gpu_attribution.engine.text.reading import decode
from gpu_attribution.engine.text.wording import printable

_MAX_FILE_BYTES = 256 * 2**20
_DEVICE = re.compile(r'(Switch|Ca|Rt)\s+\d+\s+"[SHR]-([0-9a-f]+)"(?:\s*#\s*"(.*)")?')
_TO_A_HOST = re.compile(
    r'\[(\d+)\](?:\[ext \d+\])?\s*"H-[0-9a-f]+"\[(\d+)\](?:\[ext \d+\])?\s*\(([0-9a-f]+)\)\s*#\s*"(.*)"'
)
# A line of `ibnetdiscover --ports`.
_PORTS = re.compile(r"SW +\d+ +(\d+) 0x([0-9a-f]+) .*? - CA +\d+ +(\d+) 0x([0-9a-f]+) \( '(.*)' - '(.*)' \)")
# How a managed switch describes itself: MF0;leaf-01:MQM9700/U1.
_MANAGED = re.compile(r"MF\d+;([^:]+):.*")
# The CSV columns, by their headings in lower case and without spaces or punctuation.
_COLUMNS = {
    **dict.fromkeys(("node", "nodename", "host", "hostname"), "node"),
    **dict.fromkeys(("port", "hostport", "hca", "device"), "port"),
    **dict.fromkeys(("switch", "switchname"), "switch"),
    **dict.fromkeys(("address", "ip", "ipaddress"), "address"),
    "switchport": "switch_port",
}


class Cable(NamedTuple):
    node: str
    port: str
    switch: str
    switch_port: str
    guid: int | None = None
    address: str = ""


class Cabling:
    """The cables of one cluster's nodes, with the node names spelled as its scheduler spells them."""

    def __init__(self, cables: Sequence[Cable], nodes: Sequence[str]) -> None:
        hosts = Hosts(nodes)
        spelled = {name: hosts.allocated(name) for name in {each.node for each in cables}}
        in_cluster = [each._replace(node=spelled[each.node] or "") for each in cables if spelled[each.node]]
        self.cables = [each for each in in_cluster if each.switch]
        self.node_by_address = {each.address: each.node for each in in_cluster if each.address}
        self._by_guid = {each.guid: each for each in in_cluster if each.guid}
        self.of_node: defaultdict[str, dict[str, Cable]] = defaultdict(dict)
        for cable in self.cables:
            self.of_node[cable.node][cable.port] = cable

    def at(self, node: str, port: str | None) -> Cable | None:
        """The cable at a port. A node's only cable also fits if either the caller or the file names no port."""
        ports = self.of_node.get(node, {})
        if len(ports) == 1 and (not port or "" in ports):
            return next(iter(ports.values()))
        return ports.get(port or "")

    def with_gid(self, gid: str | None) -> Cable | None:
        """The cable at the port with this GID. An InfiniBand port's GID ends in its GUID."""
        if not (gid and self._by_guid):
            return None
        try:
            return self._by_guid.get(int(ipaddress.IPv6Address(gid)) % 2**64)
        except ValueError:
            return None


def read_cables(path: Path) -> Sequence[Cable]:
    """The cables that a file lists. Raises InputError if it cannot be read."""
    try:
        status = path.stat()
        if status.st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {_MAX_FILE_BYTES >> 20} MiB")
        return _read(path, status.st_mtime_ns, status.st_size)
    except NoHeader as error:
        problem = "it is neither the output of ibnetdiscover, nor CSV headed node,port,switch,switch_port"
        raise InputError(f"{path}: cannot read the cabling: {problem}") from error
    except (OSError, ValueError, InputError) as error:
        raise InputError(f"{path}: cannot read the cabling: {getattr(error, 'strerror', None) or error}") from error


@lru_cache(maxsize=8)
def _read(path: Path, *version: int) -> Sequence[Cable]:
    """`version` is unused, but makes the cache miss when the file has changed."""
    text = decode(path.read_bytes())
    lines = [line.strip() for line in text.splitlines()]
    if any(_DEVICE.match(line) or _PORTS.match(line) for line in lines):
        cables = list(_from_ibnetdiscover(lines))
    else:
        cables = list(_from_csv(text)) if any(lines) else []
    if not cables:
        raise ValueError("it lists no cable between a host and a switch")
    return cables


def _from_ibnetdiscover(lines: Sequence[str]) -> Iterator[Cable]:
    names: dict[str, str] = {}
    found: list[tuple[str, ...]] = []
    switch = None
    for line in lines:
        if device := _DEVICE.match(line):
            switch = device[2] if device[1] == "Switch" else None
            if switch:
                names[switch] = device[3] or ""
        elif switch and (link := _TO_A_HOST.match(line)):
            found.append((switch, *link.groups()))
        elif row := _PORTS.match(line):
            names[row[2]] = row[5]
            found.append((row[2], row[1], row[3], row[4], row[6]))
    names = {guid: _MANAGED.sub(r"\1", name).strip() for guid, name in names.items()}
    # Unmanaged switches all have their maker's name, so a name that repeats is replaced by the GUID.
    name_counts = Counter(names.values())
    names = {guid: printable(name) if name and name_counts[name] == 1 else f"S-{guid}" for guid, name in names.items()}
    for switch, switch_port, number, guid, description in found:
        node, _, adapter = printable(description).strip().partition(" ")
        port = port_name(f"{adapter}:{number}") if adapter or number != "1" else ""
        yield Cable(node, port, names[switch], switch_port, int(guid, 16))


def _columns(header: Sequence[str]) -> dict[str, int]:
    plain = (re.sub(r"\(.*\)|[\W_]", "", name.lower()) for name in header)
    found = {_COLUMNS[name]: place for place, name in enumerate(plain) if name in _COLUMNS}
    return found if "node" in found and {"switch", "address"} & found.keys() else {}


def _from_csv(text: str) -> Iterator[Cable]:
    for row in csv_rows(text, _columns):
        if row.is_footer:
            continue
        cells = defaultdict(str, {name: printable(cell) for name, cell in row.cells.items()})
        if not cells["node"] or not (cells["switch"] or cells["address"]):
            raise ValueError(f"{row.place} should name a node, and a switch or an address")
        port = port_name(cells["port"])
        yield Cable(cells["node"], port, cells["switch"], cells["switch_port"], address=cells["address"])
