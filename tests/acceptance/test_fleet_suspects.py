"""The commands, routes and pages of suspects and repairs."""

import json

import pytest

from helpers.builders.dashboard_data import MARKUP
from helpers.builders.history_jobs import UUID, Fleet, ago

READ, WRITE = "r" * 16, "w" * 16


@pytest.fixture
def fleet(site):
    made = Fleet(site)
    for number, user in enumerate(("annika", "roberto", MARKUP + "\x1b[2J")):
        made.bad_address(90 - 30 * number, user, job=f"55500{number}", account="physics")
    return made


@pytest.fixture
def client(fleet):
    with fleet.site.client() as made:
        yield made


def test_the_command_gives_a_table_json_and_a_hostlist_until_a_repair(fleet):
    run = fleet.site.run
    table = run("fleet", "suspects")[1]
    assert "1 suspect among 16 nodes" in table and "Jobs 555002, 555001, 555000." in " ".join(table.split())
    [suspect] = json.loads(run("fleet", "suspects", "--json")[1])["suspects"]
    assert (suspect["gpu"]["uuid"], suspect["nodes"], len(suspect["jobs"])) == (UUID, ["gpu-1"], 3)
    assert run("fleet", "suspects", "--exclude") == (0, "gpu-1\n", "")
    assert "gpu-1 GPU-0a0b" in run("fleet", "repaired", UUID, "--note", "new \x1b[2J board", "--at", "1h")[1]
    assert run("fleet", "suspects", "--exclude") == (0, "\n", "")
    listed = run("fleet", "repairs")[1]
    assert "board" in listed and "\x1b" not in listed
    assert run("fleet", "repairs", "--undo", "1") == (0, "No repair is recorded.\n", "Repair 1 is taken back.\n")
    assert fleet.suspects() != []


@pytest.mark.parametrize(
    ("arguments", "code", "problem"),
    [
        (("suspects", "--cluster", "typo"), 2, "no stored job ran on typo, but on lab"),
        (("suspects", "--cabling", "missing.csv"), 1, "missing.csv: cannot read the cabling"),
        (("gpu", "GPU-none"), 2, "nothing is stored of a GPU GPU-none"),
    ],
)
def test_a_mistake_is_named(fleet, arguments, code, problem):
    status, output, errors = fleet.site.run("fleet", *arguments)
    assert (status, output) == (code, "") and problem in errors


def test_a_gpus_history_exports_without_user_data(fleet, client):
    fleet.repair(1, note="asked for by annika")
    exported = client.get(f"/v1/fleet/gpus/{UUID}").json()
    assert (exported["serial"], len(exported["repairs"])) == ("1650000000001", 1)
    assert [(each["name"], each["detail"]) for each in exported["events"]] == [
        ("xid-31", "0x7f_00000000 FAULT_PDE")
    ] * 3
    assert (
        client.get("/v1/fleet/gpus/1650000000001").json() == client.get(f"/fleet/gpus/{UUID}.json").json() == exported
    )
    everything = json.dumps(exported) + fleet.site.run("fleet", "gpu", UUID)[1]
    assert everything.count("Xid 31") == 6
    assert not any(
        word in everything for word in ("annika", "roberto", "55500", "physics", "secret_model", "project-of")
    )


def test_repairs_over_the_api_need_a_write_token(fleet):
    site = fleet.site.configure(server={"read_tokens": [READ], "write_tokens": [WRITE]})
    reader, writer = ({"Authorization": f"Bearer {token}"} for token in (READ, WRITE))
    repair = {"name": "gpu-1", "time": ago(1).isoformat(), "note": "reseated"}
    with site.client(headers=reader) as client:
        assert client.get("/v1/fleet/suspects", headers={"Authorization": ""}).status_code == 401
        assert client.post("/v1/fleet/repairs", json=repair).status_code == 403
        assert client.get("/v1/nodes/gpu-1").json()["history"]["suspects"][0]["kind"] == "gpu"
        made = client.post("/v1/fleet/repairs", json=repair, headers=writer)
        assert (made.status_code, client.get("/v1/fleet/repairs").json()["items"]) == (201, [made.json()])
        history = client.get("/v1/nodes/gpu-1").json()["history"]
        assert (history["suspects"], {each["void"] for each in history["events"]}) == ([], {"repaired"})
        undone = [client.delete("/v1/fleet/repairs/1", headers=each) for each in (reader, writer, writer)]
        assert [each.status_code for each in undone] == [403, 204, 404]
        assert client.get("/v1/fleet/suspects/exclude").text == "gpu-1\n"
        assert client.get("/v1/fleet/suspects?since=1d").json()["suspects"] == []


def test_a_repair_that_would_change_nothing_is_refused(fleet, client):
    fleet.run(3, "ann", "gpu-2", cluster="other")
    for repair, problem in (
        ({"name": "gpu-99"}, "no stored job ran on a node named gpu-99"),
        ({"name": "gpu-2"}, "gpu-2 is in lab, other; name its cluster"),
        ({"name": "gpu-1", "gpu": "3"}, "not a GPU's UUID, or a PCI address"),
        ({"name": "gpu-3", "gpu": UUID}, "was last seen in gpu-1"),
        ({"name": "gpu-1", "time": "2999-01-01T00:00:00Z"}, "should be in the past"),
        ({"name": "gpu-1", "gpu": UUID, "port": "1"}, "one GPU or one port"),
    ):
        answer = client.post("/v1/fleet/repairs", json=repair)
        assert answer.status_code == 422 and problem in answer.json()["detail"]
    assert client.get("/v1/fleet/suspects?since=soon").status_code == 422


def test_the_pages_agree_and_keep_users_text_as_text(fleet, client):
    page, node, overview = (client.get(path).text for path in ("/fleet/suspects", "/nodes/gpu-1", "/"))
    assert "--exclude=gpu-1" in page and page.count("<circle") == 3
    assert all("gpu-1 GPU 0000:3b:00" in each for each in (page, node, overview))
    assert "Export for the vendor" in node and ">Suspect</a>" in overview
    fleet.repair(1, note=MARKUP)
    after = [client.get(path).text for path in ("/fleet/suspects", "/nodes/gpu-1", "/")]
    assert "Nothing stands out" in after[0] and "repaired since" in after[1] and "Drain advised" not in after[2]
    assert not any("<img src=x" in each for each in (page, node, overview, *after))
