"""Success is a verdict, and a log that only stops is none."""

import pytest

from helpers.support import LINK_DOWN, caught, diagnose, findings, job, kernel, launcher_summary, steps, uncaught

TRAINER = "{'train_runtime': 2.776, 'train_samples_per_second': 46.1, 'train_loss': 6.718, 'epoch': 2.0}"
CLOSING_LINES = [
    TRAINER,
    "`Trainer.fit` stopped: `max_epochs=3` reached.",
    "[after training is done] datetime: 2026-03-04 12:00:00",
    ':::MLLOG {"time_ms": 1, "event_type": "INTERVAL_END", "key": "run_stop", "value": null, "metadata": {"status": "success"}}',
    "2026-03-04 12:00:00,120 | INFO | training finished",
    "Epoch 00078: early stopping",
    "Done!",
]
SCRIPTS_WORDS = ["Done", "Training finished", "Successfully completed.", "State: COMPLETED (exit code 0)"]
LSF = "Subject: Job 48: <train> in cluster <gpu> {}"


def bar(done, total=500, name=""):
    return f"{name}{100 * done // total}%|#####| {done}/{total} [08:20<00:00,  1.00it/s]"


def cause_of(*lines, **files):
    return diagnose({"job.out": list(lines)} | files).cause


@pytest.mark.parametrize("closing", CLOSING_LINES)
def test_a_closing_line_is_a_success_that_needs_no_evidence(closing):
    diagnosis = diagnose({"job.out": [steps(1, 9), closing]})
    assert (diagnosis.cause, diagnosis.terminal_state, diagnosis.actions) == ("none", "pass", ())


@pytest.mark.parametrize(
    "lines",
    [
        steps(1, 100),
        steps(0, 99),
        [f"09/10 03:31:48 - INFO - {line}" for line in steps(1, 100)],
        [f"Epoch 3/3 step {step}/938 loss 2.5" for step in range(100, 901, 100)],
        [bar(250), bar(500)],
        ["Epoch 1/2", bar(250), bar(500), "Epoch 2/2", bar(250), bar(500)],
        ["Namespace(epochs=5)", *(f"epoch {epoch} loss 2.5" for epoch in range(1, 6))],
        ["Namespace(max_iters=5)", *(f"iter {step} loss 2.5" for step in range(1, 6))],
    ],
    ids=["counted", "from zero", "dated", "every 100", "a bar", "a bar for each epoch", "epochs set", "steps set"],
)
def test_the_last_step_is_a_success(lines):
    diagnosis = diagnose({"job.out": lines})
    assert (diagnosis.cause, diagnosis.confidence) == ("none", "medium")


@pytest.mark.parametrize(
    "lines",
    [
        steps(1, 99),
        [f"step {step} loss 2.5" for step in range(9)],
        [bar(250), bar(499)],
        ["Epoch 1/2", bar(250), bar(500)],
        [bar(250, name="Epoch 3: "), bar(500, name="Epoch 3: ")],
        [bar(250), bar(500), "Starting training..."],
        ["100%|#####| 388/388 [00:00<00:00, 14097.65it/s]"],
        [*steps(1, 9), "Training finished", *steps(1, 5)],
        [*steps(1, 9), "Saved checkpoint", "Test accuracy: 0.93"],
        [line for epoch in range(5) for line in (f"epoch {epoch} loss 2.5", "Test accuracy: 0.93")],
        ["+ echo Training finished"],
        ["Namespace(epochs=9)", *(f"epoch {epoch} loss 2.5" for epoch in range(1, 6))],
        [f"Steps {step}, Total time 5.87, Loss 1.9" for step in range(10, 90, 10)],
        ["Finished feature extraction", "Computing scores"],
    ],
)
def test_a_log_that_stops_is_cut_short_or_still_running(lines):
    diagnosis = diagnose({"job.out": lines})
    assert (diagnosis.cause, diagnosis.terminal_state) == ("unknown", "unknown")
    assert "cut short, or the job is still running" in diagnosis.summary
    assert "dmesg" not in " ".join(action.reason for action in diagnosis.actions)


@pytest.mark.parametrize(
    "noise",
    [
        ["Exception ignored in: <function Loader.__del__ at 0x7f00>", *caught("ImportError: sys.meta_path is None")],
        [
            "Traceback (most recent call last):",
            '  File "/usr/lib/python3.10/multiprocessing/util.py", line 300, in _run_finalizers',
            "    finalizer()",
            "FileNotFoundError: [Errno 2] No such file or directory",
        ],
        ["Exception in thread Thread-3:", *caught("OSError: handle is closed")],
    ],
)
def test_noise_at_shutdown_does_not_undo_a_success(noise):
    assert cause_of(steps(1, 9), TRAINER, noise) == "none"
    assert cause_of(steps(1, 9), TRAINER, **{"job.err": noise}) == "none"


