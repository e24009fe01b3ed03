"""Hangs, from synthetic Flight Recorder dumps: ranks 0-15 on gpu-1 to gpu-4, stuck from 12:00."""

import json
import random

import pytest

from helpers.builders.dump_jobs import NOON, Call, World, data_parallel, three_dimensional
from helpers.builders.scenarios import ECC, UNKNOWN, blames
from helpers.servers.prometheus import gpu, response, series
from helpers.support import (
    DAY,
    OFF_THE_BUS,
    cancelled,
    diagnose,
    findings,
    job,
    kernel,
    progress,
    raised,
    timeouts,
    verdict,
    xid,
)

OTHERS = [rank for rank in range(16) if rank != 6]
LOG = [progress(), timeouts(OTHERS)]
PORT_FLAP = ("mlx5_core 0000:03:00.0 ib1: Link down", "mlx5_core 0000:03:00.0 ib1: Link up")


def hang(*ranks):
    return "app.hang", [], list(ranks), []


def mismatch(*ranks):
    return "app.collective_mismatch", [], list(ranks), []


def rank_6_stops(**options):
    return three_dimensional(cpu_stops={6: 16}).run().files(**options)


def with_logs(dumps, out=LOG, node_lines=(), **described):
    routine = [("10:30:00", f"gpu-{number}", "routine") for number in range(1, 5)]
    files = {"job.toml": job(**described), "messages": [kernel(*line) for line in (*routine, *node_lines)]}
    return diagnose(dumps | files | ({"slurm-77.out": out} if out else {}))


@pytest.mark.parametrize("only_active", [False, True])
@pytest.mark.parametrize("fault", ["cpu_stops", "gpu_dies"])
@pytest.mark.parametrize("seed", range(12))
def test_the_waits_are_followed_across_groups_to_the_rank_that_stopped(seed, fault, only_active):
    choose = random.Random(seed)
    shape = {"tensor": choose.choice([2, 4]), "data": choose.choice([2, 3]), "stages": choose.choice([2, 3])}
    rank = choose.randrange(shape["tensor"] * shape["data"] * shape["stages"])
    world = three_dimensional(**shape, ahead=choose.choice([1, 3, 20]), **{fault: {rank: choose.randrange(8, 25)}})
    assert verdict(diagnose(world.run().files(only_active=only_active, as_json=seed % 2))) == hang(rank)


def test_a_hang_says_since_when_where_in_the_code_and_on_which_node():
    diagnosis = with_logs(data_parallel(cpu_stops={6: 11}).run().files())
    assert verdict(diagnosis) == hang(6)
    assert (
        "rank 6 never entered all_reduce 12 of the default group, in which ranks 0-5, 7-15 waited" in diagnosis.summary
    )
    assert (diagnosis.origin.node, f"{diagnosis.origin.time:%T}", diagnosis.confidence) == ("gpu-2", "12:00:00", "high")
    [evidence] = diagnosis.symptoms[0].evidence
    assert (evidence.source, "from step (train.py:81)" in evidence.text) == ("traces/rank_6", True)


def test_two_stuck_ranks_are_both_named():
    assert verdict(diagnose(three_dimensional(cpu_stops={1: 15, 6: 15}).run().files())) == hang(1, 6)


def test_without_its_nodes_kernel_log_a_hang_is_less_sure():
    diagnosis = diagnose(rank_6_stops())
    assert (diagnosis.confidence, "kernel log was not read" in diagnosis.confidence_reasons[0]) == ("medium", True)


def test_dumps_outrank_the_silence_of_a_rank_that_was_killed_before_it_timed_out():
    assert verdict(with_logs(rank_6_stops(), timeouts(rank for rank in range(16) if rank != 9))) == hang(6)


def test_a_rank_whose_gpu_never_began_the_call_is_named():
    world = data_parallel(4, network_stops=("0", 9)).run()
    dumps = {rank: world.dump(rank) for rank in range(4)}
    for rank in (0, 1, 3):
        dumps[rank]["entries"][8]["state"] = "started"
    world.dump = dumps.get
    assert verdict(diagnose(world.files())) == hang(2)


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
@pytest.mark.parametrize("odd", [Call("0", "broadcast"), Call("0", "all_reduce", 65)])
def test_a_different_call_is_a_mismatch_on_the_rank_that_made_it(odd, backend):
    world = data_parallel()
    world.programs[6][9] = odd
    diagnosis = with_logs(world.run().files(backend=backend), timeouts(range(16)))
    assert verdict(diagnosis) == mismatch(6)
    assert "at collective 10 of the default group" in diagnosis.summary


def test_between_equal_sides_a_mismatch_names_no_rank():
    world = data_parallel(2)
    world.programs[1][9] = Call("0", "broadcast")
    assert verdict(diagnose(world.run().files())) == mismatch()


def test_sizes_that_may_differ_are_no_mismatch():
    world = data_parallel(4, cpu_stops={2: 9})
    for program in world.programs.values():
        program[:] = [Call("0", "all_to_all") for _ in program]
    world.run()
    for rank, program in world.programs.items():
        for call in program:
            call.size += rank
    assert verdict(diagnose(world.files())) == hang(2)


