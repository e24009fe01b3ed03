"""No container engine runs here: Compose reads the files, and their commands run as processes."""

import json
import os
import re
import subprocess
from contextlib import ExitStack

import httpx
import psycopg
import pytest
from sqlalchemy import make_url

from helpers.command import PROGRAM
from helpers.servers.processes import free_port, program, running, wait_for
from helpers.sites import OUT_OF_MEMORY
from helpers.support import ROOT

pytestmark = pytest.mark.live

SOCKETS = "/var/run/postgresql"


def services(*flags, **variables):
    compose = program("docker-compose", ROOT / ".servers" / "compose" / "bin")
    environment = {"PATH": os.environ["PATH"], **variables}
    done = subprocess.run(
        [compose, *flags, "config", "--format", "json"], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def test_the_profile_adds_loki_and_prometheus_and_every_port_stays_on_loopback():
    whole = services("--env-file", "deploy/compose/observability.env")
    assert set(services()) == {"serve", "sweep", "worker", "postgres"} == set(whole) - {"loki", "prometheus"}
    assert whole["worker"]["environment"]["ATTRIBUTION_LOKI__URL"] == "http://loki:3100"
    assert {port["host_ip"] for service in whole.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    subprocess.run(
        [program("promtool"), "check", "config", ROOT / "deploy/compose/prometheus.yml"],
        check=True,
        capture_output=True,
    )


@pytest.mark.parametrize(("scheduler", "mount"), [("slurm", "/run/munge"), ("kueue", "/etc/attribution/kubeconfig")])
def test_a_schedulers_file_adds_to_the_mounts(scheduler, mount):
    sweep = services("-f", "compose.yaml", "-f", f"deploy/compose/{scheduler}.yaml", KUBECONFIG="/kubeconfig")["sweep"]
    assert {mount, "/etc/attribution/attribution.toml"} <= {
        volume["target"] for volume in sweep["volumes"] if volume.get("read_only")
    }


def test_the_database_is_reached_through_its_socket_alone():
    described = services()
    assert "listen_addresses=127.0.0.1" in described["postgres"]["command"]
    for service in described.values():
        assert ("postgres-socket", SOCKETS) in {(each["source"], each["target"]) for each in service["volumes"]}


@pytest.mark.parametrize("token", ["r" * 16, ""], ids=["a configured token", "the printed token"])
def test_its_commands_work_together(slurm, postgres_server, tmp_path, token):
    slurm.add("1", log=[OUT_OF_MEMORY])
    described, port, log = services(READ_TOKENS=token), free_port(), tmp_path / "serve.log"
    log.touch(0o600)
    given, own = described["serve"]["environment"]["ATTRIBUTION_DATABASE_URL"], make_url(postgres_server.new_database())
    with psycopg.connect(str(own)) as connection:
        [sockets] = connection.execute("SHOW unix_socket_directories").fetchone()
    url = given.replace("attribution@/attribution", f"{own.username}@/{own.database}")
    url = url.replace(SOCKETS, f"{sockets}&port={own.port}")

    def as_process(service):
        [settings] = [each for each in service["volumes"] if each["type"] == "bind"]
        here = {
            "ATTRIBUTION_CONFIG": settings["source"],
            "ATTRIBUTION_DATABASE_URL": url,
            "PATH": f"{slurm.bin}:{os.environ['PATH']}",
        }
        command = [{"0.0.0.0": "127.0.0.1", "8000": str(port)}.get(word, word) for word in service["command"]]
        return [PROGRAM, *command], os.environ | service["environment"] | here

    with ExitStack() as started:
        for name in ("sweep", "worker"):
            command, environment = as_process(described[name])
            process = started.enter_context(subprocess.Popen(command, env=environment))
            started.callback(process.terminate)
        command, environment = as_process(described["serve"])
        started.enter_context(running(command, port, log, env=environment))
        client = started.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60))
        # This process listens on loopback. The header makes it ask for a token, as a container's address does.
        forwarded = client.get("/v1/diagnoses", headers={"Via": "1.1 compose"})
        assert (client.get("/healthz").status_code, forwarded.status_code) == (200, 401)
        client.headers["authorization"] = f"Bearer {token or re.search('[0-9a-f]{48}', log.read_text())[0]}"
        [diagnosis] = wait_for(lambda: client.get("/v1/diagnoses").json()["items"], "the worker's diagnosis")
        assert diagnosis["cause"] == "app.gpu_oom" and "attribution_workers 1.0" in client.get("/metrics").text
