"""Whole failures, as training and serving frameworks print them."""

import pytest

from helpers.builders.framework_logs import (
    ALARMING,
    CAUSED,
    HANDLING,
    OOM,
    flat,
    frames,
    rank,
    said,
    torchrun_ends,
    traceback,
    vllm,
)
from helpers.support import (
    BAD_ADDRESS,
    DAY,
    OFF_THE_BUS,
    cancelled,
    diagnose,
    drained,
    job,
    kernel,
    progress,
    timeouts,
    verdict,
    xid,
)

WORKER, ENGINE = "Worker_TP1 pid=813", "EngineCore_DP0 pid=812"
BROADCAST = "vllm/distributed/device_communicators/shm_broadcast.py:acquire_read"
ENGINE_DEAD = vllm("APIServer pid=1", traceback("vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered"))
ENGINE_FAILED = said("(APIServer pid=1) ", traceback("RuntimeError: Engine core initialization failed. See root cause"))
ACTOR_DIED = traceback("ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.")
NODE_DIED = [ACTOR_DIED, "\tclass_name: Worker", "The actor died because its node has died. Node Id: 0a"]
NO_DEVICE = (
    f"{DAY} 10:00:00.120000: E external/local_xla/xla/stream_executor/cuda/cuda_driver.cc:282] failed call to cuInit: "
    "CUDA_ERROR_NO_DEVICE: no CUDA-capable device is detected"
)
RETRIED = (
    f"{DAY} 10:00:00.120000: E external/xla/xla/stream_executor/cuda/cuda_driver.cc:1193] failed to allocate 59.36GiB "
    "(63737757696 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY: out of memory"
)
JAX_ENDS = [
    "F0304 12:00:09.120000 812 client.h:80] Terminating process because the JAX distributed service detected fatal "
    "errors. absl::Status: UNAVAILABLE: The following tasks are unhealthy (stopped sending heartbeats):",
    "Fatal Python error: Aborted",
]
NAN_CHECK = (
    "/pytorch/torch/csrc/distributed/c10d/NanCheck.cu:30: checkForNaN: block: [0,0,0], thread: [3,0,0] "
    "Assertion `!isnan(data[tid])` failed."
)
GEMM_FAILED = (
    "RuntimeError: /src/common/gemm/cublaslt_gemm.cu:412 in function cublas_gemm: cuBLAS Error: an internal operation "
    "failed"
)


def in_loader(exception):
    caught = traceback("RuntimeError: Caught RuntimeError in DataLoader worker process 0.", "torch/_utils.py:reraise")
    return [caught, "Original Traceback (most recent call last):", frames("data.py:__getitem__"), exception]


def relayed(exception, step):
    """Rank 1 failed, and each of three ranks says so."""
    place = f"torch/distributed/checkpoint/{step}"
    head = "torch.distributed.checkpoint.api.CheckpointException: CheckpointException ranks:dict_keys([1])"
    lines = [traceback(head, place), "Traceback (most recent call last): (RANK 1)", frames(place), exception]
    return [[rank(number, lines) for number in range(3)], torchrun_ends(0)]


def ray_task(kind, exception):
    head = f"ray.exceptions.RayTaskError({kind}): \x1b[36mray::Worker.step()\x1b[39m (pid=812, ip=192.0.2.7)"
    return [traceback(head, "ray/_private/worker.py:get_objects"), frames("worker.py:step"), exception]


def boxed(exception):
    return [
        "╭───────────── Traceback (most recent call last) ─────────────╮",
        "│ /app/train.py:9 in main                                     │",
        "│    8 │   try:                                               │",
        "│ ❱  9 │   │   step(batch['tokens'])                          │",
        "│   10 │   except torch.cuda.OutOfMemoryError: retry()        │",
        "╰─────────────────────────────────────────────────────────────╯",
        exception,
    ]


