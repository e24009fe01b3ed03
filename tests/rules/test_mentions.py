"""A line that names a fault is not always a report of one. The lines are synthetic."""

import json

import pytest

from helpers.support import (
    BAD_ADDRESS,
    DAY,
    OFF_THE_BUS,
    diagnose,
    drained,
    findings,
    job,
    kernel,
    logged,
    progress,
    raised,
    timeouts,
    verdict,
    xid,
)

LABELS = [
    "",
    " 3: ",
    "gpu-1: ",
    f"{DAY}T12:00:00.123456789Z ",
    f"{DAY}T12:00:00.123456789Z stderr F ",
    f" 3: [{DAY} 12:00:00] ",
    "[default0]:[rank3]: ",
    "[1,3]<stderr>:",
    "(Worker pid=41) ",
    "[pod/train-0/main] ",
    "Wed Mar  4 10:00:02 2026 ",
    "E0304 12:00:00.123456 41 train.py:12] ",
]
MENTIONS = [
    "ops.cpp:41:12: warning: enumeration value 'CUDA_ERROR_ECC_UNCORRECTABLE' not handled in switch [-Wswitch]",
    "ops.cu(41): warning #1215-D: cudaErrorSystemNotReady was declared deprecated",
    "   41 |     case cudaErrorECCUncorrectable:",
    " 1041 |   if (result == NVML_ERROR_GPU_IS_LOST) return 0;",
    '    case NVML_ERROR_GPU_IS_LOST: return "GPU is lost";',
    "++ dmesg -T | grep -i 'GPU has fallen off the bus'",
    "+ ERRORS='uncorrectable ECC error encountered'",
    "+ python train.py --note 'GPU is lost'",
    'if dmesg | grep -q "GPU has fallen off the bus"; then',
    "lost=$(nvidia-smi | grep -c -i 'GPU is lost')",
    '    echo "GPU is lost, requeueing"',
    "# Requeue after Driver/library version mismatch",
    "RETRY_PATTERNS=uncorrectable ECC error encountered,GPU is lost",
    'declare -x FATAL_REGEX="GPU has fallen off the bus"',
    "  retry_on ........................ ['CUDA_ERROR_ECC_UNCORRECTABLE']",
    "INFO config: {'lr': 0.1, 'restart_on': ['GPU has fallen off the bus', 'GPU is lost']}",
    "Namespace(lr=0.1, retryable_errors=['uncorrectable ECC error encountered'])",
    "tests/test_nvml.py::test_message[NVML_ERROR_GPU_IS_LOST] PASSED [ 40%]",
    "[gw1] [ 40%] PASSED tests/test_nvml.py::test_message[GPU is lost]",
    "[       OK ] Errors/Names.Known/cudaErrorECCUncorrectable (0 ms)",
    'INFO prompt: "Why do I get uncorrectable ECC error encountered?"',
    "Prompt: 'Hello', Generated text: 'Kernel panic - not syncing: Fatal machine check'",
    "INFO sample 12: 'NVRM: GPU has fallen off the bus.'",
    "INFO Checking whether any GPU has fallen off the bus...",
    "INFO no GPU requires reset",
    "wandb: Run notes: retry after GPU is lost",
    "SLURM_JOB_COMMENT=rerun after GPU is lost",
    "GPU is lost errors are retried",
    "ERROR gpu_watch: GPU has fallen off the bus: False",
    "  uncorrectable ECC error encountered: fatal",
    '    "uncorrectable ECC error encountered",',
    "ERROR job 4700 died of RuntimeError: CUDA error: uncorrectable ECC error encountered",
    "slurm-4700.out:RuntimeError: CUDA error: uncorrectable ECC error encountered",
    '{"text": "RuntimeError: CUDA error: uncorrectable ECC error encountered"}',
    "GPU monitor will stop the job on thermal shutdown",
    "  - GPU has fallen off the bus",
    "Detected 0 volatile double-bit ECC error(s) in GPU 3.",
    "server health_check failed, retrying in 5 s",
    "logging system not yet initialized",
    "the subsystem not yet initialized",
    "GPU 0 thermal shutdown threshold: 95 C",
    "GPU 0 is at 41 C, thermal shutdown at 92C",
    "Linux version 5.15.0-1042-nvidia (buildd@builder) (gcc 11.4.0) #42 SMP",
    "OS: Red Hat Enterprise Linux version 8.6 (Ootpa)",
    " 1a | 03/04/2026 | 12:00:00 | Processor #0x04 | IERR | De-Asserted",
    " 1b | 03/04/2026 | 12:00:00 | Memory #0x02 | Uncorrectable ECC (DIMM A1) | Deasserted",
]
REPORTS = [
    ("ERROR training failed: CUDA error: uncorrectable ECC error encountered", "gpu.memory"),
    ("cudaStreamSynchronize failed. CUDA error #214 (cudaErrorECCUncorrectable):", "gpu.memory"),
    ("GPUassert: uncorrectable ECC error encountered src/solver.cu 214", "gpu.memory"),
    ("gpu-1:70:70 [0] init.cc:50 NCCL WARN Cuda failure 'uncorrectable ECC error encountered'", "gpu.memory"),
    ('{"level": "error", "message": "CUDA error: uncorrectable ECC error encountered"}', "gpu.memory"),
    ("RuntimeError: CUDA error: uncorrectable ECC error encountered, for prompt: 'Hello'", "gpu.memory"),
    (f"{DAY} 12:10:00.123 | ERROR    | train:step:9 - uncorrectable ECC error encountered", "gpu.memory"),
    ("Exception: gave up, retry_on=[]: uncorrectable ECC error encountered", "gpu.memory"),
    ("++++ CUDA error: uncorrectable ECC error encountered ++++", "gpu.memory"),
    ("""subprocess.SubprocessError: 'nvidia-smi | grep "MiB"' printed GPU is lost""", "gpu.off_bus"),
    ("RANK=3 RuntimeError: CUDA error: uncorrectable ECC error encountered", "gpu.memory"),
    ("Detected 10 volatile double-bit ECC error(s) in GPU 3.", "gpu.memory"),
    ("Unable to determine the device handle for GPU0000:3B:00.0: GPU is lost.  Reboot the system", "gpu.off_bus"),
    ('{"level": "error", "text": "RuntimeError: CUDA error: uncorrectable ECC error encountered"}', "gpu.memory"),
    (
        " 7%|#    | 7/100 [00:07<01:33,  1.00it/s]RuntimeError: CUDA error: uncorrectable ECC error encountered",
        "gpu.memory",
    ),
    ("loss 2.5[rank3]: RuntimeError: CUDA error: uncorrectable ECC error encountered", "gpu.memory"),
    (
        "[PG ID 0 PG GUID 0(default_pg) Rank 3] Process group watchdog thread terminated with exception: CUDA error: uncorrectable ECC error encountered",
        "gpu.memory",
    ),
    ("Failed: Cuda error all_reduce.cuh:307 'uncorrectable ECC error encountered'", "gpu.memory"),
    (
        "cuda.py:128: UserWarning: CUDA initialization: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized",
        "nvlink.fabric_manager",
    ),
    ("| Error                     | GPU 3 Found 12 faulty memory elements on GPU 3 |", "gpu.memory"),
    (f"[ 8123.000123] {OFF_THE_BUS}", "gpu.off_bus"),
    ("failed to allocate pinned memory: uncorrectable ECC error encountered", "gpu.memory"),
    (
        "F0304 12:00:00.1 41 device.cc:565] Check failed: cudaSuccess == status (0 vs. 39)  uncorrectable ECC error encountered",
        "gpu.memory",
    ),
    ("cuda_init: failed to initialize CUDA: system not yet initialized", "nvlink.fabric_manager"),
    ('called `Result::unwrap()` on an `Err` value: DriverError(CUDA_ERROR_ECC_UNCORRECTABLE, "bad")', "gpu.memory"),
    ("ERROR my_trainer: Training failed at step 9: CUDA error: uncorrectable ECC error encountered", "gpu.memory"),
    ("app - ERROR - Error loading the model: CUDA error: uncorrectable ECC error encountered", "gpu.memory"),
    (
        r'{"level": "error", "event": "crashed", "exception": "Traceback:\nRuntimeError: CUDA error: uncorrectable ECC error encountered"}',
        "gpu.memory",
    ),
    ("cudaSetDevice failed with system not yet initialized", "nvlink.fabric_manager"),
    ("Cuda failure 'system not yet initialized'", "nvlink.fabric_manager"),
    ("GPU 3 went into thermal shutdown", "gpu.thermal"),
]


