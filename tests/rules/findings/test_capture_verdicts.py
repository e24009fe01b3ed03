"""What a capture may conclude. The job runs from 10:00 to 12:11, and stalls at noon. All output is synthetic."""

import pytest

from helpers.builders.printouts import BRAKE, HOT, findings_with_nodes, ibstat, labelled, port, query, script_header
from helpers.support import OFF_THE_BUS, cancelled, diagnose, findings, job, kernel, progress, raised, timeouts, verdict

STALLED = [progress(), timeouts(range(16))]
NOTHING = ("unknown", [], [], [])


def beside(files, log=STALLED, **settings):
    return diagnose({"job.toml": job(**settings), "slurm-77.out": log, **files})


@pytest.mark.parametrize(
    ("state", "cause", "finding"),
    [
        (BRAKE, "gpu.power", "perf.gpu_throttled"),
        (HOT, "gpu.thermal", "perf.gpu_throttled"),
        ({"Remapping Failure Occurred": "Yes"}, "gpu.memory", "gpu.row_remap_failed"),
    ],
)
def test_a_capture_of_the_jobs_node_at_the_failure_names_the_cause(state, cause, finding):
    diagnosis = beside({"gpu-2/smi.txt": query({}, state), "gpu-1/smi.txt": query({}, {})})
    assert (verdict(diagnosis), findings_with_nodes(diagnosis)) == (
        (cause, ["gpu-2"], [], ["gpu-2"]),
        [(finding, ["gpu-2"])],
    )
    assert (diagnosis.origin.gpu.pci_address, diagnosis.origin.gpu.uuid) == ("0000:19:00", "GPU-1")


@pytest.mark.parametrize(
    "files",
    [
        {"smi.txt": query(BRAKE)},
        {"gpu-2/smi.txt": query(BRAKE, time=None)},
        {"gpu-2/grep.txt": ["    HW Power Brake Slowdown : Active"]},
    ],
)
def test_one_that_lacks_its_node_or_its_time_drains_nothing(files):
    diagnosis = beside(files)
    assert (verdict(diagnosis), diagnosis.confidence) == (("gpu.power", [], [], []), "low")


@pytest.mark.parametrize(
    "files",
    [
        {"gpu-2/smi.txt": query(BRAKE, date="Tue Mar  3")},
        {"gpu-2/smi.txt": query(BRAKE, time="10:30:00")},
        {"gpu-2/smi.txt": query(BRAKE, time="15:00:00")},
        {"gpu-9/smi.txt": query(BRAKE)},
        {"gpu-2/smi.txt": query({"Pending": "Yes"})},
        {"gpu-2/smi.txt": query({"SW Thermal Slowdown": "Active"})},
    ],
)
def test_one_of_another_time_or_node_or_of_a_lesser_fault_is_only_a_finding(files):
    diagnosis = beside(files)
    assert (verdict(diagnosis), len(diagnosis.findings)) == (NOTHING, 1)


def test_a_finding_says_how_far_from_the_job_it_was_captured():
    [finding] = beside({"gpu-2/smi.txt": query(BRAKE, time="15:12:00")}).findings
    assert "(captured 3h after the job ended)" in finding.summary


def test_a_job_that_trained_on_below_its_own_printout_outlived_it():
    printed = labelled({f"{task}: ": query(BRAKE if task == 1 else {}, time="11:59:00") for task in range(4)})
    diagnosis = beside({}, log=[printed, *STALLED])
    assert (verdict(diagnosis), findings_with_nodes(diagnosis)) == (NOTHING, [("perf.gpu_throttled", ["gpu-2"])])


@pytest.mark.parametrize(
    ("log", "state", "cause"),
    [
        ([progress(), raised(5, "KeyError: 'labels'")], "FAILED", "app.exception"),
        ([progress(), raised(5, "ValueError: the batch is empty")], "FAILED", "app.exception"),
        ([progress("12:05"), cancelled("12:10:30", "TIME LIMIT")], "TIMEOUT", "scheduler.time_limit"),
        ([progress("12:05"), cancelled("12:10:30")], "CANCELLED", "scheduler.cancelled"),
        (progress("12:05"), "RUNNING", "none"),
        (progress("12:05"), "FAILED", "gpu.power"),
    ],
)
def test_a_slow_node_is_not_blamed_for_an_end_that_it_cannot_explain(log, state, cause):
    diagnosis = beside({"gpu-2/smi.txt": query(BRAKE, time="12:10:00")}, log=log, state=state)
    assert (verdict(diagnosis)[3], diagnosis.responsible_nodes) == ([], ())
    assert (diagnosis.cause, findings(diagnosis)) == (cause, ["perf.gpu_throttled"])


def test_a_firm_fault_on_another_node_wins():
    files = {"gpu-2/smi.txt": query(BRAKE, time="11:59:00"), "gpu-3/syslog": kernel("12:00:00", "gpu-3", OFF_THE_BUS)}
    diagnosis = beside(files)
    assert (verdict(diagnosis), findings(diagnosis)) == (
        ("gpu.off_bus", ["gpu-3"], [], ["gpu-3"]),
        ["perf.gpu_throttled"],
    )


def test_a_brake_on_several_nodes_is_the_racks():
    assert verdict(beside({f"gpu-{node}/smi.txt": query(BRAKE) for node in (1, 2)})) == ("gpu.power", [], [], [])


def test_a_capture_alone_says_what_is_wrong_and_drains_nothing():
    diagnosis = diagnose({"gpu-2/smi.txt": query(BRAKE)})
    assert (verdict(diagnosis), diagnosis.terminal_state) == (("gpu.power", ["gpu-2"], [], []), "unknown")


def test_the_scripts_time_outranks_a_tools_local_one():
    lines = [*script_header("gpu-2", time="12:05:00"), *query(BRAKE, time="04:05:01")]
    assert verdict(beside({"a.txt": lines})) == ("gpu.power", ["gpu-2"], [], ["gpu-2"])


def test_a_dead_port_may_be_the_cause_but_a_spare_one_is_not():
    header = script_header("gpu-2", time="12:05:00")
    assert verdict(beside({"a.txt": [*header, *ibstat(port(), port(), port(0))]})) == ("network.link", [], [], [])
    assert verdict(beside({"a.txt": [*header, *ibstat(port(), port(), port(0, "Ethernet"))]})) == NOTHING
