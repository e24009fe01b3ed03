"""Weak NVLinks from a real Prometheus, in a fleet where no job has failed. The series are synthetic."""

import json
import logging
import time
from datetime import timedelta

import pytest

from gpu_attribution.blueprint.core.config import load_config
from gpu_attribution.blueprint.fleet.suspects.link_counters import read_link_counters
from gpu_attribution.blueprint.store.history import links
from helpers.builders.history_jobs import NOW, Fleet
from helpers.servers.processes import free_port
from helpers.servers.prometheus import gpu, prometheus, series

pytestmark = pytest.mark.live

ERRORS, RECOVERIES = "DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", "DCGM_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL"
# The counters step on the half hour, so that no rise falls between two readings. They go on to the end of the current
# reading, because that one may be complete by the time these tests run.
HOURS = 102
END = NOW + timedelta(seconds=-NOW.timestamp() % links.READING_SECONDS)


def counter(name, node, value_at, index=0, **labels):
    """`value_at` is given the hours since the first sample."""
    steps = {END - timedelta(hours=HOURS - hour - 0.5): value_at(hour) for hour in range(HOURS)}
    return series(name, gpu(node, index, **labels), steps, until=END, every=240)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    found = [
        counter(ERRORS, "gpu-2.example.org", lambda hour: round(1.13**hour), 1),
        counter(RECOVERIES, "gpu-3", lambda hour: max(0, hour - 60) // 2),
        # High and still; reset; read as zero, and as "no data", now and then; and one burst.
        counter(ERRORS, "gpu-4", lambda hour: 10**6),
        counter(ERRORS, "gpu-5", lambda hour: 10**6 if hour < 70 else 0),
        counter(ERRORS, "gpu-6", lambda hour: 0 if hour > 50 and hour % 6 == 3 else 10**6),
        counter(ERRORS, "gpu-7", lambda hour: 9223372036854775794 if hour > 50 and hour % 5 == 0 else 7),
        counter(ERRORS, "gpu-8", lambda hour: 0 if hour < 80 else 10**6),
        *(counter(RECOVERIES, f"gpu-{number}", lambda hour: 0) for number in range(4, 17)),
    ]
    with prometheus(tmp_path_factory.mktemp("prometheus"), found) as address:
        yield address


def test_rising_counters_are_found_by_the_command_and_nothing_else_is(any_site, url):
    fleet = Fleet(any_site.configure(prometheus={"url": url}))
    fleet.run(3, "ann", "gpu-[1-4]", state="COMPLETED", job="7")
    found = json.loads(any_site.run("fleet", "suspects", "--json")[1])
    assert sorted(each["name"] for each in found["suspects"]) == ["gpu-2 GPU 0000:3c:00", "gpu-3 GPU 0000:3b:00"]
    assert (found["exclude"], found["undecided"], found["notes"]) == ({"lab": "gpu-[2-3]"}, [], [])
    assert {job["job_id"] for each in found["suspects"] for job in each["jobs"]} == {"7"}
    with any_site.client() as client:
        assert "NVLink recoveries in each six hours" in client.get("/fleet/suspects").text
        assert client.get("/v1/fleet/gpus/GPU-gpu-3-0").json()["link_readings"][-1]["recoveries"] == 3


def test_the_sweep_reads_them_and_makes_up_for_a_server_that_was_down(site, url, caplog):
    def read():
        with site.database.reading() as connection:
            return len(links.readings(connection, 0, int(time.time())))

    fleet = Fleet(site.configure(prometheus={"url": f"http://127.0.0.1:{free_port()}"}))
    with caplog.at_level(logging.WARNING):
        read_link_counters(site.database, load_config(site.path))
    assert read() == 0 and "NVLink counters are not all read: cannot reach" in caplog.text
    site.configure(prometheus={"url": url}).sweep()
    assert (read(), fleet.survey().exclude) == (28, {"lab": "gpu-[2-3]"})


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [({"cluster": "lab"}, {"cluster": "other"}), ({"instance": "gpu-2.a.org:1"}, {"instance": "gpu-2.b.org:1"})],
)
def test_another_clusters_weak_link_makes_no_suspect_of_its_namesake(site, tmp_path, ours, theirs):
    found = [
        counter(RECOVERIES, "gpu-2", lambda hour: max(0, hour - 60) // 2, **theirs),
        counter(RECOVERIES, "gpu-2", lambda hour: 0, **ours),
        *(counter(RECOVERIES, f"gpu-{number}", lambda hour: 0) for number in range(4, 17)),
    ]
    with prometheus(tmp_path / "prometheus", found) as address:
        Fleet(site.configure(prometheus={"url": address})).run(3, "ann", "gpu-[1-4]", state="COMPLETED", job="7")
        assert json.loads(site.run("fleet", "suspects", "--json")[1])["suspects"] == []
