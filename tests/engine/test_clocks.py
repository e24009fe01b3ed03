"""Each source's zone, year and skew: real faults are found, and healthy nodes are not drained."""

import io
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from gpu_attribution.engine import Observation, Workload
from gpu_attribution.engine.analysis import analyse
from gpu_attribution.engine.model.inputs import Scope, Tuning
from helpers.builders.clock_jobs import (
    BOOT,
    DAY,
    ECC,
    FORMS,
    HOUR,
    KOLKATA,
    LAUNCH_FAILURE,
    LOST,
    MINUTE,
    NEW_YORK,
    PARIS,
    ROUTINE,
    SPARED,
    TOKYO,
    WITH_OFFSET,
    WITHOUT_YEAR,
    WITHOUT_ZONE,
    Job,
    finding,
    lost_at,
    outcome,
)
from helpers.support import (
    BAD_ADDRESS,
    EXAMPLE,
    OFF_THE_BUS,
    cancelled,
    diagnose,
    drained,
    findings,
    job,
    launcher_summary,
    nccl,
    raised,
    ruleset,
    xid,
)

JOB = Job()
every_zone = pytest.mark.parametrize("zone", [NEW_YORK, TOKYO, KOLKATA], ids=str)


def as_if_in_utc(job):
    """A loss on gpu-1, hours from the job, that falls on its failure if some zone is taken for UTC."""
    ahead = job.at(0).utcoffset().total_seconds()
    return sorted([lost_at(ahead), (ahead + 50, BOOT), lost_at(-ahead), (-ahead + 50, BOOT)])


