"""Recognises kinds of log by their content, and unwraps JSON logs. Any other log is taken as a job's own output."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

from gpu_attribution.engine.model.definitions import LogFormat
from gpu_attribution.engine.text.prefix import KERNEL
from gpu_attribution.rules.parsers import prefixes
from gpu_attribution.rules.parsers.tools import py_spy

_MAX_RECORD_LINES = 10_000
_VERBOSE_HEAD = re.compile(rb"(?P<time>[A-Z][a-z]{2} [\d-]{10} [\d:.]{8,15} [A-Z]{1,5}) \[s=")

# The readers below yield one item for each line, so that line numbers stay right: a record's fields for the line on
# which it starts, b"" for its other lines, and any line outside a record as it is.
_Items = Iterator[dict[str, Any] | bytes]


def journal_text(value: object) -> str | None:
    """The text of a journal field, or None if it holds none. The journal writes non-UTF-8 text as a list of bytes."""
    if isinstance(value, list) and value and all(isinstance(byte, int) and 0 <= byte < 256 for byte in value):
        return bytes(value).decode(errors="replace")
    return value if isinstance(value, str) else None


def journal_sender(record: dict[str, Any]) -> str | None:
    """A record's sender as syslog writes it, such as `sshd[42]`.

    Any process may call itself `kernel`, so such a sender is given a pid unless the record came from the kernel's log.
    """
    transport = record.get("_TRANSPORT")
    name = record.get("SYSLOG_IDENTIFIER") or record.get("_COMM") or transport
    if not isinstance(name, str):
        return None
    if name == KERNEL and transport in (None, KERNEL):
        return KERNEL
    pid = str(record.get("_PID", ""))
    if not pid.isdecimal():
        pid = "1" if name == KERNEL else "0"
    return f"{re.sub(r'[^A-Za-z0-9_./@()-]', '_', name)}[{pid}]"


def _json_records(lines: Iterable[bytes]) -> _Items:
    """Reads JSON objects, each on one line or indented over several."""
    pending: list[bytes] = []
    for line in lines:
        if not pending and b"{" not in line:
            yield line
            continue
        pending.append(line)
        is_unfinished = pending[0].strip() == b"{" and line.strip() not in (b"}", b"},")
        if is_unfinished and len(pending) < _MAX_RECORD_LINES:
            continue
        try:
            record = json.loads(b"".join(pending).decode(errors="replace").strip("\x1e, "))
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict):
            yield record
            pending = [b""] * (len(pending) - 1)
        yield from pending
        pending = []
    yield from pending


def _field_records(lines: Iterable[bytes]) -> _Items:
    """Reads journalctl's `export` and `verbose` forms, which give each field a line."""
    pending: list[bytes] = []
    for line in lines:
        if pending and (not pending[-1].strip() or _VERBOSE_HEAD.match(line) or len(pending) > _MAX_RECORD_LINES):
            yield from _field_record(pending)
            pending = []
        pending.append(line)
    if pending:
        yield from _field_record(pending)


def _field_record(lines: list[bytes]) -> _Items:
    # The first field of each name wins, because a message's further lines may look like fields.
    pairs = (line.decode(errors="replace").strip().partition("=") for line in reversed(lines))
    record = {name: value for name, _, value in pairs}
    if head := _VERBOSE_HEAD.match(lines[0]):
        record["time"] = head["time"].decode()
    yield record if "MESSAGE" in record else b""
    yield from [b""] * (len(lines) - 1)


def _unwrap_journal(lines: Iterable[bytes], read: Callable[[Iterable[bytes]], _Items]) -> Iterator[bytes]:
    """Rewrites journal records as syslog lines."""
    for record in read(lines):
        if isinstance(record, bytes):
            yield record
            continue
        try:
            time = datetime.fromtimestamp(int(record["__REALTIME_TIMESTAMP"]) / 1e6, UTC).isoformat() + " "
        except (KeyError, TypeError, ValueError, OverflowError, OSError):
            time = f"{record['time']} " if "time" in record else ""
        sender = journal_sender(record) or KERNEL
        yield _as_line(f"{time}{record.get('_HOSTNAME', 'localhost')} {sender}: ", record.get("MESSAGE"))


