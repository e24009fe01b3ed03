"""Whole verdicts on what Slurm, PBS and Torque print."""

import pytest

from helpers.builders.emitters import assert_hides_nothing
from helpers.support import DAY, diagnose, job, raised, verdict

HARMLESS = {
    "slurm": [
        "srun: Job 77 step creation temporarily disabled, retrying (Requested nodes are busy)",
        "slurmstepd: error: Unable to create TMPDIR [/scratch/a]: Read-only file system",
        "slurmstepd: error: Setting TMPDIR to /tmp",
        "slurmstepd: error: Exceeded step memory limit at some point.",
    ],
}
OFTEN_SURVIVED = {
    "munge": ["squeue: error: Munge decode failed: Expired credential"],
    "slow prolog": ["srun: Prolog hung on node gpu-4"],
}


# A job's log alone: the cause, and the ranks on which it began. None of these blames a node.
JOB_LOGS = {
    "srun refuses its environment": (
        ["srun: fatal: SLURM_MEM_PER_CPU, SLURM_MEM_PER_GPU, and SLURM_MEM_PER_NODE are mutually exclusive."],
        "app.launch",
        [],
    ),
    "ctrl-c": (
        [
            "srun: interrupt (one more within 1 sec to abort)",
            "srun: sending Ctrl-C to StepId=77.0",
            "srun: Job step aborted: Waiting up to 32 seconds for job step to finish.",
            raised(0, "RuntimeError: DataLoader worker (pid 812) is killed by signal: Interrupt."),
        ],
        "scheduler.cancelled",
        [],
    ),
    "old slurm's memory limit": (
        [
            "slurm_script: line 9: 812 Killed                  python train.py",
            "slurmstepd: error: Exceeded step memory limit at some point.",
        ],
        "app.host_oom",
        [],
    ),
    "openpbs's cgroup": (["Killed", "Cgroup memory limit exceeded: Killed process 812 (python)"], "app.host_oom", []),
    "torque loses a node": (
        ["=>> PBS: job killed: node 2 (gpu-3) requested job terminate, 'EOF' (code 1099) - received SISTER_EOF"],
        "host.down",
        [],
    ),
}


CONTROLLER_LOGS = {
    "error: prolog_slurmctld JobId=77 prolog exit status 1:0": "scheduler.health_check",
    "Batch JobId=77 missing from batch node gpu-1 (not found BatchStartTime after startup)": "host.down",
    "Batch JobId=78 missing from batch node gpu-1 (not found BatchStartTime after startup)": "unknown",
    "JobId=77 timed out, the job is at or exceeds QOS normal's group wall limit of 60 with 61": "scheduler.time_limit",
    "_job_complete: requeue JobId=77 due to node failure": "host.down",
    "_job_complete: requeue JobId=78 due to node failure": "unknown",
    "Killing non-startable batch JobId=77 SLUID=sEKNKTV3WPV500: Invalid job credential": "app.launch",
    "Killing JobId=77 on defunct partition gpu": "scheduler.cancelled",
    "deadline_ok: JobId=77 with time_limit 60 exceeded deadline 2026-03-04T12:30:00 and cancelled": "scheduler.time_limit",
    "_job_complete: JobId=76+1(77) OOM failure": "app.host_oom",
    "_job_complete: JobId=78+1(79) OOM failure": "unknown",
    "error: job_epilog_complete: JobId=77 epilog error on gpu-3, draining the node": "unknown",
}


@pytest.mark.parametrize("name", JOB_LOGS)
def test_job_log(name):
    log, cause, ranks = JOB_LOGS[name]
    assert verdict(diagnose({"job.log": log})) == (cause, [], ranks, [])


@pytest.mark.parametrize("line", CONTROLLER_LOGS)
def test_controller_line_blames_no_node(line):
    found = diagnose({"job.toml": job(), "slurmctld.log": [f"[{DAY}T12:10:58.100] {line}"]})
    assert verdict(found) == (CONTROLLER_LOGS[line], [], [], [])


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_lines_are_no_cause(name):
    assert verdict(diagnose({"job.log": HARMLESS[name]})) == ("unknown", [], [], [])


@pytest.mark.parametrize("name", HARMLESS | OFTEN_SURVIVED)
def test_alarming_lines_hide_neither_the_error_nor_the_time_limit(name):
    assert_hides_nothing((HARMLESS | OFTEN_SURVIVED)[name])


def test_failed_node_of_a_heterogeneous_job_is_blamed():
    log = [f"[{DAY}T12:10:58.100] Killing JobId=77+1(78) on failed node gpu-3"]
    assert verdict(diagnose({"job.toml": job(), "slurmctld.log": log})) == ("host.down", ["gpu-3"], [], ["gpu-3"])