class TestZone:
    @every_zone
    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.parametrize("record", ["sacct", "zoneless", "utc", "offset", "none"])
    def test_a_site_in_local_time(self, zone, form, record):
        job = Job(zone=zone)
        files = {"record": record, "form": form, "other": as_if_in_utc(job)}
        assert outcome(job.files(job.stall(), lost_at(0), **files)) == LOST
        assert outcome(job.files(job.stall(), (0, ROUTINE), **files)) == SPARED

    @every_zone
    @pytest.mark.parametrize("form", ["syslog", "rsyslog"])
    @pytest.mark.parametrize("record", ["sacct", "offset"])
    def test_a_container_that_keeps_utc(self, zone, form, record):
        job = Job(zone=zone)
        assert outcome(job.files(job.stall(UTC), lost_at(0), record=record, form=form, other=as_if_in_utc(job))) == LOST

    @every_zone
    def test_sacct_that_was_run_in_utc(self, zone):
        job = Job(zone=zone)
        files = job.files(job.stall(), lost_at(0), record="sacct in utc", form="rsyslog", other=as_if_in_utc(job))
        assert outcome(files) == LOST

    @every_zone
    def test_a_job_log_with_zones_shows_that_of_sacct(self, zone):
        job = Job(zone=zone)
        out = [f"{job.at(600, UTC):%FT%T}Z {line}" for line in job.timeouts(UTC)]
        diagnosis = diagnose(job.files([job.steps(UTC, "%FT%TZ"), out], lost_at(0), record="sacct"))
        assert (drained(diagnosis), diagnosis.origin.time, diagnosis.workload.end) == (
            ["gpu-2"],
            job.at(0),
            job.at(630),
        )

    @pytest.mark.parametrize(("time", "expected"), [(0, LOST), (5 * HOUR, SPARED)])
    def test_one_nodes_offset_holds_for_the_others(self, time, expected):
        job = Job(zone=NEW_YORK)
        files = job.files(job.stall(UTC), lost_at(time), record="utc")
        files["gpu-1/kernel.log"] = job.kernel("gpu-1", (-HOUR, ROUTINE), form="rsyslog")
        assert outcome(files) == expected

    @pytest.mark.parametrize(("time", "expected"), [(0, LOST), (-9 * HOUR, SPARED)])
    def test_slurmd_starting_the_job_shows_its_nodes_zone(self, time, expected):
        job = Job(zone=TOKYO)
        files = job.files(job.stall(UTC), lost_at(time), record="utc")
        files["gpu-2/kernel.log"].insert(
            time < 0, f"{job.at(job.began + 1):%b %d %T} gpu-2 slurmd[9]: Launching batch job 77 for UID 5"
        )
        assert outcome(files) == expected

    def test_job_toml_and_sacct_together_show_the_sites_zone(self):
        job = Job(zone=NEW_YORK)
        files = job.files(job.stall(UTC), lost_at(0), record="utc", other=as_if_in_utc(job)) | job.record("sacct")
        assert outcome(files) == LOST

    def test_repeats_are_split_by_the_corrected_window(self):
        job = Job(zone=NEW_YORK)
        lines = lost_at(-DAY), (-DAY + 99, BOOT), lost_at(0)
        diagnosis = diagnose(job.files(job.stall(), *lines, record="utc"))
        assert (diagnosis.origin.time, diagnosis.symptoms[0].count) == (job.at(0), 1)
        assert "UTC-05:00" in finding(diagnosis, "clock.zone_inferred")

    def test_a_setting_wins(self):
        job = Job(zone=NEW_YORK)
        diagnosis = diagnose(job.files(job.stall(), lost_at(0), record="sacct", form="rsyslog"), timezone="UTC")
        assert (diagnosis.workload.end.hour, drained(diagnosis)) == (7, [])

    @pytest.mark.parametrize("elsewhere", [ROUTINE, OFF_THE_BUS])
    def test_conflicting_offsets_drain_nothing_until_a_setting_decides(self, elsewhere):
        job = Job(zone=NEW_YORK)
        files = job.files(job.stall(), lost_at(0), record="sacct", form="rsyslog")
        files["gpu-1/kernel.log"] = job.kernel(
            "gpu-1", (-6 * HOUR, elsewhere), (-6 * HOUR + 50, BOOT), form="rsyslog", zone=PARIS
        )
        diagnosis = diagnose(files)
        assert (diagnosis.cause, drained(diagnosis), diagnosis.responsible_nodes) == ("unknown", [], ())
        assert "--timezone" in finding(diagnosis, "clock.undecided")
        assert "gpu-2" in {each.origin.node for each in diagnosis.alternatives}
        assert outcome(files, timezone="America/New_York") == LOST

    def test_a_conflict_that_changes_nothing_is_not_mentioned(self):
        files = JOB.files(JOB.stall(), lost_at(0), record="utc")
        files |= {
            f"{node}/kernel.log": JOB.kernel(node, line, form="rsyslog", zone=zone)
            for node, line, zone in (("gpu-1", (0, ROUTINE), TOKYO), ("gpu-2", lost_at(0), PARIS))
        }
        diagnosis = diagnose(files)
        assert (drained(diagnosis), findings(diagnosis)) == (["gpu-2"], [])

    def test_a_coincidence_alone_is_pointed_out_and_drains_nothing(self):
        job = Job(zone=NEW_YORK)
        diagnosis = diagnose(job.files(job.stall(UTC), lost_at(0), record="utc"))
        assert drained(diagnosis) == []
        assert "if that is UTC-05:00, set --timezone" in finding(diagnosis, "clock.undecided")


@pytest.mark.parametrize("hours", [-20, -3, 3])
@pytest.mark.parametrize("out", [JOB.stall(), JOB.timeouts(), JOB.crash("KeyError: 'x'"), JOB.crash(BAD_ADDRESS)])
def test_with_no_window_a_fault_hours_away_is_not_taken_for_one_in_another_zone(hours, out):
    assert outcome(JOB.files(out, (hours * HOUR, ECC), record="none"))[1] == []


