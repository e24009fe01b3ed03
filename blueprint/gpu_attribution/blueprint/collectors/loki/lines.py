"""Turns Loki's entries into the log lines that the engine reads: unwrapped from JSON, and dated by Loki's stamps."""

import json
import re
from collections.abc import Sequence
from datetime import tzinfo
from typing import Any, Literal, NamedTuple

from gpu_attribution.blueprint.collectors.loki.times import SECOND, rfc3339, to_datetime
from gpu_attribution.engine.model.hosts import Hosts
from gpu_attribution.engine.text.patterns import MASK_DIGITS, compiled
from gpu_attribution.engine.text.prefix import LINE_HEAD_BYTES
from gpu_attribution.rules.parsers.formats import journal_sender, journal_text
from gpu_attribution.rules.parsers.prefixes import NVIDIA_DAEMON_PREFIX, SLURM_DAEMON_PREFIX, split_system_prefix
from gpu_attribution.rules.parsers.timestamps import TIME_READERS

# Fabric Manager and IMEX share one line format, and slurmd and slurmctld another. The engine recognises them by it.
Daemon = Literal["nvidia", "slurm"]
_DAEMON_STAMPS: dict[Daemon, re.Pattern[str]] = {
    "nvidia": re.compile(NVIDIA_DAEMON_PREFIX),
    "slurm": re.compile(SLURM_DAEMON_PREFIX),
}
_PROGRAM = re.compile(r"[a-z][\w./@-]*|[\w./@()-]+\[\d+\]")
# The names of log relays, which say how a line travelled and not who wrote it.
_RELAYS = re.compile(r"(?:r?syslog|syslog-ng|journal|fluent|vector|promtail|alloy).*")
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
# A logger's JSON may be inside a container runtime's, which is inside a shipper's.
_MAX_JSON_LAYERS = 3
# The interval is long enough that no stamp comes between a process's last error and what it flushes on exit.
_STAMP_INTERVAL = 30 * SECOND
_MAX_CONTINUATION_PAUSE = SECOND // 2
# Lines that signatures read together with the line above: blank and indented ones, and the links of a traceback.
_CONTINUATION = re.compile(r"\s|$|Traceback \(|The above exception|During handling")


class EntryMessage(NamedTuple):
    text: str
    program: str | None = None


def unwrap(line: str, keys: Sequence[str]) -> EntryMessage:
    """Takes the message out of the JSON around it. A line that is not JSON, or has none of the keys, is the message."""
    program = None
    for _ in range(_MAX_JSON_LAYERS):
        if not line.startswith("{"):
            break
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            break
        values = (journal_text(_look_up(record, key)) for key in keys)
        texts = [text.rstrip("\r\n") for text in values if text is not None]
        if not texts:
            break
        line = "\n".join(filter(None, dict.fromkeys(texts)))
        program = journal_program(record) or program
    return EntryMessage(line.rstrip("\r\n"), program)


def journal_program(record: dict[str, Any]) -> str | None:
    """The program that wrote a journal record. One that only calls itself `kernel` is renamed to `user`."""
    sender = journal_sender(record)
    if not sender:
        return None
    return "user" if sender.startswith("kernel[") else sender.removesuffix("[0]")


def _look_up(record: dict[str, Any], key: str) -> object:
    if key in record:
        return record[key]
    outer, dot, inner = key.partition(".")
    return _look_up(record[outer], inner) if dot and isinstance(record.get(outer), dict) else None


class JobLineDater:
    """Dates the entries of one job log, newest first, by adding a line with Loki's time below some of them.

    A time inside a line would displace launcher labels, and signatures that match at a line's start. Output is also
    buffered, so Loki knows only by when a line had been printed. With closer dates, the steps that a dying process
    flushes would look like training that outlived the fault.
    """

    def __init__(self) -> None:
        self._dated_at: int | None = None
        self._next_entry = (0, "")

    def render(self, time: int, text: str) -> str:
        (next_time, next_text), self._next_entry = self._next_entry, (time, text)
        if self._dated_at is not None:
            read_together = next_time - time < _MAX_CONTINUATION_PAUSE and _CONTINUATION.match(next_text)
            if self._dated_at - time < _STAMP_INTERVAL or read_together:
                return f"{text}\n"
        self._dated_at = time
        return f"{text}\n" if _is_dated(text.rpartition("\n")[2]) else f"{text}\n-- {rfc3339(time)} --\n"


def _is_dated(line: str) -> bool:
    shape = line[:LINE_HEAD_BYTES].encode(errors="replace").translate(MASK_DIGITS)
    return any(reader.hint in shape and compiled(reader.pattern).search(shape) for reader in TIME_READERS)


def daemon_of(text: str) -> Daemon | None:
    return next((daemon for daemon, stamp in _DAEMON_STAMPS.items() if stamp.match(text)), None)


def format_as_syslog(time: int, node: str, message: EntryMessage, hosts: Hosts) -> str:
    host, program, text = _split_prefix(message.text)
    sender = message.program or ""
    # A program that prints a line of another log is still the writer of this entry.
    if program and sender and not _RELAYS.fullmatch(sender) and program.partition("[")[0] not in sender:
        host, program, text = None, sender, message.text
    # A relay's log holds other nodes' lines, and their faults are not the relay's.
    if host and hosts.is_named_like_a_node(host):
        node = hosts.canonical_name(host) or node
    # A systemd unit's name is used as the name of the daemon that it runs.
    program = (program or sender).removesuffix(".service")
    if not _PROGRAM.fullmatch(program):
        program = re.sub(r"^[^a-z]+|[^\w./@-]", "", program.lower()) or "unknown"
    return _prefix_lines(f"{rfc3339(time, '+00:00')} {node} {program}: ", text)


def format_as_daemon_log(time: int, daemon: Daemon, message: EntryMessage, zone: tzinfo) -> str:
    """These formats have no offset, so the time is written in the zone that the engine is given."""
    text = _split_prefix(message.text)[2]
    if own := _DAEMON_STAMPS[daemon].match(text):
        text = text[own.end() :]
    local = to_datetime(time).astimezone(zone).replace(tzinfo=None)
    if daemon == "slurm":
        return _prefix_lines(f"[{local.isoformat(timespec='milliseconds')}] ", text)
    return _prefix_lines(f"[{_MONTHS[local.month - 1]} {local:%d %Y %H:%M:%S}] ", text)


def _split_prefix(text: str) -> tuple[str | None, str | None, str]:
    """Returns the host and the program in a line's own prefix, and the rest of the line."""
    prefix, rest = split_system_prefix(text)
    return (prefix.node, prefix.writer, rest) if prefix.writer else (None, None, text)


def _prefix_lines(prefix: str, text: str) -> str:
    return prefix + text.replace("\n", "\n" + prefix) + "\n"
