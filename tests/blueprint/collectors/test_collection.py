"""Local files and what may be read of them; collectors that fail; connectors from other packages."""

import io
import os
import threading
from datetime import UTC, datetime

import pytest

from gpu_attribution.blueprint import Attempt, BackendError
from gpu_attribution.blueprint import collectors as collectors_package
from gpu_attribution.blueprint.collectors import registry
from gpu_attribution.blueprint.collectors.runner import CircuitBreaker, collect
from gpu_attribution.blueprint.core.backend import RetrySettings
from gpu_attribution.blueprint.core.errors import ConfigError
from gpu_attribution.blueprint.diagnosis.lookup import Lookup
from gpu_attribution.engine import Observation, Workload
from gpu_attribution.engine.errors import WrongCall
from helpers.fakes.slurm import NOW
from helpers.sites import NO_MODULE, OUT_OF_MEMORY, coverage, errors, quoted
from helpers.support import OFF_THE_BUS, kernel, verdict

SOMEONE_ELSE = os.getuid() + 1
WINDOW = {"start": "2026-03-04T10:00:00Z", "end": "2026-03-04T12:01:00Z", "nodes": "gpu-[1-3]"}
ATTEMPT = Attempt(workload=Workload(id="1", start=datetime(2026, 3, 4, tzinfo=UTC), nodes=("gpu-1",)))


def test_a_link_to_another_users_file_leaks_nothing(site, slurm, tmp_path):
    slurm.add("1", UID=SOMEONE_ELSE)
    (tmp_path / "private").write_text("ValueError: the launch codes\n")
    (slurm.work / "slurm-1.out").symlink_to(tmp_path / "private")
    for roots in ([], [slurm.work]):
        diagnosis = site.configure(files={"roots": roots}).diagnose("1")
        assert "launch codes" not in diagnosis.to_json() and "refused" in errors(diagnosis)
    assert site.configure(files={"roots": [tmp_path]}).diagnose("1").cause == "app.exception"


def test_a_node_logs_folder_is_no_root_for_a_job_log(site, slurm):
    slurm.add("1", UID=SOMEONE_ELSE, log=[NO_MODULE])
    assert "refused" in errors(site.configure(files={"node_logs": [f"{slurm.work}/{{node}}.log"]}).diagnose("1"))


@pytest.mark.parametrize(
    "make", [os.mkfifo, lambda path: path.symlink_to("/dev/zero"), lambda path: path.symlink_to(path)]
)
def test_what_is_not_a_regular_file_is_not_opened(site, slurm, make):
    slurm.add("1", "TIMEOUT")
    make(slurm.work / "slurm-1.out")
    diagnosis = site.configure(files={"roots": ["/dev"]}).diagnose("1")
    assert (diagnosis.cause, coverage(diagnosis, "job_files").status) == ("scheduler.time_limit", "error")


def test_output_to_dev_null_is_no_error(site, slurm):
    slurm.add("1")
    slurm.set(remembered={"1": {"StdOut": "/dev/null"}})
    record = site.answer("1").record
    assert record.provisional is None and "/dev/null" in errors(record.diagnosis)


def test_templates_take_their_values_as_text(site, slurm):
    site.configure(files={"job_logs": ["{work_dir}/runs/{name}/{job_id}/rank{rank}.log"]})
    slurm.add("1", JobName="a*{user}[x]")
    slurm.write("runs/a*{user}[x]/1/rank5.log", ["ValueError: bad shard"])
    slurm.write("runs/abu1x/1/rank6.log", [NO_MODULE])
    assert verdict(site.diagnose("1")) == ("app.exception", [], [5], [])


