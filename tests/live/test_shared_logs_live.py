"""Two jobs on a real Slurm that write to one path at the same time."""

import pytest

from helpers.servers.accounts import ANA, BO, Host
from helpers.servers.slurm import cluster
from helpers.sites import Site
from helpers.support import verdict

pytestmark = pytest.mark.live

ECC = "echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered'"


def test_one_jobs_gpu_error_does_not_drain_the_others_node(tmp_path, monkeypatch):
    with cluster() as slurm:
        monkeypatch.setenv("SLURM_CONF", slurm.configuration)
        both = ("--mem=100M", "-o", "both.log")
        healthy = slurm.submit("until grep -q ECC both.log; do sleep 1; done; exit 1", "-w", "node-01", *both)
        slurm.wait(healthy, "RUNNING")
        faulty = slurm.submit(f"sleep 1; {ECC}; exit 1", "-w", "node-02", *both)
        alone = slurm.submit(f"sleep 2; {ECC}; exit 1", "-w", "node-03", "--mem=100M", "-o", "alone.log")
        for job in (healthy, faulty, alone):
            slurm.wait(job, "FAILED")
        site = Site(tmp_path)
        assert verdict(site.diagnose(healthy)) == ("gpu.memory", [], [], [])
        assert verdict(site.diagnose(alone)) == ("gpu.memory", ["node-03"], [], ["node-03"])
        site.close()


def test_nor_that_of_another_users_job(tmp_path, monkeypatch):
    with cluster() as slurm:
        monkeypatch.setenv("SLURM_CONF", slurm.configuration)
        host, log = Host(slurm), slurm.work / "team.log"

        def submit(user, node, script):
            flags = ("-w", node, "--mem=100M", "-D", host.home(user), "-o", log, "--export=PATH=/usr/bin:/bin")
            return slurm.submit(script, *flags, **host.identity(user))

        log.touch()
        log.chmod(0o666)
        host.give(log, ANA)
        healthy = submit(ANA, "node-01", f"until grep -q ECC {log}; do sleep 1; done; exit 1")
        slurm.wait(healthy, "RUNNING")
        faulty = submit(BO, "node-02", f"sleep 1; {ECC}; exit 1")
        for job in (healthy, faulty):
            slurm.wait(job, "FAILED")
        site = Site(tmp_path)
        assert verdict(site.diagnose(healthy)) == ("gpu.memory", [], [], [])
        site.close()
