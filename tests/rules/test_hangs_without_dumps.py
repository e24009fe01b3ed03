"""Watchdog counts, named peers and running jobs. All lines are synthetic."""

import pytest

from helpers.builders.scenarios import UNKNOWN, blames, run
from helpers.support import (
    DAY,
    LINK_DOWN,
    OFF_THE_BUS,
    diagnose,
    findings,
    kernel,
    nccl,
    progress,
    raised,
    timeouts,
    verdict,
)

PORT_FLAP = LINK_DOWN, LINK_DOWN.replace("down", "up")


def counts(ranks, enqueued, completed, group="0(default_pg)", prefix=True):
    return [
        f"{f'[rank{rank}]:' * prefix}[E304 12:10:00.123456789 ProcessGroupNCCL.cpp:1743] [PG ID 1 PG GUID {group} Rank {rank}] "
        f"Received a dump signal due to a collective timeout from  rank 0 and we will try our best to dump the debug info. "
        f"Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.This is most likely caused by"
        for rank in ranks
    ]


def hang(*ranks):
    return "app.hang", [], list(ranks), []


def but(*ranks):
    return [rank for rank in range(16) if rank not in ranks]


@pytest.mark.parametrize("prefix", [True, False])
def test_the_rank_with_nothing_enqueued_is_waited_for_although_only_one_watchdog_fired(prefix):
    out = [timeouts([0]), counts(but(6), 435, 430, prefix=prefix), counts([6], 430, 430, prefix=prefix)]
    assert verdict(run(out)) == hang(6)


def test_a_rank_that_is_behind_because_it_waits_in_another_group_is_a_victim():
    world = [counts(but(6, 7), 91, 90), counts([6, 7], 90, 90)]
    assert verdict(run([timeouts([7]), *world, counts([7], 5001, 5000, "12(TP)")])) == hang(6)


def test_counts_of_different_groups_are_not_compared():
    out = [timeouts([2]), counts([2, 3], 431, 430, "12(TP)"), counts([0], 90, 90)]
    assert verdict(run(out)) == UNKNOWN


def test_a_rank_that_enqueued_as_much_as_its_peers_but_completed_less_is_named():
    assert verdict(run([timeouts(range(16)), counts(but(9), 440, 436), counts([9], 440, 429)])) == hang(9)


@pytest.mark.parametrize("last", [(431, 430), (432, 431), (431, 431)])
def test_counts_that_differ_by_one_collective_in_flight_name_nobody(last):
    assert verdict(run([timeouts(range(16)), counts(but(9), 431, 430), counts([9], *last)])) == UNKNOWN


def test_a_group_that_never_finished_anything_points_at_its_set_up():
    diagnosis = run([timeouts(range(16)), counts(range(16), 1, -1)])
    assert (verdict(diagnosis), findings(diagnosis)) == (UNKNOWN, ["job.stalled_at_start"])


def test_counts_join_the_rank_with_its_nodes_kernel_log():
    out = [progress(), timeouts(but(6)), counts(but(6), 431, 430), counts([6], 430, 430)]
    assert verdict(run(out, ("12:00:01", "gpu-2", OFF_THE_BUS))) == blames("gpu.off_bus", "gpu-2", [6])
    assert verdict(run(out, ("12:00:00", "gpu-4", PORT_FLAP[0]), ("12:00:02", "gpu-4", PORT_FLAP[1]))) == hang(6)


def addresses(*nodes, address="192.0.2.{}"):
    line = "gpu-{0}:500:500 [0] NCCL INFO Bootstrap: Using eth0:" + address.replace("{}", "{0}") + "<0>"
    return [line.format(node) for node in nodes]


def retries(reporter, peer):
    text = f"NET/IB: Got completion from peer 192.0.2.{peer}<4> with status=12 opcode=0 len=0 vendor err 129"
    return nccl("12:00:30", f"gpu-{reporter}", text)


def closed(reporter, peer):
    return nccl("12:00:01", f"gpu-{reporter}", f"socketProgress: Connection closed by remote peer 192.0.2.{peer}<4>")


def leads(diagnosis):
    return [action.node for action in diagnosis.actions if action.kind == "collect_evidence" and action.node]


@pytest.mark.parametrize(("report", "cause"), [(retries, "network.transport"), (closed, "unknown")])
def test_the_peer_that_many_name_is_the_lead_by_name_and_is_not_blamed(report, cause):
    diagnosis = run([addresses(1, 2, 3, 4), progress(), [report(node, 3) for node in (1, 2, 4)]])
    assert verdict(diagnosis) == (cause, [], [], [])
    assert (diagnosis.origin.node, leads(diagnosis)) == ("gpu-3", ["gpu-3"])
    assert "3 reporters lost the same peer, gpu-3 (192.0.2.3)" in diagnosis.summary
    assert [finding.nodes for finding in diagnosis.findings] == [("gpu-3",)]


