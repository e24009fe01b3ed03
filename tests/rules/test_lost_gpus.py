"""A GPU that was lost before the job is the cause only while it is still lost, and only of a lack of GPUs there."""

import pytest

from helpers.builders.clock_jobs import BOOT, DAY, ECC, FORMS, HOUR, LOST, NO_GPU, ROUTINE, Job, lost_at, outcome
from helpers.support import OFF_THE_BUS, diagnose, drained, findings, raised, xid

JOB = Job(began=-30, ended=10)
NO_GPU_ON_GPU_2 = raised(9, NO_GPU)
BEFORE = lost_at(-5000)


@pytest.mark.parametrize(
    "error",
    [
        NO_GPU,
        "RuntimeError: CUDA error: invalid device ordinal",
        "torch.AcceleratorError: CUDA error: unknown error",
        "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable",
        "RuntimeError: CUDA error: initialization error",
        "RuntimeError: CUDA unknown error - this may be due to an incorrectly set up environment",
        "RuntimeError: CUDA driver initialization failed, you might not have a CUDA gpu.",
        "RuntimeError: Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions? Error 101: invalid device ordinal",
        "ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!",
        "MisconfigurationException: You requested gpu: [0, 1, 2, 3, 4, 5, 6, 7] But your machine only has: [0, 1, 2, 3, 4, 5, 6]",
        "RuntimeError: Unable to initialize backend 'cuda': FAILED_PRECONDITION: No visible GPU devices.",
        "AssertionError: Megatron requires CUDA.",
        "AssertionError: CUDA is not available",
        "RuntimeError: expected 8 GPUs, found 7",
        "SystemError: no usable GPU on this host",
        "pynvml.NVMLError_GpuIsLost: GPU is lost",
        "pynvml.NVMLError_Unknown: Unknown Error",
        "cupy_backends.cuda.api.runtime.CUDARuntimeError: cudaErrorNoDevice: no CUDA-capable device is detected",
        "torch.distributed.DistBackendError: NCCL error: Duplicate GPU detected : rank 15 and rank 8 both on CUDA device 3b000",
    ],
)
def test_any_way_of_lacking_a_gpu(error):
    diagnosis = diagnose(JOB.files(raised(9, error), BEFORE))
    assert (diagnosis.cause, drained(diagnosis), diagnosis.restart) == ("gpu.off_bus", ["gpu-2"], "other_nodes")
    assert (diagnosis.symptoms[0].name, findings(diagnosis)) == ("xid-79", [])


@pytest.mark.parametrize(
    "out",
    [
        [
            "Traceback (most recent call last):",
            '  File "train.py", line 3, in <module>',
            "    assert torch.cuda.device_count() == 8",
            "AssertionError",
        ],
        ["Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error"],
        ["No devices were found"],
        ["preflight: expected 8 GPUs, found 7"],
        ["CUDA is not available. Aborting."],
        ["nvidia-container-cli: initialization error: nvml error: unknown error"],
    ],
)
def test_also_without_a_message_or_a_rank(out):
    assert outcome(JOB.files([out, "srun: error: gpu-2: task 1: Exited with exit code 1"], BEFORE)) == LOST


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("record", ["offset", "sacct", "none"])
@pytest.mark.parametrize("age", [90, 5 * HOUR, 40 * DAY])
def test_however_long_ago(form, record, age):
    lines = lost_at(-age), (-40, ROUTINE)
    assert outcome(JOB.files(NO_GPU_ON_GPU_2, *lines, form=form, record=record)) == LOST
    assert outcome(JOB.files(NO_GPU_ON_GPU_2, lines[0], (-45, BOOT), lines[1], form=form, record=record)) == (
        "app.launch",
        [],
    )


def test_in_plain_dmesg_which_is_of_one_boot():
    dmesg = [f"[ 9000.000000] {OFF_THE_BUS}", f"[{30 * DAY}.000000] {ROUTINE}"]
    assert outcome(JOB.record() | {"out": NO_GPU_ON_GPU_2, "gpu-2/dmesg": dmesg}) == LOST


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus."], "gpu.off_bus"),
        (["NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x62:0x40:1860)"], "gpu.firmware"),
        ([xid(119, "Timeout after 6s of waiting for RPC response from GPU0 GSP!")], "gpu.firmware"),
        ([ECC, xid(154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)")], "gpu.memory"),
        ([ECC], "app.launch"),
        ([xid(31, "pid=5, name=python, Ch 8, MMU Fault")], "app.launch"),
    ],
)
def test_which_faults_last(lines, cause):
    assert outcome(JOB.files(NO_GPU_ON_GPU_2, *((-5000, line) for line in lines)))[0] == cause


