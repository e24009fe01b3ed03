"""Suggested commands, present states and `diagnose --node` on a real Slurm."""

import json
import os
import subprocess
from datetime import UTC, datetime

import pytest

from gpu_attribution.engine import Workload
from gpu_attribution.rules.advice import commands
from helpers.servers.processes import wait_for
from helpers.servers.slurm import cluster
from helpers.sites import Site
from helpers.support import OFF_THE_BUS, write

pytestmark = pytest.mark.live

OURS = "Xid 79, job 7"
LAB = Workload(scheduler="slurm", cluster="lab")


@pytest.fixture(scope="module")
def lab():
    # Under ReturnToService=2, Slurm itself resumes a node that was set down, if a ping was under way.
    with cluster("ReturnToService=1\n") as made, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", made.configuration)
        yield made


@pytest.fixture
def live_site(lab, tmp_path):
    (tmp_path / "logs").mkdir()
    site = Site(tmp_path / "site", settle="0s", files={"node_logs": [f"{tmp_path}/logs/{{node}}.log"]})
    yield site
    site.close()


def paste(command, **environment):
    return subprocess.run(["sh", "-c", command], capture_output=True, text=True, env=os.environ | environment)


def state(lab, node):
    return lab.run("sinfo", "-hN", "-n", node, "-o", "%T|%E").splitlines()[0].replace("*", "")


def running(lab, node):
    job = lab.submit("sleep 600", "--no-requeue", f"--nodelist={node}")
    wait_for(lambda: lab.states(job) == ["RUNNING"], f"job {job} to run")
    return job


@pytest.mark.parametrize("workload", [LAB, Workload()])
def test_an_idle_node_is_drained_and_only_its_own_reason_is_resumed(lab, workload):
    guarded = commands.once_out_of_service("node-01", "true", workload).replace("ssh -- node-01", "")
    assert paste(guarded).returncode == 1
    assert paste(commands.drain("node-01", OURS, workload)).returncode == 0
    assert paste(commands.resume("node-01", ["Xid 79, job 77", "Xid 79"], workload)).returncode == 1
    assert (state(lab, "node-01"), paste(guarded).returncode) == (f"drained|{OURS}", 0)
    assert paste(commands.resume("node-01", [OURS], workload)).returncode == 0
    assert state(lab, "node-01") == "idle|none"


@pytest.mark.parametrize(
    ("change", "reason", "shown"),
    [("DRAIN", "fan", "drained"), ("DRAIN", "none", "drained"), ("DOWN", "fan", "down"), ("DRAIN", "fan", "draining")],
)
def test_a_reason_is_never_overwritten(lab, change, reason, shown):
    job = running(lab, "node-02") if shown == "draining" else None
    lab.run("scontrol", "update", "NodeName=node-02", f"State={change}", f"Reason={reason}")
    assert paste(commands.drain("node-02", OURS, LAB)).returncode == 1
    assert state(lab, "node-02") == f"{shown}|{reason}"
    lab.run("scontrol", "update", "NodeName=node-02", "State=RESUME")
    if job:
        lab.run("scancel", job)


def test_a_node_that_cannot_be_read_is_not_updated_and_the_shell_says_why(lab, tmp_path):
    only_reading = commands.drain("node-01", OURS, Workload()).partition("&&")[0]
    unread = paste(only_reading, SLURM_CONF=str(write(tmp_path, {"empty.conf": ""}) / "empty.conf"))
    elsewhere = paste(commands.drain("node-01", OURS, Workload(cluster="other")))
    misspelt = paste(commands.drain("node-1", OURS, LAB))
    assert all(done.returncode and done.stderr for done in (unread, elsewhere, misspelt))
    assert state(lab, "node-01") == "idle|none"


def test_advice_follows_a_node_that_is_set_down_and_resumed(lab, live_site):
    def advised():
        found = json.loads(live_site.run("diagnose", "--job", job, "--json")[1])["current_advice"]
        return [(each["status"], each["present"]["reason"], each["command"]) for each in found]

    job = running(lab, "node-03")
    lab.run("scontrol", "update", "NodeName=node-03", "State=DOWN", "Reason=new image")
    lab.wait(job, "NODE_FAIL")
    assert advised() == [("out_of_service", "new image", None)]
    of_node = json.loads(live_site.run("diagnose", "--node", "node-03", "--json")[1])
    assert (of_node["health"], [each["id"] for each in of_node["jobs"]]) == ("out_of_service", [job])
    lab.run("scontrol", "update", "NodeName=node-03", "State=RESUME")
    wait_for(lambda: advised() == [("returned", None, None)], "the node to be back")


def test_an_idle_node_is_diagnosed_by_its_name(lab, live_site, tmp_path):
    def diagnosed(line):
        write(tmp_path, {"logs/node-04.log": [f"{datetime.now(UTC).isoformat()} node-04 kernel: {line}"]})
        return json.loads(live_site.run("diagnose", "--node", "node-04", "--since", "1h", "--json")[1])

    job = lab.submit("python3 -c 'import apex'", "--nodelist=node-04")
    lab.wait(job, "FAILED")
    # A short job's end reaches accounting seconds before its start, and only then is it listed under its node.
    wait_for(lambda: job in lab.run("sacct", "-XnP", "--nodelist=node-04", "-o", "JobID").split(), "the job's start")
    healthy = diagnosed("usb 1-1: new high-speed USB device number 2")
    assert (healthy["health"], healthy["cluster"], healthy["present"]["state"]) == ("healthy", "lab", "idle")
    assert [(each["id"], each["cause"]) for each in healthy["jobs"]] == [(job, "app.environment")]
    assert paste(diagnosed(OFF_THE_BUS)["current_advice"][0]["command"]).returncode == 0
    assert state(lab, "node-04") == "drained|Xid 79"
    assert diagnosed(OFF_THE_BUS)["current_advice"][0]["status"] == "out_of_service"
    assert live_site.run("diagnose", "--node", "node-4")[0] == 2 and not live_site.stored()
