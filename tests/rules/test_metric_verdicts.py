"""What metrics may conclude, alone and beside logs. The job runs from 10:00 to 12:11, and fails at noon."""

from datetime import UTC, datetime

import pytest

from helpers.servers.prometheus import gpu, response, seconds, series, xid_gauge
from helpers.support import (
    BAD_ADDRESS,
    EXAMPLE,
    OFF_THE_BUS,
    cancelled,
    diagnose,
    findings,
    job,
    kernel,
    launcher_summary,
    nccl,
    progress,
    raised,
    read,
    timeouts,
    verdict,
    xid,
)

ECC, CRC = "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", "DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL"
CLOCKS, LINK = "DCGM_FI_DEV_CLOCKS_EVENT_REASONS", "node_infiniband_link_downed_total"
STALLED = [progress(), timeouts(range(16))]
NOTHING = ("unknown", [], [], [])


def moved(name, to, at="12:00:15", node="gpu-2", **later):
    labels = {"instance": f"{node}:9100", "device": "mlx5_3", "port": "1"} if name.startswith("node_") else gpu(node)
    return series(name, labels, {"09:45:15": 0, at: to, **later})


def reboot(silent, booted, node="gpu-2"):
    steps = {"09:45:00": 1770000000, silent: None, seconds(booted) + 60: int(seconds(booted))}
    return series("node_boot_time_seconds", {"instance": f"{node}:9100"}, steps, until="12:40:00")


def judged(*all_series, log=None, files=None, **settings):
    logs = {"slurm-77.out": log} if log else {}
    return diagnose({"job.toml": job(**settings), "metrics.json": response(all_series), **logs, **(files or {})})


def blamed(cause, node="gpu-2"):
    return cause, [node], [], [node]


FATAL = [
    ("DCGM_FI_DEV_XID_ERRORS", 79, "gpu.off_bus"),
    (ECC, 1, "gpu.memory"),
    ("DCGM_FI_DEV_ROW_REMAP_FAILED", 1, "gpu.memory"),
]
SURVIVABLE = [
    ("DCGM_FI_DEV_XID_ERRORS", 74, "nvlink.link"),
    ("DCGM_FI_DEV_XID_ERRORS", 149, "nvlink.link"),
    ("DCGM_FI_DEV_XID_ERRORS", 154, "gpu.fault"),
    ("DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS", 1, "gpu.memory"),
    (CRC, 5000, "nvlink.signal_integrity"),
    ("DCGM_FI_DEV_NVLINK_RECOVERY_ERROR_TOTAL", 1, "nvlink.link"),
    (CLOCKS, 0x48, "gpu.thermal"),
    ("DCGM_FI_DEV_CLOCK_THROTTLE_REASONS", 0x88, "gpu.power"),
    (LINK, 1, "network.link"),
]
every_fault = pytest.mark.parametrize(("name", "value", "cause"), FATAL + SURVIVABLE)
every_survivable = pytest.mark.parametrize(("name", "value"), [each[:2] for each in SURVIVABLE])


@every_fault
@pytest.mark.parametrize("log", [None, STALLED], ids=["alone", "with timeouts"])
def test_a_move_at_the_failure_names_the_cause(name, value, cause, log):
    diagnosis = judged(moved(name, value), moved(name, 0, node="gpu-1"), log=log)
    assert verdict(diagnosis) == blamed(cause)
    assert diagnosis.confidence == ("low" if log is None and (name, value, cause) in SURVIVABLE else "medium")


@every_fault
@pytest.mark.parametrize("at", ["09:00:00", "09:50:00", "10:00:15", "10:00:45", "12:12:45"])
def test_a_move_that_may_lie_outside_the_job_names_none(name, value, cause, at):
    assert verdict(judged(moved(name, value, at))) == NOTHING


@every_fault
def test_a_move_that_training_outlived_is_a_finding(name, value, cause):
    diagnosis = judged(moved(name, value, "10:40:15"), log=STALLED)
    finding = "perf.gpu_throttled" if cause in ("gpu.thermal", "gpu.power") else "fault.survived"
    assert (verdict(diagnosis), findings(diagnosis)) == (NOTHING, [finding])


@every_fault
def test_no_move_fails_a_job_that_succeeded(name, value, cause):
    assert verdict(judged(moved(name, value), state="COMPLETED")) == ("none", [], [], [])


