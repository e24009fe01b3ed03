"""job.toml and sacct's output as people save and type them: the clean file's result, or a message with the cause."""

from datetime import datetime

import pytest

from gpu_attribution.engine import InputError
from helpers.support import DAY, OFF_THE_BUS, diagnose, job, kernel, progress, raised, timeouts, verdict

DEAD_GPU = ("gpu.off_bus", ["gpu-2"], [], ["gpu-2"])
# The fault on gpu-1 is of another day.
LOGS = {
    "out": [progress(), timeouts(range(16))],
    "gpu-1/syslog": [
        f"2026-03-02T12:00:00+00:00 gpu-1 kernel: {OFF_THE_BUS}",
        kernel("09:00:00", "gpu-1", "Linux version 6.8.0 (a@b) #1 SMP"),
    ],
    "gpu-2/syslog": [kernel("12:00:00", "gpu-2", OFF_THE_BUS)],
}
HEADER = "JobID|JobIDRaw|JobName|User|Account|Partition|State|ExitCode|Start|End|NodeList|AllocTRES"
START, END = datetime.fromisoformat(f"{DAY}T10:00:00Z"), datetime.fromisoformat(f"{DAY}T12:11:00Z")


def sacct(form="%Y-%m-%dT%H:%M:%S"):
    start, end = (str(int(each.timestamp())) if form == "%s" else each.strftime(form) for each in (START, END))
    return [
        HEADER,
        f"77|77|train|ana|ml|gpu|FAILED|1:0|{start}|{end}|gpu-[1-4]|gres/gpu=16,node=4",
        f"77.batch|77.batch|batch||ml||FAILED|1:0|{start}|{end}|gpu-1|gres/gpu=4,node=1",
    ]


def said(diagnosis):
    return " ".join(f"{entry.source}: {entry.error}" for entry in diagnosis.coverage if entry.error)


@pytest.mark.parametrize(
    "name", ["job.TOML", "Job.toml", "job.toml.txt", "JOB.TOML.TXT", "job.toml.toml", "job (1).toml"]
)
def test_job_toml_under_the_names_that_editors_give_it(name):
    assert diagnose(LOGS | {name: job()}) == diagnose(LOGS | {"job.toml": job()})


def test_two_job_files_must_agree():
    assert verdict(diagnose(LOGS | {"job.toml": job(), "job.toml.txt": job()})) == DEAD_GPU
    with pytest.raises(InputError, match=r"job.toml and job.toml.txt both describe the job, and differ"):
        diagnose(LOGS | {"job.toml": job(), "job.toml.txt": job("COMPLETED")})


@pytest.mark.parametrize("name", ["job.txt", "job-77.toml", "job.toml.bak"])
def test_a_job_file_of_another_name_is_pointed_out(name):
    assert f"{name}: skipped: it describes a job; rename it job.toml" in said(diagnose(LOGS | {name: job()}))


@pytest.mark.parametrize("day", [DAY, f'"{DAY}"', '"4 March 2026"', '"04.03.2026"', '"2026/03/04"'])
def test_a_date_without_a_time_is_that_whole_day(day):
    found = diagnose(LOGS | {"job.toml": f'state = "FAILED"\nnodes = "gpu-[1-4]"\nstart = {day}\nend = {day}\n'})
    assert (f"{found.workload.start:%F %T}", f"{found.workload.end:%F %T}") == (f"{DAY} 00:00:00", f"{DAY} 23:59:59")
    assert verdict(found) == DEAD_GPU


def test_a_whole_day_is_that_of_the_files_zone():
    found = diagnose({"job.toml": f'end = {DAY}\ntimezone = "Asia/Tokyo"'})
    assert f"{found.workload.end:%F %T}" == f"{DAY} 14:59:59"


@pytest.mark.parametrize("hour", ["02", "18"])
def test_a_fault_on_the_same_day_that_the_job_did_not_feel_blames_no_node(hour):
    files = {
        "job.toml": f'state = "FAILED"\nnodes = "gpu-[1-4]"\nstart = {DAY}\nend = {DAY}\n',
        "out": [progress(), raised(0, "KeyError: 'labels'")],
        "gpu-2/syslog": [kernel(f"{hour}:00:00", "gpu-2", OFF_THE_BUS)],
    }
    assert verdict(diagnose(files)) == ("app.exception", [], [0], [])


@pytest.mark.parametrize(("code", "cause"), [("1:0", "unknown"), ("127:0", "app.environment"), ("0:11", "app.crash")])
def test_an_exit_code_means_what_it_does_in_sacct(code, cause):
    typed = diagnose({"job.toml": f'id = "77"\nstate = "FAILED"\nexit_code = "{code}"'})
    saved = diagnose({"sacct": ["JobID|State|ExitCode", f"77|FAILED|{code}"]})
    assert (
        (typed.cause, typed.workload.exit_code)
        == (saved.cause, saved.workload.exit_code)
        == (cause, int(code.split(":")[0]))
    )


REFUSED = [
    ("nodes", "2", '"2" may be a count or a name'),
    ("nodes", "2 nodes", '"2" may be a count or a name'),
    ("nodes", "1-4", '"1-4" may be a count or a name'),
    ("nodes", 2, "and not a count"),
    ("start", "03/04/2026 10:00", "03/04/2026 may have its day or its month first"),
    ("start", "26-03-04 10:00", "may have its year or its day first"),
    ("end", "4 Mar 12:10", "should be a valid datetime or date"),
]


