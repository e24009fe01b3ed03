"""Slurm records a job that failed, and was then requeued, as REQUEUED."""

import pytest

from helpers.support import BAD_ADDRESS, DAY, OFF_THE_BUS, diagnose, kernel


def attempt(exit_code, log, kernel_log=()):
    row = f"77|REQUEUED|{exit_code}|{DAY}T10:00:00|{DAY}T12:00:02|gpu-1"
    files = {"sacct.txt": ["JobID|State|ExitCode|Start|End|NodeList", row], "slurm-77.out": log}
    diagnosis = diagnose(files | {"gpu-1/syslog": list(kernel_log)})
    return diagnosis.terminal_state, diagnosis.cause, diagnosis.responsible_nodes


@pytest.mark.parametrize("exit_code", ["1:0", "0:6"])
def test_an_exit_code_shows_that_the_fault_came_before_the_requeue(exit_code):
    fault = [kernel("12:00:02", "gpu-1", OFF_THE_BUS)]
    assert attempt(exit_code, [BAD_ADDRESS], fault) == ("fail", "gpu.off_bus", ("gpu-1",))


def test_without_one_the_requeue_ended_the_job():
    assert attempt("0:0", ["starting"]) == ("cancelled", "scheduler.cancelled", ())
