"""Whole verdicts on what file systems, disks and object stores print."""

import pytest

from helpers.builders.emitters import STALL, SURVIVABLE, just_before, under_a_stall
from helpers.support import DAY, diagnose, job, progress, raised, timeouts, verdict

# A job's log alone: the cause, and the ranks on which it began. None of these blames a node.
JOB_LOGS = {
    "an image's read-only folder": (
        raised(0, "OSError: [Errno 30] Read-only file system: '/home/a/.cache/huggingface'"),
        "app.exception",
        [0],
    ),
    "a library on a failed file system": (
        raised(3, "ImportError: libcudnn.so.9: cannot open shared object file: Input/output error"),
        "storage.unavailable",
        [3],
    ),
    "an object store that timed out": (
        [
            raised(3, 'botocore.exceptions.ReadTimeoutError: Read timeout on endpoint URL: "https://store.example/a"'),
            timeouts([0, 1, 2]),
        ],
        "storage.unavailable",
        [3],
    ),
}


# What gpu-3's kernel logged as every rank stalled: the cause, and whether gpu-3 is to blame.
KERNEL_LOGS = {
    "a wait for NFS, in a current kernel's words": (
        ["INFO: task python:812 blocked in I/O wait for more than 120 seconds.", " nfs_wb_all+0x2b/0x110 [nfs]"],
        "storage.unavailable",
        False,
    ),
    "lustre has no such attribute": (
        ["LustreError: 11-0: fs-MDT0000-mdc-ffff9a: operation mds_getxattr to node 192.0.2.40@o2ib failed: rc = -95"],
        "unknown",
        False,
    ),
    "a disk dies": (
        ["nvme nvme1: I/O 12 QID 3 timeout, aborting", "nvme nvme1: Disabling device after reset failure: -19"],
        "storage.unavailable",
        False,
    ),
    "a mirror loses a disk": (["md/raid1:md0: Disk failure on sdb2, disabling device."], "unknown", False),
    "ceph hangs": (["ceph: [0a0b0c0d-1111-2222-3333-444444444444 4151]: mds0 hung"], "storage.unavailable", False),
    "ceph closes an idle socket": (
        ["libceph: osd3 (1)192.0.2.41:6801 socket closed (con state OPEN)"],
        "unknown",
        False,
    ),
    "lustre loses only its MGS": (
        [
            "LustreError: 166-1: MGC192.0.2.40@o2ib: Connection to MGS (at 192.0.2.40@o2ib) was lost; in progress operations using this service will fail"
        ],
        "unknown",
        False,
    ),
}


GPFS_LOGS = {
    "GPFS: 6027-650 [X] The mmfs daemon is shutting down abnormally.": "storage.unavailable",
    "[E] Lost membership in cluster store.example. Unmounting file systems.": "storage.unavailable",
    "[N] Disk lease period expired": "storage.unavailable",
    "[E] Node 192.0.2.19 (gpu-9) is being expelled due to expired lease.": "unknown",
    "[E] VERBS RDMA closed connection to 192.0.2.19 (gpu-9) on mlx5_0 port 1 fabnum 0 index 21 error 233": "unknown",
}


@pytest.mark.parametrize("name", JOB_LOGS)
def test_job_log(name):
    log, cause, ranks = JOB_LOGS[name]
    assert verdict(diagnose({"job.log": log})) == (cause, [], ranks, [])


@pytest.mark.parametrize("name", KERNEL_LOGS)
def test_kernel_log_under_a_stall(name):
    lines, cause, at_fault = KERNEL_LOGS[name]
    nodes = ["gpu-3"] if at_fault else []
    assert under_a_stall(lines) == (cause, nodes, nodes)


@pytest.mark.parametrize("line", GPFS_LOGS)
def test_gpfs_log_under_a_stall(line):
    log = [f"{DAY}_06:00:01.123-0600: {line}"]
    found = diagnose({"job.toml": job(), "slurm-77.out": [progress(), STALL], "gpu-3/mmfs.log.latest": log})
    assert verdict(found) == (GPFS_LOGS[line], [], [], [])


def test_refused_automount_does_not_hide_the_error():
    refused = f"{DAY}T12:10:50+00:00 gpu-3 automount[900]: >> mount.nfs: access denied by server while mounting filer-1:/home/.Trash"
    log = [progress(), raised(9, "KeyError: 'tokens'")]
    found = diagnose({"job.toml": job(), "slurm-77.out": log, "gpu-3/syslog": [refused]})
    assert verdict(found) == ("app.exception", [], [9], [])


@pytest.mark.parametrize(
    "signature", [each for each in SURVIVABLE if each.cause.startswith("storage.")], ids=lambda each: each.id
)
def test_a_complaint_that_jobs_survive_does_not_explain_a_plain_exception(signature):
    assert just_before(signature.matches[0], "ValueError: empty range") == ("app.exception", [], [9], [])


def test_but_it_explains_an_error_of_input_or_output():
    [signature] = [each for each in SURVIVABLE if each.id == "lustre-request-failed"]
    assert just_before(signature.matches[0], "OSError: [Errno 5] Input/output error")[:2] == ("storage.unavailable", [])
