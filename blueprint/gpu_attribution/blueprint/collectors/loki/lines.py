"""Writes a system log's entries in the forms that the engine knows, at Loki's times."""

import re
from datetime import tzinfo
from typing import Literal

from gpu_attribution.blueprint.collectors.loki.times import rfc3339, to_datetime
from gpu_attribution.blueprint.collectors.loki.unwrap import EntryMessage
from gpu_attribution.engine.model.hosts import Hosts
from gpu_attribution.rules.parsers.prefixes import NVIDIA_DAEMON_PREFIX, SLURM_DAEMON_PREFIX, split_system_prefix

# Fabric Manager and IMEX share one form, slurmd and slurmctld another. The engine tells them by it.
Daemon = Literal["nvidia", "slurm"]

_DAEMON_STAMPS: dict[Daemon, re.Pattern[str]] = {
    "nvidia": re.compile(NVIDIA_DAEMON_PREFIX),
    "slurm": re.compile(SLURM_DAEMON_PREFIX),
}
_PROGRAM = re.compile(r"[a-z][\w./@-]*|[\w./@()-]+\[\d+\]")
# Senders that say how a line travelled, and not who wrote it.
_RELAYS = re.compile(r"(?:r?syslog|syslog-ng|journal|fluent|vector|promtail|alloy).*")
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")


def daemon_of(text: str) -> Daemon | None:
    return next((daemon for daemon, stamp in _DAEMON_STAMPS.items() if stamp.match(text)), None)


def format_as_syslog(time: int, node: str, message: EntryMessage, hosts: Hosts) -> str:
    host, program, text = _split(message.text)
    sender = message.program or ""
    # A program that prints a line of another log is still the one who wrote this entry.
    if program and sender and not _RELAYS.fullmatch(sender) and program.partition("[")[0] not in sender:
        host, program, text = None, sender, message.text
    # A relay's log holds other nodes' lines, and their faults are not the relay's.
    if host and hosts.is_named_like_a_node(host):
        node = hosts.canonical_name(host) or node
    program = program or message.program or ""
    # A journal's unit stands for the daemon that it runs.
    program = program.removesuffix(".service")
    if not _PROGRAM.fullmatch(program):
        program = re.sub(r"^[^a-z]+|[^\w./@-]", "", program.lower()) or "unknown"
    return _prefixed(f"{rfc3339(time, '+00:00')} {node} {program}: ", text)


def as_daemon_log(time: int, daemon: Daemon, message: EntryMessage, zone: tzinfo) -> str:
    """These forms have no room for an offset, so the time is in the zone that the engine is told."""
    text = _split(message.text)[2]
    if own := _DAEMON_STAMPS[daemon].match(text):
        text = text[own.end() :]
    local = to_datetime(time).astimezone(zone).replace(tzinfo=None)
    if daemon == "slurm":
        return _prefixed(f"[{local.isoformat(timespec='milliseconds')}] ", text)
    return _prefixed(f"[{_MONTHS[local.month - 1]} {local:%d %Y %H:%M:%S}] ", text)


def _split(text: str) -> tuple[str | None, str | None, str]:
    """The host and program in a line's own prefix, and the rest."""
    prefix, rest = split_system_prefix(text)
    return (prefix.node, prefix.writer, rest) if prefix.writer else (None, None, text)


def _prefixed(prefix: str, text: str) -> str:
    return prefix + text.replace("\n", "\n" + prefix) + "\n"
