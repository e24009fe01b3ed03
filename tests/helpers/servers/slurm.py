"""Drives the four-node cluster of tests/live/slurm-lab."""

import os
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from helpers.servers.processes import is_listening, program, wait_for

SCRIPT = Path(__file__).parents[2] / "live" / "slurm-lab"


class Cluster:
    def __init__(self, folder):
        self.folder, self.work = folder / "lab", folder / "work"
        self.work.mkdir()
        self.work.chmod(0o1777)
        self.configuration = str(self.folder / "etc" / "slurm.conf")
        self.port = next(port for port in range(26900, 30000, 10) if not any(map(is_listening, range(port, port + 6))))

    def lab(self, action):
        done = subprocess.run(
            [SCRIPT, action, self.folder],
            env=os.environ | {"SLURM_LAB_PORT": str(self.port)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr

    def run(self, *command, **options):
        environment = os.environ | {"SLURM_CONF": self.configuration}
        done = subprocess.run(
            list(map(str, command)), env=environment, cwd=self.work, capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, script, *flags, **options):
        return self.run("sbatch", "--parsable", *flags, input=f"#!/bin/bash\n{script}\n", **options)

    def states(self, job):
        """Of each attempt, as accounting has them."""
        rows = self.run("sacct", "-DXnP", "-j", job, "-o", "State").splitlines()
        return [row.split()[0] for row in rows]

    def wait(self, job, *states):
        wait_for(lambda: self.states(job) == list(states), f"job {job} to be {states}", 300)

    def restart_controller(self):
        process = Path("/proc", (self.folder / "run" / "slurmctld.pid").read_text().strip())
        os.kill(int(process.name), signal.SIGTERM)
        wait_for(lambda: not (process / "exe").exists(), "the controller to stop")
        self.lab("up")

    def cut_power(self, node):
        os.kill(int((self.folder / "run" / f"{node}.pid").read_text()), signal.SIGKILL)


@contextmanager
def cluster(configuration=None):
    """With any further lines of slurm.conf."""
    program("slurmctld")
    # Its sockets need a short path, and other users must be able to enter it.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        made = Cluster(Path(folder))
        if configuration:
            (made.folder / "etc").mkdir(parents=True)
            (made.folder / "etc" / "extra.conf").write_text(configuration)
        try:
            made.lab("up")
            yield made
        finally:
            made.lab("down")
