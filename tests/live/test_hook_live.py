"""The requeue hook as a real Slurm's EpilogSlurmctld. The GPU faults are synthetic lines in the nodes' kernel logs."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from helpers.command import PROGRAM
from helpers.servers.processes import free_port, wait_for
from helpers.servers.slurm import cluster
from helpers.sites import Site, quoted

pytestmark = pytest.mark.live

POLICY = {"max_identical": 2, "log_delay": "1s"}
FIRST = '[ "${SLURM_RESTART_COUNT:-0}" = 0 ]'
RAISES = """python3 -c '{}["batch"]'"""
ODD_NAME = "$(touch pwned)'\"|\nJobId=1 ExcNodeList=node-03"
GPU_FAULT = """fault() {
  for step in 1 2 3 4 5 6; do echo "step $step/1000 loss 2.$step"; done
  sleep 2
  echo "$(date -u +%FT%T+00:00) $SLURMD_NODENAME kernel: NVRM: Xid (PCI:0000:1b:00): 79, pid=0, GPU has fallen off the bus." >>$SLURMD_NODENAME.syslog
  echo "RuntimeError: CUDA error: unspecified launch failure"
  exit 1
}
"""
# Each story has nodes of its own, as a job is held against any fault on its nodes.
CONFIGURATION = """PartitionName=pair Nodes=node-[01-02]
PartitionName=other Nodes=node-[03-04]
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hook")
    hook = folder / "attribution-hook"
    hook.touch(0o755)
    with cluster(CONFIGURATION) as slurm, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", slurm.configuration)
        site = Site(folder, files={"node_logs": [f"{slurm.work}/{{node}}.syslog"]}, hook=POLICY)
        made = SimpleNamespace(slurm=slurm, site=site, hook=hook, log=folder / "hook.log")
        made.log.touch()
        install(made)
        # On a running cluster, as docs/how-to/requeue.md has it.
        with Path(slurm.configuration).open("a") as settings:
            settings.write(f"EpilogSlurmctld={hook}\n")
        slurm.restart_controller()
        yield made
        site.close()


@pytest.fixture(autouse=True)
def clean_slate(lab):
    yield
    print(lab.log.read_text())
    lab.slurm.run("scancel", "--user=root")
    wait_for(lambda: not lab.slurm.run("squeue", "--noheader"), "the queue to empty")
    for path in lab.slurm.work.glob("*.syslog"):
        path.unlink()
    lab.site.configure(hook=POLICY)
    install(lab)


def install(lab, *flags):
    command = [PROGRAM, "hook-script", "--folder", lab.site.folder, "--log", lab.log, *flags]
    lab.hook.write_bytes(subprocess.check_output(command, env=lab.site.environment()))


def said(lab, job, count=1):
    """The hook's lines on a job, once there are that many."""

    def lines():
        found = [line.partition(f" job {job}: ")[2] for line in lab.log.read_text().splitlines()]
        return len(found := list(filter(None, found))) >= count and found

    return wait_for(lines, f"the hook to report on job {job}")


def shown(lab, job, layout):
    return lab.slurm.run("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--format={layout}")


def recorded(lab, job, field):
    return lab.slurm.run("sacct", "-DXnP", "-j", job, "-o", field).splitlines()


def test_a_job_that_lost_a_node_runs_again_elsewhere_and_an_exception_is_left_alone(lab):
    slurm = lab.slurm
    lost = slurm.submit(f"{FIRST} && srun sleep 600\ntrue", "-N2", "--exclude=node-04", "-J", ODD_NAME)
    slurm.wait(lost, "RUNNING")
    assert shown(lab, lost, "%N") == "node-[01-02]"
    slurm.run("scontrol", "update", f"JobId={lost}", "AdminComment=project 7")
    raises = slurm.submit(RAISES, "-w", "node-04", "--comment", ODD_NAME)
    succeeds = slurm.submit("true", "-w", "node-04")
    slurm.cut_power("node-02")
    assert said(lab, lost) == ["attempt 1 ended with host.down, requeued by Slurm, and kept away from node-02"]

    # The job cannot start while node-03 is drained, although the node that it lost is back and idle.
    slurm.run("scontrol", "update", "NodeName=node-03", "State=DRAIN", "Reason=test")
    slurm.lab("up")
    wait_for(lambda: slurm.run("sinfo", "-hN", "-pbatch", "-nnode-02", "-o%T") == "idle", "node-02 to return")
    wait_for(lambda: shown(lab, lost, "%r") not in ("BeginTime", "None"), "the scheduler to try the job")
    assert shown(lab, lost, "%T %x") == "PENDING node-[02,04]"
    slurm.run("scontrol", "update", "NodeName=node-03", "State=RESUME")
    slurm.wait(lost, "NODE_FAIL", "COMPLETED")
    assert recorded(lab, lost, "NodeList") == ["node-[01-02]", "node-[01,03]"]
    assert recorded(lab, lost, "AdminComment")[1] == f"project 7; attribution: {said(lab, lost)[0]}"

    note = "attempt 1 ended with app.exception, left alone: it needs a fix first"
    assert said(lab, raises) == [note]
    assert recorded(lab, raises, "State,AdminComment") == [f"FAILED|attribution: {note}"]
    assert slurm.states(succeeds) == ["COMPLETED"]
    assert f"job {succeeds}:" not in lab.log.read_text()
    assert not list(slurm.folder.parent.rglob("pwned"))


