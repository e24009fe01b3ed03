"""Racks through the scheduler: diagnoses, commands, routes and the page."""

import json
import threading
import time

import pytest
import yaml

from gpu_attribution.blueprint.core.config import load_config
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.fleet.topology.cache import CachedCall
from gpu_attribution.blueprint.fleet.topology.sources import SlurmRacks
from helpers.command import attribution
from helpers.support import diagnose_paths, findings

BLOCKS = "BlockName=a BlockIndex=0 Nodes=gpu-[1-4] BlockSize=4\nBlockName=b BlockIndex=1 Nodes=gpu-[5-8] BlockSize=4\n"
LOST = "srun: error: Node failure on gpu-2"


@pytest.fixture
def racks(slurm):
    states = {f"gpu-{n}": "idle" for n in range(1, 9)} | {"gpu-2": "down|Not responding", "gpu-3": "idle+drain|<b>fan"}
    slurm.set(topology=BLOCKS, nodes=states)
    return slurm


def test_a_diagnosis_names_a_spare_and_its_bundle_and_page_agree(site, racks, tmp_path):
    racks.add("7", "NODE_FAIL", log=[LOST])
    record = site.answer("7").record
    assert (record.diagnosis.racks.replacements[0].spares, record.provisional) == (("gpu-4",), None)
    assert site.stored()[0].diagnosis.racks == record.diagnosis.racks
    assert site.run("bundle", "--job", "7", tmp_path / "case")[0] == 0
    assert diagnose_paths(tmp_path / "case" / "input").racks.replacements[0].spares == ("gpu-4",)
    assert "gpu-4 can replace gpu-2" in site.run("diagnose", "--job", "7")[1]
    with site.client() as client:
        assert "gpu-4 can replace gpu-2" in client.get(f"/diagnoses/{record.id}").text


@pytest.mark.parametrize("proof", [("diagnose", "--job", "6"), ("fleet", "repaired", "gpu-4")])
def test_a_node_that_was_blamed_is_no_spare_until_it_works_or_is_repaired(any_site, racks, proof):
    site = any_site
    now = int(time.time())
    racks.add("5", "NODE_FAIL", end=now - 7200, NodeList="gpu-4", log=["srun: error: Node failure on gpu-4"])
    racks.add("6", "COMPLETED", end=now - 3600, NodeList="gpu-4", log=["done"])
    racks.add("7", "NODE_FAIL", log=[LOST])
    assert site.diagnose("5").responsible_nodes == ("gpu-4",)
    assert "1 drained, 1 suspect" in site.diagnose("7").racks.replacements[0].summary
    plan = json.loads(site.run("plan", "place", "--nodes", 5, "--slice", 1, "--json")[1])
    assert plan["suspects_avoided"] == ["gpu-2", "gpu-4"] and "gpu-4" not in plan["nodes"]
    assert site.run(*proof)[0] == 0
    assert site.diagnose("7", refresh=True).racks.replacements[0].spares == ("gpu-4",)


@pytest.mark.slow
def test_a_remote_engine_gives_the_same_racks(site, racks, tmp_path):
    racks.add("7", "NODE_FAIL", log=[LOST])
    with site.serving() as server:
        outcome = site.configure(engine={"url": str(server.base_url)}).answer("7").outcome
    assert (outcome.timeline, outcome.diagnosis.racks.replacements[0].spares) == (None, ("gpu-4",))


@pytest.mark.parametrize(("broken", "outcome"), [(["scontrol"], None), (["sinfo"], "unknown")])
def test_a_scheduler_that_does_not_answer_costs_only_the_spare(site, racks, broken, outcome):
    racks.add("7", "NODE_FAIL", log=[LOST])
    whole = site.diagnose("7")
    racks.set(broken=broken)
    record = site.answer("7", refresh=True).record
    assert (record.provisional, record.diagnosis.confidence) == (None, whole.confidence)
    assert (record.diagnosis.racks and record.diagnosis.racks.replacements[0].outcome) == outcome


def test_a_sweep_asks_once_and_reports_the_placement_of_successes(site, racks):
    for job in range(1, 13):
        line = "sbatch --segment=1 train.sh" if job % 2 else "sbatch train.sh"
        racks.add(str(job), "FAILED" if job > 6 else "COMPLETED", NodeList="gpu-[4-5]", SubmitLine=line, log=["x"])
    site.sweep()
    scattered = {
        int(each.diagnosis.workload.id) for each in site.stored() if "perf.placement" in findings(each.diagnosis)
    }
    assert scattered == {2, 4, 6, 8, 10, 12}
    assert racks.calls("scontrol").count(["show", "topology"]) == 1


def test_blocks_that_are_not_the_default_topology_are_found(site, slurm):
    slurm.set(
        settings={"SLURM_VERSION": "25.11.7"},
        topology="SwitchName=s1 Level=0 LinkSpeed=1 Nodes=gpu-[1-4]\n",
        topoconf="%YAML 1.1\n---\n- topology: nvl\n  block:\n    blocks:\n    - block: a\n      nodes: gpu-[1-4]\n...\n",
    )
    assert "1 NVLink domain with 4 nodes, from scontrol show topoconf" in site.run("check")[1]


