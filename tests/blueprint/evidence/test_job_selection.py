"""Which job, which attempt, and in which zone."""

import pytest

from gpu_attribution.engine import InputError
from helpers.support import OFF_THE_BUS, cancelled, diagnose, findings, job, progress, raised, verdict

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
HEADER = "JobID|JobName|State|ExitCode|Start|End|NodeList"
REQUEUED = [
    HEADER,
    "77|a|NODE_FAIL|0:0|2026-03-04T10:00:00|2026-03-04T10:30:00|gpu-[1-2]",
    "77|a|FAILED|1:0|2026-03-04T10:30:30|2026-03-04T12:00:00|gpu-[1,3]",
]
APPENDED = [
    progress("10:15"),
    cancelled("10:30:00", "NODE FAILURE"),
    "srun: error: Node failure on gpu-2",
    progress()[4:],
    raised(1, OOM),
]


@pytest.mark.parametrize(
    "names",
    [("slurm-4711.out", "slurm-4712.out"), ("llama-4711.err", "llama-4712.err"), ("4711_0_log.err", "4712_0_log.err")],
)
def test_several_jobs_are_listed_until_one_is_picked(names):
    files = dict(zip(names, [[OOM], raised(None, "KeyError: 'x'")], strict=True))
    with pytest.raises(InputError, match="several jobs here: 4711, 4712"):
        diagnose(files)
    assert diagnose(files, job="4711").cause == "app.gpu_oom"
    diagnosis = diagnose(files | {"job.toml": "id = 4712"})
    assert diagnosis.cause == "app.exception"
    assert (diagnosis.coverage[-1].source, diagnosis.coverage[-1].error) == (names[0], "skipped: belongs to job 4711")
    with pytest.raises(InputError, match="no single job 9 here"):
        diagnose(files, job="9")


@pytest.mark.parametrize(
    "names",
    [
        ("rank-1000.out", "rank-1001.out"),
        ("log_999.err", "log_1000.err"),
        ("run_20260304_1200.out", "run_20260305_1200.out"),
    ],
)
def test_other_numbers_in_names_are_not_jobs(names):
    assert diagnose(dict.fromkeys(names, OOM)).workload.id is None


def test_folders_with_their_own_job_toml():
    files = {"a/job.toml": "id = 1", "a/out": OOM, "b/job.toml": "id = 2", "b/out": raised(None, "KeyError: 'x'")}
    with pytest.raises(InputError, match="1 in a, 2 in b"):
        diagnose(files)
    assert [diagnose(files, job=number).cause for number in "12"] == ["app.gpu_oom", "app.exception"]


def test_several_attempts_are_listed_until_one_is_picked():
    files = {"sacct.txt": REQUEUED, "slurm-77.out": APPENDED}
    with pytest.raises(
        InputError, match=r"several attempts: 1 \(NODE_FAIL, started 2026-03-04 10:00:00 UTC\), 2 \(FAILED"
    ):
        diagnose(files)
    assert verdict(diagnose(files, attempt=1)) == ("host.down", ["gpu-2"], [], ["gpu-2"])
    assert verdict(diagnose(files, attempt=2)) == ("app.gpu_oom", [], [1], [])
    assert diagnose(files | {"job.toml": "start = 2026-03-04T10:30:30Z"}).workload.attempt == 2
    with pytest.raises(InputError, match="no attempt 3"):
        diagnose(files, attempt=3)


def test_an_earlier_attempts_lost_node_is_never_blamed_for_a_silent_rerun():
    assert verdict(diagnose({"sacct.txt": REQUEUED, "slurm-77.out": APPENDED[:3]}, attempt=2)) == (
        "unknown",
        [],
        [],
        [],
    )


def test_an_appended_log_alone_gives_its_last_attempt_and_lists_the_others():
    last = diagnose({"slurm-77.out": APPENDED})
    assert (verdict(last), last.workload.attempt) == (("app.gpu_oom", [], [1], []), 2)
    assert "scope.several_attempts" in findings(last)
    assert verdict(diagnose({"slurm-77.out": APPENDED}, attempt=1)) == ("host.down", ["gpu-2"], [], ["gpu-2"])


def test_a_controller_log_of_several_jobs():
    log = [
        "[2026-03-04T12:05:00.100] Killing JobId=76 on failed node gpu-9",
        "[2026-03-04T12:06:00.100] Time limit exhausted for JobId=77",
    ]
    with pytest.raises(InputError, match=r"several jobs \(76, 77\)"):
        diagnose({"slurmctld.log": log})
    assert verdict(diagnose({"slurmctld.log": log}, job="77")) == ("scheduler.time_limit", [], [], [])


@pytest.mark.parametrize(
    ("rows", "cause", "state"),
    [
        ([HEADER, "77|a|COMPLETED|0:0|||gpu-1", "77.0|a|FAILED|1:0|||gpu-1"], "unknown", "fail"),
        (
            [HEADER, "77|a|COMPLETED|0:0|||gpu-1", "77.0|a|FAILED|1:0|||gpu-1", "77.1|a|COMPLETED|0:0|||gpu-1"],
            "none",
            "pass",
        ),
        ([HEADER, "77|a|FAILED|1:0|||gpu-1", "77.0|a|OUT_OF_MEMORY|0:125|||gpu-1"], "app.host_oom", "fail"),
        ([HEADER, "77|a|b\nc|CANCELLED by 5|0:0|None|Unknown|None assigned"], "scheduler.cancelled", "cancelled"),
        ([HEADER, "77|a|RUNNING|0:0|1772618400|Unknown|gpu-1"], "none", "running"),
        ([HEADER, "77|a|FAILED|0:53|||gpu-1"], "app.launch", "fail"),
        (["JobID,State,NodeList", '77,TIMEOUT,"gpu-[1,4]"'], "scheduler.time_limit", "timeout"),
        (["JobID\tState\r77\tPREEMPTED"], "scheduler.preempted", "preempted"),
        ([HEADER + "|", "77|a|TIMEOUT|0:0|||gpu-1|"], "scheduler.time_limit", "timeout"),
        (
            ["$ sacct -j 77", "JobID      State ExitCode", "----- ---------- --------", "77    OUT_OF_ME+    0:125"],
            "app.host_oom",
            "fail",
        ),
    ],
)
def test_accounting_records(rows, cause, state):
    diagnosis = diagnose({"saved": rows})
    assert (diagnosis.cause, diagnosis.terminal_state, diagnosis.workload.id) == (cause, state, "77")