def test_a_window_and_a_node_list_need_no_scheduler(site, slurm):
    site.configure(
        files={
            "node_logs": [f"{slurm.work}/{{node}}/messages"],
            "job_logs": [f"{slurm.work}/{{job_id}}.log"],
            "roots": [slurm.work],
        }
    )
    slurm.write("gpu-1/messages", [kernel("11:00:00", "gpu-1", "routine")])
    slurm.write("gpu-2/messages", [f"[100.000000] {OFF_THE_BUS}"])
    slurm.write("run-a.log", ["starting"], modified=datetime(2026, 3, 4, 12, tzinfo=UTC))
    diagnosis = site.diagnose("run-a", **WINDOW, state="FAILED")
    assert verdict(diagnosis) == ("gpu.off_bus", ["gpu-2"], [], ["gpu-2"])
    assert (coverage(diagnosis, "node_files").missing_nodes, coverage(diagnosis, "job_files").sources_read) == (
        ("gpu-3",),
        1,
    )
    assert site.diagnose("run-a", **WINDOW | {"nodes": "gpu-1"}, state="FAILED").cause == "unknown"
    assert slurm.calls("sacct") == []
    with pytest.raises(ValueError, match="cannot name a folder"):
        Lookup(job_id="../run-a", **WINDOW)


def test_only_the_jobs_days_of_a_long_syslog_are_read(site, slurm):
    site.configure(files={"node_logs": [f"{slurm.work}/central.log"]}, timezone="Europe/Paris")
    days = [
        f"{month} {day:2} {hour:02}:{minute:02}:00 gpu-{minute % 3 + 1} systemd[1]: Started Session."
        for month in ("Feb", "Mar")
        for day in range(1, 29)
        for hour in range(24)
        for minute in range(30)
    ]
    place = days.index("Mar  4 13:00:00 gpu-1 systemd[1]: Started Session.")
    days.insert(place, f"Mar  4 12:59:59 gpu-3 kernel: {OFF_THE_BUS}")
    slurm.write("central.log", days)
    diagnosis = site.diagnose("run-a", **WINDOW)
    assert (diagnosis.responsible_nodes, diagnosis.symptoms[0].evidence[0].line) == (("gpu-3",), place + 1)
    assert coverage(diagnosis, "node_files").lines_read < len(days) / 20


def test_a_log_that_is_emptied_while_it_is_read_says_so(site, slurm):
    slurm.add("1", log=["x" * 99] * 20_000)
    pipeline = site.service().pipeline
    [item] = collect(pipeline.collectors, pipeline.find(Lookup(job_id="1")), "UTC").items
    slurm.write("slurm-1.out", [OUT_OF_MEMORY])
    with pytest.raises(OSError, match="emptied or replaced"):
        item.open().read(100)


class Scripted:
    """Gives one log, then does what the next of its `endings` says."""

    def __init__(self, *endings):
        self.endings, self.calls = endings, 0

    def collect(self, request):
        self.calls += 1
        yield Observation(source="bmc", stream=io.BytesIO(b"line\n"))
        ending = self.endings[min(self.calls, len(self.endings)) - 1]
        if isinstance(ending, Exception):
            raise ending
        ending()


def test_collectors_run_side_by_side_and_one_that_hangs_is_left_behind():
    both, never = threading.Barrier(2), threading.Event()
    collectors = {name: (Scripted(lambda: both.wait(60)), RetrySettings()) for name in "ab"}
    collected = collect(collectors | {"c": (Scripted(never.wait), RetrySettings(timeout=0.1))}, ATTEMPT, "UTC")
    never.set()
    assert [(each.collector, each.status, each.error) for each in collected.coverage] == [
        ("a", "ok", None),
        ("b", "ok", None),
        ("c", "error", "timed out after 0.1 s"),
    ]


@pytest.mark.parametrize(
    ("endings", "calls", "error"),
    [
        ((ConnectionResetError("reset"), lambda: None), 2, None),
        ((ConnectionResetError("reset"),), 2, "reset"),
        ((BackendError("401 at https://me:hunter2@bmc/"),), 1, "401 at https://me:[masked]@bmc/"),
        ((KeyError("x"),), 1, "KeyError: 'x'"),
    ],
)
def test_only_what_may_pass_is_retried_and_what_was_read_is_kept(endings, calls, error):
    collector = Scripted(*endings)
    collected = collect({"bmc": (collector, RetrySettings(retries=1))}, ATTEMPT, "UTC")
    assert (collector.calls, collected.coverage[0].error, len(collected.items)) == (calls, error, 1)