@pytest.mark.parametrize(
    ("out", "time", "drains"),
    [(JOB.stall(), 0, ["gpu-2"]), (raised(9, LAUNCH_FAILURE), 0, ["gpu-2"]), (raised(1, "gave up"), -DAY, [])],
)
def test_with_an_unreadable_window_the_jobs_log_must_confirm_a_fault(out, time, drains):
    scope = Scope(
        workload=Workload(nodes=("gpu-1", "gpu-2"), gpu_count=16), terminal_state="fail", window_unread="no date"
    )
    logs = {"out": out, "gpu-2/syslog": JOB.kernel("gpu-2", lost_at(time))}
    streams = [Observation(source=name, stream=io.BytesIO("\n".join(lines).encode())) for name, lines in logs.items()]
    diagnosis = analyse(scope, streams, ruleset()).diagnosis
    assert (drained(diagnosis), "clock.undecided" in findings(diagnosis)) == (drains, not drains)


@pytest.mark.parametrize(
    "lines",
    [
        [f"[Mar 1 12:00] {ROUTINE}", f"[  +0.000100] {OFF_THE_BUS}"],
        [f"[Mär 1 12:00] {ROUTINE}", f"[  +0.000100] {OFF_THE_BUS}"],
        [
            "Mar  1 12:00:00 gpu-2 kernel: NVRM: The NVIDIA GPU 0000:3b:00.0",
            "    NVRM: fallen off the bus and is not responding",
        ],
        [
            "Qqq  1 12:00:00 gpu-2 kernel: NVRM: The NVIDIA GPU 0000:3b:00.0",
            "    NVRM: fallen off the bus and is not responding",
        ],
    ],
)
def test_a_line_that_continues_an_old_one_is_old(lines):
    assert outcome(JOB.files(JOB.stall()) | {"gpu-2/kernel.log": lines}) == SPARED


def months(first, last):
    return [(month * 30 * DAY, ROUTINE) for month in range(first, last + 1)]


@pytest.mark.parametrize("record", ["offset", "none"])
class TestYear:
    @pytest.mark.parametrize("form", WITHOUT_YEAR)
    @pytest.mark.parametrize(
        "between",
        [
            months(-11, 0),
            months(-11, -1),
            [(-180 * DAY, ROUTINE), (100, ROUTINE)],
            [*months(-11, -1), *((time, ROUTINE) for time in range(-DAY, 600, 20))],
            [*months(-11, -1), (DAY, ROUTINE)],
            [(-250 * DAY, ROUTINE), (-120 * DAY, ROUTINE), (60, ROUTINE)],
        ],
    )
    def test_last_years_fault_of_the_same_date(self, record, form, between):
        assert outcome(JOB.files(JOB.stall(), lost_at(-365 * DAY), *between, record=record, form=form)) == SPARED

    @pytest.mark.parametrize("around", [(-14, -1, 0), (-1, -1, 8), (-26, -1, 3)])
    def test_this_years_fault_in_a_long_log(self, record, around):
        lines = *months(*around[:2]), lost_at(0), *months(1, around[2])
        assert outcome(JOB.files(JOB.stall(), *lines, record=record)) == LOST

    def test_the_year_turns_between_rotated_parts(self, record):
        files = JOB.files(JOB.stall(), *months(-5, 0), record=record)
        files["gpu-2/kernel.log.1"] = JOB.kernel("gpu-2", lost_at(-365 * DAY), *months(-11, -6))
        assert outcome(files) == SPARED

    @pytest.mark.parametrize("unset", ["Jan  1 00:00:07", "Nov 21 20:57:00", "Jun 30 08:00:00"])
    @pytest.mark.parametrize("after", [[], [(900, ROUTINE)]])
    def test_a_boot_with_the_clock_unset_turns_no_year(self, record, unset, after):
        files = JOB.files(JOB.stall(), (-DAY, ROUTINE), lost_at(0), record=record)
        files["gpu-2/kernel.log"] += [f"{unset} gpu-2 kernel: {BOOT}", *JOB.kernel("gpu-2", *after)]
        assert outcome(files) == LOST

    def test_hosts_one_after_the_other_turn_no_year(self, record):
        central = JOB.kernel("gpu-2", *months(-4, -1), lost_at(0)) + JOB.kernel("gpu-1", *months(-4, 0))
        assert outcome(JOB.record(record) | {"out": JOB.stall(), "messages": central}) == LOST

    def test_a_log_with_the_newest_line_first_turns_no_year(self, record):
        assert outcome(JOB.files(JOB.stall(), lost_at(0), *reversed(months(-4, -1)), record=record)) == LOST

    @pytest.mark.parametrize("chunk_bytes", [50_000, 2**22])
    @pytest.mark.parametrize(("time", "expected"), [(0, LOST), (-365 * DAY, SPARED)])
    def test_a_large_central_log(self, record, chunk_bytes, time, expected):
        lines = sorted([*((hour * HOUR + 7, ROUTINE) for hour in range(-9000, 9)), lost_at(time)])
        central = [JOB.kernel("gpu-2" if line[1] != ROUTINE else f"gpu-{n % 7}", line) for n, line in enumerate(lines)]
        files = JOB.record(record) | {"out": JOB.stall(), "messages": central}
        assert outcome(files, tuning=Tuning(chunk_bytes=chunk_bytes)) == expected