# name: cause, responsible ranks, a part of the summary, the log
FAILURES = {
    "loader": ("app.exception", [1], "bad row", [rank(1, in_loader("RuntimeError: bad row")), torchrun_ends(1)]),
    "loader, cut off": ("app.exception", [1], "DataLoader worker", rank(1, in_loader([])[0])),
    "loader, storage": (
        "storage.unavailable",
        [1],
        "Input/output",
        [rank(1, in_loader("OSError: [Errno 5] Input/output error")), torchrun_ends(1)],
    ),
    "sharded save": (
        "storage.full",
        [1],
        "No space",
        relayed("OSError: [Errno 28] No space left on device", "state_dict_saver.py:save"),
    ),
    "sharded load": (
        "app.checkpoint",
        [1],
        "Ran out",
        relayed("EOFError: Ran out of input", "state_dict_loader.py:load"),
    ),
    "compiler": (
        "app.environment",
        [2],
        "C++ compiler",
        rank(
            2,
            traceback("torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:"),
            "InvalidCxxCompiler: No working C++ compiler found in torch._inductor.config.cpp.cxx: (None, 'g++')",
        ),
    ),
    "NaN check": (
        "app.numerics",
        [],
        "NaN",
        [NAN_CHECK, rank(2, traceback("RuntimeError: CUDA error: device-side assert triggered"))],
    ),
    "loading without a GPU": (
        "app.launch",
        [],
        "no GPU",
        traceback("RuntimeError: Attempting to deserialize object on a CUDA device but", "torch/serialization.py:load"),
    ),
    "empty variable": (
        "app.launch",
        [],
        "number of nodes",
        traceback("ValueError: invalid literal for int() with base 10: ''", "torch/run.py:parse_min_max_nnodes"),
    ),
    "rich traceback": ("app.exception", [], "tokens", boxed("KeyError: 'tokens'")),
    "Megatron, no optimizer": (
        "app.checkpoint",
        [],
        "optimizer",
        "Unable to load optimizer from checkpoint /c/iter_0000050. Specify --no-load-optim or --finetune, exiting ...",
    ),
    "Megatron, no helpers": (
        "app.environment",
        [],
        "helpers",
        ["make: *** [Makefile:13: helpers.so] Error 1", "Failed to compile the C++ dataset helper functions"],
    ),
    "Transformer Engine": ("app.cuda_error", [3], "internal", [rank(3, traceback(GEMM_FAILED)), torchrun_ends(3)]),
    "DeepSpeed operator": (
        "app.environment",
        [0],
        "async_io",
        [
            rank(0, traceback("RuntimeError: Unable to JIT load the async_io op due to it not being compatible")),
            "Exception ignored in: <function DeepSpeedCPUAdam.__del__ at 0x7f00>",
            traceback("AttributeError: 'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'"),
            f"[{DAY} 12:00:05,120] [ERROR] [launch.py:325:sigkill_handler] ['python'] exits with return code = 1",
        ],
    ),
    "Transformers too old": (
        "app.environment",
        [],
        "architecture",
        [
            traceback("KeyError: 'qwen3'", "transformers/models/auto/configuration_auto.py:__getitem__"),
            HANDLING,
            traceback("ValueError: It has model type `qwen3` but Transformers does not recognize this architecture."),
        ],
    ),
    "Lightning requeues": (
        "scheduler.time_limit",
        [],
        "time limit",
        [
            progress(),
            "Handling auto-requeue signal: 10",
            "Requeued SLURM job: 77",
            cancelled("11:56:00", "JOB REQUEUE"),
        ],
    ),
    "Lightning is stopped": (
        "scheduler.preempted",
        [],
        "preempt",
        [progress(), cancelled("11:56:00", "PREEMPTION"), "[rank: 3] Received SIGTERM: 15"],
    ),
    "Ray task": ("app.exception", [], "tokens", ray_task("KeyError", "KeyError: 'tokens'")),
    "Ray task, memory": ("app.gpu_oom", [], "2.00 GiB", ray_task("OutOfMemoryError", OOM)),
    "Ray spot node": ("scheduler.preempted", [], "preempted", [NODE_DIED, "\tthe actor's node was preempted: notice"]),
    "Ray node": (
        "host.down",
        [],
        "lost a node",
        [NODE_DIED, "\tthe actor's node was terminated: health check failed due to missing too many heartbeats"],
    ),
    "Ray disk": ("storage.full", [], "spill", traceback("ray.exceptions.OutOfDiskError: Local disk is full")),
    "Ray Train waits": (
        "app.hang",
        [1, 3],
        "rank 1, 3",
        [
            traceback("ray.train.BroadcastCollectiveTimeoutError: The collective operation timed out after 1800.00 s"),
            "The following ranks have not joined the collective operation: [1, 3]",
        ],
    ),
    "TensorFlow loads the data": ("app.exception", [], "shapes", [NO_DEVICE, traceback("ValueError: shapes differ")]),
    "XLA took less memory": ("app.exception", [], "shapes", [RETRIED, traceback("ValueError: shapes differ")]),
    "XLA, not all start": (
        "app.launch",
        [],
        "start-up",
        [
            traceback("jaxlib._jax.XlaRuntimeError: INTERNAL: Getting local topologies failed: Error 1: timed out"),
            HANDLING,
            traceback("RuntimeError: Unable to initialize backend 'cuda': INTERNAL: Getting local topologies failed: "),
        ],
    ),
    "JAX, one task raises": (
        "app.checkpoint",
        [],
        "incomplete",
        [said("2: ", traceback("ValueError: Found incomplete checkpoint at /results/2000.")), said("0: ", JAX_ENDS)],
    ),
    "vLLM worker": (
        "app.cuda_error",
        [1],
        "illegal memory",
        [
            vllm(WORKER, traceback(BAD_ADDRESS)),
            vllm(ENGINE, traceback("RuntimeError: cancelled", BROADCAST)),
            ENGINE_DEAD,
        ],
    ),
    "vLLM worker crashes": (
        "app.crash",
        [],
        "SIGSEGV",
        [
            vllm(ENGINE, "Worker proc VllmWorker-1 died unexpectedly (exit code: -11), shutting down executor."),
            vllm(ENGINE, traceback("RuntimeError: cancelled", BROADCAST)),
            ENGINE_DEAD,
        ],
    ),
    "vLLM warm-up": (
        "app.gpu_oom",
        [],
        "warming up",
        [vllm(ENGINE, traceback("RuntimeError: CUDA out of memory occurred when warming up sampler")), ENGINE_FAILED],
    ),
    "vLLM outlives a bad request": (
        "app.gpu_oom",
        [],
        "2.00 GiB",
        [
            vllm("APIServer pid=1", "Error in preprocessing prompt inputs", traceback("ValueError: prompt too long")),
            vllm(ENGINE, "EngineCore encountered a fatal error.", traceback(OOM)),
            ENGINE_DEAD,
        ],
    ),
    "vLLM, too few GPUs": (
        "app.launch",
        [],
        "more GPUs",
        [
            traceback("pydantic_core._pydantic_core.ValidationError: 1 validation error for ParallelConfig"),
            "  Value error, World size (8) is larger than the number of available GPUs (4) in this node.",
        ],
    ),
    "never joined": (
        "app.hang",
        [3],
        "never joined",
        [timeouts([0, 1]), " - To our best knowledge, ranks [3] are the lagging ranks that caused this timeout."],
    ),
    "Megatron, unreadable": ("app.checkpoint", [], "could not load", ["could not load the checkpoint", "Ran out"]),
    "Megatron, unreachable": (
        "storage.unavailable",
        [],
        "Stale",
        ["could not load the checkpoint", "[Errno 116] Stale file handle"],
    ),
    "NeMo": (
        "app.checkpoint",
        [],
        "unfinished",
        traceback("ValueError: Last checkpoint is unfinished and cannot be used to resume the training."),
    ),
    "a straggler": ("unknown", [], "slow", [progress(), "Detected stragglers. Terminating training..."]),
    "Accelerate": (
        "app.launch",
        [],
        "2 processes",
        traceback("ValueError: You need to use at least 2 processes to use `--multi_gpu`."),
    ),
    "Lightning, too few GPUs": (
        "app.launch",
        [],
        "does not have",
        [traceback("MisconfigurationException: You requested gpu: [0, 1]"), " But your machine only has: [0]"],
    ),
    "Lightning 1 calls it a deadlock": (
        "app.exception",
        [],
        "tokens",
        [traceback("DeadlockDetectedException: DeadLock detected from rank: 2 "), traceback("KeyError: 'tokens'")],
    ),
    "DeepSpeed, no pdsh": ("app.environment", [], "pdsh", traceback("RuntimeError: launcher 'pdsh' not installed.")),
    "JAX, no library": (
        "app.environment",
        [],
        "cuSPARSE",
        traceback("RuntimeError: Unable to load cuSPARSE. Is it installed?"),
    ),
    "XLA graph": (
        "app.gpu_oom",
        [],
        "CUDA graph",
        traceback("JaxRuntimeError: Underlying backend ran out of memory trying to instantiate command buffer with 4"),
    ),
    "vLLM shares a GPU": (
        "app.launch",
        [],
        "another process",
        [vllm(ENGINE, traceback("AssertionError: Error in memory profiling. Initial free memory 7")), ENGINE_FAILED],
    ),
    "Ray, small /dev/shm": (
        "container.shm",
        [],
        "object store",
        traceback("ValueError: The configured object store size (100.0 GB) exceeds /dev/shm size (0.06 GB)."),
    ),
    "Ray job": (
        "app.exception",
        [],
        "tokens",
        ["Status message: Job entrypoint command failed with exit code 1, last", traceback("KeyError: 'tokens'")],
    ),
    "Ray job is stopped": ("scheduler.cancelled", [], "stopped", [progress(), "Job 'raysubmit_a1B2' was stopped"]),
    "SGLang": (
        "app.gpu_oom",
        [],
        "Prefill",
        [
            f"[{DAY} 12:00:00 TP0] Scheduler hit an exception: Traceback (most recent call last):",
            frames("sglang/srt/managers/scheduler.py:run_scheduler_process"),
            "RuntimeError: Prefill out of memory. Try to lower your batch size.",
            f"[{DAY} 12:00:00] Received sigquit from a child process. It usually means the child failed.",
            "Killed",
        ],
    ),
}

