"""Whole verdicts on what container runtimes, the kubelet, shells and loaders print."""

import pytest

from helpers.builders.emitters import assert_hides_nothing
from helpers.support import diagnose, job, verdict

HARMLESS = {
    "containers": [
        "pyxis: imported docker image: trainer:v9",
        "slurmstepd: error: pyxis: couldn't destroy shared memory: Invalid argument",
        "WARNING: Could not find any nv files on this host!",
    ],
    "loader": [
        "ERROR: ld.so: object 'libtrace.so' from /etc/ld.so.preload cannot be preloaded (cannot open shared object file): ignored."
    ],
    "kubelet": [
        "  Warning  FailedScheduling  9m  default-scheduler  0/4 nodes are available: 4 Insufficient nvidia.com/gpu.",
        "  Normal   Scheduled  8m  default-scheduler  Successfully assigned ml/train-0 to gpu-1",
        '  Warning  FailedMount  8m  kubelet  MountVolume.SetUp failed for volume "data" : timed out waiting for the condition',
        '  Warning  FailedAttachVolume  8m  attachdetach-controller  Multi-Attach error for volume "pvc-1"',
        "  Warning  NetworkNotReady  8m  kubelet  network is not ready: container runtime network not ready",
        "  Normal   Started  7m  kubelet  Started container main",
    ],
}
HOOK_FAILED = "[ERROR] /etc/enroot/hooks.d/98-nvidia.sh exited with return code 1"


def pyxis(*lines):
    return [
        "slurmstepd: error: pyxis: container start failed with error code: 1",
        "slurmstepd: error: pyxis: printing enroot log file:",
        *(f"slurmstepd: error: pyxis:     {line}" for line in lines),
        "slurmstepd: error: pyxis: couldn't start container",
        "slurmstepd: error: spank: required plugin spank_pyxis.so: task_init() failed with rc=-1",
        "slurmstepd: error: Failed to invoke spank plugin stack",
        "srun: error: gpu-3: task 2: Exited with exit code 1",
    ]


# A job's log alone: the cause, and the ranks on which it began. None of these blames a node.
JOB_LOGS = {
    "a missing image": (pyxis("[ERROR] No such file or directory: /images/trainer.sqsh"), "container.start", []),
    "a host without the driver's library": (
        pyxis(
            "nvidia-container-cli: initialization error: load library failed: libnvidia-ml.so.1: cannot open shared object file: no such file or directory",
            HOOK_FAILED,
        ),
        "container.start",
        [],
    ),
    "a GPU that was never there": (
        pyxis("nvidia-container-cli: device error: 7: unknown device", HOOK_FAILED),
        "container.start",
        [],
    ),
    "apptainer": (
        [
            "INFO:    Converting SIF file to temporary sandbox...",
            "FATAL:   while extracting trainer.sif: root filesystem extraction failed",
        ],
        "container.start",
        [],
    ),
    "a pod that fits no node": (HARMLESS["kubelet"][:1], "app.launch", []),
    "a volume held by another pod": (
        ['  Warning  FailedAttachVolume  8m  attachdetach-controller  Multi-Attach error for volume "pvc-1"'],
        "container.start",
        [],
    ),
    "a start error alone": (["      Reason:       StartError"], "container.start", []),
    "a start error that is explained": (
        [
            "      Reason:       StartError",
            "      Message:      failed to create containerd task: container init was OOM-killed (memory limit too low?)",
        ],
        "app.host_oom",
        [],
    ),
    "a pod sent to a node that is shutting down": (
        [
            "Message:  Pod was rejected as the node is shutting down.",
            "      Message:      The container could not be located when the pod was terminated",
        ],
        "scheduler.evicted",
        [],
    ),
    "a pod that crashed": (
        ["    Last State:     Terminated", "      Reason:       Error", "      Exit Code:    139"],
        "app.crash",
        [],
    ),
    "an unset variable": (
        ["slurm_script: line 9: MASTER_ADDR: unbound variable", "srun: error: gpu-1: task 0: Exited with exit code 1"],
        "app.exception",
        [],
    ),
    "a failed allocation before the abort": (
        [
            "memory allocation of 17179869184 bytes failed",
            "run.sh: line 4: 812 Aborted                 python train.py",
        ],
        "app.host_oom",
        [],
    ),
}


@pytest.mark.parametrize("name", JOB_LOGS)
def test_job_log(name):
    log, cause, ranks = JOB_LOGS[name]
    assert verdict(diagnose({"job.log": log})) == (cause, [], ranks, [])


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_lines_are_no_cause(name):
    assert verdict(diagnose({"job.log": HARMLESS[name]})) == ("unknown", [], [], [])


@pytest.mark.parametrize("name", HARMLESS)
def test_alarming_lines_hide_neither_the_error_nor_the_time_limit(name):
    assert_hides_nothing(HARMLESS[name])


def test_container_hook_finds_a_lost_gpu():
    log = pyxis("nvidia-container-cli: detection error: nvml error: unknown error", HOOK_FAILED)
    assert verdict(diagnose({"job.toml": job(), "slurm-77.out": log})) == ("gpu.off_bus", ["gpu-3"], [], ["gpu-3"])
