"""How failures are grouped into alerts, and which webhooks get them. The jobs are synthetic."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from gpu_attribution.blueprint.store.alerts import AlertInbox
from gpu_attribution.blueprint.store.history import repairs
from gpu_attribution.blueprint.store.reliability.node_events import NodeEventStore, NodeStateEvent
from gpu_attribution.blueprint.store.tables import first_sweeps
from helpers.builders.alert_jobs import BAD_MEMORY, HOUR, STALE_HANDLE, Fleet
from helpers.builders.corrected_jobs import current, say
from helpers.fakes.webhook import alerting, pass_time
from helpers.sites import NO_MODULE
from helpers.support import link_event

pytest_plugins = ["helpers.builders.alert_jobs"]

ONE = ("node", ["gpu-1"], 1)


def test_ten_jobs_on_one_node_are_one_alert_whichever_process_stores_them(any_site, slurm, receiver):
    fleet = Fleet(any_site, slurm, receiver).establish()
    fleet.fault("gpu-1", 610)
    jobs = [fleet.job(f"gpu-[1,{number + 2}]", 600 - number) for number in range(10)]

    def post(job):
        any_site.answer(job)
        any_site.service().deliver()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(post, jobs[:4]))
    fleet.sweep()
    any_site.answer(jobs[0], refresh=True)
    fleet.sweep()
    [alert] = receiver.taken
    assert (alert["nodes"], alert["diagnosis"]["cause"], alert["cluster"]) == (["gpu-1"], "gpu.off_bus", "lab")
    assert '"job_count": 10' in any_site.run("alerts", "list", "--json")[1]
    with any_site.client() as client:
        assert "gpu-1" in client.get(alert["url"].removeprefix("https://attribution.example")).text


def test_other_causes_requeues_and_bystanders_join_a_nodes_incident(fleet):
    fleet.establish({"sub_domains": ["hardware", "unattributed"]})
    job = fleet.killed("gpu-1", 3000)
    assert fleet.sweep() == [ONE]
    fleet.killed("gpu-1", 2000, job=job)
    fleet.killed("gpu-1", 1000, BAD_MEMORY)
    fleet.job("gpu-[1-2]", 400, ran=700, state="FAILED")
    fleet.killed("gpu-2", 5000)
    assert fleet.sweep() == [ONE, ("node", ["gpu-2"], 1)]
    assert {each.diagnosis.cause for each in fleet.site.stored()} >= {"gpu.off_bus", "gpu.memory"}


def test_the_same_name_on_another_cluster_is_another_node(fleet):
    fleet.site.configure(slurm=fleet.site.settings["slurm"] | {"clusters": ["lab", "other"]})
    fleet.establish().killed("gpu-1", 600)
    fleet.job("gpu-1", 600, Cluster="other")
    assert fleet.sweep() == [ONE, ONE]


@pytest.mark.parametrize(
    ("repair", "outages", "first", "alerts"),
    [
        (None, [], 3000, 1),
        (None, [], 8 * HOUR, 2),
        (2000, [], 3000, 2),
        (4000, [], 3000, 1),
        (None, [(2900, 2000)], 3000, 2),
        (None, [(2900, 2000), (2000, None)], 3000, 1),
        (None, [(2900, 700)], 3000, 1),
    ],
    ids=["soon", "quiet", "repaired", "repaired before", "returned", "drained, then down", "returned under the job"],
)
def test_an_incident_ends_with_a_repair_a_return_or_quiet(fleet, repair, outages, first, alerts):
    fleet.establish().killed("gpu-1", first)
    fleet.sweep()
    if repair:
        repairs.add(fleet.site.database, "lab", "gpu-1", "", fleet.now - repair, None)
    events = [
        NodeStateEvent("lab", "gpu-1", fleet.now - out, False, back and fleet.now - back) for out, back in outages
    ]
    NodeEventStore(fleet.site.database).add(events, [])
    fleet.killed("gpu-1", 600)
    fleet.job("gpu-1", 590)
    assert [nodes for _, nodes, _ in fleet.sweep()] == [["gpu-1"]] * alerts
    assert len({each["id"] for each in fleet.receiver.taken}) == alerts


@pytest.mark.parametrize(
    ("statement", "alerts"), [({}, 2), ({"cause": "gpu.memory"}, 3), ({"cause": "app.exception"}, 4)]
)
def test_a_false_alarm_does_not_silence_the_next_fault(any_site, slurm, receiver, statement, alerts):
    fleet = Fleet(any_site, slurm, receiver).establish()
    jobs = [fleet.killed("gpu-1", 3000), fleet.job("gpu-2", 3000, log=[STALE_HANDLE])]
    fleet.sweep()
    for job in jobs:
        say(any_site, current(any_site, job), **statement)
    fleet.killed("gpu-1", 600)
    fleet.job("gpu-2", 600, log=[STALE_HANDLE])
    assert len(fleet.sweep()) == alerts


def test_an_ambiguous_verdict_accuses_no_node_and_is_explained_by_a_known_one(fleet):
    def ambiguous(first, second, ago):
        fleet.fault(first, ago + 5)
        fleet.fault(second, ago + 5, BAD_MEMORY)
        return fleet.job(f"{first},{second}", ago)

    fleet.establish()
    job = ambiguous("gpu-1", "gpu-2", 3000)
    assert fleet.sweep() == [("node", ["gpu-1", "gpu-2"], 1)]
    assert fleet.site.diagnose(job).cause == "ambiguous"
    assert fleet.receiver.taken[0]["title"] == "Possible fault, not confirmed, on gpu-1, gpu-2"
    fleet.killed("gpu-1", 2500)
    ambiguous("gpu-1", "gpu-3", 2000)
    assert len(fleet.sweep()) == 1
    fleet.killed("gpu-3", 600)
    assert fleet.sweep()[1:] == [("node", ["gpu-3"], 1)]


def test_a_shared_fault_is_one_alert_until_an_hour_has_been_quiet(fleet):
    fleet.establish()
    for number, ago in enumerate((9000, 8990, 7000, 600)):
        fleet.job(f"gpu-{number}", ago, log=[STALE_HANDLE])
    assert fleet.sweep() == [("shared", [], 3), ("shared", [], 1)]


def test_a_switch_tray_is_one_alert_and_names_no_node(fleet):
    fleet.establish()
    for number in range(1, 19):
        fleet.fault(f"gpu-{number}", 605, link_event(8, 2))
    fleet.job("gpu-[1-9]", 600)
    fleet.job("gpu-[10-18]", 598)
    assert fleet.sweep() == [("shared", [], 2)]
    assert fleet.receiver.taken[0]["diagnosis"]["cause"] == "nvlink.switch"


@pytest.mark.parametrize(
    ("filters", "kinds"),
    [
        ({}, ["node", "shared"]),
        ({"causes": ["gpu.*", "app.environment"]}, ["job", "node"]),
        ({"sub_domains": ["application"]}, ["job"]),
        ({"partitions": ["big*"]}, ["shared"]),
        ({"min_nodes": 2}, ["shared"]),
        ({"min_gpus": 17}, ["shared"]),
        ({"accounts": ["speech"], "users": ["u1"]}, ["node"]),
        ({"clusters": ["other"]}, []),
        ({"causes": ["unknown"], "min_confidence": "high"}, []),
        ({"causes": ["unknown"]}, ["job"]),
        ({"failures": False}, []),
    ],
)
def test_filters(fleet, filters, kinds):
    fleet.establish(filters).killed("gpu-1", 600, Account="speech")
    fleet.job("gpu-[2-5]", 600, log=[STALE_HANDLE], Partition="big-a", AllocTRES="gres/gpu=32,node=4")
    fleet.job("gpu-6", 600)
    for task in range(3):
        fleet.job("gpu-7", 600, job=f"7_{task}", log=[NO_MODULE], SubmitLine="sbatch -o slurm-%A_%a.out a.sh")
    assert sorted(kind for kind, _, _ in fleet.sweep()) == kinds


def test_a_job_that_one_webhook_filters_out_does_not_use_up_its_incident(fleet):
    hooks = {"all": {"url": fleet.receiver.url}, "big": {"url": fleet.receiver.url, "min_nodes": 2}}
    fleet.establish(webhooks=hooks).killed("gpu-1", 600)
    assert fleet.sweep() == [ONE]
    fleet.job("gpu-[1-2]", 590)
    assert fleet.sweep() == [ONE, ONE]


def test_a_provisional_verdict_waits_for_the_final_one(fleet):
    fleet.establish().site.configure(settle="2m")
    job = fleet.job("gpu-[1-2]", 10, log=[STALE_HANDLE])
    assert fleet.sweep() == []
    fleet.site.configure(settle="0s")
    fleet.fault("gpu-1", 30)
    fleet.slurm.write(f"slurm-{job}.out", [], modified=fleet.now - 10)
    fleet.site.answer(job)
    assert [kind for kind, _, _ in fleet.sweep()] == ["node"]


def test_a_verdict_that_stays_provisional_is_sent_and_the_final_one_is_not(fleet, monkeypatch):
    fleet.establish().site.configure(settle="2m")
    job = fleet.killed("gpu-1", 10)
    assert fleet.site.answer(job).record.provisional
    pass_time(monkeypatch, 300)
    fleet.site.service().deliver()
    assert fleet.receiver.taken[0]["diagnosis"]["provisional"]
    assert not fleet.site.configure(settle="0s").answer(job).record.provisional
    assert fleet.sweep() == [ONE]


def test_a_crash_while_failures_are_sorted_neither_loses_nor_doubles_one(fleet, monkeypatch):
    fleet.establish().killed("gpu-1", 600)
    fleet.job("gpu-2", 600, log=[STALE_HANDLE])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(AlertInbox, "remove", lambda *_: 1 / 0)
        fleet.sweep()
    assert fleet.sweep() == [ONE, ("shared", [], 1)]


def test_a_new_webhook_is_not_sent_the_past(fleet):
    fleet.establish(webhooks={}).killed("gpu-1", 30)
    alerting(fleet.site, fleet.receiver)
    assert (fleet.sweep(), len(fleet.site.stored())) == ([], 1)


def test_a_first_sweep_a_backfill_and_a_request_for_an_old_job_are_silent(fleet):
    alerting(fleet.site, fleet.receiver).service()
    fleet.age()
    by_hand = fleet.killed("gpu-1", 2 * HOUR)
    fleet.killed("gpu-2", 3 * HOUR)
    fleet.killed("gpu-3", 60 * HOUR)
    fleet.site.answer(by_hand)
    fleet.site.service().deliver()
    assert fleet.sweep() == fleet.sweep(since=timedelta(days=3)) == []
    assert len(fleet.site.stored()) == 3


def test_a_sweep_that_was_down_catches_up_on_a_day_even_within_a_backfill(fleet):
    fleet.establish().killed("gpu-1", 20 * HOUR)
    fleet.killed("gpu-2", 30 * HOUR)
    fleet.site.answer(fleet.killed("gpu-3", 10 * HOUR))
    assert [nodes for _, nodes, _ in fleet.sweep(since=timedelta(days=2))] == [["gpu-1"], ["gpu-3"]]


def test_with_no_sweep_a_job_that_has_just_ended_alerts(fleet):
    fleet.establish()
    with fleet.site.database.writing() as connection:
        connection.execute(first_sweeps.delete())
    fleet.site.answer(fleet.killed("gpu-1", 200))
    fleet.site.service().deliver()
    assert fleet.receiver.told() == [ONE]


def test_diagnosing_again_is_silent_even_if_the_verdict_flips(fleet):
    job = fleet.establish().job("gpu-1", 300)
    fleet.fault("gpu-1", 295, "a routine line")
    fleet.sweep()
    fleet.fault("gpu-1", 305)
    assert fleet.site.diagnose(job, refresh=True).responsible_nodes == ("gpu-1",)
    assert fleet.sweep() == []


def test_a_fault_in_a_log_that_arrives_late_is_still_news(fleet):
    fleet.establish().job("gpu-1", 300)
    fleet.fault("gpu-1", 500, "a routine line")
    assert fleet.sweep() == []
    fleet.fault("gpu-1", 305)
    assert fleet.sweep() == [ONE]
