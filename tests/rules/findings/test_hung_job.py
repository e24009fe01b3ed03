"""A job that still hangs, from py-spy's stacks and NCCL's RAS report."""

import random

import pytest

from helpers.builders.hung_jobs import (
    ALL_REDUCE,
    BARRIER,
    FORWARD,
    ITEM,
    LOADER,
    TORCHRUN,
    behind,
    captured,
    dump,
    dump_json,
    process,
    ras,
    ras_json,
)
from helpers.support import (
    DAY,
    OFF_THE_BUS,
    ROOT,
    cancelled,
    diagnose,
    diagnose_paths,
    findings,
    job,
    kernel,
    progress,
    raised,
    timeouts,
    verdict,
)

RUNNING = f'id = "77"\nstate = "RUNNING"\nstart = {DAY}T10:00:00Z\nas_of = {DAY}T12:01:00Z\nnodes = "gpu-[1-4]"\ngpus_per_node = 4\n'
STALLED = {"job.toml": RUNNING, "slurm-77.out": progress("10:55")}
ADVANCING = {"job.toml": RUNNING, "slurm-77.out": progress("11:55")}
KERNEL_LOGS = {"messages": [kernel("12:00:30", f"gpu-{node}", "eth0: up") for node in range(1, 5)]}
RECORDED = ROOT / "tests" / "recorded" / "hung-job"
NO_HANG = ("none", [], [], [])


def hang(*ranks):
    return "app.hang", [], list(ranks), []


def stacks(usual=ALL_REDUCE, **others):
    return [others.get(f"rank{rank}", usual) for rank in range(16)]


def captures(*rounds, time="12:00:00"):
    return {
        f"captures/{node}-{time}.txt": captured(
            f"gpu-{node + 1}",
            f"{DAY}T{time}Z",
            *(each[4 * node : 4 * node + 4] for each in rounds),
            first_rank=4 * node,
        )
        for node in range(4)
    }


ONE_STUCK = stacks(rank6=LOADER)


def test_a_real_gloo_job_through_the_capture_script():
    diagnosis = diagnose_paths(RECORDED / "captures")
    assert (verdict(diagnosis), diagnosis.origin.node, diagnosis.confidence) == (hang(2), "node-02", "medium")
    assert "called at train.py:30, while 3 ranks wait in all_reduce" in diagnosis.summary


@pytest.mark.parametrize("form", ["plain", "native", "locals", "json"])
def test_a_real_gloo_job_in_each_of_py_spys_forms(form):
    diagnosis = diagnose_paths(RECORDED / form)
    assert verdict(diagnosis) == hang(2)
    assert "main (train.py:30)" in diagnosis.roots[0].evidence[0].text


def test_a_real_launchers_subprocesses_give_the_pid():
    diagnosis = diagnose_paths(RECORDED / "subprocesses.txt")
    assert verdict(diagnosis) == hang()
    assert "(process " in diagnosis.summary and "train.py:30, while 3 ranks wait" in diagnosis.summary


def test_the_stuck_rank_of_a_stalled_job_is_the_origin_and_its_node_is_not_blamed():
    diagnosis = diagnose(STALLED | KERNEL_LOGS | captures(ONE_STUCK, ONE_STUCK))
    assert (verdict(diagnosis), diagnosis.terminal_state, diagnosis.confidence) == (hang(6), "running", "high")
    assert (diagnosis.origin.node, diagnosis.origin.rank) == ("gpu-2", 6)


@pytest.mark.parametrize(
    "files",
    [
        {f"rank{rank}.txt": dump(frames) for rank, frames in enumerate(ONE_STUCK)},
        {f"rank_{rank}/stack.json": dump_json(frames) for rank, frames in enumerate(ONE_STUCK)},
        {"all.json": [f"rank {rank}\n{dump_json(frames)}" for rank, frames in enumerate(ONE_STUCK)]},
        {"all.txt": [[f"=== rank {rank} ===", *dump(frames)] for rank, frames in enumerate(ONE_STUCK)]},
        {"all.txt": [[f"RANK={rank}", *dump(frames)[3:]] for rank, frames in enumerate(ONE_STUCK)]},
        {"all.txt": [[f"[rank{rank}]: {line}" for line in dump(frames)] for rank, frames in enumerate(ONE_STUCK)]},
    ],
    ids=["files", "JSON files", "JSON in one file", "headings", "threads alone", "labels"],
)
def test_dumps_made_by_hand(files):
    diagnosis = diagnose(STALLED | files)
    assert (verdict(diagnosis), diagnosis.origin.node) == (hang(6), "gpu-2")


