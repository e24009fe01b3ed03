"""How callers are identified, and that users see only their own jobs. The jobs and logs are synthetic."""

import html
import json
import re
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import select

from gpu_attribution.blueprint.core.callers import Caller
from gpu_attribution.blueprint.core.records import Filters
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.requests import Requests
from gpu_attribution.blueprint.store.search import DiagnosisSearch
from gpu_attribution.blueprint.store.tables import personal_tokens
from gpu_attribution.engine import Workload
from helpers.sites import NO_MODULE, OUT_OF_MEMORY
from helpers.support import EXAMPLE, diagnose_paths, ruleset
from helpers.users import FOR_USERS, PUBLIC, assert_refused, bearer, filled, routes_of, token_for

READ, SECRET = "r" * 16, "s" * 16
SERVER = {"operators": ["olga"], "read_tokens": [READ]}
END = datetime.now(UTC).replace(microsecond=0) - timedelta(minutes=10)


def kernel(seconds, text, node="gpu-1"):
    return f"{(END + timedelta(seconds=seconds)).isoformat()} {node} kernel: {text}\n"


def with_syslog(site, *lines):
    (site.folder / "syslog").write_text("".join(lines))
    return site.configure(files={"node_logs": [f"{site.folder}/syslog"]})


@contextmanager
def client_of(site, user):
    with site.client(headers=bearer(token_for(site, user))) as client:
        yield client


def post(client, job, **params):
    return client.post("/v1/diagnoses", json={"job_id": job}, params=params)


def test_every_route_and_page_refuses_another_users_job(any_site, slurm):
    site = any_site.configure(server=SERVER)
    slurm.add("1", log=[OUT_OF_MEMORY], User="ana")
    slurm.add("2", log=[NO_MODULE], User="bo", JobName="secret-model", Account="secret-team")
    superseded = str(site.answer("2").record.id)
    current, own = str(site.answer("2", refresh=True).record.id), str(site.answer("1").record.id)
    with client_of(site, "ana") as client:
        as_bo = bearer(token_for(site, "bo"))
        request = client.post("/v1/diagnoses?wait=0", json={"job_id": "2"}, headers=as_bo).json()["id"]
        assert client.get(f"/v1/requests/{request}", headers=as_bo).is_success
        routes, marks = routes_of(client.app), ["secret-", "apex"]
        assert routes >= PUBLIC | FOR_USERS | {("GET", "/metrics"), ("GET", "/v1/parked"), ("GET", "/fleet")}
        for each in (superseded, current):
            other = {"job": "2", "diagnosis_id": each, "user": "bo", "node": "gpu-1", "request_id": request}
            assert_refused(client, routes, marks, own_id=own, **other)
        assert [each["id"] for each in client.get("/v1/diagnoses").json()["items"]] == [own]
        assert "of 1; 0 more" in client.get("/").text
        assert client.get("/find?q=gpu-1", follow_redirects=False).headers["location"] == "/jobs?job=gpu-1"
        for token in (token_for(site, "olga"), READ):
            assert len(client.get("/v1/diagnoses", headers=bearer(token)).json()["items"]) == 2
            assert "secret-model" in client.get("/jobs.csv", headers=bearer(token)).text
        del client.headers["authorization"]
        for method, path in routes - PUBLIC:
            response = client.request(method, filled(path, own, "gpu-1"), json={}, follow_redirects=False)
            assert response.status_code == 401 or response.headers["location"].startswith("/sign-in"), path


def test_a_refusal_does_not_tell_whether_the_job_exists(site, slurm):
    slurm.add("2", User="bo")
    for task in (1, 2):
        slurm.add(f"3_{task}", User="bo", JobIDRaw=f"3{task}")
    slurm.add("4", User="ana")
    with client_of(site.configure(server=SERVER), "ana") as client:
        told = {(each := post(client, job)).text.replace(f"job {job};", "") + str(each.status_code) for job in "239"}
        assert len(told) == 1 and "3_1" not in told.pop()
        window = {"job_id": "4", "nodes": "gpu-9", "start": END.isoformat()}
        assert client.post("/v1/diagnoses", json=window).status_code == 403
        assert "no attempt 3" in client.post("/v1/diagnoses", json={"job_id": "4", "attempt": 3}).text
        assert site.stored() == []
        slurm.set(broken=["sacct"])
        assert (post(client, "4").status_code, "sacct" in post(client, "4").text) == (503, False)


