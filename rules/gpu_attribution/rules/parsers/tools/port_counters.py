"""Parses port counters, as `grep` over sysfs, `rdma statistic`, `perfquery`, `ethtool -S` or our script prints them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpu_attribution.engine.model.artifacts import PrintoutLine, PrintoutReader


class CongestionCounter(NamedTuple):
    """A kind of counter that rises when the fabric is congested."""

    # The id of its [[metric]].
    metric: str
    name_pattern: str
    noun: str
    # A slower rise is not reported, since a healthy but busy fabric shows some of each.
    min_per_second: float


CONGESTION_COUNTERS = (
    CongestionCounter(
        "port-pause-frames", r"[rt]x_(?:pause_ctrl_phy|prio[0-7]_pause|global_pause)", "pause frames", 100
    ),
    CongestionCounter("port-congestion-notices", "np_cnp_sent|rp_cnp_handled", "congestion notifications", 100),
    CongestionCounter(
        "port-retransmissions", "packet_seq_err|local_ack_timeout_err|roce_adp_retrans", "retransmissions", 1
    ),
    CongestionCounter("port-transmit-waits", "port_xmit_wait|PortXmitWait", "ticks spent waiting to send", 10_000_000),
)

_NAME = "(?:" + "|".join(counter.name_pattern for counter in CONGESTION_COUNTERS) + ")"
_COUNT = r"(?P<count>\d{1,20})\b"
_SYSFS_LINE = re.compile(rf"(?P<device>[\w.-]+)/(?:ports/(?P<port>\d+)/\w+/)?(?P<name>{_NAME}): ?{_COUNT}")
_NAME_AND_COUNT = re.compile(rf"\b(?P<name>{_NAME})(?::[ .]*| ){_COUNT}")
_HEADING = re.compile(
    r"link (?P<device>[\w.-]+)/(?P<port>\d+) |# Port (?:extended )?counters: (?P<lid>Lid \d+ port \d+)"
)


@dataclass(frozen=True)
class PortCounters:
    # Keyed by port and counter name. `ethtool -S` does not name its port, which is then empty.
    counts: Mapping[tuple[str, str], tuple[int, PrintoutLine]]


def _read(lines: Sequence[PrintoutLine]) -> PortCounters | None:
    counts, port = {}, ""
    for line in lines:
        if match := _SYSFS_LINE.search(line.text):
            counts[_port_name(match), match["name"]] = int(match["count"]), line
            continue
        if heading := _HEADING.match(line.text.strip()):
            port = heading["lid"] or _port_name(heading)
        for match in _NAME_AND_COUNT.finditer(line.text):
            counts[port, match["name"]] = int(match["count"]), PrintoutLine(line.number, match[0])
    return PortCounters(counts) if counts else None


def _port_name(match: re.Match[str]) -> str:
    return ":".join(filter(None, (match["device"], match["port"])))


READER = PrintoutReader(
    name="port_counters",
    triggers=("ort counters", "extended counters", "NIC statistics:", r"link \w{1,32}/\d ", rf"[/ ]{_NAME}:"),
    opens=(
        rf"(?P<unit>### port counters|# Port (?:extended )?counters: Lid \d+ port \d+|NIC statistics:|link \w+/\d "
        rf"|[\w./-]*{_NAME}:)"
    ),
    holds=r"[\w./-]+:[ .]*\d+$|date \d",
    keeps="date ",
    dated_by="^date ",
    read=_read,
)