def test_without_ranks_the_process_and_its_node_are_named():
    def node(*ranks):
        return [dump(TORCHRUN, 400), *(dump(frames, 500 + index, 400) for index, frames in enumerate(ranks))]

    diagnosis = diagnose(STALLED | {"gpu-1.txt": node(ALL_REDUCE, ALL_REDUCE), "gpu-2.txt": node(ALL_REDUCE, FORWARD)})
    assert (verdict(diagnosis), diagnosis.origin.node) == (hang(), "gpu-2")
    assert "process 501 on gpu-2 stands in forward (model.py:12)" in diagnosis.summary


def test_a_variable_is_neither_an_error_nor_progress():
    values = [
        'last: "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 8.00 GiB."',
        "step: 120",
        'line: "iteration 9 | lm loss: 2.5"',
    ]
    diagnosis = diagnose({f"rank{rank}.txt": dump(frames, values=values) for rank, frames in enumerate(ONE_STUCK)})
    assert (verdict(diagnosis), len(diagnosis.symptoms)) == (hang(6), 1)


def test_another_program_in_the_job_is_no_rank():
    monitor = dump(["watch (monitor.py:5)", "<module> (monitor.py:9)"], 900)
    assert diagnose({"gpu-1.txt": [*(dump(ALL_REDUCE, pid) for pid in (500, 501, 502)), monitor]}).cause == "unknown"


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        (stacks(ITEM, rank3=LOADER), [3]),
        (stacks(rank4=FORWARD, rank5=LOADER), [4, 5]),
        ([*[ALL_REDUCE] * 6, *[BARRIER] * 5, *[ITEM] * 4, LOADER], [15]),
        (stacks(rank9=BARRIER), [9]),
        (stacks(), None),
        (stacks(LOADER, rank0=ALL_REDUCE), None),
        ([*[ALL_REDUCE] * 8, *[BARRIER] * 8], None),
    ],
    ids=[
        "peers wait for their GPUs",
        "two",
        "pipeline",
        "another collective",
        "all wait",
        "one waits for all",
        "halves",
    ],
)
def test_which_ranks_stand_apart(ranks, expected):
    found = verdict(diagnose(STALLED | captures(ranks, ranks)))
    assert found == (("unknown", [], [], []) if expected is None else hang(*expected))


@pytest.mark.parametrize(
    ("frames", "expected"),
    [(LOADER, hang(0)), (ALL_REDUCE, ("unknown", [], [], [])), (FORWARD, ("unknown", [], [], []))],
)
def test_a_single_stack_is_a_lead_only_if_it_is_blocked_on_the_host(frames, expected):
    diagnosis = diagnose({"rank0-py-spy.txt": dump(frames)[3:]})
    assert (verdict(diagnosis), diagnosis.confidence) == (expected, "low")


def test_if_all_ranks_wait_a_finding_says_where():
    [finding] = [each for each in diagnose(STALLED | captures(stacks())).findings if each.id == "job.no_stuck_rank"]
    assert "16 of 16 dumped ranks in all_reduce, called at train.py:40" in finding.summary


def test_a_rank_in_an_endless_loop_moves_while_the_others_do_not():
    assert verdict(diagnose(STALLED | captures(stacks(rank6=ITEM), stacks(rank6=FORWARD)))) == hang(6)


