"""Which attempt an id stands for, and where its logs are."""

import pytest

from gpu_attribution.blueprint import BackendError
from gpu_attribution.blueprint.core.errors import UnknownJob
from gpu_attribution.engine.errors import WrongCall
from helpers.fakes.slurm import FIELDS_OF_22_05, NOW
from helpers.sites import NO_MODULE, OUT_OF_MEMORY, coverage, errors
from helpers.support import verdict

NEVER_RAN = {"NodeList": "None assigned", "steps": {}}


def test_the_workload_is_as_accounting_has_it(site, slurm):
    slurm.add("4711", start=NOW - 900, end=NOW - 600, log=[OUT_OF_MEMORY], AllocTRES="gres/gpu:h100=16,gres/gpu=16")
    diagnosis = site.diagnose("4711")
    workload = diagnosis.workload
    assert (workload.id, workload.attempt, workload.cluster, workload.user) == ("4711", 1, "lab", "u1")
    assert (workload.nodes, workload.gpu_count, workload.gpu_model) == (("gpu-1", "gpu-2"), 16, "h100")
    assert (workload.start.timestamp(), workload.end.timestamp()) == (NOW - 900, NOW - 600)
    assert verdict(diagnosis) == ("app.gpu_oom", [], [3], [])
    assert not any("--json" in call for call in slurm.calls("sacct"))


@pytest.mark.parametrize(
    ("state", "cause", "terminal_state"),
    [
        ("TIMEOUT", "scheduler.time_limit", "timeout"),
        ("PREEMPTED", "scheduler.preempted", "preempted"),
        ("CANCELLED by 1000", "scheduler.cancelled", "cancelled"),
        ("REQUEUED", "scheduler.cancelled", "cancelled"),
        ("NODE_FAIL", "host.down", "fail"),
    ],
)
def test_a_killed_job_shows_exit_code_0_and_a_failed_step(site, slurm, state, cause, terminal_state):
    slurm.add(
        "1",
        state,
        log=["starting"],
        steps={"batch": {"State": "CANCELLED", "ExitCode": ""}, "0": {"State": "FAILED", "ExitCode": "1:0"}},
    )
    diagnosis = site.diagnose("1")
    assert (diagnosis.cause, diagnosis.terminal_state, diagnosis.responsible_nodes) == (cause, terminal_state, ())


def test_a_completed_job_can_hide_a_failed_step(site, slurm):
    slurm.add("1", "COMPLETED", log=[OUT_OF_MEMORY], steps={"batch": {}, "0": {"State": "FAILED", "ExitCode": "1:0"}})
    site.sweep()
    assert [(each.diagnosis.terminal_state, each.diagnosis.cause) for each in site.stored()] == [
        ("fail", "app.gpu_oom")
    ]


def test_a_step_cancelled_at_the_memory_limit_was_cancelled_by_no_person(site, slurm):
    log = ["slurmstepd: error: StepId=1.0 exceeded memory limit (2 > 1), being killed"]
    slurm.add("1", ExitCode="9:0", log=log, steps={"batch": {}, "0": {"State": "CANCELLED by 0", "ExitCode": "0:9"}})
    assert site.diagnose("1").cause == "app.host_oom"


def test_an_unwritable_output_path_leaves_no_log(site, slurm):
    slurm.add("1", ExitCode="0:53", SubmitLine="sbatch -o /nowhere/x.out train.sh")
    diagnosis = site.diagnose("1")
    assert (diagnosis.cause, diagnosis.confidence) == ("app.launch", "medium")
    assert "/nowhere/x.out" in errors(diagnosis)


def test_node_events_name_a_lost_node_whose_log_just_stops(site, slurm):
    slurm.add("1", "NODE_FAIL", end=NOW - 600, log=["step 5 loss 2.0"])
    events = [
        ["gpu-2", NOW - 600, "Unknown", "DOWN*", "Not responding"],
        ["gpu-9", NOW - 600, "Unknown", "DOWN*", "Not responding"],
    ]
    slurm.set(
        events=[
            *events,
            ["gpu-1", NOW - 9000, NOW - 8000, "DOWN", "old"],
            ["gpu-1", NOW - 700, "Unknown", "DRAIN", "update | soon"],
        ]
    )
    assert verdict(site.diagnose("1")) == ("host.down", ["gpu-2"], [], ["gpu-2"])