@pytest.mark.parametrize("words", SCRIPTS_WORDS)
@pytest.mark.parametrize("described", [{}, {"job.toml": job("COMPLETED")}], ids=["log alone", "COMPLETED"])
def test_a_scripts_last_words_do_not_undo_an_uncaught_exception(words, described):
    together = {"job.out": [steps(1, 9), uncaught("KeyError: 'a'"), words]}
    apart = {"job.out": [steps(1, 9), words], "job.err": uncaught("KeyError: 'a'")}
    for files in (together, apart):
        diagnosis = diagnose(files | described)
        assert (diagnosis.cause, diagnosis.terminal_state) == ("app.exception", "fail")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("x.sh: line 3: 123 Segmentation fault      (core dumped) python train.py", "app.crash"),
        ("x.sh: line 3: python: command not found", "app.environment"),
        ("x.sh: line 3: module: command not found", "none"),
    ],
)
def test_a_completed_script_whose_program_did_not_run_to_its_end(line, cause):
    assert cause_of(line, "Done", **{"job.toml": job("COMPLETED")}) == cause


def test_a_traceback_from_the_programs_own_module_was_handled_if_training_then_finished():
    printed = uncaught("ModuleNotFoundError: No module named 'apex'")
    assert cause_of(printed, steps(1, 24, 24), "training finished") == "none"


@pytest.mark.parametrize("last_step", [11, 24])
def test_steps_that_tee_writes_below_the_traceback_do_not_undo_it(last_step):
    lines = [uncaught("KeyError: 'a'"), steps(1, last_step, 24), "Training finished"]
    assert cause_of(*lines, **{"job.toml": job("COMPLETED")}) == "app.exception"


def test_a_rank_that_fails_after_the_closing_line_fails_the_job():
    assert cause_of(steps(1, 100), TRAINER, uncaught("KeyError: 'a'")) == "app.exception"
    assert cause_of(steps(1, 100), TRAINER, launcher_summary("12:00:05", "gpu-1", 1, -11)) == "app.crash"


@pytest.mark.parametrize("state", ["FAILED", "TIMEOUT"])
def test_the_scheduler_overrules_a_closing_line(state):
    assert cause_of(steps(1, 100), TRAINER, **{"job.toml": job(state)}) != "none"


def test_a_fault_that_a_finished_job_outlived_is_a_finding():
    diagnosis = diagnose({"job.out": [steps(1, 100), TRAINER], "messages": [kernel("11:00:00", "gpu-1", LINK_DOWN)]})
    assert (diagnosis.cause, diagnosis.actions, findings(diagnosis)) == ("none", (), ["fault.survived"])


@pytest.mark.parametrize(
    ("ending", "cause", "state"),
    [
        ([LSF.format("Done")], "none", "pass"),
        ([LSF.format("Exited")], "unknown", "fail"),
        ([LSF.format("Exited"), "Exited with signal termination: Segmentation fault."], "app.crash", "fail"),
        (
            [
                LSF.format("Exited"),
                "TERM_RUNLIMIT: job killed after reaching LSF run time limit.",
                "Exited with exit code 140.",
            ],
            "scheduler.time_limit",
            "timeout",
        ),
        (["   Exit Status:        0"], "none", "pass"),
        (["   Exit Status:        1"], "unknown", "fail"),
        (["   Exit Status:        -29 (Job failed due to exceeding walltime)"], "scheduler.time_limit", "timeout"),
        (
            ["=>> PBS: job killed: walltime 3625 exceeded limit 3600", "Exit Status: 271"],
            "scheduler.time_limit",
            "timeout",
        ),
        (["failed       0", "exit_status  0"], "none", "pass"),
        (
            ["failed       37  : qmaster enforced h_rt, h_cpu, or h_vmem limit", "exit_status  137"],
            "scheduler.time_limit",
            "timeout",
        ),
    ],
)
def test_the_endings_of_lsf_pbs_and_grid_engine(ending, cause, state):
    diagnosis = diagnose({"job.o48": [steps(1, 9), ending]})
    assert (diagnosis.cause, diagnosis.terminal_state) == (cause, state)


def test_a_job_that_finishes_with_a_loss_of_nan_is_told_so():
    lines = [steps(1, 9), "step 10/11 | loss nan", "step 11/11 | loss nan", "training finished"]
    diagnosis = diagnose({"job.out": lines})
    assert (diagnosis.cause, findings(diagnosis)) == ("none", ["job.bad_result"])
