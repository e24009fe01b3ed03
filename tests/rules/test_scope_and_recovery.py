"""Scope, recovery and teardown: faults that are another job's, that the job survived, or that followed its end."""

import pytest

from helpers.builders.scenarios import ECC, EXCEPTION, KEY_ERROR, RETRIES, STALL, UNKNOWN, blames, run
from helpers.support import (
    LINK_DOWN,
    OFF_THE_BUS,
    cancelled,
    diagnose,
    findings,
    job,
    launcher_summary,
    nccl,
    progress,
    raised,
    timeouts,
    verdict,
    xid,
)


class TestScope:
    @pytest.mark.parametrize(("time", "node"), [("09:59:00", "gpu-2"), ("12:12:01", "gpu-2"), ("12:00:00", "gpu-5")])
    def test_a_fault_out_of_scope_is_a_finding(self, time, node):
        diagnosis = run(timeouts(range(16)), (time, node, OFF_THE_BUS))
        assert (verdict(diagnosis), findings(diagnosis)) == (UNKNOWN, ["fault.out_of_scope"])

    def test_an_undated_fault_counts_with_lower_confidence(self):
        diagnosis = diagnose({"job.toml": job(), "out": STALL, "gpu-2/dmesg": f"[ 12.000001] {OFF_THE_BUS}"})
        assert (verdict(diagnosis), diagnosis.confidence) == (blames("gpu.off_bus", "gpu-2"), "medium")

    def test_an_undated_fault_loses_to_an_error_that_it_cannot_produce(self):
        diagnosis = diagnose({"job.toml": job(), "out": KEY_ERROR, "gpu-2/dmesg": f"[ 12.000001] {OFF_THE_BUS}"})
        assert (verdict(diagnosis), diagnosis.alternatives[0].cause) == (EXCEPTION, "gpu.off_bus")

    @pytest.mark.parametrize(("owner", "cause"), [(77, "app.host_oom"), (78, "unknown")])
    def test_an_oom_kill_is_told_by_its_cgroup(self, owner, cause):
        cgroup = f"oom-kill:constraint=CONSTRAINT_MEMCG,task_memcg=/slurm/uid_1/job_{owner}/step_0,task=python,pid=9"
        kill = "Memory cgroup out of memory: Killed process 9 (python)"
        assert run(STALL, ("12:00:00", "gpu-2", cgroup), ("12:00:00", "gpu-2", kill)).cause == cause

    @pytest.mark.parametrize(("pid", "cause"), [(500, "app.cuda_error"), (999, "unknown")])
    def test_a_programs_xid_is_told_by_its_pid(self, pid, cause):
        out = [*STALL, nccl("12:10:01", "gpu-2", "Connection closed by remote peer gpu-1<1>", pid=500)]
        assert run(out, ("12:00:00", "gpu-2", xid(31, f"pid={pid}, name=python, Ch 8"))).cause == cause

    @pytest.mark.parametrize(("gpu", "cause"), [("0000:3b:00", "gpu.off_bus"), ("0000:9b:00", "unknown")])
    def test_a_neighbours_gpu_is_told_by_its_address(self, gpu, cause):
        inits = [
            f"gpu-2:{pid}:1 [0] NCCL INFO comm 0x1 rank 0 nranks 16 cudaDev 0 busId {bus}000 - Init COMPLETE"
            for pid, bus in enumerate(("19", "2a", "3b", "4c"))
        ]
        assert run([inits, *STALL], ("12:00:00", "gpu-2", xid(79, gpu=gpu))).cause == cause

    def test_a_daemons_traceback_is_not_the_jobs(self):
        syslog = [
            f"Mar  4 12:00:00 gpu-2 backup[9]: {line}"
            for line in raised(None, "OSError: [Errno 28] No space left on device")
        ]
        assert verdict(diagnose({"job.toml": job(), "out": STALL, "syslog": syslog})) == UNKNOWN

    def test_with_no_window_the_jobs_own_log_dates_it(self):
        old = f"2026-03-01T12:00:00+00:00 gpu-2 kernel: {OFF_THE_BUS}"
        assert verdict(diagnose({"out": [progress(), "FATAL: gave up"], "syslog": old})) == UNKNOWN

    def test_a_logged_prompt_is_no_error(self):
        assert (
            verdict(run(['{"prompt": "What is CUDA error: uncorrectable ECC error encountered?"}', *KEY_ERROR]))
            == EXCEPTION
        )


