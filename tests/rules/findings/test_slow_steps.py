"""Stragglers, and step times that rose. All logs here are synthetic."""

import json
import random

import pytest

from helpers.builders.speed_logs import START, megatron, nccl_test, on_speed, stamp, the_finding
from helpers.support import LINK_DOWN, diagnose, job, kernel

NODES = [f"gpu-{number}" for number in range(1, 5)]
PASSED = job("COMPLETED", end="23:00:00")


def passed(*lines, **files):
    return diagnose({"job.toml": PASSED, "slurm-77.out": list(lines), **files})


def noisy(seconds, count, spread=0.02, seed=1):
    rng = random.Random(seed)
    return [seconds * rng.lognormvariate(0, spread) for _ in range(count)]


def by_rank(compute, ranks=16, steps=30):
    """Every rank takes as long over a step, and says how much of that was its own work."""
    rng = random.Random(1)
    return [
        f"{stamp(2 * step)} [rank {rank}] step {step} loss 2.1 step_time=2.0 compute_time={compute(rank, step) * rng.gauss(1, 0.02):.3f}"
        for step in range(1, steps + 1)
        for rank in range(ranks)
    ]


def test_a_rise_is_placed_and_joined_with_what_a_node_logged_then():
    log = megatron(noisy(2, 3000) + noisy(2.6, 2000))
    syslog = [kernel("10:05:00", "gpu-3", "systemd: fine"), kernel("11:39:50", "gpu-3", LINK_DOWN)]
    finding = the_finding(passed(log, **{"gpu-3/syslog": syslog}), "perf.step_time_regression")
    assert finding.summary.startswith("Step time rose 30%, from 2 s to 2.6 s, between steps ")
    assert finding.nodes == ("gpu-3",)
    assert LINK_DOWN in finding.evidence[-1].text


@pytest.mark.parametrize(("time", "node"), [("10:20:00", "gpu-3"), ("11:39:50", "gpu-9")])
def test_a_fault_at_another_time_or_on_another_jobs_node_is_not_named(time, node):
    diagnosis = passed(megatron([2] * 3000 + [2.6] * 2000), **{f"{node}/syslog": [kernel(time, node, LINK_DOWN)]})
    assert on_speed(diagnosis) == [("perf.step_time_regression",)]


def test_a_metric_that_moved_at_that_moment_is_named():
    errors = [[START.timestamp() + time, str(900 * max(0, time - 5990))] for time in range(5700, 6300, 30)]
    labels = {"__name__": "DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", "Hostname": "gpu-2", "gpu": "1"}
    metrics = json.dumps(
        {"status": "success", "data": {"resultType": "matrix", "result": [{"metric": labels, "values": errors}]}}
    )
    diagnosis = passed(megatron([2] * 3000 + [2.6] * 2000), **{"metrics.json": metrics})
    assert the_finding(diagnosis, "perf.step_time_regression").nodes == ("gpu-2",)


def test_a_short_log_gives_the_exact_step():
    diagnosis = passed(megatron([40, 3, *noisy(2, 18), *noisy(2.4, 12)]))
    assert diagnosis.performance.slower_from_step == 21


def test_a_rise_after_a_restart_says_so():
    log = [*megatron([2] * 100), *megatron([3] * 100, first=81, at=400)]
    assert "started again" in the_finding(passed(log), "perf.step_time_regression").summary


def test_a_long_spell_that_passes_is_told_with_its_end():
    diagnosis = passed(megatron([2] * 100 + [3] * 100 + [2] * 100))
    assert "until step 201" in the_finding(diagnosis, "perf.step_time_regression").summary


def test_the_clock_shows_a_rise_where_no_line_states_a_time():
    times = [1.5 * step + max(0, step - 200) for step in range(400)]
    log = [f"{stamp(time)} step {step} loss 2.1" for step, time in enumerate(times)]
    assert on_speed(passed(log)) == [("perf.step_time_regression",)]


