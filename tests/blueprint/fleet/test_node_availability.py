"""Node outages, from files and from the sweep. The outages are synthetic."""

import time
from zoneinfo import ZoneInfo

import pytest

from gpu_attribution.blueprint.core.settings.fleet import FleetSettings
from gpu_attribution.blueprint.fleet.reliability.availability import measured_unavailability, returns_to_service
from gpu_attribution.blueprint.fleet.reliability.importing import import_file
from gpu_attribution.blueprint.fleet.reliability.outage_files import ImportOptions, read_events
from gpu_attribution.blueprint.store.reliability.node_events import NodeEventStore
from gpu_attribution.engine import InputError
from helpers.builders.fleet_jobs import attempt, report, second, store

OUTAGES = """node,start,end,reason
gpu-1,2026-03-01 00:00,2026-03-02 00:00,Xid 79
gpu-1,2026-03-01 12:00,2026-03-03 00:00,NIC
gpu-2,2026-03-04 00:00,2026-03-05 00:00,planned maintenance
gpu-3,2026-03-09 00:00,,unplanned maintenance
"""
TEN_BY_TEN = {"nodes": 10, "since": second(0), "until": second(240)}


def imported(site, text, replacing=False, **stated):
    path = site.folder / "outages.csv"
    path.write_text(text)
    return import_file(path, ImportOptions(**TEN_BY_TEN | stated), FleetSettings(), site.database, replacing=replacing)


def test_overlaps_merge_planned_work_is_no_fault_and_open_outages_last(any_site):
    assert imported(any_site, OUTAGES).new == 4
    own = report(any_site).nodes.total
    assert (own.faults, own.faults_per_1000_node_days.value, own.still_out) == (3, 30, 1)
    assert (own.unavailability, own.planned_unavailability, own.mean_repair_hours) == (0.05, 0.01, 30)
    assert measured_unavailability(any_site.database, None, FleetSettings()) == 0.05
    assert returns_to_service(any_site.database) == {("", "gpu-1"): [second(48)], ("", "gpu-2"): [second(96)]}


def test_an_outage_is_split_over_periods_and_unwatched_time_counts_for_nothing(site):
    imported(site, OUTAGES)
    nodes = report(site, first=1, days=1).nodes
    assert (nodes.total.faults, nodes.total.unavailability, nodes.previous.faults) == (0, 0.1, 2)
    assert report(site, first=5, days=100).nodes.total.node_days == 50
    assert report(site, first=20).nodes.total is None


def test_importing_again_changes_nothing_but_closes_what_was_repaired(any_site):
    imported(any_site, OUTAGES)
    first = report(any_site).nodes
    assert (imported(any_site, OUTAGES).new, report(any_site).nodes) == (0, first)
    imported(any_site, OUTAGES.replace(",,", ",2026-03-10,"))
    imported(any_site, OUTAGES)
    assert (report(any_site).nodes.total.unavailability, report(any_site).nodes.total.still_out) == (0.04, 0)
    imported(any_site, OUTAGES.replace("gpu-1", "gpu-9"), replacing=True)
    assert report(any_site).nodes.total.faults == 3


def test_a_stated_size_voids_a_guessed_one_and_the_configuration_outranks_both(site):
    assert imported(site, OUTAGES, nodes=None, until=second(300), cluster="lab").availability.nodes_guessed
    imported(site, OUTAGES)
    own = report(site, days=20).nodes.total
    assert (own.node_days, own.nodes_guessed) == (100, False)
    assert report(site.configure(fleet={"nodes": {"lab": 50}})).nodes.total.unavailability == 0.01


def test_outages_go_to_the_only_cluster_and_among_several_it_must_be_named(site):
    store(site, attempt(1, 0, 1))
    assert imported(site, OUTAGES).clusters == ["lab"]
    store(site, attempt(1, 0, 1, cluster="other"))
    with pytest.raises(InputError, match="--cluster whose nodes these are; the store has lab, other"):
        imported(site, OUTAGES)


