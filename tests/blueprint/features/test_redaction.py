"""Synthetic lines, in the forms that the kernel, the driver and the schedulers print."""

import pytest

from gpu_attribution.blueprint.features.access.visibility import redact


@pytest.mark.parametrize(
    "line",
    [
        "NVRM: Xid (PCI:0000:3b:00): 31, pid=9911, name=bos trainer, Ch 00000008",
        "Out of memory: Killed process 9911 (bos (x) trainer) total-vm:7kB, UID:9912 pgtables:4kB",
        "oom-kill:constraint=CONSTRAINT_MEMCG,cpuset=bos,task_memcg=/slurm/uid_9912/job_9913/step_0,task=bos,pid=9911,uid=9912",
        "INFO: task bos:9911 blocked for more than 120 seconds.",
        "watchdog: BUG: soft lockup - CPU#3 stuck for 22s! [bos:9911]",
        "bos[9911]: segfault at 8 ip 00007f10 sp 00007ffe error 4 in bos.bin[400000+1000]",
        "traps: bos[9911] general protection fault ip:7f sp:7e error:0 in libbos.so",
        "CPU: 3 PID: 9911 Comm: bos Tainted: P",
        "MCE: Killing bos:9911 due to hardware memory corruption fault at 7f00",
        "systemd-oomd[700]: Killed /user.slice/user-9912.slice/bos.scope due to memory pressure",
        'earlyoom[700]: sending SIGTERM to process 9911 uid 9912 "bos": badness 900',
        "LustreError: 9911:0:(client.c:1273:ptlrpc_import_delay_req()) IMP_CLOSED",
        "preempted JobId=12 has been requeued to reclaim resources for JobId=9913",
        "gpu-1|DRAIN|Xid 79, job 9913_4",
        "Preempted to accommodate a workload (UID: 99aa-99bb, JobUID: 99cc-99dd) due to prioritization; preemptor path: /bos",
    ],
)
def test_processes_users_and_other_jobs_are_hidden(line):
    hidden = redact(line, ["12"])
    assert "99" not in hidden and "bos" not in hidden and "trainer" not in hidden and "[hidden]" in hidden


@pytest.mark.parametrize(
    "line",
    [
        "NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.",
        "Killing JobId=12 on failed node gpu-3",
        "NVRM: GPU at PCI:0000:3b:00: GPU-0a0b0c0d-1111-2222-3333-444444444444",
    ],
)
def test_the_fault_and_the_jobs_own_id_stay(line):
    assert redact(line, ["12"]) == line