@pytest.mark.parametrize("ties", [[], addresses(3, 4, address="192.0.2.3")])
def test_an_address_that_no_one_host_has_stays_an_address(ties):
    diagnosis = run([ties, retries(1, 3), retries(2, 3)])
    assert (diagnosis.origin.node, leads(diagnosis)) == (None, ["192.0.2.3"])


def test_a_host_that_is_named_for_its_address_needs_no_other_tie():
    out = [f"[rank{rank}]: RuntimeError: [pair.cc:553] Connection closed by peer [192.0.2.3]:4100" for rank in (0, 4)]
    assert leads(run(out, nodes="ip-192-0-2-[1-4]")) == ["ip-192-0-2-3"]


def test_one_reporter_that_loses_many_peers_is_itself_the_lead():
    diagnosis = run([addresses(1, 2, 3, 4), [retries(2, peer) for peer in (1, 3, 4)]])
    assert (verdict(diagnosis), leads(diagnosis)) == (("network.transport", [], [], []), ["gpu-2"])


def test_peers_that_name_each_other_give_no_lead():
    assert leads(run([addresses(1, 2, 3, 4), retries(1, 2), retries(2, 1), retries(3, 4), retries(4, 3)])) == []


def test_the_leads_own_fault_is_the_cause_and_a_reporters_flap_is_not():
    out = [addresses(1, 2, 3, 4), progress(), [retries(node, 3) for node in (1, 2, 4)]]

    def flap(node):
        return ("12:00:00", node, PORT_FLAP[0]), ("12:00:09", node, PORT_FLAP[1])

    assert verdict(run(out, *flap("gpu-3"))) == blames("network.link", "gpu-3")
    assert verdict(run(out, *flap("gpu-1"))) == ("network.transport", [], [], [])


def test_a_rank_that_raised_needs_no_lead():
    diagnosis = run([addresses(1, 2, 3, 4), raised(9, "KeyError: 'x'"), [closed(node, 3) for node in (1, 2, 4)]])
    assert (verdict(diagnosis), findings(diagnosis)) == (("app.exception", [], [9], []), [])


def steps(minutes):
    return [f"[{DAY} 10:{minute:02}:00] iteration {step} | lm loss: 2.5" for step, minute in enumerate(minutes, 1)]


def running(out, as_of=None, state="RUNNING", **files):
    described = f'id = "77"\nstate = "{state}"\nstart = {DAY}T10:00:00Z\nnodes = "gpu-[1-4]"\n'
    return diagnose({"job.toml": described + (f"as_of = {DAY}T{as_of}Z" if as_of else ""), "out.log": out, **files})


def test_a_running_job_says_since_when_it_has_made_no_progress():
    diagnosis = running(steps(range(1, 21)), "10:50:00")
    assert (diagnosis.terminal_state, verdict(diagnosis), findings(diagnosis)) == ("running", UNKNOWN, ["job.stalled"])
    assert f"{diagnosis.stalled_since:%T}" == "10:20:00"
    assert f"no progress since {DAY} 10:20:00 UTC, at step 20" in diagnosis.summary
    assert diagnosis.to_json() == running(steps(range(1, 21)), "11:50:00").to_json()


@pytest.mark.parametrize(
    ("minutes", "as_of"),
    [
        (range(1, 21), "10:22:00"),
        (range(0, 50, 10), "11:10:00"),  # it reports seldom
        ([*range(1, 10), *range(25, 35)], "10:55:00"),  # it has paused for as long before
        (range(1, 21), None),
    ],
)
def test_a_running_job_within_its_own_cadence_has_not_stalled(minutes, as_of):
    diagnosis = running(steps(minutes), as_of)
    assert (diagnosis.cause, diagnosis.stalled_since) == ("none", None)
    assert f"was logged at {DAY} 10:{minutes[-1]:02}:00 UTC" in diagnosis.summary


def test_a_suspended_job_has_not_stalled():
    assert running(steps(range(1, 21)), "12:00:00", "SUSPENDED").stalled_since is None


def test_later_lines_of_any_log_show_that_time_has_passed():
    assert running(steps(range(1, 21)), messages=[kernel("10:50:00", "gpu-1", "routine")]).stalled_since


def test_a_fault_at_the_last_step_is_why_a_running_job_stalled():
    diagnosis = running(steps(range(1, 21)), "10:50:00", messages=[kernel("10:20:30", "gpu-2", OFF_THE_BUS)])
    assert (verdict(diagnosis), f"{diagnosis.stalled_since:%T}") == (blames("gpu.off_bus", "gpu-2"), "10:20:00")
