import gzip
import json
import os
import pickle
import threading
import tomllib

import pytest

from gpu_attribution.api.app import create_app
from gpu_attribution.blueprint.core.backend import RetrySettings
from gpu_attribution.engine.model.diagnosis import to_json
from helpers.servers.processes import wait_for
from helpers.sites import OUT_OF_MEMORY, local_client
from helpers.support import CASES, EXAMPLE, OFF_THE_BUS, ROOT, diagnose_paths, job, read

READ, WRITE = "r" * 16, "w" * 16
PROBLEM = "application/problem+json"


def as_request(folder):
    files = read(folder)
    workload = json.loads(json.dumps(tomllib.loads(files.pop("job.toml", b"").decode()), default=str))
    return workload, files


def post_job(client, job_id="1", wait=600):
    """The first diagnosis compiles the signatures, which on a busy machine outlasts the default wait."""
    return client.post("/v1/diagnoses", json={"job_id": job_id}, params={"wait": wait})


class Gate:
    """A collector that takes until it is let through."""

    def __init__(self):
        self.reached, self.open = threading.Semaphore(0), threading.Event()

    def collect(self, request):
        self.reached.release()
        self.open.wait(120)
        return ()

    def client(self, site):
        service = site.service()
        service.pipeline.collectors["gate"] = self, RetrySettings(timeout=120)
        return local_client(service)


def test_a_job_is_diagnosed_once_and_again_when_asked(any_site, slurm):
    slurm.add("1", log=[OUT_OF_MEMORY])
    with any_site.client() as client:
        first, second = post_job(client), post_job(client, 1)
        again = client.post(
            "/v1/diagnoses",
            content='{"job_id": "1", "refresh": true}',
            headers={"content-type": "application/x-www-form-urlencoded"},
        )
        assert [each.status_code for each in (first, second, again)] == [201, 200, 201]
        assert (first.json()["cause"], first.json()["provisional"], again.json()["supersedes"]) == (
            "app.gpu_oom",
            False,
            first.json()["id"],
        )
        assert first.json() == second.json() == client.get(first.headers["location"]).json()
        assert client.get("/v1/diagnoses").json() == {"items": [again.json()], "next": None}
        assert (
            'attribution_diagnoses_total{cause="app.gpu_oom",sub_domain="application"} 2.0'
            in client.get("/metrics").text
        )


def test_a_provisional_diagnosis_is_made_again_when_asked_for(site, slurm):
    slurm.add("1", "RUNNING", log=["starting"])
    with site.client() as client:
        first, second = post_job(client), post_job(client)
    assert (second.status_code, second.json()["provisional"], second.json()["supersedes"]) == (
        201,
        True,
        first.json()["id"],
    )


def test_pages_hold_every_diagnosis_once_also_among_equal_times(any_site, slurm):
    for number in range(1, 8):
        slurm.add(str(number), end=slurm.state["rows"][0]["End"] if number > 1 else None, User=f"u{number % 2}")
    any_site.sweep()
    with any_site.client() as client:
        for filters, jobs in (
            ({}, "1234567"),
            ({"user": "u0"}, "246"),
            ({"node": "gpu-2", "cause": "unknown"}, "1234567"),
        ):
            seen, page = [], {"next": ""}
            while page["next"] is not None:
                page = client.get(
                    "/v1/diagnoses", params=filters | {"limit": 3} | ({"cursor": page["next"]} if seen else {})
                ).json()
                seen += [each["workload"]["id"] for each in page["items"]]
            assert sorted(seen) == list(jobs)


def test_a_node_and_the_rules(any_site, slurm):
    slurm.add("1", log=["starting"])
    slurm.add("2", "COMPLETED")
    slurm.write("gpu-2.log", [f"[100.000000] {OFF_THE_BUS}"])
    any_site.configure(files={"node_logs": [f"{slurm.work}/{{node}}.log"]}).sweep()
    with any_site.client() as client:
        node, rules = client.get("/v1/nodes/gpu-2").json(), client.get("/v1/rules").json()
        assert client.get("/v1/nodes/gpu-1").json()["faults"] == []
    assert [node[name] for name in ("jobs", "failed", "responsible")] == [2, 1, 1]
    assert (node["faults"][0]["cause"], node["faults"][0]["gpu"]) == ("gpu.off_bus", "0000:3b:00")
    assert rules["ruleset"] == node["diagnoses"][0]["ruleset"] and "HandleXidBurstEvents" in [
        each["name"] for each in rules["rules"]
    ]


