"""How callers are identified while no access is configured. The jobs are synthetic, and other accounts are faked."""

import os
import pwd
import re
import stat
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from gpu_attribution.api import server
from helpers.command import PROGRAM
from helpers.servers.processes import free_port, is_listening, wait_for
from helpers.sites import NO_MODULE, OUT_OF_MEMORY, local_client
from helpers.support import EXAMPLE
from helpers.users import PUBLIC, assert_refused, bearer, filled, routes_of, token_for

pytestmark = pytest.mark.slow

OTHER = next(each for each in pwd.getpwall() if each.pw_uid not in (0, os.geteuid()))
NAMELESS = 3_999_999_999
TOKEN = "[0-9a-f]{48}"


@contextmanager
def serving(site, *flags, log_mode=0o600):
    """A client of the real command, and what that has logged."""
    port, log = free_port(), site.folder / "serve.log"
    log.write_text("")
    log.chmod(log_mode)
    command, environment = [PROGRAM, "serve", "--port", str(port), *flags], site.environment()
    with log.open("a") as output, subprocess.Popen(command, stderr=output, env=environment) as process:
        try:
            wait_for(lambda: is_listening(port), "the service")
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client:
                assert client.get("/healthz").is_success
                yield client, log.read_text()
        finally:
            process.terminate()


def test_another_account_sees_its_own_jobs_on_every_route_and_page(site, slurm):
    slurm.add("1", log=[OUT_OF_MEMORY], User=OTHER.pw_name)
    slurm.add("2", log=[NO_MODULE], User="bo", JobName="secret-model", Account="secret-team")
    theirs = str(site.answer("2").record.id)
    with local_client(site.service(), OTHER.pw_uid) as client:
        own = client.post("/v1/diagnoses?wait=600", json={"job_id": "1"}).json()
        assert own["cause"] == "app.gpu_oom"
        routes = routes_of(client.app) - {("GET", "/metrics")}
        other = {"job": "2", "diagnosis_id": theirs, "user": "bo", "node": "gpu-1"}
        assert_refused(client, routes, ["secret-", "apex"], own_id=own["id"], **other)
        assert [each["id"] for each in client.get("/v1/diagnoses").json()["items"]] == [own["id"]]
        assert "Sign out" not in client.get("/").text
    for uid in (0, os.geteuid()):
        with local_client(site.service(), uid) as client:
            assert "apex" in client.get(f"/v1/diagnoses/{theirs}").text


@pytest.mark.parametrize("uid", [OTHER.pw_uid, NAMELESS])
def test_prometheus_reads_the_services_health_and_only_an_operator_the_verdicts(site, slurm, uid):
    slurm.add("1", log=[OUT_OF_MEMORY])
    site.answer("1")
    with local_client(site.service(), uid) as other, site.client() as operator:
        assert "attribution_store_up 1" in (seen := other.get("/metrics").text) and "gpu_oom" not in seen
        assert 'cause="app.gpu_oom"' in operator.get("/metrics").text


def test_an_account_without_a_name_needs_a_token(site):
    with local_client(site.service(), NAMELESS) as client:
        for method, path in routes_of(client.app) - PUBLIC - {("GET", "/metrics")}:
            response = client.request(method, filled(path, "1", "gpu-1"), json={}, follow_redirects=False)
            assert response.status_code == 401 or response.headers["location"].startswith("/sign-in"), path
        assert client.get("/v1/diagnoses", headers=bearer(token_for(site, "ana"))).status_code == 200


def test_once_access_is_configured_no_account_goes_without_a_token(site):
    with serving(site.configure(server={"operators": ["root"]})) as (client, log):
        assert [client.get(path).status_code for path in ("/v1/diagnoses", "/metrics")] == [401, 401]
        assert "token" not in log