@pytest.mark.parametrize(
    "failure", ["2026-12-31 23:55", "2027-01-01 00:00:05", "2026-02-28 23:55", "2028-02-29 00:00:05"]
)
def test_with_no_year_anywhere_lines_keep_their_order(failure):
    job = Job(datetime.fromisoformat(failure).replace(tzinfo=UTC))
    out = [job.steps(stamp="I%m%d %T.000000 1 train.py:9]"), job.timeouts()]
    assert outcome(job.files(out, lost_at(0), record="none")) == LOST
    assert outcome(job.files(out, (-HOUR - 60, ECC), record="none")) == SPARED


IN_PARIS = datetime(2026, 10, 25, 2, 30, tzinfo=PARIS)
IN_NEW_YORK = datetime(2026, 11, 1, 1, 30, tzinfo=NEW_YORK)


@pytest.mark.parametrize(("first_pass", "record"), [(IN_PARIS, "named"), (IN_PARIS, "offset"), (IN_NEW_YORK, "named")])
class TestRepeatedHour:
    @staticmethod
    def job(first_pass, fold, began=-1500):
        return Job(first_pass.replace(fold=fold), first_pass.tzinfo, began)

    @pytest.mark.parametrize("began", [-1500, -3 * HOUR])
    @pytest.mark.parametrize("form", WITHOUT_ZONE)
    @pytest.mark.parametrize(("job_pass", "fault_pass"), [(0, 0), (0, 1), (1, 0), (1, 1)])
    def test_the_order_of_lines_shows_the_pass(self, first_pass, record, began, form, job_pass, fault_pass):
        job, turn = self.job(first_pass, job_pass, began), 1800 - job_pass * HOUR
        time = (fault_pass - job_pass) * HOUR
        lines = sorted([(turn - 60, ROUTINE), (turn + 300, ROUTINE), (time, ECC)])
        expected = ("gpu.memory", ["gpu-2"]) if job_pass == fault_pass else SPARED
        assert outcome(job.files(job.stall(), *lines, record=record, form=form)) == expected

    @pytest.mark.slow
    @pytest.mark.parametrize("job_pass", [0, 1])
    def test_the_order_of_lines_shows_the_pass_in_a_busy_log(self, first_pass, record, job_pass):
        job = self.job(first_pass, job_pass)
        other_pass = (HOUR - 2 * HOUR * job_pass, ECC)
        for hours in range(3, 90, 7):
            lines = [(time, ROUTINE) for time in range(-hours * HOUR, 9 * HOUR, 110)]
            assert outcome(job.files(job.stall(), *sorted([*lines, lost_at(1)]), record=record)) == LOST
            assert outcome(job.files(job.stall(), *sorted([*lines, other_pass]), record=record)) == SPARED

    @pytest.mark.parametrize("job_pass", [0, 1])
    def test_nothing_is_drained_where_the_pass_is_unknown(self, first_pass, record, job_pass):
        job = self.job(first_pass, job_pass)
        diagnosis = diagnose(job.files(job.stall(), (0, ECC), record=record), timezone=str(job.zone))
        assert (drained(diagnosis), diagnosis.alternatives[0].cause) == ([], "gpu.memory")
        assert "short-iso" in finding(diagnosis, "clock.undecided")

    @pytest.mark.parametrize("form", WITH_OFFSET)
    @pytest.mark.parametrize("job_pass", [0, 1])
    def test_offsets_show_the_pass(self, first_pass, record, form, job_pass):
        job = self.job(first_pass, job_pass, -3 * HOUR)
        assert outcome(job.files(job.stall(), (-3 * HOUR, ROUTINE), lost_at(0), record=record, form=form)) == LOST


