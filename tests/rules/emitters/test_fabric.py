"""Whole failures as NCCL, the fabrics, CUDA and the driver print them, and the verdict that each deserves."""

import pytest

from helpers.support import (
    DAY,
    OFF_THE_BUS,
    cancelled,
    diagnose,
    drained,
    findings,
    job,
    launcher_summary,
    logged,
    nccl,
    progress,
    raised,
    timeouts,
)

AT = "12:00:00"
BUG = raised(0, "KeyError: 'tokens'")
SYSTEM = "unhandled system error", "ncclSystemError: System call (e.g. socket, malloc) or external library call failed."
INTERNAL = (
    "internal error - please report this issue to the NCCL developers",
    "ncclInternalError: Internal check failed.",
)
USAGE = "invalid usage", "ncclInvalidUsage: This usually reflects invalid usage of NCCL library."
ARGUMENT = (
    "invalid argument (run with NCCL_DEBUG=WARN for details)",
    "ncclInvalidArgument: Invalid value for an argument.",
)
CUDA = "unhandled cuda error", "ncclUnhandledCudaError: Call to CUDA function failed."
REMOTE = (
    "remote process exited or there was a network error",
    "ncclRemoteError: A call failed possibly due to a network error.",
)
NO_ROUTE = "socketPollConnect: connect to 192.0.2.9<4100> returned No route to host"
EFA_ERROR = "NET/OFI Request 0x7f10 completed with error. RC: 103. Error: {}. Completed length: 0"
EFA_NO_QUEUE = EFA_ERROR.format("9 (Bad queue pair (QP) number (QP does not exist or is in error state))")
EFA_UNREACHABLE = EFA_ERROR.format("15 (Unreachable remote - never received a response)")
DEEPEP_TIMEOUT = "DeepEP timeout check failed: rank = 0, thread = 4, value = 1024)"


def through_pytorch(result, message, rank=4):
    """NCCL's last warning, as PyTorch repeats it."""
    first = f"torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, {result[0]}, NCCL version 2.27.3"
    return [*raised(rank, first), *(f"[rank{rank}]: {line}" for line in (result[1], "Last error:", message))]


def cuda_error(message, rank=4):
    return [
        *raised(rank, f"RuntimeError: CUDA error: {message}"),
        f"[rank{rank}]: CUDA kernel errors might be asynchronously reported at some other API call.",
        f"[rank{rank}]: Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
    ]


def info(text):
    return f"gpu-2:500:509 [0] NCCL INFO {text}"


def ucx(level, text):
    return f"[1772625600.000000] [gpu-2:500  :0]       ib_device.c:468  UCX  {level} {text}"


def warned(text, node="gpu-2"):
    return nccl(AT, node, text)


VICTIM = [
    nccl("12:00:03", "gpu-1", "socketProgress: Connection closed by remote peer gpu-2<41872>"),
    *through_pytorch(REMOTE, "socketProgress: Connection closed by remote peer gpu-2<41872>", rank=0),
]
ENDING = launcher_summary("12:00:05", "gpu-2", 4, 1)


# By the start of their lines.
SENDERS = {"A memory": "nv-hostengine[7]", "Detected": "nv-hostengine[7]", "XidCriti": "nvidia-device-plugin[7]"}


def failed(*lines, system=(), state="FAILED"):
    files = {"job.toml": job(state, end="12:00:30"), "slurm-77.out": list(lines)}
    syslog = [logged("11:59:58", "gpu-2", SENDERS.get(line[:8], "kernel"), line) for line in system]
    return diagnose(files | ({"gpu-2/syslog": syslog} if system else {}))


def blamed(diagnosis):
    assert set(drained(diagnosis)) <= set(diagnosis.responsible_nodes)
    return diagnosis.cause, list(diagnosis.responsible_nodes)