@pytest.mark.parametrize(
    ("state", "reason"), [("DOWN", "epilog: reboot for a new image"), ("DRAIN", "NHC: leftover processes")]
)
def test_a_node_taken_out_after_the_job_failed_is_not_blamed(site, slurm, state, reason):
    slurm.add("1", end=NOW - 600, log=["ValueError: bad shard"], NodeList="gpu-1")
    slurm.set(events=[["gpu-1", NOW - 598, "Unknown", state, reason]])
    assert verdict(site.diagnose("1")) == ("app.exception", [], [], [])


@pytest.mark.parametrize(
    ("state", "reason"), [("DOWN", "epilog: leftover processes"), ("DRAIN", "NHC: leftover processes")]
)
def test_a_node_taken_out_after_another_was_lost_is_not_blamed_with_it(site, slurm, state, reason):
    slurm.add("1", "NODE_FAIL", end=NOW - 600, log=["step 5 loss 2.0"])
    slurm.set(
        events=[
            ["gpu-2", NOW - 600, "Unknown", "DOWN*", "Not responding"],
            ["gpu-1", NOW - 580, "Unknown", state, reason],
        ]
    )
    assert verdict(site.diagnose("1")) == ("host.down", ["gpu-2"], [], ["gpu-2"])


@pytest.mark.parametrize(("later", "blamed"), [(0, ["gpu-1"]), (20, [])])
def test_of_a_job_that_lost_a_node_only_one_set_down_at_its_end_is_blamed(site, slurm, later, blamed):
    slurm.add("1", "NODE_FAIL", end=NOW - 600, log=["step 5 loss 2.0"])
    slurm.set(events=[["gpu-1", NOW - 600 + later, "Unknown", "DOWN", "set by a script"]])
    assert verdict(site.diagnose("1"))[:2] == ("host.down", blamed)


def test_failing_node_events_cost_only_confidence(site, slurm):
    slurm.add("1", log=[OUT_OF_MEMORY])
    slurm.set(broken=["sacctmgr", "scontrol"])
    record = site.answer("1").record
    assert (record.diagnosis.cause, record.diagnosis.confidence, record.provisional) == (
        "app.gpu_oom",
        "medium",
        "sacctmgr failed",
    )


def test_later_releases_are_asked_for_the_fields_that_they_offer(site, slurm):
    slurm.set(fields=f"{FIELDS_OF_22_05} FailedNode StdOut StdErr SLUID Restarts")
    slurm.add(
        "1",
        "NODE_FAIL",
        FailedNode="gpu-2",
        StdOut="logs/%x-%S.out",
        SLUID="s5K1KKYAYG5D00",
        steps={"batch": {"StdOut": ""}},
    )
    slurm.write("logs/train-s5K1KKYAYG5D00.out", ["starting"], modified=NOW - 600)
    diagnosis = site.diagnose("1")
    assert (diagnosis.responsible_nodes, coverage(diagnosis, "job_files").sources_read) == (("gpu-2",), 1)


def test_a_name_cannot_forge_a_row(site, slurm):
    name = "a|b\x1f\n1|1|lab|x|u1|ml|batch|NODE_FAIL|0:0|1|2|gpu-2||gpu-2\r<b>"
    slurm.add("1", log=[NO_MODULE], JobName=name, SubmitLine=f"sbatch -J {name} train.sh")
    diagnosis = site.diagnose("1")
    assert verdict(diagnosis) == ("app.environment", [], [], [])
    assert diagnosis.workload.name.startswith("a|b") and diagnosis.workload.state == "FAILED"


