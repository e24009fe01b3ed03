"""Each rank's ending, and the rules that compare them. All lines are synthetic."""

import pytest

from gpu_attribution.blueprint.diagnosis.from_files import analyse_files
from gpu_attribution.rules.correlation.endings import endings
from helpers.builders.scenarios import UNKNOWN, run
from helpers.support import DAY, diagnose, launcher_summary, raised, ruleset, timeouts, verdict, write

LOST = "torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error"
NO_ID = (
    "torch.distributed.DistBackendError: [1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via "
    "c10d key-value store by key '0', but store->get('0') got error: wait timeout after 600000ms"
)
MISMATCH = "app.collective_mismatch"


def started(world, per_node=2):
    return [f"rank {rank} of {world} on gpu-{rank // per_node + 1}" for rank in range(world)]


def entry(time, node, rank, code):
    """An entry of torchrun's summary, other than the first failure."""
    return [line.replace("900", "901") for line in ("Failures:", *launcher_summary(time, node, rank, code)[2:])]


def said(rank, time, text):
    return f"[rank{rank}]:[E304 {time}.123456789 ProcessGroupNCCL.cpp:632] {text}"


def lost(rank, time="12:00:00"):
    return said(rank, time, LOST)


def timed_out(rank, group, member, size=64, time="12:10:00"):
    line = timeouts([member], time)[0].replace(f"[rank{member}]", f"[rank{rank}]").replace("In=64", f"In={size}")
    counts = "failure detected by watchdog at work sequence id: 431 PG status: last enqueued work: 431"
    return [line, said(rank, time, f"[PG ID 1 PG GUID {group} Rank {member}]  {counts}, last completed work: 430")]


def observed(rank, counts=-1):
    text = f"Received a dump signal. Last enqueued NCCL work: {counts}, last completed NCCL work: {counts}."
    return said(rank, "12:10:01", f"[PG ID 0 PG GUID 0 Rank {rank}] {text}")


def ranks_in(*lines):
    return list(diagnose({"out": [f"{DAY} 11:00:00 starting", *lines]}).responsible_ranks)


def test_each_rank_has_one_ending(tmp_path):
    lines = [
        "[rank0]: [default] worker group successfully finished.",
        raised(1, "KeyError: 'x'"),
        lost(3),
        launcher_summary("12:00:01", "gpu-2", 2, -11),
        launcher_summary("12:00:01", "gpu-3", 3, -6),
        entry("12:00:01", "gpu-3", 4, -15),
    ]
    job = analyse_files([write(tmp_path, {"out": lines})], ruleset()).timeline
    kinds = [endings(job).of(rank).kind for rank in range(6)]
    assert kinds == ["finished", "raised", "signalled", "aborted", "stopped", "silent"]


class TestLaunchersSummaries:
    def test_a_victim_that_exited_first_does_not_hide_a_killed_rank(self):
        out = [lost(4), entry("12:00:01", "gpu-2", 5, -9), launcher_summary("12:00:01", "gpu-2", 4, 1)]
        assert verdict(run(out)) == ("unknown", [], [5], [])

    @pytest.mark.parametrize(("first", "time"), [(lost(4), "12:00:31"), ("", "12:00:01")])
    def test_the_launchers_own_sigkill_names_nobody(self, first, time):
        assert (
            5 not in verdict(run([first, entry(time, "gpu-2", 5, -9), launcher_summary("12:00:01", "gpu-2", 4, 1)]))[2]
        )

    @pytest.mark.parametrize("order", [list, reversed])
    def test_a_later_launcher_does_not_hide_an_earlier_one(self, order):
        summaries = [launcher_summary("12:00:01", "gpu-2", 5, -9), launcher_summary("12:01:01", "gpu-1", 0, -6)]
        assert verdict(run([lost(0), *order(summaries)])) == ("unknown", [], [5], [])

    def test_a_rank_that_alone_got_sigterm_is_named_unless_a_launcher_was_told_to_stop(self):
        out = [lost(0), launcher_summary("12:00:01", "gpu-2", 5, -15)]
        assert verdict(run(out)) == ("unknown", [], [5], [])
        assert verdict(run([*out, "Received 15 death signal, shutting down workers"])) == UNKNOWN
        assert verdict(run([*out, launcher_summary("12:00:01", "gpu-3", 9, -15)])) == UNKNOWN

    def test_an_abort_before_any_timeout_is_a_crash(self):
        out = [lost(0), launcher_summary("12:00:01", "gpu-2", 5, -6), timeouts([1])]
        assert verdict(run(out)) == ("app.crash", [], [5], [])


