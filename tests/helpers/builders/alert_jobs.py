"""Synthetic failures, on a site whose webhook and sweep have been there for a month. PYTEST_DONT_REWRITE"""

import itertools
import time
from datetime import UTC, datetime

import pytest

from gpu_attribution.blueprint.store.tables import cursors, first_sweeps, webhooks
from helpers.fakes.webhook import Receiver, alerting
from helpers.support import xid

OFF_THE_BUS = xid(79, "GPU has fallen off the bus.")
BAD_MEMORY = xid(48, "An uncorrectable double bit error (DBE) has been detected on GPU")
STALE_HANDLE = "OSError: [Errno 116] Stale file handle: '/data/shard'"
HOUR = 3600

_ids = itertools.count(100)


class Fleet:
    def __init__(self, site, slurm, receiver):
        self.site, self.slurm, self.receiver, self.now = site, slurm, receiver, int(time.time())
        site.configure(
            settle="0s", files={"node_logs": [f"{slurm.work}/nodes/{{node}}.log"]}, fleet={"node_events": False}
        )
        (slurm.work / "nodes").mkdir()

    def establish(self, webhook=None, **alerts):
        alerting(self.site, self.receiver, webhook, **alerts).sweep()
        return self.age()

    def age(self):
        with self.site.database.writing() as connection:
            connection.execute(webhooks.update().values(since=self.now - 720 * HOUR))
            connection.execute(first_sweeps.update().values(time=self.now - 720 * HOUR))
            connection.execute(cursors.update().values(swept_from=self.now - 720 * HOUR))
        return self

    def fault(self, node, ago, line=OFF_THE_BUS):
        path = self.slurm.work / "nodes" / f"{node}.log"
        new = f"{datetime.fromtimestamp(self.now - ago, UTC).isoformat()} {node} kernel: {line}\n"
        path.write_text("".join(sorted([*(path.read_text().splitlines(True) if path.exists() else ()), new])))

    def job(self, nodes, ago, job=None, ran=300, log=(), **fields):
        job = job or str(next(_ids))
        self.slurm.add(job, start=self.now - ago - ran, end=self.now - ago, log=list(log), NodeList=nodes, **fields)
        return job

    def killed(self, node, ago, line=OFF_THE_BUS, **fields):
        self.fault(node, ago + 5, line)
        return self.job(node, ago, **fields)

    def sweep(self, **options):
        self.site.sweep(**options)
        return self.receiver.told()


@pytest.fixture
def receiver():
    with Receiver().start() as made:
        yield made


@pytest.fixture
def fleet(site, slurm, receiver):
    return Fleet(site, slurm, receiver)