def test_a_sweep_stops_asking_a_dead_backend():
    class Dead:
        calls = 0

        def collect(self, request):
            Dead.calls += 1
            raise BackendError("refused")

    collectors = {"dead": (CircuitBreaker(Dead()), RetrySettings())}
    assert {collect(collectors, ATTEMPT, "UTC").coverage[0].error for _ in range(10)} == {"refused"}
    assert Dead.calls == 3


PLUGIN = f"""
import io, json
from datetime import UTC, datetime, timedelta
from gpu_attribution.blueprint import Attempt
from gpu_attribution.engine import Observation, Workload

END = datetime.fromtimestamp({NOW - 600}, UTC)
ATTEMPT = Attempt(workload=Workload(id="7.pbs", attempt=1, scheduler="pbs", state="FAILED", start=END - timedelta(hours=1), end=END, nodes=("n1", "n2")))

class Pbs:
    def attempts(self, job_id, cluster):
        return [ATTEMPT] * (job_id == "7.pbs")
    def ended(self, since, until, wanted):
        return [ATTEMPT] * (since <= END <= until)

class Console:
    def __init__(self, node):
        self.node = node
    def collect(self, request):
        yield Observation(source="console", node=self.node, stream=io.BytesIO({OFF_THE_BUS.encode()!r}))

class Pager:
    def __init__(self, path):
        self.path = path
    def publish(self, records):
        with open(self.path, "a") as file:
            print(*(record["cause"] for record in records), file=file)
"""


def test_a_site_adds_connectors_by_entry_point(site, tmp_path):
    (tmp_path / "site_connectors.py").write_text(PLUGIN)
    (tmp_path / "own-1.dist-info").mkdir()
    (tmp_path / "own-1.dist-info" / "METADATA").write_text("Name: own\nVersion: 1\n")
    groups = {"schedulers": "Pbs", "collectors": "Console", "outputs": "Pager"}
    points = "".join(
        f"[gpu_attribution.{group}]\n{name.lower()} = site_connectors:{name}\n" for group, name in groups.items()
    )
    (tmp_path / "own-1.dist-info" / "entry_points.txt").write_text(points)
    site.configure(
        scheduler="pbs",
        collectors={"console": {"node": "n2", "timeout": 30}},
        outputs={"pager": {"path": tmp_path / "paged"}},
    )
    for command in ("sweep", "sweep", "check"):
        code, out, err = site.run(command, PYTHONPATH=str(tmp_path))
    assert "console: can read the evidence of 1 of 1" in out, (code, err)
    [record] = site.stored()
    assert verdict(record.diagnosis) == ("gpu.off_bus", ["n2"], [], ["n2"]) and "fallen off" in quoted(record.diagnosis)
    assert (tmp_path / "paged").read_text() == "gpu.off_bus\n"
    with pytest.raises(ConfigError, match=r"schedulers\.pbs: no installed package"):
        site.service()


def test_a_built_in_collector_needs_only_its_module_and_a_line_in_the_registry(site, slurm, tmp_path, monkeypatch):
    (tmp_path / "console.py").write_text(PLUGIN)
    monkeypatch.setattr(collectors_package, "__path__", [*collectors_package.__path__, str(tmp_path)])
    monkeypatch.setitem(registry.BUILT_IN, "console", "console:Console")
    slurm.add("1", log=["Killed"])
    assert "console" not in site.service().pipeline.collectors
    diagnosis = site.configure(collectors={"console": {"node": "gpu-2"}}).diagnose("1")
    assert verdict(diagnosis) == ("gpu.off_bus", ["gpu-2"], [], ["gpu-2"])


