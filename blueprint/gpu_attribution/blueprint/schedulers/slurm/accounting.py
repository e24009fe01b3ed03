"""Asks Slurm's accounting about many jobs at a time. sacct's JSON is not used: it gives failed jobs exit code 0."""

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
from gpu_attribution.blueprint.schedulers.slurm.commands import Commands, cluster_option, format_time_argument

_BRIEF_FIELDS = ("JobID", "JobIDRaw", "Cluster", "State", "Submit", "Start", "End", "NodeList", "JobName", "WorkDir")
_DETAILED_FIELDS = (*_BRIEF_FIELDS, "User", "UID", "Account", "Partition", "ExitCode", "AllocTRES")
# Older releases lack some of these, and one unknown field fails the whole call.
_OPTIONAL_FIELDS = ("SubmitLine", "FailedNode", "StdOut", "StdErr", "SLUID", "Restarts", "SegmentSize")
_ENDED_STATES = "BF,CA,CD,DL,F,NF,OOM,PR,RQ,TO"
EVENT_FIELDS = ("NodeName", "TimeStart", "TimeEnd", "State", "Reason")
_ACCOUNTING_DELAY_SECONDS = 6
_MAX_STUB_AGE = timedelta(minutes=10)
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
        return tuple(name for name in _OPTIONAL_FIELDS if name.lower() in offered)

    @cached_property
    def clusters(self) -> list[str]:
        return self._commands.run("sacctmgr", "--noheader", "--parsable2", "show", "cluster", "format=Cluster").split()

    def ended(self, since: datetime, until: datetime, clusters: Sequence[str]) -> list[SacctRow]:
        """One row for each allocation, without steps. Stubs are waited for once, and then left to a later sweep."""
        rows = self._ended(since, until, clusters)
        if stubs := list(filter(is_stub, rows)):
            time.sleep(_ACCOUNTING_DELAY_SECONDS)
            first = min(read_time(row.get("end"), UTC) or since for row in stubs)
            rows += self._ended(max(since, first - timedelta(seconds=1)), until, clusters)
        return [row for row in rows if not is_stub(row)]

    def _ended(self, since: datetime, until: datetime, clusters: Sequence[str]) -> list[SacctRow]:
        period = (f"--starttime={format_time_argument(since)}", f"--endtime={format_time_argument(until)}")
        return self._rows(_BRIEF_FIELDS, clusters, "--allocations", f"--state={_ENDED_STATES}", *period)

    def running(self, clusters: Sequence[str]) -> list[SacctRow]:
        """The running allocations. Given a state and no period, sacct lists the jobs that are in that state now."""
        return self._rows((*_DETAILED_FIELDS, *self.optional_fields), clusters, "--allocations", "--state=R")

    def jobs(self, ids: Sequence[str], clusters: Sequence[str]) -> list[SacctRow]:
        return self._rows((*_DETAILED_FIELDS, *self.optional_fields), clusters, f"--jobs={','.join(ids)}")

    def of_user(self, user: str, since: datetime, until: datetime, cluster: str) -> list[SacctRow]:
        """The user's allocations (anyone's, if `user` is empty) that were eligible or running in the period."""
        period = (f"--starttime={format_time_argument(since)}", f"--endtime={format_time_argument(until)}")
        return self._rows((*_DETAILED_FIELDS, *self.optional_fields), [cluster], "--allocations", *period, user=user)

    def wait_for_starts(self, until: datetime) -> None:
        """Waits until accounting knows of the jobs that started by `until`. The controller sends starts in batches."""
        elapsed = max(0, (datetime.now(UTC) - until).total_seconds())
        time.sleep(max(0, _ACCOUNTING_DELAY_SECONDS - elapsed))

    def scripts(self, ids: Sequence[str], clusters: Sequence[str]) -> dict[str, str]:
        """The batch scripts by job id. Accounting keeps them only with AccountingStoreFlags=job_script."""
        selection = (f"--jobs={','.join(ids)}", *cluster_option(*clusters))
        output = self._commands.run_once("sacct", "--batch-script", *selection)
        _, *parts = _SCRIPT_HEADING.split(output)
        # A script can forge another job's heading, so a job with two headings gets no script.
        seen = Counter(parts[::2])
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return {job: script for job, script in pairs if seen[job] == 1 and script.startswith("#!")}

    def node_events(self, since: datetime, until: datetime, cluster: str) -> list[SacctmgrEvent]:
        period = (f"start={format_time_argument(since)}", f"end={format_time_argument(until)}")
        rows = self._commands.show_events(EVENT_FIELDS, "event=node", f"clusters={cluster}", *period)
        return [
            SacctmgrEvent(node, began, read_time(end, UTC), state, reason)
            for node, start, end, state, reason in rows
            if (began := read_time(start, UTC))
        ]

    def _rows(self, fields: Sequence[str], clusters: Sequence[str], *selection: str, user: str = "") -> list[SacctRow]:
        # The delimiter is random, because names and paths are printed unescaped and a job's owner could forge rows.
        delimiter = f"\x1f{secrets.token_hex(6)}"
        output = self._commands.run(
            "sacct",
            f"--user={user}" if user else "--allusers",
            *("--duplicates", "--noheader", "--parsable", f"--delimiter={delimiter}"),
            f"--format={','.join(fields)}",
            *selection,
            *cluster_option(*clusters),
        )
        *values, rest = output.split(delimiter)
        if rest.strip() or len(values) % len(fields):
            raise BackendError("sacct's output is cut short, or is not in the format that was asked for")
        names = [name.lower() for name in fields]
        rows: list[SacctRow] = []
        for first in range(0, len(values), len(fields)):
            row = dict(zip(names, values[first : first + len(fields)], strict=True))
            row["jobid"] = row["jobid"].strip()
            if row["nodelist"].startswith("None"):  # for a job that never ran, some releases repeat its end here
                row["start"] = "None"
            if row["state"] != "REVOKED":  # a federated job's copy on a cluster where it did not run
                rows.append(SacctRow("sacct", len(rows) + 1, row))
        return rows


def is_stub(row: SacctRow) -> bool:
    """Whether a row is a job's end that reached accounting before its start. It has no name or folder as yet."""
    end = read_time(row.get("end"), UTC)
    nameless = "." not in row.id and row.get("jobname") == "allocation" and not row.get("workdir")
    return nameless and (end is None or datetime.now(UTC) - end < _MAX_STUB_AGE)
