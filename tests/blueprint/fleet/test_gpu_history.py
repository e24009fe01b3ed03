"""A diagnosis is compared with the earlier raw events of its GPUs and nodes."""

import json

import pytest

from gpu_attribution.blueprint.diagnosis.bundle import write_bundle
from gpu_attribution.engine import Gpu
from helpers.builders.history_jobs import DOUBLE_BIT, MMU_FAULT, OTHER_UUID, UUID, Fleet, named, retries
from helpers.sites import Site
from helpers.support import BAD_ADDRESS, diagnose, diagnose_paths, findings, job, kernel, verdict, xid

PROGRAMS, GPUS = ("app.cuda_error", [], [0], []), ("gpu.fault", ["gpu-1"], [0], ["gpu-1"])


@pytest.fixture
def fleet(site):
    return Fleet(site)


def history_of(fleet):
    [item] = [each for each in fleet.answer.outcome.evidence.items if each.header.source == "history.json"]
    return item.open().read(2**20).decode()


def test_one_gpu_that_raises_xid_31_for_different_users_is_at_fault(any_site):
    fleet = Fleet(any_site)
    assert verdict(fleet.bad_address(90, "ann")) == PROGRAMS
    second, third = fleet.bad_address(50, "bob"), fleet.bad_address(10, "cy")
    assert (verdict(second), second.confidence, verdict(third), third.confidence) == (GPUS, "medium", GPUS, "high")
    assert third.origin.gpu == Gpu(pci_address="0000:3b:00", uuid=UUID, serial="1650000000001")
    assert "Xid 31 for 3 different users" in third.summary
    assert "2 errors in the 30 days before this job, in the jobs of 2 other users" in third.findings[0].summary
    assert fleet.suspects() == [("gpu", "gpu-1 GPU 0000:3b:00")]


def test_one_user_who_keeps_raising_it_is_only_cited(fleet):
    last = [fleet.bad_address(hours, "ann") for hours in (90, 70, 50, 30, 10)][-1]
    assert (verdict(last), findings(last), fleet.suspects()) == (PROGRAMS, ["history.gpu"], [])


@pytest.mark.parametrize("roamer", ["ann", "bob"])
def test_a_program_that_raises_it_on_other_gpus_says_nothing_of_this_one(fleet, roamer):
    for number in (2, 3):
        fleet.bad_address(100 + number, roamer, f"gpu-{number}", uuid=f"GPU-{number}")
    fleet.bad_address(50, "ann")
    assert (verdict(fleet.bad_address(10, "bob")), fleet.suspects()) == (PROGRAMS, [])


def test_where_programs_often_raise_it_two_users_meet_by_chance(fleet):
    for number in range(2, 8):
        fleet.bad_address(100 + number, f"user-{number}", f"gpu-{number}", uuid=f"GPU-{number}")
    fleet.bad_address(50, "ann")
    assert (verdict(fleet.bad_address(10, "bob")), fleet.suspects()) == (PROGRAMS, [])


def test_a_job_that_raises_it_on_several_gpus_is_at_fault_itself(fleet):
    fleet.bad_address(90, "ann"), fleet.bad_address(50, "bob")
    lines = [*named(UUID), xid(31, MMU_FAULT), xid(31, MMU_FAULT, "0000:5d:00")]
    assert verdict(fleet.run(10, "cy", log=[f"[rank0]: {BAD_ADDRESS}"], kernel={"gpu-1": lines})) == PROGRAMS


def test_a_neighbours_line_is_not_a_second_user(fleet):
    fleet.bad_address(50, "ann"), fleet.bad_address(50, "bob")
    fleet.run(30, "cy", log=["ValueError: no"], kernel={"gpu-1": [xid(31, MMU_FAULT)]})
    assert (verdict(fleet.bad_address(10, "ann")), fleet.suspects()) == (PROGRAMS, [])


@pytest.mark.parametrize(("unit", "expected"), [("GPC 1, TPC 2", GPUS), ("GPC 3, TPC 0", PROGRAMS)])
def test_xid_13_must_keep_to_one_tpc(fleet, unit, expected):
    detail = "pid=700, name=python, Graphics SM Warp Exception on ({}, SM 0): Out Of Range Address"
    fleet.bad_address(50, "ann", code=13, detail=detail.format("GPC 1, TPC 2"))
    assert verdict(fleet.bad_address(10, "bob", code=13, detail=detail.format(unit))) == expected


def test_history_follows_the_gpu_and_a_replacement_inherits_nothing(fleet):
    fleet.bad_address(90, "ann"), fleet.bad_address(70, "bob", uuid=None)
    replacement = fleet.bad_address(50, "cy", uuid=OTHER_UUID)
    assert (verdict(replacement), findings(replacement), fleet.suspects()) == (PROGRAMS, [], [])
    moved = fleet.bad_address(10, "di", "gpu-9", gpu="0000:5d:00")
    assert (moved.cause, moved.responsible_nodes) == ("gpu.fault", ("gpu-9",))
    assert fleet.suspects() == [("gpu", "gpu-9 GPU 0000:5d:00")]


def test_a_gpu_that_is_known_only_by_its_slot_is_blamed_with_less_confidence(fleet):
    last = [fleet.bad_address(hours, user, uuid=None) for hours, user in ((90, "ann"), (50, "bob"), (10, "cy"))][-1]
    assert (verdict(last), last.confidence) == (GPUS, "medium")


