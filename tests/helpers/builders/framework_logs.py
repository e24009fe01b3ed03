"""Pieces of what training and serving frameworks print."""

from helpers.support import DAY

SITE = "/env/lib/python3.11/site-packages"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.19 GiB"
HANDLING = ["", "During handling of the above exception, another exception occurred:", ""]
CAUSED = ["", "The above exception was the direct cause of the following exception:", ""]


def flat(*parts):
    return [line for part in parts for line in ([part] if isinstance(part, str) else flat(*part))]


def said(prefix, *parts):
    return [prefix + line for line in flat(*parts)]


def rank(number, *parts):
    return said(f"[rank{number}]: ", *parts)


def frames(*places):
    """Each place is `file:function`, under site-packages."""
    calls = [place.split(":") for place in places]
    return [line for file, name in calls for line in (f'  File "{SITE}/{file}", line 41, in {name}', "    return f(x)")]


def traceback(exception, *places):
    head = ["Traceback (most recent call last):", '  File "/app/train.py", line 9, in <module>', "    main()"]
    return flat(head, frames(*places), exception)


def torchrun_ends(number, code=1, node="gpu-1"):
    api = "41 torch/distributed/elastic/multiprocessing/api.py"
    return flat(
        f"W0304 12:00:05.100000 {api}:897] Sending process 901 closing signal SIGTERM",
        f"E0304 12:00:06.100000 {api}:869] failed (exitcode: {code}) local_rank: {number % 4} (pid: 900) of binary: py",
        traceback(
            "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ", "torch/distributed/run.py:run"
        ),
        "Root Cause (first observed failure):",
        "[0]:",
        f"  time      : {DAY}_12:00:05",
        f"  host      : {node}",
        f"  rank      : {number} (local_rank: {number % 4})",
        f"  exitcode  : {code} (pid: 900)",
    )


def vllm(process, *parts):
    return said(f"({process}) ERROR 03-04 12:00:00 [core.py:710] ", *parts)


def rerun(number, node, message, level="ERROR"):
    where = f"Rank {number}, node {node}, device {number % 4}, iteration #90"
    return f"{level}:megatron.core.rerun_state_machine:{where}: {message}!"


def rejected(number, value, check="found NaN in local forward loss calculation"):
    what = f"Unexpected result {value} on rank {number} at iteration #90 invocation #1 (message='{check}')"
    return f"ERROR:megatron.core.rerun_state_machine:{what}"


def differs(number, node, second, first, level="ERROR"):
    comparison = f"First rerun: unexpected result is not reproducible within the tolerance ({second} != {first})"
    return [rerun(number, node, comparison, level), rerun(number, node, "Possible transient error!", level)]


# What healthy jobs print as they start.
ALARMING = flat(
    "E0000 00:00:1772618400.120000 812 cuda_dnn.cc:8310] Unable to register cuDNN factory: Attempting to register "
    "factory for plugin cuDNN when one has already been registered",
    "[W304 10:00:01.120000000 socket.cpp:697] [c10d] The client socket cannot be initialized to connect to "
    "[gpu-1]:29500 (errno: 97 - Address family not supported by protocol).",
    "[W304 10:00:01.120000000 socket.cpp:200] [c10d] The hostname of the client socket cannot be retrieved. err=-3",
    "INFO:jax._src.xla_bridge:Unable to initialize backend 'tpu': INTERNAL: Failed to open libtpu.so: libtpu.so: "
    "cannot open shared object file: No such file or directory",
    "/env/jax/_src/compiler.py:700: UserWarning: Error writing persistent compilation cache entry for 'jit_step': "
    "OSError: [Errno 28] No space left on device",
    "W0304 10:00:01.100000 41 dynamic_rendezvous.py:1341] The node 'gpu-1_41_0' has failed to send a keep-alive "
    "heartbeat to the rendezvous '7' due to an error of type RendezvousTimeoutError.",
    "df: /root/.triton/autotune: No such file or directory",
    "/env/compiler_compat/ld: cannot find -laio: No such file or directory",
    "collect2: error: ld returned 1 exit status",
    "/env/compiler_compat/ld: /usr/local/cuda/lib64/libcufile.so: undefined reference to `dlopen'",
    "WARNING 03-04 10:00:02 [cuda.py:30] Failed to import from vllm._C with ModuleNotFoundError(\"No module named 'x'\")",
    f"[NeMo W {DAY} 10:00:03 exp_manager:757] There were no checkpoints found in checkpoint_dir or no checkpoint folder "
    "at checkpoint_dir :/results. Training from scratch.",
    said(
        "E0304 10:00:04.120000 41 torch/_inductor/select_algorithm.py:2100] [0/0] ",
        "Runtime error during autotuning: ",
        "No valid triton configs. OutOfMemoryError: out of resource: triton_mm Required: 131072 Hardware limit:101376",
        "Ignoring this choice.",
    ),
    f"[{DAY} 10:00:05,120] [INFO] [loss_scaler.py:190:update_scale] [deepspeed] OVERFLOW! Rank 0 Skipping step.",
    "[W304 10:00:06.563426913 CUDACachingAllocator.cpp:623] expandable_segments: memory mapping failed with OOM on "
    "device 0 while trying to map 20971520 bytes (free: 88014848, total: 12470255616).",
)
