"""Two users and a service, none of them root, on a real Slurm. Only the syslog's lines are synthetic."""

import json
import pwd
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import tomli_w

from gpu_attribution.api.app import create_app
from helpers.servers.accounts import ANA, BO, SERVICE, Host, run_job
from helpers.servers.processes import free_port, running
from helpers.servers.slurm import cluster
from helpers.sites import Site
from helpers.users import assert_refused, bearer, routes_of

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def lab():
    with cluster() as slurm:
        host = Host(slurm)
        jobs = {
            ANA: run_job(host, ANA, "node-01", "CUDA error: unspecified launch failure"),
            BO: run_job(host, BO, "node-02", "CUDA error: an illegal memory access was encountered"),
        }
        lines = []
        for user, node, xid in (
            (ANA, "node-01", "(PCI:0000:3b:00): 79, pid=70001, name=neighbour, GPU has fallen off the bus."),
            (BO, "node-02", "(PCI:0000:5c:00): 31, pid=70002, name=neighbour, Ch 00000008, MMU Fault"),
        ):
            slurm.wait(jobs[user], "FAILED")
            start = slurm.run("env", "SLURM_TIME_FORMAT=%s", "sacct", "-XnP", "-j", jobs[user], "-o", "Start")
            lines.append(f"{datetime.fromtimestamp(int(start), UTC).isoformat()} {node} kernel: NVRM: Xid {xid}\n")
        # A log that ends before the failure may be late, which would keep the verdict provisional.
        now = datetime.now(UTC).isoformat()
        lines += [f"{now} {node} systemd[1]: Started Daily man-db regeneration.\n" for node in ("node-01", "node-02")]
        syslog = host.write(SERVICE, "syslog", "".join(lines))
        settings = {"settle": "0s", "files": {"node_logs": [str(syslog)]}, "server": {"operators": ["root"]}}
        host.write(SERVICE, "attribution.toml", tomli_w.dumps(settings))
        tokens = {user: host.run(SERVICE, "token", "create", user).strip() for user in (ANA, BO, "root")}
        for user in jobs:
            host.write(user, "token", tokens[user])
        swept = [json.loads(line) for line in host.run(SERVICE, "sweep", "--json").splitlines()]
        port = free_port()
        url, serve = f"http://127.0.0.1:{port}", host.command(SERVICE, "serve", "--port", str(port))
        with running(serve, port, host.folder / "serve.log", cwd=host.home(SERVICE)) as process:
            joined = {
                user: json.loads(host.run(user, "diagnose", "--job", job, "--server", url, "--json"))
                for user, job in jobs.items()
            }
            yield SimpleNamespace(
                host=host, jobs=jobs, syslog=syslog, tokens=tokens, swept=swept, url=url, pid=process.pid, joined=joined
            )


def test_neither_side_can_read_what_the_other_has(lab):
    assert Path(f"/proc/{lab.pid}").stat().st_uid == pwd.getpwnam(SERVICE).pw_uid
    assert len({0, *(pwd.getpwnam(user).pw_uid for user in (ANA, BO, SERVICE))}) == 4
    files = {user: lab.host.home(user) / f"slurm-{job}.out" for user, job in lab.jobs.items()} | {SERVICE: lab.syslog}
    for owner, path in files.items():
        assert [user for user in files if lab.host.can_read(user, path)] == [owner]


def test_a_sweep_settles_without_the_logs_and_says_what_to_run(lab):
    assert len(lab.swept) == 2
    for each in lab.swept:
        assert not each["provisional"]
        assert f"diagnose --job {each['workload']['id']} --server" in json.dumps(each["coverage"])


@pytest.mark.parametrize(
    ("user", "cause", "nodes", "elsewhere"),
    [(ANA, "gpu.off_bus", ["node-01"], "node-02"), (BO, "app.cuda_error", [], "node-01")],
)
def test_each_user_gets_a_diagnosis_from_their_private_log_and_the_nodes_evidence(lab, user, cause, nodes, elsewhere):
    with httpx.Client(base_url=lab.url, headers=bearer(lab.tokens[user]), timeout=120) as client:
        refreshed = client.post("/v1/diagnoses", json={"job_id": lab.jobs[user], "refresh": True}).json()
        assert "CUDA error" in client.get(lab.joined[user]["url"]).text
    for diagnosis in (lab.joined[user], refreshed):
        assert (diagnosis["cause"], diagnosis["responsible_nodes"], diagnosis["provisional"]) == (cause, nodes, False)
        sources = {quote["source"] for symptom in diagnosis["symptoms"] for quote in symptom["evidence"]}
        assert sources >= {str(lab.syslog), f"supplied:{lab.host.home(user)}/slurm-{lab.jobs[user]}.out"}
        assert not [word for word in (elsewhere, "name=neighbour", "pid=7000") if word in json.dumps(diagnosis)]


@pytest.mark.parametrize(("user", "other", "line"), [(ANA, BO, "illegal memory access was"), (BO, ANA, "3b:00")])
def test_every_route_and_page_refuses_the_others_job(lab, tmp_path, user, other, line):
    routes, job = routes_of(create_app(Site(tmp_path).service())), lab.jobs[other]
    with httpx.Client(base_url=lab.url, headers=bearer(lab.tokens[user]), timeout=120) as client:
        request = client.post("/v1/diagnoses?wait=0", json={"job_id": job}, headers=bearer(lab.tokens[other])).json()
        for each in (lab.joined[other]["id"], lab.joined[other]["supersedes"]):
            asked = {"job": job, "diagnosis_id": each, "user": other, "request_id": request["id"]}
            node = lab.joined[other]["workload"]["nodes"][0]
            assert_refused(client, routes, [f"{other}-model", line], own_id=lab.joined[user]["id"], node=node, **asked)
        assert len(client.get("/v1/diagnoses", headers=bearer(lab.tokens["root"])).json()["items"]) == 2
    assert lab.host.run(user, "diagnose", "--job", job, "--server", lab.url, code=2) == ""
