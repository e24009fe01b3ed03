"""Delivery to receivers that are down, slow or strict, and the `alerts` commands."""

import json
import logging
import time
from email.utils import formatdate

import pytest

from gpu_attribution.blueprint.store.alerts import Deliveries
from gpu_attribution.blueprint.store.history import repairs
from gpu_attribution.blueprint.store.tables import alert_jobs, alerts
from helpers.builders.alert_jobs import HOUR
from helpers.builders.corrected_jobs import current, say
from helpers.fakes.webhook import SECRET, Receiver, alerting, pass_time

pytest_plugins = ["helpers.builders.alert_jobs"]


@pytest.fixture
def three(fleet):
    fleet.establish()
    for number in (1, 2, 3):
        fleet.killed(f"gpu-{number}", 700 - number)
    return fleet


def nodes(receiver):
    return [each["nodes"][0] for each in receiver.taken]


def states(fleet):
    return [each.state for each in Deliveries(fleet.site.database).recent(10)][::-1]


def rounds(fleet, monkeypatch, count, seconds=301):
    service = fleet.site.service()
    for _ in range(count):
        pass_time(monkeypatch, seconds)
        service.deliver()


@pytest.mark.slow
@pytest.mark.parametrize("status", [None, 500, 503, 404, 302])
def test_a_receiver_that_was_down_gets_each_once_and_in_order(three, receiver, monkeypatch, status):
    receiver.answer = lambda _: status
    if not status:
        receiver.stop()
    three.sweep()
    rounds(three, monkeypatch, 8)
    receiver.answer = lambda _: 200
    if not status:
        receiver.start()
    rounds(three, monkeypatch, 2)
    assert nodes(receiver) == ["gpu-1", "gpu-2", "gpu-3"]
    assert all(headers["Idempotency-Key"] == body["id"] for headers, body in receiver.calls)
    assert len({body["id"] for _, body in receiver.calls}) == 3


def test_a_late_alert_does_not_advise_draining_a_node_that_was_repaired_meanwhile(three, receiver, monkeypatch):
    receiver.answer = lambda _: 503
    three.sweep()
    repairs.add(three.site.database, "lab", "gpu-2", "", three.now, None)
    receiver.answer = lambda _: 200
    rounds(three, monkeypatch, 1)
    advice = [each for alert in receiver.taken for each in alert["current_advice"]]
    assert [(each["status"], bool(each["command"])) for each in advice] == [
        ("drain", True),
        ("repaired", False),
        ("drain", True),
    ]


def test_an_alert_that_waits_goes_by_what_operators_say_meanwhile(fleet, receiver, monkeypatch):
    fleet.establish()
    cleared, first_of_two, other_cause = (fleet.killed(f"gpu-{number}", 700 - number) for number in (1, 2, 3))
    second = fleet.job("gpu-2", 690)
    receiver.answer = lambda _: 503
    fleet.sweep()
    for job in (cleared, first_of_two):
        say(fleet.site, current(fleet.site, job), cause="app.exception")
    say(fleet.site, current(fleet.site, other_cause), cause="gpu.memory")
    receiver.answer = lambda _: 200
    rounds(fleet, monkeypatch, 1)
    assert states(fleet) == ["overruled", "sent", "sent"]
    assert [(each["title"], each["diagnosis"]["workload"]["id"]) for each in receiver.taken] == [
        ("GPU fell off the bus on gpu-2", second),
        ("GPU memory error on gpu-3", other_cause),
    ]
    assert [advice["status"] for each in receiver.taken for advice in each["current_advice"]] == ["drain", "drain"]


def test_the_waits_grow_to_five_minutes(three, receiver, monkeypatch):
    receiver.answer, waits = lambda _: 503, []
    three.sweep()
    for _ in range(8):
        waits.append(Deliveries(three.site.database).backoff("ops")[1] - int(time.time()))
        rounds(three, monkeypatch, 1)
    assert waits == pytest.approx([5, 10, 20, 40, 80, 160, 300, 300], abs=3)


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(three, receiver, monkeypatch, as_date):
    receiver.answer = lambda _: (
        429,
        {"Retry-After": formatdate(time.time() + 900, usegmt=True) if as_date else 900},
        "",
    )
    three.sweep()
    receiver.answer = lambda _: 200
    rounds(three, monkeypatch, 1, 800)
    assert len(receiver.calls) == 1
    rounds(three, monkeypatch, 1, 110)
    assert len(receiver.taken) == 3


