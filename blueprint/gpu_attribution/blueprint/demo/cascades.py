"""Writes what the other ranks, the launcher and Slurm log after a demo job's fault."""

from collections.abc import Iterable

from gpu_attribution.blueprint.demo.clusters import SEGMENT
from gpu_attribution.blueprint.demo.jobs import NCCL_VERSION, LogWriter, c10_time

_WATCHDOG_SECONDS = 600
# The launcher stops a large job before most of its ranks get to report.
_REPORTING_SHARE = 0.3


def rack_mates(logs: LogWriter) -> list[str]:
    """The job's other nodes in the faulty node's NVLink domain."""
    job = logs.job
    first = job.nodes.index(job.node) // SEGMENT * SEGMENT
    return [node for node in job.nodes[first : first + SEGMENT] if node != job.node]


def ring_neighbours(logs: LogWriter) -> list[str]:
    """The nodes that hold a connection to the faulty one: those beside it, and the same tray in nearby racks."""
    nodes, index = logs.job.nodes, logs.job.nodes.index(logs.job.node)
    steps = (1, *range(SEGMENT, min(len(nodes), 8 * SEGMENT), SEGMENT))
    return sorted({nodes[(index + side * step) % len(nodes)] for step in steps for side in (-1, 1)} - {logs.job.node})


def cuda_fails(logs: LogWriter, at: float, rank: int, error: str) -> None:
    logs.nccl(at, rank, "enqueue.cc:1556", f"Cuda failure '{error}'")
    logs.raised(at, rank, f"torch.AcceleratorError: CUDA error: {error}")


def peers_lose_connection(logs: LogWriter) -> None:
    for node in ring_neighbours(logs):
        at, rank = logs.random.uniform(4, 20), logs.job.ranks_on(node)[logs.job.gpu]
        closed = f"socketProgress: Connection closed by remote peer {logs.job.node}<{_port(logs)}>"
        logs.nccl(at, rank, "misc/socket.cc:50", closed)
        _remote_error(logs, at, rank)


def peers_exhaust_retries(logs: LogWriter) -> None:
    """InfiniBand retries take half a minute to run out."""
    for node in ring_neighbours(logs):
        at, rank = logs.random.uniform(29, 38), logs.job.ranks_on(node)[logs.job.gpu]
        completion = (
            f"NET/IB: Got completion from peer {logs.job.node}<{_port(logs)}> with status=12 opcode=0 len=0 "
            f"vendor err 129 (Recv) hca mlx5_{logs.job.gpu}"
        )
        logs.nccl(at, rank, "transport/net_ib.cc:2453", completion)
        _remote_error(logs, at, rank)


def time_out(logs: LogWriter, ranks: Iterable[int]) -> None:
    for rank in ranks:
        at = _WATCHDOG_SECONDS + logs.random.triangular(0, 25, 0)
        logs.rank(
            at,
            rank,
            f"[E{c10_time(logs.time(at))}.{logs.random.randrange(10**9):09} ProcessGroupNCCL.cpp:632] [Rank {rank}] "
            f"Watchdog caught collective operation timeout: WorkNCCL(SeqNum={logs.last_step * 12}, OpType=ALLREDUCE, "
            f"NumelIn=8388608, NumelOut=8388608, Timeout(ms)={_WATCHDOG_SECONDS}000) "
            f"ran for {_WATCHDOG_SECONDS}0{logs.random.randrange(100):02} milliseconds before timing out.",
        )


def others_time_out(logs: LogWriter) -> None:
    job = logs.job
    already_failed = {*job.broken, job.node, *ring_neighbours(logs)}
    waiting = [node for node in job.nodes if node not in already_failed]
    if len(waiting) > SEGMENT:
        # Ranks of one pipeline stage wait in the same collective, so reports come from runs of nodes.
        runs = [waiting[first : first + 8] for first in range(0, len(waiting), 8)]
        waiting = [node for run in logs.random.sample(runs, 1 + int(len(runs) * _REPORTING_SHARE)) for node in run]
    time_out(logs, [job.ranks_on(node)[job.gpu] for node in waiting])


def task_exits(logs: LogWriter, at: float) -> None:
    job = logs.job
    logs.slurm(at, f"srun: error: {job.node}: task {job.nodes.index(job.node)}: Exited with exit code 1")


def slurm_kills(logs: LogWriter, at: float, why: str = "") -> None:
    job = logs.job
    notice = f"JOB {job.id} ON {job.nodes[0]} CANCELLED AT {logs.time(at):%Y-%m-%dT%H:%M:%S} {why}".rstrip()
    logs.slurm(at, f"slurmstepd: error: *** {notice} ***")
    logs.slurm(at, "srun: Job step aborted: Waiting up to 32 seconds for job step to finish.")


def _remote_error(logs: LogWriter, at: float, rank: int) -> None:
    error = f"NCCL error: remote process exited or there was a network error, NCCL version {NCCL_VERSION}"
    logs.raised(at, rank, f"torch.distributed.DistBackendError: {error}", "reduce_gradients")


def _port(logs: LogWriter) -> int:
    return logs.random.randrange(32768, 61000)
