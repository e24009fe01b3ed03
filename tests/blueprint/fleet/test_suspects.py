"""What is listed for repair, and above all what is not. The jobs are synthetic, and the engine and the store real."""

from dataclasses import replace
from datetime import timedelta

import pytest

from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from helpers.builders.history_jobs import OTHER_UUID, Fleet, ago, named, retries
from helpers.servers.prometheus import gpu, response, series
from helpers.support import LINK_DOWN, link_event, ruleset, xid

USERS = [f"user-{number}" for number in range(10)]
LUSTRE = "OSError: [Errno 5] Input/output error: '/lustre/data/shard.bin'"
EVICTED = "LustreError: 167-0: scratch-OST0001-osc-ffff: This client was evicted by scratch-OST0001; in progress operations using this service will fail."
PANIC = "Kernel panic - not syncing: Fatal exception"
RACKS = {f"gpu-{number}": f"rack-{(number - 1) // 4}" for number in range(1, 17)}


@pytest.fixture
def fleet(site):
    return Fleet(site)


def cabled(fleet, tmp_path, more=""):
    """Four nodes to a leaf."""
    rows = [f"gpu-{n},mlx5_1,leaf-{(n - 1) // 4},{n},{more and f'{more}{n}'}" for n in range(1, 17)]
    (tmp_path / "cables.csv").write_text("\n".join(["node,port,switch,switch_port,address", *rows]))
    fleet.reconfigure(history={"cabling": tmp_path / "cables.csv"})


def test_a_node_is_found_from_jobs_left_unknown_and_its_neighbours_are_not(any_site):
    fleet = Fleet(any_site)
    fleet.run(24 * 8, "ops", "gpu-[1-2]", state="COMPLETED", hours=24 * 200)
    for number, user in enumerate(USERS):
        fleet.run(200 - 20 * number, user, ("gpu-[4-5]", "gpu-[5-6]", "gpu-[3-6]")[number % 3])
    found = fleet.survey()
    [suspect] = found.suspects
    assert (suspect.kind, suspect.name, suspect.count, suspect.users) == ("node", "gpu-5", 10, 10)
    assert ([job.user for job in suspect.jobs], found.exclude, found.undecided) == (USERS[::-1], {"lab": "gpu-5"}, ())
    fleet.repair(1, "gpu-5")
    assert fleet.suspects() == []


def test_nodes_that_always_run_together_are_undecided(fleet):
    fleet.run(24 * 8, "ops", "gpu-[1-2]", state="COMPLETED", hours=24 * 200)
    for number, user in enumerate(USERS):
        fleet.run(200 - 20 * number, user, "gpu-[5-6]")
    found = fleet.survey()
    assert (found.suspects, found.exclude, [each.nodes for each in found.undecided]) == ((), {}, [("gpu-5", "gpu-6")])


def test_a_node_that_ends_every_job_at_once_is_found(fleet):
    for number in range(60):
        fleet.run(300 - number, USERS[number % 10], f"gpu-{number % 4 + 1}", state="COMPLETED")
    for number, user in enumerate(USERS):
        fleet.run(12 - number, user, "gpu-9", hours=0.01)
    assert fleet.suspects() == [("node", "gpu-9")]


@pytest.mark.parametrize("how", ["one user", "arrays", "requeues"])
def test_one_mistake_that_is_repeated_is_no_suspect(fleet, how):
    for number in range(24):
        user = "ann" if how == "one user" else USERS[number % 2]
        job = {"one user": None, "arrays": f"{900 + number % 2}_{number}", "requeues": str(900 + number % 2)}[how]
        fleet.run(240 - 10 * number, user, "gpu-5", job=job)
    found = fleet.survey()
    assert found.failures == 24 and found.suspects == found.undecided == ()


@pytest.mark.parametrize(("users", "listed"), [(["ann"] * 6, "undecided"), (USERS[:6], "suspects")])
def test_faults_that_a_program_can_bring_about_need_several_users(fleet, users, listed):
    for number, user in enumerate(users):
        assert fleet.run(200 - 30 * number, user, "gpu-5", kernel={"gpu-5": [PANIC]}).responsible_nodes == ("gpu-5",)
    found = fleet.survey()
    assert (
        [each.name for each in getattr(found, listed)]
        == [each.name for each in found.suspects + found.undecided]
        == ["gpu-5"]
    )