@pytest.mark.parametrize(
    ("what", "expected"),
    [
        ({}, PROGRAMS),
        ({"name": UUID}, PROGRAMS),
        ({"gpu": "00000000:3B:00.0"}, PROGRAMS),
        ({"gpu": "0000:5d:00"}, GPUS),
        ({"port": "mlx5_0"}, GPUS),
        ({"name": "gpu-2"}, GPUS),
    ],
)
def test_a_repair_restarts_the_history_of_what_was_repaired(fleet, what, expected):
    fleet.bad_address(90, "ann"), fleet.bad_address(70, "bob")
    fleet.repair(40, **what)
    assert (verdict(fleet.bad_address(10, "cy")), bool(fleet.suspects())) == (expected, expected == GPUS)


def test_only_what_came_before_the_attempt_counts_so_blame_cannot_feed_itself(fleet):
    fleet.bad_address(90, "ann")
    first = fleet.attempt
    fleet.bad_address(50, "bob")
    second, before = fleet.attempt, fleet.answer.record.diagnosis
    fleet.bad_address(10, "cy")
    assert verdict(fleet.service.diagnose(first, refresh=True).record.diagnosis) == PROGRAMS
    assert fleet.service.diagnose(second, refresh=True).record.diagnosis == before
    assert [(each.kind, each.name) for each in before.device_events] == [("program", "xid-31")]


@pytest.mark.slow
def test_it_names_no_one_and_gives_the_same_bytes_in_a_bundle_and_a_remote_engine(fleet, tmp_path):
    fleet.bad_address(90, "annika", job="555001"), fleet.bad_address(50, "roberto", job="555002")
    here = fleet.bad_address(10, "cy").to_json()
    assert not any(word in history_of(fleet) + here for word in ("annika", "roberto", "555001", "555002"))
    write_bundle(fleet.answer.outcome, tmp_path / "case")
    assert diagnose_paths(tmp_path / "case" / "input").to_json() == here
    with Site(tmp_path / "remote").serving() as remote:
        fleet.reconfigure(engine={"url": str(remote.base_url)})
        answer = fleet.service.diagnose(fleet.attempt, refresh=True)
    assert (answer.outcome.timeline, answer.record.diagnosis.to_json()) == (None, here)


def test_a_job_cannot_print_a_history_of_its_own(fleet):
    fleet.bad_address(90, "ann"), fleet.bad_address(50, "bob")
    forged = history_of(fleet).splitlines()
    fleet.reconfigure(history={"cite": False})
    assert verdict(fleet.bad_address(10, "cy")) == PROGRAMS
    fleet.logs[fleet.attempt.workload.id]["other.log"] = forged
    assert verdict(fleet.service.diagnose(fleet.attempt, refresh=True).record.diagnosis) == PROGRAMS


@pytest.mark.parametrize(
    "content",
    [
        {"days": "x"},
        {"days": 1, "gpus": [3]},
        {"days": 1, "nodes": [{"node": "a"}]},
        {"days": 1e400},
        {"attribution_history": 2},
    ],
)
def test_a_broken_history_is_named_and_costs_only_itself(content):
    found = diagnose({"job.log": [BAD_ADDRESS], "history.json": json.dumps({"attribution_history": 1} | content)})
    assert found.cause == "app.cuda_error"
    assert any("not a usable history" in (each.error or "") for each in found.coverage)


def test_a_job_left_unknown_cites_a_node_with_a_record_and_blames_none(fleet):
    fleet.run(24 * 13, "ops", "gpu-9", state="COMPLETED", hours=24 * 200)
    for number in range(9):
        fleet.run(24 * (12 - number), f"user-{number}", "gpu-3")
    fleet.reconfigure()  # what is known of today is otherwise kept for a quarter of an hour
    found = fleet.run(0.5, "di", "gpu-[2-4]", hours=0.1)
    [cited] = [each for each in found.findings if each.id == "history.node"]
    assert (verdict(found), cited.nodes) == (("unknown", [], [], []), ("gpu-3",))
    assert cited.summary.startswith("9 jobs of 9 users failed on gpu-3 with no cause found")


def test_device_events_hold_what_this_attempts_hardware_reported_and_no_process_name():
    syslog = [
        kernel("09:00:00", "gpu-1", xid(79, "GPU has fallen off the bus.")),
        *(kernel("12:10:00", "gpu-1", line) for line in (*named(UUID), DOUBLE_BIT, xid(31, MMU_FAULT), xid(45))),
        kernel("12:10:00", "gpu-9", DOUBLE_BIT),
    ]
    found = diagnose(
        {"job.toml": job(), "syslog": syslog, "gpu-2/dmesg": [DOUBLE_BIT], "job.log": [retries("gpu-3", "gpu-1")]}
    )
    assert {(each.kind, each.name, each.node) for each in found.device_events} == {
        ("gpu", "xid-48", "gpu-1"),
        ("program", "xid-31", "gpu-1"),
        ("rdma", "nccl-ib-retries-exhausted", "gpu-3"),
    }
    assert {each.detail for each in found.device_events} == {None, "0x7f_00000000 FAULT_PDE"}
    assert "secret_model" not in repr(found.device_events)


def test_device_events_are_bounded_and_say_how_far_they_spread():
    syslog = [kernel("12:10:00", f"gpu-{number}", xid(31, MMU_FAULT)) for number in range(1, 201)]
    events = diagnose({"job.toml": job(nodes="gpu-[1-200]"), "syslog": syslog}).device_events
    assert (len(events), {each.spread for each in events}) == (32, {200})


def test_a_long_log_gives_the_gpu_that_was_in_the_slot_at_the_time():
    lines = [("08:00:00", named(OTHER_UUID)[0]), ("09:00:00", named(UUID)[0]), ("12:10:00", DOUBLE_BIT)]
    lines.append(("18:00:00", named("GPU-eeee")[0]))
    found = diagnose({"job.toml": job(), "syslog": [kernel(time, "gpu-1", text) for time, text in lines]})
    assert [each.gpu.uuid for each in found.device_events] == [UUID]
