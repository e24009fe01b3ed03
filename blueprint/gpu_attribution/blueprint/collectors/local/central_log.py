"""Finds the job's nodes in a log of many hosts: how each is spelled, and when it was last heard from."""

import re
from collections.abc import Collection, Iterable

from gpu_attribution.blueprint.collectors.clusters import SourceOrigin, domain_of
from gpu_attribution.engine.model.hosts import Hosts, short_name
from gpu_attribution.engine.text.prefix import LINE_HEAD_BYTES, Prefixes

# A host's name also stands in other hosts' messages.
_MOST_TRIED_IN_A_BLOCK = 50


class CentralLog:
    def __init__(self, nodes: Collection[str], prefixes: Prefixes) -> None:
        self._prefixes = prefixes
        self._nodes = {short_name(node).lower(): node for node in nodes}
        self._hosts = Hosts(list(nodes))
        # One pattern for all the names of one form, so that thousands of nodes cost no more than one.
        forms = {re.sub(r"\d+", r"\\d+", re.escape(name)) for node in nodes for name in _spellings(node)}
        self._names = re.compile(rf" ((?:{'|'.join(sorted(forms))})(?:[-.][\w.-]+)?)(?= )".encode())
        # By the name that the log gives a host: the latest time on its lines.
        self.latest: dict[bytes, float] = {}
        # Those with a domain in the logs of single nodes.
        self.full_names: set[bytes] = set()

    def names_a_node(self, line: bytes) -> bool:
        """True also of a line that names no host."""
        host = self._host_of(line)
        return host is None or self._node_of(host) is not None

    def read(self, blocks: Iterable[bytes]) -> None:
        for block in blocks:
            for name in filter(self._node_of, set(self._names.findall(block))):
                if (line := self._last_line_of(name, block)) is not None:
                    self.latest[name] = max(self.latest.get(name, 0), self._prefixes.time_of(line) or 0)

    def read_of_one_node(self, blocks: Iterable[bytes]) -> None:
        """A log server may file two hosts of one short name together. One host may also log both kinds of name."""
        for block in blocks:
            names = {name for name in set(self._names.findall(block)) - self.full_names if b"." in name}
            self.full_names.update(name for name in names if self._node_of(name) and self._last_line_of(name, block))

    def clock_offsets(self, tail: bytes, written: float) -> dict[str, float]:
        """By host, or "" for lines that name none: by how much its last line is dated later than it can have come."""
        offsets: dict[str, float] = {}
        # A line was written no earlier than those above it, and no later than the file.
        host, time, earliest = "", None, float("-inf")
        for line in tail.split(b"\n"):
            if dated := self._prefixes.time_of(line):
                host, time = (self._host_of(line) or b"").decode(errors="replace"), dated
                offsets[host] = time - written if time > written else min(0, time - earliest)
                earliest = max(earliest, time) if time <= written else earliest
        return offsets | {host: time - written} if time else {}

    def origin_of(self, name: bytes) -> SourceOrigin:
        return SourceOrigin("", self._node_of(name) or "", domain_of(name.decode()))

    def without(self, names: Collection[bytes], block: bytes) -> bytes:
        """With the lines of these hosts left empty."""
        if not any(name in block for name in names):
            return block
        return b"\n".join(b"" if self._host_of(line) in names else line for line in block.split(b"\n"))

    def _node_of(self, name: bytes) -> str | None:
        short = short_name(name.decode(errors="replace"))
        return self._nodes.get(short.lower()) or self._hosts.allocated(short)

    def _last_line_of(self, name: bytes, block: bytes) -> bytes | None:
        end = len(block)
        for _ in range(_MOST_TRIED_IN_A_BLOCK):
            if (position := block.rfind(b" %s " % name, 0, end)) < 0:
                break
            start = block.rfind(b"\n", 0, position) + 1
            line, end = block[start : start + LINE_HEAD_BYTES].partition(b"\n")[0], start
            if self._host_of(line) == name:
                return line
        return None

    def _host_of(self, line: bytes) -> bytes | None:
        span = self._prefixes.layout(line).origin.get("node")
        return line[span] if span else None


def _spellings(node: str) -> set[str]:
    return {short_name(node), short_name(node).lower()}
