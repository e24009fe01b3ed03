"""Each attempt is diagnosed from its own part of the log, and keeps its evidence when the log is gone."""

import gzip
from datetime import UTC, datetime

import pytest

from helpers.fakes.slurm import NOW
from helpers.sites import NO_MODULE, OUT_OF_MEMORY, coverage, errors, quoted
from helpers.support import OFF_THE_BUS, diagnose_paths, verdict

FIRST, SECOND, THIRD = ({"start": NOW - ago, "end": NOW - ago + 1000} for ago in (9000, 6000, 3000))
APPEND = {"SubmitLine": "sbatch --open-mode=append train.sh"}


def stamp(seconds):
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}"


LOST_NODE = [
    f"slurmstepd: error: *** JOB 1 ON gpu-1 CANCELLED AT {stamp(FIRST['end'])} DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ***",
    "srun: error: Node failure on gpu-2",
]


def steps(attempt, count=3):
    return [
        f"[{stamp(attempt['start'] + 10 + step * 900 // count)}] iteration {step} | lm loss: 2.5"
        for step in range(count)
    ]


@pytest.mark.parametrize(
    "log",
    [
        ["loading", *LOST_NODE, "loading", OUT_OF_MEMORY],
        ["loading", *LOST_NODE, "resuming", OUT_OF_MEMORY],
        [*steps(FIRST), *LOST_NODE, *steps(SECOND), OUT_OF_MEMORY],
        [*steps(FIRST, 30_000), *LOST_NODE, *steps(SECOND, 30_000), OUT_OF_MEMORY],
    ],
    ids=["undated", "another first line", "dated", "large"],
)
def test_an_appended_log_is_divided(site, slurm, log):
    slurm.add("1", "NODE_FAIL", **FIRST, **APPEND)
    slurm.add("1", **SECOND, **APPEND, log=log)
    first, second = site.diagnose("1", attempt=1), site.diagnose("1")
    assert verdict(first) == ("host.down", ["gpu-2"], [], ["gpu-2"]) and "CUDA" not in quoted(first)
    assert verdict(second) == ("app.gpu_oom", [], [3], []) and second.workload.attempt == 2
    assert second.symptoms[0].evidence[0].line == len(log)


def test_a_log_without_any_date_is_divided_where_it_begins_again(site, slurm):
    slurm.set(settings={"JobFileAppend": "1"})
    slurm.add("1", "REQUEUED", **FIRST)
    slurm.add("1", "REQUEUED", **SECOND)
    slurm.add(
        "1", **THIRD, log=["run 1", "run 1", NO_MODULE, "run 2", "run 2", "fine", "run 3", "run 3", OUT_OF_MEMORY]
    )
    causes = [site.diagnose("1", attempt=number).cause for number in (1, 2, 3)]
    assert causes == ["app.environment", "scheduler.cancelled", "app.gpu_oom"]


@pytest.mark.parametrize("log", [[OUT_OF_MEMORY], [OUT_OF_MEMORY, *steps(SECOND)]])
def test_the_log_of_a_rerun_is_not_held_against_the_attempt_before(site, slurm, log):
    slurm.add("1", "PREEMPTED", **FIRST)
    slurm.add("1", **SECOND, log=log)
    record = site.answer("1", attempt=1).record
    assert (record.diagnosis.cause, record.diagnosis.confidence, record.provisional) == (
        "scheduler.preempted",
        "medium",
        None,
    )
    assert "--open-mode=append" in errors(record.diagnosis) and "CUDA" not in quoted(record.diagnosis)


@pytest.mark.parametrize("modified", [FIRST["start"] - 5000, THIRD["end"]], ids=["earlier", "later"])
def test_a_log_that_another_job_wrote_under_the_same_name_is_not_read(site, slurm, modified):
    slurm.add("4711", **FIRST, SubmitLine="sbatch -o train.log train.sh")
    slurm.write("train.log", [OUT_OF_MEMORY], modified=modified)
    assert site.diagnose("4711").cause == "unknown"


@pytest.mark.parametrize("filler", [0, 60_000], ids=["small", "large"])
def test_diagnosing_again_loses_nothing_that_the_requeue_emptied(any_site, slurm, filler, tmp_path):
    noise = [f"worker {number % 7} is writing out its state, which takes a while" for number in range(filler)]
    slurm.add("1", "NODE_FAIL", **FIRST, log=[*steps(FIRST), *noise, *LOST_NODE, *noise])
    before = any_site.answer("1").record
    slurm.add("1", **SECOND, log=[OUT_OF_MEMORY])
    for _ in range(2):
        after = any_site.answer("1", attempt=1, refresh=True).record
        assert after.id != before.id and coverage(after.diagnosis, "store").sources_read == 1
        assert verdict(after.diagnosis) == verdict(before.diagnosis) == ("host.down", ["gpu-2"], [], ["gpu-2"])
        assert [each.evidence for each in after.diagnosis.symptoms if each.name != "scheduler-state"] == [
            each.evidence for each in before.diagnosis.symptoms if each.name != "scheduler-state"
        ]
    assert any_site.service().diagnoses.get(before.id).diagnosis == before.diagnosis
    assert any_site.run("bundle", "--job", "1", "--attempt", "1", tmp_path / "case")[0] == 0
    assert verdict(diagnose_paths(tmp_path / "case")) == verdict(before.diagnosis)


