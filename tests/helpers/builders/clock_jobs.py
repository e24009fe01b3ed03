"""Writes one job's evidence with any clocks: ranks 0-15 on gpu-1 and gpu-2, which fail two hours after their start.

Times are given in seconds from the failure.
"""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from helpers.support import OFF_THE_BUS, diagnose, raised, verdict, xid

MINUTE, HOUR, DAY = 60, 3600, 86400
NEW_YORK, PARIS, TOKYO, KOLKATA = map(ZoneInfo, ("America/New_York", "Europe/Paris", "Asia/Tokyo", "Asia/Kolkata"))

ECC = xid(48, "An uncorrectable double bit error (DBE) has been detected")
BOOT = "Linux version 6.8.0"
ROUTINE = "perf: interrupt took too long (2501 > 2500)"
LAUNCH_FAILURE = "RuntimeError: CUDA error: unspecified launch failure"
NO_GPU = "RuntimeError: No CUDA GPUs are available"

LOST = ("gpu.off_bus", ["gpu-2"])
SPARED = ("unknown", [])

WITHOUT_YEAR = {
    "syslog": "{t:%b} {t.day:2} {t:%T} {node} kernel: {text}",
    "journal": "{t:%b %d %T.%f} {node} kernel: {text}",
}
WITHOUT_ZONE = WITHOUT_YEAR | {
    "dmesg -T": "[{t:%a %b} {t.day:2} {t:%T %Y}] {text}",
    "plain iso": "{t:%FT%T} {node} kernel: {text}",
}
WITH_OFFSET = {
    "rsyslog": "{iso} {node} kernel: {text}",
    "short-iso": "{t:%FT%T%z} {node} kernel: {text}",
    "rfc 5424": "<4>1 {iso} {node} kernel - - - {text}",
}
FORMS = WITHOUT_ZONE | WITH_OFFSET


@dataclass(frozen=True)
class Job:
    failure: datetime = datetime(2026, 3, 4, 12, tzinfo=UTC)
    zone: tzinfo = UTC
    began: int = -2 * HOUR
    ended: int = 630

    def at(self, seconds, zone=None):
        return (self.failure.astimezone(UTC) + timedelta(seconds=seconds)).astimezone(zone or self.zone)

    def kernel(self, node, *lines, form="syslog", zone=None):
        times = ((self.at(seconds, zone), text) for seconds, text in lines)
        pattern = FORMS.get(form, form)
        return [
            pattern.format(t=t, iso=t.isoformat(timespec="microseconds"), node=node, text=text) for t, text in times
        ]

    def steps(self, zone=None, stamp="[%F %T]"):
        times = [time for time in (self.began + 90, -HOUR, -1200, -600, -240, -90, -30, -10) if time > self.began]
        return [f"{self.at(time, zone):{stamp}} iteration {n}/900 | lm loss: 2.5" for n, time in enumerate(times, 1)]

    def timeouts(self, zone=None):
        time = self.at(600, zone)
        return [
            f"[rank{rank}]:[E{time.month}{time:%d %T}.100000000 ProcessGroupNCCL.cpp:632] [Rank {rank}] Watchdog caught collective operation timeout: "
            "WorkNCCL(SeqNum=88, OpType=ALLREDUCE, NumelIn=64, NumelOut=64, Timeout(ms)=600000) ran for 600021 milliseconds before timing out."
            for rank in range(16)
        ]

    def stall(self, zone=None):
        return [*self.steps(zone), *self.timeouts(zone)]

    def crash(self, error=LAUNCH_FAILURE, rank=9, zone=None):
        return [*self.steps(zone), *raised(rank, error)]

    def record(self, kind="offset", nodes="gpu-[1-2]", gpus=8):
        """What the scheduler says, in each of the ways that its times are written."""
        start, end = (self.at(time, UTC if "utc" in kind else None) for time in (self.began, self.ended))
        if kind in ("zoneless", "sacct", "sacct in utc"):
            start, end = start.replace(tzinfo=None), end.replace(tzinfo=None)
        if "sacct" in kind:
            row = f"77|FAILED|1:0|{start.isoformat()}|{end.isoformat()}|{nodes}|gres/gpu={2 * gpus}"
            return {"sacct.txt": ["JobID|State|ExitCode|Start|End|NodeList|AllocTRES", row]}
        keys = ['id = "77"', 'state = "FAILED"', f"start = {start.isoformat()}", f"end = {end.isoformat()}"]
        keys += [f'nodes = "{nodes}"', f"gpus_per_node = {gpus}", *([f'timezone = "{self.zone}"'] * ("named" in kind))]
        return {} if kind == "none" else {"job.toml": keys}

    def files(self, out, *lines, record="offset", form="syslog", other=((-HOUR, ROUTINE),)):
        """`lines` are gpu-2's, and `other` gpu-1's."""
        logs = {
            f"{node}/kernel.log": self.kernel(node, *own, form=form)
            for node, own in (("gpu-1", other), ("gpu-2", lines))
        }
        return self.record(record) | {"slurm-77.out": out} | logs


def lost_at(seconds):
    return seconds, OFF_THE_BUS


def outcome(files, **options):
    """The cause, and the nodes to drain, which must be the responsible ones."""
    cause, nodes, _, drains = verdict(diagnose(files, **options))
    assert nodes == drains
    return cause, drains


def finding(diagnosis, name):
    return next(each.summary for each in diagnosis.findings if each.id == name)