def _unwrap_docker(lines: Iterable[bytes]) -> Iterator[bytes]:
    for record in _json_records(lines):
        yield record if isinstance(record, bytes) else _as_line(f"{record.get('time', '')} ", record.get("log"))


def _as_line(prefix: str, message: object) -> bytes:
    """A message's own lines each get the prefix, and are joined by carriage returns to keep one line number."""
    parts = (journal_text(message) or str(message or "")).rstrip("\r\n").split("\n")
    return "\r".join(prefix + part for part in parts).encode(errors="replace")


def _log_start(first: str, later: str = "") -> str:
    """A pattern for a log in which one of the first four lines starts with `first`, and `later` follows anywhere."""
    return rf"(?:.*\n){{0,3}}?{first}[\s\S]*?(?:{later})"


_KERNEL_LINE = (
    rf"(?:[\w.-]+: )?(?:{prefixes.DMESG_PREFIX}|{prefixes.DMESG_FACILITY}"
    r"|(?:<\d+>)? *(?:kernel: |NVRM: |nvidia-nvswitch\d|mlx\d_core |pcieport |Lustre(?:Error)?: ))"
)
_JSON_JOURNAL = r'[\s\x1e\[]*\{[\s\S]*?"(?:__REALTIME_TIMESTAMP|__CURSOR|_TRANSPORT)" ?:'
_FIELD_JOURNAL = rf"(?:-- .*\n)?(?:__CURSOR=|__REALTIME_TIMESTAMP=|{_VERBOSE_HEAD.pattern.decode()})"
_IMEX_WORDS = "IMEX version|nvidia-imex|Node disconnect|unimport"
_SLURMD_WORDS = r"slurmd version|aunch(?:ing)? (?:task|batch job)|\[\d+\.(?:\d+|batch|extern)\] |\[job \d+\]"
_SLURMCTLD_WORDS = r"Job(?:Id|ID)=|slurmctld|_slurm_rpc|sched: |update_node|Nodes? \S+ (?:no[tw]|unexp)"
_HEALTH_CHECK_LINE = (
    r"(?:[^\sa-z]{0,40}+ {1,40}+|(?=\S{0,80}\d)\S{1,80}+ {1,8}+|[A-Z][a-z]{2} ){0,10}?"
    r"(?:Node Health Check|nhc: +Health|Running check: |Successfully ran diagnostic|Health Monitor Report)"
)

# The first format that fits is used.
FORMATS = (
    LogFormat("kubernetes", "controller", r"Kubernetes record of Workload/"),
    LogFormat("journal", "node", _JSON_JOURNAL, unwrap=partial(_unwrap_journal, read=_json_records)),
    LogFormat("journal", "node", _FIELD_JOURNAL, unwrap=partial(_unwrap_journal, read=_field_records)),
    LogFormat("job", "job", r'\{"log": ?"', unwrap=_unwrap_docker),
    LogFormat("job", "job", _log_start(py_spy.DUMP_START), unwrap=py_spy.without_values),
    LogFormat("journal", "node", r"-- (?:Logs begin|Journal begins|Boot \w+ --|No entries)"),
    LogFormat("syslog", "node", prefixes.SYSLOG_PREFIX, share=0.5),
    LogFormat("syslog", "node", prefixes.RFC_5424_PREFIX, share=0.5),
    LogFormat("dmesg", "node", _KERNEL_LINE, share=0.5),
    LogFormat("imex", "node", "IMEX Log initializing|" + _log_start(prefixes.NVIDIA_DAEMON_PREFIX, _IMEX_WORDS)),
    LogFormat("fabric_manager", "node", "Fabric Manager Log init|" + _log_start(prefixes.NVIDIA_DAEMON_PREFIX)),
    LogFormat("slurmd", "node", _log_start(prefixes.SLURM_DAEMON_PREFIX, _SLURMD_WORDS)),
    LogFormat("slurmctld", "controller", _log_start(prefixes.SLURM_DAEMON_PREFIX, _SLURMCTLD_WORDS)),
    LogFormat("node_events", "controller", r" *NodeName[ |]+TimeStart\b"),
    LogFormat("health_check", "node", _log_start(_HEALTH_CHECK_LINE)),
)

# The plainest words of an error, in any case.
ERROR_LIKE = r"error|fatal|fail(?:ed|ure)|exception|panic|abort|denied|refused|timed out|killed|cannot|unable to"
