"""A node's log that is late, missing, rotated, out of order or partly served does not clear the node."""

import json
import os
import random
import shutil
import subprocess
from itertools import pairwise

import pytest

from gpu_attribution.blueprint.collectors.local.dated_log import DatedLog
from gpu_attribution.blueprint.collectors.local.second_look import keep_spans, merge_spans
from gpu_attribution.blueprint.diagnosis.from_files import analyse_files
from helpers.builders.node_logs import (
    BLAMED,
    BOOT,
    DAY,
    END,
    FAILED,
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
from helpers.sites import NO_MODULE, coverage, errors
from helpers.support import OFF_THE_BUS, diagnose_paths, ruleset

BEFORE = [line(END - HOUR), line(END - 100)]
WITH_XID = [*BEFORE, line(FAILED - 1, XID), line(END + 30)]


@pytest.fixture
def site(site, slurm):
    return site.configure(files={"node_logs": [f"{slurm.work}/hosts/{{node}}/syslog"]})


@pytest.fixture
def loki(site):
    with FakeLoki(backfill=True, auth=False) as server:
        site.configure(files=None, loki={"url": server.url})
        server.log = lambda *lines: push(
            server.url, None, {"job": "syslog", "host": "gpu-2"}, [(at(t), line(t, *text)) for t, *text in lines]
        )
        yield server


@pytest.mark.parametrize("way", ["post", "command", "sweep"])
def test_a_syslog_that_arrives_after_settle_overturns_the_verdict(site, slurm, way):
    def look():
        if way == "post":
            with site.client() as client:
                client.post("/v1/diagnoses", json={"job_id": "1"}).raise_for_status()
        else:
            assert site.run(*(["sweep"] if way == "sweep" else ["diagnose", "--job", "1"]))[0] == 0
        [record] = site.stored()
        return record

    add_job(slurm)
    slurm.write("hosts/gpu-2/syslog", BEFORE)
    first = look()
    assert (blame(first.diagnosis), "gpu-2 does not reach the failure" in first.provisional) == (UNEXPLAINED, True)
    assert f"gpu-2 reaches {at(END - 100):%Y-%m-%dT%H:%M:%SZ}" in errors(first.diagnosis)
    assert "kernel log" in " ".join(first.diagnosis.confidence_reasons)
    slurm.write("hosts/gpu-2/syslog", WITH_XID)
    second = look()
    assert (blame(second.diagnosis), second.provisional) == (BLAMED, None)


def test_a_log_that_reaches_the_failure_clears_its_node(site, slurm):
    add_job(slurm)
    slurm.write("hosts/gpu-2/syslog", [*BEFORE, line(FAILED + 1)])
    record = site.answer("1").record
    assert (blame(record.diagnosis), record.provisional, errors(record.diagnosis)) == (UNEXPLAINED, None, "")
    assert "kernel log" not in " ".join(record.diagnosis.confidence_reasons)


@pytest.mark.parametrize("modified", [NOW, NOW - 9 * DAY], ids=["in use", "stale"])
def test_a_quiet_log_is_waited_for_only_so_long_and_never_clears_its_node(site, slurm, modified):
    add_job(slurm, end=NOW - 3 * HOUR)
    slurm.write("hosts/gpu-2/syslog", [line(NOW - 9 * DAY)], modified=modified)
    assert site.configure(late_logs="4h").answer("1").record.provisional
    record = site.configure(late_logs=None).answer("1").record
    assert (record.provisional, record.diagnosis.confidence != "high") == (None, True)
    assert f"gpu-2 reaches {at(NOW - 9 * DAY):%Y-%m-%d}" in errors(record.diagnosis)


def test_a_verdict_that_no_node_could_overturn_does_not_wait(site, slurm):
    add_job(slurm, error=NO_MODULE)
    slurm.write("hosts/gpu-2/syslog", BEFORE)
    record = site.answer("1").record
    assert (record.diagnosis.cause, record.diagnosis.confidence, record.provisional) == (
        "app.environment",
        "high",
        None,
    )


def test_other_hosts_lines_in_a_central_log_do_not_speak_for_a_late_node(site, slurm):
    site.configure(files={"node_logs": [f"{slurm.work}/central.log"]})
    add_job(slurm)
    others = [line(END + second, "sshd[9]: a login from gpu-2 port 22", "gpu-7") for second in range(30)]
    slurm.write("central.log", [line(END - HOUR, host="gpu-7"), *BEFORE, *others])
    record = site.answer("1").record
    assert "gpu-2 does not reach" in record.provisional and "gpu-2 reaches" in errors(record.diagnosis)
    slurm.write("central.log", [line(END - HOUR, host="gpu-7"), *BEFORE, *others, line(END + 40)])
    assert site.answer("1").record.provisional is None


@pytest.mark.parametrize("present", [[], ["gpu-7"]], ids=["empty mount point", "no file of the node"])
def test_a_missing_log_is_a_failed_collector(site, slurm, present):
    add_job(slurm, end=NOW - DAY // 2)
    (slurm.work / "hosts").mkdir()
    for node in present:
        slurm.write(f"hosts/{node}/syslog", [line(NOW, host=node)])
    record = site.answer("1").record
    assert (record.provisional, coverage(record.diagnosis, "node_files").status) == ("node_files failed", "error")
    assert record.diagnosis.confidence != "high"
    slurm.write("hosts/gpu-2/syslog", [line(NOW - DAY // 2 - 21, XID)])
    site.sweep()
    assert [(blame(each.diagnosis), each.provisional) for each in site.stored()] == [(BLAMED, None)]


def test_a_job_log_under_an_empty_mount_point_is_tried_again(site, slurm, tmp_path):
    (tmp_path / "scratch").mkdir()
    slurm.add("1", SubmitLine=f"sbatch -o {tmp_path}/scratch/u1/%j.out train.sh")
    assert site.configure(files=None).answer("1").record.provisional == "job_files failed"


def test_a_log_that_begins_after_the_failure_does_not_clear_its_node(site, slurm):
    add_job(slurm)
    slurm.write("hosts/gpu-2/syslog", [line(NOW - 5)])
    diagnosis = site.diagnose("1")
    assert "begins after the failure" in errors(diagnosis) and "kernel log" in " ".join(diagnosis.confidence_reasons)


@pytest.mark.parametrize("remade", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        "syslog.1",
        "syslog.2.gz",
        "syslog-20270102",
        "syslog-20270102.gz",
        "syslog-2027-01-02-1798887600",
        "old/syslog.1",
    ],
)
def test_a_rotated_file_is_found(site, slurm, name, remade):
    add_job(slurm)
    (packed if name.endswith(".gz") else type(slurm).write)(slurm, f"hosts/gpu-2/{name}", WITH_XID)
    if remade:
        slurm.write("hosts/gpu-2/syslog", [line(NOW)])
    record = site.answer("1").record
    assert (blame(record.diagnosis), record.provisional) == (BLAMED, None)
    assert root_line(record.diagnosis) == (name.removeprefix("old/"), 3)


def test_a_file_that_is_being_compressed_is_read_once_and_another_nodes_never(site, slurm):
    site.configure(files={"node_logs": [f"{slurm.work}/hosts/{{node}}.log"]})
    add_job(slurm)
    slurm.write("hosts/gpu-2.log.1", WITH_XID)
    (slurm.work / "hosts/gpu-2.log.1.gz").write_bytes(b"\x1f\x8b\x08")
    for other in ("gpu-2-1.log", "gpu-21.log.1", "gpu-2.other.log.1"):
        slurm.write(f"hosts/{other}", WITH_XID)
    diagnosis = site.diagnose("1")
    assert (blame(diagnosis), coverage(diagnosis, "node_files").sources_read, errors(diagnosis)) == (BLAMED, 1, "")


@pytest.mark.live
@pytest.mark.parametrize(
    "options",
    [
        "create",
        "nocreate",
        "copytruncate,compress",
        "create,compress,delaycompress",
        "create,dateext,compress",
        "create,dateext,dateformat -%Y-%m-%d-%s",
        "create,extension .log,compress",
        "create,olddir old,createolddir",
    ],
)
def test_whatever_logrotate_itself_does(site, slurm, tmp_path, options):
    site.configure(files={"node_logs": [f"{slurm.work}/hosts/{{node}}/kern.log"]})
    add_job(slurm)
    log, rules = slurm.write("hosts/gpu-2/kern.log", WITH_XID), tmp_path / "logrotate.conf"
    rules.write_text("\n".join([f"{log} {{", "rotate 4", *options.split(","), "}", ""]))
    rules.chmod(0o644)
    for _ in range(2 if "delaycompress" in options else 1):
        program = shutil.which("logrotate", path="/usr/sbin:/sbin")
        subprocess.run([program, "--force", "--state", tmp_path / "state", rules], check=True)
    assert not log.exists() or not log.read_text()
    diagnosis = site.diagnose("1")
    assert (blame(diagnosis), diagnosis.symptoms[0].count) == (BLAMED, 1)


def routine(since, until, count, form=line, **options):
    return [form(since + (until - since) * number // count, **options) for number in range(count)]


JOB_END = NOW - 5 * DAY
EARLY, LATE = routine(JOB_END - 9 * DAY, JOB_END - 30, 9000), routine(JOB_END, NOW, 9000)
ITS_XID = line(JOB_END - 21, XID)


@pytest.mark.parametrize(
    "lines",
    [
        [*EARLY, ITS_XID, *routine(1577836800, 1577837800, 30_000), *LATE],
        [*EARLY, ITS_XID, *routine(5, 900, 30_000), *LATE],
        [*EARLY[:500], *routine(NOW + 90 * DAY, NOW + 91 * DAY, 30_000), *EARLY[500:], ITS_XID, *LATE],
        [*EARLY, *LATE[:8000], ITS_XID, *LATE[8000:]],
    ],
    ids=["a firmware's date after a boot", "1970 after a boot", "a clock months ahead", "a queue sent days late"],
)
def test_a_fault_is_found_among_dates_that_are_out_of_order(site, slurm, tmp_path, lines):
    add_job(slurm, end=JOB_END)
    slurm.write("hosts/gpu-2/syslog", lines)
    diagnosis = site.diagnose("1")
    assert (blame(diagnosis), root_line(diagnosis)) == (BLAMED, ("syslog", lines.index(ITS_XID) + 1))
    assert site.run("bundle", "--job", "1", tmp_path / "case")[0] == 0
    assert diagnose_paths(tmp_path / "case").symptoms == diagnosis.symptoms


@pytest.mark.parametrize("hours", [-11, 9])
def test_a_fault_is_found_among_hosts_in_several_zones(site, slurm, hours):
    site.configure(files={"node_logs": [f"{slurm.work}/central.log"]})
    add_job(slurm, end=JOB_END)
    times = range(JOB_END - 4 * DAY, NOW, 30)
    lines = [classic(t + hours * HOUR, host="far-1") if t % 900 >= 30 else classic(t) for t in times]
    lines.insert(times.index(JOB_END), classic(JOB_END - 21, XID))
    slurm.write("central.log", lines)
    assert blame(site.diagnose("1")) == BLAMED


def test_an_old_fault_from_before_the_clock_was_set_stays_old(site, slurm):
    add_job(slurm, end=JOB_END, error=NO_GPU)
    old = [line(5), line(6, XID), *routine(7, 900, 300), line(JOB_END - 9 * DAY, BOOT)]
    slurm.write("hosts/gpu-2/syslog", [*old, *EARLY, *LATE])
    assert blame(site.diagnose("1"))[1:] == ([], [])


def test_the_lines_that_are_kept_keep_their_numbers():
    rng = random.Random(1)
    lines = [b"line %d\n" % number for number in range(60)]
    ends = [len(b"".join(lines[:count])) for count in range(61)]
    for _ in range(200):
        cuts, kept = sorted({0, 60, *rng.sample(range(60), 6)}), sorted(rng.sample(range(60), 12))
        blocks = [(ends[low], b"".join(lines[low:high])) for low, high in pairwise(cuts)]
        text = b"".join(keep_spans(blocks, merge_spans((ends[each], ends[each + 1]) for each in kept)))
        assert text == b"".join(lines[each] if each in kept else b"\n" for each in range(kept[-1] + 1))


def test_loki_lines_that_arrive_late_overturn_the_verdict(site, slurm, loki):
    add_job(slurm)
    assert "gpu-2 does not reach" in site.answer("1").record.provisional
    loki.log([END - 100])
    assert "gpu-2 reaches" in errors(site.diagnose("1"))
    loki.log([FAILED - 1, XID])
    record = site.answer("1").record
    assert (blame(record.diagnosis), record.provisional) == (BLAMED, None)


@pytest.mark.parametrize("as_labels", [True, False])
@pytest.mark.parametrize(("transport", "expected"), [("kernel", BLAMED), ("syslog", UNEXPLAINED)])
def test_in_loki_only_the_journals_kernel_transport_is_the_kernel(site, slurm, loki, transport, expected, as_labels):
    add_job(slurm)
    labels, text = {"job": "systemd-journal", "host": "gpu-2"}, OFF_THE_BUS
    if as_labels:
        labels |= {"syslog_identifier": "kernel", "transport": transport}
    else:
        text = json.dumps({"MESSAGE": text, "SYSLOG_IDENTIFIER": "kernel", "_TRANSPORT": transport})
    push(loki.url, None, labels, [(at(FAILED - 1), text)])
    assert blame(site.diagnose("1")) == expected


def test_a_quiet_node_is_cleared_by_a_line_in_loki_from_long_after(site, slurm, loki):
    add_job(slurm, end=NOW - HOUR)
    loki.log([NOW - HOUR - 100], [NOW - 60])
    record = site.answer("1").record
    assert record.provisional is None and "kernel log" not in " ".join(record.diagnosis.confidence_reasons)


@pytest.mark.parametrize(
    ("warning", "provisional"),
    [
        ("one of the stores did not answer; returning partial results", "loki failed"),
        ("Query was executed using the new experimental query engine and dataobj storage.", None),
    ],
)
def test_a_partial_answer_from_loki_is_a_failed_collector(site, slurm, loki, warning, provisional):
    add_job(slurm)
    loki.log([END - 100], [END + 5])
    loki.warnings = [warning]
    record = site.answer("1").record
    assert (record.provisional, warning in errors(record.diagnosis)) == (provisional, bool(provisional))


def test_a_small_file_that_shrinks_before_it_is_copied_fails_its_collector(site, slurm, monkeypatch):
    add_job(slurm)
    path, read = slurm.write("hosts/gpu-2/syslog", WITH_XID), DatedLog.read

    def emptied_first(log, start, end):
        if log.size == len("\n".join(WITH_XID)) + 1:
            os.truncate(path, 0)
        return read(log, start, end)

    monkeypatch.setattr(DatedLog, "read", emptied_first)
    record = site.answer("1").record
    assert record.provisional == "node_files failed" and "shrank" in errors(record.diagnosis)


@pytest.mark.parametrize("when", ["between the two passes", "during the scan"])
def test_a_file_that_shrinks_under_diagnose_path_is_reported(slurm, when):
    path = slurm.write("gpu-2/syslog", [*EARLY, ITS_XID])

    def watcher(_):
        if when == "between the two passes":
            return os.truncate(path, 5000)
        return lambda _: os.truncate(path, 5000)

    diagnosis = analyse_files([slurm.work], ruleset(), watcher=watcher).diagnosis
    [entry] = [each for each in json.loads(diagnosis.to_json())["coverage"] if each["error"]]
    assert (entry["source"], entry["status"], "shrank" in entry["error"]) == ("gpu-2/syslog", "partial", True)


def test_a_fault_that_may_be_a_reprint_waits_for_the_nodes_log(site, slurm):
    lost = "Unable to determine the device handle for GPU0000:3B:00.0: GPU is lost.  Reboot the system"
    log = [f"[{at(FAILED).isoformat()}] {each}" for each in (lost, "Starting", NO_MODULE)]
    slurm.add("1", end=END, log=log, NodeList="gpu-2")
    slurm.write("hosts/gpu-2/syslog", BEFORE)
    record = site.answer("1").record
    assert blame(record.diagnosis) == ("app.environment", [], [])
    assert "may be late" in record.provisional
    slurm.write("hosts/gpu-2/syslog", WITH_XID)
    assert blame(site.diagnose("1")) == BLAMED