@pytest.mark.parametrize("debug", [True, False], ids=["NCCL_DEBUG=WARN", "quiet"])
@pytest.mark.parametrize(
    ("result", "message", "cause"),
    [
        (INTERNAL, "Attribute busid of node nic not found", "network.config"),
        (SYSTEM, "Could not find real path of /sys/class/pci_bus/0000:3b/../../0000:3b:00.0", "network.config"),
        (
            USAGE,
            "Error : no algorithm/protocol available for function AllGather with datatype ncclInt8.",
            "network.config",
        ),
        (
            SYSTEM,
            "Detected mixed local Net device counts across ranks (min 7, max 8). Set NCCL_IGNORE_NET_MISMATCH=1",
            "network.config",
        ),
        (INTERNAL, "socketFinalizeAccept: wrong type 3 != 4", "network.config"),
        (SYSTEM, f"{NO_ROUTE}, exceeded error retry count after 35 attempts", "network.config"),
        (SYSTEM, "Call to ibv_set_ece failed with error Invalid argument", "network.config"),
        (SYSTEM, "ncclSocketInit: Socket creation failed : Address family not supported by protocol", "network.config"),
        (SYSTEM, "ncclSocketInit: Socket creation failed : Too many open files", "network.config"),
        (CUDA, "Cuda failure 217 'peer access is not supported between these two devices'", "network.config"),
        (CUDA, "failed to open CUDA IPC handle : 1 invalid argument", "network.config"),
        (CUDA, "failed to open CUDA IPC handle : 2 out of memory", "app.gpu_oom"),
        (CUDA, "Cuda failure 999 'unknown error'", "unknown"),
        (CUDA, "Cuda failure 'CUDA driver is a stub library'", "app.environment"),
        (CUDA, "P2P is disabled between NVLINK connected GPUs 1 and 0. This should not be the case", "nvlink.link"),
        (SYSTEM, "nvmlInit_v2() failed: Unknown Error", "driver.fault"),
        (SYSTEM, "Failed to open libnvidia-ml.so.1", "app.environment"),
        (SYSTEM, "Failed to malloc 2147483648 bytes", "app.host_oom"),
        (ARGUMENT, "Broadcast : invalid root 8 (root should be in the 0..8 range)", "app.exception"),
        (ARGUMENT, "Invalid config blocking attribute value -2147483648", "app.exception"),
        (USAGE, "Trying to send to self without a matching recv", "app.exception"),
        (INTERNAL, "Message truncated : received 1024 bytes instead of 256", "app.collective_mismatch"),
        (
            SYSTEM,
            "NET/OFI Couldn't register memory region with regattr. RC: -12, ERROR: Cannot allocate memory",
            "network.config",
        ),
        (REMOTE, EFA_UNREACHABLE, "network.config"),
        (
            REMOTE,
            EFA_ERROR.format("4124 (Unresponsive receiver (connection previously established))"),
            "network.transport",
        ),
        (REMOTE, EFA_NO_QUEUE, "unknown"),
        (SYSTEM, "socketProgressOpt: Call to recv from 192.0.2.2<4> failed : Broken pipe", "unknown"),
    ],
)
def test_nccl_failure_blames_no_node(result, message, cause, debug):
    diagnosis = failed([warned(message)] if debug else [], through_pytorch(result, message), VICTIM, ENDING)
    assert blamed(diagnosis) == (cause, [])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("invalid configuration argument", "app.cuda_error"),
        ("too many resources requested for launch", "app.cuda_error"),
        ("operation not permitted when stream is capturing", "app.cuda_error"),
        ("operation not supported on global/shared address space", "app.cuda_error"),
        ("CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx(handle)`", "app.cuda_error"),
        ("CUBLAS_STATUS_ARCH_MISMATCH when calling `cublasGemmEx(handle)`", "app.environment"),
        ("a PTX JIT compilation failed", "app.environment"),
        ("device kernel image is invalid", "app.environment"),
        ("API call is not supported in the installed CUDA driver", "driver.mismatch"),
        ("MPS client failed to connect to the MPS control daemon or the MPS server", "driver.fault"),
        ("peer mapping resources exhausted", "network.config"),
        ("unknown error", "unknown"),
        ("driver shutting down", "unknown"),
    ],
)
def test_cuda_error_alone_blames_no_node(message, cause):
    assert blamed(failed(cuda_error(message), VICTIM, ENDING)) == (cause, [])