@every_fault
def test_many_nodes_at_once_are_not_blamed(name, value, cause):
    staggered = [moved(name, value, f"12:00:{15 * n}", f"gpu-{n}") for n in (1, 2, 3)]
    assert verdict(judged(*staggered, log=STALLED)) == (cause, [], [], [])


@every_fault
def test_a_bug_at_the_same_moment_keeps_the_verdict(name, value, cause):
    log = [progress(), raised(5, "KeyError: 'labels'"), launcher_summary("12:00:01", "gpu-2", 5, 1)]
    assert verdict(judged(moved(name, value), log=log)) == ("app.exception", [], [5], [])


@every_survivable
@pytest.mark.parametrize(("error", "cause"), [(BAD_ADDRESS, "app.cuda_error"), ("ValueError: empty", "app.exception")])
def test_what_jobs_survive_yields_to_the_programs_error(name, value, error, cause):
    log = [progress(), raised(5, error), launcher_summary("12:00:01", "gpu-2", 5, 1)]
    assert verdict(judged(moved(name, value), log=log)) == (cause, [], [5], [])


@every_survivable
@pytest.mark.parametrize("steps", [progress("12:05"), []], ids=["training", "quiet"])
def test_what_jobs_survive_yields_to_a_time_limit(name, value, steps):
    log = [steps, cancelled("12:10:30", "TIME LIMIT")]
    assert verdict(judged(moved(name, value, "12:09:45"), log=log, state="TIMEOUT"))[:2] == ("scheduler.time_limit", [])


@every_survivable
@pytest.mark.parametrize("at", ["11:30:15", "12:06:15"])
def test_what_jobs_survive_must_begin_at_the_failure(name, value, at):
    diagnosis = judged(moved(name, value, at), log=timeouts(range(16)))
    assert (verdict(diagnosis), diagnosis.findings[0].nodes) == (NOTHING, ("gpu-2",))


def test_a_link_lost_as_progress_stopped_is_why_the_time_ran_out():
    log = [progress("10:55"), cancelled("12:10:30", "TIME LIMIT")]
    diagnosis = judged(moved(LINK, 1, "10:58:15"), log=log, state="TIMEOUT")
    assert (verdict(diagnosis), diagnosis.origin.port) == (blamed("network.link"), "mlx5_3:1")


