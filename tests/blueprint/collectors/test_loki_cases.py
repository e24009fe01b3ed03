"""Logs that went through Loki give the verdict that their files give."""

import json
import re
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import accumulate

import pytest

from gpu_attribution.blueprint.collectors.loki.collector import LokiCollector
from gpu_attribution.blueprint.core.connectors import Attempt, Request
from gpu_attribution.blueprint.core.settings.loki import LokiSettings
from gpu_attribution.blueprint.diagnosis.from_files import analyse_files
from gpu_attribution.engine import Coverage, Observation, Workload
from gpu_attribution.engine.analysis import analyse
from gpu_attribution.engine.model.inputs import Scope
from helpers.fakes.loki import SECOND, FakeLoki, nanoseconds, push, push_streams
from helpers.support import BAD_ADDRESS, CASES, OFF_THE_BUS, raised, ruleset, verdict

START = datetime(2026, 3, 4, 10, tzinfo=UTC)
WORKLOAD = Workload(id="77", nodes=("gpu-1", "gpu-2"), start=START, end=START + timedelta(hours=1))
STREAMS = [
    {"name": "syslog", "kind": "node", "node_label": "host"},
    {"name": "job", "kind": "job", "job_label": "job_id"},
    {"name": "controller", "kind": "slurmctld", "selector": '{job="slurmctld"}'},
]


@pytest.fixture(scope="module")
def loki():
    with FakeLoki(backfill=True) as loki:
        yield loki


@pytest.fixture
def tenant(request):
    return request.node.name


def through_loki(loki, tenant, scope, timezone="UTC"):
    settings = LokiSettings(url=loki.url, tenant=tenant, streams=STREAMS)
    attempt = Attempt(workload=scope.workload, aliases=scope.job_aliases)
    start, end = (datetime.fromtimestamp(bound, UTC) for bound in scope.window)
    request = Request(attempt=attempt, start=start, end=end, timezone=timezone, deadline=time.monotonic() + 60)
    found = list(LokiCollector(settings).collect(request))
    assert not any(isinstance(each, Coverage) and each.status == "error" for each in found)
    return analyse(
        scope, [replace(each, collector="loki") for each in found if isinstance(each, Observation)], ruleset()
    )


def as_shipped(path, scope, in_order):
    """A line reaches Loki at its own time, or else just before the next dated line or the job's end."""
    prefixes = ruleset().prefixes(scope.timezone, scope.workload.start.timestamp())
    lines = path.read_bytes().removesuffix(b"\n").split(b"\n")
    times = [nanoseconds(scope.workload.end)]
    for own in map(prefixes.time_of, reversed(lines)):
        times.append(round(own * 1000) * 10**6 if own else times[-1])
    times = times[:0:-1]
    for number, stamp in enumerate(accumulate(times, max) if in_order else times):
        yield stamp + number, lines[number].decode(errors="replace")


# The reported cases have no window, and dumps do not go through Loki.
@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [case for case in CASES if case.parent.name in ("composed", "injected")], ids=lambda case: case.name
)
def test_a_case_keeps_its_verdict(loki, tenant, case):
    from_files = analyse_files([case / "input"], ruleset())
    scope = from_files.timeline.scope
    plain, wrapped = [], []
    for source in from_files.timeline.sources:
        for stamp, line in as_shipped(case / "input" / source.name, scope, source.log_class == "job"):
            if source.log_class == "job":
                labels, record = {"job_id": scope.workload.id, "filename": source.name}, {"log": f"{line}\n"}
            else:
                host, program, message = re.search(r":\d\d\S* (\S+) ([^\s\[:]+)\S* (.*)", line).groups()
                labels, record = {"host": f"{host}.example"}, {"MESSAGE": message, "SYSLOG_IDENTIFIER": program}
            plain.append((labels, [(stamp, line)]))
            wrapped.append((labels, [(stamp, json.dumps(record))]))
    for shipper, streams in ((tenant, plain), (f"{tenant}-json", wrapped)):
        push_streams(loki.url, shipper, streams)
        assert verdict(through_loki(loki, shipper, scope).diagnosis) == verdict(from_files.diagnosis)


def at(minutes):
    return nanoseconds(START) + minutes * 60 * SECOND