def on_one_node(*lines):
    return verdict(diagnose({"job.toml": job(nodes="gpu-1"), "slurm-77.out": list(lines)}))


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("line", MENTIONS)
def test_a_mention_blames_no_node_and_hides_no_error(line, label):
    assert on_one_node(label + line) == ("unknown", [], [], [])
    assert on_one_node(label + line, raised(2, "KeyError: 'tokens'")) == ("app.exception", [], [2], [])


@pytest.mark.slow
@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(("line", "cause"), REPORTS)
def test_a_report_still_counts_among_mentions(line, cause, label):
    assert on_one_node(MENTIONS, label + line, MENTIONS)[:2] == (cause, ["gpu-1"])


@pytest.mark.parametrize(
    "lines",
    [
        ["ops.cpp:41:12: error: \u2018CUDA_ERROR_CONTAINED\u2019 was not declared in this scope"],
        ["ops.c:41:12: error: use of undeclared identifier 'NVML_ERROR_RESET_REQUIRED'"],
        raised(0, "ImportError: cannot import name 'NVMLError_GpuIsLost' from 'pynvml'"),
    ],
)
def test_an_error_code_that_is_not_defined_is_the_environments_fault(lines):
    assert on_one_node(lines)[:2] == ("app.environment", [])


def test_a_shutdown_in_the_jobs_own_log_still_counts():
    log = [progress("12:05"), f"[{DAY} 12:10:30] reboot: Restarting system"]
    assert on_one_node(*log)[0] == "host.down"