class TestTheSameError:
    def test_ranks_that_were_stopped_before_they_could_raise_do_not_single_out_the_rest(self):
        assert ranks_in(raised(0, "KeyError: 'x'"), entry("12:00:01", "gpu-2", 3, -15)) == [0]
        assert ranks_in(*(raised(rank, "KeyError: 'x'") for rank in range(3)), entry("12:00:01", "gpu-2", 3, -15)) == []

    def test_ranks_that_another_waited_for_are_named(self):
        assert ranks_in(*(raised(rank, "KeyError: 'x'") for rank in range(3)), lost(3)) == [0, 1, 2]

    def test_one_nodes_ranks_make_it_the_origin(self):
        diagnosis = diagnose({"out": [started(4), *(raised(rank, "KeyError: 'x'") for rank in (2, 3))]})
        assert (verdict(diagnosis), diagnosis.origin.node) == (("app.exception", [], [2, 3], []), "gpu-2")

    @pytest.mark.parametrize(("later", "origin"), [("12:10:00", "gpu-2"), ("12:00:02", None)])
    def test_without_labels_it_is_the_node_whose_launcher_failed_with_the_error(self, later, origin):
        error = raised(None, "ModuleNotFoundError: No module named 'x'")
        out = [error, error, launcher_summary("12:00:01", "gpu-2", 4, 1), launcher_summary(later, "gpu-1", 0, 1)]
        diagnosis = run(out)
        assert (verdict(diagnosis), diagnosis.origin.node) == (("app.environment", [], [], []), origin)