@pytest.mark.parametrize(
    "files",
    [
        ADVANCING | captures(ONE_STUCK),
        ADVANCING | captures(ONE_STUCK, ONE_STUCK, time="10:30:00"),
        STALLED | captures(ONE_STUCK, ONE_STUCK, time="09:00:00") | {"slurm-77.out": []},
        {"job.toml": RUNNING} | captures(stacks(rank2=LOADER), ONE_STUCK),
        {"job.toml": RUNNING} | captures(stacks(BARRIER, rank6=LOADER), ONE_STUCK),
        {"job.toml": job("COMPLETED")} | captures(ONE_STUCK, ONE_STUCK),
        ADVANCING | {"ras.txt": ras(warnings=behind(6))},
        {"job.toml": RUNNING, "ras.txt": [ras(warnings=behind(6)), ras(warnings=behind(6, 6700))]},
        {"job.toml": RUNNING, "ras.txt": [ras(warnings=behind(6)), ras()]},
        {"job.toml": RUNNING, "ras.json": [ras_json([5] * 16), ras_json([8] + [9] * 15, "2026-03-04 12:00:10")]},
    ],
    ids=[
        "once",
        "before a step",
        "before the job",
        "another rank",
        "all moved",
        "success",
        "counts",
        "counts rise",
        "counts level",
        "JSON",
    ],
)
def test_a_healthy_job_has_no_hang(files):
    assert verdict(diagnose(files)) == NO_HANG


def test_stacks_that_differ_by_chance_never_give_a_confident_hang():
    chance = random.Random(1)
    for _ in range(30):
        rounds = [
            chance.choices([ALL_REDUCE, ITEM, FORWARD, LOADER], [20, 2, 1, 1], k=16)
            for _ in range(chance.choice((1, 2)))
        ]
        diagnosis = diagnose({"job.toml": RUNNING} | KERNEL_LOGS | captures(*rounds))
        assert diagnosis.cause == "none" or (diagnosis.confidence, diagnosis.responsible_nodes) == ("low", ())


def test_confidence_grows_with_the_time_that_nothing_moved():
    def confidence(files):
        return diagnose({"job.toml": RUNNING} | KERNEL_LOGS | files).confidence

    twice = captures(ONE_STUCK, ONE_STUCK)
    assert [confidence(files) for files in (captures(ONE_STUCK), ADVANCING | twice, twice)] == ["low", "low", "medium"]
    assert confidence(captures(ONE_STUCK, time="11:54:00") | twice) == "high"
    assert confidence(captures(stacks(FORWARD), time="10:05:00") | twice) == "medium"


@pytest.mark.parametrize(
    ("state", "ending"),
    [
        ("CANCELLED", [cancelled("12:11:00")]),
        ("TIMEOUT", [cancelled("12:11:00", "TIME LIMIT")]),
        ("FAILED", timeouts([0, 1])),
    ],
)
def test_the_hang_is_the_cause_of_a_job_that_was_ended_later(state, ending):
    files = {"job.toml": job(state), "slurm-77.out": [progress("10:55"), ending]}
    assert verdict(diagnose(files | captures(ONE_STUCK, ONE_STUCK))) == hang(6)


@pytest.mark.parametrize(
    ("state", "ending", "cause"),
    [
        ("TIMEOUT", [cancelled("12:11:00", "TIME LIMIT")], "scheduler.time_limit"),
        ("FAILED", raised(1, "KeyError: 'x'"), "app.exception"),
        ("FAILED", timeouts([0, 1]), "unknown"),
    ],
)
def test_a_routine_capture_does_not_explain_an_ending_hours_later(state, ending, cause):
    files = {"job.toml": job(state), "slurm-77.out": ending}
    assert diagnose(files | captures(ONE_STUCK, ONE_STUCK, time="10:05:00")).cause == cause


def test_a_nodes_fault_keeps_its_verdict_whichever_rank_is_stuck():
    files = STALLED | {"messages": [kernel("10:56:00", "gpu-4", OFF_THE_BUS)]}
    diagnosis = diagnose(files | captures(ONE_STUCK, ONE_STUCK))
    assert verdict(diagnosis) == verdict(diagnose(files)) and diagnosis.cause == "gpu.off_bus"
    assert "job.stuck_rank" in findings(diagnosis)