def test_an_offset_may_be_that_of_two_zones_in_different_passes():
    job = Job(IN_NEW_YORK.replace(fold=1), NEW_YORK, -1500)  # Chicago is then in its first
    diagnosis = diagnose(job.files(job.stall(), (-1860, ROUTINE), (-1500, ROUTINE), (0, ECC)))
    assert drained(diagnosis) == []
    assert "--timezone" in finding(diagnosis, "clock.undecided")


def test_sacct_in_the_repeated_hour_leaves_the_pass_open():
    job = Job(datetime(2026, 10, 25, 2, 30, tzinfo=PARIS), PARIS, -1500)
    lines = (1740, ROUTINE), (2100, ROUTINE), (HOUR, ECC)
    for zone in (None, "Europe/Paris"):
        diagnosis = diagnose(job.files(job.stall(), *lines, record="sacct"), timezone=zone)
        assert drained(diagnosis) == []
        assert "`start` and `end`" in finding(diagnosis, "clock.undecided")


class TestUptime:
    @staticmethod
    def files(*lines, out=None, record="offset"):
        dmesg = [f"[{uptime:12.6f}] {text}" for uptime, text in ((0, BOOT), *lines)]
        return JOB.record(record) | {"out": out or JOB.stall(), "gpu-2/dmesg.txt": dmesg}

    @pytest.mark.parametrize("record", ["offset", "none"])
    @pytest.mark.parametrize(("later", "expected"), [(5, LOST), (HOUR, LOST), (2 * DAY, SPARED), (30 * DAY, SPARED)])
    def test_a_fault_is_old_if_its_log_runs_on_for_long(self, record, later, expected):
        assert outcome(self.files(lost_at(9000), (9000 + later, ROUTINE), record=record)) == expected

    @pytest.mark.parametrize("form", ["4,812,{:.0f}000000,-;{}", "[{:.1f}] {}"], ids=["kmsg", "shortened"])
    @pytest.mark.parametrize(("later", "expected"), [(5, LOST), (30 * DAY, SPARED)])
    def test_uptimes_are_read_in_other_forms(self, form, later, expected):
        dmesg = [form.format(*line) for line in (lost_at(9000), (9000 + later, "audit: type=1400 apparmor=STATUS"))]
        assert outcome(self.files() | {"gpu-2/dmesg.txt": dmesg}) == expected

    @pytest.mark.parametrize(("later", "drains"), [(DAY, ["gpu-2"]), (30 * DAY, [])])
    def test_its_own_ranks_error_allows_for_a_log_saved_the_next_day(self, later, drains):
        assert outcome(self.files((9000, ECC), (9000 + later, ROUTINE), out=JOB.crash()))[1] == drains

    def test_an_old_fault_that_returns(self):
        assert outcome(self.files(lost_at(9000), lost_at(30 * DAY), (30 * DAY + 9, ROUTINE))) == LOST

    def test_each_host_has_its_own_uptime(self):
        lines = [f"gpu-2: [ 9000.000000] {OFF_THE_BUS}", f"gpu-1: [{30 * DAY}.000000] {ROUTINE}"]
        assert outcome(JOB.record() | {"out": JOB.stall(), "pdsh.txt": lines}) == LOST

    @pytest.mark.parametrize(("time", "expected"), [(0, LOST), (20 * DAY, SPARED)])
    def test_an_audit_record_dates_the_log(self, time, expected):
        audit = f"audit: type=1400 audit({JOB.at(time + 9 * DAY).timestamp():.3f}:91): apparmor=STATUS"
        assert outcome(self.files(lost_at(9000), (9000 + 9 * DAY, audit))) == expected

    @pytest.mark.parametrize(("uptime", "expected"), [(90_000, LOST), (70_000, SPARED)])
    def test_the_nodes_syslog_dates_the_log(self, uptime, expected):
        syslog = JOB.kernel("gpu-2", (-HOUR, f"[{90_000 - HOUR}.000000] {ROUTINE}"))
        assert outcome(self.files(lost_at(uptime)) | {"gpu-2/syslog": syslog}) == expected

    def test_a_logger_that_restarts_stamps_old_lines_with_the_present(self):
        lines = (0, f"[ 9000.000000] {ECC}"), (1, f"[{30 * DAY}.000000] {ROUTINE}")
        assert outcome(JOB.files(JOB.stall(), *lines)) == SPARED