@pytest.mark.parametrize(
    "line",
    [
        f"kernel: {BOOT}",
        "systemd-logind[811]: System is rebooting.",
        "kernel: nvidia-nvlink: Unregistered Nvlink Core, major device number 510",
        "kernel: " + xid(154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"),
        "kernel: Command line: BOOT_IMAGE=/vmlinuz ro",
        "systemd[1]: Startup finished in 9.1s (kernel) + 41.0s (userspace) = 50.1s.",
        "kernel: NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.54.15",
        "kernel: pci 0000:3b:00.0: [10de:2330] type 00 class 0x030200",
        "reset-gpu[71]: GPU 00000000:3B:00.0 was successfully reset.",
        "sudo[71]:     root : PWD=/root ; USER=root ; COMMAND=/usr/bin/nvidia-smi -r",
        f"kernel: [  300.000000] {ROUTINE}",
    ],
)
@pytest.mark.parametrize("log", ["gpu-2/kernel.log", "gpu-2/syslog"])
def test_a_boot_or_a_reset_ends_it(line, log):
    files = JOB.files(NO_GPU_ON_GPU_2, BEFORE)
    diagnosis = diagnose(files | {log: [files.get(log, []), f"Mar  4 11:30:00 gpu-2 {line}"]})
    assert (diagnosis.cause, drained(diagnosis), set(findings(diagnosis))) == ("app.launch", [], {"fault.out_of_scope"})


@pytest.mark.parametrize(
    "line",
    [
        f"Mar  4 11:30:00 gpu-1 kernel: {BOOT}",
        f"Mar  4 13:30:00 gpu-2 kernel: {BOOT}",
        "Mar  4 11:30:00 gpu-2 reset-gpu[71]: GPU 00000000:9D:00.0 was successfully reset.",
    ],
)
def test_but_not_another_nodes_or_gpus_nor_one_after_the_job(line):
    central = [JOB.kernel("gpu-2", (-DAY, BOOT), BEFORE), line]
    assert outcome(JOB.record() | {"out": NO_GPU_ON_GPU_2, "messages": central}) == LOST


@pytest.mark.parametrize(
    "log",
    [
        {
            "slurmctld.log": "[2026-03-04T11:00:00.000] Node gpu-2 rebooted 45 secs ago\n[2026-03-04T11:59:30.000] sched: Allocate JobId=77"
        },
        {"gpu-2/dmesg": f"[    0.000000] {BOOT}"},
    ],
)
def test_another_log_may_show_the_boot(log):
    assert outcome(JOB.files(NO_GPU_ON_GPU_2, BEFORE) | log) == ("app.launch", [])


@pytest.mark.parametrize("first", [[], ["2026-03-04 11:59:55 starting"]])
@pytest.mark.parametrize("error", [NO_GPU, "AssertionError: CUDA is not available"])
def test_with_no_window_a_boot_after_the_loss_is_enough(first, error):
    assert outcome(JOB.files([first, raised(9, error)], lost_at(-3000), (-2000, BOOT), record="none"))[1] == []


def test_a_gpu_that_is_lost_again_after_a_boot():
    assert outcome(JOB.files(NO_GPU_ON_GPU_2, lost_at(-DAY), (-DAY + 600, BOOT), BEFORE)) == LOST


@pytest.mark.parametrize(
    "out",
    [
        raised(1, NO_GPU),
        [*raised(None, NO_GPU) * 2, *(f"srun: error: gpu-{n}: task {n - 1}: Exited with exit code 1" for n in (2, 1))],
        [line for rank in range(16) for line in raised(rank, NO_GPU)],
        [*raised(None, NO_GPU), "srun: error: gpu-1: task 0: Exited with exit code 1"],
        raised(9, "KeyError: 'label'"),
        ["No GPU found, using the CPU", *raised(9, "KeyError: 'label'")],
        [
            "[rank9]: UserWarning: CUDA initialization: CUDA unknown error - this may be due to",
            *raised(9, "KeyError: 'label'"),
        ],
        raised(9, "ModuleNotFoundError: No module named 'cuda'"),
        raised(9, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"),
        raised(9, "RuntimeError: Cannot re-initialize CUDA in forked subprocess."),
        raised(
            9,
            "RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!",
        ),
        raised(9, "RuntimeError: CUDA error: no kernel image is available for execution on the device"),
        raised(9, "RuntimeError: CUDA error: an illegal memory access was encountered"),
        ["step 1 loss 2.5", "step 2 loss 2.4", *raised(9, "RuntimeError: CUDA error: unspecified launch failure")],
    ],
)
def test_not_a_failure_elsewhere_or_of_something_else(out):
    diagnosis = diagnose(JOB.files(out, BEFORE))
    assert (drained(diagnosis), diagnosis.responsible_nodes) == ([], ())
    assert "fault.out_of_scope" in findings(diagnosis)


def test_not_on_a_node_that_the_job_did_not_have():
    assert outcome(JOB.files(raised(None, NO_GPU), BEFORE) | JOB.record(nodes="gpu-[3-4]")) == ("app.launch", [])


def test_the_peers_that_waited_for_it_change_nothing():
    peers = raised(
        0, "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 15/16 clients joined."
    )
    assert outcome(JOB.files([NO_GPU_ON_GPU_2, peers], BEFORE)) == LOST