@pytest.mark.parametrize(
    "log",
    [
        megatron([90, 9, 5, 3, *noisy(2, 400)]),
        megatron([*noisy(2, 49), 60] * 8),
        megatron((noisy(2, 40) + noisy(2.6, 10)) * 6),
        megatron([*noisy(2, 300), 30, 30, 30]),
        megatron([1] * 100 + [2] * 100 + [4] * 100, batch=lambda step: 128 * 2 ** ((step - 1) // 100)),
        megatron(noisy(3, 100) + noisy(2, 100)),
        [f"{stamp(1.5 * step)} step {step} loss 2.1" for step in range(400)],
        [f"step {step} loss 2.1 step_time={1 + step // 50} tokens/s: 90,000" for step in range(100)],
        [*megatron([2] * 50), *(f"eval iter {step} loss 2.0 time 9.0" for step in range(20))],
        [f"step {step} loss 2.1 time: {2.0 * step}" for step in range(1, 100)],
        [*megatron([2] * 100), *megatron([5] * 100, at=300)],
        *(megatron(noisy(2, 60, spread=0.1, seed=seed)) for seed in range(5)),
    ],
    ids=[
        "warm-up",
        "checkpoints",
        "async-checkpoints",
        "last-steps",
        "batch-ramp",
        "faster",
        "whole-seconds",
        "longer-sequences",
        "evaluation",
        "time-since-the-start",
        "another-training",
        *"abcde",
    ],
)
def test_what_is_no_regression(log):
    assert on_speed(passed(log)) == []


def mlperf(name, seconds, step):
    return f':::MLLOG {{"key": "tracked_stats", "value": {{"{name}": {seconds}}}, "metadata": {{"step": {step}, "samples_count": 64}}}}'


@pytest.mark.parametrize("seconds", [0.5, 9])
@pytest.mark.parametrize(
    "evaluation",
    [
        lambda step, seconds: mlperf("validation_step_time", seconds, step),
        lambda step, seconds: f"step {step} val_loss 2.0 eval/step_time={seconds}",
        lambda step, seconds: f"2026-03-04 | INFO | Validation | step {step} loss 2.0 | time {seconds}",
        lambda step, seconds: f"INFO train: eval step {step} loss 2.0 time {seconds}",
    ],
)
def test_the_time_of_a_validation_step_is_no_step_time(evaluation, seconds):
    log = [mlperf("train_step_time", 2.0, step) for step in range(40)]
    log += [evaluation(step, seconds) for step in range(60)]
    log += [mlperf("train_step_time", 2.0, step) for step in range(40, 60)]
    diagnosis = passed(log)
    assert (on_speed(diagnosis), diagnosis.performance.step_seconds, diagnosis.performance.last_step) == ([], 2, 59)


def test_a_training_line_may_also_give_the_last_evaluation():
    log = [f"step {step} val_step_time=9.0 val_loss 3.0 loss 2.1 step_time=2.0" for step in range(20)]
    assert passed(log).performance.step_seconds == 2


def bar(label, done, total, seconds):
    return (
        f"{label}{100 * done // total:3}%|###| {done}/{total} [{seconds // 60:02}:{seconds % 60:02}<01:00,  1.00it/s]"
    )


@pytest.mark.parametrize("other", [None, "", "Validation: ", "Writing model shards: "])
def test_pauses_that_begin_halfway_are_no_part_of_a_bars_step_time(other):
    log, seconds = [], 0
    for step in range(1, 401):
        seconds += 1
        log.append(bar("", step, 400, seconds))
        if step > 150 and step % 20 == 0:
            seconds += 15
            log += [] if other is None else [bar(other, 7, 7, 15)]
    diagnosis = passed(log)
    assert (on_speed(diagnosis), diagnosis.performance.step_seconds) == ([], 1)


def test_an_evaluation_between_two_reports_is_no_part_of_their_step_time():
    log, seconds = [], 0
    for step in range(100, 4001, 100):
        seconds += 100
        log.append(f"{stamp(seconds)} step {step} loss 2.1")
        if step > 2000:
            seconds += 40
            log.append(f"{stamp(seconds)} step {step} val_loss 2.3")
    diagnosis = passed(log)
    assert (on_speed(diagnosis), diagnosis.performance.step_seconds) == ([], 1)


def test_a_slowdown_is_found_between_evaluations():
    log, seconds = [], 0
    for step in range(1, 201):
        seconds += (10 if step <= 100 else 50) + (300 if step % 20 == 1 else 0)
        log += [f"{stamp(seconds)} step {step} loss 2.1"] + [f"step {step} val_loss 2.3"] * (step % 20 == 0)
    assert "from 10 s to 50 s" in the_finding(passed(log), "perf.step_time_regression").summary


@pytest.mark.parametrize(
    "log",
    [
        [bar("Calculating FID activations: ", done, 9, 10 * done) for done in range(10)],
        [bar("", 45, 100, 0), bar("", 100, 100, 0)],
        [f"saved /ckpt/run-step={step}-consumed_samples=9.0.ckpt" for step in (500, 1000)],
        ["Namespace(a=None, b=False, c=True, d=None, e=None, train_iters=9000, lr=0.1)"],
    ],
)
def test_what_is_no_training_step(log):
    assert passed(log).performance is None


def test_a_rise_that_lasts_a_few_seconds_is_no_regression():
    assert on_speed(passed(megatron([0.27] * 15 + [0.33] * 9))) == []
    assert on_speed(passed(megatron([0.27] * 150 + [0.33] * 90))) == [("perf.step_time_regression",)]


def test_one_slow_gpu_names_its_node():
    finding = the_finding(passed(by_rank(lambda rank, _: 1.9 if rank == 9 else 1.4)), "perf.straggler")
    assert finding.nodes == ("gpu-3",)
    assert "[rank 9]" in finding.evidence[0].text
    assert "usual order of ranks" in finding.summary


def test_a_straggler_among_many_ranks_in_one_log():
    log = by_rank(lambda rank, _: 1.9 if rank == 201 else 1.4, ranks=256, steps=40)
    diagnosis = diagnose({"job.toml": job("COMPLETED", nodes="gpu-[1-64]"), "slurm-77.out": log})
    assert on_speed(diagnosis) == [("perf.straggler", "gpu-51")]


def test_a_straggler_among_logs_of_one_node_each():
    logs = {f"{node}/train.log": megatron(noisy(2.8 if node == "gpu-2" else 2, 40)) for node in NODES}
    assert on_speed(diagnose({"job.toml": PASSED, **logs})) == [("perf.straggler", "gpu-2")]


@pytest.mark.parametrize(
    "compute",
    [
        lambda rank, step: 1.4,
        lambda rank, step: 1.9 if rank == step % 16 else 1.4,
        lambda rank, step: 1.9 if rank == 5 and step < 4 else 1.4,
        lambda rank, step: 1.9 if rank >= 8 else 1.4,
        lambda rank, step: 1.0 if rank < 4 else 1.4,
        lambda rank, step: 0.05 if rank == 5 else 0.01,
    ],
    ids=["equal", "by-turns", "slow-start", "half-of-them", "one-is-faster", "negligible"],
)
def test_what_is_no_straggler(compute):
    assert on_speed(passed(by_rank(compute))) == []


def test_megatrons_own_reports():
    def reports(slowest, least):
        return [
            f"[{stamp(step)}] | MnRtt/Rnk: 3453.08ms/8 | MnEtpt/Rnk: {least + step}.02TF/{slowest(step)} | MxEtpt/Rnk: 600.32TF/8"
            for step in range(8)
        ]

    assert on_speed(passed(reports(lambda _: 13, 400))) == [("perf.straggler", "gpu-4")]
    assert on_speed(passed(reports(lambda _: 13, 580))) == []
    assert on_speed(passed(reports(lambda step: 2 * step, 400))) == []


@pytest.mark.parametrize(
    ("runs", "named"),
    [
        ({"1": 470, "2": 468, "3": 300, "4": 473}, ["gpu-3"]),
        ({"1": 470, "2": 468, "3": 455, "4": 473}, []),
        ({"1": 470, "2": 300}, []),
        ({"12": 370, "13": 200, "23": 205, "14": 372, "34": 198}, ["gpu-3"]),
        ({"12": 370, "34": 200}, []),
        ({"12": 370, "34": 371, "13": 200}, []),
    ],
    ids=["alone", "alike", "no-peers", "pairs", "either-of-a-pair", "the-path-between"],
)
def test_nccl_tests_on_different_nodes(runs, named):
    logs = {f"test-{key}.log": nccl_test([f"gpu-{number}" for number in key], bus) for key, bus in runs.items()}
    assert on_speed(diagnose(logs)) == [("perf.straggler", node) for node in named]