@pytest.mark.parametrize(("key", "value", "cause"), REFUSED)
def test_what_is_ambiguous_is_refused_in_a_file_and_in_a_request(site, key, value, cause):
    with pytest.raises(InputError, match=f"^job.toml: {key}: .*{cause}"):
        diagnose({"job.toml": f"{key} = {value!r}"})
    with site.client() as client:
        answer = client.post("/v1/attributions", json={"workload": {key: value}, "observations": []})
    assert answer.status_code == 422 and cause in answer.json()["detail"]


def test_a_request_takes_the_same_forms(site):
    workload = {"state": "FAILED", "exit_code": "1:0", "start": DAY, "end": DAY, "nodes": ["2"]}
    with site.client() as client:
        found = client.post("/v1/attributions", json={"workload": workload, "observations": []}).json()["workload"]
    assert (found["exit_code"], found["end"], found["nodes"]) == (1, f"{DAY}T23:59:59Z", ["2"])


def test_a_line_that_is_not_toml_is_shown():
    with pytest.raises(InputError, match="exit_code = 1:0; text needs straight quotes"):
        diagnose({"job.toml": "id = 77\nexit_code = 1:0\n"})


def test_job_toml_pasted_from_a_page():
    assert diagnose({"job.toml": job().replace(" ", "\u00a0").replace("\n", "\r")}) == diagnose({"job.toml": job()})


@pytest.mark.parametrize(
    "rows",
    [
        *(sacct(form) for form in ("%s", "%F %T", "%F %R", "%Y/%m/%d %T", "%Y%m%d%H%M%S", "%Y%m%d-%H%M%S")),
        *(sacct(form) for form in ("%d.%m.%Y %T", "%d %b %Y %R", "%c", "%b %d %Y %I:%M%p", "%F %T %Z", "%FT%T%z")),
        sacct()[1:],
        ["Jobs of March", "", HEADER.replace("JobID", "Job ID").replace("ExitCode", "Exit code"), *sacct()[1:]],
        ["```", *sacct(), "|" * 11, "```"],
    ],
    ids=lambda rows: rows[1][35:60] or rows[0],
)
def test_sacct_in_any_form_that_has_one_meaning(rows):
    found = diagnose(LOGS | {"sacct.txt": rows})
    assert (found.workload, said(found)) == (diagnose(LOGS | {"sacct.txt": sacct()}).workload, "")
    assert verdict(found) == DEAD_GPU


def test_another_row_settles_whether_the_day_comes_first():
    rows = [*sacct("%m/%d/%y %T"), "78|78|a|bo|ml|gpu|FAILED|1:0|03/14/26 10:00:00|03/14/26 11:00:00|gpu-9|"]
    assert diagnose({"sacct.txt": rows}, job="77").workload.end == END


UNREADABLE = [
    *((sacct(form), "it has no full date") for form in ("%T", "%-d %b %R", "%a %T", "%m/%d-%T", "%a %b %e %T")),
    (sacct("Ystday %R"), "it is no date and time"),
    (sacct("%-d %b %Y"), "it has no time of day"),
    (sacct("%F"), "it has no time of day"),
    (sacct("%D %T"), "03/04/26 may have its day or its month first"),
    (sacct("%y-%m-%d %T"), "26-03-04 may have its year or its day first"),
]


@pytest.mark.parametrize(
    ("rows", "cause"), UNREADABLE, ids=lambda each: each[1][35:55] if isinstance(each, list) else ""
)
def test_times_of_sacct_that_cannot_be_read_are_named_with_the_fix(rows, cause):
    found = diagnose({"sacct.txt": rows, "out": raised(0, "KeyError: 'labels'")})
    assert cause in said(found) and "SLURM_TIME_FORMAT=standard" in said(found)
    assert (found.cause, found.workload.start, found.workload.end) == ("app.exception", None, None)


@pytest.mark.parametrize(
    "rows",
    [
        [
            "77|train|TIMEOUT|0:0|2026-03-04T10:00:00|2026-03-04T12:11:00|gpu-[1-4]",
            "77.batch|batch|CANCELLED|0:15|||gpu-1",
        ],
        ["77                train        gpu         ml         64    TIMEOUT      0:0 "],
        ["77|TIMEOUT"],
    ],
)
def test_sacct_without_its_header_gives_what_its_form_tells_and_says_so(rows):
    found = diagnose({"sacct.txt": rows})
    assert (found.workload.id, found.cause) == ("77", "scheduler.time_limit")
    assert "sacct.txt: sacct output without its header" in said(found)


@pytest.mark.parametrize("lines", [["77|train|FAILED|1:0", *raised(0, "KeyError: 'labels'")], ["3 tests FAILED"]])
def test_a_log_is_not_taken_for_sacct_without_its_header(lines):
    assert diagnose({"out": lines}).workload.id is None


@pytest.mark.parametrize(("time", "drains"), [("12:00:00", ["gpu-2"]), ("18:00:00", [])])
@pytest.mark.parametrize(
    "out", [[progress(), timeouts(range(16))], [progress(), raised(0, "RuntimeError: Connection closed by peer")]]
)
def test_without_its_times_sacct_leaves_it_to_the_jobs_log_to_tie_a_fault_in(out, time, drains):
    files = {"sacct.txt": sacct("%T"), "out": out, "gpu-2/syslog": [kernel(time, "gpu-2", OFF_THE_BUS)]}
    assert verdict(diagnose(files))[3] == drains


def test_sacct_narrows_the_days_that_job_toml_gives():
    found = diagnose(LOGS | {"job.toml": f'id = "77"\nstart = {DAY}\nend = {DAY}', "sacct.txt": sacct()})
    assert (verdict(found), found.workload.start, found.workload.end) == (DEAD_GPU, START, END)