class TestRecovery:
    def test_a_survived_fault_is_a_finding(self):
        diagnosis = run(KEY_ERROR, ("11:00:00", "gpu-2", ECC))
        assert (verdict(diagnosis), findings(diagnosis)) == (EXCEPTION, ["fault.survived"])

    def test_a_fault_that_returns_is_dated_by_its_return(self):
        diagnosis = run(STALL, *((time, "gpu-2", LINK_DOWN) for time in ("10:20:00", "12:00:00", "12:02:00")))
        assert (diagnosis.cause, f"{diagnosis.origin.time:%R}") == ("network.link", "12:00")

    def test_a_watchdog_dates_the_stall_when_no_progress_was_logged(self):
        assert verdict(run(timeouts(range(16)), ("11:00:00", "gpu-2", LINK_DOWN))) == UNKNOWN

    def test_a_short_flap_explains_retries_but_not_an_exception(self):
        flap = ("11:59:50", "gpu-2", LINK_DOWN), ("11:59:54", "gpu-2", LINK_DOWN.replace("down", "up"))
        assert verdict(run(KEY_ERROR, *flap)) == EXCEPTION
        assert verdict(run([progress(), nccl("12:00:20", "gpu-1", RETRIES)], *flap)) == blames("network.link", "gpu-2")

    def test_a_port_that_is_down_at_boot_is_no_fault(self):
        dmesg = ["[ 9.000001] mlx5_core 0000:03:00.0: firmware version: 28.39.1002", f"[ 40.000001] {LINK_DOWN}"]
        assert verdict(diagnose({"job.toml": job(), "out": STALL, "gpu-2/dmesg": dmesg})) == UNKNOWN

    def test_another_ranks_buffered_progress_is_no_recovery(self):
        assert verdict(run([raised(5, "KeyError: 'x'"), [f"step {step} loss 2.5" for step in range(40)]])) == EXCEPTION

    def test_an_error_before_an_in_job_restart_was_survived(self):
        assert (
            verdict(run([raised(5, "KeyError: 'x'"), launcher_summary("10:02:00", "gpu-2", 5, 1), *STALL])) == UNKNOWN
        )

    def test_progress_after_a_kill_is_no_recovery(self):
        out = [
            progress(),
            cancelled("12:00:00", "PREEMPTION"),
            [f"2026-03-04 12:00:{second} step {second} loss 2.5" for second in (25, 40)],
        ]
        assert diagnose({"out": out}).cause == "scheduler.preempted"

    @pytest.mark.parametrize(
        "noise",
        [
            "UserWarning: ImportError: No module named apex",
            "run.sh: line 2: nvcc: command not found",
            "WARNING libfoo.so: cannot open shared object file",
        ],
    )
    def test_what_a_program_shrugged_off_is_no_cause(self, noise):
        assert verdict(run([noise, timeouts(range(16))])) == UNKNOWN

    def test_a_script_that_hides_a_failed_last_step(self):
        diagnosis = run([*KEY_ERROR, "srun: error: gpu-2: task 1: Exited with exit code 1"], state="COMPLETED")
        assert (verdict(diagnosis), diagnosis.terminal_state) == (EXCEPTION, "fail")

    def test_a_fault_hours_before_an_error_that_it_cannot_produce(self):
        assert (
            verdict(run(["2026-03-04 11:00:00 saved a shard", raised(5, "KeyError: 'x'")], ("10:05:00", "gpu-3", ECC)))
            == EXCEPTION
        )

    @pytest.mark.parametrize(
        ("then", "cause"),
        [("KeyError: 'x'", "app.exception"), ("RuntimeError: No CUDA GPUs are available", "gpu.memory")],
    )
    def test_a_failure_before_a_restart_counts_only_if_it_explains_the_next(self, then, cause):
        first = raised(5, "RuntimeError: CUDA error: uncorrectable ECC error encountered")
        assert (
            run([first, "Worker group FAILED. 2/3 attempts left; will restart worker group", raised(5, then)]).cause
            == cause
        )

    def test_a_dead_ranks_error_stands_though_buffered_steps_follow(self):
        out = [
            raised(5, "torch.OutOfMemoryError: CUDA out of memory."),
            [f"step {step} loss 2.5" for step in range(40)],
        ]
        assert verdict(run([*out, timeouts(set(range(16)) - {5})])) == ("app.gpu_oom", [], [5], [])

    def test_a_rank_that_keeps_raising_is_catching(self):
        caught = [
            line for step in range(9) for line in (*raised(1, f"ValueError: sample {step}a"), f"step {step} loss 2.5")
        ]
        assert verdict(run([caught, raised(5, "torch.OutOfMemoryError: CUDA out of memory.")])) == (
            "app.gpu_oom",
            [],
            [5],
            [],
        )

    def test_a_flap_elsewhere_does_not_explain_one_silent_rank(self):
        flap = ("11:59:50", "gpu-3", LINK_DOWN), ("11:59:54", "gpu-3", LINK_DOWN.replace("down", "up"))
        assert verdict(run([progress(), timeouts(set(range(16)) - {5})], *flap)) == ("app.hang", [], [5], [])


