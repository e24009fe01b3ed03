"""Cascades: which ranks only report a failure, which fault explains which error, and where it began."""

import re

import pytest

from helpers.builders.scenarios import ECC, EXCEPTION, KEY_ERROR, RETRIES, STALL, UNKNOWN, blames, run
from helpers.support import (
    BAD_ADDRESS,
    LINK_DOWN,
    OFF_THE_BUS,
    cancelled,
    diagnose,
    drained,
    job,
    kernel,
    launcher_summary,
    nccl,
    progress,
    raised,
    timeouts,
    verdict,
    xid,
)


class TestDownstream:
    @pytest.mark.parametrize(
        ("silent", "expected"), [({9}, [9]), ({4, 5, 6, 7}, [4, 5, 6, 7]), ({1, 6, 11}, []), (set(), [])]
    )
    def test_silence_is_a_hang_only_if_nearly_all_others_wait(self, silent, expected):
        diagnosis = run([progress(), timeouts(set(range(16)) - silent)])
        assert verdict(diagnosis) == ("app.hang" if expected else "unknown", [], expected, [])

    def test_and_only_if_the_world_size_is_known(self):
        assert verdict(diagnose({"out": timeouts([0, 1, 3])})) == UNKNOWN
        assert diagnose({"out": ["world_size=4", timeouts([0, 1, 3])]}).responsible_ranks == (2,)

    def test_a_hang_with_a_fault_beneath_is_that_fault(self):
        assert verdict(run([progress(), timeouts(set(range(16)) - {5})], ("12:00:00", "gpu-2", ECC))) == blames(
            "gpu.memory", "gpu-2"
        )

    def test_ranks_waiting_in_different_collectives(self):
        assert verdict(run([timeouts(range(15)), timeouts([15], operation="BROADCAST")])) == (
            "app.collective_mismatch",
            [],
            [15],
            [],
        )

    def test_without_sequence_numbers_a_mismatch_is_less_sure(self):
        lines = [*timeouts(range(15)), *timeouts([15], operation="BROADCAST")]
        diagnosis = run([re.sub(r"SeqNum=\d+, ", "", line) for line in lines])
        assert (diagnosis.cause, diagnosis.confidence, drained(diagnosis)) == ("app.collective_mismatch", "low", [])

    @pytest.mark.parametrize(
        ("code", "cause"), [(-11, "app.crash"), (-7, "app.crash"), (-6, "app.crash"), (-9, "unknown")]
    )
    def test_a_launcher_supplies_rank_and_signal(self, code, cause):
        assert verdict(run(launcher_summary("12:00:00", "gpu-2", 5, code))) == (cause, [], [5], [])

    @pytest.mark.parametrize(("lines", "ranks"), [(4, [5]), (1, [])])
    def test_a_summary_without_its_heading(self, lines, ranks):
        assert verdict(run(launcher_summary("12:00:00", "gpu-2", 5, -11)[-lines:])) == ("app.crash", [], ranks, [])

    def test_an_abort_by_the_watchdog_is_no_crash(self):
        assert verdict(run([*STALL, launcher_summary("12:10:05", "gpu-2", 5, -6)])) == UNKNOWN

    def test_an_srun_label_is_a_rank_only_where_srun_started_the_ranks(self):
        error = [f"2: {line}" for line in raised(None, "KeyError: 'x'")]
        assert run([error, "1: " + timeouts([4])[0]]).responsible_ranks == ()
        assert run([error, "4: " + timeouts([4])[0]]).responsible_ranks == (2,)

    def test_a_named_peer_is_a_lead_and_not_blamed(self):
        diagnosis = run([nccl("12:00:30", f"gpu-{node}", RETRIES) for node in (1, 3, 4)])
        assert verdict(diagnosis) == ("network.transport", [], [], [])
        assert [action.node for action in diagnosis.actions] == [None, "gpu-2"]

    def test_unknown_shows_the_lines_that_no_signature_knew(self):
        (symptom,) = run(
            ["INFO 0 errors so far", "FATAL: frobnicator 1 is wedged", "FATAL: frobnicator 2 is wedged"]
        ).symptoms
        assert [(line.line, line.text) for line in symptom.evidence] == [(3, "FATAL: frobnicator 2 is wedged")]


