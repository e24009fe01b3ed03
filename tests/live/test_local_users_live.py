"""The service with no configuration at all, real accounts and a real Slurm. Only the trial's syslog is synthetic."""

import json
import os
import pwd
import socket
import stat
import subprocess
from contextlib import contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import httpx
import pytest

from gpu_attribution.api.app import create_app
from gpu_attribution.blueprint.features.access.peers import peer_uid
from helpers.command import PROGRAM
from helpers.servers.accounts import ANA, BO, SERVICE, Host, run_job
from helpers.servers.processes import free_port, program, running
from helpers.servers.slurm import cluster
from helpers.sites import Site, contents_of
from helpers.support import write
from helpers.users import assert_refused, routes_of

pytestmark = pytest.mark.live

LINES = {ANA: "the private words of ana", BO: "the private words of bo"}


class Curl:
    """curl, run by an account."""

    def __init__(self, host, user, url):
        self._identity, self._url = host.identity(user), url

    def request(self, method, path, follow_redirects=False, **options):
        body = ["--data", json.dumps(options["json"])] if "json" in options else []
        headers = [f"-H{name}: {value}" for name, value in options.get("headers", {}).items()]
        command = [program("curl"), "-qsSig", "--noproxy", "*", "-X", method, *body, *headers, self._url + path]
        answer = subprocess.run(command, capture_output=True, check=True, **self._identity).stdout
        head, _, content = answer.partition(b"\r\n\r\n")
        status, *fields = head.decode().split("\r\n")
        return httpx.Response(int(status.split()[1]), headers=[each.split(": ", 1) for each in fields], content=content)

    def diagnose(self, job):
        return self.request("POST", "/v1/diagnoses?wait=600", json={"job_id": job})


@contextmanager
def serving(host, user):
    port = free_port()
    with running(host.command(user, "serve", "--port", str(port)), port, host.folder / f"{user}.log"):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def lab():
    with cluster() as slurm:
        host = Host(slurm)
        jobs = {user: run_job(host, user, node, LINES[user]) for user, node in ((ANA, "node-01"), (BO, "node-02"))}
        for job in jobs.values():
            slurm.wait(job, "FAILED")
        with serving(host, "root") as url:
            curl = {user: Curl(host, user, url) for user in (ANA, BO, "root")}
            stored = {user: curl["root"].diagnose(job).json() for user, job in jobs.items()}
            yield SimpleNamespace(host=host, slurm=slurm, jobs=jobs, url=url, curl=curl, stored=stored)


@pytest.mark.parametrize("owner", [ANA, BO])
def test_a_private_logs_line_reaches_its_owner_and_root_alone(lab, owner):
    job = lab.jobs[owner]
    assert stat.S_IMODE((lab.host.home(owner) / f"slurm-{job}.out").stat().st_mode) == 0o600
    for user, curl in lab.curl.items():
        paths = (f"/v1/diagnoses?job_id={job}", f"/diagnoses/{lab.stored[owner]['id']}", "/jobs.csv")
        answers = [curl.diagnose(job), *(curl.request("GET", path) for path in paths)]
        assert {LINES[owner] in each.text for each in answers} == {user in (owner, "root")}, user


def test_every_route_and_page_refuses_nobody_the_other_users_job(lab, tmp_path):
    routes = routes_of(create_app(Site(tmp_path).service())) - {("GET", "/metrics")}
    other = {"job": lab.jobs[BO], "diagnosis_id": lab.stored[BO]["id"], "user": BO, "node": "node-02"}
    assert_refused(lab.curl[ANA], routes, [LINES[BO], f"{BO}-model"], own_id=lab.stored[ANA]["id"], **other)
    assert "app.exception" not in lab.curl[ANA].request("GET", "/metrics").text


def test_no_header_lends_nobody_a_connection_of_roots(lab):
    with socket.create_connection(("127.0.0.1", httpx.URL(lab.url).port)) as roots:
        address = "{}:{}".format(*roots.getsockname())
        for header in ({"X-Forwarded-For": address}, {"Forwarded": f'for="{address}"'}, {"X-Forwarded-User": "root"}):
            assert lab.curl[ANA].request("GET", "/v1/diagnoses", headers=header).status_code == 401


