"""Asks Slurm's accounting about many jobs at a time. Never as JSON, which reports a failed job's exit code as 0."""

import re
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import NamedTuple

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.evidence.sacct import SacctRow, read_time
from gpu_attribution.blueprint.schedulers.slurm.commands import Commands, format_time_argument

_LISTED = ("JobID", "JobIDRaw", "Cluster", "State", "Submit", "Start", "End", "NodeList", "JobName", "WorkDir")
_DETAILED = (*_LISTED, "User", "UID", "Account", "Partition", "ExitCode", "AllocTRES")
# One field that a release lacks fails the whole call.
_OPTIONAL = ("SubmitLine", "FailedNode", "StdOut", "StdErr", "SLUID", "Restarts", "SegmentSize")
_ENDED = "BF,CA,CD,DL,F,NF,OOM,PR,RQ,TO"
_SECONDS_TO_FILL_A_STUB = 6
_LONGEST_STUB = timedelta(minutes=10)
_SCRIPT_HEADING = re.compile(r"^Batch Script for (\S+)\n-{20,}\n", re.MULTILINE)


class SacctmgrEvent(NamedTuple):
    node: str
    start: datetime
    end: datetime | None
    state: str
    reason: str


class Accounting:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands

    @cached_property
    def optional_fields(self) -> tuple[str, ...]:
        offered = self._commands.run("sacct", "--helpformat").lower().split()
        return tuple(name for name in _OPTIONAL if name.lower() in offered)

    @cached_property
    def clusters(self) -> list[str]:
        return self._commands.run("sacctmgr", "--noheader", "--parsable2", "show", "cluster", "format=Cluster").split()

    def ended(self, since: datetime, until: datetime, clusters: Sequence[str]) -> list[SacctRow]:
        """One row for each allocation, without its steps. Stubs are waited for once, and else left to a later sweep."""
        rows = self._ended(since, until, clusters)
        if stubs := list(filter(is_stub, rows)):
            time.sleep(_SECONDS_TO_FILL_A_STUB)
            first = min(read_time(row.get("end"), UTC) or since for row in stubs)
            rows += self._ended(max(since, first - timedelta(seconds=1)), until, clusters)
        return [row for row in rows if not is_stub(row)]

    def _ended(self, since: datetime, until: datetime, clusters: Sequence[str]) -> list[SacctRow]:
        period = (f"--starttime={format_time_argument(since)}", f"--endtime={format_time_argument(until)}")
        return self._rows(_LISTED, clusters, "--allocations", f"--state={_ENDED}", *period)

    def running(self, clusters: Sequence[str]) -> list[SacctRow]:
        """Without their steps. Given a state and no period, sacct lists the jobs that are in it now."""
        return self._rows((*_DETAILED, *self.optional_fields), clusters, "--allocations", "--state=R")

    def jobs(self, ids: Sequence[str], clusters: Sequence[str]) -> list[SacctRow]:
        return self._rows((*_DETAILED, *self.optional_fields), clusters, f"--jobs={','.join(ids)}")

    def of_user(self, user: str, since: datetime, until: datetime, cluster: str) -> list[SacctRow]:
        """Without their steps: the user's jobs (anyone's, for no user) that were eligible or running in the period."""
        period = (f"--starttime={format_time_argument(since)}", f"--endtime={format_time_argument(until)}")
        return self._rows((*_DETAILED, *self.optional_fields), [cluster], "--allocations", *period, user=user)

    def await_starts(self, until: datetime) -> None:
        """The controller sends starts in batches, so accounting lists a job only some seconds after it began."""
        time.sleep(
            min(_SECONDS_TO_FILL_A_STUB, max(0, _SECONDS_TO_FILL_A_STUB - (datetime.now(UTC) - until).total_seconds()))
        )

    def scripts(self, ids: Sequence[str], clusters: Sequence[str]) -> dict[str, str]:
        """Kept only with AccountingStoreFlags=job_script."""
        output = self._commands.run_once("sacct", "--batch-script", f"--jobs={','.join(ids)}", *_on(clusters))
        _, *parts = _SCRIPT_HEADING.split(output)
        # A script can hold another job's heading.
        seen = Counter(parts[::2])
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return {job: script for job, script in pairs if seen[job] == 1 and script.startswith("#!")}

    def node_events(self, since: datetime, until: datetime, cluster: str) -> list[SacctmgrEvent]:
        output = self._commands.run(
            "sacctmgr",
            *("--parsable2", "--noheader", "show", "event", "event=node", f"clusters={cluster}"),
            *(f"start={format_time_argument(since)}", f"end={format_time_argument(until)}"),
            "format=NodeName,TimeStart,TimeEnd,State,Reason",
        )
        rows = [
            values for line in output.split("\n") if len(values := line.split("|", 4)) == len(SacctmgrEvent._fields)
        ]
        return [
            SacctmgrEvent(node, began, read_time(end, UTC), state, reason)
            for node, start, end, state, reason in rows
            if (began := read_time(start, UTC))
        ]

    def _rows(self, fields: Sequence[str], clusters: Sequence[str], *selection: str, user: str = "") -> list[SacctRow]:
        # Names and paths are printed as they are, so a delimiter that a job's owner could know lets them forge rows.
        delimiter = f"\x1f{secrets.token_hex(6)}"
        output = self._commands.run(
            "sacct",
            f"--user={user}" if user else "--allusers",
            *("--duplicates", "--noheader", "--parsable", f"--delimiter={delimiter}"),
            f"--format={','.join(fields)}",
            *selection,
            *_on(clusters),
        )
        *values, rest = output.split(delimiter)
        if rest.strip() or len(values) % len(fields):
            raise BackendError("sacct's output is cut short, or is not in the format that was asked for")
        names = [name.lower() for name in fields]
        rows: list[SacctRow] = []
        for first in range(0, len(values), len(fields)):
            row = dict(zip(names, values[first : first + len(fields)], strict=True))
            row["jobid"] = row["jobid"].strip()
            if row["nodelist"].startswith("None"):  # some releases give a job that never ran its end as its start
                row["start"] = "None"
            if row["state"] != "REVOKED":  # a federated job's copy on a cluster where it did not run
                rows.append(SacctRow("sacct", len(rows) + 1, row))
        return rows


def is_stub(row: SacctRow) -> bool:
    """A job's end can reach accounting before its start. For some seconds it then has no name, folder or array id."""
    end = read_time(row.get("end"), UTC)
    nameless = "." not in row.id and row.get("jobname") == "allocation" and not row.get("workdir")
    return nameless and (end is None or datetime.now(UTC) - end < _LONGEST_STUB)


def _on(clusters: Sequence[str]) -> list[str]:
    return [f"--clusters={','.join(clusters)}"] if clusters else []