# As the C library writes them.
MONTHS = [
    *((3, name) for name in ("Mär", "mars", "mar", "мар", " 3月", "3월", "mrt", "bře", "maalis")),
    *(
        (2, "févr."),
        (5, "Mai"),
        (5, "мая"),
        (8, "août"),
        (8, "ago"),
        (9, "сен"),
        (10, "Okt"),
        (10, "10月"),
        (12, "dic"),
    ),
]
IN_ANY_LANGUAGE = [
    "MONTH {t:%d %T} {node} kernel: {text}",
    "{t:%d} MONTH {t:%T} {node} kernel: {text}",
    "[mer. MONTH {t.day:2} {t:%T %Y}] {text}",
]


class TestOtherLanguages:
    @pytest.mark.parametrize("form", IN_ANY_LANGUAGE)
    @pytest.mark.parametrize(("month", "name"), MONTHS)
    def test_months_are_read(self, form, month, name):
        job, form = Job(datetime(2026, month, 14, 12, tzinfo=UTC)), form.replace("MONTH", name)
        diagnosis = diagnose(job.files(job.stall(), lost_at(0), form=form))
        assert (drained(diagnosis), diagnosis.origin.time) == (["gpu-2"], job.at(0))
        assert outcome(job.files(job.stall(), (-3 * DAY, ECC), form=form)) == SPARED

    @pytest.mark.parametrize(("time", "expected"), [(0, LOST), (-3 * DAY, SPARED)])
    def test_a_date_with_dots_is_read(self, time, expected):
        assert outcome(JOB.files(JOB.stall(), lost_at(time), form="{t:%d.%m.%Y %T} {node} kernel: {text}")) == expected

    @pytest.mark.parametrize("stamp", ["Qqq {t:%d %T}", "1970-01-01T{t:%T}+00:00", "Feb 31 {t:%T}"])
    def test_a_date_that_cannot_be_read_is_not_the_present(self, stamp):
        form = stamp + " {node} kernel: {text}"
        diagnosis = diagnose(JOB.files(JOB.stall(), lost_at(0), form=form))
        assert (drained(diagnosis), findings(diagnosis)) == ([], ["clock.unreadable"])
        assert outcome(JOB.files(JOB.crash(), lost_at(0), form=form)) == LOST
        assert outcome(JOB.files(JOB.crash(), lost_at(0), (9, BOOT), form=form)) == ("app.cuda_error", [])

    def test_english_logs_load_no_other_language(self):
        code = f"import sys, gpu_attribution.blueprint as b; b.diagnose({str(EXAMPLE)!r}); sys.exit('babel' in sys.modules)"
        assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


