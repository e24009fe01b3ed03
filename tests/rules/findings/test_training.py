"""Checkpoints, recoveries and goodput of one attempt. The logs are synthetic, in the emitters' own line shapes."""

from datetime import UTC, datetime, timedelta

import pytest

from gpu_attribution.engine.model.inputs import Tuning
from helpers.support import DAY, diagnose, findings, job, raised

START = datetime.fromisoformat(f"{DAY}T10:00:00Z").astimezone(UTC)
RESTART = "[default] Worker group FAILED. {}/3 attempts left; will restart worker group"
EXIT = "E0304 {}.100000 41 torch/distributed/elastic/multiprocessing/api.py:874] failed (exitcode: 1) local_rank: 0 (pid: 900) of binary: python"
FAILS = raised(3, "ValueError: bad batch")


def stamp(minute):
    return f"{START + timedelta(minutes=minute):%Y-%m-%d %H:%M:%S}"


def steps(first, last, at, save=None, every=30):
    """A step a minute, the first of them at minute `at`."""
    lines = []
    for step in range(first, last + 1):
        time = stamp(at + step - first)
        lines.append(
            f" [{time}] iteration {step:8}/ 1000 | elapsed time per iteration (ms): 60000.0 | lm loss: 2.5E+00 |"
        )
        if save and step % every == 0:
            lines += [line.format(step=step, time=time, short=time[11:]) for line in save]
    return lines


def training(lines, state="FAILED", end="12:00:00"):
    return diagnose({"job.toml": job(state, end), "slurm-77.out": lines}).training


MEGATRON = [
    "saving checkpoint at iteration {step:7} to /c in torch_dist format",
    "  successfully saved checkpoint from iteration {step:7} to /c [ t 1/1, p 1/1 ]",
    "    save-checkpoint ................................: (19000.00, 20000.00)",
]
SAVES = {
    "megatron": (MEGATRON, 20),
    "nemo": (
        [
            "[NeMo I {time} nemo_logging:393] Global Checkpoint Save : Rank: 0 : Iteration: {step} : Start time: 1.1s : Save duration: 4.500s",
            "[NeMo I {time} nemo_logging:393] Successfully saved checkpoint from iteration {step:7} to /c",
        ],
        4.5,
    ),
    "torchtitan": (
        8
        * [
            "[titan] {time},120 - root - INFO - Finished saving the checkpoint (or staging if async is enabled)in 12.40 seconds."
        ],
        12.4,
    ),
    "deepspeed": (8 * ["[{time},120] [INFO] [Torch] Checkpoint global_step{step} is ready now!"], None),
    "transformers": (["[INFO|trainer.py:3993] {time},120 >> Saving model checkpoint to /c/checkpoint-{step}"], None),
    "lightning": (["Epoch 0, global step {step}: 'val' reached 2.3 (best 2.3), saving model to '/c' as top 3"], None),
    "orbax": (
        [
            "I0304 {short}.111465 1404 async_checkpointer.py:1] Finished blocking save in 1.55 seconds.",
            *2
            * [
                "I0304 {short}.161501 1404 atomicity.py:8] Finished saving checkpoint (finalized tmp dir) to `/c/{step}`."
            ],
        ],
        1.55,
    ),
}


@pytest.mark.parametrize("emitter", SAVES)
def test_each_frameworks_checkpoints_are_counted_once(emitter):
    lines, stall = SAVES[emitter]
    found = training([steps(1, 110, 6, lines), FAILS])
    assert (found.checkpoints, found.checkpoint_interval_seconds, found.checkpoint_stall_seconds) == (3, 1800, stall)
    assert (found.startup_seconds, found.unsaved_seconds, found.idle_seconds) == (300, 1500, 240)
    assert found.goodput == round(1 - (300 + 1500 + 3 * (stall or 0)) / 7200, 4)


@pytest.mark.parametrize("emitter", ["megatron", "torchtitan"])
def test_more_checkpoints_than_an_event_keeps(emitter):
    found = training([steps(1, 110, 6, SAVES[emitter][0], every=2), FAILS])
    assert (found.checkpoints, found.checkpoint_interval_seconds) == (55, 120)


