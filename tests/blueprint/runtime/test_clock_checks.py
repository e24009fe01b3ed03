"""`check` reports a node's log whose clock or zone is not the scheduler's."""

import pytest

from gpu_attribution.blueprint.runtime.checks import run_checks
from helpers.builders.node_logs import END, HOUR, add_job, at, classic, line
from helpers.fakes.loki import FakeLoki, push
from helpers.fakes.slurm import NOW

OFFSETS = pytest.mark.parametrize(
    ("offset", "status", "words"),
    [
        (20, "ok", ["agree"]),
        (420, "warning", ["clock", "gpu-2", "7m ahead", "NTP"]),
        (-420, "warning", ["clock", "gpu-2", "7m behind"]),
        (9 * HOUR, "warning", ["time zone", "gpu-2", "9h ahead", "`timezone` (now UTC)"]),
        (-19800, "warning", ["time zone", "gpu-2", "behind"]),
    ],
)


def assert_says(site, status, words):
    [check] = [each for each in run_checks(site.service().pipeline) if each.subject.endswith("clocks")]
    assert (check.status, [word for word in words if word not in f"{check.summary} {check.fix}"]) == (status, [])
    assert "gpu-1" not in check.summary


@OFFSETS
@pytest.mark.parametrize("template", ["{node}.log", "central.log"])
def test_files(site, slurm, template, offset, status, words):
    add_job(slurm, nodes="gpu-[1-2]")
    right, wrong = classic(NOW, host="gpu-1"), classic(NOW + offset)
    for name, lines in {"gpu-1.log": [right], "gpu-2.log": [wrong], "central.log": [right, wrong, right]}.items():
        slurm.write(name, lines, modified=NOW)
    assert_says(site.configure(files={"node_logs": [f"{slurm.work}/{template}"]}), status, words)


@OFFSETS
def test_loki(site, slurm, offset, status, words):
    add_job(slurm, nodes="gpu-[1-2]")
    with FakeLoki(backfill=True, auth=False) as loki:
        for host, shift in (("gpu-1", 0), ("gpu-2", offset)):
            push(loki.url, None, {"job": "syslog", "host": host}, [(at(END), classic(END + shift, host=host))])
        assert_says(site.configure(loki={"url": loki.url}), status, words)


@pytest.mark.parametrize(("offset", "words"), [(-420, "gpu-2 is 7m behind"), (-8 * HOUR, "time zone")])
def test_a_shipper_that_shares_its_nodes_wrong_clock_is_found_by_a_jobs_launch(site, slurm, offset, words):
    add_job(slurm)
    launched = END - 300 + offset
    with FakeLoki(backfill=True, auth=False) as loki:
        text = line(launched, "slurmd[90]: Launching batch job 1 for UID 1000")
        push(loki.url, None, {"job": "syslog", "host": "gpu-2"}, [(at(launched), text)])
        assert_says(site.configure(loki={"url": loki.url}), "warning", [words])