def test_a_gpu_fault_is_requeued_elsewhere_through_the_service_until_it_repeats(lab):
    slurm = lab.slurm
    with lab.site.serving() as client:
        lab.site.configure(hook=POLICY | {"server": {"url": str(client.base_url)}}, settle="0s")
        once = slurm.submit(f"{GPU_FAULT}{FIRST} && fault\necho fine", "-p", "pair")
        array = slurm.submit(f'{GPU_FAULT}[ "$SLURM_ARRAY_TASK_ID" = 0 ] || fault', "-p", "other", "--array=0-1")
        always = f"{array}_1"
        assert said(lab, once) == ["attempt 1 ended with gpu.off_bus, requeued away from node-01"]
        subprocess.run([lab.hook], env={"SLURM_JOB_ID": once, "SLURM_JOB_EXIT_CODE": "256"}, check=True)
        assert said(lab, once, 2)[1].startswith("handled already")
        slurm.wait(once, "REQUEUED", "COMPLETED")
        assert said(lab, always, 2) == [
            "attempt 1 ended with gpu.off_bus, requeued away from node-03",
            "attempt 2 ended with gpu.off_bus, stopped: 2 identical failures with no progress (hook.max_identical)",
        ]
    assert recorded(lab, once, "NodeList") == ["node-01", "node-02"]
    assert recorded(lab, always, "State,AdminComment")[1] == f"FAILED|attribution: {said(lab, always)[1]}"
    assert recorded(lab, f"{array}_0", "State,AdminComment") == ["COMPLETED|"]

    assert (slurm.work / f"slurm-{once}.out").read_text() == "fine\n"
    for refresh in (False, True):
        first = lab.site.diagnose(once, attempt=1, refresh=refresh)
        assert (first.cause, first.responsible_nodes, first.terminal_state) == ("gpu.off_bus", ("node-01",), "fail")
        assert "unspecified launch failure" in quoted(first)


def test_slurms_own_requeues_are_stopped(lab):
    slurm = lab.slurm
    job = slurm.submit("sleep 600", "-p", "pair")
    for states, node in ((["RUNNING"], "node-01"), (["NODE_FAIL", "RUNNING"], "node-02")):
        slurm.wait(job, *states)
        slurm.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=Not responding")
        # This fails if the node has already returned by itself.
        subprocess.run(["scontrol", "update", f"NodeName={node}", "State=RESUME"], check=False)
    note = "attempt 2 ended with host.down, stopped: 2 identical failures with no progress (hook.max_identical)"
    assert said(lab, job, 2)[1] == note
    wait_for(lambda: not slurm.run("squeue", "--noheader"), "the job to end")
    assert recorded(lab, job, "State,AdminComment") == ["NODE_FAIL|", f"NODE_FAIL|attribution: {note}"]


def test_jobs_that_one_fault_ends_together_each_get_their_own_answer(lab):
    slurm, pair = lab.slurm, ("-p", "pair", "--mem=100M")
    waits = "until [ -e node-01.syslog ]; do sleep 0.1; done; echo 'CUDA error: unspecified launch failure'; exit 1"
    jobs = {
        "its --nodelist asks for node-01": slurm.submit(waits, *pair, "-w", "node-01"),
        "it needs 2 nodes, and without node-01 only 1 could run it": slurm.submit(waits, *pair, "-N2"),
        "it may not be requeued (--no-requeue, or JobRequeue=0)": slurm.submit(waits, *pair, "-N2", "--no-requeue"),
    }
    mixed = slurm.submit(waits, *pair, "-x", "node-03", ":", "-p", "other", "-x", "node-04")
    for job in jobs.values():
        slurm.wait(job, "RUNNING")
    slurm.wait(mixed, "RUNNING", "RUNNING")
    slurm.submit(f"{GPU_FAULT}fault", *pair, "-w", "node-01", "--no-requeue")
    for reason, job in jobs.items():
        assert said(lab, job)[0].endswith(f"left alone: {reason}")
        assert slurm.states(job) == ["FAILED"]
    assert said(lab, mixed) == [note := "attempt 1 ended with gpu.off_bus, requeued away from node-01"]
    wait_for(lambda: "COMPLETING" not in shown(lab, mixed, "%T"), "the hook to return")
    assert sorted(shown(lab, mixed, "%T %x").splitlines()) == ["PENDING node-[01,03]", "PENDING node-[01,04]"]
    assert f"AdminComment=attribution: {note}" in slurm.run("scontrol", "show", "job", mixed)


def test_a_dry_run_and_a_missed_deadline_leave_the_job_as_slurm_would(lab):
    slurm = lab.slurm
    install(lab, "--dry-run")
    tried = slurm.submit(f"{GPU_FAULT}fault", "-p", "pair")
    assert said(lab, tried)[0].startswith("dry run: attempt 1 ended with gpu.off_bus, requeued away from")

    wait_for(lambda: shown(lab, tried, "%T") == "FAILED", "the job to end")
    install(lab, "--deadline", "10s")
    os.mkfifo(pipe := lab.site.folder / "token")  # reading it never returns
    lab.site.configure(hook=POLICY | {"server": {"url": f"http://127.0.0.1:{free_port()}", "token_file": pipe}})
    late = slurm.submit(f"{GPU_FAULT}fault", "-p", "other")
    assert said(lab, late)[0].startswith("left alone: the deadline passed")
    wait_for(lambda: shown(lab, late, "%T") == "FAILED", "the job to end")
    assert recorded(lab, tried, "State,AdminComment") == ["FAILED|"]


def test_a_job_that_the_controller_does_not_know_is_a_wrong_call(lab):
    code, _, error = lab.site.run("hook", "--job", "99", "--dry-run")
    assert (code, "knows no job 99" in error) == (2, True)
