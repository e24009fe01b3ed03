"""Finds the job's nodes in a log of many hosts: how the log spells each, and when each last logged."""

import re
from collections.abc import Collection, Iterable

from gpu_attribution.blueprint.collectors.clusters import SourceOrigin, domain_of
from gpu_attribution.engine.model.hosts import Hosts, short_name
from gpu_attribution.engine.text.prefix import LINE_HEAD_BYTES, Prefixes

# A host's name also occurs in other hosts' messages, so several lines may have to be tried.
_MAX_TRIES_PER_BLOCK = 50


class CentralLog:
    def __init__(self, nodes: Collection[str], prefixes: Prefixes) -> None:
        self._prefixes = prefixes
        self._nodes = {short_name(node).lower(): node for node in nodes}
        self._hosts = Hosts(list(nodes))
        # Names that differ only in digits share one pattern, so that thousands of nodes cost no more than one.
        spellings = {short_name(node) for node in nodes} | set(self._nodes)
        forms = {re.sub(r"\d+", r"\\d+", re.escape(name)) for name in spellings}
        self._names = re.compile(rf" ((?:{'|'.join(sorted(forms))})(?:[-.][\w.-]+)?)(?= )".encode())
        # The latest time on each host's lines, keyed by the host's name in the log.
        self.latest: dict[bytes, float] = {}
        # The host names with a domain that were seen in the logs of single nodes.
        self.full_names: set[bytes] = set()

    def is_from_job_node(self, line: bytes) -> bool:
        """Whether a line comes from one of the job's nodes, or names no host at all."""
        host = self._host_of(line)
        return host is None or self._node_of(host) is not None

    def scan(self, blocks: Iterable[bytes]) -> None:
        for block in blocks:
            for name in filter(self._node_of, set(self._names.findall(block))):
                if (line := self._last_line_of(name, block)) is not None:
                    self.latest[name] = max(self.latest.get(name, 0), self._prefixes.time_of(line) or 0)

    def scan_node_log(self, blocks: Iterable[bytes]) -> None:
        """Notes the full host names, since a log server may put two hosts with one short name in one file."""
        for block in blocks:
            names = {name for name in set(self._names.findall(block)) - self.full_names if b"." in name}
            self.full_names.update(name for name in names if self._node_of(name) and self._last_line_of(name, block))

    def clock_offsets(self, tail: bytes, written: float) -> dict[str, float]:
        """By how many seconds each host's last line is dated ahead. Lines that name no host are under ""."""
        offsets: dict[str, float] = {}
        # A line was written no earlier than those above it, and no later than the file.
        host, time, earliest = "", None, float("-inf")
        for line in tail.split(b"\n"):
            if dated := self._prefixes.time_of(line):
                host, time = (self._host_of(line) or b"").decode(errors="replace"), dated
                offsets[host] = time - written if time > written else min(0, time - earliest)
                earliest = max(earliest, time) if time <= written else earliest
        if time:  # the file's last dated line was written when the file was
            offsets[host] = time - written
        return offsets

    def origin_of(self, name: bytes) -> SourceOrigin:
        return SourceOrigin("", self._node_of(name) or "", domain_of(name.decode()))

    def blank_hosts(self, names: Collection[bytes], block: bytes) -> bytes:
        """Returns the block with the lines of these hosts emptied, so that other lines keep their numbers."""
        if not any(name in block for name in names):
            return block
        return b"\n".join(b"" if self._host_of(line) in names else line for line in block.split(b"\n"))

    def _node_of(self, name: bytes) -> str | None:
        short = short_name(name.decode(errors="replace"))
        return self._nodes.get(short.lower()) or self._hosts.allocated(short)

    def _last_line_of(self, name: bytes, block: bytes) -> bytes | None:
        end = len(block)
        for _ in range(_MAX_TRIES_PER_BLOCK):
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
