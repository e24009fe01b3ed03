"""`diagnose --node`. The logs are synthetic."""

import json
import time
from datetime import UTC, datetime, timedelta

import pytest

from gpu_attribution.blueprint.core.config import load_config
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.features.advice.node_report import diagnose_node
from gpu_attribution.engine.model.diagnosis import to_json
from helpers.builders.corrected_jobs import lose_a_gpu, say, take_back
from helpers.builders.scenarios import ECC
from helpers.fakes.loki import FakeLoki, push
from helpers.sites import NO_MODULE
from helpers.support import LINK_DOWN, OFF_THE_BUS, write, xid

ROUTINE = (30, "usb 1-1: new high-speed USB device number 2")
APPLICATION = xid(31, "pid=5, name=python, Ch 00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS")
OUT_OF_MEMORY = "Memory cgroup out of memory: Killed process 5 (python) total-vm:1kB, anon-rss:1kB"


@pytest.fixture
def logged(site, slurm):
    slurm.set(nodes={"gpu-1": "allocated", "gpu-2": "idle"})
    (slurm.work / "nodes").mkdir()
    site.configure(files={"node_logs": [f"{slurm.work}/nodes/{{node}}.log"]})

    def log(*lines):
        """Each line is how many minutes ago, and its text."""
        times = (datetime.fromtimestamp(int(time.time()) - 60 * minutes, UTC).isoformat() for minutes, _ in lines)
        text = [f"{when} gpu-2 kernel: {line}" for when, (_, line) in zip(times, lines, strict=True)]
        write(slurm.work, {"nodes/gpu-2.log": text})

    return log


def report(site, node="gpu-2"):
    return json.loads(to_json(diagnose_node(Pipeline(load_config(site.path)), site.database, node, timedelta(hours=1))))


@pytest.mark.parametrize(
    ("lines", "health", "cause"),
    [
        ([ROUTINE], "healthy", None),
        ([(20, APPLICATION), (10, OUT_OF_MEMORY)], "healthy", None),
        ([(90, OFF_THE_BUS), ROUTINE], "healthy", None),
        ([(20, xid(63, "Row Remapper: New row marked for remapping"))], "doubtful", None),
        ([(50, LINK_DOWN), (49, LINK_DOWN.replace("down", "up"))], "doubtful", None),
        ([(50, ECC), ROUTINE], "faulty", "gpu.memory"),
        ([(50, APPLICATION), (40, OUT_OF_MEMORY), (20, OFF_THE_BUS)], "faulty", "gpu.off_bus"),
    ],
)
def test_an_idle_node_is_judged_by_its_own_faults_in_the_window(site, logged, lines, health, cause):
    logged(*lines)
    found = report(site)
    assert (found["health"], found["cause"], found["present"]["state"]) == (health, cause, "idle")
    assert [each["status"] for each in found["current_advice"]] == ["drain"] * (health == "faulty")
    assert not site.stored()


def test_the_report_of_a_faulty_node(site, logged):
    logged((90, OFF_THE_BUS))
    printed = site.run("diagnose", "--node", "gpu-2", "--since", "2h")[1]
    assert printed.startswith("Node gpu-2 had a fault: GPU fell off the bus\n")
    assert all(text in printed for text in ("idle as of", "Reason='Xid 79'", "nvidia-bug-report.sh, reboot"))


def test_a_node_that_an_operator_cleared_is_not_drained_unless_it_fails_again(site, slurm, logged):
    record = lose_a_gpu(site, slurm)
    entry = say(site, record, cause="app.cuda_error")
    found = report(site)
    assert (found["health"], found["actions"], found["current_advice"]) == ("doubtful", [], [])
    assert "an operator cleared the node of job 1" in found["findings"][0]["summary"]
    take_back(site, entry)
    assert report(site)["health"] == "faulty"
    say(site, record, cause="app.cuda_error")
    logged((11, OFF_THE_BUS), (2, OFF_THE_BUS))
    assert report(site)["health"] == "faulty"


def test_without_evidence_a_node_is_not_called_healthy(site, slurm, logged):
    assert report(site)["health"] == "unknown"
    slurm.set(broken=["sinfo", "sacct", "scontrol"])
    printed = site.run("diagnose", "--node", "gpu-2")[1]
    assert all(text in printed for text in ("cannot be judged", "state not known: sinfo failed", "sacct failed"))


def test_a_drained_node_is_not_called_healthy(site, slurm, logged):
    logged(ROUTINE)
    slurm.set(nodes={"gpu-2": "idle+drain|NHC: 7 of 8 GPUs"})
    assert report(site)["summary"] == "Node gpu-2 is drained: NHC: 7 of 8 GPUs"


def test_its_jobs_have_their_verdicts_and_nothing_is_stored(site, slurm, logged):
    logged(ROUTINE)
    now = int(time.time())
    slurm.add("1", end=now - 900, log=[NO_MODULE])
    slurm.add("2", "COMPLETED", end=now - 800)
    slurm.add("3", "NODE_FAIL", end=now - 700, log=["srun: error: Node failure on gpu-2"])
    first = site.answer("1").record
    found = report(site)
    assert [(job["id"], job["cause"], job["at_fault"], job["diagnosis_id"]) for job in found["jobs"]] == [
        ("3", "host.down", True, None),
        ("2", None, False, None),
        ("1", "app.environment", False, str(first.id)),
    ]
    assert (found["health"], len(site.stored())) == ("faulty", 1)
    assert report(site, node="gpu-1")["health"] == "unknown"


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--node", "gpu2"], "no node gpu2; did you mean gpu-2"),
        (["--node", "../gpu-2"], "not the name of one node"),
        (["--node", "gpu-2", "--since", "soon"], "--since"),
        (["--node", "gpu-2", "--since", "0s"], "--since"),
        (["--node", "gpu-2", "--job", "7"], "--node goes only with"),
        (["--job", "7", "--since", "1h"], "--since goes with --node"),
    ],
)
def test_a_wrong_call_names_its_cause(site, logged, flags, problem):
    code, _, error = site.run("diagnose", *flags)
    assert code == 2 and problem in error


def test_a_kubernetes_node_is_read_from_loki_with_its_jobs(kube, kueue_site):
    kube.started().exit(1, -900, 137, "OOMKilled").exit(0, -898).finish(-890)
    kube.node("gpu-2")
    with FakeLoki(backfill=True, auth=False) as loki:
        push(loki.url, None, {"job": "syslog", "host": "gpu-2"}, [(time.time_ns() - 120 * 10**9, f"kernel: {ECC}")])
        found = report(kueue_site.configure(loki={"url": loki.url}))
    assert (found["cause"], found["current_advice"][0]["command"]) == ("gpu.memory", "kubectl cordon gpu-2")
    assert [(job["id"], job["cause"]) for job in found["jobs"]] == [("ml/train", "app.host_oom")]
