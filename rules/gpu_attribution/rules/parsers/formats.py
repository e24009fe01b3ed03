"""Tells kinds of log apart by content. A log that fits none is taken as a job's own output."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from typing import Any

from gpu_attribution.engine.model.definitions import LogFormat
from gpu_attribution.engine.text.prefix import KERNEL
from gpu_attribution.rules.parsers.prefixes import (
    DMESG_FACILITY,
    DMESG_PREFIX,
    NVIDIA_DAEMON_PREFIX,
    RFC_5424_PREFIX,
    SLURM_DAEMON_PREFIX,
    SYSLOG_PREFIX,
)

_LONGEST_RECORD_LINES = 10_000
_VERBOSE_HEAD = re.compile(rb"(?P<time>[A-Z][a-z]{2} [\d-]{10} [\d:.]{8,15} [A-Z]{1,5}) \[s=")


def _records(lines: Iterable[bytes]) -> Iterator[dict[str, Any] | bytes]:
    """One item a line: an object on the line where it starts, indented or not, or the line as it is."""
    held: list[bytes] = []
    for line in lines:
        if not held and b"{" not in line:
            yield line
            continue
        held.append(line)
        if held[0].strip() == b"{" and line.strip() not in (b"}", b"},") and len(held) < _LONGEST_RECORD_LINES:
            continue
        try:
            record = json.loads(b"".join(held).decode(errors="replace").strip("\x1e, "))
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict):
            yield record
            held = [b""] * (len(held) - 1)
        yield from held
        held = []
    yield from held


def _as_lines(prefix: str, message: object) -> bytes:
    if isinstance(message, list):  # the journal writes bytes that are not UTF-8 as numbers
        message = bytes(byte for byte in message if isinstance(byte, int) and 0 <= byte < 256).decode(errors="replace")
    parts = str(message or "").rstrip("\r\n").split("\n")
    return "\r".join(prefix + part for part in parts).encode(errors="replace")


def journal_sender(record: dict[str, Any]) -> str | None:
    """As syslog writes it. Any process may call itself `kernel`, but the journal records how the line arrived."""
    transport = record.get("_TRANSPORT")
    name = record.get("SYSLOG_IDENTIFIER") or record.get("_COMM") or transport
    if not isinstance(name, str):
        return None
    if name == KERNEL and transport in (None, KERNEL):
        return KERNEL
    pid = str(record.get("_PID", ""))
    return f"{re.sub(r'[^A-Za-z0-9_./@()-]', '_', name)}[{pid if pid.isdecimal() else int(name == KERNEL)}]"


def _field_records(lines: Iterable[bytes]) -> Iterator[dict[str, Any] | bytes]:
    """As `_records`, for journalctl's `export` and `verbose` forms, which give each field a line."""
    held: list[bytes] = []
    for line in chain(lines, [None]):
        if held and (
            line is None or not held[-1].strip() or _VERBOSE_HEAD.match(line) or len(held) > _LONGEST_RECORD_LINES
        ):
            # The first of a name stands, because a message's further lines may look like fields.
            pairs = (each.decode(errors="replace").strip().partition("=") for each in reversed(held))
            record = {name: value for name, _, value in pairs}
            if head := _VERBOSE_HEAD.match(held[0]):
                record["time"] = head["time"].decode()
            yield record if "MESSAGE" in record else b""
            yield from [b""] * (len(held) - 1)
            held = []
        held += [] if line is None else [line]


def _unwrap_journal(
    lines: Iterable[bytes], records: Callable[[Iterable[bytes]], Iterator[dict[str, Any] | bytes]] = _records
) -> Iterator[bytes]:
    for record in records(lines):
        if isinstance(record, bytes):
            yield record
            continue
        try:
            time = datetime.fromtimestamp(int(record["__REALTIME_TIMESTAMP"]) / 1e6, UTC).isoformat() + " "
        except (KeyError, TypeError, ValueError, OverflowError, OSError):
            time = f"{record['time']} " if "time" in record else ""
        sender = journal_sender(record) or KERNEL
        yield _as_lines(f"{time}{record.get('_HOSTNAME', 'localhost')} {sender}: ", record.get("MESSAGE"))


def _unwrap_docker(lines: Iterable[bytes]) -> Iterator[bytes]:
    for record in _records(lines):
        yield record if isinstance(record, bytes) else _as_lines(f"{record.get('time', '')} ", record.get("log"))


