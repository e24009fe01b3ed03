"""A log path that another job also wrote to gives no sure verdict, and drains no node."""

import pytest

from gpu_attribution.blueprint.evidence.manifest import parse_manifest
from helpers.builders.node_logs import BLAMED, END, FAILED, XID, at, blame, line
from helpers.sites import NO_MODULE, coverage
from helpers.support import diagnose_paths

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
SAME_PATH = {"SubmitLine": "sbatch --open-mode=append -o train.log train.sh"}


def two_jobs(slurm, log, **other):
    slurm.add("4711", NodeList="gpu-2", **SAME_PATH)
    slurm.add("4712", **{"NodeList": "gpu-9", "start": END - 200, **SAME_PATH} | other)
    slurm.write("train.log", [f"[{at(FAILED).isoformat()}] {each}" for each in log], modified=END)


@pytest.mark.parametrize("state", ["FAILED", "RUNNING"])
def test_two_jobs_that_write_one_path_at_once_drain_no_node(site, slurm, state):
    two_jobs(slurm, [ECC], state=state)
    diagnosis = site.diagnose("4711")
    assert blame(diagnosis)[1:] == ([], []) and diagnosis.confidence != "high"


@pytest.mark.parametrize(
    "other", [{"SubmitLine": "sbatch -o other.log train.sh"}, {"start": END + 100, "end": END + 200}]
)
def test_a_fixed_path_that_no_other_job_wrote_to_is_as_good_as_any(site, slurm, other):
    two_jobs(slurm, [NO_MODULE], **other)
    diagnosis = site.diagnose("4711")
    assert (diagnosis.cause, diagnosis.confidence) == ("app.environment", "high")


@pytest.mark.parametrize(("mode", "nodes"), [(0o666, []), (0o664, []), (0o644, ["gpu-2"])])
def test_another_users_job_shares_a_file_that_it_can_write(site, slurm, mode, nodes):
    slurm.add("4711", NodeList="gpu-2", **SAME_PATH)
    slurm.add("4712", NodeList="gpu-9", start=END - 200, User="u2", **SAME_PATH)
    slurm.write("train.log", [f"[{at(FAILED).isoformat()}] {ECC}"], modified=END).chmod(mode)
    assert blame(site.diagnose("4711")) == ("gpu.memory", nodes, nodes)


def test_a_path_with_the_jobs_id_costs_no_question_to_the_scheduler(site, slurm):
    slurm.add("4711", log=[NO_MODULE])
    site.diagnose("4711")
    assert not any("--user=u1" in call for call in slurm.calls("sacct"))


def test_the_nodes_own_log_still_blames_it(site, slurm):
    two_jobs(slurm, ["RuntimeError: CUDA error: unspecified launch failure"])
    slurm.write("gpu-2.log", [line(FAILED - 1, XID)])
    assert blame(site.configure(files={"node_logs": [f"{slurm.work}/{{node}}.log"]}).diagnose("4711")) == BLAMED


def test_a_configured_path_is_shared_too(site, slurm):
    two_jobs(slurm, [])
    (slurm.work / "train.log").unlink()
    slurm.write("logs/train.txt", [f"[{at(FAILED).isoformat()}] {ECC}"], modified=END)
    diagnosis = site.configure(files={"job_logs": ["{work_dir}/logs/{name}.txt"]}).diagnose("4711")
    assert blame(diagnosis) == ("gpu.memory", [], [])


@pytest.mark.parametrize(
    ("before", "after", "modified"),
    [
        ([f"[{at(END - 9000).isoformat()}] step {number}" for number in range(3)], [], END),
        ([], [f"[{at(END + 200).isoformat()}] resuming"], END + 200),
        ([], [f"slurmstepd: error: *** JOB 99 ON gpu-9 CANCELLED AT {at(FAILED):%Y-%m-%dT%H:%M:%S} ***"], END),
    ],
    ids=["before", "after", "by its notice"],
)
def test_the_log_itself_may_show_another_job(site, slurm, before, after, modified):
    slurm.add("4711", NodeList="gpu-2", **SAME_PATH)
    own = [f"[{at(END - 290).isoformat()}] loading", f"[{at(FAILED).isoformat()}] {NO_MODULE}"]
    slurm.write("train.log", [*before, *own, *after], modified=modified)
    diagnosis = site.diagnose("4711")
    assert (diagnosis.cause, diagnosis.confidence) == ("app.environment", "medium")


def test_a_bundle_and_the_kept_copy_remember_it(site, slurm, tmp_path):
    two_jobs(slurm, [ECC])
    first = site.diagnose("4711")
    assert site.run("bundle", "--job", "4711", tmp_path / "case")[0] == 0
    manifest = parse_manifest("", (tmp_path / "case/input/attribution-manifest.json").read_text())
    assert [each.shared for each in manifest.files.values() if each.collector == "job_files"] == [True]
    (slurm.work / "train.log").unlink()
    kept = site.diagnose("4711", refresh=True)
    assert coverage(kept, "store").sources_read == 1
    assert blame(first) == blame(kept) == blame(diagnose_paths(tmp_path / "case")) == ("gpu.memory", [], [])