def test_one_fault_that_ends_the_jobs_of_a_shared_node_counts_once(fleet):
    for number, user in enumerate(USERS):
        fleet.memory_fault(50 - number / 60, user)
    found = fleet.survey()
    assert found.failures == 10 and found.suspects == found.undecided == found.incidents == ()


def test_a_gpu_is_listed_once_and_not_after_it_is_seen_replaced(fleet):
    for hours in (200, 150, 100, 70, 50):
        fleet.memory_fault(hours, "ann")
    assert fleet.suspects() == [("gpu", "gpu-1 GPU 0000:3b:00")]
    fleet.run(10, "bob", kernel={"gpu-1": [*named(OTHER_UUID), xid(92, "High single-bit ECC error rate")]})
    assert fleet.suspects() == []


def test_a_corrected_diagnosis_counts_as_corrected(fleet):
    found = [fleet.run(200 - 30 * n, user, "gpu-5", kernel={"gpu-5": [PANIC]}) for n, user in enumerate(USERS[:6])]
    for each in found:
        Diagnoses(fleet.site.database).save(
            replace(each, cause="app.exception", responsible_nodes=(), actions=()), ruleset().causes
        )
    assert (fleet.survey().failures, fleet.suspects()) == (0, [])


def test_a_link_that_keeps_going_down_is_listed_and_its_peers_are_not(fleet):
    for number, user in enumerate(USERS[:4]):
        fleet.run(
            200 - 40 * number, user, "gpu-[1-2]", kernel={"gpu-1": [link_event(8, 33)], "gpu-2": [link_event(8, 4)]}
        )
    assert fleet.suspects() == [("nvlink", "gpu-2 GPU 0000:3b:00 link 8")]


def lose_port(fleet, peer="gpu-6", nodes=("gpu-[5-6]", "gpu-[6-7]")):
    for number, user in enumerate(USERS[:6]):
        reporter = ("gpu-5", "gpu-7")[number % len(nodes)]
        fleet.run(200 - 30 * number, user, nodes[number % len(nodes)], log=[retries(reporter, peer)])


def test_rdma_errors_count_against_the_peer_that_they_have_in_common(fleet, tmp_path):
    lose_port(fleet)
    assert fleet.suspects() == [("host_port", "gpu-6 mlx5_1")]
    cabled(fleet, tmp_path)
    [suspect] = fleet.survey().suspects
    assert (suspect.kind, suspect.switch, suspect.switch_port, suspect.nodes) == (
        "switch_port",
        "leaf-1",
        "6",
        ("gpu-6",),
    )
    fleet.repair(1, "leaf-1", port="6")
    assert fleet.suspects() == []


def test_an_address_is_the_node_that_all_its_jobs_share_or_that_the_cabling_gives(fleet, tmp_path):
    lose_port(fleet, "10.0.0.6", ("gpu-[5-8]", "gpu-[5-8]"))
    found = fleet.survey()
    assert ([each.name for each in found.suspects], found.exclude) == (["10.0.0.6 mlx5_1"], {})
    cabled(fleet, tmp_path, "10.0.0.")
    assert fleet.survey().exclude == {"lab": "gpu-6"}
    fleet.site.configure(history=None)
    fleet.run(5, "ann", "gpu-[5-6]", log=[retries("gpu-5", "10.0.0.6")])
    assert fleet.survey().exclude == {"lab": "gpu-6"}


def test_a_reporter_that_always_loses_one_peer_is_not_accused(fleet):
    lose_port(fleet, nodes=("gpu-[5-6]",))
    found = fleet.survey()
    assert (found.suspects, [each.nodes for each in found.undecided]) == ((), [("gpu-5", "gpu-6")])