def test_a_heterogeneous_job_has_the_nodes_of_all_its_parts():
    rows = [HEADER, "77+0|a|FAILED|1:0|2026-03-04T10:00:00||gpu-[9-10]", "77+1|a|FAILED|1:0|2026-03-04T10:00:00||cpu-1"]
    assert diagnose({"sacct": rows}).workload.nodes == ("gpu-9", "gpu-10", "cpu-1")


@pytest.mark.parametrize(
    ("described", "flag", "time"),
    [
        ("start = 2026-03-04T00:00:00Z", None, "2026-03-04 12:00"),
        ("start = 2026-03-04T00:00:00+02:00", None, "2026-03-04 10:00"),
        ('start = 2026-03-04T00:00:00+02:00\ntimezone = "America/New_York"', None, "2026-03-04 17:00"),
        ('start = 2026-03-04T00:00:00\ntimezone = "America/New_York"', "Asia/Tokyo", "2026-03-04 03:00"),
        ("start = 2025-12-31T00:00:00Z", None, "2026-03-04 12:00"),
    ],
)
def test_zone_and_year_of_a_time_that_has_neither(described, flag, time):
    diagnosis = diagnose(
        {"job.toml": described, "syslog": f"Mar  4 12:00:00 gpu-2 kernel: {OFF_THE_BUS}"}, timezone=flag
    )
    assert f"{diagnosis.origin.time:%F %R}" == time


def test_a_year_comes_from_another_log_and_never_from_the_clock():
    syslog = {"syslog": f"Mar  4 12:00:00 gpu-2 kernel: {OFF_THE_BUS}"}
    assert diagnose(syslog).origin.time is None
    assert diagnose(syslog | {"out": progress()}).origin.time.year == 2026


def test_a_log_wholly_outside_the_window_gets_a_hint():
    assert "scope.log_outside_window" in findings(
        diagnose({"job.toml": job(), "out": f"2026-03-04 20:00:00 ERROR {OOM}"})
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("node = 'a'", "unknown key 'node'"),
        ("start = 'yesterday'", "start: should be a valid datetime"),
        ("nodes = 3", "nodes: should be a list"),
        ("nodes = 'a[1-'", "is not a node name or a hostlist"),
        ("nodes = ['a;reboot']", "is not a node name or a hostlist"),
        ("nodes = 'a[1-999999999]'", "more than 200,000 nodes"),
        ("timezone = '../etc'", "unknown time zone"),
        ("gpus_per_node = -1", "gpus_per_node: should be greater"),
        ("start = 2026-03-04T10:00:00Z\nend = 2026-03-04T09:00:00Z", "is before start"),
    ],
)
def test_a_malformed_job_toml_names_its_fault(text, message):
    with pytest.raises(InputError, match=f"^job.toml: .*{message}"):
        diagnose({"job.toml": text})


@pytest.mark.parametrize("form", ["train-{}.log", "{}/train.log"])
def test_files_named_alike_but_for_the_id(form):
    assert (
        diagnose({form.format(3999): OOM, form.format(4711): raised(None, "KeyError: 'x'")}, job="4711").cause
        == "app.exception"
    )


def test_logs_that_name_their_own_jobs():
    files = {"a": [OOM, cancelled("12:00:00")], "b": [cancelled("12:00:00", "TIME LIMIT").replace("77", "78")]}
    with pytest.raises(InputError, match="several jobs here: 77, 78"):
        diagnose(files)
    assert [diagnose(files, job=number).cause for number in ("77", "78")] == ["app.gpu_oom", "scheduler.time_limit"]


def test_the_only_log_is_read_with_a_warning_if_it_is_named_for_another_job():
    diagnosis = diagnose({"job.toml": "id = 4711", "slurm-3999.out": OOM})
    assert (diagnosis.confidence, diagnosis.coverage[-1].error) == (
        "medium",
        "read, but named for job 3999 and not 4711",
    )


def test_only_torchruns_last_restart_is_read():
    assert (
        diagnose({"r/attempt_0/0/stderr.log": OOM, "r/attempt_1/0/stderr.log": raised(None, "KeyError: 'x'")}).cause
        == "app.exception"
    )


def test_a_rerun_that_fails_before_its_first_step():
    log = [OOM, cancelled("12:00:00", "JOB REQUEUE"), "2026-03-04 12:03:00 starting", raised(None, "KeyError: 'x'")]
    assert diagnose({"out": log}).cause == "app.exception"


def test_job_toml_shows_that_numbers_in_names_are_not_job_ids():
    assert diagnose({"job.toml": "id = 4711", "train.31337.err": OOM, "train.31338.err": "ok"}).cause == "app.gpu_oom"