def test_a_slow_job_is_answered_202_shares_one_run_and_stalls_nothing(site, slurm):
    slurm.add("1", log=[OUT_OF_MEMORY])
    gate = Gate()
    with gate.client(site.configure(server={"parallel": 1, "max_waiting": 1})) as client:
        places = [post_job(client, wait=0).headers["location"] for _ in range(2)]
        unknown = post_job(client, "9", wait=0).headers["location"]
        assert gate.reached.acquire(timeout=60) and post_job(client, "8", wait=0).status_code == 429
        assert (client.get(places[0]).status_code, client.get(places[0]).json()["state"]) == (202, "pending")
        assert client.get("/v1/diagnoses").json()["items"] == []
        assert (
            client.post("/v1/attributions", json={"workload": {"state": "TIMEOUT"}}).json()["cause"]
            == "scheduler.time_limit"
        )
        gate.open.set()
        wait_for(lambda: client.get(unknown).status_code == 200, "the requests")
        first, second, failed = (client.get(place).json() for place in (*places, unknown))
    assert (first["state"], first["diagnosis"]["cause"], first["diagnosis"]) == (
        "done",
        "app.gpu_oom",
        second["diagnosis"],
    )
    assert (failed["state"], failed["error"]["status"], gate.reached.acquire(blocking=False)) == ("failed", 404, False)


@pytest.mark.slow
def test_a_request_answered_202_outlasts_sigkill(any_site, slurm):
    slurm.add("1", log=[OUT_OF_MEMORY])
    slurm.set(broken=["sacct"])
    with any_site.configure(slurm=any_site.settings["slurm"] | {"retries": 20}).serving() as client:
        place = post_job(client, wait=0).headers["location"]
        client.process.kill()
    slurm.set(broken=[])
    with any_site.serving() as client:
        assert wait_for(lambda: client.get(place).json()["diagnosis"], "the request")["cause"] == "app.gpu_oom"


@pytest.mark.slow
def test_evidence_means_the_same_as_json_as_multipart_and_as_files(site):
    with site.client() as client:
        for folder in (EXAMPLE, *(case / "input" for case in CASES)):
            workload, files = as_request(folder)
            expected = diagnose_paths(folder).to_json()
            manifest = json.dumps({"workload": workload, "observations": [{"source": name} for name in files]})
            parts = [
                ("manifest", (None, manifest)),
                *(("stream", (None, gzip.compress(content))) for content in files.values()),
            ]
            assert client.post("/v1/attributions", files=parts).text == expected, folder
            if any(content.startswith(pickle.PROTO) for content in files.values()):
                continue  # JSON cannot hold it
            texts = [{"source": name, "text": content.decode()} for name, content in files.items()]
            assert (
                client.post("/v1/attributions", json={"workload": workload, "observations": texts}).text == expected
            ), folder
    assert site.stored() == []


def test_parts_are_matched_by_name_or_stand_alone(site):
    workload, files = as_request(EXAMPLE)
    manifest = {"workload": workload, "observations": [{"source": name} for name in list(files)[:2]]}
    parts = [("manifest", ("m.json", json.dumps(manifest))), *(("stream", pair) for pair in reversed(files.items()))]
    with site.client() as client:
        assert client.post("/v1/attributions", files=parts).text == diagnose_paths(EXAMPLE).to_json()


def test_an_observation_may_say_its_node_rank_and_zone_and_a_request_its_coverage(site):
    workload = json.loads(json.dumps(tomllib.loads(job()), default=str))
    fault = {"source": "a", "node": "gpu-3", "timezone": "+09:00", "text": f"[Wed Mar  4 21:10:00 2026] {OFF_THE_BUS}"}
    with site.client() as client:
        found = client.post(
            "/v1/attributions",
            json={
                "workload": workload,
                "observations": [fault],
                "coverage": [{"collector": "loki", "status": "error", "error": "down"}],
            },
        ).json()
        raised = client.post(
            "/v1/attributions", json={"observations": [{"source": "b", "rank": 9, "text": "ValueError: bad shard"}]}
        ).json()
    assert (found["responsible_nodes"], found["origin"]["time"], found["confidence"]) == (
        ["gpu-3"],
        "2026-03-04T12:10:00Z",
        "medium",
    )
    assert raised["responsible_ranks"] == [9]


