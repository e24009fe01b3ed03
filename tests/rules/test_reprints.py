"""A job may print a fault's line without having had the fault, as from an old log or a sample. The lines are synthetic."""

import pytest

from gpu_attribution.engine.model.inputs import Tuning
from helpers.support import (
    BAD_ADDRESS,
    DAY,
    OFF_THE_BUS,
    cancelled,
    diagnose,
    drained,
    events_in,
    findings,
    job,
    kernel,
    progress,
    raised,
    timeouts,
    verdict,
    xid,
)

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
ADVICE = [
    "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be incorrect.",
    "For debugging consider passing CUDA_LAUNCH_BLOCKING=1",
    "",
]
FAULTS = {
    "exception": [*raised(None, ECC), *ADVICE],
    "labelled exception": raised(2, ECC),
    "xid": [f"[ 8812.402113] {OFF_THE_BUS}"],
    "nvidia-smi": ["Unable to determine the device handle for GPU0000:3B:00.0: GPU is lost.  Reboot the system"],
}
EXITED = "srun: error: gpu-1: task 0: Exited with exit code 1"
SEGFAULT = "srun: error: gpu-1: task 0: Segmentation fault (core dumped)"
ENDINGS = {
    "bug": ("FAILED", [*raised(None, "KeyError: 'label'"), EXITED]),
    "out of memory": ("FAILED", raised(2, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 8.00 GiB.")),
    "segfault": ("FAILED", [SEGFAULT]),
    "killed": ("FAILED", ["srun: error: gpu-1: task 0: Killed"]),
    "every rank timed out": ("FAILED", timeouts(range(4))),
    "time limit": ("TIMEOUT", [cancelled("12:11:00", "TIME LIMIT")]),
    "time limit in the record alone": ("TIMEOUT", []),
}


def on_one_node(lines, state="FAILED", **files):
    return diagnose({"job.toml": job(state, nodes="gpu-1"), "slurm-77.out": lines, **files})


def sample(lines):
    return ["Sample 3:", *lines, "End of sample"]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_fault_amid_other_output_does_not_change_a_verdict_that_it_does_not_fit(fault, ending):
    state, lines = ENDINGS[ending]
    clean = on_one_node([sample(["Once upon a time"]), lines], state)
    diagnosis = on_one_node([sample(FAULTS[fault]), lines], state)
    assert verdict(diagnosis) == verdict(clean)
    assert not drained(diagnosis)
    assert "lead.unconfirmed_fault" in findings(diagnosis)
    assert diagnosis.confidence != "high"
    assert ("collect_evidence", "gpu-1") in [(action.kind, action.node) for action in diagnosis.actions]


def test_the_other_errors_of_a_reprinted_block_go_with_it():
    block = sample([ECC, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 8.00 GiB."])
    assert on_one_node([block, raised(None, "KeyError: 'label'")]).cause == "app.exception"


@pytest.mark.parametrize("block", [["Response body:", *raised(None, ECC)], ["Checkpoint 41", f"    {ECC}"]])
def test_a_fault_that_is_set_off_as_a_quotation_needs_no_output_below_it(block):
    assert verdict(on_one_node([block, raised(None, "KeyError: 'score'")])) == ("app.exception", [], [], [])


def test_a_fault_on_a_node_where_no_process_ended_does_not_explain_another_nodes_error():
    printed = [f"gpu-1: {line}" for line in sample([ECC])]
    failed = [f"gpu-2: {line}" for line in raised(5, "KeyError: 'label'")]
    exited = "pdsh@gpu-1: gpu-2: ssh exited with exit code 1"
    diagnosis = diagnose({"job.toml": job(), "slurm-77.out": [printed, failed, exited]})
    assert verdict(diagnosis) == ("app.exception", [], [5], [])


@pytest.mark.parametrize("ending", ["bug", "segfault", "every rank timed out"])
def test_the_ending_may_be_in_the_jobs_other_log(ending):
    stderr = {"slurm-77.err": ENDINGS[ending][1]}
    assert verdict(on_one_node(sample([ECC]), **stderr)) == verdict(on_one_node(["Loading"], **stderr))


@pytest.mark.parametrize("stderr", [[EXITED], raised(None, BAD_ADDRESS)])
def test_a_fault_stands_if_the_ending_in_the_other_log_fits_it(stderr):
    assert drained(on_one_node(sample([ECC]), **{"slurm-77.err": stderr})) == ["gpu-1"]


@pytest.mark.parametrize(("lines", "drains"), [(20, ["gpu-1"]), (200, [])])
def test_a_fault_that_much_output_and_no_failure_follows_is_a_lead(lines, drains):
    diagnosis = on_one_node([sample([ECC]), [f"wrote part {number}" for number in range(lines)]])
    assert drained(diagnosis) == drains
    assert ("lead.unconfirmed_fault" in findings(diagnosis)) == (not drains)


CHAINED = ["", "During handling of the above exception, another exception occurred:", ""]
REAL = {
    "last words before a segfault": ["Loading the model", raised(None, ECC), ADVICE, SEGFAULT],
    "native frames before a segfault": ["Loading", ECC, "/lib/libc.so.6(+0x42520)[0x7f1c2a842520]", SEGFAULT],
    "exit after closing lines": ["Loading", raised(None, ECC), "wandb: Synced 5 files", EXITED],
    "abort after closing lines": ["Loading", ECC, "Closing", "srun: error: gpu-1: task 0: Aborted (core dumped)"],
    "cuts training off": [progress(), raised(None, ECC), "wandb: Synced 5 files", SEGFAULT],
    "chained": ["Loading", raised(None, ECC), "Saving state", CHAINED, raised(None, "KeyError: 'state'")],
    "script goes on": ["Loading", raised(None, ECC), EXITED, "Evaluating", raised(None, "KeyError: 'weights'")],
    "explains a later error": ["Checking", FAULTS["nvidia-smi"], "Starting", raised(None, BAD_ADDRESS)],
    "peers time out": ["Loading", raised(2, ECC), "Shards loaded", timeouts([0, 1, 3])],
    "unlabelled, and peers time out": ["Loading", raised(None, ECC), "Shards loaded", timeouts([0, 1, 3])],
    "another rank raises": ["Loading", raised(2, ECC), "Shards loaded", raised(0, "KeyError: 'shard'")],
    "reprinted, and then real": [sample([ECC]), progress(), raised(None, ECC), SEGFAULT],
    "logged as an error": [
        "Validating",
        "ERROR validation failed",
        raised(None, ECC),
        "Saving",
        raised(None, "KeyError: 'loss'"),
    ],
    "at the error level": ["Serving", f"ERROR 03-04 12:10:11 [core.py:588] {ECC}", "Shutting down", SEGFAULT],
    "Xids cut training off": [progress(), [f"[ 8812.402113] {OFF_THE_BUS}"] * 2, "host memory 212 GiB", SEGFAULT],
    "a killed job had no GPU": [
        FAULTS["nvidia-smi"],
        "Starting",
        "UserWarning: CUDA initialization: CUDA unknown error - this may be due to an incorrectly set up environment",
        SEGFAULT,
    ],
    "no ending": [sample([ECC])],
}


@pytest.mark.parametrize("name", REAL)
def test_a_fault_that_fits_the_ending_drains_its_node(name):
    assert drained(on_one_node(REAL[name])) == ["gpu-1"]


def test_the_nodes_own_log_confirms_a_fault_whatever_the_ending():
    syslog = [kernel("12:10:50", "gpu-1", xid(48, "pid=1, An uncorrectable double bit error (DBE) has been detected"))]
    diagnosis = on_one_node([sample([ECC]), SEGFAULT], syslog=syslog)
    assert (diagnosis.cause, drained(diagnosis)) == ("gpu.memory", ["gpu-1"])
    assert "lead.unconfirmed_fault" not in findings(diagnosis)


OLD_ENDINGS = [
    "srun: error: gpu-40: task 0: Exited with exit code 1",
    f"slurmstepd: error: *** JOB 77 ON gpu-1 CANCELLED AT {DAY}T08:00:00 ***",
]


@pytest.mark.parametrize("old_ending", OLD_ENDINGS)
def test_a_fault_that_another_runs_ending_follows_is_that_runs(old_ending):
    old_log = ["step 41 loss 2.5", *raised(0, ECC), old_ending]
    diagnosis = on_one_node([old_log, raised(None, "KeyError: 'label'"), EXITED])
    assert verdict(diagnosis) == ("app.exception", [], [], [])


def test_an_exit_on_an_unlisted_node_is_no_other_runs_if_it_is_the_only_ending():
    assert on_one_node([raised(0, ECC), OLD_ENDINGS[0]]).cause == "gpu.memory"


def traceback_through(code):
    return [
        "[rank1]: Traceback (most recent call last):",
        '[rank1]:   File "ft.py", line 9, in run',
        f"[rank1]:     {code}",
        f"[rank1]: {ECC}",
    ]


def test_a_fault_whose_text_the_program_raises_is_the_programs_exception():
    diagnosis = on_one_node(
        [progress(), traceback_through('raise RuntimeError("CUDA error: uncorrectable ECC error encountered")')]
    )
    assert verdict(diagnosis) == ("app.exception", [], [1], [])
    assert [each.cause for each in diagnosis.alternatives] == ["gpu.memory"]
    assert diagnosis.confidence == "medium"


@pytest.mark.parametrize("code", ['raise RuntimeError(f"CUDA error: {message}")', "raise error", "loss.backward()"])
def test_a_fault_that_the_program_passes_on_is_the_nodes(code):
    assert drained(on_one_node([progress(), traceback_through(code)])) == ["gpu-1"]


@pytest.mark.parametrize("tuning", [Tuning(), Tuning(chunk_bytes=1024), Tuning(chunk_bytes=4096, storm_hits=1)])
def test_other_output_is_found_after_the_last_repeat_however_the_log_is_cut(tuning):
    lines = ["Loading"] * 40_000 + [ECC] * 500 + [*ADVICE, "End of sample"]
    [event] = events_in("".join(f"{line}\n" for line in lines), tuning=tuning)
    assert (event.count, event.next_output) == (500, len(lines))
