"""`sweep --watch` on running jobs. Their logs are synthetic."""

import threading
import time

import pytest

from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.runtime.stall_watch import StallWatch
from gpu_attribution.blueprint.runtime.sweep import Sweep
from gpu_attribution.blueprint.schedulers.slurm.scheduler import Slurm
from helpers.fakes.webhook import alerting, pass_time

pytest_plugins = ["helpers.builders.alert_jobs"]

EVERY_ROUND = {"min_gpus": 2, "interval": "0s"}
STALL = ("stall", [], 1)


def watch(site, rounds=1):
    """Each call builds a new sweep, so that only the store carries state over."""
    sweep, done = Sweep(site.configure(sweep={"interval": "0s"}).service()), []

    def count(report):
        done.append(report)
        if len(done) > rounds:
            sweep.stop.set()

    sweep.watch(None, count)


def look(site):
    service = site.service()
    StallWatch(service, threading.Event()).check()
    service.deliver()


def train(fleet, silent_for, *, dated=True, more=()):
    times = range(fleet.now - 9000, fleet.now - silent_for + 1, 10)
    stamps = (time.strftime("%Y-%m-%d %H:%M:%S ", time.gmtime(second)) * dated for second in times)
    lines = [f"{stamp}step {step} loss 2.5 {'.' * 100}" for step, stamp in enumerate(stamps)]
    fleet.slurm.write("slurm-78.out", [*lines, *more], modified=times[-1] + 60 * len(more))


@pytest.fixture
def running(fleet):
    fleet.slurm.add("78", "RUNNING", start=fleet.now - 9100)
    return fleet.establish(stalls=EVERY_ROUND)


@pytest.fixture
def full_reads(monkeypatch):
    calls, diagnose = [], Pipeline.diagnose
    monkeypatch.setattr(Pipeline, "diagnose", lambda *arguments: calls.append(1) or diagnose(*arguments))
    return calls


@pytest.mark.parametrize("dated", [True, False])
def test_once_for_each_stall_across_restarts(any_site, running, receiver, full_reads, dated):
    train(running, 6000, dated=dated)
    watch(running.site, 2)
    train(running, 6000, dated=dated, more=["still waiting"])
    watch(running.site)
    assert (receiver.told(), len(full_reads)) == ([STALL], 1)
    [stored] = running.site.stored()
    assert receiver.taken[0]["url"].endswith(f"/diagnoses/{stored.id}")
    assert stored.diagnosis.stalled_since.timestamp() == running.now - 6000
    train(running, 3000, dated=dated)
    watch(running.site, 3)
    assert (receiver.told(), len(full_reads)) == ([STALL, STALL], 2)


def test_a_job_that_advances_is_read_in_full_once_and_never_stored(running, receiver, full_reads):
    for silent_for in (90, 60, 30, 0):
        train(running, silent_for)
        look(running.site)
    assert (receiver.taken, len(full_reads), running.site.stored()) == ([], 1, [])


def test_a_log_without_steps_is_read_ever_more_rarely(running, receiver, full_reads, monkeypatch):
    running.slurm.write("slurm-78.out", ["working"])
    watcher = StallWatch(running.site.service(), threading.Event())
    for _ in range(12):
        watcher.check()
        pass_time(monkeypatch, 300)
    assert (receiver.taken, len(full_reads) <= 7) == ([], True)


def test_between_looks_a_job_costs_one_listing(running):
    alerting(running.site, running.receiver, stalls={"min_gpus": 2})
    train(running, 0)
    look(running.site)
    before = len(running.slurm.calls("sacct"))
    look(running.site)
    assert ["--state=R" in each for each in running.slurm.calls("sacct")[before:] if "--helpformat" not in each] == [
        True
    ]


@pytest.mark.parametrize(
    ("webhook", "stalls"), [({}, {}), ({"stalls": False}, EVERY_ROUND), ({"partitions": ["big"]}, EVERY_ROUND)]
)
def test_a_small_or_filtered_job_is_not_even_read(running, receiver, full_reads, webhook, stalls):
    train(running, 6000)
    watch(alerting(running.site, receiver, webhook, stalls=stalls))
    assert (receiver.taken, full_reads) == ([], [])


def test_a_stall_does_not_use_up_the_alert_of_the_failure_that_follows(running, receiver):
    train(running, 6000)
    look(running.site)
    running.slurm.set(rows=[])
    running.fault("gpu-1", 5990)
    running.slurm.add("78", start=running.now - 9100, end=running.now - 5)
    assert running.sweep() == [STALL, ("node", ["gpu-1"], 1)]


@pytest.mark.parametrize("fails", [False, True])
def test_a_scheduler_that_does_not_list_running_jobs_is_still_swept(running, receiver, monkeypatch, fails):
    monkeypatch.setattr(Slurm, "running", lambda *_: 1 / 0) if fails else monkeypatch.delattr(Slurm, "running")
    running.killed("gpu-5", 600)
    watch(running.site)
    assert receiver.told() == [("node", ["gpu-5"], 1)]


def test_a_stalled_kueue_job_alerts(kube, kueue_site, receiver):
    for name, last in (("stuck", -1500), ("busy", 0)):
        job = kube.started(name=name)
        job.log(job.pods[1], [(at, f"step {step} loss 2.5") for step, at in enumerate(range(-2900, last, 10))])
    watch(alerting(kueue_site, receiver, stalls=EVERY_ROUND), 2)
    look(kueue_site)
    assert [each["diagnosis"]["workload"]["name"] for each in receiver.taken] == ["stuck"]
