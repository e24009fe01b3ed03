"""The capture script beside a running step on a real Slurm, started by the line that it documents."""

import re
from importlib.resources import files

import pytest

from helpers.builders.printouts import findings_with_nodes, ibstat, port
from helpers.servers.slurm import cluster
from helpers.support import diagnose_paths, write

pytestmark = pytest.mark.live


def test_one_srun_line_captures_every_node():
    script = files("gpu_attribution.cli").joinpath("capture.sh").read_text()
    line = re.search(r"srun .* sh capture\.sh", script)[0]
    fake = '#!/bin/sh\nif [ "$SLURMD_NODENAME" = node-02 ]; then cat ill; else cat well; fi\n'
    outputs = {"well": ibstat(port(), port(), port()), "ill": ibstat(port(), port(0), port())}
    with cluster() as slurm:
        write(slurm.work, {"capture.sh": script, "bin/ibstat": fake, **outputs})
        (slurm.work / "bin" / "ibstat").chmod(0o755)
        batch = f"export PATH=$PWD/bin:$PATH CAPTURE_SECONDS=1\n(sleep 1; {line}) &\nsrun sleep 4\nwait"
        job = slurm.submit(batch, "--nodes=3", "--ntasks-per-node=2")
        slurm.wait(job, "COMPLETED")
        assert (slurm.work / f"slurm-{job}.out").read_text().count(": saved ") == 3
        folder = slurm.work / f"captures-{job}"
        assert sorted(path.name.split(".")[0] for path in folder.iterdir()) == ["node-01", "node-02", "node-03"]
        assert findings_with_nodes(diagnose_paths(folder)) == [("perf.ib_port_down", ["node-02"])]