class TestDepthThenOrder:
    def test_a_fault_explains_only_its_own_node(self):
        out = [progress(), nccl("12:00:00", "gpu-4", "Cuda failure 'an illegal memory access was encountered'")]
        assert verdict(run(out, ("12:00:03", "gpu-4", ECC))) == blames("gpu.memory", "gpu-4")
        assert verdict(run(out, ("12:00:03", "gpu-2", ECC))) == ("app.cuda_error", [], [], [])

    @pytest.mark.parametrize(
        ("time", "expected"),
        [("11:59:50", blames("gpu.memory", "gpu-3")), ("12:00:10", blames("gpu.off_bus", "gpu-2"))],
    )
    def test_the_earlier_of_two_faults_wins(self, time, expected):
        assert verdict(run(STALL, ("12:00:00", "gpu-2", OFF_THE_BUS), (time, "gpu-3", ECC))) == expected

    def test_where_clocks_cannot_tell_each_is_drained(self):
        diagnosis = run(STALL, ("12:00:00", "gpu-2", OFF_THE_BUS), ("12:00:01", "gpu-3", ECC))
        assert (verdict(diagnosis), diagnosis.origin) == (("ambiguous", [], [], ["gpu-2", "gpu-3"]), None)
        assert [alternative.cause for alternative in diagnosis.alternatives] == ["gpu.off_bus", "gpu.memory"]

    def test_links_that_drop_on_many_nodes_at_once_blame_none(self):
        assert verdict(run(STALL, *(("12:00:00", f"gpu-{node}", LINK_DOWN) for node in (1, 2, 3)))) == (
            "network.link",
            [],
            [],
            [],
        )

    def test_storage_is_never_drained(self):
        assert verdict(run(STALL, ("12:01:00", "gpu-2", "nfs: server filer not responding, still trying"))) == (
            "storage.unavailable",
            [],
            [],
            [],
        )

    def test_the_node_that_prints_a_node_failure_is_not_the_lost_one(self):
        out = cancelled("12:05:00", "NODE FAILURE").replace("slurmstepd", "slurmstepd-gpu-1")
        assert verdict(run([out], state="NODE_FAIL")) == ("host.down", [], [], [None])

    def test_an_undated_error_came_before_the_jobs_end(self):
        assert verdict(run(raised(5, "KeyError: 'x'"), ("12:00:55", "gpu-3", OFF_THE_BUS), end="12:00:10")) == EXCEPTION

    def test_a_bug_and_a_fault_that_no_clock_orders(self):
        assert run(KEY_ERROR, ("12:00:03", "gpu-3", OFF_THE_BUS)).cause == "ambiguous"


class TestPlacement:
    ERROR = "RuntimeError: CUDA error: uncorrectable ECC error encountered"

    def test_a_node_assumed_from_a_rank_lowers_confidence(self):
        diagnosis = run(raised(5, self.ERROR))
        assert (verdict(diagnosis), diagnosis.confidence) == (blames("gpu.memory", "gpu-2", [5]), "medium")

    def test_no_node_is_assumed_once_the_logs_show_another_layout(self):
        assert verdict(run(["[rank 1] host=gpu-2", raised(5, self.ERROR)])) == ("gpu.memory", [], [5], [None])

    def test_the_logs_own_word_wins(self):
        assert verdict(run(["[rank 5] host=gpu-4", raised(5, self.ERROR)])) == blames("gpu.memory", "gpu-4", [5])

    def test_every_rank_failing_singles_out_none(self):
        assert run([raised(rank, "KeyError: 'x'") for rank in range(16)]).responsible_ranks == ()

    def test_kubernetes_nodes_are_cordoned(self):
        files = {"job.toml": job().replace("slurm", "kueue"), "syslog": [kernel("12:00:00", "gpu-2", OFF_THE_BUS)]}
        assert diagnose(files).actions[0].command == "kubectl cordon gpu-2"

    @pytest.mark.parametrize("name", ["gpu-1/slurm-77.out", "train-gpu-1.log"])
    def test_a_whole_jobs_log_kept_on_its_first_node(self, name):
        assert diagnose({"job.toml": job(), name: raised(9, self.ERROR)}).responsible_nodes == ("gpu-3",)

    def test_with_no_node_list_a_log_of_one_nodes_ranks_is_placed_by_its_path(self):
        assert diagnose({"node-04/train.log": raised(9, self.ERROR)}).responsible_nodes == ("node-04",)
        labelled = [f"{task}: {line}" for task in (0, 1) for line in timeouts([task])]
        assert diagnose({"node-04/train.log": [raised(9, self.ERROR), labelled]}).responsible_nodes == ()

    def test_an_undated_root_came_no_later_than_its_consequences(self):
        out = [
            progress(),
            raised(5, "KeyError: 'x'"),
            "2026-03-04 12:00:30 bye",
            launcher_summary("12:00:05", "gpu-2", 5, 1),
        ]
        assert f"{run(out).origin.time:%T}" == "12:00:05"

    def test_a_log_for_each_node_places_its_ranks(self):
        assert diagnose(
            {"job.toml": job(), "gpu-1.log": raised(9, self.ERROR), "gpu-2.log": "ok"}
        ).responsible_nodes == ("gpu-1",)

    @pytest.mark.parametrize(
        ("name", "host", "blamed"),
        [
            ("gpu-1/remote/messages", "gpu-77", ()),
            ("gpu-1-12/messages", "localhost", ()),
            ("gpu-1/messages", "ip-192-0-2-1", ("gpu-1",)),
        ],
    )
    def test_another_hosts_log_under_a_nodes_name(self, name, host, blamed):
        files = {"job.toml": job(), "out": STALL, name: [kernel("12:00:00", host, OFF_THE_BUS)]}
        assert diagnose(files).responsible_nodes == blamed

    def test_a_container_id_is_no_node(self):
        found = diagnose({"out": nccl("12:00:00", "a3f9c2d81b07", "NET/IB : Got async event : port error")})
        assert verdict(found) == ("network.link", [], [], [])