def chunked(size):
    return (b" " * 2**16 for _ in range(size // 2**16))


MULTIPART = {"content-type": "multipart/form-data; boundary=b"}


@pytest.mark.parametrize(
    ("path", "sent", "status", "detail"),
    [
        ("diagnoses", {"json": {"job_id": "9"}}, 404, "no job 9"),
        ("diagnoses", {"json": {"job_id": "1; id"}}, 404, "not a Slurm job id"),
        ("diagnoses", {"json": {}}, 422, "job_id: is missing"),
        ("diagnoses", {"json": {"job_id": "1", "atempt": 2}}, 422, "atempt: unknown key"),
        ("diagnoses", {"json": {"job_id": "1", "nodes": "a"}}, 422, "needs both `start` and `nodes`"),
        (
            "diagnoses",
            {"json": {"job_id": "1", "start": "2026-03-04T10:00:00Z", "nodes": "n[1-999999999]"}},
            422,
            "more than 200,000 nodes",
        ),
        ("diagnoses", {"content": "{"}, 400, "not JSON"),
        ("diagnoses", {"content": b"\xff"}, 400, "body"),
        ("diagnoses", {"content": "[" * 100_000}, 400, "body"),
        ("diagnoses", {"content": " " * 2**21}, 413, "1 MiB"),
        ("diagnoses", {"content": chunked(2**21)}, 413, "1 MiB"),
        ("attributions", {"content": chunked(2**22)}, 413, "max_json_mib"),
        ("attributions", {"content": "[" * 100_000}, 400, "JSON"),
        ("attributions", {"json": {}}, 422, "nothing to diagnose"),
        ("attributions", {"json": {"observations": [{"source": "a"}]}}, 422, "has no `text`"),
        (
            "attributions",
            {"json": {"observations": [{"source": "a", "text": "", "timezone": "Mars"}]}},
            422,
            "unknown time zone",
        ),
        (
            "attributions",
            {"json": {"workload": {"start": "2026-03-04T10:00:00Z", "end": "2026-03-03T10:00:00Z"}}},
            422,
            "before start",
        ),
        ("attributions", {"content": "x", "headers": {"content-type": "text/plain"}}, 415, "application/json"),
        ("attributions", {"content": "junk", "headers": MULTIPART}, 400, "multipart body"),
        (
            "attributions",
            {"content": "--b\r\nContent-Disposition: form-data\r\n\r\n{}\r\n--b\r\n\r\ncut", "headers": MULTIPART},
            400,
            "cut short",
        ),
        ("attributions", {"files": [("manifest", (None, "{}")), ("s", ("a", b" " * 2**22))]}, 413, "max_upload_mib"),
        (
            "attributions",
            {"files": [("manifest", (None, "{}")), ("s", ("a", gzip.compress(b" " * 2**23)))]},
            413,
            "unpacks to more",
        ),
        (
            "attributions",
            {"files": [("manifest", (None, "{}")), ("s", ("a.zip", b"PK\x03\x04"))]},
            422,
            "a.zip is an archive",
        ),
        ("nowhere", {}, 404, "Not Found"),
        ("rules", {}, 405, "Not Allowed"),
    ],
)
def test_a_bad_request_gets_a_problem_that_names_the_cause(site, path, sent, status, detail):
    with site.configure(server={"max_json_mib": 2, "max_upload_mib": 3}).client() as client:
        response = client.post(f"/v1/{path}", **sent)
    assert (response.status_code, response.headers["content-type"], response.json()["status"]) == (
        status,
        PROBLEM,
        status,
    )
    assert detail in response.json()["detail"]


def test_a_failing_scheduler_is_503(site, slurm):
    slurm.set(broken=["sacct"])
    with site.client() as client:
        response = post_job(client)
    assert (response.status_code, response.json()["detail"][:12]) == (503, "sacct failed")


def test_every_route_but_the_probe_needs_a_token_and_posting_a_write_token(site):
    with site.configure(server={"read_tokens": [READ], "write_tokens": [WRITE]}).client() as client:
        routes = [
            (method.upper(), path)
            for path, methods in client.get("/openapi.json").json()["paths"].items()
            for method in methods
        ]
        for token, refused in (
            (None, {"GET": 401, "POST": 401, "DELETE": 401}),
            ("x" * 16, {"GET": 401, "POST": 401, "DELETE": 401}),
            (READ, {"POST": 403, "DELETE": 403}),
            (WRITE, {}),
        ):
            for method, path in routes:
                status = client.request(
                    method, path, json={}, headers={"Authorization": f"Bearer {token}"} if token else {}
                ).status_code
                assert (status if status in (401, 403) else None) == (
                    None if path == "/healthz" else refused.get(method)
                ), (token, path)


@pytest.mark.parametrize(
    ("headers", "status"),
    [({"host": "rebound.example"}, 401), ({"sec-fetch-site": "cross-site"}, 403), ({"origin": "http://x.test"}, 403)],
)
def test_without_tokens_another_sites_page_is_refused(site, headers, status):
    with site.client() as client:
        assert client.post("/v1/attributions", json={"workload": {"id": "1"}}, headers=headers).status_code == status


def test_the_openapi_document_is_as_published(site):
    """Programs are written against it: add to it, and renew it with RENEW=1."""
    path, document = ROOT / "docs" / "reference" / "openapi.json", to_json(create_app(site.service()).openapi()) + "\n"
    if os.environ.get("RENEW"):
        path.write_text(document)
    assert path.read_text() == document