class TestSkew:
    job = Job(ended=30)
    PROGRAM = ("app.cuda_error", [])

    @pytest.mark.parametrize("form", ["syslog", "dmesg -T", "rfc 5424"])
    @pytest.mark.parametrize("skew", [-14 * MINUTE, -5 * MINUTE, -45, 50, 100, 5 * MINUTE, 14 * MINUTE])
    @pytest.mark.parametrize(
        ("fault", "cause"),
        [(OFF_THE_BUS, "gpu.off_bus"), (ECC, "gpu.memory"), (xid(120, "GSP task exception"), "gpu.firmware")],
        ids=["79", "48", "120"],
    )
    def test_a_fault_explains_its_own_ranks_error(self, form, skew, fault, cause):
        assert outcome(self.job.files(self.job.crash(), (skew, fault), form=form)) == (cause, ["gpu-2"])

    @pytest.mark.parametrize("skew", [-5 * MINUTE, 5 * MINUTE, 13 * MINUTE])
    @pytest.mark.parametrize(
        "error",
        [
            LAUNCH_FAILURE,
            BAD_ADDRESS,
            "torch.distributed.DistBackendError: NCCL error in: x.cpp:1, unhandled cuda error",
        ],
    )
    def test_skew_is_found_if_the_other_ranks_then_time_out(self, skew, error):
        assert outcome(JOB.files([JOB.crash(error), JOB.timeouts()[:8]], (skew, ECC))) == ("gpu.memory", ["gpu-2"])

    @pytest.mark.parametrize("skew", [-5 * MINUTE, 5 * MINUTE])
    def test_skew_is_found_if_the_launcher_dates_the_failure(self, skew):
        stop = f"E0304 {self.job.at(4):%T}.100000 41 torch/distributed/elastic/multiprocessing/api.py:874] failed (exitcode: 1) local_rank: 1 (pid: 9) of binary: python"
        assert outcome(self.job.files([self.job.crash(), stop], lost_at(skew))) == LOST

    @pytest.mark.parametrize("skew", [-10 * MINUTE, -3 * MINUTE, -45, 45, 3 * MINUTE, 10 * MINUTE])
    @pytest.mark.parametrize(("fault", "cause"), [(OFF_THE_BUS, "gpu.off_bus"), (ECC, "gpu.memory")], ids=["79", "48"])
    @pytest.mark.parametrize("reporter", ["nccl", "watchdog"])
    def test_skew_is_found_if_the_rank_dates_its_error_by_the_same_clock(self, skew, fault, cause, reporter):
        time = f"{self.job.at(skew + 1):%T}"
        own = {
            "nccl": nccl(time, "gpu-2", "Cuda failure 'unspecified launch failure'"),
            "watchdog": f"[rank9]:[E304 {time}.100000000 ProcessGroupNCCL.cpp:1896] [Rank 9] Process group watchdog thread terminated with exception: CUDA error: unspecified launch failure",
        }
        peer = nccl("12:00:04", "gpu-1", "Connection closed by remote peer gpu-2<1>")
        out = [
            self.job.steps(),
            own[reporter],
            raised(9, LAUNCH_FAILURE),
            peer,
            launcher_summary("12:00:05", "gpu-1", 0, 1),
        ]
        assert outcome(self.job.files(out, (skew, fault))) == (cause, ["gpu-2"])

    @pytest.mark.parametrize(("fault", "drains"), [(OFF_THE_BUS, ["gpu-2"]), (ECC, [])], ids=["79", "48"])
    def test_later_steps_in_another_ranks_log_clear_any_fault_but_a_lost_gpu(self, fault, drains):
        own = {"rank9.log": nccl("11:55:01", "gpu-2", "Cuda failure 'unspecified launch failure'")}
        assert outcome(self.job.files(self.job.steps(), (-300, fault)) | own)[1] == drains

    def test_the_verdict_states_the_skew(self):
        diagnosis = diagnose(self.job.files(self.job.crash(), lost_at(300)))
        assert (diagnosis.confidence != "high", diagnosis.origin.time) == (True, self.job.at(0))
        assert "about 5m fast" in finding(diagnosis, "clock.skew")

    @pytest.mark.parametrize("skew", [-5 * MINUTE, 5 * MINUTE])
    def test_no_skew_from_another_nodes_error(self, skew):
        assert outcome(self.job.files(self.job.crash(rank=1), (skew, ECC))) == self.PROGRAM

    @pytest.mark.parametrize("skew", [-40 * MINUTE, 20 * MINUTE, HOUR])
    def test_no_skew_beyond_the_limit(self, skew):
        assert outcome(self.job.files(self.job.crash(), (skew, ECC))) == self.PROGRAM

    @pytest.mark.parametrize(
        "error",
        [
            "KeyError: 'x'",
            "torch.OutOfMemoryError: CUDA out of memory.",
            "RuntimeError: CUDA error: device-side assert triggered",
        ],
    )
    @pytest.mark.parametrize("skew", [-5 * MINUTE, 5 * MINUTE])
    def test_no_skew_from_an_error_that_only_the_program_can_make(self, error, skew):
        assert outcome(self.job.files(self.job.crash(error), (skew, ECC)))[1] == []

    def test_no_skew_if_the_programs_own_xid_is_on_time(self):
        lines = (0, xid(31, "pid=5, name=python, Ch 8, MMU Fault")), lost_at(300)
        assert outcome(self.job.files(self.job.crash(BAD_ADDRESS), *lines)) == self.PROGRAM

    def test_no_skew_if_slurmd_started_the_job_on_time(self):
        files = self.job.files(self.job.crash(), lost_at(300))
        files["gpu-2/kernel.log"].insert(0, "Mar  4 10:00:01 gpu-2 slurmd[9]: Launching batch job 77 for UID 5")
        assert outcome(files) == self.PROGRAM

    def test_no_skew_from_an_error_that_a_kill_caused(self):
        out = [self.job.steps(), cancelled("12:00:00", "TIME LIMIT"), raised(9, LAUNCH_FAILURE)]
        assert outcome(self.job.files(out, lost_at(300))) == ("scheduler.time_limit", [])

    def test_no_job_outlives_the_loss_of_its_gpu(self):
        files = JOB.files(JOB.stall(), lost_at(-7 * MINUTE))
        assert outcome(files) == LOST
        assert outcome(files | JOB.record(gpus=2)) == SPARED
        assert outcome(JOB.files(JOB.stall(), (-7 * MINUTE, ECC))) == SPARED

    def test_a_fault_that_is_on_time_comes_first(self):
        assert outcome(JOB.files(JOB.stall(), lost_at(0), other=[lost_at(-7 * MINUTE)])) == LOST