class TestTeardown:
    def test_a_fault_after_the_kill_is_not_drained(self):
        diagnosis = run(
            [progress(), cancelled("12:00:00", "TIME LIMIT")],
            ("12:00:05", "gpu-2", OFF_THE_BUS),
            state="TIMEOUT",
            end="12:00:30",
        )
        assert (verdict(diagnosis), findings(diagnosis)) == (
            ("scheduler.time_limit", [], [], []),
            ["fault.after_failure"],
        )

    def test_a_time_limit_that_ends_a_stalled_job_is_not_the_cause(self):
        diagnosis = run(
            [progress(), cancelled("14:00:00", "TIME LIMIT")],
            ("12:00:00", "gpu-2", OFF_THE_BUS),
            state="TIMEOUT",
            end="14:00:00",
        )
        assert (verdict(diagnosis), diagnosis.terminal_state) == (blames("gpu.off_bus", "gpu-2"), "timeout")

    def test_nor_if_only_timeouts_show_the_stall(self):
        assert verdict(run([*STALL, cancelled("14:00:00", "TIME LIMIT")], state="TIMEOUT", end="14:00:00")) == UNKNOWN

    def test_silence_before_a_time_limit_is_a_finding(self):
        diagnosis = run([progress(), cancelled("14:00:00", "TIME LIMIT")], state="TIMEOUT", end="14:00:00")
        assert (diagnosis.cause, findings(diagnosis)) == ("scheduler.time_limit", ["job.stalled"])

    def test_a_fault_after_the_launcher_gave_up(self):
        assert (
            verdict(run([*KEY_ERROR, launcher_summary("12:00:05", "gpu-2", 5, 1)], ("12:00:20", "gpu-2", OFF_THE_BUS)))
            == EXCEPTION
        )

    def test_a_fault_cannot_begin_a_stall_that_is_under_way(self):
        assert verdict(run(STALL, ("12:07:00", "gpu-2", LINK_DOWN))) == UNKNOWN


@pytest.mark.parametrize("routine", [[], ["cleaning up scratch"] * 80])
class TestRoutineLinesAtTheEnd:
    def test_do_not_hide_a_failed_last_step(self, routine):
        out = [*KEY_ERROR, "srun: error: gpu-2: task 1: Exited with exit code 1", routine]
        assert verdict(run(out, state="COMPLETED")) == EXCEPTION

    def test_do_not_let_an_undated_fault_beat_the_time_limit_of_a_job_that_was_training(self, routine):
        out = [[f"step {step} loss 2.5" for step in range(9)], routine, cancelled("12:11:00", "TIME LIMIT")]
        diagnosis = diagnose({"job.toml": job("TIMEOUT"), "out": out, "gpu-2/dmesg": f"[ 1.000001] {OFF_THE_BUS}"})
        assert verdict(diagnosis) == ("scheduler.time_limit", [], [], [])
        assert diagnosis.alternatives[0].cause == "gpu.off_bus"