def test_ranks_that_enter_two_groups_in_different_orders_are_a_mismatch():
    world = data_parallel(4, ahead=1)
    world.groups["1"] = [0, 1, 2, 3]
    for rank, program in world.programs.items():
        program.insert(5 if rank == 3 else 6, Call("1", "all_reduce"))
    diagnosis = diagnose(world.run().files())
    assert (verdict(diagnosis), "wait for each other" in diagnosis.summary) == (mismatch(3), True)


def test_one_rank_in_a_call_of_its_own_is_not_a_hang_of_all_the_others():
    world = data_parallel(8)
    world.programs[0].append(Call("0", "all_reduce"))
    assert verdict(diagnose(world.run().files())) == mismatch(0)


def test_a_rank_that_cleans_up_after_its_own_error_is_no_mismatch():
    world = data_parallel()
    world.programs[6][9] = Call("0", "all_reduce_barrier")
    out = [progress(), raised(6, "KeyError: 'x'"), timeouts(OTHERS)]
    assert verdict(with_logs(world.run().files(), out)) == ("app.exception", [], [6], [])


def test_an_error_of_a_waiting_rank_is_not_the_cause():
    out = [progress(), raised(1, "RuntimeError: the exchange did not finish")]
    assert verdict(with_logs(rank_6_stops(), out)) == hang(6)


def test_a_missing_dump_of_a_bystander_is_reported_and_not_blamed():
    diagnosis = with_logs(rank_6_stops(without=[13]))
    assert verdict(diagnosis) == hang(6)
    assert [each.summary for each in diagnosis.findings if each.id == "dump.missing"] == [
        "No usable Flight Recorder dump of rank 13, of 16 ranks."
    ]


def test_a_missing_dump_shows_where_the_waits_end_but_not_that_the_rank_hung():
    diagnosis = with_logs(rank_6_stops(without=[6]), None)
    assert (verdict(diagnosis), "left no dump" in diagnosis.summary) == (("unknown", [], [6], []), True)


def test_a_missing_dump_and_a_silent_log_together_are_a_hang():
    assert verdict(with_logs(rank_6_stops(without=[6]))) == hang(6)


def test_a_rank_that_timed_out_is_not_named_for_its_missing_dump():
    dumps = data_parallel(network_stops=("0", 9)).run().files(without=[6])
    assert verdict(with_logs(dumps, timeouts(range(16)))) == UNKNOWN


def test_one_nodes_dumps_alone_name_nobody_on_the_other_nodes():
    assert verdict(with_logs(data_parallel(cpu_stops={6: 9}).run().files(without=range(4, 16)), None)) == UNKNOWN


def test_when_every_rank_is_in_the_same_call_none_is_named():
    diagnosis = with_logs(three_dimensional(network_stops=("0", 3)).run().files(), timeouts(range(16)))
    assert (verdict(diagnosis), "no rank with a dump was late" in diagnosis.summary) == (UNKNOWN, True)


@pytest.mark.parametrize("out", [LOG, None])
def test_a_hardware_fault_beneath_a_hang_is_that_fault(out):
    diagnosis = with_logs(rank_6_stops(), out, [("12:00:01", "gpu-2", OFF_THE_BUS)])
    assert verdict(diagnosis) == blames("gpu.off_bus", "gpu-2", [6])


def test_of_two_faults_at_once_the_one_beneath_the_stuck_rank_is_the_cause():
    lines = [("11:59:58", "gpu-4", ECC), ("12:00:01", "gpu-2", OFF_THE_BUS)]
    assert verdict(with_logs(rank_6_stops(), LOG, lines)) == blames("gpu.off_bus", "gpu-2", [6])


@pytest.mark.parametrize("out", [LOG, None])
@pytest.mark.parametrize(
    "lines",
    [
        [("11:59:59", "gpu-4", PORT_FLAP[0]), ("12:00:02", "gpu-4", PORT_FLAP[1])],
        [("11:20:00", "gpu-2", ECC)],
        [("12:08:00", "gpu-4", ECC)],
        [("12:00:00", "gpu-2", xid(63, "Row Remapper: New row marked for remapping"))],
    ],
)
def test_a_fault_elsewhere_or_at_another_time_is_not_beneath_the_hang(lines, out):
    assert verdict(with_logs(rank_6_stops(), out, lines)) == hang(6)


def test_the_folder_of_a_dump_names_its_node():
    world = data_parallel(cpu_stops={6: 11}).run()
    dumps = {f"gpu-{rank % 4 + 1}/nccl_trace_rank_{rank}": data for rank, data in enumerate(world.files().values())}
    assert with_logs(dumps).origin.node == "gpu-3"


def test_a_dumps_own_name_is_no_node():
    dumps = {name.replace("traces/rank", "run7/_dump"): data for name, data in rank_6_stops().items()}
    assert diagnose(dumps).affected_nodes == ()


