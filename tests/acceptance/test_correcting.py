import csv
import io
import json
import shutil

from helpers.builders.corrected_jobs import NO_SEAT, lose_a_gpu, say

READ, WRITE = "r" * 16, "w" * 16


def test_an_operator_clears_a_node_from_the_command_line(site, slurm, tmp_path):
    lose_a_gpu(site, slurm)
    correct = ("correct", "--job", "1", "--reason", "the Xid was a test", "--ticket", "OPS-7")
    code, _, error = site.run(*correct, "--cause", "app.crash", "--ranks", "3-1")
    assert (code, "such as 3,8-11" in error) == (2, True)
    code, output, _ = site.run(*correct, "--cause", "app.crash", "--ranks", "3", SUDO_USER="ana")
    assert (code, "rank 3 (corrected by ana, OPS-7: the Xid was a test)" in output) == (0, True)
    report = site.run("diagnose", "--job", "1")[1]
    assert ("DRAIN" in report, "OPS-7" in report, "The engine said" in report) == (False, True, True)
    assert site.run("corrections", "export", tmp_path / "cases")[0] == 0
    assert "FALSE BLAME lab-1-entry-1" in site.run("eval", tmp_path / "cases")[1]
    assert "on gpu-2" in site.run("corrections", "withdraw", "1", "--author", "bo")[1]
    assert "withdrew entry 1" in site.run("corrections", "list")[1]


def test_from_unknown_lines_to_a_signature_that_flips_their_verdicts(site, slurm, tmp_path):
    for job in "12":
        slurm.add(job, log=[NO_SEAT.format(0, job, 3)])
    site.sweep()
    shutil.rmtree(slurm.work)
    (rules := tmp_path / "rules").mkdir()
    (rules / "site.toml").write_text(site.run("unrecognised", "--signatures")[1].replace("FILL-IN", "app.environment"))
    before = site.stored()
    code, output, log = site.run("sweep", "--rediagnose", "--dry-run", "--rules", rules, "--since", "1h")
    assert (code, output.count("app.exception -> app.environment"), site.stored()) == (0, 2, before)
    assert "2 verdicts would flip" in log
    flips = map(json.loads, site.run("sweep", "--rediagnose", "--rules", rules, "--json")[1].splitlines())
    assert {each["stored_as"] for each in flips} == {str(each.id) for each in site.stored(cause="app.environment")}
    assert site.run("sweep", "--dry-run")[0] == 2


def test_the_api_gives_the_operators_verdict_with_the_engines_beside_it(site, slurm):
    record = lose_a_gpu(site, slurm)
    site.configure(server={"read_tokens": [READ], "write_tokens": [WRITE]})
    path, statement = f"/v1/diagnoses/{record.id}", {"author": "ana", "reason": "a test", "cause": "unknown"}
    with site.client(headers={"authorization": f"Bearer {WRITE}"}) as client:
        reader = {"authorization": f"Bearer {READ}"}
        assert client.post(f"{path}/corrections", json=statement, headers=reader).status_code == 403
        for wrong in ({"cause": "gremlins"}, {"nodes": ["gpu-9"]}, {"ranks": [-1]}, {"author": " "}, {"node": "a"}):
            assert client.post(f"{path}/corrections", json=statement | wrong).status_code == 422
        assert client.post("/v1/diagnoses/99/corrections", json=statement).status_code == 404
        made = client.post(f"{path}/corrections", json=statement).json()
        answers = client.get(path).json(), client.post("/v1/diagnoses", json={"job_id": "1"}).json()
        for body in (*answers, *client.get("/v1/diagnoses").json()["items"]):
            assert (body["cause"], body["responsible_nodes"], body["correction"]) == ("unknown", [], made)
            assert (body["engine_verdict"]["responsible_nodes"], "drain_node" in str(body)) == (["gpu-2"], False)
        assert client.get(f"{path}/original").json() == json.loads(record.diagnosis.to_json())
        assert client.post("/v1/corrections/1/withdrawal", json={"author": "bo"}).status_code == 201
        assert client.get(path).json()["responsible_nodes"] == ["gpu-2"]
        first = client.get("/v1/corrections?limit=1").json()
        rest = client.get(f"/v1/corrections?cursor={first['next']}").json()
        assert [each["status"] for each in first["items"] + rest["items"]] == ["withdrawal", "withdrawn"]
        assert client.get("/v1/unrecognised").json()["items"] == []
        assert client.get("/v1/unrecognised?since=soon").status_code == 422


def test_an_author_who_is_known_by_name_cannot_sign_as_another(site, slurm):
    path = f"/v1/diagnoses/{lose_a_gpu(site, slurm).id}/corrections"
    site.configure(server={"operators": ["ana"]})
    ana, owner = ({"authorization": f"Bearer {site.run('token', 'create', name)[1].strip()}"} for name in ("ana", "u1"))
    with site.client() as client:
        assert client.post(path, json={"author": "bo"}, headers=ana).json()["author"] == "ana"
        assert client.post(path, json={}, headers=owner).status_code == 403


def test_the_pages_show_both_verdicts_and_keep_an_operators_text_as_text(site, slurm):
    record = lose_a_gpu(site, slurm)
    say(site, record, cause="app.crash", author="<b>ana</b>", reason="<script>1</script>")
    with site.client() as client:
        page, listing = client.get(f"/diagnoses/{record.id}").text, client.get("/jobs").text
        (row,) = csv.DictReader(io.StringIO(client.get("/jobs.csv").text))
    assert ("&lt;b&gt;ana" in page, "<b>ana" in page, "<script>1" in page) == (True, False, False)
    assert (record.diagnosis.summary.partition(" (")[0] in page, "State=DRAIN" in page) == (True, False)
    assert ("Corrected" in listing, "on gpu-2" in listing) == (True, True)
    columns = ("cause", "responsible_nodes", "correction", "engine_cause", "engine_nodes")
    assert [row[name] for name in columns] == ["app.crash", "", "corrected", "gpu.off_bus", "gpu-2"]
