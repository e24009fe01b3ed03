"""The figures of the overview: failures and their cost by owner and cause, and the nodes to look at."""

import time
from collections import Counter
from typing import NamedTuple

from gpu_attribution.blueprint.core.callers import Caller
from gpu_attribution.blueprint.core.periods import DAY, HOUR
from gpu_attribution.blueprint.features.advice.current import NodeNow, node_now
from gpu_attribution.blueprint.runtime.deployment import Deployment
from gpu_attribution.blueprint.store import nodes, totals

# The owners of failures. Jobs that the scheduler or a person ended on purpose are counted separately.
FAILURE_OWNERS = ("hardware", "system_software", "application", "unattributed")
_MAX_CAUSES = 8


class OverviewPeriod(NamedTuple):
    label: str
    bar_seconds: int
    bar_count: int


PERIODS = {
    "24h": OverviewPeriod("24 hours", HOUR, 24),
    "7d": OverviewPeriod("7 days", DAY, 7),
    "30d": OverviewPeriod("30 days", DAY, 30),
    "90d": OverviewPeriod("90 days", DAY, 90),
}


class Tally:
    """A sum over failed jobs, by owner, by cause, and by the chart's bar and owner."""

    def __init__(self) -> None:
        self.by_owner = Counter[str]()
        self.by_cause = Counter[str]()
        self.by_bar = Counter[tuple[int, str]]()

    def add(self, row: totals.Total, amount: int) -> None:
        owner = row.sub_domain if row.sub_domain in FAILURE_OWNERS else "unattributed"
        self.by_owner[owner] += amount
        self.by_cause[row.cause] += amount
        self.by_bar[row.time, owner] += amount


class Overview:
    """Sums over the jobs of a period that the caller may see."""

    def __init__(self, deployment: Deployment, caller: Caller, period: OverviewPeriod, cluster: str | None) -> None:
        self.period, self._deployment, self._cluster = period, deployment, cluster
        # The last bar is the hour or day that is under way.
        span = period.bar_seconds
        self.since = (int(time.time()) // span - period.bar_count + 1) * span
        rows = totals.totals_since(deployment.database, caller, span, self.since, cluster)

        self.jobs = sum(row.jobs for row in rows)
        self.gpu_hours = sum(row.gpu_seconds for row in rows) / HOUR
        self.stopped = sum(row.jobs for row in rows if row.sub_domain == "scheduler")
        self.failures, self.gpu_seconds_lost = Tally(), Tally()
        # The jobs of unknown cause, by the evidence that they lacked; "" if they lacked none.
        self.gaps = Counter[str]()
        for row in rows:
            if row.sub_domain in ("none", "scheduler"):
                continue
            self.failures.add(row, row.jobs)
            self.gpu_seconds_lost.add(row, round(row.gpu_seconds))
            if row.cause == "unknown":
                self.gaps.update(dict.fromkeys(row.gaps.split(","), row.jobs))
        self.unknown = self.failures.by_cause["unknown"]

    @property
    def leading_causes(self) -> list[tuple[str, int, float]]:
        """Causes with their jobs and GPU-hours. Half are chosen for their cost, and half for their number of jobs."""
        jobs, seconds = self.failures.by_cause, self.gpu_seconds_lost.by_cause
        by_cost = sorted(jobs, key=lambda cause: (-seconds[cause], cause))
        by_jobs = sorted(jobs, key=lambda cause: (-jobs[cause], cause))
        interleaved = dict.fromkeys(cause for pair in zip(by_cost, by_jobs, strict=True) for cause in pair)
        leading = sorted(list(interleaved)[:_MAX_CAUSES], key=lambda cause: (-seconds[cause], -jobs[cause]))
        return [(cause, jobs[cause], seconds[cause] / HOUR) for cause in leading]

    def recently_blamed(self, limit: int) -> list[tuple[nodes.BlamedNode, NodeNow]]:
        """The nodes that were blamed most recently, each with its current state. It is for operators only."""
        database = self._deployment.database
        blamed = nodes.recently_blamed(database, self.since, self._cluster, limit)
        return [(each, node_now(database, self._deployment.config, each.node, each.cluster)) for each in blamed]