def test_a_save_that_the_job_died_in_does_not_count():
    found = training(
        [steps(1, 90, 6, SAVES["transformers"][0]), raised(0, "OSError: [Errno 28] No space left on device")]
    )
    assert (found.checkpoints, f"{found.last_checkpoint_time:%H:%M}") == (2, "11:05")


@pytest.mark.parametrize("emitter", SAVES)
def test_how_a_log_is_read_changes_nothing(emitter):
    saves = SAVES[emitter][0]
    lines = [steps(1, 40, 6, saves, 3), RESTART.format(3), steps(40, 99, 51, saves, 3), FAILS]
    files = {"job.toml": job(), "slurm-77.out": lines}
    tunings = (Tuning(), Tuning(chunk_bytes=700), Tuning(chunk_bytes=3000, storm_hits=1))
    assert len({diagnose(files, tuning=tuning).training for tuning in tunings}) == 1


def test_a_background_save_holds_the_step_that_it_names():
    late = "  successfully saved checkpoint from iteration      60 to /c"
    assert training([steps(1, 70, 6), late, steps(71, 110, 76), FAILS]).unsaved_seconds == 55 * 60


def test_without_checkpoint_lines_a_failures_goodput_is_not_guessed():
    found = training([steps(1, 110, 6), FAILS])
    assert (found.checkpoints, found.unsaved_seconds, found.goodput) == (0, None, None)


def test_an_earlier_attempts_checkpoints_are_not_this_ones():
    assert training([steps(1, 60, -200, MEGATRON), steps(61, 80, 6), FAILS]).checkpoints == 0


@pytest.mark.parametrize(
    "signs",
    [
        [FAILS, EXIT.format("10:46:00"), RESTART.format(3), RESTART.format(3)],
        [FAILS, EXIT.format("10:46:00")],
        [f"[{stamp(46)}.120000] rank={rank} term_ex: RankShouldRestart()" for rank in range(16)],
        ["[NestedRestarter] name=[InProcess] state=handling stage=starting"],
    ],
    ids=["announced", "at the default log level", "in process", "nested"],
)
def test_a_restart_inside_the_job_is_one_recovery_and_costs_the_pause_and_the_steps_done_again(signs):
    files = {"job.toml": job("COMPLETED", "12:00:00"), "slurm-77.out": [steps(1, 40, 6), *signs, steps(31, 90, 51)]}
    diagnosis = diagnose(files)
    assert (diagnosis.cause, diagnosis.training.recovered, diagnosis.training.recovery_seconds) == ("none", 1, 15 * 60)
    assert "fault.recovered" in findings(diagnosis)


def test_restarts_that_never_train_again_are_no_recovery():
    tries = [[FAILS, EXIT.format(f"10:5{left}:00"), RESTART.format(left)] for left in (3, 2, 1)]
    assert training([steps(1, 40, 6), *(part for each in tries for part in each), FAILS]).recovered == 0


def test_a_job_can_recover_twice_and_then_be_interrupted():
    lines = [steps(1, 20, 6), RESTART.format(3), steps(11, 30, 30), RESTART.format(2), steps(21, 60, 55), FAILS]
    diagnosis = diagnose({"job.toml": job(), "slurm-77.out": lines})
    assert (diagnosis.cause, diagnosis.training.recovered) == ("app.exception", 2)


def test_steps_flushed_after_a_crash_are_no_recovery():
    flushed = [f"step {step} loss 2.5" for step in range(1, 40)]
    assert training([flushed[:30], FAILS, EXIT.format("11:59:00"), flushed[30:]]) is None


def test_a_replica_that_drops_out_and_heals_is_one_recovery():
    lost = (
        f"{stamp(45.5)} [train_0:5c1e/0 - step 40] should_commit=False enough_replicas=True, errored=Connection closed"
    )
    heals = "{} [train_1:77ab/0 - step 0] healing required, fetching checkpoint metadata from address='a' max_step={}"
    lines = [heals.format(stamp(1), 0), steps(1, 40, 6), lost, steps(41, 50, 47), heals.format(stamp(56.5), 50)]
    found = training([*lines, steps(51, 100, 57)], "COMPLETED")
    assert ([each.kind for each in found.recoveries], found.recovery_seconds) == (["replica"], 60)
