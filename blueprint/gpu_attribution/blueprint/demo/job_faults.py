"""Scenarios in which no node is at fault: the program, storage or the scheduler ends a job, or nothing shows why."""

from functools import partial

from gpu_attribution.blueprint.demo import cascades
from gpu_attribution.blueprint.demo.clusters import GPUS_PER_TRAY, SEGMENT
from gpu_attribution.blueprint.demo.jobs import AFTER_WATCHDOG, LogWriter, Scenario

_BUGS = (
    ("KeyError: 'attention_mask'", "collate"),
    ("RuntimeError: shape '[8, 4096, 64, 128]' is invalid for input of size 267386880", "forward"),
    ("IndexError: list index out of range", "next_shard"),
    ("ZeroDivisionError: division by zero", "log_metrics"),
    ("FileNotFoundError: [Errno 2] No such file or directory: '/lustre/data/shard-00417.bin'", "next_shard"),
    ("TypeError: unsupported operand type(s) for +: 'float' and 'NoneType'", "validate"),
)


def _rank_raises(logs: LogWriter, exception: str, where: str = "train_step") -> None:
    logs.raised(0, logs.job.rank, exception, where)
    cascades.peers_lose_connection(logs)
    cascades.task_exits(logs, 25)


def _first_ranks_raise(logs: LogWriter, exception: str, where: str) -> None:
    for rank in range(min(len(logs.job.nodes), 2) * GPUS_PER_TRAY):
        logs.raised(logs.random.random(), rank, exception, where)
    logs.slurm(5, f"srun: error: {logs.job.nodes[0]}: task 0: Exited with exit code 1")


def _bug(logs: LogWriter) -> None:
    _rank_raises(logs, *logs.random.choice(_BUGS))


def _gpu_memory_runs_out(logs: LogWriter) -> None:
    size = logs.random.choice(("3.50", "7.81", "12.00", "24.50"))
    _rank_raises(logs, f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {size} GiB.", "forward")


def _loss_diverges(logs: LogWriter) -> None:
    job = logs.job
    found = f"Rank {job.rank}: found NaN in local forward loss calculation. Device: {job.gpu}, node: {job.node}"
    _rank_raises(logs, f"AssertionError: {found}", "check_loss")


def _bad_pointer(logs: LogWriter) -> None:
    job = logs.job
    fault = "Ch 00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS GPC2 faulted. Fault is of type FAULT_PDE"
    logs.xid(0, job.node, job.gpu, 31, f"pid={logs.pid(job.node, job.gpu)}, name=python, {fault}")
    _rank_raises(logs, "RuntimeError: CUDA error: an illegal memory access was encountered", "backward")


def _host_memory_runs_out(logs: LogWriter) -> None:
    job = logs.job
    killed = f"Killed process {logs.pid(job.node, job.gpu)} (python) total-vm:1210483200kB, anon-rss:871203840kB"
    logs.kernel(0, job.node, f"Memory cgroup out of memory: {killed}")
    cascades.peers_lose_connection(logs)
    logs.slurm(25, f"srun: error: {job.node}: task {job.nodes.index(job.node)}: Out Of Memory")


def _one_rank_stalls(logs: LogWriter) -> None:
    cascades.time_out(logs, (rank for rank in range(len(logs.job.nodes) * GPUS_PER_TRAY) if rank != logs.job.rank))


def _lustre_evicts(logs: LogWriter) -> None:
    target = f"scratch-OST{logs.random.randrange(48):04x}"
    evicted = f"This client was evicted by {target}; in progress operations using this service will fail."
    for node in (logs.job.node, *cascades.rack_mates(logs)[:5]):
        logs.kernel(logs.random.uniform(-3, -1), node, f"LustreError: 167-0: {target}-osc-ffff0000c1a2: {evicted}")
    _rank_raises(logs, "OSError: [Errno 5] Input/output error: '/lustre/data/shard-01982.bin'", "next_shard")


def _killed_by_slurm(why: str, cause: str, state: str) -> Scenario:
    return Scenario(
        write=partial(cascades.slurm_kills, at=0, why=why), cause=cause, state=state, seconds_after_fault=30
    )


def _write_nothing(_: LogWriter) -> None:
    """The scheduler's record is all there is."""


SUCCESS = Scenario(write=_write_nothing, cause="none", state="COMPLETED")

EXCEPTION = Scenario(write=_bug, cause="app.exception", names_rank=True)
GPU_OOM = Scenario(write=_gpu_memory_runs_out, cause="app.gpu_oom", names_rank=True)
NAN = Scenario(write=_loss_diverges, cause="app.numerics", names_rank=True)
BAD_POINTER = Scenario(write=_bad_pointer, cause="app.cuda_error", names_rank=True)
HOST_OOM = Scenario(write=_host_memory_runs_out, cause="app.host_oom", state="OUT_OF_MEMORY")
HANG = Scenario(
    write=_one_rank_stalls,
    cause="app.hang",
    names_rank=True,
    seconds_after_fault=AFTER_WATCHDOG,
    min_nodes=4,
    max_nodes=2 * SEGMENT,
)
MISSING_MODULE = Scenario(
    write=partial(_first_ranks_raise, exception="ModuleNotFoundError: No module named 'flash_attn'", where="build"),
    cause="app.environment",
    at_launch=True,
)
WRONG_CHECKPOINT = Scenario(
    write=partial(_first_ranks_raise, exception="RuntimeError: Error(s) in loading state_dict for GPT:", where="load"),
    cause="app.checkpoint",
    at_launch=True,
)

LUSTRE = Scenario(write=_lustre_evicts, cause="storage.unavailable")
DISK_FULL = Scenario(
    write=partial(_rank_raises, exception="OSError: [Errno 28] No space left on device", where="save_checkpoint"),
    cause="storage.full",
)

TIME_LIMIT = _killed_by_slurm("DUE TO TIME LIMIT", "scheduler.time_limit", "TIMEOUT")
PREEMPTED = _killed_by_slurm("DUE TO PREEMPTION", "scheduler.preempted", "PREEMPTED")
CANCELLED = _killed_by_slurm("", "scheduler.cancelled", "CANCELLED")

NO_LOG = Scenario(write=_write_nothing, cause="unknown")
# Ranks time out, and no log that was read says why.
UNEXPLAINED_STALL = Scenario(
    write=cascades.others_time_out, cause="unknown", seconds_after_fault=AFTER_WATCHDOG, min_nodes=4
)

# These give each scenario's relative frequency. Mistakes are the program's own fault, and mishaps are not.
MISTAKES = {
    EXCEPTION: 30,
    GPU_OOM: 22,
    MISSING_MODULE: 10,
    NAN: 9,
    HANG: 12,
    HOST_OOM: 5,
    BAD_POINTER: 5,
    WRONG_CHECKPOINT: 5,
}
MISHAPS = {CANCELLED: 8, TIME_LIMIT: 7, DISK_FULL: 1, NO_LOG: 2, UNEXPLAINED_STALL: 2}