@pytest.mark.parametrize("name", ["loki", "job_files", "kernel_logs"])
def test_a_name_that_coverage_already_uses_is_refused(site, name):
    with pytest.raises(ConfigError, match="that name is taken"):
        site.configure(collectors={name: {}}).service()


def test_a_central_log_covers_every_node_that_has_a_line_in_it(site, slurm):
    slurm.write("central.log", [kernel("11:00:00", f"gpu-{number}.dc.example", "routine") for number in range(1, 500)])
    diagnosis = site.configure(files={"node_logs": [f"{slurm.work}/central.log"]}).diagnose(
        "a", **WINDOW | {"nodes": "gpu-[1-500]"}
    )
    assert coverage(diagnosis, "kernel_logs").missing_nodes == ("gpu-500",)


def test_a_sparse_log_costs_only_what_it_holds(site, slurm):
    slurm.add("1", "REQUEUED", end=NOW - 2000, SubmitLine="sbatch --open-mode=append a.sh")
    slurm.add("1", log=["starting"], SubmitLine="sbatch --open-mode=append a.sh")
    with (slurm.work / "slurm-1.out").open("r+") as log:
        log.seek(200 * 2**30)
        log.write(f"{OUT_OF_MEMORY}\n")
    diagnosis = site.diagnose("1")
    assert diagnosis.cause == "app.gpu_oom" and coverage(diagnosis, "job_logs").bytes_read < 2**24


def test_a_log_beyond_the_limits_is_read_in_part_and_says_so(site, slurm):
    slurm.add("1", "TIMEOUT", log=[*["x" * 99] * 50_000, OUT_OF_MEMORY])
    diagnosis = site.configure(files={"max_log_mib": 2}).diagnose("1")
    assert (diagnosis.cause, coverage(diagnosis, "job_logs").bytes_read) == ("app.gpu_oom", 2**21)
    assert "files.max_log_mib" in errors(diagnosis)
    slurm.add("2", log=[OUT_OF_MEMORY])
    assert "scan_timeout" in errors(site.configure(scan_timeout="0s").diagnose("2"))


def test_a_folder_that_is_not_mounted_is_tried_again(site, slurm):
    slurm.add("1", log=[OUT_OF_MEMORY])
    away = slurm.work.rename(slurm.work.with_name("away"))
    site.configure(files={"node_logs": [f"{slurm.work}/{{node}}/syslog"]})
    assert site.answer("1").record.provisional == "job_files, node_files failed"
    away.rename(slurm.work)
    site.sweep()
    assert [(each.diagnosis.cause, each.provisional) for each in site.stored()] == [("app.gpu_oom", None)]


def test_a_folder_that_cannot_be_listed_is_not_taken_for_an_empty_one(site, slurm):
    slurm.add("1")
    (slurm.work / "logs").symlink_to("logs")
    assert "symbolic links" in errors(site.configure(files={"job_logs": ["{work_dir}/logs/r{rank}"]}).diagnose("1"))


@pytest.mark.parametrize("folder", ["caf\udce9", "100%j", "two\nlines", "a[1]*"])
def test_a_folder_may_have_any_name(site, slurm, folder):
    slurm.add("1", WorkDir=f"{slurm.work}/{folder}", steps={"batch": {}, "0": {"SubmitLine": "srun -o r-%j-%t.out a"}})
    slurm.set(remembered={"1": {"StdOut": f"{slurm.work}/{folder}/slurm-1.out"}})
    slurm.write(f"{folder}/slurm-1.out", [OUT_OF_MEMORY])
    slurm.write(f"{folder}/r-1-0.out", ["starting"])
    diagnosis = site.diagnose("1")
    assert (diagnosis.cause, coverage(diagnosis, "job_files").sources_read) == ("app.gpu_oom", 2)


def test_a_window_does_not_replace_what_the_scheduler_said(site, slurm):
    slurm.add("1", start=NOW - 900)
    site.diagnose("1")
    with pytest.raises(WrongCall, match="as its scheduler knows it"):
        site.diagnose("1", cluster="lab", start=NOW - 900, nodes="gpu-1")
