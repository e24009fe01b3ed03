"""Whole verdicts on what Open MPI, MPICH and PMIx print."""

import pytest

from helpers.builders.emitters import BUG, assert_hides_nothing, kernel_log
from helpers.support import diagnose, job, progress, verdict

RULE = "-" * 74
HARMLESS = {
    "open mpi": [
        "WARNING: There was an error initializing an OpenFabrics device.",
        "A requested component was not found, or was unable to be opened.  This",
        "[gpu-1:00812] Read -1, expected 4096, errno = 1",
        "The call to cuIpcCloseMemHandle failed. This is a warning and the program",
    ],
}
OFTEN_SURVIVED = {
    "pmix": ["[gpu-1:812] PMIX ERROR: ERROR in file gds_ds12_lock_pthread.c at line 168"],
    "singletons": ["No PMIx server was reachable, but a PMI1/2 was detected."],
}


def boxed(*lines):
    return [RULE, *lines, RULE]


def intel(rank, node, signal):
    return [
        "=" * 83,
        "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES",
        f"=   RANK {rank} PID {800 + rank} RUNNING AT {node}",
        f"=   KILLED BY SIGNAL: {signal}",
        "=" * 83,
    ]


FIRST_TO_FAIL = boxed(
    "mpirun detected that one or more processes exited with non-zero status, thus causing",
    "the job to be terminated. The first process to do so was:",
    "",
    "  Process name: [[12693,1],5]",
    "  Exit code:    1",
)
DAEMON_LOST = boxed(
    "ORTE has lost communication with a remote daemon.",
    "",
    "  HNP daemon   : [[4021,0],0] on node gpu-1",
    "  Remote daemon: [[4021,0],2] on node gpu-3",
)
PEER_RESET = "[gpu-1][[4021,1],0][btl_tcp_frag.c:237:mca_btl_tcp_frag_recv] mca_btl_tcp_frag_recv: readv failed: Connection reset by peer (104)"
INIT_FAILED = [
    "*** An error occurred in MPI_Init",
    "*** on a NULL communicator",
    "[gpu-1:812] Local abort before MPI_INIT completed completed successfully, but am not able to aggregate error messages",
]


# A job's log alone: the cause, and the ranks on which it began. None of these blames a node.
JOB_LOGS = {
    "mpirun names the rank that raised": ([BUG, PEER_RESET, FIRST_TO_FAIL], "app.exception", [5]),
    "mpirun's summary alone": ([PEER_RESET, FIRST_TO_FAIL], "unknown", []),
    "prterun wraps the signal": (
        boxed(
            "prterun noticed that process rank 1 with PID 812 on node gpu-1 exited on",
            "signal 11 (Segmentation fault).",
        ),
        "app.crash",
        [1],
    ),
    "prterun's rank is killed": (
        boxed("prterun noticed that process rank 1 with PID 812 on node gpu-1 exited on", "signal 9 (Killed)."),
        "unknown",
        [1],
    ),
    "mpirun loses a daemon": ([PEER_RESET, DAEMON_LOST], "unknown", []),
    "mpirun loses a daemon after a bug": ([BUG, DAEMON_LOST], "app.exception", []),
    "prterun finds no program": (
        boxed("prterun was unable to launch the specified application as it could not", "access an executable:"),
        "app.environment",
        [],
    ),
    "prterun cannot map": (boxed("Your job has requested more processes than the ppr for"), "app.launch", []),
    "mpirun's own time limit": (
        [progress(), boxed("The user-provided time limit for job execution has been reached:"), PEER_RESET],
        "scheduler.time_limit",
        [],
    ),
    "open mpi picks a bridge": (
        [boxed("WARNING: Open MPI failed to TCP connect to a peer MPI process.  This"), INIT_FAILED, FIRST_TO_FAIL],
        "network.config",
        [5],
    ),
    "open mpi cannot map a peer's GPU memory": (
        [boxed("The call to cuIpcOpenMemHandle failed. This is an unrecoverable error"), PEER_RESET],
        "app.cuda_error",
        [],
    ),
    "an invalid rank": (
        [
            "[gpu-1:00000] *** An error occurred in MPI_Send",
            "[gpu-1:00000] *** MPI_ERR_RANK: invalid rank",
            boxed("prterun has exited due to process rank 1 with PID 0 on node gpu-1 calling"),
        ],
        "app.exception",
        [],
    ),
    "mpich's sizes differ": (
        [
            "Abort(203042318) on node 1 (rank 1 in comm 0): Fatal error in internal_Bcast: Message truncated, error stack:",
            "Abort(404347151) on node 2 (rank 2 in comm 0): Fatal error in internal_Barrier: Other MPI error, error stack:",
        ],
        "app.collective_mismatch",
        [],
    ),
    "mpich finds no provider": (
        [
            "Abort(1091087) on node 0 (rank 0 in comm 0): Fatal error in PMPI_Init: Other MPI error, error stack:",
            "MPIR_Init_thread(136)........:",
            "MPIDI_OFI_mpi_init_hook(1421): OFI addrinfo() failed (ofi_init.c:1421:MPIDI_OFI_mpi_init_hook:No data available)",
        ],
        "network.config",
        [],
    ),
    "hydra reports a crash": (
        [
            "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES",
            "=   EXIT CODE: 139",
            "[proxy:1@gpu-2] HYD_pmcd_pmip_control_cmd_cb (proxy/pmip_cb.c:487): assert (!closed) failed",
            "YOUR APPLICATION TERMINATED WITH THE EXIT STRING: Segmentation fault (signal 11)",
        ],
        "app.crash",
        [],
    ),
    "intel mpi kills the others": (
        [
            intel(0, "gpu-1", "9 (Killed)"),
            intel(1, "gpu-1", "11 (Segmentation fault)"),
            intel(2, "gpu-1", "9 (Killed)"),
        ],
        "app.crash",
        [1],
    ),
    "intel mpi, all killed": ([intel(rank, "gpu-1", "9 (Killed)") for rank in range(3)], "unknown", []),
    "cray's victim has no disk fault": (
        [
            "MPICH ERROR [Rank 5] [job id 77.0] [Wed Mar  4 12:00:00 2026] [gpu-2] - Abort(404347151) (rank 5 in comm 0): Fatal error in PMPI_Waitall: Other MPI error, error stack:",
            "MPIDI_OFI_handle_cq_error(1310): OFI poll failed",
            "   Input/output error - Invalid request descriptor)",
        ],
        "unknown",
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


@pytest.mark.parametrize("name", HARMLESS | OFTEN_SURVIVED)
def test_alarming_lines_hide_neither_the_error_nor_the_time_limit(name):
    assert_hides_nothing((HARMLESS | OFTEN_SURVIVED)[name])


def test_lost_daemon_is_located_but_not_blamed():
    found = diagnose({"job.toml": job(), "slurm-77.out": DAEMON_LOST})
    assert (found.origin.node, verdict(found)) == ("gpu-3", ("unknown", [], [], []))


def test_intel_mpi_kill_is_tied_to_the_oom_killer():
    oom = kernel_log(["Out of memory: Killed process 802 (python) total-vm:79905000kB, anon-rss:22957108kB"])
    found = diagnose({"job.toml": job(), "slurm-77.out": intel(2, "gpu-3", "9 (Killed)"), "gpu-3/syslog": oom})
    assert (found.cause, found.confidence) == ("app.host_oom", "high")