FAILED = Scope(workload=WORKLOAD, terminal_state="fail")


def test_lokis_time_replaces_a_date_in_an_unknown_zone(loki, tenant):
    push(loki.url, tenant, {"host": "gpu-2"}, [(at(59), f"Mar  4 02:59:00 gpu-2 kernel: {OFF_THE_BUS}")])
    diagnosis = through_loki(loki, tenant, FAILED).diagnosis
    assert verdict(diagnosis) == ("gpu.off_bus", ["gpu-2"], [], ["gpu-2"])
    assert diagnosis.origin.time == START + timedelta(minutes=59)


def test_a_relay_is_not_blamed_for_another_nodes_line(loki, tenant):
    push(loki.url, tenant, {"host": "gpu-2"}, [(at(59), f"Mar  4 10:59:00 gpu-9 kernel: {OFF_THE_BUS}")])
    assert through_loki(loki, tenant, FAILED).diagnosis.responsible_nodes == ()


def test_daemons_logs_are_recognised_and_are_no_kernel_logs(loki, tenant):
    manager = ["Fabric Manager Log initializing at: 3/4/2026", "[Mar 04 2026 02:10:00] [INFO] [tid 91] started"]
    push(loki.url, tenant, {"host": "gpu-1", "filename": "/var/log/fm.log"}, [(at(10), line) for line in manager])
    push(loki.url, tenant, {"host": "gpu-2"}, [(at(10), "[2026-03-04T02:10:00.000] [77.extern] done with job")])
    push(loki.url, tenant, {"job": "slurmctld"}, [(at(10), "sched: Allocate JobId=77 NodeList=gpu-[1-2]")])
    analysis = through_loki(loki, tenant, FAILED, "Asia/Tokyo")
    assert {each.name: (each.format, each.node, each.first_time) for each in analysis.timeline.sources} == {
        "loki/syslog/gpu-1_fm.log": ("fabric_manager", "gpu-1", at(10) / SECOND),
        "loki/syslog/gpu-2_slurm": ("slurmd", "gpu-2", at(10) / SECOND),
        "loki/controller/slurm": ("slurmctld", None, at(10) / SECOND),
    }


def test_undated_output_is_dated_and_quoted_as_it_was_printed(loki, tenant):
    lines = [f"1: {line}" for line in raised(5, "KeyError: 'label'")]
    entries = [(at(1), "starting"), *((at(50) + n, line) for n, line in enumerate(lines)), (at(58), "bye")]
    push(loki.url, tenant, {"job_id": "77"}, entries)
    diagnosis = through_loki(loki, tenant, FAILED).diagnosis
    assert (diagnosis.cause, diagnosis.responsible_ranks) == ("app.exception", (5,))
    assert diagnosis.symptoms[0].first_time == START + timedelta(minutes=50)
    assert lines[-1] in [evidence.text for evidence in diagnosis.symptoms[0].evidence]


def test_undated_progress_shows_that_a_fault_was_survived(loki, tenant):
    push(loki.url, tenant, {"host": "gpu-2"}, [(at(30), OFF_THE_BUS)])
    push(loki.url, tenant, {"job_id": "77"}, [(at(n), f"iteration {n} | lm loss: 2.5") for n in range(20, 50)])
    push(loki.url, tenant, {"job_id": "77"}, [(at(50), line) for line in raised(5, BAD_ADDRESS)])
    assert verdict(through_loki(loki, tenant, FAILED).diagnosis) == ("app.cuda_error", [], [5], [])


@pytest.mark.parametrize("seconds_after_the_error", [-2, 2])
def test_progress_that_is_flushed_on_exit_shows_no_such_thing(loki, tenant, seconds_after_the_error):
    push(loki.url, tenant, {"host": "gpu-2"}, [(at(30), OFF_THE_BUS)])
    flushed = [(at(40) + seconds_after_the_error * SECOND, f"iteration {n} | lm loss: 2.5") for n in range(20)]
    error = [(at(40), line) for line in raised(5, "RuntimeError: CUDA error: unspecified launch failure")]
    push(loki.url, tenant, {"job_id": "77"}, [(at(1), "starting"), *flushed, *error])
    assert through_loki(loki, tenant, FAILED).diagnosis.cause == "gpu.off_bus"
