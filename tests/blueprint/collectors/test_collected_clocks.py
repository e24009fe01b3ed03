"""By a job's id, the engine is given the lines that a wrong clock, another zone or an earlier fault puts elsewhere."""

import pytest

from helpers.builders.node_logs import (
    BLAMED,
    BOOT,
    DAY,
    HOUR,
    NO_GPU,
    UNEXPLAINED,
    XID,
    add_job,
    at,
    blame,
    classic,
    line,
    packed,
    root_line,
)
from helpers.fakes.loki import FakeLoki, push
from helpers.fakes.slurm import NOW
from helpers.sites import NO_MODULE
from helpers.support import diagnose_paths

END = NOW - 3 * DAY
START, FAILED = END - 300, END - 20
LAUNCH = "slurmd[90]: Launching batch job 1 for UID 1000"
ROUTINE = "systemd[1]: Started Session 4 of user root."


@pytest.fixture(params=["file", "central file", "loki"])
def node_log(request, site, slurm):
    """Gives gpu-2 a large log of 25 days that holds these lines, each a time and a text."""

    def write(*own, form=line, shift=0):
        step = 3600 if request.param == "loki" else 100
        entries = sorted([*((time, ROUTINE) for time in range(END - 23 * DAY, END + 2 * DAY, step)), *own])
        lines = [form(time + shift, text) for time, text in entries]
        if request.param == "loki":
            stamps = [at(time + (shift if abs(shift) < HOUR else 0)) for time, _ in entries]
            push(loki.url, None, {"job": "syslog", "host": "gpu-2"}, list(zip(stamps, lines, strict=True)))
            site.configure(loki={"url": loki.url})
        else:
            central = request.param == "central file"
            others = [form(END - 24 * DAY, BOOT, "gpu-7")] * central
            slurm.write("logs/all" if central else "logs/gpu-2", [*others, *lines])
            site.configure(files={"node_logs": [f"{slurm.work}/logs/{'all' if central else '{node}'}"]})

    with FakeLoki(backfill=True, auth=False) as loki:
        write.loki = loki
        yield write


@pytest.mark.parametrize("minutes", [-12, -4, 4, 12])
def test_a_node_whose_clock_is_minutes_off(site, slurm, node_log, minutes):
    add_job(slurm, end=END)
    node_log((FAILED - 1, XID), shift=minutes * 60)
    assert blame(site.diagnose("1")) == BLAMED


@pytest.mark.parametrize("hours", [-8, 5.5, 13])
def test_a_log_without_a_zone_that_keeps_another(site, slurm, node_log, hours):
    add_job(slurm, end=END)
    node_log((START, LAUNCH), (FAILED - 1, XID), form=classic, shift=int(hours * HOUR))
    diagnosis = site.configure(timezone=None).diagnose("1")
    assert (blame(diagnosis), diagnosis.origin.time) == (BLAMED, at(FAILED - 1))


@pytest.mark.parametrize("hours", [-8, -3.5, 9])
@pytest.mark.parametrize("faulty", [True, False])
def test_a_shipper_that_reads_a_nodes_dates_in_the_wrong_zone(site, slurm, hours, faulty):
    add_job(slurm, end=END)
    shift = int(hours * HOUR)
    # In the other case, the fault is from another time, which Loki's stamps put at the job's end.
    entries = sorted([(START + 2, LAUNCH), (FAILED - 1 - (0 if faulty else shift), XID), (END + 5, ROUTINE)])
    entries += [] if faulty else [(FAILED + 60 - shift, BOOT)]
    with FakeLoki(backfill=True, auth=False) as loki:
        for time, text in entries:
            labels = {"job": "syslog", "host": "gpu-2", "filename": "kern.log" if "kernel" in text else "daemon.log"}
            push(loki.url, None, labels, [(at(time + shift), classic(time + shift, text))])
        diagnosis = site.configure(loki={"url": loki.url}).diagnose("1")
    assert blame(diagnosis) == (BLAMED if faulty else UNEXPLAINED)
    assert not faulty or diagnosis.origin.time == at(FAILED - 1)