def test_an_id_that_another_user_had_before_shows_only_ones_own_job(site, slurm):
    slurm.add("7", User="bo", JobName="secret-model", end=END - timedelta(days=9))
    earlier = site.answer("7").record.id
    slurm.set(rows=[])
    slurm.add("7", User="ana", log=[OUT_OF_MEMORY])
    with client_of(site.configure(server=SERVER), "ana") as client:
        assert post(client, "7").json()["supersedes"] is None
        page = client.get("/find?q=7")
        assert "GPU" in page.text and f'/diagnoses/{earlier}"' not in page.text and "secret" not in page.text


def test_a_request_whose_job_has_become_another_users_is_refused(site, slurm):
    slurm.add("7", User="bo", JobName="secret-model")
    requests = Requests(site.configure(server=SERVER).database)
    request = requests.add({"job_id": "7"}, "ana")
    requests.finish(request.id, site.answer("7").record.id, None)
    with client_of(site, "ana") as client:
        response = client.get(f"/v1/requests/{request.id}")
        assert (response.status_code, response.json()["detail"]) == (404, "you have no such job")
        as_operator = client.get(f"/v1/requests/{request.id}", headers=bearer(READ))
        assert as_operator.json()["diagnosis"]["workload"]["name"] == "secret-model"


def test_a_user_is_shown_only_their_jobs_node_lines_and_those_redacted(site, slurm):
    slurm.add("1", User="ana", end=END, log=["starting"])
    slurm.add("2", User="ana", end=END - timedelta(hours=1))
    with_syslog(
        site,
        kernel(-7200, "NVRM: Xid (PCI:0000:aa:00): 48, pid=71001, name=before_it, DBE"),
        kernel(-3605, "Out of memory: Killed process 71004 (bos_solver) total-vm:7kB"),
        kernel(-60, "NVRM: Xid (PCI:0000:bb:00): 79, pid=71002, name=elsewhere, GPU has fallen off the bus.", "gpu-7"),
        kernel(-5, "NVRM: Xid (PCI:0000:3b:00): 79, pid=71003, name=bos_trainer, GPU has fallen off the bus."),
    )
    private = ["7100", "before_it", "aa:00", "gpu-7", "bb:00", "bos_"]
    with client_of(site.configure(server=SERVER), "ana") as client:
        seen, killed = post(client, "1").json(), post(client, "2").json()
        assert (seen["cause"], seen["responsible_nodes"], killed["cause"]) == ("gpu.off_bus", ["gpu-1"], "app.host_oom")
        assert "79, pid=[hidden], name=[hidden], GPU has fallen" in seen["symptoms"][0]["evidence"][0]["text"]
        pages = [f"{prefix}/diagnoses/{each['id']}" for each in (seen, killed) for prefix in ("", "/v1")]
        texts = [client.get(path).text for path in (*pages, "/", "/jobs", "/jobs.csv", "/v1/diagnoses")]
        assert not [word for word in private if word in "".join([json.dumps([seen, killed]), *texts])]
        whole = client.get("/v1/diagnoses", headers=bearer(READ)).text
        assert all(word in whole for word in private)
        links = {html.unescape(link) for text in texts for link in re.findall(r'href="(/[^"#]*)', text)}
        assert len(links) > 10 and not [link for link in links if client.get(link).status_code != 200]


def test_a_user_is_not_shown_what_others_wrote_about_a_fault_in_a_system_log(site, slurm):
    slurm.add("1", User="ana", end=END, log=["starting"])
    command = "olga : COMMAND=/usr/bin/grep 'GPU has fallen off the bus' /srv/private-notes"
    with_syslog(site, kernel(-60, "nvidia-uvm: Loaded"), kernel(-5, command).replace("kernel:", "sudo:"))
    with client_of(site.configure(server=SERVER), "ana") as client:
        seen = post(client, "1").json()
        assert seen["cause"] == "unknown"
        assert "private-notes" not in json.dumps(seen) + client.get(f"/diagnoses/{seen['id']}").text
        assert "private-notes" in client.get("/v1/diagnoses", headers=bearer(READ)).text


def test_a_kueue_job_belongs_to_the_users_of_its_namespace(any_site):
    workloads = [
        Workload(id="ml/train", scheduler="kueue", account="ml"),
        Workload(id="ml-2/train", scheduler="kueue", account="ml-2"),
        Workload(id="5", scheduler="slurm", account="ml", user="bo"),
        Workload(id="6", scheduler="static"),
    ]
    example, ana = diagnose_paths(EXAMPLE), Caller(name="ana", namespaces=("ml",))
    for workload in workloads:
        Diagnoses(any_site.database).save(replace(example, workload=workload), ruleset().causes)
    assert [each.id for each in workloads if ana.may_see(each)] == ["ml/train"]
    assert [row.job_id for row in DiagnosisSearch(any_site.database, ana).page(Filters(), 9).rows] == ["ml/train"]