def test_check_says_what_was_found(site, racks):
    assert "2 NVLink domains with 8 nodes" in site.run("check")[1]
    code, out, _ = site.configure(racks={"file": site.folder / "missing.csv"}).run("check")
    assert code == 1 and "missing.csv: No such file" in out


@pytest.mark.parametrize(
    ("row", "kind", "cost"),
    [
        ({}, "other", None),
        ({"Comment": "x checkpoint=30m"}, "checkpointing", 8 * (15 + 10) / 60),
        ({"Comment": "checkpoint=8h"}, "checkpointing", 8 * (120 + 10) / 60),
        ({"QOS": "saves"}, "checkpointing", 8 * (30 + 10) / 60),
        ({"QOS": "saves", "Comment": "checkpoint=no"}, "other", None),
        ({"QOS": "saves", "Requeue": 0}, "other", None),
        ({"QOS": "saves", "State": "SUSPENDED"}, "other", None),
        ({"QOS": "saves", "HetJobID": 9}, "other", None),
        ({"Comment": "checkpoint=30m", "BatchFlag": 0}, "interactive", None),
        ({"Comment": "checkpoint=30m", "Name": "JupyterLab"}, "interactive", None),
        ({"Comment": "checkpoint=30m", "Partition": "dev"}, "interactive", None),
    ],
)
def test_which_jobs_may_be_preempted(site, slurm, row, kind, cost):
    slurm.set(queue=[{"JobID": 5, "NodeList": "gpu-[1-2]", "tres-alloc": "gres/gpu=8", **row}, {"JobID": 6}])
    config = load_config(site.configure(racks={"checkpointing": ["saves"], "interactive": ["dev"]}).path)
    (job,) = SlurmRacks(config.slurm, config.racks, None).jobs()
    assert job.kind == kind and (cost is None or job.cost == pytest.approx(cost, abs=0.05))


def test_a_saved_state_gives_the_same_plan_without_a_scheduler(site, racks, tmp_path):
    racks.set(
        nodes=racks.state["nodes"] | {"gpu-5": "mixed"},
        queue=[{"JobID": 5, "NodeList": "gpu-5", "Comment": "checkpoint=1h"}],
    )
    assert "<b>fan" in site.run("fleet", "racks", "--save", tmp_path / "state.json")[1]
    asked = ("plan", "place", "--nodes", 4, "--slice", 4)
    saved = (*asked, "--state", tmp_path / "state.json")
    for code, out, _ in (site.run(*asked, "--json"), attribution(*saved, "--json")):
        plan = json.loads(out)
        assert (code, plan["slurm_flags"]) == (0, ["--nodes=4", "--segment=4", "--nodelist=gpu-[5-8]"])
        assert plan["preempt_commands"] == ["scontrol requeuehold 5"]
    template = attribution(*saved, "--scheduler", "kueue")[1].partition("a node\n")[2].partition("\n\n")[0]
    assert yaml.safe_load(template)["metadata"]["annotations"] == {
        "kueue.x-k8s.io/podset-required-topology": "nvidia.com/gpu.clique"
    }
    code, out, _ = attribution(*saved, "--exclude", "gpu-8")
    assert code == 1 and "No place for 1 slice of 4" in out and "sbatch" not in out


def test_routes_and_page_show_the_racks(site, racks):
    with site.client() as client:
        (cluster,) = client.get("/v1/fleet/racks?cluster=lab").json()["clusters"]
        plan, page = client.get("/v1/fleet/slices").json(), client.get("/fleet/racks").text
        given = client.get("/v1/fleet/slices?racks=128&nodes_per_rack=18&unavailable=0.02").json()
        assert client.get("/v1/fleet/racks?cluster=elsewhere").status_code == 422
    assert [(rack["free"], rack["states"]) for rack in cluster["racks"]] == [
        (2, {"down": 1, "drained": 1, "idle": 2}),
        (4, {"idle": 4}),
    ]
    assert (plan["nodes"], plan["unavailable_basis"], given["slices"][15]["usable_nodes"]) == (8, "assumed", 2037.3)
    assert "Usable nodes by slice size" in page and "&lt;b&gt;fan" in page


@pytest.mark.parametrize("broken", [[], ["scontrol", "sinfo"]])
def test_routes_and_page_with_no_topology(site, slurm, broken):
    slurm.set(broken=broken)
    with site.client() as client:
        (cluster,) = client.get("/v1/fleet/racks").json()["clusters"]
        assert (cluster["racks"], bool(cluster["problem"])) == ([], bool(broken))
        assert client.get("/v1/fleet/slices").status_code == (503 if broken else 422)
        assert "No NVLink domains are known" in client.get("/fleet/racks").text


def test_a_hung_call_is_made_once_and_the_last_answer_outlives_a_failure():
    answering, calls = threading.Event(), []

    def load():
        calls.append(answering.wait())
        if len(calls) > 1:
            raise BackendError("down")
        return "racks"

    cached = CachedCall(load, 0)
    assert [cached.get(0), cached.get(0)] == [(None, "no answer yet")] * 2
    threading.Timer(0.05, answering.set).start()
    assert [cached.get(60), cached.get(60), len(calls)] == [("racks", None), ("racks", "down"), 2]
