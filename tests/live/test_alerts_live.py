"""Alerts from a real Slurm, to a receiver on a loopback port."""

import json
import subprocess
import threading
from datetime import datetime, timedelta

import pytest

from gpu_attribution.blueprint.diagnosis import pipeline
from gpu_attribution.blueprint.runtime.stall_watch import StallWatch
from gpu_attribution.blueprint.store.alerts import Deliveries
from helpers.command import PROGRAM
from helpers.fakes.webhook import Receiver, alerting
from helpers.servers.processes import wait_for
from helpers.servers.slurm import cluster
from helpers.sites import Site

pytestmark = pytest.mark.live

SMALL = ("--mem=100M", "--no-requeue")


@pytest.fixture(scope="module")
def lab():
    with cluster() as made, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", made.configuration)
        yield made


def listed(site):
    return json.loads(site.run("alerts", "list", "--json")[1])["items"]


def job_counts(site):
    deliveries = Deliveries(site.database)
    return [len(deliveries.jobs(each)) for each in deliveries.recent(10)]


def test_a_stalled_job_alerts_once(lab, tmp_path, monkeypatch):
    """No stall is shorter than five minutes, so the diagnosis is made with its clock ten minutes ahead."""

    class Later(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) + timedelta(minutes=10)

    steps = 'for n in 1 2 3 4; do echo "$(date -u "+%F %T") step $n loss 2.5"; sleep 1; done; sleep 600'
    jobs = [lab.submit(steps, f"--gres=gpu:{gpus}", "--exclude=node-04", *SMALL) for gpus in (8, 1)]
    for job in jobs:
        lab.wait(job, "RUNNING")
    wait_for(lambda: "step 4" in (lab.work / f"slurm-{jobs[0]}.out").read_text(), "the last step")
    monkeypatch.setattr(pipeline, "datetime", Later)
    with Receiver().start() as receiver:
        site = alerting(Site(tmp_path), receiver, stalls={"min_gpus": 8, "interval": "0s"})
        for _ in range(3):
            service = site.service()
            StallWatch(service, threading.Event()).check()
            service.deliver()
    lab.run("scancel", *jobs)
    assert [(each["kind"], each["diagnosis"]["workload"]["id"]) for each in receiver.taken] == [("stall", jobs[0])]
    site.close()


def test_ten_jobs_killed_by_one_node_are_one_alert_also_for_a_receiver_that_was_down(lab, tmp_path, postgres_server):
    with Receiver().start() as up, Receiver() as down:
        webhooks = {"up": {"url": up.url}, "down": {"url": down.url}}
        site = Site(tmp_path, postgres_server.new_database(), settle="0s", sweep={"interval": "1s"})
        assert alerting(site, up, webhooks=webhooks).run("sweep")[0] == 0
        jobs = [lab.submit("sleep 600", "-w", "node-04", *SMALL) for _ in range(10)]
        for job in jobs:
            lab.wait(job, "RUNNING")
        lab.cut_power("node-04")
        for job in jobs:
            lab.wait(job, "NODE_FAIL")

        assert site.run("diagnose", "--job", jobs[0])[0] == 0
        with subprocess.Popen([PROGRAM, "sweep", "--watch", "--quiet"], env=site.environment()) as watch:
            try:
                wait_for(lambda: job_counts(site) == [10, 10], "all ten to be swept")
                waiting = next(each["delivery"] for each in listed(site) if each["delivery"]["webhook"] == "down")
                assert (waiting["state"], waiting["error"]) == ("pending", "Connection refused")
                down.start()
                wait_for(lambda: down.taken, "the receiver that was down to be tried again")
            finally:
                watch.terminate()
        assert site.run("diagnose", "--job", jobs[1], "--refresh")[0] == site.run("sweep")[0] == 0

    assert (up.told(), down.told()) == ([("node", ["node-04"], 1)], [("node", ["node-04"], 10)])
    assert (up.taken[0]["id"], up.taken[0]["diagnosis"]["cause"]) == (down.taken[0]["id"], "host.down")
    site.close()