VICTIMS = {
    "blocking wait": rank(2, traceback("RuntimeError: [Rank 2] Caught collective operation timeout: WorkNCCL()")),
    "userbuffers": ["[userbuffers.cu:kuserbuffers_pushrecv:1570] pushrecv [grank dst:1]: expecting 9, observed 8"],
    "rank monitor": ["[WARNING] Did not get subsequent heartbeat. Waited 600.00 seconds.", torchrun_ends(2, -6)],
    "Ray": [ACTOR_DIED, "The actor is dead because its worker process has died. Worker exit type: SYSTEM_ERROR"],
    "section": [
        "[Cycle 2] Section 'step' has been open for 601.20 seconds. Timeout is 600.00 seconds.",
        "EARLY TERMINATION: 3 consecutive training cycles without progress (threshold: 3).",
    ],
    "non-blocking call": traceback(
        "RuntimeError: NCCL timeout when waiting for nonblocking call to become successful."
    ),
    "vLLM experts": [vllm(WORKER, traceback("RuntimeError: Fault detected in EP all2all communication")), ENGINE_DEAD],
    "DeepSpeed's writer": traceback("RuntimeError: [x] Checkpoint process died unexpectedly. Check logs for OOM"),
    "vLLM probe": vllm(ENGINE, traceback("EngineUnhealthyError: Health check failed (engine ranks: [1])")),
    "JAX": JAX_ENDS,
    "JAX barrier": traceback("jax.errors.JaxRuntimeError: DEADLINE_EXCEEDED: Barrier timed out. Id: save_500::0."),
    "vLLM": [
        vllm(ENGINE, traceback("TimeoutError", BROADCAST), CAUSED, traceback("TimeoutError: RPC call to x timed out.")),
        ENGINE_DEAD,
    ],
    "vLLM executor": [vllm(ENGINE, traceback("RuntimeError: Executor failed.")), ENGINE_DEAD],
    "SGLang": [f"[{DAY} 12:00:00 TP4] Scheduler watchdog timeout (self.watchdog_timeout=300, self.soft=False)"],
}