def _starts(first: str, somewhere: str) -> str:
    """A log whose first lines hold `first`, and whose start holds `somewhere`."""
    return rf"(?:.*\n){{0,3}}?{first}[\s\S]*?(?:{somewhere})"


_KERNEL_LINE = (
    rf"(?:[\w.-]+: )?(?:{DMESG_PREFIX}|{DMESG_FACILITY}"
    r"|(?:<\d+>)? *(?:kernel: |NVRM: |nvidia-nvswitch\d|mlx\d_core |pcieport |Lustre(?:Error)?: ))"
)

# The first that fits is used.
FORMATS = (
    LogFormat(name="kubernetes", log="controller", share=0, pattern=r"Kubernetes record of Workload/"),
    LogFormat(
        name="journal",
        log="node",
        share=0,
        pattern=r'[\s\x1e\[]*\{[\s\S]*?"(?:__REALTIME_TIMESTAMP|__CURSOR|_TRANSPORT)" ?:',
        unwrap=_unwrap_journal,
    ),
    LogFormat(
        name="journal",
        log="node",
        share=0,
        pattern=rf"(?:-- .*\n)?(?:__CURSOR=|__REALTIME_TIMESTAMP=|{_VERBOSE_HEAD.pattern.decode()})",
        unwrap=partial(_unwrap_journal, records=_field_records),
    ),
    LogFormat(name="job", log="job", share=0, pattern=r'\{"log": ?"', unwrap=_unwrap_docker),
    LogFormat(name="journal", log="node", share=0, pattern=r"-- (?:Logs begin|Journal begins|Boot \w+ --|No entries)"),
    LogFormat(name="syslog", log="node", pattern=SYSLOG_PREFIX),
    LogFormat(name="syslog", log="node", pattern=RFC_5424_PREFIX),
    LogFormat(name="dmesg", log="node", pattern=_KERNEL_LINE),
    LogFormat(
        name="imex",
        log="node",
        share=0,
        pattern="IMEX Log initializing|"
        + _starts(NVIDIA_DAEMON_PREFIX, "IMEX version|nvidia-imex|Node disconnect|unimport"),
    ),
    LogFormat(
        name="fabric_manager",
        log="node",
        share=0,
        pattern="Fabric Manager Log init|" + _starts(NVIDIA_DAEMON_PREFIX, ""),
    ),
    LogFormat(
        name="slurmd",
        log="node",
        share=0,
        pattern=_starts(
            SLURM_DAEMON_PREFIX,
            r"slurmd version|aunch(?:ing)? (?:task|batch job)|\[\d+\.(?:\d+|batch|extern)\] |\[job \d+\]",
        ),
    ),
    LogFormat(
        name="slurmctld",
        log="controller",
        share=0,
        pattern=_starts(
            SLURM_DAEMON_PREFIX, r"Job(?:Id|ID)=|slurmctld|_slurm_rpc|sched: |update_node|Nodes? \S+ (?:no[tw]|unexp)"
        ),
    ),
    LogFormat(name="node_events", log="controller", share=0, pattern=r" *NodeName[ |]+TimeStart\b"),
    LogFormat(
        name="health_check",
        log="node",
        share=0,
        pattern=_starts(
            r"(?:[^\sa-z]{0,40}+ {1,40}+|(?=\S{0,80}\d)\S{1,80}+ {1,8}+|[A-Z][a-z]{2} ){0,10}?"
            r"(?:Node Health Check|nhc: +Health|Running check: |Successfully ran diagnostic|Health Monitor Report)",
            "",
        ),
    ),
)

# For a job whose cause is unknown, lines with these words (in any case) are shown, unless they are plainly routine.
ERROR_LIKE = r"error|fatal|fail(?:ed|ure)|exception|panic|abort|denied|refused|timed out|killed|cannot|unable to"
NOT_AN_ERROR = (
    r"Root Cause \(|Failures:|NO_OTHER_FAILURES|\.py FAILED|Exception raised from|above exception|errors might be async"
    r'|\b(?:INFO|DEBUG)\b|File "|frame #|error_file|elastic/errors|: +(?:0|No|N/A)$|  raise |^\s*(?:#|\w+ Errors$)'
)