@pytest.mark.parametrize(
    "lines",
    [
        cuda_error("unknown error"),
        cuda_error("device not ready"),
        cuda_error("driver shutting down"),
        [DEEPEP_TIMEOUT, *cuda_error("unspecified launch failure")],
        through_pytorch(CUDA, "P2P is disabled between NVLINK connected GPUs 1 and 0."),
        through_pytorch(CUDA, "failed to open CUDA IPC handle : 999 unknown error"),
        through_pytorch(SYSTEM, "nvmlInit_v2() failed: Unknown Error"),
    ],
    ids=lambda lines: lines[2][-40:] + lines[-1][-30:],
)
def test_a_lost_gpu_explains_the_programs_errors(lines):
    assert blamed(failed(lines, VICTIM, ENDING, system=[OFF_THE_BUS])) == ("gpu.off_bus", ["gpu-2"])


OTHER_LIBRARIES = {
    "nvshmem cannot connect, in torn lines": (
        [
            "/src/ibgda.cpp:1345: non-zero status: 121 /src/ibgda.cpp:3005: non-zero status: 7",
            "ibgda_rc_init2rtr failed on RC #0.Error in mlx5dv_devx_obj_modify for INIT2RTR_QP with syndrome 29e0df",
            "/src/init.cu:nvshmemi_check_state_and_init:1080: nvshmem initialization failed, exiting",
        ],
        "network.config",
    ),
    "nvshmem heap": (["/src/mem_heap.cpp:1361: non-zero status: 2 cuMemCreate failed"], "app.gpu_oom"),
    "deepep traps after a timeout": ([DEEPEP_TIMEOUT, *cuda_error("unspecified launch failure")], "unknown"),
    "deepep traps, and its output is flushed last": (
        [*cuda_error("unspecified launch failure"), DEEPEP_TIMEOUT],
        "unknown",
    ),
    "deepep waits for a rank out of memory": (
        [
            *raised(9, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 8.00 GiB."),
            *raised(4, "RuntimeError: DeepEP error: timeout (dispatch CPU)"),
        ],
        "app.gpu_oom",
    ),
    "efa refuses a fork": (
        [
            "A process has executed an operation involving a call",
            "to the fork() system call to create a child process.",
            "As a result, the Libfabric EFA provider is operating in",
            "a condition that could result in memory corruption or",
            "Fatal Python error: Aborted",
        ],
        "network.config",
    ),
    "efa victims of an exception": ([warned(EFA_NO_QUEUE, "gpu-3"), *BUG], "app.exception"),
    "ucx retries, then its abort": (
        [
            "[gpu-2:500  :0:500] ib_mlx5_log.c:171  Transport retry count exceeded on mlx5_0:1/IB (synd 0x15 vend 0x81)",
            "[gpu-2:500] *** Process received signal ***",
            "[gpu-2:500] Signal: Aborted (6)",
        ],
        "network.transport",
    ),
    "ucx victim, then its abort": (
        [
            "[gpu-2:500  :0:500] cma_ep.c:88  process_vm_readv(pid=812 {0x7f00,64}-->{0x7f10,64}) returned -1: No such process",
            "[gpu-2:500] Signal: Aborted (6)",
        ],
        "unknown",
    ),
    "ucx without shared memory": (
        [
            ucx(
                "ERROR",
                "Not enough memory to write total of 4292720 bytes. Please check that /dev/shm or the directory",
            )
        ],
        "container.shm",
    ),
    "gloo reaches for loopback": (
        raised(4, "RuntimeError: [gloo/transport/tcp/pair.cc:799] connect [127.0.1.1]:12459: Connection refused"),
        "network.config",
    ),
    "gloo loses a peer while connecting": (
        raised(
            4, "RuntimeError: Gloo connectFullMesh failed with [pair.cc:534] Connection closed by peer [192.0.2.2]:1"
        ),
        "unknown",
    ),
    "cudnn lacks a part": (
        ["Invalid handle. Cannot load symbol cudnnCreateTensorDescriptor", "Fatal Python error: Aborted"],
        "app.environment",
    ),
    "cudnn out of memory": (
        raised(4, "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        "app.gpu_oom",
    ),
    "a retry that worked, then an exception": (
        [info(f"{NO_ROUTE}, retrying (1/34) after sleep for 100 msec"), *BUG],
        "app.exception",
    ),
    "a launch failure long before deepep times out": (
        [
            f"[{DAY} 11:58:00] stepping",
            *cuda_error("unspecified launch failure"),
            f"[{DAY} 11:58:01] waiting",
            f"[{DAY} 11:59:40] {DEEPEP_TIMEOUT}",
        ],
        "app.cuda_error",
    ),
    "nccl chose a container bridge": (
        through_pytorch(SYSTEM, "socketStartConnect: Connect to 172.18.0.1<49273> failed : Connection refused"),
        "network.config",
    ),
    "a victim on a container bridge": (
        [warned("Net : Connect to 172.18.0.1<49273> failed : Connection refused"), *raised(0, "ValueError: bad batch")],
        "app.exception",
    ),
    "a hang behind endless retries": (
        [info(f"{NO_ROUTE}, retrying (1/34) after sleep for 100 msec"), *timeouts(range(16), AT)],
        "network.config",
    ),
    "a peer that answered before is unreachable": (
        [*progress(), *through_pytorch(SYSTEM, f"{NO_ROUTE}, exceeded error retry count after 35 attempts")],
        "unknown",
    ),
    "an efa peer that answered before is unreachable": (
        [*progress(), warned(EFA_UNREACHABLE), *through_pytorch(REMOTE, EFA_UNREACHABLE)],
        "unknown",
    ),
    "nccl-tests gets wrong sums": (
        ["# Out of bounds values : 16 FAILED", " .. gpu-2 pid 7: Test failure common.cu:8"],
        "unknown",
    ),
}


@pytest.mark.parametrize("name", OTHER_LIBRARIES)
def test_other_libraries_blame_no_node(name):
    lines, cause = OTHER_LIBRARIES[name]
    assert blamed(failed(lines, ENDING)) == (cause, [])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("NVRM: knvlinkSetDegradedMode_IMPL: GPU3 marked Degraded. Error originated on linkId 7!", "nvlink.link"),
        ("nvidia-nvswitch: unrecoverable error in ISR", "nvlink.switch"),
        ("mlx5_core 0000:03:00.0: print_health_info:506:(pid 0): synd 0x7: irisc not responding", "network.nic"),
        (
            "infiniband rdmap16s27: The device didn't send any completion for admin cmd REG_MR(7) status 0",
            "network.nic",
        ),
        ("A memory mismatch was detected on GPU 3, but no error was reported by CUDA or NVML.", "gpu.memory"),
        ("Detected XID 79 for GPU 3", "gpu.off_bus"),
        ("XidCriticalError: Xid=48 on Device=GPU-0a0b0c0d-1111; marking device as unhealthy.", "gpu.memory"),
    ],
)
def test_a_nodes_own_fault_is_blamed_and_its_victims_are_not(line, cause):
    diagnosis = failed(progress(), VICTIM, ENDING, system=[line])
    assert (diagnosis.cause, list(diagnosis.responsible_nodes), drained(diagnosis)) == (cause, ["gpu-2"], ["gpu-2"])