def test_with_nothing_to_show_otherwise_a_log_keeps_this_hosts_zone(site, slurm, tmp_path):
    site.configure(files={"node_logs": [f"{slurm.work}/{{node}}.log"]}, timezone=None)
    add_job(slurm, end=END)
    slurm.write("gpu-2.log", [classic(FAILED - 1 + 9 * HOUR, XID)])
    assert site.run("diagnose", "--job", "1", "--store", TZ="Asia/Tokyo")[0] == 0
    assert site.run("bundle", "--job", "1", tmp_path / "case", TZ="Asia/Tokyo")[0] == 0
    for diagnosis in (site.stored()[0].diagnosis, diagnose_paths(tmp_path / "case")):
        assert (blame(diagnosis), diagnosis.origin.time) == (BLAMED, at(FAILED - 1))


@pytest.mark.parametrize("error", [NO_GPU, "AssertionError: CUDA is not available"])
@pytest.mark.parametrize("days", [0.1, 20])
def test_a_gpu_that_was_lost_before_the_job(site, slurm, node_log, days, error):
    add_job(slurm, end=END, error=error)
    node_log((END - 21 * DAY, BOOT), (START - int(days * DAY), XID))
    record = site.answer("1").record
    assert (blame(record.diagnosis), record.provisional) == (BLAMED, None)


@pytest.mark.parametrize(
    "since", [BOOT, "kernel: NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 22:23:56 UTC 2024"]
)
def test_but_not_one_that_has_come_back(site, slurm, node_log, since):
    add_job(slurm, end=END, error=NO_GPU)
    node_log((START - 20 * DAY, XID), (START - 10 * DAY, since))
    assert blame(site.diagnose("1"))[1:] == ([], [])


@pytest.mark.parametrize("booted", [False, True])
def test_a_loss_in_a_file_that_was_rotated_weeks_ago(site, slurm, booted):
    site.configure(files={"node_logs": [f"{slurm.work}/{{node}}/syslog"]})
    add_job(slurm, end=END, error=NO_GPU)
    old = [line(END - 20 * DAY + number) for number in range(5000)]
    packed(slurm, "gpu-2/syslog.2.gz", [*old, line(END - 15 * DAY, XID)], modified=END - 14 * DAY)
    slurm.write("gpu-2/syslog.1", [line(END - 9 * DAY, BOOT if booted else ROUTINE)], modified=END - 7 * DAY)
    slurm.write("gpu-2/syslog", [line(START - HOUR), line(END + 5)])
    diagnosis = site.diagnose("1")
    if booted:
        assert blame(diagnosis)[1:] == ([], [])
    else:
        assert (blame(diagnosis), root_line(diagnosis)) == (BLAMED, ("syslog.2.gz", 5001))


def test_a_boot_that_the_streams_filter_drops_still_ends_the_loss(site, slurm):
    add_job(slurm, end=END, error=NO_GPU)
    with FakeLoki(backfill=True, auth=False) as loki:
        entries = [(at(time), line(time, text)) for time, text in ((START - DAY, XID), (START - 200, BOOT))]
        push(loki.url, None, {"host": "gpu-2"}, entries)
        stream = {"name": "xids", "kind": "node", "node_label": "host", "line_regex": "Xid"}
        assert blame(site.configure(loki={"url": loki.url, "streams": [stream]}).diagnose("1"))[1:] == ([], [])


def test_a_job_that_had_its_gpus_pays_for_no_search_of_the_past(site, slurm, node_log):
    add_job(slurm, end=END, error=NO_MODULE)
    node_log((START - 20 * DAY, XID))
    assert "fallen off" not in site.diagnose("1").to_json()
    assert all(int(call.params["start"]) > (START - HOUR) * 10**9 for call in node_log.loki.calls if call.params)