def test_retries_toward_a_program_that_died_are_not_the_fabrics(fleet):
    for number, user in enumerate(USERS):
        log = [
            "[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 8.00 GiB.",
            retries(f"gpu-{5 + number % 2 * 2}", "gpu-6"),
        ]
        assert fleet.run(200 - 20 * number, user, "gpu-[5-7]", log=log).cause == "app.gpu_oom"
    assert fleet.suspects() == []


def test_a_port_that_keeps_going_down_is_listed_whoever_ran_there(fleet):
    for hours in (200, 150, 100, 70, 50):
        fleet.run(hours, "ann", "gpu-[1-4]", kernel={"gpu-2": [LINK_DOWN]})
    assert fleet.suspects() == [("host_port", "gpu-2 ib1")]


def test_errors_on_many_ports_of_a_switch_are_the_switchs_and_exclude_no_node(fleet, tmp_path):
    cabled(fleet, tmp_path)
    for number, user in enumerate(USERS):
        peer, others = f"gpu-{5 + number % 4}", (1 + number % 4, 9 + number % 8)
        fleet.run(200 - 20 * number, user, "gpu-[1-16]", log=[retries(f"gpu-{other}", peer) for other in others])
    # These name no adapter, and gpu-5 has two.
    (tmp_path / "cables.csv").write_text((tmp_path / "cables.csv").read_text() + "\ngpu-5,mlx5_2,leaf-9,1,")
    for number, user in enumerate(USERS):
        fleet.run(190 - 20 * number, user, "gpu-[5-7]", log=[retries(f"gpu-{other}", "gpu-5", "") for other in (6, 7)])
    found = fleet.survey()
    assert ([(each.kind, each.name) for each in found.suspects], found.exclude) == ([("switch", "leaf-1")], {})


def test_cabling_that_cannot_be_read_is_noted_and_costs_only_the_switches(fleet, tmp_path):
    lose_port(fleet)
    fleet.site.configure(history={"cabling": {"lab": tmp_path / "gone.csv"}})
    found = fleet.survey()
    assert found.exclude == {"lab": "gpu-6"} and "gone.csv: cannot read the cabling: No such file" in found.notes[0]


def test_a_file_system_that_fails_jobs_together_is_one_incident_with_those_left_unknown(fleet):
    for number, user in enumerate(USERS[:5]):
        fleet.run(50 - number / 60, user, f"gpu-{3 * number + 1}", [LUSTRE], {f"gpu-{3 * number + 1}": [EVICTED]})
    fleet.run(49.9, "ann", "gpu-2"), fleet.run(20, "bob", "gpu-2")
    [incident] = fleet.survey(RACKS).incidents
    assert (incident.kind, incident.cause, incident.job_count) == ("file_system", "storage.unavailable", 6)


def test_a_rack_that_goes_down_again_and_again_is_incidents_and_no_suspect(fleet):
    for day in range(1, 7):
        for number in (5, 6, 7):
            fleet.run(24 * day, USERS[number], f"gpu-{number}", kernel={f"gpu-{number}": [PANIC]})
    found = fleet.survey(RACKS)
    assert [(each.kind, each.rack, each.nodes) for each in found.incidents] == [("rack", "rack-1", "gpu-[5-7]")] * 6
    assert found.suspects == found.undecided == ()


def test_simultaneous_power_braking_is_one_incident_whatever_the_verdicts(fleet):
    for number, hours in ((1, 50), (7, 50), (12, 50), (14, 20)):
        steps = {ago(hours) - timedelta(minutes=5): 0, ago(hours) - timedelta(seconds=60): 128}
        braked = response([series("DCGM_FI_DEV_CLOCKS_EVENT_REASONS", gpu(f"gpu-{number}"), steps, until=ago(hours))])
        fleet.run(hours, "ann", f"gpu-{number}", log=["ValueError: loss is odd"] * (number == 7), metrics=braked)
    [incident] = fleet.survey(RACKS).incidents
    assert (incident.kind, incident.nodes, incident.job_count) == ("power", "gpu-[1,7],gpu-12", 3)


def test_one_users_jobs_that_fail_together_are_no_incident(fleet):
    for number in range(1, 13):
        fleet.run(50, "ann", f"gpu-{number}", job=f"900_{number}")
    assert fleet.survey(RACKS).incidents == ()