@pytest.mark.parametrize("form", ["{t:%d/%m/%Y %T}", "{t:%m/%d/%Y %T}", "{t:%m/%d/%Y %I:%M:%S %p}"])
def test_a_system_logs_numeric_date_is_read_where_the_day_is_plain(form):
    job, form = Job(datetime(2026, 6, 17, 15, tzinfo=UTC)), form + " {node} kernel: {text}"
    diagnosis = diagnose(job.files(job.stall(), lost_at(0), form=form))
    assert (drained(diagnosis), diagnosis.origin.time) == (["gpu-2"], job.at(0))


def test_a_date_with_day_and_month_swapped_is_not_the_jobs():
    job = Job(datetime(2026, 7, 6, 15, tzinfo=UTC))
    assert outcome(job.files(job.stall(), (-29 * DAY, ECC), form="{t:%d/%m/%Y %T} {node} kernel: {text}")) == SPARED


@pytest.mark.parametrize("forecast", ["step 2210000, will finish Sat Mar  7 02:03:01 2026", "ETA 2026-03-07 02:03:01"])
def test_a_forecast_of_the_end_does_not_date_the_lines_below_it(forecast):
    log = [forecast, "RuntimeError: CUDA error: uncorrectable ECC error encountered"]
    assert diagnose({"job.toml": job(nodes="gpu-1"), "slurm-77.out": log}).cause == "gpu.memory"