@pytest.mark.parametrize(
    "data",
    [
        "Outages, March\r\n\r\nHost;Down (UTC);Up (UTC)\r\ngpu-1;14.03.2026 13:30;15.03.2026\r\nTotal;;\r\n".encode(
            "utf-8-sig"
        ),
        "Node Name\tStart Time\tEnd Time\ngpu-1\t3/14/26 1:30 PM\t3/15/26 12:00 AM\n".encode("utf-16"),
        b'node,start,end\ngpu-1,14-Mar-2026 13:30,"March 15, 2026"\n',
        b"sep=;\nnode;start;end\ngpu-1;46095,5625;46096\n",
        b"node,start,end\ngpu-1,1773495000,1773532800000\ngpu-1,2026-03-14T14:30:00+01:00,2026/03/15\n",
        b"NodeName|TimeStart|TimeEnd|State|Reason\n|2026-01-01T00:00:00|Unknown||Registered\ngpu-1|2026-03-14T13:30:00|2026-03-15T00:00:00|DOWN|a|b\n",
        b'[{"node_id": "gpu-1", "event_time": 14, "event_type": "fault_end"}, {"node_id": "gpu-1", "event_time": 13.5625, "event_type": "fault_start"}]',
        b'{"node": "gpu-1", "start": "2026-03-14T13:30:00Z", "end": "2026-03-15"}\n',
    ],
)
def test_files_as_they_are_saved(data):
    events, _ = read_events(data, ImportOptions(day_zero=second(0)))
    assert [(each.node, each.started, each.ended) for each in events] == [("gpu-1", second(325.5), second(336))]


def test_hostlists_zones_and_a_stated_order_of_dates():
    data = b"node,start,end\ngpu-[1-2],02/03/2026 01:00,n/a\n"
    events, _ = read_events(data, ImportOptions(dates="dmy", zone=ZoneInfo("Europe/Paris")))
    assert [(each.node, each.started, each.ended) for each in events] == [
        (f"gpu-{n}", second(24), None) for n in (1, 2)
    ]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("gpu-4,01/02/2026,", "line 6: 01/02/2026 may have its day or its month first"),
        ("gpu-4,2026-03-02,2026-03-01", "line 6: ends at 2026-03-01, before it starts"),
        ("gpu-4,yesterday,", "line 6: 'yesterday' is not a time"),
        ("gpu-4,2026-03-02,soon", "line 6: 'soon' is not a time"),
        ("gpu-4,9999999999999999,", "is not a time"),
        ("gpu-4,,", "line 6: has no start"),
        (",2026-03-02,", "line 6: has no node"),
        ("gpu 4,2026-03-02,", "is not a node name"),
        ("gpu-4,3.5,4", "give that date with --start"),
        ('gpu-4,2026-03-02,,"fan', "a quote is out of place"),
        ("gpu-4,2026-03-02,,fan, pump", "has more cells than the header"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_stored(site, row, problem):
    with pytest.raises(InputError, match=problem):
        imported(site, f"{OUTAGES}{row}\n")
    assert (NodeEventStore(site.database).since(0, None), NodeEventStore(site.database).watches()) == ([], [])


def test_the_sweep_takes_in_slurms_events_and_their_stages_are_one_fault(any_site, slurm):
    now = int(time.time())
    down = ["lab", "gpu-1", "", now - 7200, "Unknown", "DOWN*", "Not responding"]
    events = [
        ["lab", "", "gpu-[1-10]", now - 10**6, "Unknown", "", "Cluster Registered TRES"],
        ["lab", "gpu-1", "", now - 10_800, now - 7200, "DRAIN", "Xid 79|GPU 3"],
        ["lab", "gpu-2", "", now - 50_000, "Unknown", "IDLE~", "Powered down"],
    ]
    slurm.set(events=[*events, down])
    any_site.sweep()
    assert measured_unavailability(any_site.database, None, FleetSettings()) == pytest.approx(3 / 240, 0.01)
    down[4] = now - 3600
    slurm.set(events=[*events, down])
    any_site.sweep()
    with any_site.client() as client:
        own = client.get("/v1/fleet/availability").json()["by_cluster"]["lab"]
    assert (own["nodes"], own["faults"], own["median_repair_hours"], own["still_out"]) == (10, 1, 2, 0)
    assert len(NodeEventStore(any_site.database).watches()) == 1


def test_events_that_cannot_be_read_cost_no_diagnosis_and_are_not_taken_for_none(site, slurm, caplog):
    slurm.add("1", "COMPLETED")
    slurm.set(broken=["sacctmgr"])
    assert site.sweep().stored.total() == 1
    assert "node events were not read" in caplog.text
    assert measured_unavailability(site.database, None, FleetSettings()) is None