@pytest.mark.parametrize("signed", ["wandb: ", "[notes] ", "INFO ", "Note: gpu-1:7:9 [0] NCCL WARN "])
def test_a_faults_words_behind_another_name_blame_no_node(signed):
    assert on_one_node(signed + "GPU is lost") == ("unknown", [], [], [])


@pytest.mark.parametrize(
    "exception",
    [
        "RuntimeError: Invalid output: shape mismatch",
        "ValueError: bad row {'text': 'hi'}",
        "RuntimeError: dso_loader gave no handle",
        "ValueError: kernels.cu:41:12: warning is not a number",
        "KeyError: 'GPU is lost'",
        "requests.exceptions.HTTPError: 500 Server Error: uncorrectable ECC error encountered for url: http://a.example",
        "ValueError: bad row {'text': 'uncorrectable ECC error encountered'}",
        "ValueError: bad row {'message': 'CUDA out of memory. Tried to allocate 2 GiB'}",
        "OSError: Command '['sh', '-c', 'dmesg | grep GPU has fallen off the bus']' failed",
    ],
)
def test_an_exception_is_neither_hidden_nor_taken_for_what_it_quotes(exception):
    assert on_one_node(raised(2, exception)) == ("app.exception", [], [2], [])


def with_system_log(lines, name="gpu-2/syslog", out=None):
    routine = kernel("10:00:05", "gpu-2", "nvidia-uvm: Loaded the UVM driver")
    log = [progress(), timeouts(range(16))] if out is None else out
    return diagnose(
        {"job.toml": job(), name: [routine, *lines] if "syslog" in name else lines}
        | ({"slurm-77.out": log} if log else {})
    )


def record(**fields):
    return json.dumps(
        {"__REALTIME_TIMESTAMP": "1772625600000000", "_HOSTNAME": "gpu-2", "MESSAGE": OFF_THE_BUS} | fields
    )


MISMATCH = "fabric manager NVIDIA GPU driver interface version 550.127.05 don't match with driver version 550.120."
CONTAINER = "nvidia-container-cli: initialization error: nvml error: driver/library version mismatch"


