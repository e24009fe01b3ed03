"""A run beside a good one: by the command, the API and the job's page. All logs here are synthetic."""

import json

import pytest

from gpu_attribution.rules.findings.speed.baseline import compare_with_baseline
from helpers.builders.dashboard_data import MARKUP
from helpers.builders.speed_logs import nccl_start, nccl_test, on_speed, setting
from helpers.command import attribution
from helpers.support import diagnose, write

PAIR, OTHERS = ("gpu-1", "gpu-2"), ("gpu-3", "gpu-4")
FOUR = setting("NCCL_IB_QPS_PER_CONNECTION", 4)


def steps(seconds):
    return [f"step {step} loss 2.1 step_time={seconds}" for step in range(1, 20)]


GOOD = ["NCCL version 2.27.3+cuda12.9", *nccl_start(OTHERS, more=[FOUR]), *steps(0.83)]
SLOW = ["NCCL version 2.26.2+cuda12.9", *nccl_start(PAIR), *steps(1.09)]


def compared(own, good):
    return compare_with_baseline(diagnose({"run.log": own}), diagnose({"good.log": good}), "good.log")


def differences(baseline):
    return {each["name"]: (each["value"], each["baseline_value"]) for each in baseline["differences"]}


@pytest.fixture
def swept(site, slurm):
    """Two successes, stored without their logs."""
    for job, log in (("1", GOOD), ("2", SLOW)):
        slurm.add(job, "COMPLETED", log=log)
    site.sweep()
    assert [record.diagnosis.performance for record in site.stored()] == [None, None]
    return site


def test_by_path_in_the_report_the_json_and_the_page(tmp_path):
    write(tmp_path, {"good.log": GOOD, "slow.log": [*SLOW, *nccl_start(more=[setting("NCCL_ALGO", "<b>Tree</b>")])]})
    code, report, _ = attribution("diagnose", "slow.log", "--baseline", "good.log", "--html", "job.html", cwd=tmp_path)
    assert code == 0
    assert "Step time: 1.09 s against 0.83 s (+31%)" in report
    assert "NCCL_IB_QPS_PER_CONNECTION: not set here, 4 in the baseline" in report
    page = (tmp_path / "job.html").read_text()
    assert "Slower than good.log." in page
    assert "<b>Tree" not in page
    answer = json.loads(attribution("diagnose", "slow.log", "--baseline", "good.log", "--json", cwd=tmp_path)[1])
    assert answer["baseline"]["gaps"][0]["slower_percent"] == 31.3
    assert differences(answer["baseline"]) == {
        "NCCL_ALGO": ("<b>Tree</b>", None),
        "NCCL_IB_QPS_PER_CONNECTION": (None, "4"),
        "NCCL": ("2.26.2", "2.27.3"),
        "Nodes": ("gpu-[1-2]", "gpu-[3-4]"),
    }
    assert [finding["id"] for finding in answer["findings"]] == ["job.log_cut_short", "perf.nccl_queue_pairs"]


def test_bus_bandwidth_is_compared_at_the_largest_size_that_both_have():
    (gap,) = compared(nccl_test(PAIR, 180), nccl_test(PAIR, 360, largest=2**32)).baseline.gaps
    assert (gap.test, gap.value, gap.baseline_value) == ("all_reduce at 4 GiB on 16 GPUs", 176.4, 360)


def test_a_run_equals_itself():
    diagnosis = compared(GOOD, GOOD)
    assert (diagnosis.baseline.summary, diagnosis.baseline.differences) == ("As fast as good.log.", ())
    assert on_speed(diagnosis) == []


def test_fewer_queue_pairs_at_the_same_speed_are_no_finding():
    assert on_speed(compared([*nccl_start(), *steps(0.83)], GOOD)) == []


def test_a_topology_file_that_only_the_baseline_had():
    good = nccl_start(more=[setting("NCCL_TOPO_FILE", "/opt/topo.xml")])
    assert on_speed(compared(nccl_start(), good)) == [("perf.nccl_topology_file",)]


def test_what_a_run_did_not_log_is_no_difference():
    diagnosis = compared(steps(1.09), GOOD)
    assert (diagnosis.baseline.differences, on_speed(diagnosis)) == ((), [])
    assert "This run lacks NCCL_DEBUG=INFO lines" in diagnosis.baseline.caveats[0]


@pytest.mark.parametrize("baseline", ["missing.log", "404", ""])
def test_a_baseline_that_is_not_there_is_a_wrong_call(site, tmp_path, baseline):
    code, out, error = site.run("diagnose", write(tmp_path / "run", {"slow.log": SLOW}), "--baseline", baseline)
    assert (code, out) == (2, "")
    assert "--baseline" in error
    assert baseline in error


def test_by_job_id_the_logs_of_swept_successes_are_read_and_no_comparison_is_stored(swept):
    answer = json.loads(swept.run("diagnose", "--job", "2", "--baseline", "1", "--json")[1])
    assert answer["baseline"]["summary"] == "Slower than job 1."
    assert {record.diagnosis.performance.step_seconds for record in swept.stored()} == {0.83, 1.09}
    assert [record.diagnosis.baseline for record in swept.stored()] == [None, None]
    assert json.loads(swept.run("diagnose", "--job", "2", "--json")[1])["id"] == answer["id"]


def test_two_stored_diagnoses_through_the_api_and_on_the_page(swept):
    unread = swept.stored(job_id="1")[0].id
    with swept.client() as client:
        good, slow = (client.post("/v1/diagnoses", json={"job_id": job, "refresh": True}).json()["id"] for job in "12")
        route = f"/v1/diagnoses/{slow}"
        answer = client.get(route, params={"baseline": good}).json()
        assert (answer["id"], answer["baseline"]["gaps"][0]["slower_percent"]) == (slow, 31.3)
        assert client.get(route).json()["baseline"] is None
        assert "diagnosed again" in client.get(route, params={"baseline": unread}).json()["baseline"]["caveats"][0]
        assert client.get(route, params={"baseline": "x"}).status_code == 404
        assert "Slower than job 1." in client.get(f"/diagnoses/{slow}", params={"baseline": "1"}).text
        page = client.get(f"/diagnoses/{slow}", params={"baseline": MARKUP}).text
        assert ("is stored." in page, MARKUP in page) == (True, False)