def test_a_request_that_was_passed_on_needs_the_printed_token(site):
    with serving(site) as (client, log):
        token = re.search(TOKEN, log)[0]
        assert client.get("/v1/parked").status_code == 200
        own_end = "{}:{}".format(*client.get("/").extensions["network_stream"].get_extra_info("client_addr"))
        for headers in (
            {"X-Forwarded-For": own_end},
            {"X-Forwarded-Proto": "https"},
            {"Forwarded": "for=127.0.0.1"},
            {"X-Real-IP": "127.0.0.1"},
            {"Via": "1.1 proxy"},
            {"Host": "attribution.example"},
            {"Host": "["},
        ):
            refused = client.get("/v1/diagnoses", headers=headers)
            assert refused.status_code == 401 and "printed a token" in refused.text, headers
            assert "[masked]" not in refused.text
            assert client.get("/v1/parked", headers=headers | bearer(token)).status_code == 200
        client.headers["X-Forwarded-For"] = "127.0.0.1"
        assert "printed an operator" in client.get("/fleet", follow_redirects=True).text
        client.post("/sign-in", data={"token": token})
        assert "Sign out" in client.get("/fleet").text
    with serving(site) as (client, _):
        assert client.get("/v1/parked", headers={"Via": "1.1 proxy"} | bearer(token)).status_code == 401


def test_the_token_stays_out_of_a_log_that_others_can_read(site):
    with serving(site, log_mode=0o644) as (client, log):
        file = Path(re.search("is in (.+)", log)[1])
        token = file.read_text().strip()
        assert token not in log and stat.S_IMODE(file.stat().st_mode) == 0o600
        assert client.get("/v1/parked", headers={"Via": "1.1 proxy"} | bearer(token)).status_code == 200
    assert not file.exists()


@pytest.mark.parametrize("lacking", ["is_loopback", "can_identify_peers"], ids=["beyond loopback", "no lookup"])
def test_where_accounts_cannot_be_identified_the_services_own_needs_the_token_too(site, tmp_path, lacking):
    patch = f"import {server.__name__} as server; server.{lacking} = lambda host: False"
    port, program = free_port(), f"{patch}; from gpu_attribution.cli.main import main; main()"
    command = [Path(PROGRAM).with_name("python"), "-c", program, "serve", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=site.environment()) as process:
        try:
            token = next(found[0] for line in process.stderr if (found := re.search(TOKEN, line)))
            url = f"http://127.0.0.1:{port}/v1/parked"
            assert [httpx.get(url, headers=each, timeout=120).status_code for each in ({}, bearer(token))] == [401, 200]
        finally:
            process.terminate()


def test_allow_unauthenticated_makes_every_caller_an_operator(site):
    with serving(site, "--allow-unauthenticated") as (client, log):
        assert client.get("/v1/parked", headers={"Via": "1.1 proxy", "Host": "attribution.example"}).status_code == 200
        assert client.delete("/v1/fleet/repairs/1", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
        assert "token" not in log


def test_every_file_that_quotes_a_log_is_its_owners_alone(site, slurm, tmp_path):
    slurm.add("1", log=[NO_MODULE])
    made = tmp_path / "made"
    made.mkdir()
    site.configure(database_url=f"sqlite:///{made}/new/store.db", outputs={"jsonl": {"path": made / "out.jsonl"}})
    before = os.umask(0)
    try:
        site.database.revision()  # SQLite keeps its -wal file while a connection is open
        for call in (
            ("diagnose", "--job", "1", "--html", made / "job.html"),
            ("diagnose", EXAMPLE, "--html", made / "example.html"),
            ("bundle", "--job", "1", made / "bundle"),
        ):
            assert site.run(*call)[0] == 0
    finally:
        os.umask(before)
    files = [path for path in made.rglob("*") if path.is_file()]
    assert {"store.db", "store.db-wal", "out.jsonl", "job.html", "expected.toml"} <= {path.name for path in files}

    def is_private(path):
        return any(not each.stat().st_mode & 0o077 for each in (path, *path.parents) if made in each.parents)

    assert [path for path in files if not is_private(path)] == []