def test_a_monitor_repeats_the_kernels_xid():
    diagnosis = failed(progress(), VICTIM, ENDING, system=[OFF_THE_BUS, "Detected XID 79 for GPU 3"])
    assert blamed(diagnosis) == ("gpu.off_bus", ["gpu-2"])
    assert "0000:3b:00" in repr(diagnosis.origin.gpu)


def test_a_port_that_ucx_saw_return_is_not_blamed_for_a_bug():
    flap = [ucx("WARN ", f"IB Async event on mlx5_1: port {state} on port 1") for state in ("error", "active")]
    assert blamed(failed(flap, BUG, ENDING)) == ("app.exception", [])


HARMLESS_IN_JOB_LOG = [
    info(
        "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error 1 'invalid argument'. Proceeding without NVLS support."
    ),
    info(
        "Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_0:1, retrying 1/34 after 100 msec of sleep"
    ),
    info("Failed to multicast-bind user buffer: CUDA error 1 'invalid argument'"),
    warned("NET/OFI aws-ofi-nccl initialization failed"),
    warned("NET/IB : SHARP coll init error: Cannot create SHARP job(-11)"),
    warned("NET/IB : mlx5_2:1 Got async error event: client reregistration"),
    warned("socketFinalizeAccept: wrong magic 5a10 != 7b20"),
    warned("NET/IB: Device 1 marked as failed. Initiating recovery? Yes (send comm=0x7f00, outstandingRecovery=0)"),
    ucx("WARN ", "object 0x7f00 was not returned to mpool ucp_requests"),
    "libibverbs: Warning: couldn't load driver 'libx-rdmav34.so': libx-rdmav34.so: cannot open shared object file",
    "E cuda_dnn.cc:9261] Unable to register cuDNN factory: Attempting to register factory for plugin cuDNN",
    "E cuda_driver.cc:282] failed call to cuInit: CUDA_ERROR_NO_DEVICE: no CUDA-capable device is detected",
    "conv.py:456: UserWarning: Plan failed with a cudnnException: Descriptor Failed cudnn_status: CUDNN_STATUS_NOT_SUPPORTED",
    "/src/transport.cpp:nvshmemi_transport_init:275: init failed for transport: IBGDA",
]
HARMLESS_IN_SYSTEM_LOG = [
    "NVRM: nvCheckOkFailedNoLog: Check failed: Out of memory [NV_ERR_NO_MEMORY] (0x00000051) returned from status",
    "nvidia-peermem nv_get_p2p_free_callback:127 ERROR detected invalid context, skipping further processing",
    "mlx5_core 0000:03:00.0: mlx5_pcie_event:301:(pid 9): Detected insufficient power on the PCIe slot (27W).",
    "mlx5_core 0000:03:00.0: cq_err_event_notifier:538:(pid 0): CQ error on CQN 0x4a1, syndrome 0x1",
    "Detected nonfatal errors on NvSwitch 2 link 30",
    "Detected more than 8 PCIe replays per minute for GPU 3 : 40",
    "infiniband rdmap16s27: Failed to process command DEREG_MR (opcode 8) err -22",
    "Detected XID 63 for GPU 3",
]
ENDINGS = {
    "a bug": ([*BUG, *ENDING], "FAILED", "app.exception"),
    "a vague exception": ([*raised(0, "ValueError: bad batch"), *ENDING], "FAILED", "app.exception"),
    "no visible cause": (ENDING, "FAILED", "unknown"),
    "the time limit": ([cancelled("12:00:20", "TIME LIMIT")], "TIMEOUT", "scheduler.time_limit"),
    "success": ([f"[{DAY} 12:00:20] done"], "COMPLETED", "none"),
}


@pytest.mark.parametrize("line", HARMLESS_IN_JOB_LOG + HARMLESS_IN_SYSTEM_LOG)
def test_an_alarming_line_changes_no_verdict(line):
    own, system = ([line], []) if line in HARMLESS_IN_JOB_LOG else ([], [line])
    verdicts = {name: blamed(failed(own, end, system=system, state=state)) for name, (end, state, _) in ENDINGS.items()}
    assert verdicts == {name: (cause, []) for name, (_, _, cause) in ENDINGS.items()}


def test_what_nccl_went_on_without_is_a_finding():
    diagnosis = failed(HARMLESS_IN_JOB_LOG, state="COMPLETED")
    assert {"nvlink.multicast_unused", "network.sharp_unused", "network.failed_over"} <= set(findings(diagnosis))