@pytest.mark.parametrize(
    ("lines", "name"),
    [
        ([logged("12:00:00", "gpu-2", "alice", OFF_THE_BUS)], "gpu-2/syslog"),
        ([logged("12:00:00", "gpu-2", "alice", f"kernel: {OFF_THE_BUS}")], "gpu-2/syslog"),
        ([logged("12:00:00", "gpu-2", "kernel[812]", OFF_THE_BUS)], "gpu-2/syslog"),
        ([logged("12:00:00", "gpu-2", "agent[812]", kernel("12:00:00", "gpu-2", OFF_THE_BUS))], "gpu-2/syslog"),
        ([logged("12:00:00", "gpu-2", "agent[812]", "found:"), " " * 44 + OFF_THE_BUS], "gpu-2/syslog"),
        ([kernel("12:00:00", "gpu-2", 'audit: type=1309 a0="grep" a1="GPU has fallen off the bus"')], "gpu-2/syslog"),
        ([kernel("12:00:00", "gpu-2", f"[ 8123.000123] agent[812]: {OFF_THE_BUS}")], "gpu-2/syslog"),
        ([kernel("12:00:00", "gpu-2", MISMATCH)], "gpu-2/syslog"),
        ([logged("12:00:00", "gpu-2", "sshd[812]", MISMATCH)], "gpu-2/syslog"),
        ([logged("12:00:00", "gpu-2", "alice", CONTAINER)], "gpu-2/syslog"),
        ([logged("12:00:00", "gpu-2", "alice", "srun: error: Node failure on gpu-2")], "gpu-2/syslog"),
        (
            [
                logged(
                    "12:00:00", "gpu-2", "python[812]", "RuntimeError: CUDA error: uncorrectable ECC error encountered"
                )
            ],
            "gpu-2/syslog",
        ),
        ([f"<13>1 {DAY}T12:00:00Z gpu-2 alice - - - {OFF_THE_BUS}"], "gpu-2/messages"),
        ([f"user  :notice: [ 8123.000123] {OFF_THE_BUS}"], "gpu-2/dmesg"),
        ([f"[{DAY}T12:00:00.000] update_node: node gpu-2 reason set to: GPU has fallen off the bus"], "slurmctld.log"),
        ([record(SYSLOG_IDENTIFIER="kernel", _TRANSPORT="syslog", _PID="812")], "gpu-2/journal.json"),
        ([record(SYSLOG_IDENTIFIER="x: y kernel", _TRANSPORT="stdout")], "gpu-2/journal.json"),
    ],
)
def test_a_system_logs_line_from_any_other_sender_blames_no_node(lines, name):
    assert verdict(with_system_log(lines, name)) == ("unknown", [], [], [])


@pytest.mark.parametrize(
    ("lines", "name", "cause"),
    [
        ([kernel("12:00:00", "gpu-2", f"message repeated 2 times: [ {OFF_THE_BUS}]")], "gpu-2/syslog", "gpu.off_bus"),
        (
            [
                kernel("12:00:00", "gpu-2", "NVRM: The NVIDIA GPU"),
                " " * 40 + "has fallen off the bus and is not responding",
            ],
            "gpu-2/syslog",
            "gpu.off_bus",
        ),
        ([f"Mar  4 12:00:00 gpu-2 kern.warn kernel: {OFF_THE_BUS}"], "gpu-2/syslog", "gpu.off_bus"),
        ([f"/var/log/kern.log:812:Mar  4 12:00:00 gpu-2 kernel: {OFF_THE_BUS}"], "gpu-2/found.txt", "gpu.off_bus"),
        ([f"<4>1 {DAY}T12:00:00Z gpu-2 kernel - - - {OFF_THE_BUS}"], "gpu-2/messages", "gpu.off_bus"),
        ([f"kern  :warn  : [Wed Mar  4 12:00:00 2026] {OFF_THE_BUS}"], "gpu-2/dmesg", "gpu.off_bus"),
        ([record(SYSLOG_IDENTIFIER="kernel", _TRANSPORT="kernel")], "gpu-2/journal.json", "gpu.off_bus"),
        ([logged("12:00:00", "gpu-2", "nv-fabricmanager[812]", MISMATCH)], "gpu-2/syslog", "nvlink.fabric_manager"),
        ([logged("12:00:00", "gpu-2", "containerd[812]", CONTAINER)], "gpu-2/syslog", "driver.mismatch"),
    ],
)
def test_a_fault_from_its_own_sender_counts(lines, name, cause):
    assert verdict(with_system_log(lines, name)) == (cause, ["gpu-2"], [], ["gpu-2"])


def test_a_programs_exception_in_a_system_log_gives_the_cause_of_a_job_without_a_log_but_no_blame():
    line = logged("12:10:00", "gpu-2", "python[812]", "RuntimeError: CUDA error: uncorrectable ECC error encountered")
    found = with_system_log([line], out=[])
    assert (verdict(found), found.confidence) == (("gpu.memory", [], [], []), "low")


UNKNOWN_WORDING = "gpu-2: ERROR the trainer gave up after uncorrectable ECC error encountered"


def test_a_mention_at_the_end_of_an_unexplained_job_is_a_lead():
    found = with_system_log([], out=[progress(), UNKNOWN_WORDING])
    assert (verdict(found), findings(found)) == (("unknown", [], [], []), ["lead.mention"])
    assert found.findings[0].evidence[0].text == UNKNOWN_WORDING
    assert ("collect_evidence", "gpu-2") in [(action.kind, action.node) for action in found.actions]


def test_a_mention_that_training_outlived_is_no_lead():
    assert findings(with_system_log([], out=[UNKNOWN_WORDING, progress()])) == []