def test_a_user_may_submit_only_the_kueue_jobs_of_their_namespaces(kueue_site, fake_kube):
    with client_of(kueue_site.configure(server={"namespaces": {"ml": ["ana"]}}), "ana") as client:
        assert "ana has no job" in post(client, "other/train").text and not fake_kube.server.calls
        assert "ana has no job" not in post(client, "ml/train").text and fake_kube.server.calls


def test_a_token_is_made_listed_and_revoked_and_only_its_digest_is_stored(site):
    assert "remove it" in site.configure(server={"allow_unauthenticated": True}).run("token", "create", "ana")[2]
    code, out, _ = site.configure(server=SERVER).run("token", "create", "ana", "--expires", "2d", "--label", "laptop")
    token, (listed,) = out.strip(), json.loads(site.run("token", "list", "--json")[1])["items"]
    assert (code, listed["user"], listed["state"], listed["label"]) == (0, "ana", "valid", "laptop")
    with site.database.reading() as connection:
        assert token[-48:] not in str(connection.execute(select(personal_tokens)).all())
    with site.client() as client:

        def statuses(text):
            return client.get("/v1/diagnoses", headers=bearer(text)).status_code, client.get("/").url.path

        client.post("/sign-in", data={"token": token})
        assert statuses(token) == (200, "/") and client.get("/fleet").status_code == 403
        assert client.get("/v1/diagnoses").status_code == 401  # a session opens only pages
        for wrong in (token[:-4] + "0000", token_for(site, "ana", seconds=-1)):
            assert statuses(wrong)[0] == 401
        assert site.run("token", "revoke", listed["id"])[0] == 0
        assert statuses(token) == (401, "/sign-in")


@pytest.mark.parametrize(
    ("peer", "headers", "status"),
    [
        ("192.0.2.5", [("X-Forwarded-User", "olga@example.org"), ("X-Proxy-Secret", SECRET)], 200),
        ("::ffff:192.0.2.5", [("X-Forwarded-User", "ana"), ("X-Proxy-Secret", SECRET)], 403),
        ("192.0.2.5", [("X-Forwarded-User", "olga")], 401),
        ("192.0.2.5", [("X-Forwarded-User", "olga"), ("X-Proxy-Secret", "x" * 16)], 401),
        ("192.0.2.5", [("X-Forwarded-User", "olga"), ("X-Forwarded-User", "ana"), ("X-Proxy-Secret", SECRET)], 401),
        ("192.0.2.5", [("X-Forwarded-User", ""), ("X-Proxy-Secret", SECRET)], 401),
        ("127.0.0.1", [("X-Forwarded-User", "olga"), ("X-Proxy-Secret", SECRET)], 401),
    ],
)
def test_a_proxy_is_believed_only_from_its_address_and_with_its_secret(site, peer, headers, status):
    proxy = {"addresses": ["192.0.2.0/24"], "secret": SECRET, "strip_suffix": "@example.org"}
    with site.configure(server=SERVER | {"proxy": proxy}).client(client=(peer, 1)) as client:
        assert client.get("/metrics", headers=headers).status_code == status
        if status == 200:
            forged = client.post("/v1/diagnoses", json={"job_id": "1"}, headers=[*headers, ("Origin", "http://x.test")])
            assert forged.status_code == 403


@pytest.mark.slow
def test_a_local_user_cannot_claim_the_proxys_address(site):
    headers = {"X-Forwarded-User": "olga", "X-Proxy-Secret": SECRET, "X-Forwarded-For": "192.0.2.5"}
    with site.configure(server=SERVER | {"proxy": {"addresses": ["192.0.2.5"], "secret": SECRET}}).serving() as client:
        assert client.get("/metrics", headers=headers).status_code == 401


def test_a_user_is_not_shown_leads_from_a_shared_log(site, slurm):
    slurm.add("1", User="ana", end=END, log=["gridfs: volume rejected the write"], ExitCode="0:9")
    with_syslog(site, f"{END - timedelta(seconds=5):%Y-%m-%d %H:%M:%S} cannot open /srv/private-notes for olga\n")
    with client_of(site.configure(server=SERVER), "ana") as client:
        seen = post(client, "1")
        assert [lead["text"] for lead in seen.json()["leads"]] == ["gridfs: volume rejected the write"]
        assert "private-notes" not in seen.text
        assert "private-notes" in client.get("/v1/diagnoses", headers=bearer(READ)).text
