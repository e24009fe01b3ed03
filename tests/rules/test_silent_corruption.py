"""What Megatron's reruns of a bad step show, and what they do not."""

import pytest

from helpers.builders.framework_logs import differs, flat, rejected, rerun, torchrun_ends
from helpers.support import DAY, diagnose, findings, job, kernel, progress, verdict, xid

REPEATED = [
    rejected(5, "nan"),
    rerun(5, "gpu-2", "First rerun: unexpected result is reproducible within the tolerance (nan = nan). Need to rerun"),
    torchrun_ends(5, 16, "gpu-2"),
]


def on_another_gpu(result):
    comparison = (
        f"unexpected result is not reproducible on a different GPU, therefore was likely incorrect ({result} != nan)"
    )
    return [
        f"WARNING:megatron.core.rerun_state_machine:Second rerun: {comparison}",
        rerun(5, "gpu-4", "Possible persistent error!"),
    ]


def leads(diagnosis):
    return [action.node for action in diagnosis.actions if action.node]


@pytest.mark.parametrize(
    ("second", "first", "cause", "suspects"),
    [
        ("2.31", "nan", "gpu.silent_corruption", ["gpu-2"]),
        ("2.31", "4120.5", "gpu.silent_corruption", ["gpu-2"]),
        ("41.2501", "41.2507", "app.numerics", []),
        ("inf", "nan", "app.numerics", []),
    ],
)
def test_a_rerun_must_come_out_well_to_suggest_corruption(second, first, cause, suspects):
    log = [progress(), rejected(5, first, "Spiky loss"), differs(5, "gpu-2", second, first), torchrun_ends(5, 17)]
    diagnosis = diagnose({"out": flat(log)})
    assert (verdict(diagnosis), leads(diagnosis)) == ((cause, [], [5], []), suspects)


def test_a_value_that_spread_to_many_nodes_singles_out_none():
    diagnosis = diagnose({"out": flat([differs(4 * node, f"gpu-{node}", "2.31", "nan") for node in range(12)])})
    assert (diagnosis.cause, diagnosis.responsible_nodes, leads(diagnosis)) == ("gpu.silent_corruption", (), [])


def test_a_result_that_repeats_on_its_gpu_is_not_yet_corruption():
    assert verdict(diagnose({"out": flat(REPEATED)})) == ("app.numerics", [], [5], [])


def test_the_gpu_that_reports_a_persistent_error_is_the_good_one():
    diagnosis = diagnose({"job.toml": job(), "out": on_another_gpu("2.31")})
    assert verdict(diagnosis) == ("gpu.silent_corruption", [], [5], [])
    assert (diagnosis.origin.node, leads(diagnosis)) == (None, [])


def test_the_run_before_names_the_suspect():
    diagnosis = diagnose({"out": flat(REPEATED, on_another_gpu("2.31"))})
    assert verdict(diagnosis) == ("gpu.silent_corruption", [], [5], [])
    assert (diagnosis.origin.node, leads(diagnosis)) == ("gpu-2", ["gpu-2"])


@pytest.mark.parametrize(
    "second_run",
    [on_another_gpu("inf"), rerun(5, "gpu-4", "Correct result (but possible Application error) (found NaN in local)")],
)
def test_a_result_that_is_bad_on_two_gpus_is_the_programs(second_run):
    diagnosis = diagnose({"out": flat(REPEATED, second_run)})
    assert (verdict(diagnosis), leads(diagnosis)) == (("app.numerics", [], [5], []), [])


def test_a_difference_that_training_outlived_is_a_finding():
    log = flat(differs(5, "gpu-2", "2.31", "4120.5", "WARNING"), progress())
    diagnosis = diagnose({"job.toml": job("COMPLETED"), "out": log})
    assert (verdict(diagnosis), findings(diagnosis)) == (("none", [], [], []), ["lead.rerun_differed"])


def test_a_memory_error_beneath_is_no_silent_one():
    log = flat(progress(), f"[{DAY} 12:00:00] {rejected(5, 'nan')}", differs(5, "gpu-2", "2.31", "nan"))
    syslog = [kernel("12:00:01", "gpu-2", xid(48, "An uncorrectable double bit error (DBE) has been detected"))]
    diagnosis = diagnose({"job.toml": job(), "out": log, "gpu-2/syslog": syslog})
    assert (diagnosis.cause, diagnosis.responsible_nodes) == ("gpu.memory", ("gpu-2",))