GONE = "  Process 502 on node 10.0.0.2 managing GPU 2"
INCOMPLETE = ["", "#0-0 (27a079b828ff1a75) INCOMPLETE", "  Missing communicator data from 1 rank"]
DEAD = ["DEAD", "  1 job process is considered dead (unreachable via the RAS network)", GONE, *INCOMPLETE]
ERRORS = [
    "#0-0 (27a079b828ff1a75) ERROR",
    "  Asynchronous errors on 3 ranks",
    "  2 ranks reported Remote process error",
    f"  Rank 1 -- {process(1)}",
    f"  Rank 2 -- {process(2)}",
    f"  Rank 6 reported System error -- {process(6)}",
]
STATUSES = [
    "#0-0 (27a079b828ff1a75) MISMATCH",
    "  Communicator ranks have different status",
    "  15 ranks have status FINALIZE",
    f"  Rank 6 has status RUNNING -- {process(6)}",
]


@pytest.mark.parametrize(
    ("report", "words"),
    [
        (ras(warnings=behind(6)), "launched 6649 AllReduce operations, and its peers 6650"),
        (behind(6), "launched 6649"),
        (ras([*DEAD, f"  Rank 6 -- {process(6)}"], behind(3)), "stopped answering over a minute ago"),
        (ras([*DEAD, "  The missing rank: 6"]), "stopped answering over a minute ago"),
        (
            ras(
                [
                    "INCOMPLETE",
                    "  Missing communicator data from 1 job process",
                    GONE,
                    *INCOMPLETE,
                    f"  Rank 6 -- {process(6)}",
                ]
            ),
            "stopped answering,",
        ),
        (ras(ERRORS), "reported: System error"),
        (ras(warnings=STATUSES), "had the status RUNNING, and its peers FINALIZE"),
        (ras_json([9] * 6 + [8] + [9] * 9), "launched 8 AllReduce operations"),
        (ras_json([9] * 16, dead=[6]), "stopped answering"),
        (ras_json([9] * 16, errors={6: 1, 7: 6}), "reported: Unhandled CUDA error"),
    ],
)
def test_the_ras_report_names_the_rank(report, words):
    diagnosis = diagnose(STALLED | {"ras.txt": report})
    assert (verdict(diagnosis), diagnosis.origin.node) == (hang(6), "gpu-2")
    assert words in diagnosis.summary
    assert verdict(diagnose({"ras.txt": report})) == hang(6)


def test_a_verbose_report_lists_several_ranks():
    lines = [*behind(0)[:2], "  11 ranks have launched up to operation 7", "  5 ranks have not launched any operations"]
    lines += [f"  Rank {rank} -- {process(rank)}" for rank in range(4, 9)]
    assert verdict(diagnose(STALLED | {"ras.txt": ras(warnings=lines)})) == hang(4, 5, 6, 7, 8)


def test_through_a_mesh_a_rank_within_a_communicator_is_not_taken_for_a_global_one():
    """Rank 6 holds up its node's communicator, so that each rank of that node is behind in another one."""
    lagging = [(6, 2), *((rank, 1) for rank in (4, 5, 6, 7))]
    lines = [
        line
        for index, (rank, within) in enumerate(lagging)
        for line in behind(rank, 50, f"#0-{index} (a{index})", 4, within)
    ]
    report = ras(warnings=lines, groups=[(8, 4)])
    alone = diagnose(STALLED | {"ras.txt": report})
    assert verdict(alone) == hang() and "process 502 on 10.0.0.2 launched" in alone.summary
    asked = {"first.txt": captured("gpu-1", f"{DAY}T12:00:00Z", more=report)}
    with_ranks = diagnose(STALLED | asked | captures(stacks()))
    assert (verdict(with_ranks), with_ranks.origin.node) == (hang(6), "gpu-2")


def test_stacks_and_a_report_that_disagree_lower_the_confidence():
    diagnosis = diagnose(STALLED | KERNEL_LOGS | captures(ONE_STUCK, ONE_STUCK) | {"ras.txt": ras(warnings=behind(9))})
    assert (verdict(diagnosis), diagnosis.confidence) == (hang(6), "medium")


@pytest.mark.parametrize(
    "text", [dump_json(LOADER)[:200], ras_json([1, 2])[:300], ras_json([1, 2]).replace('"ranks"', '"other"')]
)
def test_damaged_json_is_named_in_the_coverage(text):
    diagnosis = diagnose(STALLED | {"saved.json": text})
    assert [entry.source for entry in diagnosis.coverage if "is cut short, or is not" in (entry.error or "")] == [
        "saved.json"
    ]