@pytest.mark.parametrize("before", [[], ALARMING], ids=["alone", "after warnings"])
@pytest.mark.parametrize("name", FAILURES)
def test_failure(name, before):
    cause, ranks, words, log = FAILURES[name]
    diagnosis = diagnose({"out": flat(before, log)})
    assert verdict(diagnosis) == (cause, [], ranks, [])
    assert words in diagnosis.summary


@pytest.mark.parametrize("name", VICTIMS)
def test_a_victim_shows_no_cause(name):
    assert verdict(diagnose({"out": flat(ALARMING, VICTIMS[name])})) == ("unknown", [], [], [])


@pytest.mark.parametrize(
    "log",
    [
        *VICTIMS.values(),
        traceback("RuntimeError: Failed to infer device type"),
        traceback(GEMM_FAILED),
        "[default] Worker pid=812 stuck in uninterruptible sleep (D-state) for 301.0s (>= 300.0s)",
    ],
)
def test_a_fault_beneath_is_the_cause(log):
    syslog = [kernel("12:00:00", "gpu-2", OFF_THE_BUS)]
    diagnosis = diagnose({"job.toml": job(), "out": flat(progress(), log), "gpu-2/syslog": syslog})
    assert (diagnosis.cause, diagnosis.responsible_nodes) == ("gpu.off_bus", ("gpu-2",))