@pytest.mark.parametrize(
    "job", ["0", "-1", "--help", "1,2", "1;id", "$(id)", "1.batch", "99999999999", "\u0661", "../1"]
)
def test_only_a_job_id_reaches_a_command(site, slurm, job):
    with pytest.raises(UnknownJob, match="not a Slurm job id"):
        site.diagnose(job)
    assert slurm.calls("sacct") == []


def test_an_unknown_job_is_not_a_failing_scheduler(site, slurm):
    with pytest.raises(UnknownJob, match="no job 5"):
        site.diagnose("5")
    slurm.set(broken=["sacct"])
    with pytest.raises(BackendError, match="failed to open persistent connection"):
        site.diagnose("5")


def test_array_tasks_go_by_either_id(site, slurm):
    slurm.add("50_1", log=[OUT_OF_MEMORY], JobIDRaw="51")
    slurm.add("50_2", log=[NO_MODULE], JobIDRaw="52")
    slurm.add("50_[3-9:2%2]", "PENDING", JobIDRaw="50", Start="Unknown", End="Unknown", **NEVER_RAN)
    assert [(each.workload.id, each.cause) for each in map(site.diagnose, ("50_1", "52"))] == [
        ("50_1", "app.gpu_oom"),
        ("50_2", "app.environment"),
    ]
    assert site.diagnose("50_5").summary == "Job 50_5 has not started."
    with pytest.raises(UnknownJob):
        site.diagnose("50_4")
    with pytest.raises(WrongCall, match=r"name one of its tasks: 50_1 \(FAILED\), 50_2"):
        site.diagnose("50")


@pytest.mark.parametrize("asked", ["60", "60+1", "61"])
def test_a_heterogeneous_job_is_one_job(site, slurm, asked):
    slurm.add("60+0", "COMPLETED", JobIDRaw="60")
    slurm.add("60+1", JobIDRaw="61", NodeList="cpu-1", steps={})
    slurm.write("slurm-60.out", [OUT_OF_MEMORY])
    diagnosis = site.diagnose(asked)
    assert (diagnosis.workload.id, diagnosis.workload.nodes, diagnosis.cause) == (
        "60",
        ("gpu-1", "gpu-2", "cpu-1"),
        "app.gpu_oom",
    )


def test_a_job_that_waits_runs_and_ends_has_one_current_diagnosis(site, slurm):
    slurm.add("1", "PENDING", Start="Unknown", End="Unknown", **NEVER_RAN)
    answers = [site.answer("1")]
    for state, log in (("RUNNING", ["step 1 loss 2.0"]), ("FAILED", [OUT_OF_MEMORY])):
        slurm.set(rows=[])
        slurm.add("1", state, start=NOW - 900, log=log)
        answers.append(site.answer("1"))
    seen = [
        (each.record.diagnosis.terminal_state, each.record.diagnosis.cause, bool(each.record.provisional))
        for each in answers
    ]
    assert seen == [("running", "none", True), ("running", "none", True), ("fail", "app.gpu_oom", False)]
    assert [each.id for each in site.stored()] == [answers[-1].record.id]


@pytest.mark.parametrize("start", ["None", NOW - 600], ids=["no start", "start at the end"])
def test_a_job_cancelled_before_it_started(site, slurm, start):
    slurm.add("1", "CANCELLED by 7", end=NOW - 600, Start=start, **NEVER_RAN)
    site.sweep()
    site.sweep()
    [record] = site.stored()
    assert (record.diagnosis.cause, record.diagnosis.workload.start, record.supersedes) == (
        "scheduler.cancelled",
        None,
        None,
    )


def test_an_id_that_wrapped_is_another_job_and_no_attempt(site, slurm):
    slurm.add("1", "TIMEOUT", end=NOW - 90 * 86400)
    slurm.add("1", log=[OUT_OF_MEMORY])
    assert (site.diagnose("1").workload.attempt, site.diagnose("1").cause) == (1, "app.gpu_oom")
    with pytest.raises(UnknownJob, match="no attempt 2"):
        site.diagnose("1", attempt=2)