class TestWhatLogsBlur:
    def test_a_fault_that_is_reported_late_does_not_beat_an_earlier_error_that_it_cannot_produce(self):
        assert (
            verdict(run(KEY_ERROR, ("12:00:25", "gpu-4", xid(119, "Timeout waiting for RPC from GSP!")))) == EXCEPTION
        )

    def test_a_fast_clock_does_not_hide_the_fault_under_a_cuda_error(self):
        out = [progress(), raised(5, BAD_ADDRESS), launcher_summary("12:00:05", "gpu-2", 5, 1)]
        assert verdict(run(out, ("12:00:25", "gpu-2", OFF_THE_BUS))) == blames("gpu.off_bus", "gpu-2", [5])

    def test_steps_flushed_by_a_dying_process_are_no_recovery(self):
        out = [timeouts(range(16)), [f"step {step} loss 2.5" for step in range(40)]]
        assert verdict(run(out, ("12:00:00", "gpu-2", LINK_DOWN))) == blames("network.link", "gpu-2")

    def test_an_undated_fault_explains_an_exception_about_the_gpu(self):
        files = {
            "job.toml": job(),
            "out": raised(5, "AssertionError: no GPU found"),
            "gpu-2/dmesg": f"[ 1.000001] {OFF_THE_BUS}",
        }
        assert diagnose(files).cause == "gpu.off_bus"

    @pytest.mark.parametrize(("code", "cause"), [(-6, "app.crash"), (3, "unknown")])
    def test_the_one_worker_that_lost_no_peer_is_where_it_began(self, code, cause):
        victim = [
            raised(0, "RuntimeError: Connection closed by peer [192.0.2.2]:1"),
            launcher_summary("12:00:01", "gpu-1", 0, 1),
        ]
        assert verdict(run([*victim, launcher_summary("12:00:00", "gpu-2", 5, code)])) == (cause, [], [5], [])

    def test_an_oom_kill_takes_its_rank_from_the_launcher(self):
        kill = ("12:00:00", "gpu-2", "Memory cgroup out of memory: Killed process 900 (python)")
        assert verdict(run(launcher_summary("12:00:02", "gpu-2", 5, -9), kill)) == ("app.host_oom", [], [5], [])

    def test_a_failed_prolog_in_the_second_of_the_cancellation(self):
        out = ["2026-03-04 10:00:01 starting", "slurmstepd: error: Prolog failure on node gpu-2", cancelled("10:00:01")]
        assert verdict(run(out, state="CANCELLED", end="10:00:01")) == blames("scheduler.health_check", "gpu-2")

    def test_a_preemption_whose_grace_time_began_with_a_cancelled_step(self):
        out = [cancelled("12:00:00").replace("JOB 77", "STEP 77.0"), cancelled("12:10:00", "PREEMPTION")]
        assert diagnose({"out": out}).cause == "scheduler.preempted"
