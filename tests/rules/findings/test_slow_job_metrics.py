"""Throttling and congestion, in series and in captured counters. All are synthetic."""

import pytest

from helpers.builders.printouts import BRAKE, findings_with_nodes, passed, query
from helpers.servers.prometheus import climbing, gpu, response, series
from helpers.support import DAY, verdict

CLOCKS, CNP = "DCGM_FI_DEV_CLOCKS_EVENT_REASONS", "node_infiniband_rp_cnp_packets_handled_total"
CONGESTED = [("perf.fabric_congestion", ["gpu-2"])]


def with_metrics(*all_series, **files):
    return passed({"metrics.json": response(all_series), **files})


@pytest.mark.parametrize(
    "steps",
    [{"09:45:15": 4, "11:00:15": 0x48}, {"09:45:15": 0x20}, {"09:45:15": 0, "09:50:15": 0x88, "10:30:15": 0}],
)
def test_a_slowdown_at_any_time_in_the_job_is_one_finding(steps):
    diagnosis = with_metrics(series(CLOCKS, gpu("gpu-2"), steps))
    assert (findings_with_nodes(diagnosis), verdict(diagnosis)) == (
        [("perf.gpu_throttled", ["gpu-2"])],
        ("none", [], [], []),
    )


def test_metrics_and_a_capture_share_that_finding():
    heat = series("DCGM_FI_DEV_THERMAL_VIOLATION", gpu("gpu-2"), {"09:45:15": 0, "11:00:15": 28e6})
    diagnosis = with_metrics(heat, **{"gpu-3/smi.txt": query(BRAKE)})
    assert findings_with_nodes(diagnosis) == [("perf.gpu_throttled", ["gpu-2", "gpu-3"])]
    assert ("cooling" in diagnosis.findings[0].fix, "power supplies" in diagnosis.findings[0].fix) == (True, True)


@pytest.mark.parametrize(
    ("labels", "steps"),
    [
        (gpu("gpu-2"), {"09:45:15": 1, "10:05:15": 4}),
        (gpu("gpu-2"), {"09:45:15": 0x48, "09:50:15": 0}),
        (gpu("gpu-9"), {"09:45:15": 0, "11:00:15": 0x48}),
        (gpu("gpu-2", hpc_job="78"), {"09:45:15": 0, "11:00:15": 0x48}),
    ],
)
def test_a_power_cap_or_a_slowdown_of_another_time_or_gpu_is_not(labels, steps):
    assert "perf.gpu_throttled" not in dict(findings_with_nodes(with_metrics(series(CLOCKS, labels, steps))))


@pytest.mark.parametrize(
    ("name", "well", "ill"),
    [
        (CNP, 20, 5000),
        ("node_ethtool_received_pause_ctrl_phy", 20, 5000),
        ("node_infiniband_packet_sequence_errors_total", 0.1, 30),
        ("node_infiniband_port_transmit_wait_total", 1e5, 5e7),
    ],
)
def test_a_counter_must_climb_fast(name, well, ill):
    diagnosis = with_metrics(climbing(name, "gpu-1", well), climbing(name, "gpu-2", ill))
    assert (findings_with_nodes(diagnosis), verdict(diagnosis)) == (CONGESTED, ("none", [], [], []))
    assert f"({ill:,.0f} a second)" in diagnosis.findings[0].summary


@pytest.mark.parametrize(
    "counter",
    [
        climbing(CNP, "gpu-2", 0),
        climbing(CNP, "gpu-2", 5000, until="09:58:00"),
        climbing(CNP, "gpu-9", 5000),
        climbing(CNP, "gpu-2", 500, since="11:00:00", until="11:00:30"),
    ],
)
def test_a_high_count_a_short_burst_or_anothers_congestion_is_no_finding(counter):
    assert findings_with_nodes(with_metrics(counter)) == []


FORMS = {
    "sysfs": ["/sys/class/infiniband/mlx5_3/ports/1/hw_counters/np_cnp_sent:{}"],
    "rdma": ["link mlx5_3/1 rx_write_requests 5 packet_seq_err {} rp_cnp_ignored 0"],
    "perfquery": ["# Port counters: Lid 7 port 1 (CapMask: 0x5A00)", "PortXmitWait:....................{}0000"],
    "ethtool": ["$ ethtool -S eth2", "NIC statistics:", "     rx_packets: 77", "     rx_prio3_pause: {}"],
}


def counted(count, time=None, form="sysfs"):
    return [*([f"{DAY}T{time}Z"] if time else []), *(line.format(count) for line in FORMS[form])]


@pytest.mark.parametrize("form", FORMS)
def test_two_captures_show_a_climb(form):
    files = {"gpu-2/z.txt": counted(10, "11:00:00", form), "gpu-2/a.txt": counted(6_000_010, "11:01:00", form)}
    diagnosis = passed(files)
    assert findings_with_nodes(diagnosis) == CONGESTED
    assert " in 60s " in diagnosis.findings[0].summary
    assert [each.source for each in diagnosis.findings[0].evidence] == ["gpu-2/z.txt", "gpu-2/a.txt"]


def test_undated_captures_are_taken_to_span_the_job():
    assert findings_with_nodes(passed({"gpu-2.txt": counted(10) + counted(6_000_000)})) == CONGESTED
    assert findings_with_nodes(passed({"gpu-2.txt": counted(10) + counted(60_000)})) == []


@pytest.mark.parametrize(
    "files",
    [
        {"gpu-2/a.txt": counted(10**12, "11:00:00")},
        {"gpu-2/a.txt": counted(10**12, "11:00:00") + counted(10**12 + 90, "11:01:00")},
        {"gpu-2/reset.txt": counted(10**12, "11:00:00") + counted(5, "11:01:00")},
        {"gpu-2/earlier.txt": counted(0, "08:00:00") + counted(10**12, "09:00:00")},
        {"gpu-1/a.txt": counted(0, "11:00:00"), "gpu-2/a.txt": counted(10**12, "11:01:00")},
        {"srun.txt": counted(0, "11:00:00") + counted(10**12, "11:00:01")},
        {"a.txt": counted(0, "11:00:00"), "b.txt": counted(10**12, "11:01:00")},
    ],
)
def test_counts_are_compared_only_on_one_port_during_the_job(files):
    assert findings_with_nodes(passed(files)) == []