def test_a_time_limit_that_ends_a_hang_is_not_the_cause():
    out = [progress(), cancelled("12:08:00", "TIME LIMIT")]
    assert verdict(with_logs(rank_6_stops(), out, state="TIMEOUT", end="12:08:05")) == hang(6)


def test_dumps_that_are_written_as_a_healthy_job_is_cancelled_show_no_hang():
    diagnosis = with_logs(rank_6_stops(), [progress(), cancelled("12:00:01")], state="CANCELLED", end="12:00:05")
    assert verdict(diagnosis) == ("scheduler.cancelled", [], [], [])


def test_a_wait_that_the_job_outlived_is_no_hang():
    out = [progress("12:45"), raised(1, "KeyError: 'x'")]
    assert verdict(with_logs(rank_6_stops(), out, end="12:50:00")) == ("app.exception", [], [1], [])
    assert with_logs(rank_6_stops(), progress(), state="COMPLETED").cause == "none"


def test_the_dumps_of_a_hang_that_the_launcher_recovered_from_are_not_the_cause():
    out = [timeouts(OTHERS), [f"step {step} loss 2.5" for step in range(9)], raised(1, "KeyError: 'x'")]
    assert verdict(with_logs(rank_6_stops(), out, end="12:50:00")) == ("app.exception", [], [1], [])


@pytest.mark.parametrize("out", [LOG, None])
def test_a_metric_is_beneath_a_hang_only_on_the_stuck_ranks_node(out):
    def judged(name, node):
        moved = series(name, gpu(node), {"09:45:15": 0, "12:00:15": 900})
        return verdict(with_logs(rank_6_stops() | {"metrics.json": response([moved])}, out))

    assert judged("DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", "gpu-2") == blames("gpu.memory", "gpu-2", [6])
    assert judged("DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", "gpu-4") == hang(6)


def test_dumps_of_an_earlier_run_are_not_used():
    diagnosis = with_logs(rank_6_stops(time=NOON - 86400, only_active=True), timeouts(range(16)))
    assert (verdict(diagnosis), findings(diagnosis)) == (UNKNOWN, ["dump.stale"])


def test_one_dump_left_from_an_earlier_run_does_not_make_its_rank_the_laggard():
    old = three_dimensional(cpu_stops={1: 3}).run().files(time=NOON - 86400)
    diagnosis = diagnose(rank_6_stops() | {"traces/rank_1": old["traces/rank_1"]})
    assert (verdict(diagnosis), findings(diagnosis)) == (hang(6), ["dump.stale", "dump.missing"])


def test_dumps_of_a_moving_job_name_nobody():
    early, late = (data_parallel(4, network_stops=("0", stop), calls=40).run().files() for stop in (9, 30))
    diagnosis = diagnose(late | {"traces/rank_1": early["traces/rank_1"]})
    assert (verdict(diagnosis), findings(diagnosis)) == (UNKNOWN, ["dump.stale"])


def test_a_running_job_is_hung_only_once_its_ranks_have_waited():
    def at(time):
        described = f'state = "RUNNING"\nstart = {DAY}T10:00:00Z\nas_of = {DAY}T{time}Z\n'
        return verdict(diagnose(rank_6_stops() | {"job.toml": described}))

    assert (at("12:00:03"), at("12:05:00")) == (("none", [], [], []), hang(6))


def test_a_rank_that_waits_in_gloo_is_not_stuck_for_being_idle_on_its_gpu():
    on_gpus = data_parallel(4, cpu_stops={2: 9, 3: 9}).run().files()
    on_hosts = data_parallel(4, calls=3, ahead=1, cpu_stops={3: 2})
    on_hosts.groups, on_hosts.programs = (
        {"5": [2, 3]},
        {rank: [Call("5", "barrier") for _ in range(3)] for rank in (2, 3)},
    )
    assert verdict(diagnose(on_gpus | on_hosts.run().files(folder="gloo", backend="gloo"))) == hang(3)


def test_a_stuck_rank_whose_last_call_was_a_transfer_in_an_unlisted_group_is_named():
    world = data_parallel(4, calls=3, ahead=1, cpu_stops={2: 2})
    world.groups["5"] = [2, 3]
    world.programs[2].insert(1, Call("5", "send", peer=3))
    world.programs[3].insert(1, Call("5", "recv", peer=2))
    world.run()
    dumps = {f"traces/rank_{rank}": json.dumps(world.dump(rank) | {"pg_config": {}}) for rank in range(4)}
    assert verdict(diagnose(dumps)) == hang(2)


def test_a_tie_within_a_group_is_broken_by_the_groups_that_made_the_same_calls():
    groups = {"1": [0, 1], "2": [2, 3]}
    programs = {rank: [Call(str(1 + rank // 2), "all_reduce") for _ in range(9)] for rank in range(4)}
    programs[2][5] = Call("2", "all_reduce", size=8)
    assert verdict(diagnose(World(groups, programs).run().files())) == mismatch(2)