def test_alarming_lines_do_not_explain_a_stall():
    assert verdict(diagnose({"out": flat(ALARMING, timeouts([0, 1]))})) == ("unknown", [], [], [])


@pytest.mark.parametrize(
    "last_line",
    [
        f"[exiting program after 115.2 minutes] datetime: {DAY} 11:55:12",
        "Time limit reached. Elapsed time is 1:55:00. Signaling Trainer to stop.",
    ],
)
def test_a_planned_exit_is_a_success(last_line):
    log = flat(ALARMING, progress(), last_line)
    diagnosis = diagnose({"out": log})
    assert (diagnosis.cause, diagnosis.terminal_state) == ("none", "pass")


def unhealthy(host, what="has an unhealthy GPU", time="12:00:40"):
    message = f"Node {host}_41_0 {what}."
    return [
        f"{DAY} {time},120 [ERROR] GPU health check failed for node {host}_41_0: {message}",
        f"{DAY} {time},130 [ERROR] Agent .run() raised UnhealthyNodeException: {message}",
        traceback(f"nvidia_resiliency_ext.fault_tolerance.launcher.UnhealthyNodeException: {message}"),
    ]


@pytest.mark.parametrize(
    ("log", "cause", "nodes"),
    [
        (unhealthy("gpu-2"), "gpu.fault", ["gpu-2"]),
        (unhealthy("gpu-2.example.org", "has unhealthy NIC link(s)"), "network.link", ["gpu-2"]),
        (unhealthy("gpu-2", "is unhealthy"), "scheduler.health_check", ["gpu-2"]),
        (unhealthy("gpu-2", "has unhealthy storage state"), "storage.unavailable", []),
        ([timeouts([0, 1], "12:00:00"), torchrun_ends(0, -6), unhealthy("gpu-2")], "gpu.fault", ["gpu-2"]),
        ([rank(5, traceback(BAD_ADDRESS)), torchrun_ends(5, 1, "gpu-2"), unhealthy("gpu-2")], "gpu.fault", ["gpu-2"]),
        ([rank(1, traceback("KeyError: 'tokens'")), torchrun_ends(1), unhealthy("gpu-2")], "app.exception", []),
        (unhealthy("192.0.2.7"), "gpu.fault", []),
        ([unhealthy(f"gpu-{node}") for node in (1, 2, 3)], "gpu.fault", []),
    ],
    ids=["GPU", "port", "node", "storage", "stall", "CUDA error", "bug elsewhere", "an address", "many at once"],
)
def test_the_launchers_health_check(log, cause, nodes):
    diagnosis = diagnose({"job.toml": job(), "out": flat(progress(), log)})
    assert (diagnosis.cause, list(diagnosis.responsible_nodes)) == (cause, nodes)
    assert [node for node in drained(diagnosis) if node] == nodes


def test_a_node_that_a_spare_replaced_did_not_end_the_job():
    log = flat(unhealthy("gpu-2", time="10:01:00"), progress(), rank(1, traceback("KeyError: 'tokens'")))
    assert verdict(diagnose({"job.toml": job(), "out": log})) == ("app.exception", [], [1], [])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(OFF_THE_BUS, "gpu.off_bus"), (xid(48, "An uncorrectable double bit error (DBE)"), "gpu.memory")],
)
def test_the_kernel_says_why_the_launchers_check_failed(fault, cause):
    syslog = [kernel("12:00:00", "gpu-2", fault)]
    diagnosis = diagnose({"job.toml": job(), "out": flat(progress(), unhealthy("gpu-2")), "gpu-2/syslog": syslog})
    assert (diagnosis.cause, drained(diagnosis)) == (cause, ["gpu-2"])
