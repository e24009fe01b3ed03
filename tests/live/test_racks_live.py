"""Racks on a real Slurm. The release that is tested has no block topology, so the domains come from a file."""

import json
import shlex
from pathlib import Path

import pytest

from gpu_attribution.blueprint.core.settings.backends import SlurmSettings
from gpu_attribution.blueprint.schedulers.slurm.commands import Commands, node_states
from helpers.servers.processes import wait_for
from helpers.servers.slurm import cluster
from helpers.sites import Site

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def lab():
    with cluster() as made, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", made.configuration)
        blocks = "BlockName=a Nodes=node-[01-02]\nBlockName=b Nodes=node-[03-04]\nBlockSizes=2\n"
        Path(made.configuration).with_name("topology.conf").write_text(blocks)
        yield made


@pytest.fixture
def live_site(lab, tmp_path):
    site = Site(tmp_path / "site", settle="0s")
    yield site
    site.close()


def states():
    return {node: (each.state, each.reason) for node, each in node_states(Commands(SlurmSettings())).items()}


def running_on(lab, job):
    asked = ("squeue", "--noheader", "--states=RUNNING", f"--jobs={job}", "--format=%N")
    wait_for(lambda: lab.run(*asked), f"job {job} to run")
    return lab.run(*asked)


def emptied(lab):
    lab.run("scancel", "--user=root")
    wait_for(lambda: {state for state, _ in states().values()} == {"idle"}, "the nodes to be idle")


def test_a_plan_is_accepted_by_sbatch_and_spares_the_interactive_job(lab, live_site):
    saves = "--comment=checkpoint=30m"
    lab.run("salloc", "--no-shell", "--nodelist=node-01", saves)
    training = lab.submit("sleep 600", "--nodelist=node-03", "--gpus=8", "-J", "a|b\nc", saves)
    running_on(lab, training)
    code, out, error = live_site.run("plan", "place", "--nodes", 2, "--slice", 2, "--json")
    assert code == 0, error
    plan = json.loads(out)
    assert [(job["id"], job["cost"]) for job in plan["preempt"]] == [(training, pytest.approx(8 / 6, abs=0.2))]
    placed = lab.submit("sleep 600", "--exclusive", *plan["slurm_flags"])
    lab.run(*shlex.split(*plan["preempt_commands"]))
    assert running_on(lab, placed) == "node-[03-04]"
    lab.run(*shlex.split(*plan["release_commands"]))
    assert live_site.run("plan", "place", "--nodes", 2, "--slice", 2)[0] == 1
    emptied(lab)


def test_node_states_and_the_spare_for_a_lost_node(lab, live_site, monkeypatch):
    monkeypatch.setenv("SINFO_PARTITION", "none-such")
    lost, busy = (lab.submit("sleep 600", "--no-requeue", f"--nodelist=node-0{number}") for number in (3, 1))
    running_on(lab, lost), running_on(lab, busy)
    lab.run("scontrol", "update", "NodeName=node-02", "State=DRAIN", "Reason=fan | noisy")
    lab.cut_power("node-03")
    lab.run("scontrol", "update", "NodeName=node-03", "State=DOWN", "Reason=Not responding")
    lab.wait(lost, "NODE_FAIL")
    assert states() == {
        "node-01": ("allocated", None),
        "node-02": ("drained", "fan | noisy"),
        "node-03": ("down", "Not responding"),
        "node-04": ("idle", None),
    }
    diagnosis = live_site.diagnose(lost)
    assert (diagnosis.responsible_nodes, diagnosis.racks.replacements[0].spares) == (("node-03",), ("node-04",))