@pytest.mark.parametrize("minutes", [1, 20])
def test_a_chronic_counter_is_a_finding(minutes):
    steps = {seconds("12:00:15") - 60 * minutes * back: 10**6 - 500 * back for back in range(130 // minutes + 1)}
    diagnosis = judged(series(CRC, gpu("gpu-2"), steps), log=STALLED)
    assert (verdict(diagnosis), diagnosis.findings[0].nodes[0]) == (NOTHING, "gpu-2")


def test_one_flap_long_ago_does_not_excuse_the_one_at_the_failure():
    assert verdict(judged(moved(LINK, 1, "10:30:15", **{"12:00:15": 2}), log=STALLED)) == blamed("network.link")


def test_what_happens_all_over_the_job_is_chance_at_the_failure_too():
    elsewhere = [moved(LINK, 1, at, f"gpu-{n}") for n, at in ((1, "10:20:15"), (3, "10:50:15"), (4, "11:30:15"))]
    assert verdict(judged(moved(LINK, 1), *elsewhere, log=STALLED)) == NOTHING


def test_throttling_is_not_why_another_nodes_rank_hangs():
    log = [progress(), timeouts(rank for rank in range(16) if rank != 13)]
    assert verdict(judged(moved(CLOCKS, 0x40), log=log)) == ("app.hang", [], [13], [])


def test_a_link_error_is_not_why_only_another_nodes_gpu_failed():
    log = [progress(), nccl("12:00:02", "gpu-4", "Cuda failure 'unspecified launch failure'")]
    assert verdict(judged(moved(CRC, 5000), log=log))[:2] == ("app.cuda_error", [])


@pytest.mark.parametrize(
    ("name", "value", "found"),
    [
        (CLOCKS, 0x4, []),
        (CLOCKS, 0x8, ["gpu.slowdown"]),
        (CRC, 3, ["nvlink.bit_errors"]),
        ("DCGM_FI_DEV_XID_ERRORS", 45, []),
        ("DCGM_FI_DEV_XID_ERRORS", 9999, ["gpu.unlisted_xid"]),
        ("DCGM_FI_DEV_ROW_REMAP_PENDING", 1, ["gpu.row_remap_pending"]),
    ],
)
def test_harmless_moves(name, value, found):
    diagnosis = judged(moved(name, value), log=STALLED)
    assert (verdict(diagnosis), findings(diagnosis)) == (NOTHING, found)


def test_a_remap_that_was_pending_all_along_is_a_finding():
    diagnosis = judged(series("DCGM_FI_DEV_ROW_REMAP_PENDING", gpu("gpu-2"), {"09:45:00": 1}))
    assert (verdict(diagnosis), findings(diagnosis)) == (NOTHING, ["gpu.row_remap_pending"])


def test_a_node_outside_the_allocation_is_a_finding():
    diagnosis = judged(moved(ECC, 1, node="gpu-22"), log=STALLED)
    assert (verdict(diagnosis), findings(diagnosis)) == (NOTHING, ["fault.out_of_scope"])


@pytest.mark.parametrize(("owner", "expected"), [("77", blamed("gpu.off_bus")), ("78", NOTHING)])
def test_a_neighbours_gpu_is_told_by_its_job_label(owner, expected):
    before = xid_gauge(gpu("gpu-2", hpc_job=owner), {"09:45:00": 0}, until="11:59:30")
    after = xid_gauge(gpu("gpu-2", hpc_job="78"), {"12:00:00": 79})
    assert verdict(judged(*before, *after, log=STALLED)) == expected


def test_samples_far_apart_lower_confidence():
    diagnosis = judged(series(ECC, gpu("gpu-2"), {"09:45:00": 0, "11:00:00": None, "12:05:00": 1}), log=STALLED)
    assert (verdict(diagnosis), diagnosis.confidence) == (blamed("gpu.memory"), "low")


@pytest.mark.parametrize(
    ("silent", "booted", "state", "expected"),
    [
        ("12:00:00", "12:05:00", "FAILED", blamed("host.down")),
        ("12:00:00", "12:25:00", "FAILED", blamed("host.down")),
        ("12:11:00", "12:14:00", "NODE_FAIL", blamed("host.down")),
        ("12:11:00", "12:14:00", "FAILED", NOTHING),
        ("12:11:45", "12:14:00", "FAILED", NOTHING),
        ("09:50:00", "09:59:30", "FAILED", NOTHING),
    ],
)
def test_a_reboot_counts_only_if_the_node_fell_silent_during_the_job(silent, booted, state, expected):
    assert verdict(judged(reboot(silent, booted), state=state)) == expected


def test_a_boot_line_after_the_window_does_not_hide_the_silence_before_it():
    files = {"gpu-2/syslog": [kernel("12:25:00", "gpu-2", "Linux version 6.8.0-1021-nvidia (buildd@builder)")]}
    assert verdict(judged(reboot("12:00:00", "12:25:00"), log=STALLED, files=files)) == blamed("host.down")


def test_without_a_window_a_fault_counts_with_low_confidence():
    diagnosis = diagnose({"metrics.json": response([moved(ECC, 1), moved(CRC, 5000, node="gpu-1")])})
    assert (verdict(diagnosis), diagnosis.confidence) == (blamed("gpu.memory"), "low")


def test_with_no_log_a_fault_long_before_the_end_is_doubted():
    diagnosis = judged(moved(ECC, 1, "10:30:15"))
    assert (diagnosis.cause, diagnosis.confidence) == ("gpu.memory", "low")
    assert judged(moved(ECC, 1, "10:30:15"), state="TIMEOUT").cause == "scheduler.time_limit"


def test_an_exporter_that_died_long_before_an_epilog_reboot_blames_no_node():
    assert verdict(judged(reboot("10:30:00", "12:14:00"), log=STALLED)) == NOTHING


def test_the_origin_names_the_gpu():
    origin = judged(moved(ECC, 1), log=STALLED).origin
    assert (origin.node, origin.gpu.pci_address, origin.gpu.uuid) == ("gpu-2", "0000:3b:00", "GPU-gpu-2-0")


@every_fault
@pytest.mark.parametrize("node", ["gpu-2", "gpu-3"])
def test_no_move_blurs_a_kernel_logs_verdict(name, value, cause, node):
    files = {"gpu-2/syslog": [kernel("12:00:00", "gpu-2", OFF_THE_BUS)]}
    without, beside = judged(log=STALLED, files=files), judged(moved(name, value, node=node), log=STALLED, files=files)
    assert verdict(without) == verdict(beside) == blamed("gpu.off_bus")
    assert (beside.summary, beside.origin, beside.confidence) == (without.summary, without.origin, "high")


def test_the_gauge_follows_a_line_whose_words_say_harmless():
    files = {"gpu-2/syslog": [kernel("12:00:00", "gpu-2", xid(74, "NVLink: fatal error detected on link 3(0x1, 0x0)"))]}
    assert verdict(judged(moved("DCGM_FI_DEV_XID_ERRORS", 74), log=STALLED, files=files)) == NOTHING


def test_a_programs_xid_bears_out_its_own_error():
    log = [progress(), raised(5, BAD_ADDRESS), launcher_summary("12:00:01", "gpu-2", 5, 1)]
    diagnosis = judged(moved("DCGM_FI_DEV_XID_ERRORS", 31), log=log)
    assert (verdict(diagnosis), diagnosis.symptoms[0].name) == (("app.cuda_error", [], [5], []), "cuda-bad-access")


@pytest.mark.parametrize(
    ("code", "crc", "cause"), [(149, 0, "nvlink.link"), (149, 9000, "nvlink.signal_integrity"), (154, 0, "gpu.fault")]
)
def test_the_nvlink_example_with_and_without_its_kernel_logs(code, crc, cause):
    on = {"day": "2026-07-25"}
    faulty = gpu("node-02", pci_bus_id="00000009:01:00.0")
    moves = [*xid_gauge(faulty, {"09:45:10": 0, "12:00:10": code}, **on)]
    moves.append(series(CRC, faulty, {"09:45:10": 0, "12:00:10": crc}, **on))
    files = read(EXAMPLE)
    plain, both = diagnose(files), diagnose(files | {"metrics.json": response(moves)})
    assert (verdict(both), both.origin, both.confidence) == (verdict(plain), plain.origin, plain.confidence)
    assert (both.summary, both.findings, both.alternatives) == (plain.summary, plain.findings, plain.alternatives)
    alone = diagnose({name: text for name, text in files.items() if "syslog" not in name} | {"m.json": response(moves)})
    assert verdict(alone) == (cause, ["node-02"], [6], ["node-02"])


def test_the_order_of_series_changes_nothing():
    moves = [moved(name, value, node=f"gpu-{1 + n % 2}") for n, (name, value, _) in enumerate(FATAL + SURVIVABLE)]
    assert judged(*moves, log=STALLED).to_json() == judged(*reversed(moves), log=STALLED).to_json()


def test_coverage_counts_metrics_apart_from_logs():
    gone = series(ECC, gpu("gpu-3"), {"09:00:00": 0}, until="09:30:00")
    coverage = {entry.collector: entry for entry in judged(moved(ECC, 1), moved(LINK, 0, node="gpu-1"), gone).coverage}
    assert (coverage["metrics"].status, coverage["metrics"].missing_nodes) == ("partial", ("gpu-3", "gpu-4"))
    assert coverage["job_logs"].sources_read == coverage["kernel_logs"].sources_read == 0
    assert "metrics" not in [entry.collector for entry in diagnose(read(EXAMPLE)).coverage]


def test_a_torn_answer_shows_in_coverage():
    diagnosis = judged(log=STALLED, files={"torn.json": response([moved(ECC, 1)])[:-30]})
    assert [(entry.source, entry.error[:22]) for entry in diagnosis.coverage if entry.error] == [
        ("torn.json", "not readable as series")
    ]


@pytest.mark.parametrize(("left", "expected"), [("11:00:00", NOTHING), ("12:00:20", blamed("gpu.memory"))])
def test_a_metric_counts_only_while_the_job_had_a_pod_on_its_node(left, expected):
    placed, until = (f"{datetime.fromtimestamp(seconds(at), UTC):%Y-%m-%dT%H:%M:%SZ}" for at in ("10:00:05", left))
    record = [
        "Kubernetes record of Workload/job-train-1a2b3 (0a) for Job/train",
        f"{placed} kubernetes Pod/train-1 node=gpu-2 uid=0b until={until} Placed -:",
    ]
    assert verdict(judged(moved(ECC, 1), files={"record.log": record})) == expected