class TestRanksThatDidNotWait:
    STOP = launcher_summary("12:11:01", "gpu-1", 0, -6)

    def test_two_ranks_of_a_mesh_that_only_observed_the_dump_signal(self):
        out = [started(4), timed_out(0, 1, 0), timed_out(3, 2, 1), observed(1), observed(2)]
        assert ranks_in(*out, self.STOP) == [1, 2]
        # Stopped at once, they had no time to say that they were waiting too.
        assert ranks_in(*out, launcher_summary("12:10:02", "gpu-1", 0, -6)) == []

    def test_a_node_that_froze(self):
        assert ranks_in(started(4), timeouts([0, 1]), self.STOP) == [2, 3]
        assert ranks_in(started(4), timeouts([0, 1]), f"{DAY} 12:11:00 still waiting") == [2, 3]
        assert ranks_in(started(4), timeouts([0, 1])) == []
        assert ranks_in("world_size=4", timeouts([0, 1]), self.STOP) == []

    def test_a_rank_that_arrives_after_the_others_gave_up(self):
        waiting = [timed_out(rank, 0, rank) for rank in (0, 1, 3)]
        assert ranks_in(*waiting, observed(2, 430), timed_out(2, 0, 2, time="12:20:30")) == [2]

    def test_the_traceback_of_a_rank_that_blocked_in_its_clean_up(self):
        diagnosis = diagnose({"out": [started(2), timeouts([0]), raised(1, "ValueError: bad batch"), self.STOP]})
        assert verdict(diagnosis) == ("app.exception", [], [1], [])

    def test_the_first_rank_of_a_group_never_sets_up_its_communicator(self):
        diagnosis = diagnose({"out": [started(4), *(raised(rank, NO_ID) for rank in (1, 2, 3))]})
        assert verdict(diagnosis) == ("app.hang", [], [0], [])

    def test_peers_that_are_lost_while_the_job_is_stopped_name_nobody(self):
        stop = "W0304 11:59:55.100000 41 api.py:1] Received 15 death signal, shutting down workers"
        assert ranks_in(started(4), [lost(rank) for rank in range(3)]) == [3]
        assert ranks_in(started(4), stop, [lost(rank) for rank in range(3)]) == []

    def test_a_rank_that_had_to_be_stopped_is_not_the_peer_that_was_lost(self):
        summary = [entry("12:00:01", "gpu-1", 1, -15), launcher_summary("12:00:01", "gpu-1", 0, 1)]
        assert ranks_in(started(4), lost(0), lost(2), *summary) == [3]

    def test_an_allocation_by_the_garbage_of_an_aborted_collective_is_not_the_cause(self):
        error = raised(1, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 131072.00 GiB.")
        assert verdict(diagnose({"out": [started(4), timeouts([1, 2, 3]), error]})) == ("app.hang", [], [0], [])
        assert verdict(diagnose({"out": [started(4), error, timeouts([0, 2, 3])]})) == ("app.gpu_oom", [], [1], [])

    def test_the_rank_that_holds_the_debug_barrier_never_arrives(self):
        error = [
            "RuntimeError: ProcessGroupWrapper: Monitored Barrier encountered error running collective: x. Error: ",
            "Rank 1 successfully reached monitoredBarrier, but received errors while waiting for send/recv from rank 0.",
            "[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 600000ms for recv operation to complete",
        ]
        out = [[*raised(rank, error[0]), *(f"[rank{rank}]: {line}" for line in error[1:])] for rank in (1, 2, 3)]
        assert verdict(diagnose({"out": [started(4), *out]})) == ("app.hang", [], [0], [])

    def test_a_barrier_in_a_subgroup_numbers_the_absent_rank_within_it(self):
        error = "RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 600000 ms"
        assert ranks_in(started(4), *(raised(rank, error) for rank in (0, 1, 2))) == [3]
        assert ranks_in(started(4), raised(2, error)) == []


def desync(rank, *lines):
    heading = ["\t - To our best knowledge, the lagging/dead/mismatched ranks that caused the desync are:"]
    return [said(rank, "12:10:00", "Rank 0"), "\t - [0] Timeout at collective: ALLREDUCE, #431", *heading, *lines]


def snapshot(**calls):
    lines = (f"\t     {ranks} started {operation}" for operation, ranks in calls.items())
    return ["\t - Snapshot of ranks' latest states:", "\t   #431 started ranks:", *lines]


def fingerprints(rank, member, own, other, theirs):
    call = "CollectiveFingerPrint(SequenceNumber=9, OpType=ALLREDUCE, TensorShape=[{}], TensorDtypes=Float)"
    calls = (f"Rank {who} is running collective: {call.format(size)}" for who, size in ((member, own), (other, theirs)))
    return raised(rank, "RuntimeError: Detected mismatch between collectives on ranks. " + ", but ".join(calls))


class TestMismatches:
    def test_the_desync_report_names_the_minority(self):
        report = desync(0, *snapshot(BROADCAST=[2], ALLREDUCE=[0, 1, 3]))
        assert verdict(diagnose({"out": [timeouts([0]), report]})) == (MISMATCH, [], [2], [])

    def test_a_desync_report_of_equal_calls_shows_nothing(self):
        assert verdict(diagnose({"out": [timeouts([0]), desync(0, *snapshot(ALLREDUCE=[0, 1, 2, 3]))]})) == UNKNOWN

    def test_the_desync_report_names_the_absent_rank_only_in_the_default_group(self):
        absent = "\t     [1] finished collective #430, but didn't join collective #431 (count from 1)"
        assert ranks_in(timed_out(0, 0, 0), desync(0, absent)) == [1]
        assert ranks_in(timed_out(0, 3, 0), desync(0, absent)) == []
        assert ranks_in(started(4), timed_out(0, 3, 0), desync(0, absent), timed_out(1, 4, 0), timed_out(3, 2, 1)) == [
            2
        ]

    def test_calls_of_different_groups_are_not_compared(self):
        assert verdict(diagnose({"out": [timed_out(0, 1, 0), timed_out(1, 2, 1, size=8)]})) == UNKNOWN

    def test_the_other_groups_break_a_tie(self):
        pair = [timed_out(2, 2, 0), timed_out(3, 2, 1, size=8)]
        assert verdict(diagnose({"out": pair})) == (MISMATCH, [], [], [])
        assert verdict(diagnose({"out": [*pair, timed_out(0, 3, 0), timed_out(1, 4, 0)]})) == (MISMATCH, [], [3], [])

    def test_one_rank_calls_a_group_that_the_others_never_use(self):
        out = [started(4), raised(2, NO_ID), timed_out(0, 3, 0), timed_out(1, 4, 0)]
        assert verdict(diagnose({"out": [*out, timed_out(3, 2, 1)]})) == (MISMATCH, [], [2], [])
        assert verdict(diagnose({"out": out})) == ("app.hang", [], [3], [])

    def test_a_few_of_many_ranks_are_no_majority(self):
        assert verdict(run([timeouts([0, 1]), timeouts([2], operation="BROADCAST")])) == (MISMATCH, [], [], [])

    def test_fingerprints_name_a_rank_that_printed_nothing(self):
        assert ranks_in(*(fingerprints(rank, rank, 16, 3, 8) for rank in range(3))) == [3]

    def test_fingerprints_in_a_subgroup_name_the_global_rank(self):
        lines = [fingerprints(4, 0, 16, 2, 8), fingerprints(5, 1, 16, 2, 8)]
        assert ranks_in(*lines, fingerprints(6, 2, 8, 0, 16)) == [6]
        assert ranks_in(*lines) == []
