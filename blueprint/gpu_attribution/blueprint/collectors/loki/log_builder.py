"""Sorts one stream's entries into separate logs. Entries come newest first, so each log is built from its end."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from gpu_attribution.blueprint.collectors.clusters import SourceOrigin
from gpu_attribution.blueprint.collectors.loki import lines
from gpu_attribution.blueprint.collectors.loki.client import LokiEntry
from gpu_attribution.blueprint.collectors.loki.queries import JobQueries
from gpu_attribution.blueprint.core.settings.loki import LokiStream
from gpu_attribution.blueprint.evidence.spool import Segment, Spool
from gpu_attribution.engine import Observation
from gpu_attribution.engine.text.clock import parse_zone

# Ends the source names of the lines that a second look adds.
SECOND_LOOK_SUFFIX = "+further"
_MAX_BUFFERED_BYTES = 4 * 2**20
_MAX_NAME_LENGTH = 160
_NO_ORIGIN = SourceOrigin("", "", "")


class _LogKey(NamedTuple):
    node: str | None
    rank: int | None
    # The values of the stream's `log_labels`.
    names: tuple[str, ...]
    origin: SourceOrigin
    daemon: lines.Daemon | None = None


@dataclass
class _Log:
    # Both lists are newest first.
    buffered: list[str] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    dater: lines.JobLineDater = field(default_factory=lines.JobLineDater)


class LogBuilder:
    def __init__(self, stream: LokiStream, job: JobQueries, timezone: str, spool: Spool, ahead: int = 0) -> None:
        """`ahead` is the known error in the entries' times, in nanoseconds."""
        self._ahead = ahead
        self._stream, self._job, self._timezone, self._spool = stream, job, timezone, spool
        self._zone = parse_zone(timezone)
        self._logs: defaultdict[_LogKey, _Log] = defaultdict(_Log)
        self._daemons: dict[_LogKey, lines.Daemon] = {}
        self._buffered_bytes = 0

    @property
    def origins(self) -> set[SourceOrigin]:
        return {key.origin for key in self._logs}

    def prepend(self, entry: LokiEntry, origin: SourceOrigin = _NO_ORIGIN) -> None:
        stream = self._stream
        entry = entry._replace(time=entry.time - self._ahead) if self._ahead else entry
        names = tuple(filter(None, map(entry.get, stream.log_labels)))
        pod, rank = self._job.pod_of(entry), _as_rank(entry.get(stream.rank_label))
        key = _LogKey(self._job.node_of(entry), pod.rank if pod and rank is None else rank, names, origin)
        message = lines.unwrap(entry.line, stream.message_keys)
        if stream.kind == "job":
            log = self._logs[key]
            text = log.dater.render(entry.time, message.text)
        elif daemon := self._daemon(key, message):
            log = self._logs[key._replace(daemon=daemon)]
            text = lines.format_as_daemon_log(entry.time, daemon, message, self._zone)
        else:
            log = self._logs[key]
            program = message.program or next(filter(None, map(entry.get, stream.program_label)), None)
            if program == "kernel":
                program = lines.journal_program({"SYSLOG_IDENTIFIER": program, "_TRANSPORT": entry.get("transport")})
            message = lines.EntryMessage(message.text, program)
            text = lines.format_as_syslog(entry.time, key.node or "", message, self._job.hosts)
        log.buffered.append(text)
        self._buffered_bytes += len(text)
        if self._buffered_bytes > _MAX_BUFFERED_BYTES:
            self._flush()

    def finish(self, excluded: Collection[SourceOrigin] = ()) -> Iterator[Observation]:
        """Yields each log, but for those of the excluded origins."""
        self._flush()
        name_counts: defaultdict[str, int] = defaultdict(int)
        keys = (key for key in self._logs if key.origin not in excluded)
        for name, _, key in sorted((self._name(key), repr(key), key) for key in keys):
            name_counts[name.lower()] += 1
            number = name_counts[name.lower()]
            timezone = "UTC" if self._stream.pod_label else None
            yield Observation(
                source=f"loki/{self._stream.name}/{name}" + (f"+{number}" if number > 1 else ""),
                stream=self._spool.stream(reversed(self._logs[key].segments)),
                node=key.node,
                rank=key.rank,
                timezone=self._timezone if key.daemon else timezone,
                first_line=None,
            )

    def _daemon(self, key: _LogKey, message: lines.EntryMessage) -> lines.Daemon | None:
        if self._stream.kind == "slurmctld":
            return "slurm"
        daemon = lines.daemon_of(message.text)
        # One daemon writes a whole file, so the file's lines without a prefix belong to that daemon too.
        if daemon and key.names:
            self._daemons[key] = daemon
        return daemon or self._daemons.get(key)

    def _name(self, key: _LogKey) -> str:
        rank = None if key.rank is None else f"rank{key.rank}"
        names = [PurePosixPath(name).name for name in key.names] or [key.daemon or ""]
        name = "_".join(filter(None, (key.node, rank, *names)))
        return re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:_MAX_NAME_LENGTH].strip(".") or "output"

    def _flush(self) -> None:
        for log in self._logs.values():
            if text := "".join(reversed(log.buffered)):
                log.segments.append(self._spool.add(text.encode(errors="replace")))
            log.buffered.clear()
        self._buffered_bytes = 0


def _as_rank(value: str | None) -> int | None:
    return int(value) if value and value.isdecimal() and len(value) < 10 else None