@pytest.mark.parametrize("header", ["soon", "-5", "9" * 5000, "Thu, 01 Jan 9999 00:00:00 GMT", "²"], ids=range(5))
def test_an_odd_retry_after_costs_an_hour_at_most(three, receiver, monkeypatch, header):
    receiver.answer = lambda _: (429, {"Retry-After": header}, "")
    three.sweep()
    receiver.answer = lambda _: 200
    rounds(three, monkeypatch, 1, HOUR + 2)
    assert len(receiver.taken) == 3


@pytest.mark.parametrize("status", [400, 403, 500])
def test_a_poisoned_alert_is_set_aside_and_can_be_sent_again(three, receiver, monkeypatch, status):
    receiver.answer = lambda body: status if body["nodes"] == ["gpu-1"] else 200
    three.sweep()
    rounds(three, monkeypatch, 2)
    assert (nodes(receiver), states(three)) == (["gpu-2", "gpu-3"], ["rejected", "sent", "sent"])
    receiver.answer = lambda _: 200
    assert three.site.run("alerts", "retry", receiver.calls[0][1]["id"])[:2] == (0, "ops: 1 sent, 0 waiting\n")


def test_one_receiver_that_is_down_does_not_hold_up_another(fleet, receiver, monkeypatch):
    fleet.establish(webhooks={"down": {"url": Receiver().url}, "up": {"url": receiver.url, "token": "abc"}})
    fleet.killed("gpu-1", 600)
    fleet.sweep()
    assert (states(fleet), receiver.calls[0][0]["Authorization"]) == (["pending", "sent"], "Bearer abc")
    rounds(fleet, monkeypatch, 1, 8 * 24 * HOUR)
    assert states(fleet) == ["expired", "sent"]


def test_the_url_is_shown_nowhere(three, receiver, caplog):
    caplog.set_level(logging.DEBUG)
    receiver.answer = lambda _: (404, {}, f"Cannot POST {receiver.url}")
    three.sweep()
    ran = [three.site.run(*each) for each in (["check"], ["alerts", "list"], ["alerts", "test"])]
    with three.site.client() as client:
        metrics = client.get("/metrics").text
    assert [code for code, _, _ in ran] == [1, 0, 1]
    assert all("HTTP 404 Not Found" in text for text in (caplog.text, *(" ".join(out.split()) for _, out, _ in ran)))
    assert 'attribution_alerts{state="pending",webhook="ops"} 3.0' in metrics
    stored = b"".join(path.read_bytes() for path in three.site.folder.glob("store.db*"))
    assert SECRET not in f"{caplog.text} {ran} {metrics} {stored}"


@pytest.mark.parametrize(
    ("webhook", "problem"),
    [
        ({"url": f"hooks.example/{SECRET}"}, "ops.url: should be an address"),
        ({"url": f"https://hooks.example:{SECRET}/a"}, "ops.url: should be an address"),
        ({"url": f"https://[{SECRET}]/a"}, "ops.url: should be an address"),
        ({"url_file": "/url"}, "either `url` or `url_file`"),
        ({"causes": ["gpu.of_bus"]}, "no cause fits 'gpu.of_bus'"),
        ({"sub_domains": ["hw"]}, "should be 'hardware'"),
    ],
)
def test_a_wrong_setting_is_named_without_the_url(site, receiver, webhook, problem):
    with pytest.raises(Exception, match=problem) as raised:
        alerting(site, receiver, webhook).service()
    assert SECRET not in str(raised.value)


def test_a_test_alert_goes_out_at_once_and_is_not_stored(site, receiver, tmp_path):
    (tmp_path / "url").write_text(f"{receiver.url}\n")
    hooks = {"chat": {"url_file": tmp_path / "url", "format": "slack"}, "lost": {"url_file": tmp_path / "none"}}
    code, out, _ = alerting(site, receiver, webhooks=hooks).run("alerts", "test")
    assert (code, out) == (1, "chat: delivered\nlost: not delivered: cannot read url_file: No such file or directory\n")
    assert "nothing is wrong" in receiver.taken[0]["text"]
    assert json.loads(site.run("alerts", "list", "--json")[1]) == {"items": []}


def test_prune_keeps_what_is_unsent_and_incidents_that_go_on(three, receiver):
    receiver.answer = lambda body: 503 if body["nodes"] == ["gpu-3"] else 200
    three.sweep()
    with three.site.database.writing() as connection:
        connection.execute(alerts.update().values(created=three.now - 90 * HOUR))
        connection.execute(alert_jobs.update().where(alert_jobs.c.subject != "node gpu-2").values(onset=0))
    assert "Alerts that would be deleted: 1" in three.site.run("prune", "--older-than", "2d", "--dry-run")[1]
    assert "Alerts deleted: 1" in three.site.run("prune", "--older-than", "2d")[1]
    assert [each.content["nodes"] for each in Deliveries(three.site.database).recent(9)] == [["gpu-3"], ["gpu-2"]]
