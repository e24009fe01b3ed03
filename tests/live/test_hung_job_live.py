"""A gloo job that really hangs on a real Slurm, seen by py-spy through the capture script.

Each node has its own process tree, so the script can see no process but the job's. With RENEW=1, the captures replace
those in tests/recorded/hung-job.
"""

import os
import re
import shutil
from importlib.resources import files
from pathlib import Path

import pytest

from helpers.builders.printouts import BASIC_TOOLS
from helpers.servers.processes import program, wait_for
from helpers.servers.slurm import cluster
from helpers.sites import Site
from helpers.support import ROOT, verdict, write

pytestmark = pytest.mark.live

TOOLS = ROOT / ".servers" / "torch" / "bin"
RECORDED = ROOT / "tests" / "recorded" / "hung-job"


def test_the_stuck_rank_of_a_running_job_is_named(tmp_path, monkeypatch):
    script = files("gpu_attribution.cli").joinpath("capture.sh").read_text()
    documented = re.search(r"srun --jobid=JOB .* sh capture\.sh", script)[0]
    torchrun = program("torchrun", TOOLS)
    # The script gets no tool that looks at the whole machine, as perf does.
    tools = tmp_path / "bin"
    tools.mkdir()
    for path in (program("py-spy", TOOLS), *map(program, BASIC_TOOLS)):
        (tools / Path(path).name).symlink_to(path)
    with cluster() as slurm:
        monkeypatch.setenv("SLURM_CONF", slurm.configuration)
        write(slurm.work, {"capture.sh": script, "train.py": (RECORDED / "train.py").read_text()})
        launch = f"{torchrun} --nnodes=2 --nproc-per-node=2 --node-rank=$SLURM_NODEID --master-addr=node-01"
        batch = (
            "export GLOO_SOCKET_IFNAME=lo HF_TOKEN=s3cret\n"
            f"srun sh -c '{launch} --master-port={slurm.port + 7} train.py --password s3cret'"
        )
        job = slurm.submit(batch, "--nodelist=node-[01-02]", "--ntasks-per-node=1", "--mem=3000M")
        wait_for(lambda: len(list(slurm.work.glob("reached-*"))) == 4, "the job to hang", 300)
        capture = documented.replace("JOB", job).replace("NODES", "2")
        slurm.run("sh", "-c", f"CAPTURE_PATH={tools} CAPTURE_SECONDS=2 {capture}")
        slurm.wait(job, "RUNNING")
        diagnosis = Site(tmp_path / "site").diagnose(job)
        slurm.run("scancel", job)
        captures = sorted((slurm.work / f"captures-{job}").iterdir())
        saved = "".join(path.read_text() for path in captures)
        if os.environ.get("RENEW"):
            for path in captures:
                shutil.copy(path, RECORDED / "captures" / f"{path.name.split('.')[0]}.txt")

    assert (diagnosis.terminal_state, verdict(diagnosis)) == ("running", ("app.hang", [], [2], []))
    assert (diagnosis.origin.node, diagnosis.origin.rank) == ("node-02", 2)
    assert "while 3 ranks wait in all_reduce, called at train.py" in diagnosis.summary
    assert "s3cret" not in saved
