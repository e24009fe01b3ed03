"""A program that crashes behind `| tee` on a real Slurm, which calls the job COMPLETED."""

import pytest

from helpers.servers.slurm import cluster
from helpers.sites import Site
from helpers.support import write

pytestmark = pytest.mark.live


def test_the_sweep_finds_the_crash(tmp_path, monkeypatch):
    with cluster() as slurm:
        monkeypatch.setenv("SLURM_CONF", slurm.configuration)
        write(slurm.work, {"crash.py": 'print("loading", flush=True)\n{}["label"]\n', "work.py": 'print("loading")\n'})
        jobs = [
            slurm.submit(f"python3 {name}.py | tee {name}.log\necho Done", "--mem=500M") for name in ("crash", "work")
        ]
        for job in jobs:
            slurm.wait(job, "COMPLETED")
        site = Site(tmp_path, settle="0s")
        site.sweep()
        crashed, worked = (site.stored(job_id=job)[0].diagnosis for job in jobs)
    assert (crashed.workload.state, crashed.terminal_state, crashed.cause) == ("COMPLETED", "fail", "app.exception")
    assert "KeyError" in crashed.summary and crashed.restart == "fix_first"
    assert (worked.terminal_state, worked.cause) == ("pass", "none")