def test_the_command_needs_no_token_for_ones_own_job(lab):
    assert LINES[ANA] in lab.host.run(ANA, "diagnose", "--job", lab.jobs[ANA], "--server", lab.url)
    assert lab.host.run(ANA, "diagnose", "--job", lab.jobs[BO], "--server", lab.url, code=2) == ""


def test_an_unprivileged_service_has_its_own_account_and_root_for_operators(lab):
    with serving(lab.host, SERVICE) as url:
        statuses = [
            Curl(lab.host, user, url).request("GET", "/v1/parked").status_code for user in (SERVICE, "root", BO)
        ]
    assert statuses == [200, 200, 403]


@pytest.mark.parametrize(
    ("flags", "statuses"), [(["--map-root-user"], [200, 401]), ([], [401, 401])], ids=["mapped", "unmapped"]
)
def test_in_a_user_namespace_an_outside_account_is_not_taken_for_nobody_or_the_service(lab, tmp_path, flags, statuses):
    port = free_port()
    command = ["unshare", "--user", *flags, PROGRAM, "serve", "--port", port]
    with running(command, port, tmp_path / "serve.log", env=Site(tmp_path).environment()):
        callers = [Curl(lab.host, user, f"http://127.0.0.1:{port}") for user in ("root", BO)]
        assert [each.request("GET", "/v1/diagnoses").status_code for each in callers] == statuses


@pytest.mark.parametrize(("listen", "connect"), [("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")])
def test_another_accounts_socket_is_known_until_it_is_closed(listen, connect):
    uid, family = pwd.getpwnam(BO).pw_uid, socket.AF_INET6 if ":" in listen else socket.AF_INET
    os.seteuid(uid)
    try:
        client = socket.socket(socket.AF_INET6)
    finally:
        os.seteuid(0)
    with socket.create_server((listen, 0), family=family) as listener, client:
        client.connect((connect, listener.getsockname()[1]))
        with listener.accept()[0] as accepted:
            assert peer_uid(accepted) == uid
            client.close()
            assert (accepted.recv(1), peer_uid(accepted)) == (b"", None)


def test_a_trial_changes_nothing_for_anyone_until_it_is_stored(lab, tmp_path):
    job = run_job(lab.host, ANA, "node-03", "CUDA error: unspecified launch failure")
    lab.slurm.wait(job, "FAILED")
    start = int(lab.slurm.run("env", "SLURM_TIME_FORMAT=%s", "sacct", "-XnP", "-j", job, "-o", "Start"))
    xid = "NVRM: Xid (PCI:0000:3b:00): 79, pid=7, name=python3, GPU has fallen off the bus."
    write(tmp_path, {"syslog": f"{datetime.fromtimestamp(start, UTC):%Y-%m-%d %H:%M:%S} node-03 kernel: {xid}\n"})
    rule = f"""
[[signature]]
id = "private-words"
pattern = 'RuntimeError: the private words'
role = "cause"
cause = "storage.unavailable"
summary = "the data set is gone"
matches = ["RuntimeError: {LINES[BO]}"]
"""
    rules, output = write(tmp_path / "rules", {"site.toml": rule}), tmp_path / "out.jsonl"
    site = Site(
        tmp_path,
        settle="0s",
        late_logs="0s",
        files={"node_logs": [tmp_path / "syslog"]},
        outputs={"jsonl": {"path": output}},
    )

    def diagnose(job, *flags):
        code, out, err = site.run("diagnose", "--job", job, "--json", *flags, SLURM_CONF=lab.slurm.configuration)
        assert code == 0, err
        return json.loads(out)

    stored = [diagnose(job), diagnose(lab.jobs[BO])]
    assert [each["cause"] for each in stored] == ["gpu.off_bus", "app.exception"]
    before = contents_of(site.database), output.read_text()
    zoned, ruled = diagnose(job, "--timezone", "America/Los_Angeles"), diagnose(lab.jobs[BO], "--rules", rules)
    assert (zoned["id"], ruled["id"], ruled["cause"]) == (None, None, "storage.unavailable")
    assert zoned["symptoms"] != stored[0]["symptoms"]
    assert (contents_of(site.database), output.read_text()) == before
    assert diagnose(lab.jobs[BO], "--rules", rules, "--store")["supersedes"] == stored[1]["id"]
    assert diagnose(lab.jobs[BO])["cause"] == "storage.unavailable"