def test_a_job_that_shrank_is_one_attempt(site, slurm):
    slurm.add("1", "RESIZING", start=NOW - 2000, end=NOW - 1000, NodeList="gpu-[1-4]")
    slurm.add("1", start=NOW - 1000, end=NOW - 600, log=[OUT_OF_MEMORY], steps={})
    site.sweep()
    site.sweep()
    [record] = site.stored()
    assert (record.diagnosis.workload.attempt, len(record.diagnosis.workload.nodes), record.supersedes) == (1, 4, None)


def test_several_clusters(site, slurm):
    site.configure(slurm=site.settings["slurm"] | {"clusters": ["lab", "other"]})
    slurm.add("1", "TIMEOUT")
    slurm.add("1", "PREEMPTED", Cluster="other")
    slurm.add("2", "TIMEOUT", Cluster="other")
    assert (site.diagnose("1", cluster="other").cause, site.diagnose("2").workload.cluster) == (
        "scheduler.preempted",
        "other",
    )
    with pytest.raises(WrongCall, match="on lab, other; name its cluster"):
        site.diagnose("1")
    with pytest.raises(UnknownJob, match="no cluster 'all'"):
        site.diagnose("1", cluster="all")
    site.sweep()
    assert len(site.stored()) == 3


@pytest.mark.parametrize(
    ("known", "path"),
    [
        ({"remembered": "{work}/set by a variable-7-%N.log"}, "set by a variable-7-gpu-1.log"),
        ({"line": "sbatch --output=logs/%x.%5j.%u.out train.sh"}, "logs/train.00007.u1.out"),
        ({"line": "sbatch -o my logs/%j.out -N2 train.sh"}, "my logs/7.out"),
        ({"line": "sbatch -e%j.err train.sh"}, "7.err"),
        ({"line": "sbatch -o 100%%-[a]{b}*.out train.sh"}, "100%-[a]{b}*.out"),
        ({"line": "sbatch -o a\\%j.out train.sh"}, "a%j.out"),
        ({"line": "sbatch train.sh -o model.pt"}, "slurm-7.out"),
        (
            {"script": '#!/bin/sh\n#SBATCH -N2\n#SBATCH --output "a b-%j.out" # log\ntrue\n#SBATCH -o late.out'},
            "a b-7.out",
        ),
        ({"file": "#!/bin/sh\n#SBATCH -o from-disk-%j.out\n"}, "from-disk-7.out"),
        ({"step": "srun -l -o ranks/%J-%N-%2t.out python train.py"}, "ranks/7.0-gpu-2-09.out"),
    ],
)
def test_the_log_is_found_wherever_its_path_is_still_known(site, slurm, known, path):
    steps = {"batch": {}, "0": {"SubmitLine": known.get("step", "srun true")}}
    slurm.add("7", SubmitLine=known.get("line", "sbatch train.sh"), steps=steps)
    remembered = {"7": {"StdOut": known["remembered"].format(work=slurm.work)}} if "remembered" in known else {}
    slurm.set(remembered=remembered, scripts={"7": known.get("script", "NONE")})
    slurm.write("train.sh", known.get("file", "#!/bin/sh\n"))
    for decoy in ("model.pt", "late.out", "ranks/70.0-gpu-2-09.out", "100%-a{b}x.out"):
        slurm.write(decoy, [NO_MODULE], modified=NOW - 600)
    slurm.write(path, [OUT_OF_MEMORY], modified=NOW - 600)
    [symptom] = site.diagnose("7").symptoms
    assert [each.source for each in symptom.evidence] == [str(slurm.work / path)]


def test_a_path_that_the_controller_has_forgotten_is_remembered(site, slurm):
    slurm.add("1", "RUNNING", start=NOW - 900)
    log = slurm.write("odd-1.log", ["starting"])
    slurm.set(remembered={"1": {"StdOut": str(log), "JobState": "RUNNING"}})
    site.diagnose("1")
    slurm.set(rows=[], remembered={})
    slurm.add("1", start=NOW - 900)
    slurm.write("odd-1.log", ["starting", OUT_OF_MEMORY])
    assert site.diagnose("1").cause == "app.gpu_oom"
