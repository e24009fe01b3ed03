"""Logs that hold several jobs, commands or restarts."""

import pytest

from helpers.support import DAY, diagnose, findings, launcher_summary, steps, uncaught

BANNER = "W0304 10:00:02.120000 41 torch/distributed/run.py:803] Setting OMP_NUM_THREADS environment variable for each process to be 1 in default"
WANDB = "wandb: Tracking run with wandb version 0.22.1"
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {} GiB."
NO_MODULE = "ModuleNotFoundError: No module named 'flash_attn'"
NO_CHECKPOINT = "FileNotFoundError: [Errno 2] No such file or directory: 'model.pt'"
LOST_PEER = "RuntimeError: Connection closed by peer [192.0.2.7]:4012"


def torchrun(exception, time="12:00:05"):
    return [BANNER, *(f"[rank0]: {line}" for line in uncaught(exception)), *launcher_summary(time, "gpu-1", 0, 1)]


def killed(job_id, time, why="DUE TO TIME LIMIT "):
    return f"slurmstepd: error: *** JOB {job_id} ON gpu-1 CANCELLED AT {DAY}T{time} {why}***"


def of_log(*lines, **files):
    return diagnose({"job.out": list(lines)} | files)


def count_in(diagnosis):
    return [each.summary.split(" launches")[0].split()[-1] for each in diagnosis.findings if "launches" in each.id]


def test_the_last_launch_is_judged_and_all_are_counted():
    diagnosis = of_log(torchrun(NO_MODULE), torchrun(OUT_OF_MEMORY.format(8)), torchrun("KeyError: 'a'"))
    assert (diagnosis.cause, count_in(diagnosis)) == ("app.exception", ["3"])


def test_a_repeated_error_is_quoted_from_the_last_launch():
    diagnosis = of_log(torchrun(OUT_OF_MEMORY.format(8)), torchrun(OUT_OF_MEMORY.format(2)))
    assert "2 GiB" in diagnosis.summary
    assert diagnosis.symptoms[0].count == 1


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ([BANNER, steps(1, 9)], "unknown"),
        ([BANNER, steps(1, 100), "training finished"], "none"),
        ([BANNER, killed(78, "13:00:00")], "scheduler.time_limit"),
    ],
)
def test_an_earlier_failure_says_nothing_of_how_the_last_launch_ended(last, cause):
    assert of_log(torchrun("KeyError: 'a'"), *last).cause == cause


def test_an_earlier_success_does_not_cover_a_later_launch():
    assert of_log(BANNER, steps(1, 100), "training finished", BANNER, "loading").cause == "unknown"


def test_one_process_run_twice_is_judged_by_its_second_run():
    diagnosis = of_log(uncaught(NO_MODULE), uncaught("KeyError: 'a'"))
    assert (diagnosis.cause, count_in(diagnosis)) == ("app.exception", ["2"])


def test_a_command_that_lacks_what_the_failed_one_should_have_written_is_not_the_cause():
    diagnosis = of_log(uncaught(OUT_OF_MEMORY.format(8), "train.py"), uncaught(NO_CHECKPOINT, "evaluate.py"))
    assert diagnosis.cause == "app.gpu_oom"
    assert "number 1" in diagnosis.findings[0].summary


@pytest.mark.parametrize("late_start", [BANNER, WANDB])
def test_a_slow_node_of_the_same_launch_begins_no_other(late_start):
    failed = [*uncaught(NO_MODULE), "srun: error: gpu-1: task 0: Exited with exit code 1"]
    diagnosis = of_log(late_start, failed, late_start, uncaught(LOST_PEER), killed(77, "13:00:00"))
    assert (diagnosis.cause, count_in(diagnosis)) == ("app.environment", [])


def test_steps_that_a_dying_process_flushes_begin_no_launch():
    diagnosis = of_log(uncaught("KeyError: 'a'"), steps(1, 40))
    assert (diagnosis.cause, findings(diagnosis)) == ("app.exception", [])


def test_a_lost_gpu_stays_the_cause_when_the_retry_finds_no_gpu():
    lost = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    assert of_log(torchrun(lost), torchrun("RuntimeError: No CUDA GPUs are available")).cause == "gpu.memory"


def test_a_job_that_is_asked_for_is_judged_though_others_follow_it():
    lines = [steps(1, 9), killed(76, "11:00:00"), torchrun("KeyError: 'a'"), BANNER, killed(78, "13:00:00", "")]
    assert of_log(*lines).cause == "scheduler.cancelled"
    assert of_log(*lines, **{"job.toml": 'id = "76"\n'}).cause == "scheduler.time_limit"


def test_steps_that_count_from_the_start_again_are_another_launch():
    assert of_log(steps(1, 40), uncaught("KeyError: 'a'"), steps(1, 9)).cause == "unknown"


def test_a_refused_command_line_ends_its_launch():
    refused = "train.py: error: argument --workers: expected one argument"
    assert of_log(refused, uncaught("KeyboardInterrupt")).cause == "scheduler.cancelled"