def test_a_mention_counts_where_the_nodes_evidence_agrees():
    fault = kernel("12:00:00", "gpu-2", xid(48, "An uncorrectable double bit error (DBE) has been detected"))
    found = with_system_log([fault], out=[progress(), UNKNOWN_WORDING])
    assert (found.cause, drained(found), found.confidence) == ("gpu.memory", ["gpu-2"], "high")
    assert [each.evidence[0].text for each in found.symptoms if each.role == "downstream"] == [UNKNOWN_WORDING]
    assert with_system_log([fault], out=[progress()]).confidence == "medium"


def test_an_error_in_a_programs_own_sentence_counts_only_if_nothing_else_is_reported():
    line = "Training failed with CUDA out of memory. Tried to allocate 2.00 GiB"
    assert on_one_node(line)[0] == "app.gpu_oom"
    assert on_one_node(line, raised(2, "KeyError: 'tokens'"))[0] == "app.exception"


def test_a_quoted_prefix_does_not_move_a_rank_to_another_node():
    quoted = "[rank5]: last time: gpu-4:7:9 [0] NCCL WARN Cuda failure 'uncorrectable ECC error encountered'"
    log = [quoted, progress(), raised(5, "RuntimeError: CUDA error: uncorrectable ECC error encountered")]
    assert drained(with_system_log([], out=log)) == ["gpu-2"]


@pytest.mark.parametrize(("exception", "found"), [("KeyError: 'tokens'", []), (BAD_ADDRESS, ["lead.mention"])])
def test_a_mention_is_a_lead_only_if_its_fault_could_produce_the_root_error(exception, found):
    assert findings(with_system_log([], out=[progress(), UNKNOWN_WORDING, raised(5, exception)])) == found


EXPORTS = {
    "filebeat": '{{"@timestamp": "DAYT12:00:00Z", "process": {{"name": "{sender}"}}, "message": "{text}"}}',
    "fluentd": 'DAYT12:00:00+00:00\tsystem.warn\t{{"host": "gpu-2", "ident": "{sender}", "message": "{text}"}}',
    "logcli": 'DAYT12:00:00Z {{host="gpu-2", syslog_identifier="{sender}"}} {text}',
    "csv": '"DAYT12:00:00Z","gpu-2","Mar  4 12:00:00 gpu-2 {sender}: {text}"',
    "facility": "DAYT12:00:00+00:00 gpu-2 [kern.warning] {sender}: {text}",
    "export": "__REALTIME_TIMESTAMP=1772625600000000\nSYSLOG_IDENTIFIER={sender}\n_HOSTNAME=gpu-2\nMESSAGE={text}\n",
    "verbose": "Wed DAY 12:00:00.000000 UTC [s=1;i=2]\n    SYSLOG_IDENTIFIER={sender}\n    _HOSTNAME=gpu-2\n    MESSAGE={text}",
}


@pytest.mark.parametrize("form", EXPORTS)
@pytest.mark.parametrize(("sender", "drains"), [("kernel", ["gpu-2"]), ("alice", [])])
def test_an_export_of_a_system_log_keeps_its_senders(form, sender, drains):
    lines = [
        EXPORTS[form].replace("DAY", DAY).format(sender=who, text=text)
        for who, text in (("kernel", "nvidia-uvm: Loaded"), (sender, OFF_THE_BUS), ("kernel", "perf: slow interrupt"))
    ]
    found = with_system_log(lines, "gpu-2/messages")
    assert (drained(found), found.cause) == (drains, "gpu.off_bus" if drains else "unknown")


def test_a_program_that_prints_the_kernels_version_gives_no_lead():
    banner = "I0304 12:00:00.1 41 main.cc:9] Linux version 5.19.0-1022-gcp (buildd@builder) (gcc 12.1.0) #24 SMP"
    assert findings(with_system_log([], out=[progress(), banner])) == []


@pytest.mark.parametrize(
    "line",
    [
        "ERROR generation failed for prompt: 'Hello' with uncorrectable ECC error encountered",
        "worker:  case 3: uncorrectable ECC error encountered",
        "Checking for GPUs: Unable to determine the device handle for GPU0000:3B:00.0: GPU is lost",
        "Checking for GPUs... GPU is lost",
    ],
)
def test_a_fault_in_a_programs_own_words_is_quoted_as_a_lead(line):
    found = with_system_log([], out=[progress(), f"gpu-2: {line}"])
    assert (verdict(found), findings(found)) == (("unknown", [], [], []), ["lead.mention"])
    assert found.findings[0].evidence[0].text == f"gpu-2: {line}"