@pytest.mark.parametrize("rotation", ["renamed", "deleted"])
def test_a_rotated_kernel_log_is_neither_lost_nor_counted_twice(site, slurm, tmp_path, rotation):
    site.configure(files={"node_logs": [f"{slurm.work}/{{node}}/syslog*"]})
    slurm.add("1", **FIRST, log=["starting"])
    syslog = slurm.write("gpu-2/syslog", [f"{stamp(FIRST['end'] - 5)}+00:00 gpu-2 kernel: {OFF_THE_BUS}"])
    assert site.diagnose("1").cause == "gpu.off_bus"
    if rotation == "renamed":
        syslog.with_name("syslog.1.gz").write_bytes(gzip.compress(syslog.read_bytes()))
    slurm.write("gpu-2/syslog", [f"{stamp(NOW)}+00:00 gpu-2 systemd[1]: Finished Rotate log files."])
    after = site.diagnose("1", refresh=True)
    assert (verdict(after), after.symptoms[0].count) == (("gpu.off_bus", ["gpu-2"], [], ["gpu-2"]), 1)


def test_a_log_that_is_still_there_is_read_and_not_its_copy(site, slurm):
    slurm.add("1", "RUNNING", start=FIRST["start"], log=["error: something odd"])
    site.diagnose("1")
    slurm.set(rows=[])
    slurm.add("1", **FIRST, log=["error: something odd", OUT_OF_MEMORY])
    assert "store" not in {entry.collector for entry in site.diagnose("1").coverage}


ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"


@pytest.mark.parametrize(
    ("job", "name", "raw"),
    [("4711", "train.log", "4711"), ("4711_0", "arr-4711.log", "4712"), ("4711_1", "arr-4711.log", "4711")],
)
def test_the_next_job_to_use_a_path_changes_no_verdict(site, slurm, job, name, raw):
    slurm.add(job, **FIRST, JobIDRaw=raw, NodeList="gpu-1", SubmitLine=f"sbatch -o {name} train.sh")
    slurm.write(name, [NO_MODULE], modified=FIRST["end"])
    assert site.diagnose(job).cause == "app.environment"
    slurm.write(name, [f"[{stamp(FIRST['end'] + 6)}] starting", ECC], modified=FIRST["end"] + 7)
    assert verdict(site.diagnose(job, refresh=True)) == ("app.environment", [], [], [])


@pytest.mark.parametrize(("ending", "cause"), [([], "unknown"), ([NO_MODULE], "app.environment")])
def test_no_node_is_blamed_for_a_line_that_may_be_the_attempt_befores(site, slurm, ending, cause):
    slurm.add("1", "NODE_FAIL", **FIRST, **APPEND, NodeList="gpu-1")
    slurm.add("1", **SECOND, **APPEND, NodeList="gpu-2", log=["from scratch", ECC, "resuming", *ending])
    diagnosis = site.diagnose("1")
    assert verdict(diagnosis) == (cause, [], [], []) and diagnosis.confidence != "high"
    assert [each.cause for each in diagnosis.alternatives] == ["gpu.memory"]


@pytest.mark.parametrize(
    "command",
    ["srun python3 a.py --output other.log", "srun -l ./train -o other.log", "srun -N 2 --mpi=pmix train -e other.log"],
)
def test_a_programs_own_output_option_names_no_log(site, slurm, command):
    slurm.add(
        "1",
        **FIRST,
        NodeList="gpu-1",
        steps={"batch": {}, "0": {"SubmitLine": command}},
        SubmitLine="sbatch job -o other.log",
    )
    slurm.write("other.log", [ECC], modified=FIRST["end"])
    assert site.diagnose("1").cause == "unknown"


@pytest.mark.parametrize(
    ("cluster", "log"), [("Asia/Tokyo", 0), ("America/Los_Angeles", 0), ("UTC", 19800), ("Asia/Tokyo", -18000)]
)
def test_a_job_may_keep_another_zone_than_its_cluster(site, slurm, cluster, log):
    slurm.add(
        "2", **SECOND, log=[*steps({"start": SECOND["start"] + log}), f"[{stamp(SECOND['end'] + log)}] {OUT_OF_MEMORY}"]
    )
    diagnosis = site.configure(timezone=cluster).diagnose("2")
    assert (diagnosis.cause, diagnosis.origin.time.timestamp()) == ("app.gpu_oom", SECOND["end"])


def test_dates_in_another_zone_do_not_pass_a_reruns_log_off_as_the_attempt_befores(site, slurm):
    slurm.add("1", "PREEMPTED", start=NOW - 100_000, end=NOW - 6100)
    slurm.add("1", **SECOND, log=[*steps(SECOND), OUT_OF_MEMORY])
    assert "emptied" in errors(site.configure(timezone="Asia/Tokyo").diagnose("1", attempt=1))


def test_a_packed_log_of_several_attempts_blames_no_node_for_an_undated_line(site, slurm):
    site.configure(files={"job_logs": ["{work_dir}/{job_id}.log.gz"]})
    slurm.add("1", "PREEMPTED", **FIRST, NodeList="gpu-1")
    slurm.add("1", **SECOND, NodeList="gpu-2")
    slurm.add("2", **SECOND, NodeList="gpu-2")
    for job in "12":
        (slurm.work / f"{job}.log.gz").write_bytes(gzip.compress(ECC.encode()))
    assert [site.diagnose(job, attempt=1).responsible_nodes for job in "12"] == [(), ("gpu-2",)]
