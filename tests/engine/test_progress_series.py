"""The sampled series of steps. All logs here are synthetic."""

from itertools import pairwise

import pytest

from gpu_attribution.engine.model.inputs import Tuning
from gpu_attribution.rules.findings.steps import training_steps
from gpu_attribution.rules.parsers import progress_lines
from helpers.builders.speed_logs import START, megatron, stamp, timeline
from helpers.support import diagnose

CHATTER = ["gpu-1:70:91 [0] NCCL INFO Trees [0] 1/-1/-1->0->-1"] * 4000
# A pause after step 7,001, and a restart from step 11,900 after step 12,345.
LONG = [
    *CHATTER,
    *megatron([2] * 7001),
    *megatron([2] * 5344, first=7002, at=14_600),
    *CHATTER,
    *megatron([2] * 8000, first=11_901, at=26_000),
]


def test_a_short_log_is_kept_whole():
    steps = training_steps(timeline({"log": ["starting", *megatron([1.5] * 200)]}))
    assert [(step.number, step.at.line, step.seconds) for step in steps] == [(n, n + 1, 1.5) for n in range(1, 201)]


def test_a_long_log_keeps_its_ends_its_pause_and_its_restart():
    steps = training_steps(timeline({"log": LONG}))
    numbers = [step.number for step in steps]
    assert 200 < len(steps) < 700
    assert (numbers[0], numbers[-1]) == (1, 19_900)
    assert {(7001, 7002), (12_345, 11_901)} <= set(pairwise(numbers))
    assert max(after - before for before, after in pairwise(numbers)) < 150
    assert all(LONG[step.at.line - 1].strip() == step.at.text for step in steps)


@pytest.mark.parametrize("size", [30_011, 1_000_000])
def test_the_size_of_chunks_changes_nothing(size):
    whole, cut = (timeline({"log": LONG}, tuning).sources[0].samples for tuning in (None, Tuning(chunk_bytes=size)))
    assert cut == whole


def test_most_logs_of_many_keep_few_samples_whatever_their_order():
    logs = {f"rank-{rank:02}.log": megatron([1] * 100) for rank in range(20)}
    one, other = (timeline(dict(order(logs.items()))).sources for order in (list, reversed))
    assert [source.samples for source in one] == [source.samples for source in other]
    assert [len(source.samples) == 100 for source in one] == [True] * 16 + [False] * 4
    assert all(len(source.samples) <= 17 for source in one[16:])


def test_a_rank_whose_output_comes_late_is_no_restart():
    def lines(rank, numbers):
        return [f"{stamp(number)} INFO [rank {rank}] step {number} loss 2.1" for number in numbers]

    log = [*lines(0, range(1, 6)), *lines(1, range(1, 11)), *lines(0, range(6, 11))]
    assert [step.number for step in training_steps(timeline({"log": log}))] == list(range(1, 11))


@pytest.mark.parametrize(
    ("line", "evaluates"),
    [
        ("Validation DataLoader 0:  40%|####  | 4/10 [00:02<00:03,  2.00it/s]", True),
        ("I0105 16:00:39.451247 1406 trainer.py:501] eval step 4 loss 2.0", True),
        ("gpu-test-1: test_run.py step 4 loss 2.0", False),
        ("step 4, val loss 2.1, train loss 2.0", False),
    ],
)
def test_evaluation_is_told_from_training(line, evaluates):
    assert progress_lines.is_other_work(line) == evaluates


def test_the_diagnosis_holds_the_pace_and_the_last_step():
    performance = diagnose({"train.log": megatron([30] + [2] * 50)}).performance
    assert (performance.step_seconds, performance.first_step, performance.last_step) == (2, 1, 51)
    assert (performance.last_progress_time - START).total_seconds() == 130


def test_without_a_stated_time_the_clock_gives_the_pace():
    log = [f"[titan] {stamp(3 * n)},120 - root - INFO - step: {n}  loss:  7.1  tps: 5,120" for n in range(10, 99, 10)]
    assert diagnose({"train.log": log}).performance.step_seconds == 3


@pytest.mark.parametrize(
    ("line", "seconds"),
    [
        ("iteration 5/ 10 | elapsed time per iteration (ms): 2001.0 | lm loss: 2.9E+00 |", 2.001),
        ("Training epoch 0, iteration 17/99 | reduced_train_loss: 11.03 | train_step_timing in s: 12.64", 12.64),
        ("Epoch 0: :  47%|#  | 7/15 [06:19<07:13, global_step=5.000, train_step_timing in s=49.50]", 49.5),
        ("iter 835: loss 1.5455, time 4401.00ms, mfu 31.2%", 4.401),
        ("step    12 | loss: 9.1 | lr 6.0e-04 | norm: 1.2 | dt: 250.00ms | tok/sec: 131072", 0.25),
        ("completed step: 7, seconds: 1.250, TFLOP/s/device: 410.1, loss: 9.9", 1.25),
        (" 12%|#2        | 120/1000 [02:00<14:40,  4.00it/s]", 0.25),
        (" 12%|#2        | 120/1000 [02:00<14:40,  2.50s/it]", 2.5),
        ("Epoch: [3][ 20/500]\tTime  0.310 ( 0.350)\tData  0.001 ( 0.020)\tLoss 2.1e+00", 0.31),
        ("Epoch(train) [3][50/900]  lr: 1.0e-04  eta: 1:02:03  time: 0.5120  data_time: 0.0100  loss: 1.2", 0.512),
        ("step=40 loss=2.3 step_time_ms=820", 0.82),
        ("{'step': 40, 'loss': 2.3, 'step_time': 1.5}", 1.5),
        ("step 40 loss 2.3 data_time: 0.2", None),
        ("step 40 loss 2.3, time: 10:04:11", None),
        ("step 40 loss 2.3 | elapsed time: 812.4", None),
    ],
)
def test_the_step_time_that_a_line_states(line, seconds):
    assert progress_lines.step_seconds(line) == seconds
